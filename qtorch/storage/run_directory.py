"""Output directories: never overwritten, with one writer, and holding only complete files."""

import itertools
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qtorch.errors import UsageError

CONFIG, RESULT, CHECKPOINT, MDP = "config.toml", "result.json", "checkpoint.safetensors", "mdp.safetensors"
SWEEP, LOCK = "sweep.json", ".lock"
EXTENSION = "extension.safetensors"  # the checkpoint of a finished run's unfinished extension
PathLike = str | os.PathLike[str]


def sanitize_file_name(text: str) -> str:
    """Return any text as one safe path component."""
    return re.sub(r"[^\w.=,+-]+", "_", text).strip("_.")[:80] or "run"


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def create_subdirectory(directory: Path, name: str) -> Path:
    """A run may come from anyone, so a link inside it is not followed."""
    path = directory / name
    if path.is_symlink():
        raise UsageError(f"{path} is a symbolic link; remove it")
    with report_write_errors(path):
        path.mkdir(exist_ok=True)
    return path


def is_empty(path: Path) -> bool:
    return path.is_dir() and all(entry.name == LOCK for entry in path.iterdir())


def require_empty_directory(path: Path) -> None:
    with report_write_errors(path):
        if path.exists() and not is_empty(path):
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
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}_{attempt}")
            path.parent.mkdir(exist_ok=True)
            try:
                path.mkdir()
                break
            except FileExistsError:
                continue
    return path


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock when its process ends, however it ends."""
    lock = FileLock(directory / LOCK)
    with report_write_errors(directory):
        if (directory / LOCK).is_symlink():
            (directory / LOCK).unlink()
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another process is writing {directory}; wait for it, or stop it") from None
    try:
        yield
    finally:
        lock.release()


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

    def replace_nonfinite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_nonfinite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [replace_nonfinite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(replace_nonfinite(data), indent=indent) + "\n"
