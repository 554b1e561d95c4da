"""The writer of a run's directory."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qtorch.config.schema import Settings
from qtorch.config.toml_file import format_toml, parse_toml, read_config
from qtorch.storage.checkpoint import write_tensors
from qtorch.storage.run_directory import (
    CHECKPOINT,
    CONFIG,
    EXTENSION,
    LOCK,
    MDP,
    RESULT,
    create_directory,
    format_json,
    lock_directory,
    report_write_errors,
    require_empty_directory,
    write_atomically,
)
from qtorch.types import EnvSpec, StateDict


@contextmanager
def create_run_directory(out: Path | None, name: str) -> Iterator[Path]:
    """Yield a new, locked directory, and remove it afterwards if it is still empty."""
    directory = create_directory(out, name)
    with ExitStack() as after_unlock, lock_directory(directory):
        require_empty_directory(directory)
        after_unlock.callback(_remove_if_empty, directory)
        yield directory


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError, ValueError):
        require_empty_directory(directory)
        (directory / LOCK).unlink(missing_ok=True)
        directory.rmdir()


def write_config(directory: Path, settings: Settings, env_spec: EnvSpec) -> None:
    """Write what `train --config` needs: the settings, and the arrays of a FiniteMDP.

    A file that already has these settings is kept, and one with comments is copied first.
    """
    path, text = directory / CONFIG, format_toml(settings)
    if env_spec.mdp is not None and env_spec.family == "mdp":
        write_tensors(directory / MDP, env_spec.mdp.get_arrays(), {})
    if path.is_file() and not path.is_symlink():
        if repr(sorted(read_config(path).items())) == repr(sorted(parse_toml(text, path).items())):
            return
        if any("#" in line and line not in text for line in path.read_text("utf-8").splitlines()):
            write_atomically(path.with_name("config.previous.toml"), path.read_bytes())
    write_atomically(path, text)


class RunWriter:
    """The caller holds the lock. While a finished run is extended, its own files stay as they are."""

    def __init__(
        self, directory: Path, settings: Settings, env_spec: EnvSpec, is_extension: bool = False
    ) -> None:
        self.directory, self._settings, self._env_spec = directory, settings, env_spec
        self._is_extension, self._has_config = is_extension, False

    def write(self, tensors: StateDict, notes: Mapping[str, Any], result: Mapping[str, Any] | None) -> None:
        """`result` is None until the training has finished or been interrupted."""
        directory, env_spec = self.directory, self._env_spec
        notes = {
            "settings": format_toml(self._settings),
            "observations": asdict(env_spec.observations),
            "actions": asdict(env_spec.actions),
            "family": env_spec.family,
            "fingerprint": env_spec.fingerprint,
            **notes,
        }
        if self._is_extension and not (result and result["finished"]):
            return write_tensors(directory / EXTENSION, tensors, notes)
        with report_write_errors(directory):
            if not self._has_config:  # only once, so that an edit during the run is kept for a resume
                write_config(directory, self._settings, env_spec)
                self._has_config = True
            if result is None:
                (directory / RESULT).unlink(missing_ok=True)
            write_tensors(directory / CHECKPOINT, tensors, notes)
            (directory / EXTENSION).unlink(missing_ok=True)
        if result is not None:
            write_atomically(directory / RESULT, format_json(result))

    def record_crash(self, error: Exception) -> None:
        """The state is inconsistent in the middle of a step, so the latest checkpoint stays."""
        if self._has_config:
            result = {"finished": False, "error": repr(error)[:300]}
            write_atomically(self.directory / RESULT, format_json(result))

    def discard(self, event_file: Path) -> None:
        """Remove the files of a new run that has made no progress."""
        for name in (CONFIG, MDP, CHECKPOINT, event_file.name):
            (self.directory / name).unlink(missing_ok=True)
