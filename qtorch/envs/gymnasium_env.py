"""The Gymnasium backend: any environment, stepped in Python, writing straight into the step buffers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from torch import Tensor

from qtorch.envs.encoded_env import EncodedEnv, EnvConstructor, WorkerEnv, call_env
from qtorch.envs.host_env import GLOBAL_RANDOM_LOCK, GlobalRandomStream, HostEnv
from qtorch.envs.seen_states import STATE_KEY, SeenStates
from qtorch.envs.user_code import serialize
from qtorch.envs.wrappers import merge_statistics
from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.types import EnvRequest, EnvSpec, StateDict, StepBuffers, select_prefix


class GymnasiumVectorEnv(HostEnv):
    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        super().__init__(constructor, request._replace(device=torch.device("cpu")))
        self._host_buffers = host = self.buffers
        if request.device.type != "cpu":
            fields: list[Any] = [x.to(request.device) if isinstance(x, Tensor) else x for x in host]
            self.buffers = StepBuffers(*fields)
        outputs = (host.previous_observation, host.next_observation, host.reward, host.terminated, host.done)
        self._action, self._observation = _create_view(host.action), _create_view(host.observation)
        self._outputs = (self._observation, *map(_create_view, outputs))
        self._masks = None if host.masks is None else host.masks.numpy().reshape(2, len(self._action), -1)
        self._seen_mask_array = None if self._seen_masks is None else self._seen_masks.numpy()
        space = constructor.observations
        self._seen_states = None if space.source is None else SeenStates(space)
        self._wrapper_state: StateDict = {}
        self._workers: list[WorkerEnv] = []
        self._envs: list[Any] = self._workers if request.workers else []
        with self._close_on_error():
            self._create_envs(constructor, request)
            self._step_functions = [
                env.step if self._seen_states is None else _index_states(env.step, self._seen_states)
                for env in self._envs
            ]
            self.reset(request.seed)

    def _create_envs(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        payload = serialize(constructor, "remove --workers") if request.workers else b""
        for seed in self._derive_seeds(request.seed, 1):
            if request.workers:
                self._envs.append(WorkerEnv(payload, request.time_limit, seed))
            else:
                with self._random_stream.use(seed):
                    self._envs.append(EncodedEnv(constructor, request.time_limit))
            self._resources.callback(self._envs[-1].close)
        for worker in self._workers:
            worker.wait_until_started()

    def _derive_seeds(self, seed: int, *keys: int) -> list[int]:
        """Return a seed for each lane, which does not depend on L or N."""
        return [derive_seed(seed, *divmod(lane, self._env_count), *keys) for lane in range(len(self._action))]

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        if wrapper_state:
            self._load_wrapper_state(wrapper_state, frozen=True)
        seeds = self._derive_seeds(seed)
        for worker, lane_seed in zip(self._workers, seeds, strict=False):
            worker.send(call_env, "reset", lane_seed)
        with self._random_stream.use(derive_seed(seed, 0, 0, 2)):
            for lane, env in enumerate(self._envs):
                observation, mask = env.reset(seeds[lane])
                if self._seen_states is not None:
                    observation = self._seen_states.get_index(observation)
                self._observation[lane] = observation
                if self._masks is not None:
                    self._set_masks(lane, mask, mask)
        self._copy_to_device()

    def step_on_host(self, enabled: Any = None) -> None:
        on_device = self.buffers is not self._host_buffers
        if on_device:
            self._host_buffers.action.copy_(self.buffers.action)
        observation, previous_observation, next_observation, reward, terminated, done = self._outputs
        previous_observation[:] = observation
        action = self._action
        if self._workers:
            for lane, worker in enumerate(self._workers):
                if enabled is None or enabled[lane]:
                    worker.send(call_env, "step", action[lane])
        with GLOBAL_RANDOM_LOCK:  # `use` would cost as much as a small step
            if GlobalRandomStream.installed is not self._random_stream:
                self._random_stream.install()
            lane = -1
            for step in self._step_functions:
                lane += 1
                if enabled is not None and not enabled[lane]:
                    continue
                (
                    next_observation[lane], next_mask, reward[lane], terminated[lane], done[lane],
                    observation[lane], mask, error,
                ) = step(action[lane])  # fmt: skip
                if self._masks is not None:
                    self._set_masks(lane, mask, next_mask)
                if error:
                    self.errors.setdefault(lane // self._env_count, error)
        if on_device:
            self._copy_to_device()

    def _set_masks(self, lane: int, mask: Any, next_mask: Any) -> None:
        assert self._masks is not None
        self._masks[0, lane], self._masks[1, lane] = mask, next_mask
        if self._seen_mask_array is not None:
            self._seen_mask_array[self._observation[lane]] |= mask

    def _copy_to_device(self) -> None:
        host_buffer: Any
        for device_buffer, host_buffer in zip(self.buffers, self._host_buffers, strict=True):
            if isinstance(device_buffer, Tensor) and device_buffer is not host_buffer:
                device_buffer.copy_(host_buffer)

    def get_wrapper_state(self) -> StateDict:
        """After `close`, return the latest result again."""
        if self._envs:
            groups = batched((env.get_statistics() for env in self._envs), self._env_count)
            learners = list(map(merge_statistics, groups))
            arrays = {name: np.stack([statistics[name] for statistics in learners]) for name in learners[0]}
            if self._seen_states is not None:
                arrays[STATE_KEY] = self._seen_states.get_observations()[None]
            self._wrapper_state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return self._wrapper_state

    def _load_wrapper_state(self, state: StateDict, frozen: bool) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        if self._seen_states is not None:
            self._seen_states.load(arrays, frozen)
            del arrays[STATE_KEY]
        for lane, env in enumerate(self._envs if arrays else ()):
            env.load_statistics({name: x[lane // self._env_count] for name, x in arrays.items()}, frozen)

    def load_state_dict(self, state: StateDict) -> None:
        """`state` also has the wrapper state, under "wrappers."."""
        super().load_state_dict(state)
        self._load_wrapper_state(select_prefix(state, "wrappers"), frozen=False)

    def close(self) -> None:
        for worker in self._workers:
            worker.request_exit()  # so that they all exit at the same time
        self._envs, self._step_functions = [], []  # a finished Run must not keep the instances in memory
        super().close()


def _create_view(buffer: Tensor) -> Any:
    array = buffer.flatten(0, 1).numpy()
    return array.data if array.ndim == 1 else array  # a memoryview assigns scalars faster


def _index_states(step: Callable[[int], tuple], seen_states: SeenStates) -> Callable[[int], tuple]:
    """Replace the observation keys in the results of `step` by state indices."""
    get_index = seen_states.get_index

    def step_with_indices(action: int) -> tuple:
        next_key, next_mask, reward, terminated, done, key, mask, error = step(action)
        return get_index(next_key), next_mask, reward, terminated, done, get_index(key), mask, error

    return step_with_indices


def index_seen_states(env_spec: EnvSpec, max_states: int | None) -> EnvSpec:
    """Assign state indices in the order of first observation, unless `max_states` is None."""
    if max_states is None:
        return env_spec
    if not env_spec.uses_gymnasium:
        raise UsageError(f"--max-states is for the Gymnasium backend; {env_spec.name} runs as tensors")
    observations = (env_spec.observations.source or env_spec.observations).index_seen_states(max_states)
    constructor = replace(cast(partial, env_spec.build).args[0], observations=observations)
    return replace(env_spec, observations=observations, build=partial(GymnasiumVectorEnv, constructor))


def record_observations(env_spec: EnvSpec, record: Callable[[Any], Any]) -> EnvSpec:
    """Pass each raw observation to `record`, if the environment runs on this backend."""
    if not env_spec.uses_gymnasium:
        return env_spec
    constructor = cast(partial, env_spec.build).args[0]

    def create_env(time_limit: int | None) -> gymnasium.Env:
        env = constructor.factory(time_limit)
        return gymnasium.wrappers.TransformObservation(env, lambda raw: record(raw) or raw, None)

    return replace(env_spec, build=partial(GymnasiumVectorEnv, replace(constructor, factory=create_env)))
