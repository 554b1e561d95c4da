"""Running jobs: in this process, in local workers, on a Dask cluster or on a caller's executor.

The choice follows from the settings, never from a measured time. A job's results are plain data.
"""

import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import numpy as np

from qtorch.agents.tabular.rules import RULES
from qtorch.envs.user_code import deserialize, serialize
from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import count_threads
from qtorch.reporting.history import CountedPoint, summarize_groups
from qtorch.sweeps.grid import Job, format_error, get_custom_rules
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.trainer import Trainer
from qtorch.worker_process import WorkerContext, WorkerProcess

ProgressCallback = Callable[[float], Any]  # receives the completed fraction
COLUMNS = ("score", "greedy_return", "exact_return", "mean_exploring_return", "steps_taken")
_POLL_SECONDS = 0.25
# Orders of magnitude on a current CPU, in seconds.
_WORKER_START_SECONDS = 3.0  # mostly importing torch
_JOB_OVERHEAD_SECONDS = 0.1  # logs and evaluations
_KERNEL_STEP_SECONDS = 5e-8  # for each environment
_TORCH_STEP_SECONDS = 1e-3  # one vector step of all learners; a planning round takes two
_STEPS_PER_EPISODE = 50
type _Results = Iterator[tuple[int, list[ShardResult]]]  # each job's index and results, as it finishes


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
    """Return the number of worker processes for the unfinished `jobs`; 0 runs them in this process."""
    settings = [job.plan.settings for job in jobs]
    if not jobs or max_workers == 1 or (max_workers is None and any(x.device != "cpu" for x in settings)):
        return 0  # workers would compete for one GPU's memory
    core_count = count_threads(replace(settings[0], threads=None))
    worker_count = min(len(jobs), max_workers or max(1, core_count // max(x.threads or 1 for x in settings)))
    env_specs = [job.plan.env_spec for job in jobs]
    if total_job_count > 1 and any(each.uses_gymnasium or each.is_batched for each in env_specs):
        return worker_count  # the cost of a step is unknown, and a user's code can crash its process
    serial_seconds = sum(estimate_seconds(job, count_threads(job.plan.settings)) for job in jobs)
    job_seconds = [estimate_seconds(job, job.plan.settings.threads or 1) for job in jobs]
    parallel_seconds = _WORKER_START_SECONDS + max(sum(job_seconds) / worker_count, *job_seconds)
    return worker_count if parallel_seconds < serial_seconds else 0


class ExecutorLostError(UsageError):
    """The executor can run no more jobs, through no fault of a configuration."""


class Dispatcher(ExitStack):
    """Runs jobs on `executor`, which `start_workers` and `connect_to_dask` set, or else in this process."""

    def __init__(self, executor: Executor | None) -> None:
        super().__init__()
        self._executor, self._is_connected = executor, lambda: True
        self._workers: list[WorkerProcess] = []

    def start_workers(self, worker_count: int) -> None:
        """A thread drives each worker. A worker that dies fails only its job; the next job replaces it."""
        self._workers = [WorkerProcess() for _ in range(worker_count)]
        self._idle_indices, self._executor = list(range(worker_count)), ThreadPoolExecutor(worker_count)
        self.callback(self._stop_workers, self._executor)

    def _run_in_worker(self, job: Job, report_progress: ProgressCallback) -> list[ShardResult]:
        workers, index = self._workers, self._idle_indices.pop()
        try:
            if workers[index].pending_count:
                workers[index].close()
                workers[index] = WorkerProcess()
            workers[index].send(run_serialized_job, serialize_job(job))
            return workers[index].receive(report_progress)
        finally:
            self._idle_indices.append(index)

    def _stop_workers(self, threads: Executor) -> None:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        threads.shutdown()
        for worker in self._workers:
            worker.close()

    def connect_to_dask(self, address: str) -> None:
        try:
            from distributed import Client  # an optional dependency

            # Dask logs a traceback for each failed reconnection; ExecutorLostError reports the loss once.
            logger = logging.getLogger("distributed.client")
            self.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
            client = self.enter_context(Client(address, timeout=10, set_as_default=False))
        except ImportError:
            raise UsageError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at --scheduler {address}: {error}") from None
        self._executor = client.get_executor(pure=False)
        self._is_connected = lambda: client.status == "running"

    def run(self, jobs: Mapping[int, Job], report_progress: Callable[[int, float], Any]) -> _Results:
        """`report_progress` takes a job's index and a fraction.

        The shards of a job that failed as a whole run again separately, so that a failure stays with the
        configuration that caused it.
        """
        local = ((index, run_job(job, partial(report_progress, index))) for index, job in jobs.items())
        executor = self._executor
        for index, results in self._submit(executor, jobs, report_progress) if executor else local:
            if len(results) > 1 and all(all(result.failures) for result in results):
                shards = {key: Job(jobs[index].plan, {key: each}) for key, each in jobs[index].shards.items()}
                retried = dict(self.run(shards, lambda *_: None))
                results = [retried[key][0] for key in shards]
            yield index, results

    def _submit(self, executor: Executor, jobs: Mapping[int, Job], report_progress: Callable) -> _Results:
        # Other threads only enqueue, so that report_progress runs on the caller's thread.
        messages: SimpleQueue[tuple[int, float | Future[list[ShardResult]]]] = SimpleQueue()
        futures = {}
        try:
            for index, job in jobs.items():
                enqueue = partial(lambda *message: messages.put(message), index)
                if self._workers:
                    futures[index] = executor.submit(self._run_in_worker, job, enqueue)
                else:
                    futures[index] = executor.submit(run_serialized_job, None, serialize_job(job))
                futures[index].add_done_callback(enqueue)
            while futures:
                if not self._is_connected():
                    raise BrokenExecutor
                try:
                    index, message = messages.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if not isinstance(message, Future):
                    report_progress(index, message)
                    continue
                error = BrokenExecutor("it cancelled a job") if message.cancelled() else message.exception()
                if isinstance(error, BrokenExecutor | UsageError) or (error and not self._is_connected()):
                    raise error
                del futures[index]
                yield index, create_failures(jobs[index], error) if error else message.result()
        except Exception as error:
            if not self._is_connected():
                raise ExecutorLostError("lost the connection to the Dask scheduler") from None
            if isinstance(error, BrokenExecutor):
                raise ExecutorLostError(f"the executor stopped working ({format_error(error)})") from None
            raise
        finally:
            for future in futures.values():
                future.cancel()
