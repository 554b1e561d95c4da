"""A sweep's directory, and its jobs/: each finished job's results, and each crashed job's traceback."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from qtorch.errors import UsageError
from qtorch.storage.run_directory import (
    SWEEP,
    create_subdirectory,
    format_json,
    lock_directory,
    report_write_errors,
    write_atomically,
)
from qtorch.storage.run_writer import create_run_directory
from qtorch.sweeps.dispatch import ExecutorLostError
from qtorch.sweeps.grid import Job
from qtorch.sweeps.jobs import COLUMNS, ShardResult
from qtorch.sweeps.manifest import Manifest, read_manifest, require_same_sweep

JOBS = "jobs"


@contextmanager
def open_sweep_directory(out: Path | None, manifest: Manifest) -> Iterator[Path]:
    """Create or reopen the sweep's directory, and lock it. A refused sweep leaves nothing behind."""
    if out is not None and (out / SWEEP).exists():
        with lock_directory(out):
            stored = read_manifest(out)
            # A sweep without results has nothing to protect, and must not block the corrected command.
            if any(out.glob(f"{JOBS}/*.json")) or (out / "results.csv").exists():
                require_same_sweep(stored, manifest, out)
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
                if not isinstance(error, ExecutorLostError) and not (directory / JOBS).exists():
                    (directory / SWEEP).unlink()
                raise
    finally:
        with suppress(OSError):  # they are not empty
            for path in new_parents:
                path.rmdir()


def write_job_results(directory: Path, job_index: int, results: Sequence[ShardResult]) -> None:
    """A job that crashed, or whose learners all failed, gets no results file, so a resume runs it again."""
    if tracebacks := "\n".join(result.traceback for result in results if result.traceback):
        write_atomically(create_subdirectory(directory, JOBS) / f"{job_index}.error.txt", tracebacks)
    elif not all(all(result.failures) for result in results):
        shards = [{"values": x.values.tolist(), "failures": x.failures, "curves": x.curves} for x in results]
        path = create_subdirectory(directory, JOBS) / f"{job_index}.json"
        write_atomically(path, json.dumps({"columns": COLUMNS, "shards": shards}))
        with report_write_errors(path):
            path.with_suffix(".error.txt").unlink(missing_ok=True)


def read_job_results(directory: Path, job_index: int, job: Job) -> list[ShardResult] | None:
    """Return None if the job has not finished."""
    path = directory / JOBS / f"{job_index}.json"
    try:
        return [
            ShardResult(
                np.array(stored["values"], dtype=float).reshape(shard.seeds, len(COLUMNS)),
                list(stored["failures"]),
                {tag: list(map(tuple, points)) for tag, points in stored["curves"].items()},
            )
            for shard, stored in zip(
                job.shards.values(), json.loads(path.read_bytes())["shards"], strict=True
            )
        ]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(f"cannot read {path}; delete it, and --resume runs that job again") from None
