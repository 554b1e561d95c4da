"""What `--env` and `--wrapper` can name, as functions that can be sent to a worker process."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from qtorch.config.parsing import require_known
from qtorch.errors import UsageError, suggest_name

GRID_ID = "qtorch/Grid-v0"
EnvFactory = Callable[[], gymnasium.Env]

# From Python 3.14, annotations are evaluated on demand, and may name imports that only type checkers see.
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def get_signature(function: Callable) -> inspect.Signature:
    return inspect.signature(function, **_SIGNATURE_OPTIONS)


def refers_to_code(env: str) -> bool:
    """Return whether loading `env` would import a module, or needs an object that only the caller has."""
    return env.startswith("<") or (":" in env and not is_map_file(env))


def is_class_file(env: str) -> bool:
    return env.rpartition(":")[0].endswith(".py")


def is_class_name(env: str) -> bool:
    """Return whether `env` is `file.py:Name` or `module:Name`, and not an id."""
    module, _, name = env.rpartition(":")
    if not module or is_class_file(env):
        return bool(module)
    return callable(getattr(_import_module(module, "--env"), name, None)) and name not in gymnasium.registry


def is_map_file(env: str) -> bool:
    if env in gymnasium.registry or env.lower() == "grid" or re.search(r":[\w/.-]*$", env[2:]):
        return False
    return re.search(r"\.[A-Za-z]\w*$", env) is not None or Path(env).is_file()


def _import_module(name: str, flag: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"cannot import {name!r} for {flag}: {error}") from None


def find_registration(name: str) -> Registration:
    """`name` is a Gymnasium id in any letter case, optionally after `module:`."""
    module, _, name = name.rpartition(":")
    if module:
        _import_module(module, "--env")
    ids = {known.lower(): known for known in gymnasium.registry} | {"grid": GRID_ID}
    stem, _, version = name.lower().partition("-v")
    versions = [spec for spec in gymnasium.registry.values() if spec.id.lower().partition("-v")[0] == stem]
    available = [spec for spec in versions if not _is_removed(spec)]
    if name.lower() in ids and not (_is_removed(gymnasium.registry[ids[name.lower()]]) and available):
        return gymnasium.registry[ids[name.lower()]]
    if versions:
        newest = max(available or versions, key=lambda spec: spec.version or 0)
        is_older = version.isdigit() and int(version) < (newest.version or 0)
        problem = "was removed from Gymnasium" if is_older else "is not a registered version"
        raise UsageError(f"--env {name} {problem}; use --env {newest.id}")
    hint = suggest_name(name, ids.values())
    if not hint.startswith("did"):
        hint = "give a Gymnasium id, grid, a map file or file.py:Class"
    raise UsageError(f"unknown environment {name!r}; {hint}")


def _is_removed(registration: Registration) -> bool:
    """Gymnasium keeps a removed id registered, with an entry point that raises ImportError."""
    return getattr(registration.entry_point, "__name__", "").startswith("_raise_")


def import_object(name: str, flag: str = "--env") -> Any:
    """Import `file.py:Name` or `module:Name`. A file can import the modules beside it, as a script can."""
    location, _, attribute = name.rpartition(":")
    if not location:
        raise UsageError(f"{flag} needs module:Name or file.py:Name, not {name!r}")
    module = _import_file(location, flag) if is_class_file(name) else _import_module(location, flag)
    if not callable(getattr(module, attribute, None)):
        known = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{location} has no class {attribute!r}; {suggest_name(attribute, known)}")
    return getattr(module, attribute)


def _import_file(file: str, flag: str) -> Any:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {file} for {flag}")
    spec = importlib.util.spec_from_file_location(f"_environment_{path.stem}", path)
    assert spec is not None
    module, source = sys.modules.get(spec.name), path.read_bytes()
    if module is None or vars(module).get("__loaded_from__") != (path, source):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        # Python's bytecode cache would miss an edit that keeps the size within the same second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        vars(module)["__loaded_from__"] = (path, source)
    return module


class ImportedCallable:
    """Pickles as its name, because a worker process cannot import a file's module by the module's name."""

    def __init__(self, name: str, flag: str) -> None:
        self.function, self.flag = import_object(name, flag), flag
        location, _, attribute = name.rpartition(":")
        self.name = f"{Path(location).expanduser().resolve()}:{attribute}" if is_class_file(name) else name

    def __call__(self, *positional: Any, **arguments: Any) -> Any:
        return self.function(*positional, **arguments)

    def __reduce__(self) -> tuple:
        return ImportedCallable, (self.name, self.flag)


def load_creator(source: Any) -> Callable[..., gymnasium.Env]:
    """Return the class or function behind a callable, a class name, or an id with its registered kwargs."""
    if callable(source):
        return source
    if is_class_name(source):
        return import_object(source)
    registration = find_registration(source)
    return partial(_load_entry_point(registration), **registration.kwargs)


def _load_entry_point(registration: Registration) -> Any:
    entry_point: Any = registration.entry_point
    try:
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{registration.id} needs a package that is not installed: {error}") from None


def create_factory(source: Any, arguments: dict[str, Any]) -> EnvFactory:
    """Check `arguments`, and return a function that makes the environment with its own time limit."""
    check_arguments(load_creator(source), arguments)
    if callable(source):
        return partial(source, **arguments)
    if is_class_name(source):
        return partial(ImportedCallable(source, "--env"), **arguments)
    # A worker process gets the registration itself, because its registry lacks ids added at run time.
    registration = find_registration(source)
    registration = replace(registration, entry_point=_load_entry_point(registration))
    return partial(gymnasium.make, registration, disable_env_checker=True, **arguments)


def check_arguments(creator: Callable, arguments: dict[str, Any]) -> None:
    try:
        signature = get_signature(creator)
    except (TypeError, ValueError):
        return  # a creator with no signature validates its own arguments
    parameters = signature.parameters
    accepts_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in arguments.items():
        if name == "max_episode_steps" and name not in parameters:
            raise UsageError("the time limit is not an --env-arg; use --max-episode-steps")
        if not accepts_any:
            require_known(name, parameters, "--env-arg")
        default = parameters[name].default if name in parameters else None
        # Any non-empty string would count as True.
        if isinstance(default, bool) and isinstance(value, str):
            raise UsageError(f"--env-arg {name} must be true or false, not {value!r}")
        if isinstance(default, int | float) and isinstance(value, str):
            raise UsageError(f"--env-arg {name} must be a number, not {value!r}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"the environment is {error}; give it with --env-arg") from None
