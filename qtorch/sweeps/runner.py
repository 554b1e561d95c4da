"""`qtorch.sweep`, and the runner that it shares with `qtorch.tune`."""

__lazy_modules__ = ["qtorch.sweeps.outputs"]  # with save=False, neither matplotlib nor TensorBoard loads

import logging
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

import qtorch.sweeps.outputs as outputs
from qtorch.api.stored_settings import format_code_flags, merge_config_file
from qtorch.config.schema import format_flag, parse_settings
from qtorch.errors import UsageError, quote_argument
from qtorch.storage.run_directory import SWEEP, PathLike
from qtorch.sweeps import grid, jobs, manifest
from qtorch.sweeps.grid import Configuration, Job, VaryArgument
from qtorch.sweeps.jobs import ProgressCallback, ShardResult, WorkerPool
from qtorch.sweeps.results import Outcome, Sweep, rank_outcomes

_POLL_SECONDS = 0.25
type _Results = Iterator[tuple[int, list[ShardResult]]]  # each job's index and results, as it finishes


class Runner(ExitStack):
    """Runs rounds of configurations for one request, and stores each job's results as it finishes."""

    def __init__(
        self,
        command: str,
        vary: VaryArgument,
        /,
        out: PathLike | None = None,
        resume: PathLike | None = None,
        config: PathLike | None = None,
        save: bool = True,
        jobs: int | None = None,
        scheduler: str | None = None,
        executor: Executor | None = None,
        progress: ProgressCallback = lambda fraction: None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if resume is not None and out is not None:
            raise UsageError("--resume writes to the sweep's own directory; remove --out")
        if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
            raise UsageError(f"--jobs must be a positive integer, not {jobs!r}")
        overrides = parse_settings(settings)
        self.base, self.axes = merge_config_file(config, overrides), grid.parse_axes(vary, command == "tune")
        self._out = None if (path := resume or out) is None else Path(path).expanduser()
        self.stored = manifest.read_manifest(self._out) if resume and self._out else {}
        if self._out and self.stored:
            if (owner := "tune" if "trials" in self.stored else "sweep") != command:
                raise UsageError(f"{resume} is from qtorch {owner}; use qtorch {owner} --resume")
            self.base, self.axes = manifest.restore_request(self._out, self.base, vary)
        if conflicts := [name for name in self.axes if name in overrides]:
            raise UsageError(f"{conflicts[0]} is both given and varied; remove {format_flag(conflicts[0])}")
        self._command, self._save, self._progress, self._max_workers = command, save, progress, jobs
        self._scheduler, self._executor, self._is_connected = scheduler, executor, lambda: True
        self._job_count, self._fraction = 0, 0.0
        self.directory: Path | None = None

    @contextmanager
    def open(self, request: manifest.Manifest) -> Iterator[None]:
        """Hold the directory and the executor. An interruption gets the command that resumes."""
        with self:
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
                self.callback(signal.signal, signal.SIGTERM, previous_handler)
            if self._executor is None and self._scheduler is not None:
                self._connect_to_dask(self._scheduler)
            if self._save:
                name = "_".join([self._command, *self.axes])
                self.directory = self.enter_context(manifest.open_sweep_directory(self._out, name, request))
            words = " ".join(map(quote_argument, [str(self.directory), *manifest.list_vary_flags(self.axes)]))
            hint = f"; resume with: qtorch {self._command} --resume {words}{format_code_flags(self.base)}"
            try:
                yield
            except KeyboardInterrupt:
                raise KeyboardInterrupt(f"interrupted{hint * self._save}") from None
            except Exception as error:
                if not self._is_connected():
                    raise UsageError(
                        f"lost the connection to the Dask scheduler{hint * self._save}"
                    ) from None
                if isinstance(error, BrokenExecutor):
                    raise UsageError(f"the executor stopped working: {error}{hint * self._save}") from None
                if self.directory and not (self.directory / manifest.JOBS).exists():
                    (self.directory / SWEEP).unlink()  # a refused request leaves nothing behind
                raise

    def _connect_to_dask(self, address: str) -> None:
        try:
            from distributed import Client  # an optional dependency

            # Dask logs a traceback for each failed reconnection; `open` reports the loss once.
            logger = logging.getLogger("distributed.client")
            self.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
            client = self.enter_context(Client(address, timeout=30, set_as_default=False))
        except ImportError:
            raise UsageError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
        except (OSError, ValueError) as error:
            raise UsageError(f"no Dask scheduler answers at --scheduler {address}: {error}") from None
        self._executor = client.get_executor(pure=False)
        self._is_connected = lambda: client.status == "running"

    def run(self, configurations: Sequence[Configuration], progress_end: float) -> list[Outcome]:
        """Return an outcome for each configuration. The reported progress rises to `progress_end`."""
        first_index, progress_start = self._job_count, self._fraction
        all_jobs = dict(enumerate(grid.partition_jobs(configurations, first_index), first_index))
        self._job_count, self._fraction = first_index + len(all_jobs), progress_end
        costs, fractions = [*map(jobs.estimate_seconds, all_jobs.values())], np.zeros(len(all_jobs))

        def report_progress(index: int, fraction: float) -> None:
            fractions[index - first_index] = fraction
            done = float(np.average(fractions, weights=costs))
            self._progress(progress_start + (progress_end - progress_start) * done)

        finished, pending = {}, dict[int, Job]()
        for index, job in all_jobs.items():
            finished[index] = manifest.read_job_results(self.directory, index, job) if self.directory else []
            fractions[index - first_index] = bool(finished[index])
            pending |= {} if finished[index] else {index: job}
        worker_count = jobs.count_workers([*pending.values()], len(all_jobs), self._max_workers)
        if self._executor is None and worker_count:
            self._executor = WorkerPool(worker_count)
            self.callback(self._executor.close)
        for index, finished[index] in self._run_jobs(pending, report_progress):
            if self.directory:
                manifest.write_job_results(self.directory, index, all_jobs[index], finished[index])
            report_progress(index, 1)
        results = defaultdict(list)  # by the configuration's index
        for job_index, job in all_jobs.items():
            for index, shard_result in zip(job.shards, finished[job_index], strict=True):
                results[index].append(shard_result)
        return [Outcome(each, results[index]) for index, each in enumerate(configurations)]

    def _run_jobs(self, pending: Mapping[int, Job], report: Callable[[int, float], Any]) -> _Results:
        """The shards of a job that failed as a whole run again separately, to find the one that caused it."""
        local = ((index, jobs.run_job(job, partial(report, index))) for index, job in pending.items())
        for index, results in self._submit(self._executor, pending, report) if self._executor else local:
            if len(results) > 1 and all(all(result.failures) for result in results):
                shards = {key: Job(pending[index].plan, {key: x}) for key, x in pending[index].shards.items()}
                retried = dict(self._run_jobs(shards, lambda *_: None))
                results = [retried[key][0] for key in shards]
            yield index, results

    def _submit(self, executor: Executor, pending: Mapping[int, Job], report: Callable) -> _Results:
        # Other threads only enqueue, so that `report` runs on the caller's thread.
        messages: SimpleQueue[tuple[int, float | Future[list[ShardResult]]]] = SimpleQueue()
        for index, job in pending.items():
            enqueue = partial(lambda *message: messages.put(message), index)
            if isinstance(executor, WorkerPool):
                future = executor.submit(executor.run_in_worker, job, enqueue)
            else:
                future = executor.submit(jobs.run_serialized_job, None, jobs.serialize_job(job))
            future.add_done_callback(enqueue)
            self.callback(future.cancel)
        remaining = dict(pending)
        while remaining:
            message = None
            with suppress(Empty):
                index, message = messages.get(timeout=_POLL_SECONDS)
            if not self._is_connected() or (isinstance(message, Future) and message.cancelled()):
                raise BrokenExecutor("it cancelled a job")
            if isinstance(message, Future):
                if isinstance(error := message.exception(), BrokenExecutor | UsageError):
                    raise error
                failures = (
                    ShardResult.from_error(x.seeds, error) for x in remaining.pop(index).shards.values()
                )
                yield index, list(failures) if error else message.result()
            elif message is not None:
                report(index, message)

    def require_scores(self, best: Outcome) -> None:
        if not len(best.scores):
            tracebacks = list(self.directory.glob(f"{manifest.JOBS}/*.error.txt")) if self.directory else []
            hint = f" (the tracebacks are in {tracebacks[0].parent})" if tracebacks else ""
            raise UsageError(f"every configuration failed; {best.label}: {best.failures[0]}{hint}")

    def write_outputs(self, result: Sweep, outcomes: Sequence[Outcome]) -> None:
        """`outcomes` has those of `result` in the order of their TensorBoard runs."""
        if directory := self.directory:
            outputs.write_tables(result, directory)
            outputs.write_tensorboard_runs(result, directory, outcomes)
            outputs.write_curve_figures(result, directory)
            result.best_failure_reason = outputs.train_best_config(
                directory, result.outcomes[0], lambda x: self._progress(1 - (1 - self._fraction) * (1 - x))
            )
        self._progress(1.0)


def sweep(vary: VaryArgument = (), **options: Any) -> Sweep:
    """Train every combination in `vary`, such as {"alpha": [0.1, 0.5], "env.is_slippery": [True, False]}.

    `options` are those of `train`, and these: jobs run in at most `jobs` local processes, on the Dask cluster
    at `scheduler`, or on `executor`; `progress` receives the completed fraction.
    """
    runner = Runner("sweep", vary, **options)
    if not runner.axes:
        raise UsageError("a sweep needs --vary KEY=A,B,C, such as --vary alpha=0.1,0.5")
    configurations = grid.create_configurations(runner.base, runner.axes)
    with runner.open(manifest.create_manifest(runner.base, runner.axes, configurations)):
        outcomes = runner.run(configurations, progress_end=0.95)
        result = Sweep(runner.directory, runner.axes, rank_outcomes(outcomes))
        runner.require_scores(result.outcomes[0])
        if result.path:
            outputs.write_sensitivity_figure(result, result.path)
        runner.write_outputs(result, outcomes)
    return result
