"""Distribution of jobs: to this process, to local workers, to a Dask cluster or to a caller's executor.

The choice follows from the settings, never from a measured time.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import count_threads
from qtorch.sweeps.grid import Job, format_error
from qtorch.sweeps.jobs import (
    ProgressCallback,
    ShardResult,
    create_failures,
    run_job,
    run_serialized_job,
    serialize_job,
)
from qtorch.worker_process import WorkerContext, WorkerProcess

# Orders of magnitude on a current CPU, in seconds.
_WORKER_START_SECONDS = 3.0  # mostly importing torch
_JOB_OVERHEAD_SECONDS = 0.1  # logs and evaluations
_KERNEL_STEP_SECONDS = 5e-8  # for each environment
_TORCH_STEP_SECONDS = 1e-3  # one vector step of all learners; a planning round takes two
_STEPS_PER_EPISODE = 50
_POLL_SECONDS = 0.25
type _Results = Iterator[tuple[int, list[ShardResult]]]  # each job's index and results, as it finishes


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


class ProgressTracker:
    """Combines the completed fractions of the jobs, and then of the run best/, weighted by their cost."""

    def __init__(self, jobs: Sequence[Job], has_best_run: bool, report_progress: Callable) -> None:
        best_run = Job(jobs[0].plan, {0: replace(jobs[0].plan.settings, seeds=1)})
        self._weights = list(map(estimate_seconds, [*jobs, *[best_run] * has_best_run]))
        self._fractions, self._report_progress = [0.0] * len(self._weights), report_progress
        self._completed, self._total = 0.0, sum(self._weights)

    def update(self, index: int, fraction: float) -> None:
        self._completed += (fraction - self._fractions[index]) * self._weights[index]
        self._fractions[index] = fraction
        self._report_progress(min(1.0, round(self._completed / self._total, 9)))


class ExecutorLostError(UsageError):
    """The executor can run no more jobs, through no fault of a configuration."""


class Dispatcher(NamedTuple):
    submit: Callable[[Job, ProgressCallback], Future[list[ShardResult]]]
    is_connected: Callable[[], bool] = lambda: True


def open_dispatcher(
    job_count: int, max_workers: int | None, scheduler: str | None, executor: Executor | None, jobs: list[Job]
) -> AbstractContextManager[Dispatcher | None]:
    """`jobs` are the unfinished ones among the sweep's `job_count`. None runs them in this process."""
    if executor is not None:
        return nullcontext(_wrap_executor(executor))
    if scheduler is not None:
        return _connect_to_dask(scheduler)
    worker_count = count_workers(jobs, job_count, max_workers)
    return _start_workers(worker_count) if worker_count else nullcontext()


def _wrap_executor(executor: Executor) -> Dispatcher:
    """An executor has no channel for progress, so its jobs count only when they finish."""
    return Dispatcher(lambda job, report_progress: executor.submit(run_serialized_job, serialize_job(job)))


def _run_in_worker(context: WorkerContext, payload: bytes) -> list[ShardResult]:
    return run_serialized_job(payload, context.report_progress)


@contextmanager
def _start_workers(worker_count: int) -> Iterator[Dispatcher]:
    """A thread drives each worker. A worker that dies fails only its job, and the next job replaces it."""
    workers = [WorkerProcess() for _ in range(worker_count)]
    idle_indices, threads = list(range(worker_count)), ThreadPoolExecutor(worker_count)

    def run(job: Job, report_progress: ProgressCallback) -> list[ShardResult]:
        index = idle_indices.pop()
        try:
            if workers[index].pending_count:
                workers[index].close()
                workers[index] = WorkerProcess()
            workers[index].send(_run_in_worker, serialize_job(job))
            return workers[index].receive(report_progress)
        finally:
            idle_indices.append(index)

    try:
        yield Dispatcher(lambda job, report_progress: threads.submit(run, job, report_progress))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
        threads.shutdown()
        for worker in workers:
            worker.close()


@contextmanager
def _connect_to_dask(address: str) -> Iterator[Dispatcher]:
    with ExitStack() as stack:
        try:
            from distributed import Client  # an optional dependency

            # Dask logs a traceback for each failed reconnection; ExecutorLostError reports the loss once.
            logger = logging.getLogger("distributed.client")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
            client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
        except ImportError:
            raise UsageError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at --scheduler {address}: {error}") from None
        submit = _wrap_executor(client.get_executor(pure=False)).submit
        yield Dispatcher(submit, lambda: client.status == "running")


def _run_elsewhere(jobs: Mapping[int, Job], dispatcher: Dispatcher, report_progress: Callable) -> _Results:
    # Other threads only enqueue, so that report_progress runs on the caller's thread.
    messages: SimpleQueue[tuple[int, float | Future[list[ShardResult]]]] = SimpleQueue()

    def enqueue(index: int, message: Any) -> None:
        messages.put((index, message))

    futures = {}
    try:
        for index, job in jobs.items():
            futures[index] = dispatcher.submit(job, partial(enqueue, index))
            futures[index].add_done_callback(partial(enqueue, index))
        while futures:
            if not dispatcher.is_connected():
                raise BrokenExecutor
            try:
                index, message = messages.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if not isinstance(message, Future):
                report_progress(index, message)
                continue
            error = BrokenExecutor("it cancelled a job") if message.cancelled() else message.exception()
            if isinstance(error, BrokenExecutor | UsageError) or (error and not dispatcher.is_connected()):
                raise error
            del futures[index]
            yield index, create_failures(jobs[index], error) if error else message.result()
    except Exception as error:
        if not dispatcher.is_connected():
            raise ExecutorLostError("lost the connection to the Dask scheduler") from None
        if isinstance(error, BrokenExecutor):
            raise ExecutorLostError(f"the executor stopped working ({format_error(error)})") from None
        raise
    finally:
        for future in futures.values():
            future.cancel()


def run_jobs(jobs: Mapping[int, Job], dispatcher: Dispatcher | None, report_progress: Callable) -> _Results:
    """Without `dispatcher`, run them in this process. `report_progress` takes a job's index and a fraction.

    The shards of a job that failed as a whole run again separately, so that a failure stays with the
    configuration that caused it.
    """
    finished = (
        _run_elsewhere(jobs, dispatcher, report_progress)
        if dispatcher
        else ((index, run_job(job, partial(report_progress, index))) for index, job in jobs.items())
    )
    for index, results in finished:
        if len(results) > 1 and all(all(result.failures) for result in results):
            shards = {key: Job(jobs[index].plan, {key: each}) for key, each in jobs[index].shards.items()}
            retried = dict(run_jobs(shards, dispatcher, lambda *_: None))
            results = [retried[key][0] for key in shards]
        yield index, results
