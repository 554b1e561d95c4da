"""`qtorch.train(data=...)`: learn from a log, and store the result as a run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qtorch.api.offline_runs import evaluate_in_env
from qtorch.config.schema import Overrides
from qtorch.config.toml_file import format_toml
from qtorch.inference.policy import Policy, create_policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.offline.learning import LogOutcome, learn_from_log
from qtorch.offline.plan import OfflinePlan, create_offline_plan
from qtorch.reporting.history import summarize_metrics
from qtorch.reporting.offline_summary import format_offline_summary
from qtorch.reporting.tensorboard import EventLog
from qtorch.storage.run_directory import (
    CHECKPOINT,
    CONFIG,
    LOCK,
    RESULT,
    create_directory,
    format_json,
    is_empty,
    lock_directory,
    require_empty_directory,
    write_atomically,
)
from qtorch.storage.tensor_file import write_tensors
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.types import Curves, Metrics, prefix_keys


class OfflineTraining(NamedTuple):
    path: Path | None
    plan: OfflinePlan
    result: dict[str, Any]
    curves: Curves
    policy: Policy


def train_offline(
    overrides: Overrides, directory: Path | None, save: bool, observers: Sequence[Observer]
) -> OfflineTraining:
    """The run's files are written at the end, so a failure or an interruption leaves nothing behind."""
    start_time, plan = time.perf_counter(), create_offline_plan(overrides)
    settings, dataset = plan.settings, plan.dataset

    def report_progress(update_count: int, progress: float) -> None:
        for observer in observers:
            observer.on_progress(update_count, progress, False)

    with ExitStack() as stack:
        stack.enter_context(limit_torch_threads(settings.threads or 1))
        path = create_directory(directory, f"{settings.agent}_{Path(dataset.name).name}") if save else None
        if path is not None:
            stack.callback(_remove_if_empty, path)
            stack.enter_context(lock_directory(path))
            require_empty_directory(path)
        outcome = learn_from_log(dataset, plan.factory, report_progress)
        policy = create_policy(plan.factory, outcome.weights, outcome.masks)
        result = {
            "finished": True,
            "agent": settings.agent,
            "data": dataset.name,
            "learners": 1,
            "steps": settings.steps or 0,
            "train_seconds": time.perf_counter() - start_time,
            "failures": {},
        } | outcome.result
        fallback_action = int(np.bincount(dataset.action).argmax())
        metrics: Metrics = {}
        if plan.adapter is not None:
            episode_count, seed = settings.final_episodes or 1, derive_seed(settings.seed, 1)
            metrics, scores = evaluate_in_env(
                plan.adapter, policy, settings, episode_count, seed, fallback_action
            )
            result |= scores
        points = summarize_metrics(result["steps"], metrics) if metrics else {}
        curves = outcome.curves | {tag: [point] for tag, point in points.items()}
        if path is not None:
            _write_run(path, plan, outcome, result, curves, metrics, fallback_action)
        for observer in observers:
            observer.on_snapshot(Snapshot(result["steps"], 1.0, metrics, lambda learner: policy))
    return OfflineTraining(path, plan, result, curves, policy)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        if is_empty(directory):
            (directory / LOCK).unlink(missing_ok=True)
            directory.rmdir()


def _write_run(
    directory: Path, plan: OfflinePlan, outcome: LogOutcome, result: dict[str, Any], curves: Curves,
    metrics: Metrics, fallback_action: int,
) -> None:  # fmt: skip
    settings, step = plan.settings, result["steps"]
    write_atomically(directory / CONFIG, format_toml(settings))
    events = EventLog(directory, settings)
    for tag, points in curves.items():
        for point in points:
            events.add_scalars({tag: point})
    events.add_text("summary", step, "\n".join(format_offline_summary(result)))
    events.flush()
    state = prefix_keys(
        weights=outcome.weights,
        best=outcome.weights,
        final=metrics | {"data/rows": torch.tensor([result["rows"]])},
        schedule={"steps": torch.tensor([[step]])},
    )
    notes = {
        "settings": format_toml(settings),
        "observations": asdict(plan.dataset.observations),
        "actions": asdict(plan.dataset.actions),
        "failures": {},
        "curves": curves,
        "result": result,
        "fallback_action": fallback_action,
    }
    masks = {} if outcome.masks is None else {"masks": outcome.masks}
    write_tensors(directory / CHECKPOINT, prefix_keys(run=state) | masks, notes)
    write_atomically(directory / RESULT, format_json(result))
