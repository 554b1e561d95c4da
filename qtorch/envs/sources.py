"""Resolving what `--env` can name to a function that creates the environment."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from qtorch.config.parsing import read_text, require_known
from qtorch.config.schema import Settings
from qtorch.envs.user_code import (
    BUILT_IN_PACKAGES,
    get_signature,
    import_module,
    import_object,
    is_class_file,
)
from qtorch.errors import UsageError, suggest_name

_GRID_ID = "qtorch/Grid-v0"
# These settings need single instances, not a batched environment.
INSTANCE_SETTINGS = ("wrappers", "observation_keys", "reset_options", "workers", "max_states")
# A map can be a CSV file too, but has no header with a word in lower case, nor a column named action.
_LOG_HEADER = re.compile(rb"\A(PAR1|\x1f\x8b|.*[a-z]{3}.*[,;\t].*[a-z]{3})|(?i:action|reward)")


@dataclass(frozen=True)
class Source:
    """The `env` setting, resolved."""

    name: str
    factory: Callable[..., Any]  # it needs no arguments; if `is_batched`, it also takes `num_envs`
    content: Any  # what identifies it, besides `arguments`
    arguments: dict[str, Any]
    is_built_in: bool = False  # an exception in its constructor is then a bad argument, not a bug to trace
    threshold: float | None = None
    map: str | None = None
    is_batched: bool = False
    time_limit: int | None = None  # of a batched environment, as registered


def refers_to_code(env: str) -> bool:
    """Return whether loading `env` would import a module, or needs an object that only the caller has."""
    return env.startswith("<") or (":" in env and not is_map_file(env))


def is_map_file(env: str) -> bool:
    if env in gymnasium.registry or env.lower() == "grid" or re.search(r":[\w/.-]*$", env[2:]):
        return False
    return re.search(r"\.[A-Za-z]\w*$", env) is not None or Path(env).is_file()


def resolve_source(overrides: Mapping[str, Any]) -> Source:
    env, arguments = overrides.get("env", Settings.env), dict(overrides.get("env_args") or {})
    if isinstance(env, gymnasium.Env):
        return Source(f"<{type(env.unwrapped).__name__}>", lambda: env, type(env.unwrapped), arguments)
    if callable(env):
        return _resolve_creator(f"<{getattr(env, '__name__', 'factory').strip('<>')}>", env, arguments)
    if not isinstance(env, str) or env.startswith("<"):
        raise UsageError(f"env={env} cannot be loaded by name; pass the environment's factory as env=")
    if overrides.get("map") or is_map_file(env):
        text = overrides.get("map") or _read_map_file(env)
        source = _resolve_id(_GRID_ID, arguments | {"map": text, "name": env}, overrides)
        return replace(source, name=Path(env).name, content=text, arguments=arguments, map=text)
    module_name, _, name = env.rpartition(":")
    module = import_module(module_name, "--env") if module_name and not is_class_file(env) else None
    if is_class_file(env) or (callable(getattr(module, name, None)) and name not in gymnasium.registry):
        return _resolve_creator(env, import_object(env), arguments)
    source = _resolve_id(name, arguments, overrides)
    return replace(source, name=env) if module or env == "grid" else source


def _read_map_file(env: str) -> str:
    path = Path(env).expanduser()
    if path.suffix == ".py":
        raise UsageError(f"name the class too, as in --env {env}:MyEnv")
    with suppress(OSError), path.open("rb") as file:
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz") and _LOG_HEADER.search(file.read(4096)):
            raise UsageError(f"{env} looks like a log, not a map; learn from it with --data {env}")
    return read_text(path, "map")


def _resolve_creator(name: str, creator: Callable, arguments: dict[str, Any]) -> Source:
    batch_size = {"num_envs": 1} if "num_envs" in _get_parameters(creator).keys() - arguments.keys() else {}
    _check_arguments(creator, arguments | batch_size)
    factory = partial(creator, **arguments, **batch_size)
    return Source(name, factory, creator, arguments, is_batched=bool(batch_size))


def _resolve_id(name: str, arguments: dict[str, Any], overrides: Mapping[str, Any]) -> Source:
    registration = _find_registration(name)
    if registration.name.startswith("FrozenLake") and arguments.get("map_name", "") is None:
        del arguments["map_name"]  # generated once, from the seed, and stored with the run
        arguments.setdefault("desc", generate_random_map(seed=overrides.get("seed", Settings.seed)))
    is_built_in = str(registration.entry_point).startswith(BUILT_IN_PACKAGES)
    needs_instances = is_built_in or any(map(overrides.get, INSTANCE_SETTINGS))
    is_batched = bool(registration.vector_entry_point) and not (needs_instances and registration.entry_point)
    entry_point: Any = registration.vector_entry_point if is_batched else registration.entry_point
    try:
        entry_point = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UsageError(f"{registration.id} needs a package that is not installed: {error}") from None
    creator = partial(entry_point, **registration.kwargs)
    if is_batched:
        time_limit = registration.max_episode_steps
        creator = partial(creator, max_episode_steps=time_limit) if time_limit else creator
        return replace(_resolve_creator(registration.id, creator, arguments), time_limit=time_limit)
    defaults = _check_arguments(creator, arguments) | {"render_mode": arguments.get("render_mode")}
    has_defaults = all(key in defaults and repr(defaults[key]) == repr(arguments[key]) for key in arguments)
    threshold = registration.reward_threshold if has_defaults else None
    registration = replace(registration, entry_point=entry_point)
    factory = partial(gymnasium.make, registration, disable_env_checker=True, **arguments)
    return Source(registration.id, factory, (registration.id, creator), arguments, is_built_in, threshold)


def _find_registration(name: str) -> Registration:
    """`name` is a Gymnasium id in any letter case."""
    name = _GRID_ID if name.lower() == "grid" else name
    stem, _, version = name.lower().partition("-v")
    versions = [each for each in gymnasium.registry.values() if each.id.lower().partition("-v")[0] == stem]
    # Gymnasium keeps a removed id registered, with an entry point that raises ImportError.
    available = [each for each in versions if "_raise_" not in getattr(each.entry_point, "__name__", "")]
    for registration in available or versions:
        if registration.id.lower() == name.lower():
            return registration
    if versions:
        newest = max(available or versions, key=lambda each: each.version or 0)
        is_older = version.isdigit() and int(version) < (newest.version or 0)
        problem = "was removed from Gymnasium" if is_older else "is not a registered version"
        raise UsageError(f"--env {name} {problem}; use --env {newest.id}")
    hint = suggest_name(name, gymnasium.registry)
    hint = hint if hint.startswith("did") else "give a Gymnasium id, grid, a map file or file.py:Class"
    raise UsageError(f"unknown environment {name!r}; {hint}")


def _get_parameters(creator: Callable) -> Mapping[str, Parameter]:
    try:
        return get_signature(creator).parameters
    except (TypeError, ValueError):  # a creator with no signature validates its own arguments
        return {"arguments": Parameter("arguments", Parameter.VAR_KEYWORD)}


def _check_arguments(creator: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the default of each parameter."""
    parameters = _get_parameters(creator)
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    accepts_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in arguments.items():
        if name == "max_episode_steps" and name not in defaults:
            raise UsageError("the time limit is not an --env-arg; use --max-episode-steps")
        if not accepts_any:
            require_known(name, defaults, "--env-arg")
        if isinstance(defaults.get(name), int | float) and isinstance(value, str):
            expected = "true or false" if isinstance(defaults[name], bool) else "a number"
            raise UsageError(f"--env-arg {name} must be {expected}, not {value!r}")
    try:
        Signature(list(parameters.values())).bind(**arguments)
    except TypeError as error:
        raise UsageError(f"the environment is {error}; give it with --env-arg") from None
    return defaults
