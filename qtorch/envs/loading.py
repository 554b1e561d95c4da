"""Loading an environment: create an instance, inspect it, and select the tensor or the Gymnasium backend."""

import gc
import re
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from qtorch.config.parsing import read_text
from qtorch.config.schema import Settings
from qtorch.envs import sources
from qtorch.envs.encoded_env import EnvConstructor
from qtorch.envs.fingerprint import compute_fingerprint
from qtorch.envs.finite_dynamics import create_finite_spec
from qtorch.envs.global_random import isolate_global_generators
from qtorch.envs.gymnasium_env import GymnasiumBuilder
from qtorch.envs.recognition import create_tensor_spec, get_family
from qtorch.envs.wrappers import Adapters, create_wrapped_env, get_time_limit
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvSpec


@dataclass(frozen=True)
class _Source:
    """The `env` setting, resolved."""

    name: str
    factory: sources.EnvFactory
    content: Any  # what identifies it, besides the arguments
    arguments: dict[str, Any]
    is_built_in: bool = False  # an exception in its constructor is then a bad argument, not a bug to trace
    registration: Registration | None = None
    map: str | None = None


def load_env(overrides: Mapping[str, Any]) -> EnvSpec:
    """From `env`, `env_args`, `map`, `seed`, `wrappers`, `observation_keys` and `reset_options`."""
    env, adapters = overrides.get("env", Settings.env), Adapters.from_settings(overrides)
    if isinstance(env, FiniteMDP | gymnasium.Env) and overrides.get("env_args"):
        raise UsageError("env_args cannot be passed to an environment that is already built")
    if isinstance(env, FiniteMDP):
        if adapters:
            raise UsageError("wrappers, observation_keys and reset_options do not apply to a FiniteMDP")
        return create_finite_spec(env, name="<FiniteMDP>", fingerprint=compute_fingerprint(env))

    with isolate_global_generators(0):
        source = _resolve_source(overrides)
        # Before any instance exists, because creating one can change the values that the code refers to.
        fingerprint = compute_fingerprint(source.content, source.arguments, *vars(adapters).values())
        env_spec = _inspect_env(source, adapters)
    if env_spec.mdp is not None and not source.is_built_in:  # a factory may read its map from a file
        fingerprint = compute_fingerprint(fingerprint, env_spec.mdp)
    keeps_returns = not adapters.wrappers and not adapters.reset_options
    keeps_returns &= overrides.get("max_episode_steps") in (None, env_spec.time_limit)
    threshold = _get_reward_threshold(source) if keeps_returns else None
    return replace(
        env_spec, arguments=source.arguments, map=source.map, threshold=threshold, fingerprint=fingerprint
    )


def create_renderable_env(settings: Mapping[str, Any]) -> gymnasium.Env | None:
    """Return the environment of `load_env(settings)` with render_mode "rgb_array"; None if it has none."""
    if isinstance(settings.get("env"), FiniteMDP | gymnasium.Env):
        return None
    arguments = dict(settings.get("env_args") or {}) | {"render_mode": "rgb_array"}
    try:
        env = _resolve_source({**settings, "env_args": arguments}).factory()
    except (UsageError, TypeError):  # a factory function need not take render_mode
        env = _resolve_source(settings).factory()
        if "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        return None
    return create_wrapped_env(
        lambda: env, Adapters.from_settings(settings), settings.get("max_episode_steps")
    )


def _resolve_source(overrides: Mapping[str, Any]) -> _Source:
    env, arguments = overrides.get("env", Settings.env), dict(overrides.get("env_args") or {})
    if isinstance(env, gymnasium.Env):
        return _Source(f"<{type(env.unwrapped).__name__}>", lambda: env, type(env.unwrapped), arguments)
    if callable(env):
        name = f"<{getattr(env, '__name__', 'factory').strip('<>')}>"
        return _Source(name, sources.create_factory(env, arguments), env, arguments)
    if not isinstance(env, str) or env.startswith("<"):
        raise UsageError(f"env={env} cannot be loaded by name; pass the environment's factory as env=")

    if overrides.get("map") or sources.is_map_file(env):
        if env.endswith(".py"):
            raise UsageError(f"name the class too, as in --env {env}:MyEnv")
        if not overrides.get("map") and _is_log_file(Path(env).expanduser()):
            raise UsageError(f"{env} looks like a log, not a map; learn from it with --data {env}")
        text = overrides.get("map") or read_text(Path(env).expanduser(), "map")
        factory = sources.create_factory(sources.GRID_ID, arguments | {"map": text, "name": env})
        return _Source(Path(env).name, factory, text, arguments, is_built_in=True, map=text)
    if sources.is_class_name(env):
        return _Source(env, sources.create_factory(env, arguments), sources.load_creator(env), arguments)

    registration = sources.find_registration(env)
    if registration.name.startswith("FrozenLake") and arguments.get("map_name", "") is None:
        del arguments["map_name"]  # generated once, from the seed, and stored with the run
        arguments.setdefault("desc", generate_random_map(seed=overrides.get("seed", Settings.seed)))
    is_built_in = str(registration.entry_point).startswith(("gymnasium.", "qtorch."))
    content = registration.id, registration.kwargs if is_built_in else sources.load_creator(env)
    name = env if ":" in env or env == "grid" else registration.id
    return _Source(
        name, sources.create_factory(env, arguments), content, arguments, is_built_in, registration
    )


def _is_log_file(path: Path) -> bool:
    """A map can be a CSV file too, but has no header with a word in lower case, nor a column named action."""
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".gz") or not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return (
            re.search(rb"\A(PAR1|\x1f\x8b|.*[a-z]{3}.*[,;\t].*[a-z]{3})|(?i:action|reward)", file.read(4096))
            is not None
        )
    return False


def _get_reward_threshold(source: _Source) -> float | None:
    """The registered threshold holds only for the registered arguments."""
    if source.registration is None or source.registration.reward_threshold is None:
        return None
    parameters = sources.get_signature(sources.load_creator(source.registration.id)).parameters
    is_unchanged = all(
        name == "render_mode" or (name in parameters and repr(value) == repr(parameters[name].default))
        for name, value in source.arguments.items()
    )
    return source.registration.reward_threshold if is_unchanged else None


def _create_instance(source: _Source) -> gymnasium.Env:
    try:
        with np.errstate(invalid="ignore"):  # a lake with no start is reported later
            env = source.factory()
    except UsageError:
        raise
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"{source.name} needs a package that is not installed: {error}") from None
    except Exception as error:
        if not source.is_built_in:
            raise
        cause = str(error).partition(" was raised from")[0]
        raise UsageError(f"{source.name} refused its --env-arg: {type(error).__name__}: {cause}") from None
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{source.name} returned a {type(env).__name__}, which is not a gymnasium.Env")
    for space in ("observation_space", "action_space"):
        if not hasattr(env, space):
            raise UsageError(f"{source.name} has no {space}; set it in __init__")
    return env


def _inspect_env(source: _Source, adapters: Adapters) -> EnvSpec:
    """Create at most two instances, one at a time, and release them: one can take hundreds of megabytes."""
    env = adapters.apply(_create_instance(source))
    actions, observations = Actions.of(env.action_space), Observations.of(env.observation_space)
    fields: dict[str, Any] = {
        "name": source.name,
        "family": get_family(env),
        "observations": observations,
        "actions": actions,
        "action_names": tuple(map(str, getattr(env.unwrapped, "action_names", ()))),
        "render_modes": tuple(env.metadata.get("render_modes", ())),
        "time_limit": get_time_limit(env),
    }
    if env_spec := create_tensor_spec(env, fields):
        return env_spec

    has_masks = _check_interface(env, source.name, actions)
    first_instance = weakref.ref(env.unwrapped)
    env.close()
    del env
    if first_instance() is not None:
        gc.collect()
    # Only an instance that is still referenced can be returned by the factory again.
    if first_instance() is not None:
        second = source.factory()
        if second.unwrapped is first_instance():
            raise UsageError(
                f"{source.name} is one instance; pass its class, or a function that returns "
                "a new one each time"
            )
        second.close()
    factory = partial(create_wrapped_env, source.factory, adapters)
    build = GymnasiumBuilder(EnvConstructor(factory, observations, actions, has_masks))
    return EnvSpec(build=build, uses_gymnasium=True, **fields)


def _check_interface(env: gymnasium.Env, name: str, actions: Actions) -> bool:
    """Check that `env` has Gymnasium's interface and not Gym's. Return whether it gives action masks."""
    try:
        sources.get_signature(env.unwrapped.reset).bind(seed=0, options=None)
    except TypeError:
        raise UsageError(f"{name}: write reset(self, *, seed=None, options=None), as in Gymnasium") from None
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError(f"{name}: reset() must return (observation, info), as in Gymnasium")
    has_masks = "action_mask" in result[1]
    allowed = np.flatnonzero(actions.flatten_mask(result[1]["action_mask"]) if has_masks else 1)
    if len(allowed):
        step = env.step(actions.decode(int(allowed[0])))
        if not (isinstance(step, tuple) and len(step) == 5 and isinstance(step[4], dict)):
            raise UsageError(f"{name}: step() must return (observation, reward, terminated, truncated, info)")
    return has_masks
