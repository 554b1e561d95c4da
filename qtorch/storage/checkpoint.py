"""Writing and reading a run. Its checkpoint is a safetensors file with JSON notes; see docs/runs.md."""

__lazy_modules__ = ["qtorch.storage.migrations"]

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.config.toml_file import format_toml, parse_toml, read_config
from qtorch.errors import UsageError, report_file_errors
from qtorch.logs.labels import restore_spaces
from qtorch.storage import run_directory as files
from qtorch.storage.migrations import convert_checkpoint
from qtorch.storage.run_directory import CHECKPOINT, CONFIG, MDP, RESULT, SWEEP, PathLike
from qtorch.types import Curves, EnvSpec, StateDict, select_learner

FORMAT, VERSION = "qtorch", 3
_MAX_VERIFIED_BYTES = 2**26  # a smaller file is verified whole; a larger one, as its tensors are read


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    separate = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in separate.items()}
    for name in separate.keys() - owners.values():  # safetensors refuses tensors that share memory
        separate[name] = separate[name].clone()
    text = files.format_json(dict(notes), indent=None)
    checksums = {name: _compute_checksum(tensor) for name, tensor in separate.items()}
    checksums[""] = zlib.crc32(text.encode())
    header = {"format": FORMAT, "version": str(VERSION), "notes": text, "checksums": json.dumps(checksums)}
    with files.replace_atomically(path) as temporary_path:
        try:
            save_file(separate, temporary_path, header)
        except SafetensorError as error:
            raise OSError(error) from None


class TensorFile:
    """Reads tensors on demand, from the file as it was when it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with report_file_errors(path), path.open("rb") as file:
                if file.read(9)[8:] not in (b"{", b""):
                    raise UsageError(f"{path} is not a qtorch checkpoint: it is not a safetensors file")
                self._file = safe_open(path, "pt")
        except SafetensorError:
            raise UsageError(f"{path} is truncated or corrupt; copy it again from its source") from None
        header = self._file.metadata() or {}
        if header.get("format") != FORMAT:
            raise UsageError(f"{path} is not a qtorch checkpoint: another program wrote it")
        self.names: list[str] = self._file.keys()
        with self.report_corruption():
            self.version = int(header["version"])
            if self.version > VERSION:
                problem = f"has format version {self.version}, from a newer qtorch"
                raise UsageError(f"{path} {problem}; this one reads up to {VERSION}, so upgrade qtorch")
            self._checksums = json.loads(header["checksums"]) if self.version > 1 else {}
            if self._checksums and self._checksums[""] != zlib.crc32(header["notes"].encode()):
                raise ValueError("the notes do not match their checksum")
            if missing := self._checksums.keys() - {"", *self.names}:
                raise KeyError(min(missing))
            self.notes: dict[str, Any] = json.loads(header["notes"])

    @contextmanager
    def report_corruption(self) -> Iterator[None]:
        """Wrap code that assumes that the content is what qtorch writes."""
        try:
            yield
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
            raise UsageError(f"{self.path} is corrupt ({type(error).__name__}: {str(error)[:100]})") from None

    def read_tensor(self, name: str) -> Tensor:
        with self.report_corruption():
            tensor = self._file.get_tensor(name).clone()  # not a view of the file, which a resume replaces
            if self._checksums and self._checksums[name] != _compute_checksum(tensor):
                raise ValueError(f"{name} does not match its checksum")
            return tensor

    def read_tensors(self, prefix: str = "") -> StateDict:
        """Return the tensors whose names start with `prefix`, keyed without it."""
        names = [name for name in self.names if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.read_tensor(name) for name in names}

    def close(self) -> None:
        """Windows cannot replace a file that is open."""
        self._file.__exit__(None, None, None)


class Checkpoint(TensorFile):
    def __init__(self, run: PathLike, file_name: str = CHECKPOINT) -> None:
        run = Path(run).expanduser()
        self.directory = run.parent if run.name == CHECKPOINT else run
        if (run / SWEEP).exists():
            raise UsageError(f"{run} is a sweep, not a run; its winner is the run {run / 'best'}")
        if not (self.directory / file_name).is_file():
            problem = f"holds no {file_name}" if run.exists() else "does not exist"
            raise UsageError(f"{run} {problem}; name a run's directory, such as one under runs/")
        super().__init__(self.directory / file_name)
        self._converted: StateDict = {}
        with self.report_corruption():
            self.overrides = parse_toml(self.notes["settings"], self.path)
            self.observations, self.actions = restore_spaces(self.notes)
            if self.version < VERSION:
                arguments = self.overrides, self.observations, self.actions.size
                self._converted = convert_checkpoint(self.version, self.read_tensors(), *arguments)
                self.names = list(self._converted)
            self.is_from_log = "data" in self.overrides
            self.finished = any(name.startswith("run.final.") for name in self.names)
            self.failures = {int(learner): str(reason) for learner, reason in self.notes["failures"].items()}
            self.step = int(self.read_tensor("run.schedule.steps").max())
        if self.path.stat().st_size <= _MAX_VERIFIED_BYTES:
            self.read_tensors()

    def read_tensor(self, name: str) -> Tensor:
        return self._converted[name].clone() if self._converted else super().read_tensor(name)

    @property
    def curves(self) -> Curves:
        """JSON has no NaN or infinity, so those are stored as null."""
        with self.report_corruption():
            return {
                tag: [(step, *(float("nan") if x is None else x for x in values)) for step, *values in points]  # type: ignore[misc]
                for tag, points in self.notes["curves"].items()
            }

    def read_weights(self, best: bool = False) -> StateDict:
        """Return every learner's final or best weights, each [L, ...]."""
        if not (weights := self.read_tensors("run.best." if best else "run.weights.")):
            raise UsageError(f"{self.directory} has no best policy: it stopped before its first evaluation")
        for name, tensor in weights.items():
            nan_learners = tensor.isnan().reshape(len(tensor), -1).any(1).nonzero()[:, 0].tolist()
            if self.finished and set(nan_learners) - self.failures.keys():
                raise UsageError(f"{self.path} is corrupt: the weights {name!r} contain NaN")
        return weights

    def read_masks(self) -> Tensor | None:
        return self.read_tensor("masks") if "masks" in self.names else None

    def read_wrapper_state(self, learner: int | None) -> StateDict:
        return select_learner(self.read_tensors("run.wrappers."), learner)

    def read_result(self) -> dict[str, Any]:
        """Return the contents of result.json, or nothing if it is absent or malformed."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.directory / RESULT).read_bytes()))
        return {}

    def get_warning(self) -> dict[str, str]:
        """Return the entry that a report on an unfinished run must include."""
        warning = f"this checkpoint is from step {self.step:,}; train --resume continues it"
        return {} if self.finished else {"unfinished": warning}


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
            files.write_atomically(path.with_name("config.previous.toml"), path.read_bytes())
    files.write_atomically(path, text)
