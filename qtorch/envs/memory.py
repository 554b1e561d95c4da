"""`--memory`: a fixed summary of an episode (compare the memory traces of Eberhard et al. 2025)."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.envs.batched_env import BatchedEnv
from qtorch.envs.tensor_env import bind_step
from qtorch.errors import require_at_most
from qtorch.spaces.observations import Observations, detect_images
from qtorch.types import EnvRequest, EnvSpec, StateDict

_WINDOW_SIZE = 4
_TRACE_DECAYS = (0.6, 0.9, 1.0)


class Memory:
    """The summary is both what a network sees and the whole state of the transform.

    x is an observation, with its discrete columns one-hot, and then the previous action, one-hot. The summary
    is the last four x (for continuous columns, the last one and the three changes before it), the sums
    z ← λz + x for three λ, and the episode's first x. For an image it is the last four frames.
    """

    def __init__(self, space: Observations, action_count: int, device: torch.device | str = "cpu") -> None:
        self._action_count, levels = action_count, np.array(space.levels)
        self._image = next((each for each in detect_images(space) if len(each.columns) == len(levels)), None)
        self._digits = torch.tensor(space.list_digits(), device=device) if space.finite else None
        if self._image is not None:
            # The longer side comes first, or the stack could be mistaken for one with its channels first.
            shape = [*sorted(self._image[:2], reverse=True), self._image.channels * _WINDOW_SIZE]
            low, high = ([bound] * math.prod(shape) for bound in (min(0, *space.low), max(space.high)))
            flags = [all(space.discrete)] * len(low)
            self.observations = Observations([[]], low, high, flags, shape, space.dtype, current=space)
            return
        widths = np.maximum(levels, 1)
        width = (int(widths.sum()) + action_count) * (_WINDOW_SIZE + len(_TRACE_DECAYS) + 1)
        require_at_most("the columns of --memory", width, limits.MEMORY_COLUMNS, "use a Box for many values")
        low, high = [-math.inf] * width, [math.inf] * width
        self.observations = Observations([[]], low, high, [False] * width, current=space)
        columns = np.repeat(np.arange(len(levels)), widths)  # the source of each column of x
        values = np.arange(len(columns)) - (widths.cumsum() - widths)[columns] + np.array(space.low)[columns]
        self._columns = torch.tensor(columns, device=device)
        self._values = torch.tensor(values, dtype=torch.float32, device=device)  # of each one-hot column
        self._is_continuous = torch.tensor(np.pad(levels[columns] == 0, (0, action_count)), device=device)
        self._decays = torch.tensor(_TRACE_DECAYS, device=device)[:, None]

    def advance(self, summary: Tensor, action: Tensor, observation: Tensor) -> Tensor:
        """Return the summary, [..., M], after `action`, [...], has led to the encoded `observation`.

        The action −1 starts an episode.
        """
        if self._digits is not None:
            observation = observation.unsqueeze(-1) // self._digits[0] % self._digits[1] + self._digits[2]
        is_first = (action < 0).unsqueeze(-1)
        summary = torch.where(is_first, 0, summary)
        if self._image is not None:
            older_frames = summary.unflatten(-1, self.observations.shape)[..., self._image.channels :]
            frame = self._image.unflatten(observation).float()
            frame = frame.transpose(-3, -2) if self._image.height < self._image.width else frame
            return torch.cat([older_frames, frame], -1).flatten(-3)
        values = observation.index_select(-1, self._columns).float()
        features = values.where(self._is_continuous[: len(self._columns)], (values == self._values).float())
        actions = action.unsqueeze(-1) == torch.arange(self._action_count, device=action.device)
        x = torch.cat([features, actions.float()], -1)
        rows = summary.unflatten(-1, (-1, x.shape[-1]))
        previous = torch.where(self._is_continuous & ~is_first, x - rows[..., 0, :], rows[..., 0, :])
        traces = torch.addcmul(x.unsqueeze(-2), self._decays, rows[..., _WINDOW_SIZE:-1, :])
        window, first = rows[..., 1 : _WINDOW_SIZE - 1, :], torch.where(is_first, x, rows[..., -1, :])
        return torch.cat([x, previous, window.flatten(-2), traces.flatten(-2), first], -1)


class MemoryEnv:
    """A vector environment whose observations are the summaries."""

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

    def _start_episodes(self, lanes: Tensor) -> None:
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
            if isinstance(self._env, BatchedEnv):
                self._env.copy_to_repeating_lanes(buffers.observation)

    def get_known_masks(self) -> None:
        """They are by state, and a summary has none."""

    def state_dict(self) -> StateDict:
        return self._env.state_dict() | {"summary": self.buffers.observation}

    def load_state_dict(self, state: StateDict) -> None:
        self._env.load_state_dict(state)
        self.buffers.observation.copy_(state["summary"])


def add_memory(env_spec: EnvSpec) -> EnvSpec:
    """The solver and the pictures need states, so they do not apply to the result."""
    observations = Memory(env_spec.observations, env_spec.actions.size).observations
    goals = None if env_spec.observations.finite else env_spec.goals
    changes: dict[str, Any] = {"observations": observations, "mdp": None, "goals": goals, "grid": None}
    changes |= {"build": partial(MemoryEnv, env_spec), "without_memory": env_spec}
    return replace(env_spec, **changes)
