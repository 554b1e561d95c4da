"""Running one job, here or in a worker process. Its results are plain data."""

import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import cloudpickle
import numpy as np

from qtorch.agents.tabular.rules import BUILT_IN_RULES, RULES, Rule
from qtorch.envs.user_code import deserialize, serialize
from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import count_threads
from qtorch.reporting.history import CountedPoint, summarize_groups
from qtorch.sweeps.grid import Job
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.plan import Plan
from qtorch.training.trainer import Trainer
from qtorch.worker_process import WorkerContext, WorkerProcess

ProgressCallback = Callable[[float], Any]  # receives the completed fraction
COLUMNS = ("score", "greedy_return", "exact_return", "mean_exploring_return", "steps_taken")
# Orders of magnitude on a current CPU, in seconds.
_WORKER_START_SECONDS = 3.0  # mostly importing torch
_JOB_OVERHEAD_SECONDS = 0.1  # logs and evaluations
_KERNEL_STEP_SECONDS = 5e-8  # for each environment
_TORCH_STEP_SECONDS = 1e-3  # one vector step of all learners; a planning round takes two
_STEPS_PER_EPISODE = 50


@dataclass(frozen=True)
class ShardResult:
    values: np.ndarray  # [L, len(COLUMNS)]; NaN where a learner has no value
    failures: list[str]  # each learner's failure reason; empty if it finished
    curves: dict[str, list[CountedPoint]] = field(default_factory=dict)
    traceback: str = ""  # set if the shard crashed; a resume then runs its job again

    @classmethod
    def from_error(cls, learner_count: int, error: Any) -> "ShardResult":
        reason, trace = " ".join(str(error).split())[:300], ""
        if not isinstance(error, UsageError):
            reason, trace = f"{type(error).__name__}: {reason}", "".join(traceback.format_exception(error))
        return cls(np.full((learner_count, len(COLUMNS)), np.nan), [reason] * learner_count, {}, trace)


def get_custom_rules(plan: Plan) -> dict[str, Rule]:
    """Return the registered rule that `plan` uses, if any."""
    return {name: RULES[name] for name in RULES.keys() - BUILT_IN_RULES if name == plan.settings.rule}


def serialize_job(job: Job) -> bytes:
    """A rule is sent by value, with the current values of the globals that it reads."""
    rules = get_custom_rules(job.plan)
    for rule in rules.values():
        module = sys.modules.get(rule.compute_next_value.__module__)
        if module and not module.__name__.startswith("qtorch."):
            cloudpickle.register_pickle_by_value(module)
    return serialize((job, rules), "use --jobs 1")


def run_serialized_job(context: WorkerContext | None, payload: bytes) -> list[ShardResult]:
    """An executor has no `context`, and so no channel for progress: its jobs count only when they finish."""
    job, rules = deserialize(payload)
    RULES.update(rules)
    report = context.report_progress if context else lambda fraction: None
    return run_job(job, report, default_threads=1)  # concurrent jobs must not oversubscribe the cores


class JobObserver(Observer):
    """Reports the progress, and records the curves of each shard."""

    def __init__(self, report_progress: ProgressCallback, learner_counts: Sequence[int]) -> None:
        self._report_progress = report_progress
        self.slices = [slice(*bounds) for bounds in pairwise(accumulate(learner_counts, initial=0))]
        self.curves: list[dict[str, list[CountedPoint]]] = [{} for _ in learner_counts]

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        if progress < 1:  # a job is complete only when its results are stored
            self._report_progress(progress)

    def on_snapshot(self, snapshot: Snapshot) -> None:
        all_points = summarize_groups(snapshot.step, snapshot.metrics, self.slices)
        for points, curves in zip(all_points, self.curves, strict=True):
            for tag, point in points.items():
                curves.setdefault(tag, []).append(point)


def run_job(job: Job, report: ProgressCallback, default_threads: int | None = None) -> list[ShardResult]:
    """Return a result for each shard. An exception fails all of them."""
    shards = [replace(each, threads=each.threads or default_threads) for each in job.shards.values()]
    observer = JobObserver(report, [each.seeds for each in shards])
    try:
        with Trainer(replace(job.plan, settings=shards[0]), [observer], shards) as trainer:
            trainer.run()
    except (Exception, SystemExit) as error:
        return [ShardResult.from_error(each.seeds, error) for each in shards]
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
        for learners, curves in zip(observer.slices, observer.curves, strict=True)
    ]


def estimate_seconds(job: Job, thread_count: int = 1) -> float:
    """Only the steps of a table, which are kernels, gain from `thread_count`."""
    settings, learner_count = job.plan.settings, sum(shard.seeds for shard in job.shards.values())
    steps = settings.steps or (settings.episodes or 0) * _STEPS_PER_EPISODE
    torch_step_count = steps / settings.num_envs
    if settings.backend != "eager" and "bins" not in settings.unused:
        torch_step_count *= 0 if "plan_every" in settings.unused else 2 / settings.plan_every
    learner_seconds = steps * (1 + settings.planning_steps) * _KERNEL_STEP_SECONDS
    kernel_seconds = learner_seconds * learner_count / min(thread_count, learner_count)
    return _JOB_OVERHEAD_SECONDS + torch_step_count * _TORCH_STEP_SECONDS + kernel_seconds


def count_workers(jobs: Sequence[Job], total_job_count: int, max_workers: int | None) -> int:
    """Return the most worker processes for the unfinished `jobs`; 0 runs them in this process.

    It follows from the settings, never from a measured time.
    """
    settings = [job.plan.settings for job in jobs]
    if not jobs or max_workers == 1 or (max_workers is None and any(x.device != "cpu" for x in settings)):
        return 0  # workers would compete for one GPU's memory
    core_count = count_threads(replace(settings[0], threads=None))
    worker_count = max_workers or max(1, core_count // max(x.threads or 1 for x in settings))
    env_specs = [job.plan.env_spec for job in jobs]
    if total_job_count > 1 and any(each.uses_gymnasium or each.is_batched for each in env_specs):
        return worker_count  # the cost of a step is unknown, and a user's code can crash its process
    serial_seconds = sum(estimate_seconds(job, count_threads(job.plan.settings)) for job in jobs)
    job_seconds = [estimate_seconds(job, job.plan.settings.threads or 1) for job in jobs]
    parallel_seconds = _WORKER_START_SECONDS + max(sum(job_seconds) / worker_count, *job_seconds)
    return worker_count if parallel_seconds < serial_seconds else 0


class WorkerPool(ThreadPoolExecutor):
    """Each thread drives a worker process. One that dies fails only its job, and the next job replaces it."""

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self._workers: dict[int, WorkerProcess] = {}  # by thread
        self._is_closed = False

    def run_in_worker(self, job: Job, report_progress: ProgressCallback) -> list[ShardResult]:
        if (worker := self._workers.get(threading.get_ident())) and worker.pending_count:
            worker.close()
        if worker is None or worker.pending_count:
            worker = self._workers[threading.get_ident()] = WorkerProcess()
        if self._is_closed:  # since this call began
            return []
        worker.send(run_serialized_job, serialize_job(job))
        return worker.receive(report_progress)

    def close(self) -> None:
        self._is_closed = True
        for worker in list(self._workers.values()):
            worker.kill()
        self.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.close()
