"""Loading what `--env` names: find its factory, inspect an instance, and select the backend."""

import gc
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.vector import VectorEnv

from qtorch.config.parsing import read_text, require_known
from qtorch.config.schema import Settings
from qtorch.envs.batched_env import BatchedEnv
from qtorch.envs.dynamics import create_finite_spec
from qtorch.envs.encoded_env import EnvConstructor
from qtorch.envs.fingerprint import compute_fingerprint
from qtorch.envs.game_probe import inspect_game
from qtorch.envs.games import create_env, has_player
from qtorch.envs.gymnasium_env import GymnasiumVectorEnv, isolate_global_generators
from qtorch.envs.recognition import create_tensor_spec, get_family
from qtorch.envs.user_code import BUILT_IN_PACKAGES, get_signature, import_module, import_object
from qtorch.envs.wrappers import create_wrapped_env, get_time_limit, parse_wrappers
from qtorch.errors import UsageError, suggest_name
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvRequest, EnvSpec

_GRID_ID = "qtorch/Grid-v0"
# These settings need single instances, not a batched environment.
INSTANCE_SETTINGS = ("wrappers", "observation_keys", "reset_options", "workers", "max_states")
# A map can be a CSV file too, but has no header with a word in lower case, nor a column named action.
_LOG_HEADER = re.compile(rb"\A(PAR1|\x1f\x8b|.*[a-z]{3}.*[,;\t].*[a-z]{3})|(?i:action|reward)")
_ROLLOUT_STEPS = 16


class Source(NamedTuple):
    """The `env` setting, resolved."""

    name: str
    factory: Callable[..., Any]  # it needs no arguments; if `is_batched`, it also takes `num_envs`
    content: Any  # what identifies it, besides `arguments`
    arguments: dict[str, Any]
    is_batched: bool = False
    is_built_in: bool = False  # an exception in its constructor is then a bad argument, not a bug to trace
    threshold: float | None = None
    time_limit: int | None = None  # of a batched environment, as registered


def refers_to_code(env: str) -> bool:
    """Return whether loading `env` would import a module, or needs an object that only the caller has."""
    return env.startswith("<") or (":" in env and not is_map_file(env))


def is_map_file(env: str) -> bool:
    if env in gymnasium.registry or env.lower() == "grid" or re.search(r":[\w/.-]*$", env[2:]):
        return False
    return re.search(r"\.[A-Za-z]\w*$", env) is not None or Path(env).is_file()


def _resolve_source(overrides: Mapping[str, Any]) -> Source:
    env, arguments = overrides.get("env", Settings.env), dict(overrides.get("env_args") or {})
    if isinstance(env, gymnasium.Env):  # it is refused later, unless it has a tensor form
        return _resolve_creator(f"<{type(env.unwrapped).__name__}>", lambda: env, arguments)
    if callable(env):
        return _resolve_creator(f"<{getattr(env, '__name__', 'factory').strip('<>')}>", env, arguments)
    if not isinstance(env, str) or env.startswith("<"):
        raise UsageError(f"env={env} cannot be loaded by name; pass the environment's factory as env=")
    if overrides.get("map") or is_map_file(env):
        text = overrides.get("map") or _read_map_file(env)
        source = _resolve_id(_GRID_ID, arguments | {"map": text, "name": env}, overrides)
        return source._replace(name=Path(env).name, content=text, arguments=arguments)
    module_name, _, name = env.rpartition(":")
    is_file = module_name.endswith(".py")
    module = import_module(module_name, "--env") if module_name and not is_file else None
    if is_file or (callable(getattr(module, name, None)) and name not in gymnasium.registry):
        return _resolve_creator(env, import_object(env), arguments)
    source = _resolve_id(name, arguments, overrides)
    return source._replace(name=env) if module or env == "grid" else source


def _read_map_file(env: str) -> str:
    path = Path(env).expanduser()
    if path.suffix == ".py":
        raise UsageError(f"name the class too, as in --env {env}:MyEnv")
    with suppress(OSError), path.open("rb") as file:
        if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".gz") and _LOG_HEADER.search(file.read(4096)):
            raise UsageError(f"{env} looks like a log, not a map; learn from it with --data {env}")
    return read_text(path, "map")


def _resolve_creator(name: str, creator: Callable, arguments: dict[str, Any]) -> Source:
    is_batched = "num_envs" in _check_arguments(creator, arguments).keys() - arguments.keys()
    factory = partial(create_env, creator, **arguments, **{"num_envs": 1} if is_batched else {})
    return Source(name, factory, creator, arguments, is_batched)


def _resolve_id(name: str, arguments: dict[str, Any], overrides: Mapping[str, Any]) -> Source:
    registration = _find_registration(name)
    if registration.name.startswith("FrozenLake") and arguments.get("map_name", "") is None:
        del arguments["map_name"]  # generated once, from the seed, and stored with the run
        arguments.setdefault("desc", generate_random_map(seed=overrides.get("seed", Settings.seed)))
    is_built_in = str(registration.entry_point).startswith(BUILT_IN_PACKAGES)
    needs_instances = is_built_in or any(map(overrides.get, INSTANCE_SETTINGS))
    is_batched = bool(registration.vector_entry_point) and not (needs_instances and registration.entry_point)
    entry_point: Any = registration.vector_entry_point if is_batched else registration.entry_point
    with _report_missing_package(registration.id):
        entry_point = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    creator = partial(entry_point, **registration.kwargs)
    if is_batched:
        time_limit = registration.max_episode_steps
        creator = partial(creator, max_episode_steps=time_limit) if time_limit else creator
        return _resolve_creator(registration.id, creator, arguments)._replace(time_limit=time_limit)
    defaults = _check_arguments(creator, arguments) | {"render_mode": arguments.get("render_mode")}
    has_defaults = all(key in defaults and repr(defaults[key]) == repr(arguments[key]) for key in arguments)
    threshold = registration.reward_threshold if has_defaults else None
    registration = replace(registration, entry_point=entry_point)
    factory = partial(gymnasium.make, registration, disable_env_checker=True, **arguments)
    return Source(
        registration.id, factory, (registration.id, creator), arguments, False, is_built_in, threshold
    )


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


@contextmanager
def _report_missing_package(name: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"{name} needs a package that is not installed: {error}") from None


def _check_arguments(creator: Callable, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the default of each parameter."""
    try:
        parameters = (signature := get_signature(creator)).parameters.values()
    except (TypeError, ValueError):  # a creator with no signature validates its own arguments
        return {}
    defaults = {parameter.name: parameter.default for parameter in parameters}
    for name, value in arguments.items():
        if name == "max_episode_steps" and name not in defaults:
            raise UsageError("the time limit is not an --env-arg; use --max-episode-steps")
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            require_known(name, defaults, "--env-arg")
        if isinstance(defaults.get(name), int | float) and isinstance(value, str):
            expected = "true or false" if isinstance(defaults[name], bool) else "a number"
            raise UsageError(f"--env-arg {name} must be {expected}, not {value!r}")
    try:
        signature.bind(**dict.fromkeys(defaults.keys() & {"num_envs"}) | arguments)
    except TypeError as error:
        raise UsageError(f"the environment is {error}; give it with --env-arg") from None
    return defaults


def load_env(overrides: Mapping[str, Any]) -> EnvSpec:
    """From `env`, `env_args`, `map`, `seed`, `wrappers`, `observation_keys` and `reset_options`."""
    env, wrappers = overrides.get("env", Settings.env), parse_wrappers(overrides)
    if isinstance(env, FiniteMDP):
        if wrappers or overrides.get("env_args") or overrides.get("eval_env_args"):
            raise UsageError("a FiniteMDP takes no env_args, wrappers, observation_keys or reset_options")
        return create_finite_spec(env, name="<FiniteMDP>", fingerprint=f"{compute_fingerprint(env)}:")
    with isolate_global_generators(0):
        source = _resolve_source(overrides)
    if source.is_batched and wrappers:
        raise UsageError(f"{source.name} is batched: remove --wrapper, --observation-key, --reset-option")
    code_digest = compute_fingerprint(source.content, source.arguments, wrappers)
    env_spec, instance = _inspect_env(source, wrappers, lambda: None)
    digest = env_spec.fingerprint
    if env_spec.mdp is not None and not source.is_built_in:  # a factory may read its map from a file
        digest = compute_fingerprint(env_spec.mdp)
    elif digest:
        _release_instance(instance)
        second_spec, instance = _inspect_env(source, wrappers, instance)
        _release_instance(instance)
        digest = digest if second_spec.fingerprint == digest else ""  # the seed does not determine the steps
    changes_returns = overrides.get("wrappers") or overrides.get("reset_options")
    if not changes_returns and overrides.get("max_episode_steps") in (None, env_spec.time_limit):
        env_spec = replace(env_spec, threshold=source.threshold)
    held_out = _load_held_out_env(overrides, env_spec) if overrides.get("eval_env_args") else None
    env_spec = replace(env_spec, fingerprint=f"{code_digest}:{digest}", held_out=held_out)
    time_limit = overrides.get("max_episode_steps") or env_spec.time_limit
    return inspect_game(env_spec, time_limit) if env_spec.is_game else env_spec


def _load_held_out_env(overrides: Mapping[str, Any], env_spec: EnvSpec) -> EnvSpec:
    arguments = {**(overrides.get("env_args") or {}), **overrides["eval_env_args"]}
    try:
        held_out = load_env({**overrides, "env_args": arguments, "eval_env_args": None})
    except UsageError as error:
        raise UsageError(str(error).replace("--env-arg", "--eval-env-arg")) from None
    if (held_out.observations, held_out.actions) != (env_spec.observations, env_spec.actions):
        raise UsageError(f"--eval-env-arg changes the spaces of {env_spec.name}; a policy needs the same")
    return held_out


def create_renderable_env(settings: Mapping[str, Any]) -> gymnasium.Env | None:
    """Return the environment of `load_env(settings)` with render_mode "rgb_array"; None if it has none."""
    settings = {**settings, "workers": True}  # selects the single environment of an id that has both kinds
    if isinstance(settings.get("env"), FiniteMDP | gymnasium.Env) or _resolve_source(settings).is_batched:
        return None
    arguments = dict(settings.get("env_args") or {}) | {"render_mode": "rgb_array"}
    try:
        env = _resolve_source({**settings, "env_args": arguments}).factory()
    except (UsageError, TypeError):  # a factory function need not take render_mode
        env = _resolve_source(settings).factory()
        env.unwrapped.render_mode = "rgb_array"
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        return None
    return create_wrapped_env(lambda: env, parse_wrappers(settings), settings.get("max_episode_steps"))


def _release_instance(instance: weakref.ref) -> None:
    if instance() is not None:  # it can take hundreds of megabytes
        gc.collect()


def _create_instance(source: Source, space_names: list[str]) -> Any:
    try:
        with _report_missing_package(source.name), np.errstate(invalid="ignore"):  # for a lake with no start
            env = source.factory()
    except Exception as error:
        if isinstance(error, UsageError) or not source.is_built_in:
            raise
        cause = str(error).partition(" was raised from")[0]
        raise UsageError(f"{source.name} refused its --env-arg: {type(error).__name__}: {cause}") from None
    if not isinstance(env, VectorEnv if source.is_batched else gymnasium.Env):
        raise UsageError(
            f"{source.name} returned a {type(env).__name__}; it must return a gymnasium.Env, or else take "
            "num_envs, which --num-envs sets, and return a gymnasium.vector.VectorEnv"
        )
    for name in space_names:
        if not hasattr(env, name):
            raise UsageError(f"{source.name} has no {name}; set it in __init__")
    return env


@isolate_global_generators(0)
def _inspect_env(source: Source, wrappers: list[Callable], previous: Callable) -> tuple[EnvSpec, weakref.ref]:
    """Return the spec, with a rollout's digest as its fingerprint, and a reference to the closed instance."""
    names = [f"{'single_' * source.is_batched}{kind}_space" for kind in ("action", "observation")]
    env = create_wrapped_env(partial(_create_instance, source, names), wrappers, None)
    if env.unwrapped is previous():
        raise UsageError(f"{source.name} is one instance; pass a function that returns a new one each time")
    actions, observations = Actions.of(getattr(env, names[0])), Observations.of(getattr(env, names[1]))
    fields: dict[str, Any] = {
        "name": source.name,
        "family": get_family(env),
        "observations": observations,
        "actions": actions,
        "action_names": tuple(map(str, getattr(env.unwrapped, "action_names", ()))),
        "render_modes": tuple(env.metadata.get("render_modes", ())),
        "time_limit": source.time_limit or get_time_limit(env),
        "arguments": source.arguments,
        "map": source.content if isinstance(source.content, str) else None,
    }
    if not (env_spec := create_tensor_spec(env, fields)):
        info = _check_interface(env, source, actions)
        env_class = BatchedEnv if (is_batched := source.is_batched) else GymnasiumVectorEnv
        factory = source.factory if is_batched else partial(create_wrapped_env, source.factory, wrappers)
        constructor = EnvConstructor(factory, observations, actions, "action_mask" in info)
        digest = _hash_rollout(env_class, replace(constructor, factory=lambda *_, **__: env))
        fields |= {"uses_gymnasium": not is_batched, "is_batched": is_batched, "is_game": has_player(info)}
        env_spec = EnvSpec(build=partial(env_class, constructor), fingerprint=digest, **fields)
    return env_spec, weakref.ref(env.unwrapped)


def _check_interface(env: gymnasium.Env, source: Source, actions: Actions) -> dict[str, Any]:
    """Check that `env` has Gymnasium's interface and not Gym's. Return the info of `reset`."""
    name = source.name
    try:
        get_signature(env.unwrapped.reset).bind(seed=0, options=None)
    except TypeError:
        raise UsageError(f"{name}: write reset(self, *, seed=None, options=None), as in Gymnasium") from None
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(info := result[1], dict)):
        raise UsageError(f"{name}: reset() must return (observation, info), as in Gymnasium")
    if source.is_batched and np.ndim(info.get("player", 0)) == 1:
        raise UsageError(f"{name} is a batched game; self-play needs the class of a single game")
    if not (source.is_batched or has_player(info)):
        mask = actions.flatten_mask(info["action_mask"]) if "action_mask" in info else 1
        step = env.step(actions.decode(int(np.argmax(mask))))
        if not (isinstance(step, tuple) and len(step) == 5 and isinstance(step[4], dict)):
            raise UsageError(f"{name}: step() must return (observation, reward, terminated, truncated, info)")
    return info


def _hash_rollout(env_class: Any, constructor: EnvConstructor) -> str:
    """Hash a few seeded steps, which show a change that the code does not, as in a data file."""
    values, generator = [], np.random.default_rng(0)
    env = env_class(constructor, EnvRequest(1, 1, None, 0, torch.device("cpu")))
    with closing(env), suppress(Exception):  # training reports a fault, and saves its progress
        buffers = env.buffers
        for _ in range(_ROLLOUT_STEPS):
            allowed = np.ones(constructor.actions.size) if buffers.masks is None else buffers.masks[0]
            buffers.action.fill_(generator.choice(np.flatnonzero(allowed)))
            env.step_on_host()
            # bfloat16 drops the last bits, which may differ between machines.
            values += [buffers.next_observation.bfloat16(), buffers.reward.bfloat16(), buffers.done.clone()]
    return compute_fingerprint(values)
