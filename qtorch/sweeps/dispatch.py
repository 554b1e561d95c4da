"""Distribution of jobs: to this process, to local workers, to a Dask cluster or to a caller's executor."""

import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from qtorch.errors import UsageError
from qtorch.sweeps.grid import Job, format_error
from qtorch.sweeps.jobs import (
    ProgressCallback,
    ShardResult,
    create_failures,
    run_job,
    run_serialized_job,
    serialize_job,
)
from qtorch.sweeps.scheduling import count_workers
from qtorch.worker_process import WorkerContext, WorkerProcess

_POLL_SECONDS = 0.25
type _Results = Iterator[tuple[int, list[ShardResult]]]  # each job's index and results, as it finishes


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
        yield Dispatcher(partial(threads.submit, run))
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
