"""The user's own vector environment, in NumPy or torch: one instance of N environments for each learner.

A lane cannot take a step of its own while Gymnasium's next-step autoreset resets it. It repeats the
transition of another lane instead, as a truncated fragment that no statistic counts as an episode.
That lane is chosen before the step, so the repeated transition is an unbiased sample too.
"""

import math
import operator
from collections.abc import Mapping
from functools import reduce
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from qtorch.envs.encoded_env import EnvConstructor
from qtorch.envs.gymnasium_env import HostEnv
from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.types import EnvRequest, StateDict, StepBuffers

_ALL = slice(None)
_BUFFERS = StepBuffers._fields[: StepBuffers._fields.index("masks")]  # those with a row for each learner


class BatchedEnv(HostEnv):
    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        super().__init__(constructor, request)
        self.buffers = self.buffers._replace(episode_end=self.buffers.done.clone())
        self._time_limit = request.time_limit
        self._instances: list[_Instance] = []
        with self._resources as resources, self._random_stream.use(derive_seed(request.seed, 1)):
            resources.callback(self._instances.clear)
            for learner in range(request.learner_count):
                env = constructor.factory(num_envs=request.env_count)
                resources.callback(env.close)
                self._instances.append(_Instance(env, constructor, self.buffers, learner))
            self.reset(request.seed)
            self._resources = resources.pop_all()

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        with self._random_stream.use(derive_seed(seed, 0, 0, 2)):
            self._call_instances(lambda instance, learner: instance.reset(derive_seed(seed, learner)))

    def step_on_host(self, enabled: Any = None) -> None:
        with self._random_stream.use():
            self._call_instances(lambda instance, learner: instance.step(self._time_limit))

    def copy_to_repeating_lanes(self, state: Tensor) -> None:
        """Give each lane that will repeat another's transition that lane's row of `state`, [L, N, ...]."""
        for rows, instance in zip(state, self._instances, strict=True):
            if instance.repeats:
                rows[instance.repeats[0]] = rows[instance.repeats[1]]

    def _call_instances(self, function: Any) -> None:
        buffers = self.buffers
        for learner, instance in enumerate(self._instances):
            try:
                if learner not in self.errors:
                    function(instance, learner)
            except UsageError as error:  # the learner's episodes keep ending, so that an evaluation does
                self.errors[learner], buffers.reward[learner] = str(error), 0
                buffers.terminated[learner] = buffers.done[learner] = buffers.episode_end[learner] = True
        if self._seen_masks is not None and buffers.masks is not None:
            masks = buffers.masks[: buffers.action.numel()]
            self._seen_masks.index_put_((buffers.observation.view(-1),), masks, accumulate=True)


def _select_array_module(device: torch.device) -> Any:
    """On the CPU, an operation takes a fraction of the time in NumPy. _Instance is valid for both modules."""
    return np if device.type == "cpu" else torch


class _Instance:
    """One learner's environments. Invalid data raises UsageError before it enters an index buffer."""

    def __init__(self, env: Any, constructor: EnvConstructor, buffers: StepBuffers, learner: int) -> None:
        self._env, self._space = env, (space := constructor.observations)
        self._declared_mode = env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(self._declared_mode or AutoresetMode.NEXT_STEP)
        self._device, self._arrays = buffers.action.device, _select_array_module(buffers.action.device)
        self._buffers = SimpleNamespace(**{x: self._convert(getattr(buffers, x)[learner]) for x in _BUFFERS})
        shape = (2, *buffers.action.shape, -1)  # the masks of `observation`, and those of `next_observation`
        self._masks = None if buffers.masks is None else self._convert(buffers.masks.view(shape)[:, learner])
        self._elapsed = self._arrays.zeros_like(self._buffers.action)
        self._action_values = self._convert(constructor.actions.values)
        self.repeats: Any = None  # the lanes that are resetting, and those that they repeat
        self._env_device: torch.device | None = None  # None for NumPy
        bounds = np.where(space.discrete, [space.low, space.high], [[-3e38], [3e38]])
        bounds = bounds.astype(np.int64 if space.finite else np.float32)
        # NumPy broadcasts slowly along a short last axis, so each lane has its own copy.
        self._low, self._high = self._convert(bounds[:, None].repeat(len(self._elapsed), 1))
        self._strides = [*map(int, space.list_digits()[0])] if space.finite else ()

    def reset(self, seed: int | None = None, lanes: Any = _ALL) -> None:
        arguments = {} if lanes is _ALL else {"options": {"reset_mask": self._export(lanes | False)}}
        observation, info = self._env.reset(seed=seed, **arguments)
        leaf = reduce(operator.getitem, self._space.paths[0], observation)
        self._env_device = leaf.device if isinstance(leaf, Tensor) else None
        self._store(self._buffers.observation, 0, observation, info, lanes)
        self._elapsed[lanes], self.repeats = 0, None

    def step(self, time_limit: int | None) -> None:
        buffers, masks, repeats, self.repeats = self._buffers, self._masks, self.repeats, None
        if repeats:
            buffers.action[repeats[0]] = buffers.action[repeats[1]]
        action = self._export(self._action_values[buffers.action])
        observation, reward, terminated, truncated, info = self._env.step(action)
        buffers.previous_observation[:] = buffers.observation
        self._store(buffers.observation, 0, observation, info)
        buffers.next_observation[:], buffers.reward[:] = buffers.observation, self._read(reward, "reward")
        if masks is not None:
            masks[1] = masks[0]
        if not math.isfinite(buffers.reward.sum()):
            raise UsageError("step() returned a reward that is not finite")
        buffers.terminated[:] = self._read(terminated, "terminated")
        buffers.done[:] = self._read(truncated, "truncated")
        buffers.done[:] = buffers.episode_end[:] = buffers.done | buffers.terminated
        if repeats:
            self._repeat_transitions(*repeats)
        if self._mode is AutoresetMode.SAME_STEP and buffers.done.any():
            self._store_final_observations(info)
        self._start_episodes(time_limit)
        if masks is not None:  # in NumPy, the Boolean product takes a tenth of the time of `any`
            has_action = masks @ (masks[0, 0] | True) if self._arrays is np else masks.any(-1)
            if not (has_action[0] & (has_action[1] | buffers.terminated)).all():
                raise UsageError("the action mask allows no action, but the episode has not terminated")

    def _repeat_transitions(self, lanes: Any, sources: Any) -> None:
        buffers = self._buffers
        if not self._declared_mode and (buffers.done[lanes].any() or buffers.reward[lanes].any()):
            raise UsageError('set metadata = {"autoreset_mode": ...}; the default, NEXT_STEP, does not fit')
        for buffer in (buffers.next_observation, buffers.reward, buffers.terminated):
            buffer[lanes] = buffer[sources]
        if self._masks is not None:
            self._masks[1, lanes] = self._masks[1, sources]
        buffers.done[lanes], buffers.episode_end[lanes] = True, False

    def _store_final_observations(self, info: Mapping[str, Any]) -> None:
        buffers, final_info = self._buffers, info.get("final_info", {})
        if "final_obs" in info:
            self._store(buffers.next_observation, 1, info["final_obs"], final_info, buffers.done)
        elif (buffers.done & ~buffers.terminated).any():
            raise UsageError('a same-step autoreset after a truncation needs info["final_obs"]')

    def _start_episodes(self, time_limit: int | None) -> None:
        """With an autoreset, only a reset of all lanes can enforce `time_limit`."""
        buffers, ended, is_expired = self._buffers, self._buffers.episode_end, False
        if time_limit:
            self._elapsed = (self._elapsed + 1) * ~buffers.done
            if is_expired := (expired := self._elapsed >= time_limit).any():
                buffers.done[expired] = ended[expired] = True
        if not ended.any():
            return
        if self._mode is AutoresetMode.DISABLED:
            self.reset(lanes=ended)
        elif is_expired or (self._mode is AutoresetMode.NEXT_STEP and ended.all()):
            buffers.done[:] = True
            self.reset()
        elif self._mode is AutoresetMode.NEXT_STEP:
            (lanes,), (running,) = self._arrays.where(ended), self._arrays.where(~ended)
            sources = running[self._arrays.searchsorted(running, lanes) % len(running)]
            buffers.observation[lanes], self.repeats = buffers.observation[sources], (lanes, sources)
            if self._masks is not None:
                self._masks[0, lanes] = self._masks[0, sources]

    def _convert(self, value: Any) -> Any:
        """Return an array of the buffers' module and device, without a copy where possible."""
        if self._arrays is np:
            return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
        return torch.as_tensor(value, device=self._device).detach()

    def _export(self, array: Any) -> Any:
        """The inverse of `_convert`, to the environment's own module and device."""
        if self._env_device is not None:
            return torch.as_tensor(array, device=self._env_device)
        return array.numpy(force=True) if isinstance(array, Tensor) else array

    def _read(self, value: Any, name: str, *width: int) -> Any:
        try:
            return self._convert(value).reshape(len(self._elapsed), *width)
        except (RuntimeError, TypeError, ValueError):
            raise UsageError(f"{name} must be an array with a row for each of the num_envs") from None

    def _store(self, buffer: Any, mask_row: int, observation: Any, info: Any, lanes: Any = _ALL) -> None:
        """Write the encoded observations of `lanes`, and their masks."""
        space = self._space
        if isinstance(observation, np.ndarray) and observation.dtype == object:  # from SyncVectorEnv
            encoded = [space.encode(each, strict=False) for each in observation[self._export(lanes)]]
            buffer[lanes] = self._convert(np.array(encoded))
        else:
            leaves = [
                self._read(reduce(operator.getitem, x, observation), "the observation", -1)
                for x in space.paths
            ]
            values = leaves[0] if len(leaves) == 1 else self._arrays.hstack(leaves)
            low, high = self._low, self._high
            if values.shape != low.shape or not ((low <= values) & (values <= high))[lanes].all():
                raise UsageError(f"an observation is outside its space, {self._env.single_observation_space}")
            values = self._arrays.asarray(values, dtype=buffer.dtype)
            if space.finite:
                values = reduce(operator.add, map(operator.mul, (values - low).T, self._strides))
            buffer[lanes] = values[lanes]
        if self._masks is not None and "action_mask" in info:
            mask = self._read(info["action_mask"], "action_mask", self._masks.shape[2])
            self._masks[mask_row, lanes] = self._arrays.asarray(mask[lanes], dtype=self._masks.dtype)
        elif self._masks is not None:
            self._masks[mask_row, lanes] = True
