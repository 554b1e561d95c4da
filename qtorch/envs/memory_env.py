"""A vector environment whose observations are the summaries of `--memory`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from qtorch.envs.tensor_env import bind_step
from qtorch.errors import UsageError
from qtorch.spaces.memory import Memory
from qtorch.types import EnvRequest, EnvSpec, StateDict


class MemoryEnv:
    kernel = None

    def __init__(self, env_spec: EnvSpec, request: EnvRequest) -> None:
        self._memory = Memory(env_spec.observations, env_spec.actions.size, request.device)
        self._env = env = env_spec.build(request)
        self._step, names = bind_step(env), ("observation", "previous_observation", "next_observation")
        shape = (*env.buffers.action.shape, len(self._memory.observations.low))
        summaries: dict[str, Any] = {name: env.buffers.reward.new_zeros(shape) for name in names}
        self.buffers = env.buffers._replace(**summaries)
        self._start_episodes(torch.ones_like(self.buffers.done))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def _start_episodes(self, lanes: torch.Tensor) -> None:
        summary, action = self.buffers.observation, torch.full_like(self.buffers.action, -1)
        first = self._memory.advance(summary, action, self._env.buffers.observation)
        torch.where(lanes.unsqueeze(-1), first, summary, out=summary)

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        self._env.reset(seed, wrapper_state)
        self._start_episodes(torch.ones_like(self.buffers.done))

    def step_on_host(self, enabled: Any = None) -> None:
        buffers, source = self.buffers, self._env.buffers
        self._step(enabled)
        summary = self._memory.advance(buffers.observation, buffers.action, source.next_observation)
        buffers.previous_observation.copy_(buffers.observation)
        buffers.next_observation.copy_(summary)
        buffers.observation.copy_(summary)
        if not summary.is_cpu or buffers.done.any():  # on a GPU, the test would wait for the device
            self._start_episodes(buffers.done)

    def get_known_masks(self) -> None:
        """They are by state, and a summary has none."""

    def state_dict(self) -> StateDict:
        return self._env.state_dict() | {"summary": self.buffers.observation}

    def load_state_dict(self, state: StateDict) -> None:
        self._env.load_state_dict(state)
        self.buffers.observation.copy_(state["summary"])


def add_memory(env_spec: EnvSpec) -> EnvSpec:
    """The solver and the pictures need states, so they do not apply to the result."""
    if env_spec.is_batched:
        raise UsageError("--memory needs whole episodes in each lane; pass the unbatched class as --env")
    observations = Memory(env_spec.observations, env_spec.actions.size).observations
    goals = None if env_spec.observations.finite else env_spec.goals
    changes: dict[str, Any] = {"observations": observations, "mdp": None, "goals": goals, "grid": None}
    changes |= {"build": partial(MemoryEnv, env_spec), "without_memory": env_spec}
    return replace(env_spec, **changes)
