"""A safetensors file with JSON notes and checksums. Nothing in it is code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.storage.run_directory import format_json, replace_atomically
from qtorch.types import StateDict

FORMAT, VERSION = "qtorch", 3


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    separate: StateDict = {}
    addresses = set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if address in addresses else tensor
        addresses.add(address)
    text = format_json(dict(notes), indent=None)
    checksums = {name: _compute_checksum(tensor) for name, tensor in separate.items()} | {
        "": zlib.crc32(text.encode())
    }
    header = {"format": FORMAT, "version": str(VERSION), "notes": text, "checksums": json.dumps(checksums)}
    with replace_atomically(path) as temporary_path:
        try:
            save_file(separate, temporary_path, header)
        except SafetensorError as error:
            raise OSError(error) from None


class TensorFile:
    """Reads tensors on demand, from the file as it was when it was opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                is_safetensors = file.read(9)[8:] in (b"{", b"")
            if not is_safetensors:
                raise UsageError(f"{path} is not a qtorch checkpoint: it is not a safetensors file")
            self._file = safe_open(path, "pt")
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
        except SafetensorError:
            raise UsageError(f"{path} is truncated or corrupt; copy it again from its source") from None
        header = self._file.metadata() or {}
        if header.get("format") != FORMAT:
            raise UsageError(f"{path} is not a qtorch checkpoint: another program wrote it")
        self.names: list[str] = self._file.keys()
        with self.report_corruption():
            self.version = int(header["version"])
            if self.version > VERSION:
                raise UsageError(
                    f"{path} has format version {self.version}, from a newer qtorch; "
                    f"this one reads up to {VERSION}, so upgrade qtorch"
                )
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
        return {
            name.removeprefix(prefix): self.read_tensor(name)
            for name in self.names
            if name.startswith(prefix)
        }

    def close(self) -> None:
        """Windows cannot replace a file that is open."""
        self._file.__exit__(None, None, None)
