"""Training of one job, in any process. A job is sent as bytes, and its results are plain data."""

import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from qtorch.agents.definition import AgentDefinition
from qtorch.agents.registry import AGENTS
from qtorch.config.schema import Settings
from qtorch.envs import sources
from qtorch.envs.wrappers import Adapters
from qtorch.errors import UsageError
from qtorch.reporting.history import CountedPoint, summarize_groups
from qtorch.sweeps.grid import Configuration, Job, format_error
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.plan import Plan, create_plan
from qtorch.training.trainer import Trainer

ProgressCallback = Callable[[float], Any]  # receives the completed fraction
COLUMNS = ("score", "greedy_return", "exact_return", "mean_exploring_return", "steps_taken")
_INSTALLED_PACKAGES = ("gymnasium", "qtorch", "torch")  # a user's file may only re-export their classes


@dataclass(frozen=True)
class ShardResult:
    values: np.ndarray  # [L, len(COLUMNS)]; NaN where a learner has no value
    failures: list[str]  # each learner's failure reason; empty if it finished
    curves: dict[str, list[CountedPoint]] = field(default_factory=dict)
    traceback: str = ""  # set if the shard crashed; a resume then runs its job again

    @classmethod
    def from_failure(cls, learner_count: int, reason: str, traceback: str = "") -> "ShardResult":
        return cls(np.full((learner_count, len(COLUMNS)), np.nan), [reason] * learner_count, {}, traceback)


class _Payload(NamedTuple):
    job: Job
    overrides: dict[str, Any]
    registration: gymnasium.envs.registration.EnvSpec | None
    definition: AgentDefinition


def _register_by_value(definition: Any) -> Any:
    """Make cloudpickle send the code of a class or function from a user's file, and return `definition`."""
    if (module := sys.modules[definition.__module__]).__name__.partition(".")[0] not in _INSTALLED_PACKAGES:
        cloudpickle.register_pickle_by_value(module)
    return definition


def serialize_job(job: Job, configuration: Configuration) -> bytes:
    """Include the user's map, classes and registrations, because a worker may lack the user's files."""
    plan, overrides, registration = configuration.get_plan(), dict(configuration.overrides), None
    env = overrides.get("env", plan.settings.env)
    if plan.settings.map:
        overrides["map"] = plan.settings.map
    elif isinstance(env, str) and ":" not in env:
        registration = sources.find_registration(env)
    for name in ("env", *plan.code):
        if isinstance(overrides.get(name), str) and sources.is_class_file(overrides[name]):
            overrides[name] = _register_by_value(sources.import_object(overrides[name]))
    if overrides.get("wrappers"):
        overrides["wrappers"] = tuple(
            partial(_register_by_value(wrapper.function), **arguments)
            if isinstance(wrapper, sources.ImportedCallable) and sources.is_class_file(wrapper.name)
            else name
            for name, (wrapper, arguments) in zip(
                overrides["wrappers"], Adapters.from_settings(overrides).wrappers, strict=True
            )
        )
    try:
        return cloudpickle.dumps(_Payload(job, overrides, registration, plan.definition))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"a job cannot be sent to another process ({error}); use --jobs 1") from None


def run_serialized_job(
    payload: bytes, report_progress: ProgressCallback = lambda _: None
) -> list[ShardResult]:
    job, overrides, registration, definition = pickle.loads(payload)
    if registration is not None:
        gymnasium.registry.setdefault(registration.id, registration)
    if isinstance(overrides.get("agent"), str):
        AGENTS.setdefault(definition.name, definition)
    return run_job(job, lambda: create_plan(overrides), report_progress)


def run_job(job: Job, get_plan: Callable[[], Plan], report_progress: ProgressCallback) -> list[ShardResult]:
    """Return a result for each shard. An exception fails all of them."""
    shard_settings = [shard.settings for shard in job]
    try:
        return _train(replace(get_plan(), settings=shard_settings[0]), shard_settings, report_progress)
    except (Exception, SystemExit) as error:
        trace = "" if isinstance(error, UsageError) else traceback.format_exc()
        return [ShardResult.from_failure(each.seeds, format_error(error), trace) for each in shard_settings]


class ProgressReporter(Observer):
    def __init__(self, report_progress: ProgressCallback) -> None:
        self._report_progress = report_progress

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        if progress < 1:  # a job is complete only when its results are stored
            self._report_progress(progress)


class _CurveRecorder(Observer):
    def __init__(self, shard_settings: list[Settings]) -> None:
        offsets = [0, *accumulate(settings.seeds for settings in shard_settings)]
        self.slices = [slice(start, stop) for start, stop in pairwise(offsets)]
        self.curves: list[dict[str, list[CountedPoint]]] = [{} for _ in shard_settings]

    def on_snapshot(self, snapshot: Snapshot) -> None:
        all_points = summarize_groups(snapshot.step, snapshot.metrics, self.slices)
        for points, curves in zip(all_points, self.curves, strict=True):
            for tag, point in points.items():
                curves.setdefault(tag, []).append(point)


def _train(
    plan: Plan, shard_settings: list[Settings], report_progress: ProgressCallback
) -> list[ShardResult]:
    recorder = _CurveRecorder(shard_settings)
    with Trainer(plan, [recorder, ProgressReporter(report_progress)], shard_settings) as trainer:
        trainer.run()
    columns = {
        "score": trainer.scores,
        "greedy_return": trainer.final_metrics["greedy/return"],
        "exact_return": trainer.final_metrics.get("exact/return", trainer.scores * np.nan),
        "mean_exploring_return": trainer.get_mean_training_returns(),
        "steps_taken": trainer.collector.schedule.steps[:, 0],
    }
    values = np.stack([columns[name].cpu().double().numpy() for name in COLUMNS], 1)
    failures = [trainer.failures.reasons.get(learner, "") for learner in range(len(values))]
    return [
        ShardResult(values[learners], failures[learners], curves)
        for learners, curves in zip(recorder.slices, recorder.curves, strict=True)
    ]
