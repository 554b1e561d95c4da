"""`qtorch.sweep`: train every combination of some settings over many seeds, in a resumable directory.

The directory has the request in sweep.json, and each job's results or traceback in jobs/.
"""

__lazy_modules__ = ["qtorch.sweeps.outputs"]  # with save=False, neither matplotlib nor TensorBoard loads

import json
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.api.stored_settings import format_code_flags, merge_config_file
from qtorch.config.parsing import format_object_name, is_object_name, parse_literal
from qtorch.config.schema import FIELDS, Overrides, format_flag, parse_settings
from qtorch.config.toml_file import format_toml
from qtorch.envs.fingerprint import compute_fingerprint, is_same_fingerprint
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import quote_argument
from qtorch.storage.run_directory import (
    SWEEP,
    PathLike,
    create_run_directory,
    create_subdirectory,
    format_json,
    lock_directory,
    report_write_errors,
    write_atomically,
)
from qtorch.sweeps import grid
from qtorch.sweeps.grid import Axes, Configuration, Job, VaryArgument, parse_axes
from qtorch.sweeps.jobs import (
    COLUMNS,
    Dispatcher,
    ExecutorLostError,
    ShardResult,
    count_workers,
    estimate_seconds,
)
from qtorch.sweeps.outputs import train_best_config, write_figures, write_tables, write_tensorboard_runs
from qtorch.sweeps.results import Outcome, Sweep, rank_outcomes
from qtorch.training.custom_code import find_code_settings, require_named_code

_VERSION = 2
_JOBS = "jobs"
type Manifest = dict[str, Any]  # the content of sweep.json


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
    progress: Callable[[float], Any] = lambda fraction: None,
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
    base, axes = _restore_request(directory, base, vary) if resume and directory else (base, parse_axes(vary))
    if conflicts := [name for name in axes if name in overrides]:
        raise UsageError(f"{conflicts[0]} is both given and varied; remove {format_flag(conflicts[0])}")
    configurations = grid.create_configurations(base, axes)
    all_jobs = grid.partition_jobs(configurations)
    best_run = Job(all_jobs[0].plan, {0: replace(all_jobs[0].plan.settings, seeds=1)})
    costs = np.array([estimate_seconds(job) for job in all_jobs + [best_run] * save])
    fractions = np.zeros_like(costs)

    def report_progress(job_index: int, fraction: float) -> None:
        fractions[job_index] = fraction
        progress(float(np.average(fractions, weights=costs)))

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        manifest = _create_manifest(base, axes, configurations)
        directory = stack.enter_context(_open_sweep_directory(directory, manifest)) if save else None
        try:
            finished = _read_job_results(directory, all_jobs) if directory else {}
            fractions[list(finished)] = 1
            pending = {index: job for index, job in enumerate(all_jobs) if index not in finished}
            with Dispatcher(executor) as dispatcher:
                if not executor and scheduler is not None:
                    dispatcher.connect_to_dask(scheduler)
                elif not executor and (count := count_workers([*pending.values()], len(all_jobs), jobs)):
                    dispatcher.start_workers(count)
                for index, job_results in dispatcher.run(pending, report_progress):
                    finished[index] = job_results
                    if directory:
                        _write_job_results(directory, index, job_results)
                    report_progress(index, 1)
            results = defaultdict(list)  # by the configuration's index
            for job_index, job in enumerate(all_jobs):
                for index, shard_result in zip(job.shards, finished[job_index], strict=True):
                    results[index].append(shard_result)
            outcomes = [Outcome(each, results[index]) for index, each in enumerate(configurations)]
            result = Sweep(directory, axes, rank_outcomes(outcomes))
            if not len((best := result.outcomes[0]).scores):
                has_tracebacks = directory and any(directory.glob(f"{_JOBS}/*.error.txt"))
                hint = f" (the tracebacks are in {Path(directory or '', _JOBS)})" if has_tracebacks else ""
                raise UsageError(f"every configuration failed; {best.label}: {best.failures[0]}{hint}")
            if directory is None:
                return result
            write_tables(result, directory)
            write_tensorboard_runs(result, directory, outcomes)
            write_figures(result, directory)
            reason = train_best_config(directory, best.configuration, partial(report_progress, -1))
            report_progress(-1, 1)
            return replace(result, best_failure_reason=reason)
        except (KeyboardInterrupt, ExecutorLostError) as error:
            words = " ".join(map(quote_argument, [str(directory), *_list_vary_flags(axes)]))
            hint = f"; resume with: qtorch sweep --resume {words}{format_code_flags(base)}" if save else ""
            cause = error if isinstance(error, ExecutorLostError) else "interrupted"
            raise type(error)(f"{cause}{hint}") from None


def _format_literal(value: Any) -> str:
    """Return repr(value), or <Name> for a class or a function, which a file cannot hold."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return repr(tuple(format_object_name(item) if callable(item) else item for item in value))
    return repr(format_object_name(value) if callable(value) or isinstance(value, FiniteMDP) else value)


def _create_manifest(base: Overrides, axes: Axes, configurations: Sequence[Configuration]) -> Manifest:
    plans = [each.plan for each in configurations if each.plan]
    resolved, settings = plans[0].settings, dict(base)
    if "env" not in axes:
        settings |= {"env": resolved.env} | ({"map": resolved.map} if resolved.map else {})
    if "env_args" in settings:  # as text, so that an argument that is not a literal leaves the others intact
        settings["env_args"] = [f"{key}={value!r}" for key, value in settings["env_args"].items()]
    return {
        "version": _VERSION,
        # The settings that were given, and the varied values, as Python literals.
        "settings": {name: _format_literal(value) for name, value in settings.items()},
        "vary": {name: list(map(_format_literal, values)) for name, values in axes.items()},
        "configurations": [format_toml(x.plan.settings) if x.plan else x.label for x in configurations],
        "fingerprints": [  # of each valid configuration's environment, and of the user's other code
            f"{plan.env_spec.fingerprint}:{compute_fingerprint(plan.code, grid.get_custom_rules(plan))}"
            for plan in plans
        ],
    }


def _read_manifest(directory: Path) -> Manifest:
    path, remedy = directory / SWEEP, "repeat the sweep with another --out"
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["version"] == 1:
            raise UsageError(f"{path} is from an earlier qtorch, with other random streams; {remedy}")
        lists = [manifest["settings"].values(), manifest["configurations"], manifest["fingerprints"]]
        texts = [text for each in (*lists, *manifest["vary"].values()) for text in each]
        if manifest["version"] == _VERSION and all(isinstance(text, str) for text in texts):
            return manifest
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give the directory of a sweep") from None
    except (json.JSONDecodeError, UnicodeError, TypeError, KeyError, AttributeError):
        pass
    raise UsageError(f"{path} is corrupt, or from a newer qtorch; {remedy}")


def _restore_request(
    directory: Path, overrides: Overrides, vary: VaryArgument
) -> tuple[dict[str, Any], Axes]:
    """Return the settings and axes of a resumed sweep. The caller must name any custom code again."""
    manifest = _read_manifest(directory)
    stored = parse_settings({name: parse_literal(text) for name, text in manifest["settings"].items()})
    require_named_code(stored, overrides, directory)
    axes = parse_axes(vary or {name: map(parse_literal, texts) for name, texts in manifest["vary"].items()})
    if not vary and (code := _find_varied_code(axes)):
        raise UsageError(
            f"{directory} varies custom code ({', '.join(code)}), which qtorch imports only if you name it; "
            "give every --vary again",
            () if any(map(is_object_name, code)) else tuple(_list_vary_flags(axes)),
        )
    return stored | dict(overrides), axes


def _find_varied_code(axes: Axes) -> list[str]:
    found = (find_code_settings({name: value}) for name, values in axes.items() for value in values)
    return [item for each in found for items in each.values() for item in items]


def _list_vary_flags(axes: Axes) -> list[str]:
    """Return the command-line words that a resume needs: all of `axes` if they name code, or else none."""
    words = []
    for name, values in axes.items() if _find_varied_code(axes) else ():
        texts = (value if isinstance(value, str) and name in FIELDS else repr(value) for value in values)
        words += ["--vary", f"{name}={','.join(texts)}"]
    return words


@contextmanager
def _open_sweep_directory(out: Path | None, manifest: Manifest) -> Iterator[Path]:
    """Create or reopen the sweep's directory, and lock it. A refused sweep leaves nothing behind."""
    if out is not None and (out / SWEEP).exists():
        with lock_directory(out):
            stored = _read_manifest(out)
            # A sweep without results has nothing to protect, and must not block the corrected command.
            if any(out.glob(f"{_JOBS}/*.json")) or (out / "results.csv").exists():
                if stored["configurations"] != manifest["configurations"]:
                    raise UsageError(f"{out} holds a sweep with other settings; choose another --out")
                if not all(map(is_same_fingerprint, stored["fingerprints"], manifest["fingerprints"])):
                    raise UsageError(
                        f"the environment or other custom code has changed since the sweep in {out} ran, "
                        "so its results do not apply; start a new sweep with another --out"
                    )
            write_atomically(out / SWEEP, format_json(manifest))
            yield out
        return
    new_parents = [path for path in (out or Path("runs", "sweep")).parents if not path.exists()]
    try:
        with create_run_directory(out, "sweep_" + "_".join(manifest["vary"])) as directory:
            write_atomically(directory / SWEEP, format_json(manifest))
            try:
                yield directory
            except UsageError as error:
                if not isinstance(error, ExecutorLostError) and not (directory / _JOBS).exists():
                    (directory / SWEEP).unlink()
                raise
    finally:
        with suppress(OSError):  # they are not empty
            for path in new_parents:
                path.rmdir()


def _write_job_results(directory: Path, job_index: int, results: Sequence[ShardResult]) -> None:
    """A job that crashed, or whose learners all failed, gets no results file, so a resume runs it again."""
    if tracebacks := "\n".join(result.traceback for result in results if result.traceback):
        write_atomically(create_subdirectory(directory, _JOBS) / f"{job_index}.error.txt", tracebacks)
    elif not all(all(result.failures) for result in results):
        shards = [{"values": x.values.tolist(), "failures": x.failures, "curves": x.curves} for x in results]
        path = create_subdirectory(directory, _JOBS) / f"{job_index}.json"
        write_atomically(path, json.dumps({"columns": COLUMNS, "shards": shards}))
        with report_write_errors(path):
            path.with_suffix(".error.txt").unlink(missing_ok=True)


def _read_job_results(directory: Path, jobs: Sequence[Job]) -> dict[int, list[ShardResult]]:
    """Return the results of each finished job, by its index."""
    results = {}
    for index, job in enumerate(jobs):
        try:
            if (path := directory / _JOBS / f"{index}.json").exists():
                shards = zip(job.shards.values(), json.loads(path.read_bytes())["shards"], strict=True)
                results[index] = [
                    ShardResult(
                        np.array(stored["values"], dtype=float).reshape(shard.seeds, len(COLUMNS)),
                        list(stored["failures"]),
                        {tag: list(map(tuple, points)) for tag, points in stored["curves"].items()},
                    )
                    for shard, stored in shards
                ]
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"cannot read {path}; delete it, and --resume runs that job again") from None
    return results
