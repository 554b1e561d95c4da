"""Creating, reopening and locking a sweep's directory."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtorch.errors import UsageError
from qtorch.storage.run_directory import (
    LOCK,
    SWEEP,
    create_directory,
    lock_directory,
    require_empty_directory,
)
from qtorch.sweeps.dispatch import ExecutorLostError
from qtorch.sweeps.job_store import JOBS, has_job_results
from qtorch.sweeps.manifest import Manifest, read_manifest, require_same_sweep, write_manifest


@contextmanager
def open_sweep_directory(directory: Path | None, manifest: Manifest) -> Iterator[Path]:
    """Create or reopen the sweep's directory, and lock it. A refused sweep leaves nothing behind."""
    is_new = directory is None or not (directory / SWEEP).exists()
    first_path = directory or Path("runs")
    created = [path for path in (first_path, *first_path.parents) if not path.exists()]
    if directory is None:
        directory = create_directory(None, "sweep_" + "_".join(manifest.vary))
        created.insert(0, directory)
    elif is_new:
        create_directory(directory, "")
    try:
        with lock_directory(directory):
            if is_new:
                require_empty_directory(directory)
            else:
                stored = read_manifest(directory)
                # A sweep without results has nothing to protect, and must not block the corrected command.
                if has_job_results(directory) or (directory / "results.csv").exists():
                    require_same_sweep(stored, manifest, directory)
            write_manifest(manifest, directory)
            try:
                yield directory
            except UsageError as error:
                if (
                    is_new
                    and not isinstance(error, ExecutorLostError)
                    and not any(directory.glob(f"{JOBS}/*"))
                ):
                    shutil.rmtree(directory / JOBS, ignore_errors=True)
                    (directory / SWEEP).unlink()
                raise
    finally:
        if is_new and not (directory / SWEEP).exists():
            with suppress(OSError):
                (directory / LOCK).unlink(missing_ok=True)
                for path in created:
                    path.rmdir()
