"""`qtorch.make_vector_env`: batched environments for a user's own training loop."""

from typing import Any

import torch
from torch import Tensor

from qtorch.config.schema import Settings, parse_settings
from qtorch.envs.loading import load_env
from qtorch.envs.memory import add_memory
from qtorch.envs.tensor_env import bind_step
from qtorch.errors import UsageError, suggest_name
from qtorch.kernels.backends.selection import require_device
from qtorch.types import EnvRequest, Transition

_SETTINGS = {"env", "env_args", "wrappers", "observation_keys", "reset_options", "max_episode_steps"}
_SETTINGS |= {"memory", "num_envs", "seeds", "seed", "device", "workers"}


class BatchedEnv:
    """L × N environments with encoded observations. Each resets as soon as its episode ends."""

    def __init__(self, overrides: dict[str, Any]) -> None:
        env_spec, settings = load_env(overrides), Settings(**overrides)
        env_spec = add_memory(env_spec) if settings.memory else env_spec
        self.observation_space, self.action_count = env_spec.observations, env_spec.actions.size
        time_limit, device = settings.max_episode_steps or env_spec.time_limit, torch.device(settings.device)
        shape = (settings.seeds, settings.num_envs)
        self._env = env_spec.build(EnvRequest(*shape, time_limit, settings.seed, device, settings.workers))
        self._step = bind_step(self._env)

    @property
    def observation(self) -> Tensor:
        """The observations to act on, [L, N] or [L, N, D]."""
        return self._env.buffers.observation.clone()

    @property
    def mask(self) -> Tensor | None:
        """The actions that they allow, [L, N, A], or None if the environment has no masks."""
        return self._env.buffers.get_mask(None)

    def step(self, action: Tensor) -> Transition:
        """action: [L, N], from 0 to A − 1."""
        self._env.buffers.set_action(action, "step() received")
        self._step()
        for message in self._env.errors.values():
            raise UsageError(message)
        return self._env.buffers.copy_transition()

    def close(self) -> None:
        self._env.close()


def make_vector_env(env: Any, num_envs: int = 1, learners: int = 1, **settings: Any) -> BatchedEnv:
    """`settings` are those of `train` that describe an environment, and `seed`, `device` and `workers`."""
    overrides = parse_settings({"env": env, "num_envs": num_envs, "seeds": learners} | settings)
    for name in sorted(overrides.keys() - _SETTINGS):
        raise UsageError(f"{name} does not describe an environment; {suggest_name(name, _SETTINGS)}")
    require_device(overrides.get("device", Settings.device))
    return BatchedEnv(overrides)
