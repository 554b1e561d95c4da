"""The user's classes and functions: importing them by name, and sending them to another process."""

import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from qtorch.errors import UsageError, suggest_name

BUILT_IN_PACKAGES = ("gymnasium.", "qtorch.")

# From Python 3.14, annotations are evaluated on demand, and may name imports that only type checkers see.
get_signature: Callable[[Callable], inspect.Signature] = inspect.signature
if sys.version_info >= (3, 14):
    from annotationlib import Format

    get_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)


def import_module(name: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot import {name!r} for {flag}: {error}") from None


def import_object(name: str, flag: str = "--env") -> Any:
    """Import `file.py:Name` or `module:Name`. A file can import the modules beside it, as a script can."""
    location, _, attribute = name.rpartition(":")
    if not location:
        raise UsageError(f"{flag} needs module:Name or file.py:Name, not {name!r}")
    if not location.endswith(".py"):
        module = import_module(location, flag)
    elif (path := Path(location).expanduser().resolve()).is_file():
        module = _execute_file(str(path), path.read_bytes())
    else:
        raise UsageError(f"there is no file {location} for {flag}")
    if not callable(getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{location} has no class {attribute!r}; {suggest_name(attribute, known)}")
    return getattr(module, attribute)


def _execute_file(file: str, source: bytes) -> ModuleType:
    """Python's bytecode cache would miss an edit that keeps the size within the same second."""
    name = f"_user_file_{Path(file).stem}"
    if getattr(sys.modules.get(name), "__loaded_from__", None) != (file, source):
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = file
        if str(Path(file).parent) not in sys.path:
            sys.path.append(str(Path(file).parent))
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        vars(module)["__loaded_from__"] = (file, source)
    return sys.modules[name]


class _Pickler(cloudpickle.Pickler):
    """Sends the source of each file of `import_object`, which another process cannot import by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and "__loaded_from__" in vars(value):
            return _execute_file, value.__loaded_from__
        if isinstance(value, type | FunctionType):
            module, name = sys.modules.get(value.__module__), value.__qualname__
            if hasattr(module, "__loaded_from__") and getattr(module, name, None) is value:
                return getattr, (module, name)
        return super().reducer_override(value)


def _dump(value: Any) -> bytes:
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


def _call_pickled(function: bytes, /, **arguments: Any) -> Any:
    """Unpickling is deferred, because it can import any module."""
    return pickle.loads(function)(**arguments)


def serialize(value: Any, remedy: str) -> bytes:
    """Include the ids that were registered at run time, because the user's code may call `gymnasium.make`."""
    registrations = {}
    for env_id, registration in gymnasium.registry.items():
        entry_point: Any = registration.entry_point
        if not str(entry_point).startswith(BUILT_IN_PACKAGES):
            with suppress(Exception):  # `value` most likely does not use this id
                if str(entry_point).startswith("__main__:"):
                    entry_point = load_env_creator(entry_point)
                if callable(entry_point):
                    entry_point = partial(_call_pickled, _dump(entry_point))
                registrations[env_id] = _dump(replace(registration, entry_point=entry_point))
    try:
        return _dump((value, registrations))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"your code cannot be sent to another process ({error}); {remedy}") from None


def deserialize(payload: bytes) -> Any:
    value, registrations = pickle.loads(payload)  # the modules that this imports register their own ids
    for env_id in registrations.keys() - gymnasium.registry.keys():
        with suppress(Exception):
            gymnasium.registry[env_id] = pickle.loads(registrations[env_id])
    return value
