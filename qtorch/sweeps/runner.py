"""`qtorch.sweep`: train every combination of some settings over many seeds, and store each job's results."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtorch.api.stored_settings import format_code_flags, merge_config_file
from qtorch.config.schema import format_flag, parse_settings
from qtorch.errors import UsageError
from qtorch.reporting.console import quote_argument
from qtorch.storage.run_directory import PathLike
from qtorch.sweeps.axes import Axes, VaryArgument, parse_axes
from qtorch.sweeps.directory import open_sweep_directory
from qtorch.sweeps.dispatch import (
    Dispatcher,
    ExecutorLostError,
    connect_to_dask,
    run_jobs,
    start_workers,
    wrap_executor,
)
from qtorch.sweeps.grid import Configuration, Job, create_configurations, partition_jobs
from qtorch.sweeps.job_store import JOBS, read_job_results, write_job_results
from qtorch.sweeps.jobs import ProgressCallback, ShardResult
from qtorch.sweeps.manifest import create_manifest, find_varied_code, format_vary_flags, restore_request
from qtorch.sweeps.results import Outcome, Sweep, rank_outcomes
from qtorch.sweeps.scheduling import Workload, count_workers, get_job_threads


def sweep(
    vary: VaryArgument = (),
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    config: PathLike | None = None,
    save: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: ProgressCallback = lambda fraction: None,
    **settings: Any,
) -> Sweep:
    """Train every combination in `vary`, such as {"alpha": [0.1, 0.5], "env.is_slippery": [True, False]}.

    The other settings are those of `train`. Jobs run in at most `jobs` local processes, on the Dask cluster
    at `scheduler`, or on `executor`. `progress` receives the completed fraction.
    """
    if resume is not None and out is not None:
        raise UsageError("--resume writes to the sweep's own directory; remove --out")
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise UsageError(f"--jobs must be a positive integer, not {jobs!r}")
    overrides = parse_settings(settings)
    base = merge_config_file(config, overrides)
    directory = None if out is None or not save else Path(out).expanduser()
    if resume is None:
        axes = parse_axes(vary)
    else:
        directory = Path(resume).expanduser()
        base, axes = restore_request(directory, base, vary)
    if conflicts := [name for name in axes if name in overrides]:
        raise UsageError(f"{conflicts[0]} is both given and varied; remove {format_flag(conflicts[0])}")
    configurations = create_configurations(base, axes)
    manifest = create_manifest(base, axes, configurations)

    with ExitStack() as stack:
        stack.enter_context(_interrupt_on_sigterm())
        directory = stack.enter_context(open_sweep_directory(directory, manifest)) if save else None
        try:
            all_jobs = partition_jobs(configurations)
            workloads = [_get_workload(job, configurations) for job in all_jobs]
            # The last task, best/, has one learner of a configuration that is not known yet.
            tracker = _ProgressTracker([*workloads, *[Workload(workloads[0].plan, 1)] * save], progress)
            open_dispatcher = partial(_open_dispatcher, len(all_jobs), jobs, scheduler, executor)
            outcomes = _run_sweep(all_jobs, configurations, directory, open_dispatcher, tracker)
            result = Sweep(directory, axes, rank_outcomes(outcomes))
            _require_winner(result)
            if directory is not None:
                result = _write_outputs(
                    result, directory, configurations, partial(tracker.update, len(all_jobs))
                )
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"interrupted{_format_resume_hint(directory, base, axes)}") from None
        except ExecutorLostError as error:
            raise ExecutorLostError(f"{error}{_format_resume_hint(directory, base, axes)}") from None
    return result


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _format_resume_hint(directory: Path | None, base: dict[str, Any], axes: Axes) -> str:
    if directory is None:
        return ""
    words = [str(directory), *(format_vary_flags(axes) if find_varied_code(axes) else ())]
    arguments = " ".join(map(quote_argument, words)) + format_code_flags(base)
    return f"; resume with: qtorch sweep --resume {arguments}"


def _get_workload(job: Job, configurations: Sequence[Configuration]) -> Workload:
    plan = configurations[job[0].configuration_index].get_plan()
    return Workload(plan, sum(shard.settings.seeds for shard in job))


class _ProgressTracker:
    """Combines the tasks' completed fractions, weighted by their estimated times."""

    def __init__(self, workloads: Sequence[Workload], report_progress: ProgressCallback) -> None:
        self._weights = [workload.estimate_seconds() for workload in workloads]
        self._fractions, self._report_progress = [0.0] * len(workloads), report_progress
        self._completed, self._total = 0.0, sum(self._weights)

    def update(self, index: int, fraction: float, is_reported: bool = True) -> None:
        self._completed += (fraction - self._fractions[index]) * self._weights[index]
        self._fractions[index] = fraction
        if is_reported:
            self._report_progress(min(1.0, round(self._completed / self._total, 9)))


def _open_dispatcher(
    job_count: int,
    max_workers: int | None,
    scheduler: str | None,
    executor: Executor | None,
    workloads: Sequence[Workload],
) -> AbstractContextManager[Dispatcher]:
    if executor is not None:
        return nullcontext(wrap_executor(executor))
    if scheduler is not None:
        return connect_to_dask(scheduler)
    worker_count = count_workers(workloads, job_count, max_workers)
    return start_workers(worker_count) if worker_count else nullcontext(Dispatcher())


def _run_sweep(
    jobs: Sequence[Job],
    configurations: Sequence[Configuration],
    directory: Path | None,
    open_dispatcher: Callable[[Sequence[Workload]], AbstractContextManager[Dispatcher]],
    tracker: _ProgressTracker,
) -> list[Outcome]:
    """Run the jobs whose results are not stored yet."""
    results: dict[int, list[ShardResult]] = {}
    workloads: dict[int, Workload] = {}
    for index, job in enumerate(jobs):
        if directory is not None and (stored := read_job_results(directory, index, job)):
            results[index] = stored
            tracker.update(index, 1, is_reported=False)
        else:
            workloads[index] = _get_workload(job, configurations)
    with open_dispatcher(list(workloads.values())) as dispatcher:
        pending = {}
        for index, workload in workloads.items():
            threads = get_job_threads(workload.plan, is_concurrent=dispatcher.submit is not None)
            pending[index] = [replace(s, settings=replace(s.settings, threads=threads)) for s in jobs[index]]
        for index, job_results in run_jobs(pending, configurations, dispatcher, tracker.update):
            if directory is not None:
                write_job_results(directory, index, job_results)
            results[index] = job_results
            tracker.update(index, 1)
    by_configuration: list[list[ShardResult]] = [[] for _ in configurations]
    for index, job in enumerate(jobs):
        for shard, result in zip(job, results[index], strict=True):
            by_configuration[shard.configuration_index].append(result)
    return list(map(Outcome, configurations, by_configuration))


def _require_winner(result: Sweep) -> None:
    winner = result.outcomes[0]
    if not len(winner.scores):
        has_tracebacks = result.path and any(result.path.glob(f"{JOBS}/*.error.txt"))
        hint = f" (the tracebacks are in {result.path / JOBS})" if result.path and has_tracebacks else ""
        raise UsageError(f"every configuration failed; {winner.label}: {winner.failures[0]}{hint}")


def _write_outputs(
    result: Sweep, directory: Path, configurations: Sequence[Configuration], report_progress: ProgressCallback
) -> Sweep:
    # Imported here, so that a sweep with save=False loads neither matplotlib nor TensorBoard.
    from qtorch.sweeps.exports import write_tables, write_tensorboard_runs
    from qtorch.sweeps.figures import write_figures
    from qtorch.sweeps.winner import write_winner

    write_tables(result, directory)
    write_tensorboard_runs(result, directory, configurations)
    write_figures(result, directory)
    failure_reason = write_winner(directory, result.outcomes[0].configuration, report_progress)
    report_progress(1)
    return replace(result, best_failure_reason=failure_reason)
