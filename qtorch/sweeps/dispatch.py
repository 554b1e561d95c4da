"""Distribution of jobs: to this process, to local workers, to a Dask cluster or to a caller's executor."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from qtorch.errors import UsageError
from qtorch.sweeps.grid import Configuration, Job, format_error
from qtorch.sweeps.jobs import ProgressCallback, ShardResult, run_job, run_serialized_job, serialize_job
from qtorch.sweeps.worker_pool import WorkerPool

_POLL_SECONDS = 0.25


class ExecutorLostError(UsageError):
    """The executor can run no more jobs, through no fault of a configuration."""


@dataclass(frozen=True)
class Dispatcher:
    """`submit` starts a serialized job elsewhere; None runs jobs in this process."""

    submit: Callable[[bytes, ProgressCallback], Future[list[ShardResult]]] | None = None
    check_connection: Callable[[], None] = lambda: None  # raises ExecutorLostError


def wrap_executor(executor: Executor) -> Dispatcher:
    """An executor has no channel for progress, so its jobs count only when they finish."""
    return Dispatcher(lambda payload, report_progress: executor.submit(run_serialized_job, payload))


@contextmanager
def start_workers(worker_count: int) -> Iterator[Dispatcher]:
    with closing(WorkerPool(worker_count)) as pool:
        yield Dispatcher(partial(pool.submit, run_serialized_job))


@contextmanager
def connect_to_dask(address: str) -> Iterator[Dispatcher]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    with ExitStack() as stack:
        # Dask logs a traceback for each failed reconnection; ExecutorLostError reports the loss once.
        logger = logging.getLogger("distributed.client")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL + 1)
        try:
            client = stack.enter_context(Client(address, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at --scheduler {address}: {error}") from None

        def check_connection() -> None:
            if client.status != "running":
                raise ExecutorLostError(f"lost the connection to the Dask scheduler at {address}")

        yield Dispatcher(wrap_executor(client.get_executor(pure=False)).submit, check_connection)


def _run_payloads(
    payloads: Mapping[int, bytes], dispatcher: Dispatcher, report_progress: Callable[[int, float], None]
) -> Iterator[tuple[int, list[ShardResult] | BaseException]]:
    """Yield each key as its payload finishes, with an exception if the payload's worker died."""
    assert dispatcher.submit is not None
    # Other threads only enqueue, so that report_progress runs on the caller's thread.
    messages: SimpleQueue[tuple[int, float | Future[list[ShardResult]]]] = SimpleQueue()

    def enqueue(key: int, message: float | Future[list[ShardResult]]) -> None:
        messages.put((key, message))

    futures = {}
    try:
        for key, payload in payloads.items():
            dispatcher.check_connection()
            futures[key] = dispatcher.submit(payload, partial(enqueue, key))
            futures[key].add_done_callback(partial(enqueue, key))
        while futures:
            try:
                key, message = messages.get(timeout=_POLL_SECONDS)
            except Empty:
                dispatcher.check_connection()
                continue
            if not isinstance(message, Future):
                report_progress(key, message)
                continue
            del futures[key]
            if message.cancelled() or message.exception():
                dispatcher.check_connection()
            if message.cancelled():
                raise ExecutorLostError("the executor cancelled a job")
            if isinstance(error := message.exception(), BrokenExecutor):
                raise error
            yield key, error or message.result()
    except BrokenExecutor as error:
        raise ExecutorLostError(f"the executor stopped working ({format_error(error)})") from None
    finally:
        for future in futures.values():
            future.cancel()


def run_jobs(
    jobs: Mapping[int, Job],
    configurations: Sequence[Configuration],
    dispatcher: Dispatcher,
    report_progress: Callable[[int, float], None],
) -> Iterator[tuple[int, list[ShardResult]]]:
    """Yield each job's index and results as it finishes.

    The shards of a job that failed as a whole run again separately, so that a failure stays with the
    configuration that caused it.
    """

    def run_batch(
        batch: Mapping[int, Job], report: Callable[[int, float], None]
    ) -> Iterator[tuple[int, list[ShardResult]]]:
        if dispatcher.submit is None:
            for key, job in batch.items():
                yield (
                    key,
                    run_job(job, configurations[job[0].configuration_index].get_plan, partial(report, key)),
                )
            return
        payloads = {
            key: serialize_job(job, configurations[job[0].configuration_index]) for key, job in batch.items()
        }
        for key, results in _run_payloads(payloads, dispatcher, report):
            if isinstance(results, BaseException):
                reason = format_error(results)
                results = [ShardResult.from_failure(s.settings.seeds, reason, reason) for s in batch[key]]
            yield key, results

    failed_indices = []
    for index, results in run_batch(jobs, report_progress):
        if len(results) > 1 and all(all(result.failures) for result in results):
            failed_indices.append(index)
        else:
            yield index, results
    for index in failed_indices:
        retried = dict(run_batch({key: [shard] for key, shard in enumerate(jobs[index])}, lambda *_: None))
        yield index, [retried[key][0] for key in sorted(retried)]
