"""A digest of an environment's content, which is equal in every process until the environment changes.

The user's functions and classes are identified by their bytecode and by every value that they refer to:
defaults, closures, globals and class attributes. Comments and unrelated code in the same file do not count.
Installed packages are identified by name only, so that an upgrade keeps the digest.
"""

import hashlib
import importlib.util
import json
import random
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

from qtorch.envs.bytecode import find_accesses, find_mutated_names, walk_instructions
from qtorch.envs.sources import ImportedCallable
from qtorch.mdp.finite_mdp import FiniteMDP

_MAX_DEPTH = 100
_SUMMARY_DEPTH = 6
_MIN_JSON_LENGTH = 16
# Their state changes with use, and does not describe the environment.
_VOLATILE_TYPES = (Iterator, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def compute_fingerprint(*parts: Any) -> str:
    digest = _Digest()
    digest.add(parts)
    return digest.hash.hexdigest()[:32]


def _is_user_file(file: str | None) -> bool:
    return file is not None and not {"site-packages", "dist-packages"} & {*Path(file).parts}


def _is_user_module(name: str | None) -> bool:
    if name is not None and name.partition(".")[0] in {"qtorch", "gymnasium", *sys.stdlib_module_names}:
        return name == "__main__"
    return _is_user_file(getattr(sys.modules.get(name or ""), "__file__", None) or "")


def _convert_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError


def _select_accessed(value: Any, accesses: set[str | None]) -> Any:
    """Reduce a script's options to those that are read: `args.size` must not depend on `args.resume`."""
    entries = {}
    if type(value) is dict:
        entries = {f"[{key}": value[key] for access in accesses if access and (key := access[1:]) in value}
    elif isinstance(value, Namespace | SimpleNamespace) or (
        is_dataclass(value) and not isinstance(value, type)
    ):
        entries = {f".{name}": item for name, item in getattr(value, "__dict__", {}).items()}
    return {access: entries[access] for access in accesses if access} if accesses <= entries.keys() else value


class _Digest:
    def __init__(self, depth: int = 0) -> None:
        self.hash = hashlib.sha256()
        self.visited: dict[int, Any] = {}  # holds each object, so that its id is not reused
        self.mutated_names: set[str] = set()
        self.depth, self.is_summary = depth, depth > 0

    def _summarize(self, *values: Any) -> str:
        """Return a shallow digest that does not depend on what was added before, to order a collection."""
        digest = _Digest(max(self.depth + 1, _MAX_DEPTH - _SUMMARY_DEPTH))
        digest.add(*values)
        return digest.hash.hexdigest()

    def _get_sort_key(self, item: tuple[Any, Any]) -> str:
        """The text of other keys can contain an address, or depend on the order of a set."""
        parts = item[0] if isinstance(item[0], tuple) else (item[0],)
        is_plain = all(isinstance(part, str | int | float | np.number) for part in parts)
        return str(item[0]) if is_plain else self._summarize(*item)

    def add(self, *values: Any) -> None:
        self.depth += 1
        for value in values if self.depth < _MAX_DEPTH else ():
            self._add_value(value)
        self.depth -= 1

    def _add_bytes(self, tag: str, data: Any = b"") -> None:
        self.hash.update(f"{tag}:{len(data)}:".encode())
        self.hash.update(data)

    def _add_value(self, value: Any) -> None:
        if value is None or isinstance(value, int | float | complex | str | bytes):
            self._add_bytes("literal", repr(value).encode(errors="backslashreplace"))
        elif isinstance(value, gymnasium.Space):  # a custom space's text can contain an address
            self.add(re.sub(r" at 0x\w+", "", repr(value)))
        elif isinstance(value, Path):  # the project may move
            self.add(value.name)
        elif isinstance(value, torch.Tensor):
            self.add(
                value.detach()
                .cpu()
                .to(torch.float32 if value.dtype == torch.bfloat16 else value.dtype)
                .numpy()
            )
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._add_bytes(f"{value.dtype}{value.shape}", value.tobytes())
        elif isinstance(value, tuple):
            self._add_sequence(value)
        elif isinstance(value, set | frozenset):
            self.add(tuple(sorted(map(self._summarize, value))))
        elif isinstance(value, _VOLATILE_TYPES) or id(value) in self.visited:
            self._add_bytes("omitted")
        else:
            self.visited[id(value)] = value
            self._add_object(value)
            if isinstance(value, list | dict):  # whether equal containers are one object is irrelevant
                del self.visited[id(value)]

    def _add_sequence(self, values: tuple) -> None:
        if len(values) >= _MIN_JSON_LENGTH:  # many times faster on a large table of plain data
            with suppress(TypeError, ValueError, RecursionError):
                self._add_bytes("json", json.dumps(values, sort_keys=True, default=_convert_numpy).encode())
                return
        self._add_bytes(f"sequence of {len(values)}")
        self.add(*values)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, list | np.ndarray):
            self.add(tuple(value if isinstance(value, list) else value.flat))
        elif isinstance(value, Mapping):
            self.add(tuple(sorted(value.items(), key=self._get_sort_key)))
        elif isinstance(value, FiniteMDP):
            self.add(value.get_arrays())
        elif isinstance(value, partial):
            self.add(value.func, value.args, value.keywords)
        elif isinstance(value, ImportedCallable):
            self.add(value.function)
        elif isinstance(value, MethodType):
            self.add(value.__func__, value.__self__)
        elif isinstance(value, property | cached_property):
            self.add(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, CodeType):
            self.add(value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, ModuleType):
            self._add_module(value.__name__, getattr(value, "__file__", None))
        elif self.is_summary and isinstance(value, FunctionType | type):
            self.add(value.__qualname__)
        elif isinstance(value, FunctionType) and _is_user_module(value.__globals__.get("__name__")):
            self._add_function(value)
        elif isinstance(value, type) and _is_user_module(value.__module__):
            self._add_class(value)
        elif callable(value) and hasattr(value, "__qualname__"):
            self.add(value.__qualname__, getattr(value, "__wrapped__", None))
        else:
            self._add_instance(value)

    def _add_module(self, name: str, file: str | None) -> None:
        is_user_code = _is_user_module(name) and _is_user_file(file) and Path(str(file)).is_file()
        self.add(Path(str(file)).read_bytes() if is_user_code else name)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.mutated_names |= find_mutated_names(code)
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not assigned yet
                variables[name] = cell.cell_contents
        for instruction in (item for _, instructions in walk_instructions(code) for item in instructions):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__ and name[:2] != "__":
                variables[name] = function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(name.partition(".")[0])
                    self._add_module(name, spec.origin if spec else None)
        self.add(code, function.__defaults__, function.__kwdefaults__)
        accesses = find_accesses(code)
        self._add_variables(
            {name: _select_accessed(value, accesses.get(name, {None})) for name, value in variables.items()},
            "",
        )

    def _add_class(self, cls: type) -> None:
        attributes = {
            name: value
            for name, value in vars(cls).items()
            if not name.startswith(("__", "_abc_", "_is_protocol"))
            or (isinstance(value, FunctionType) and not name.startswith("__annotate"))
        }
        for value in attributes.values():
            if isinstance(value, FunctionType):
                self.mutated_names |= find_mutated_names(value.__code__)
        self.add(cls.__bases__)
        self._add_variables(attributes, ".")

    def _add_variables(self, variables: dict[str, Any], *prefixes: str) -> None:
        """`prefixes` are those of `find_mutated_names` that apply."""
        for name, value in sorted(variables.items()):
            is_mutated = any(prefix + name in self.mutated_names for prefix in prefixes)
            if not is_mutated or callable(value) or isinstance(value, ModuleType):
                self.add(name, value)

    def _add_instance(self, value: Any) -> None:
        self.add(type(value))
        with suppress(Exception):  # an object that cannot be pickled, such as a lock, is known by its type
            if _is_user_module(type(value).__module__) and hasattr(value, "__dict__"):
                self._add_variables(vars(value), ".", "self.")
            else:
                self.add(
                    tuple(
                        list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)
                    )
                )
