"""Loading an environment: create an instance, inspect it, and select the tensor or the Gymnasium backend."""

import gc
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from qtorch.config.schema import Settings
from qtorch.envs.batched_env import BatchedEnv
from qtorch.envs.encoded_env import EnvConstructor
from qtorch.envs.fingerprint import compute_fingerprint
from qtorch.envs.finite_dynamics import create_finite_spec
from qtorch.envs.gymnasium_env import GymnasiumVectorEnv
from qtorch.envs.host_env import isolate_global_generators
from qtorch.envs.recognition import create_tensor_spec, get_family
from qtorch.envs.sources import Source, resolve_source
from qtorch.envs.user_code import get_signature
from qtorch.envs.wrappers import create_wrapped_env, get_time_limit, parse_wrappers
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvRequest, EnvSpec

_ROLLOUT_STEPS = 16


def load_env(overrides: Mapping[str, Any]) -> EnvSpec:
    """From `env`, `env_args`, `map`, `seed`, `wrappers`, `observation_keys` and `reset_options`."""
    env, wrappers = overrides.get("env", Settings.env), parse_wrappers(overrides)
    if isinstance(env, FiniteMDP | gymnasium.Env) and overrides.get("env_args"):
        raise UsageError("env_args cannot be passed to an environment that is already built")
    if isinstance(env, FiniteMDP):
        if wrappers:
            raise UsageError("wrappers, observation_keys and reset_options do not apply to a FiniteMDP")
        return create_finite_spec(env, name="<FiniteMDP>", fingerprint=f"{compute_fingerprint(env)}:")

    with isolate_global_generators(0):
        source = resolve_source(overrides)
    code_digest = compute_fingerprint(source.content, source.arguments, wrappers)
    env_spec, instance = _inspect_env(source, wrappers, lambda: None)
    behavior_digest = env_spec.fingerprint
    if env_spec.mdp is not None and not source.is_built_in:  # a factory may read its map from a file
        behavior_digest = compute_fingerprint(env_spec.mdp)
    elif behavior_digest:
        _release_instance(instance)
        second_spec, instance = _inspect_env(source, wrappers, instance)
        _release_instance(instance)
        if second_spec.fingerprint != behavior_digest:  # the seed does not determine the steps
            behavior_digest = ""
    keeps_returns = not overrides.get("wrappers") and not overrides.get("reset_options")
    keeps_returns &= overrides.get("max_episode_steps") in (None, env_spec.time_limit)
    return replace(
        env_spec,
        arguments=source.arguments,
        map=source.map,
        threshold=source.threshold if keeps_returns else None,
        fingerprint=f"{code_digest}:{behavior_digest}",
    )


def create_renderable_env(settings: Mapping[str, Any]) -> gymnasium.Env | None:
    """Return the environment of `load_env(settings)` with render_mode "rgb_array"; None if it has none."""
    if isinstance(settings.get("env"), FiniteMDP | gymnasium.Env):
        return None
    settings = {**settings, "workers": True}  # selects the single environment of an id that has both kinds
    if resolve_source(settings).is_batched:
        return None
    arguments = dict(settings.get("env_args") or {}) | {"render_mode": "rgb_array"}
    try:
        env = resolve_source({**settings, "env_args": arguments}).factory()
    except (UsageError, TypeError):  # a factory function need not take render_mode
        env = resolve_source(settings).factory()
        env.unwrapped.render_mode = "rgb_array"
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        return None
    return create_wrapped_env(lambda: env, parse_wrappers(settings), settings.get("max_episode_steps"))


def _release_instance(instance: weakref.ref) -> None:
    if instance() is not None:  # it can take hundreds of megabytes
        gc.collect()


def _get_space_names(source: Source) -> list[str]:
    return [f"{'single_' * source.is_batched}{kind}_space" for kind in ("observation", "action")]


def _create_instance(source: Source) -> Any:
    try:
        with np.errstate(invalid="ignore"):  # a lake with no start is reported later
            env = source.factory()
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise UsageError(f"{source.name} needs a package that is not installed: {error}") from None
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
    for space in _get_space_names(source):
        if not hasattr(env, space):
            raise UsageError(f"{source.name} has no {space}; set it in __init__")
    return env


@isolate_global_generators(0)
def _inspect_env(source: Source, wrappers: list[Callable], previous: Callable) -> tuple[EnvSpec, weakref.ref]:
    """Return the spec, with a rollout's digest as its fingerprint, and a reference to the closed instance."""
    if source.is_batched and wrappers:
        raise UsageError(f"{source.name} is batched: remove --wrapper, --observation-key, --reset-option")
    env = create_wrapped_env(partial(_create_instance, source), wrappers, None)
    if env.unwrapped is previous():
        raise UsageError(f"{source.name} is one instance; pass a function that returns a new one each time")
    observation_space, action_space = (getattr(env, name) for name in _get_space_names(source))
    actions, observations = Actions.of(action_space), Observations.of(observation_space)
    fields: dict[str, Any] = {
        "name": source.name,
        "family": get_family(env),
        "observations": observations,
        "actions": actions,
        "action_names": tuple(map(str, getattr(env.unwrapped, "action_names", ()))),
        "render_modes": tuple(env.metadata.get("render_modes", ())),
        "time_limit": source.time_limit or get_time_limit(env),
    }
    if not (env_spec := create_tensor_spec(env, fields)):
        env_class = BatchedEnv if (is_batched := source.is_batched) else GymnasiumVectorEnv
        factory = source.factory if is_batched else partial(create_wrapped_env, source.factory, wrappers)
        constructor = EnvConstructor(factory, observations, actions, _check_interface(env, source, actions))
        digest = _hash_rollout(env_class, replace(constructor, factory=lambda *_, **__: env))
        fields |= {"uses_gymnasium": not is_batched, "is_batched": is_batched, "fingerprint": digest}
        env_spec = EnvSpec(build=partial(env_class, constructor), **fields)
    return env_spec, weakref.ref(env.unwrapped)


def _check_interface(env: gymnasium.Env, source: Source, actions: Actions) -> bool:
    """Check that `env` has Gymnasium's interface and not Gym's. Return whether it gives action masks."""
    name = source.name
    try:
        get_signature(env.unwrapped.reset).bind(seed=0, options=None)
    except TypeError:
        raise UsageError(f"{name}: write reset(self, *, seed=None, options=None), as in Gymnasium") from None
    result = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError(f"{name}: reset() must return (observation, info), as in Gymnasium")
    has_masks = "action_mask" in result[1]
    if source.is_batched:
        return has_masks
    allowed = np.flatnonzero(actions.flatten_mask(result[1]["action_mask"]) if has_masks else 1)
    if len(allowed):
        step = env.step(actions.decode(int(allowed[0])))
        if not (isinstance(step, tuple) and len(step) == 5 and isinstance(step[4], dict)):
            raise UsageError(f"{name}: step() must return (observation, reward, terminated, truncated, info)")
    return has_masks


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
