"""Training of one job, in any process. Its results are plain data."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import numpy as np

from qtorch.agents.tabular.rules import RULES
from qtorch.envs.user_code import deserialize, serialize
from qtorch.errors import UsageError
from qtorch.reporting.history import CountedPoint, summarize_groups
from qtorch.sweeps.grid import Job, format_error, get_custom_rules
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.trainer import Trainer

ProgressCallback = Callable[[float], Any]  # receives the completed fraction
COLUMNS = ("score", "greedy_return", "exact_return", "mean_exploring_return", "steps_taken")


@dataclass(frozen=True)
class ShardResult:
    values: np.ndarray  # [L, len(COLUMNS)]; NaN where a learner has no value
    failures: list[str]  # each learner's failure reason; empty if it finished
    curves: dict[str, list[CountedPoint]] = field(default_factory=dict)
    traceback: str = ""  # set if the shard crashed; a resume then runs its job again

    @classmethod
    def from_failure(cls, learner_count: int, reason: str, traceback: str = "") -> "ShardResult":
        return cls(np.full((learner_count, len(COLUMNS)), np.nan), [reason] * learner_count, {}, traceback)


def create_failures(job: Job, error: BaseException) -> list[ShardResult]:
    trace = "" if isinstance(error, UsageError) else "".join(traceback.format_exception(error))
    return [ShardResult.from_failure(each.seeds, format_error(error), trace) for each in job.shards.values()]


def serialize_job(job: Job) -> bytes:
    """A rule is sent by value, with the current values of the globals that it reads."""
    rules = get_custom_rules(job.plan)
    for rule in rules.values():
        module = sys.modules.get(rule.compute_next_value.__module__)
        if module and not module.__name__.startswith("qtorch."):
            cloudpickle.register_pickle_by_value(module)
    return serialize((job, rules), "use --jobs 1")


def run_serialized_job(payload: bytes, report: ProgressCallback = lambda _: None) -> list[ShardResult]:
    job, rules = deserialize(payload)
    RULES.update(rules)
    return run_job(job, report, default_threads=1)  # concurrent jobs must not oversubscribe the cores


class ProgressReporter(Observer):
    def __init__(self, report_progress: ProgressCallback) -> None:
        self._report_progress = report_progress

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        if progress < 1:  # a job is complete only when its results are stored
            self._report_progress(progress)


class _CurveRecorder(Observer):
    def __init__(self, learner_counts: list[int]) -> None:
        self.slices = [slice(*bounds) for bounds in pairwise(accumulate(learner_counts, initial=0))]
        self.curves: list[dict[str, list[CountedPoint]]] = [{} for _ in learner_counts]

    def on_snapshot(self, snapshot: Snapshot) -> None:
        all_points = summarize_groups(snapshot.step, snapshot.metrics, self.slices)
        for points, curves in zip(all_points, self.curves, strict=True):
            for tag, point in points.items():
                curves.setdefault(tag, []).append(point)


def run_job(job: Job, report: ProgressCallback, default_threads: int | None = None) -> list[ShardResult]:
    """Return a result for each shard. An exception fails all of them."""
    shards = [replace(each, threads=each.threads or default_threads) for each in job.shards.values()]
    plan, recorder = replace(job.plan, settings=shards[0]), _CurveRecorder([each.seeds for each in shards])
    try:
        with Trainer(plan, [recorder, ProgressReporter(report)], shards) as trainer:
            trainer.run()
    except (Exception, SystemExit) as error:
        return create_failures(job, error)
    columns = [  # as in COLUMNS
        trainer.scores,
        trainer.final_metrics["greedy/return"],
        trainer.final_metrics.get("exact/return", trainer.scores * np.nan),
        trainer.get_mean_training_returns(),
        trainer.collector.schedule.steps[:, 0],
    ]
    values = np.stack([column.cpu().double().numpy() for column in columns], 1)
    failures = [trainer.failures.reasons.get(learner, "") for learner in range(len(values))]
    return [
        ShardResult(values[learners], failures[learners], curves)
        for learners, curves in zip(recorder.slices, recorder.curves, strict=True)
    ]
