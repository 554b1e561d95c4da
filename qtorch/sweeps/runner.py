"""`qtorch.sweep`: train every combination of some settings over many seeds, and store each job's results."""

__lazy_modules__ = ["qtorch.sweeps.outputs"]  # with save=False, neither matplotlib nor TensorBoard loads

import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtorch.api.stored_settings import format_code_flags, merge_config_file
from qtorch.config.schema import format_flag, parse_settings
from qtorch.errors import UsageError
from qtorch.reporting.console import quote_argument
from qtorch.storage.run_directory import PathLike
from qtorch.sweeps.axes import VaryArgument, parse_axes
from qtorch.sweeps.directory import (
    JOBS,
    create_manifest,
    list_vary_flags,
    open_sweep_directory,
    read_job_results,
    restore_request,
    write_job_results,
)
from qtorch.sweeps.dispatch import ExecutorLostError, ProgressTracker, open_dispatcher, run_jobs
from qtorch.sweeps.grid import Job, create_configurations, partition_jobs
from qtorch.sweeps.jobs import ProgressCallback, ShardResult
from qtorch.sweeps.outputs import train_best_config, write_figures, write_tables, write_tensorboard_runs
from qtorch.sweeps.results import Outcome, Sweep, rank_outcomes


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
    directory = None if (path := resume or out) is None else Path(path).expanduser()
    base, axes = restore_request(directory, base, vary) if resume and directory else (base, parse_axes(vary))
    if conflicts := [name for name in axes if name in overrides]:
        raise UsageError(f"{conflicts[0]} is both given and varied; remove {format_flag(conflicts[0])}")
    configurations = create_configurations(base, axes)
    all_jobs = partition_jobs(configurations)
    tracker = ProgressTracker(all_jobs, save, progress)
    open_job_dispatcher = partial(open_dispatcher, len(all_jobs), jobs, scheduler, executor)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        manifest = create_manifest(base, axes, configurations)
        directory = stack.enter_context(open_sweep_directory(directory, manifest)) if save else None
        try:
            results = _run_unfinished_jobs(all_jobs, directory, open_job_dispatcher, tracker)
            outcomes = [Outcome(each, results[index]) for index, each in enumerate(configurations)]
            result = Sweep(directory, axes, rank_outcomes(outcomes))
            if not len((best := result.outcomes[0]).scores):
                has_tracebacks = directory and any(directory.glob(f"{JOBS}/*.error.txt"))
                hint = f" (the tracebacks are in {Path(directory or '', JOBS)})" if has_tracebacks else ""
                raise UsageError(f"every configuration failed; {best.label}: {best.failures[0]}{hint}")
            if directory is None:
                return result
            write_tables(result, directory)
            write_tensorboard_runs(result, directory, outcomes)
            write_figures(result, directory)
            reason = train_best_config(directory, best.configuration, partial(tracker.update, len(all_jobs)))
            tracker.update(len(all_jobs), 1)
            return replace(result, best_failure_reason=reason)
        except (KeyboardInterrupt, ExecutorLostError) as error:
            words = " ".join(map(quote_argument, [str(directory), *list_vary_flags(axes)]))
            hint = f"; resume with: qtorch sweep --resume {words}{format_code_flags(base)}" if save else ""
            cause = error if isinstance(error, ExecutorLostError) else "interrupted"
            raise type(error)(f"{cause}{hint}") from None


def _run_unfinished_jobs(
    jobs: Sequence[Job], directory: Path | None, open_job_dispatcher: Callable, tracker: ProgressTracker
) -> dict[int, list[ShardResult]]:
    """Return the stored and the new results, by the configuration's index."""
    results, pending = {}, {}
    for index, job in enumerate(jobs):
        if directory is not None and (stored := read_job_results(directory, index, job)):
            results[index] = stored
            tracker.update(index, 1)
        else:
            pending[index] = job
    with open_job_dispatcher(list(pending.values())) as dispatcher:
        for index, job_results in run_jobs(pending, dispatcher, tracker.update):
            results[index] = job_results
            if directory is not None:
                write_job_results(directory, index, job_results)
            tracker.update(index, 1)
    by_configuration = defaultdict(list)
    for index, job in enumerate(jobs):
        for configuration_index, result in zip(job.shards, results[index], strict=True):
            by_configuration[configuration_index].append(result)
    return by_configuration
