"""Output directories: never overwritten, with one writer, and holding only complete files."""

import csv
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qtorch.errors import UsageError, report_file_errors

CONFIG, RESULT, CHECKPOINT, MDP = "config.toml", "result.json", "checkpoint.safetensors", "mdp.safetensors"
SWEEP, LOCK = "sweep.json", ".lock"
EXTENSION = "extension.safetensors"  # the checkpoint of a finished run's unfinished extension
PathLike = str | os.PathLike[str]
# A sign starts a formula unless only numbers follow it, as in -1.5, +5% or "-1 2".
_FORMULA = re.compile(r"'*([=@\t\r]|[+-](?!(inf|[\d., ]*([eE][+-]?\d+)?%?)\Z))")


def sanitize_file_name(text: str) -> str:
    """Return any text as one safe path component."""
    return re.sub(r"[^\w.=,+-]+", "_", text).strip("_.")[:80] or "run"


def report_write_errors(path: Path) -> AbstractContextManager[None]:
    return report_file_errors(path, "write")


def create_subdirectory(directory: Path, name: str) -> Path:
    """A run may come from anyone, so a link inside it is not followed."""
    path = directory / name
    if path.is_symlink():
        raise UsageError(f"{path} is a symbolic link; remove it")
    with report_write_errors(path):
        path.mkdir(exist_ok=True)
    return path


def require_empty_directory(path: Path) -> None:
    with report_write_errors(path):
        if path.exists() and not (path.is_dir() and all(entry.name == LOCK for entry in path.iterdir())):
            hint = ", or use --resume" if (path / CHECKPOINT).exists() else ""
            raise UsageError(f"{path} exists and is not an empty directory; choose another --out{hint}")


def create_directory(out: Path | None, name: str) -> Path:
    """`out`, or a new directory under runs/."""
    with report_write_errors(out or Path("runs")):
        if out is not None:
            require_empty_directory(out)
            out.mkdir(parents=True, exist_ok=True)
            return out
        stem = f"{sanitize_file_name(name)}_{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (Path("runs", stem if index == 1 else f"{stem}_{index}") for index in itertools.count(1))
        Path("runs").mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (path := next(paths)).mkdir()
                return path


def lock_directory(directory: Path) -> AbstractContextManager[Any]:
    """The operating system releases the lock when its process ends, however it ends."""
    with report_write_errors(directory):
        if (directory / LOCK).is_symlink():
            (directory / LOCK).unlink()
        with suppress(Timeout):
            return FileLock(directory / LOCK).acquire(timeout=0)
    raise UsageError(f"another process is writing {directory}; wait for it, or stop it")


@contextmanager
def create_run_directory(out: Path | None, name: str) -> Iterator[Path]:
    """Yield a new, locked directory, and remove it afterwards if it is still empty."""
    directory = create_directory(out, name)
    lock = lock_directory(directory)
    try:
        with lock:
            require_empty_directory(directory)
            yield directory
    finally:
        with suppress(OSError, UsageError):
            require_empty_directory(directory)
            (directory / LOCK).unlink(missing_ok=True)
            directory.rmdir()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which then replaces `path`. A reader sees the old file or the new one."""
    scratch = path.with_name(path.name + ".partial")  # a directory, for the writer's own temporary files too
    partial = scratch / path.name
    with report_write_errors(path):
        shutil.rmtree(scratch, ignore_errors=True)  # left by a crash
        scratch.unlink(missing_ok=True)  # or a link, which is not followed
        scratch.mkdir()
        try:
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # safetensors makes its files private, whatever the umask
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            shutil.rmtree(scratch)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as partial:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def format_json(data: Any, indent: int | None = 2) -> str:
    """Return strict JSON, in which NaN and infinity are null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda name: None), indent=indent) + "\n"


def escape_csv_cell(cell: Any) -> Any:
    """A formula gets a leading apostrophe, as does one that already has some, so that cells stay distinct."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]], delimiter: str = ",") -> None:
    with replace_atomically(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(map(escape_csv_cell, row) for row in rows)
