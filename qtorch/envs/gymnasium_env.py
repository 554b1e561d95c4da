"""The Gymnasium backend: any environment, stepped in Python, writing straight into the step buffers."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.envs.encoded_env import EncodedEnv, EnvConstructor
from qtorch.envs.global_random import GlobalRandomStream
from qtorch.envs.seen_states import STATE_KEY, SeenStates
from qtorch.envs.workers import WorkerEnv, serialize_constructor
from qtorch.envs.wrapper_statistics import merge_statistics
from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.spaces import Actions, Observations
from qtorch.types import (
    EnvKernel,
    EnvRequest,
    EnvSpec,
    StateDict,
    StepBuffers,
    create_step_buffers,
    select_prefix,
)


class GymnasiumVectorEnv:
    kernel: EnvKernel | None = None

    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        self._shape = (request.learner_count, request.env_count)
        self.errors: dict[int, str] = {}
        observations, actions = constructor.observations, constructor.actions
        self._create_buffers(observations, actions, constructor.masked, request.device)
        self._seen_states = None if observations.source is None else SeenStates(observations)
        self._seen_masks = None
        if constructor.masked and 0 < observations.size * actions.size <= limits.TABLE_CELLS:
            self._seen_masks = np.zeros((observations.size, actions.size), dtype=bool)
        self._wrapper_state: StateDict = {}
        self._random_stream = GlobalRandomStream()
        with ExitStack() as resources:
            resources.callback(self._random_stream.close)
            self._workers = self._start_workers(constructor, request, resources) if request.workers else []
            self._envs: list[EncodedEnv | WorkerEnv] = [*self._workers]
            for seed in () if request.workers else self._derive_seeds(request.seed, 1):
                self._random_stream.seed(seed)
                self._envs.append(env := constructor.create_env(request.time_limit))
                resources.callback(env.close)
            self._step_functions = [
                env.step if self._seen_states is None else _index_states(env.step, self._seen_states)
                for env in self._envs
            ]
            self.reset(request.seed)
            self._resources = resources.pop_all()

    def _create_buffers(
        self, observations: Observations, actions: Actions, masked: bool, device: torch.device
    ) -> None:
        lane_count = self._shape[0] * self._shape[1]
        # Rows 0 to L·N − 1 are the masks of `observation`, and the rest those of `next_observation`.
        masks = torch.ones(2 * lane_count, actions.size, dtype=torch.bool) if masked else None
        host = create_step_buffers(self._shape, observations, actions.size, masks, torch.device("cpu"))
        host.mask_index.view(-1).copy_(torch.arange(lane_count))
        host.next_mask_index.copy_(host.mask_index + lane_count)
        self._host_buffers = self.buffers = host
        if device.type != "cpu":
            fields: list[Any] = [x.to(device) if isinstance(x, Tensor) else x for x in host]
            self.buffers = StepBuffers(*fields)

        def get_view(buffer: Tensor) -> Any:
            array = buffer.flatten(0, 1).numpy()
            return array.data if array.ndim == 1 else array  # a memoryview assigns scalars faster

        outputs = (host.previous_observation, host.next_observation, host.reward, host.terminated, host.done)
        self._action, self._observation = get_view(host.action), get_view(host.observation)
        self._outputs = (self._observation, *map(get_view, outputs))
        self._masks = None if masks is None else masks.numpy().reshape(2, lane_count, -1)

    def _start_workers(
        self, constructor: EnvConstructor, request: EnvRequest, resources: ExitStack
    ) -> list[WorkerEnv]:
        payload, workers = serialize_constructor(constructor), []
        for _ in range(len(self._action)):
            workers.append(worker := WorkerEnv())
            resources.callback(worker.close)
        for worker, seed in zip(workers, self._derive_seeds(request.seed, 1), strict=True):
            resources.callback(worker.request_exit)  # so that they all exit at the same time
            worker.send("create", payload, request.time_limit, seed)
        for worker in workers:
            worker.wait_until_started()
        return workers

    def _derive_seeds(self, seed: int, *keys: int) -> list[int]:
        """Return a seed for each lane, which does not depend on L or N."""
        return [derive_seed(seed, *divmod(lane, self._shape[1]), *keys) for lane in range(len(self._action))]

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        if wrapper_state:
            self._load_wrapper_state(wrapper_state, frozen=True)
        seeds = self._derive_seeds(seed)
        self._random_stream.seed(derive_seed(seed, 0, 0, 2))
        for worker, lane_seed in zip(self._workers, seeds, strict=False):
            worker.send("reset", lane_seed)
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
        if GlobalRandomStream.installed is not self._random_stream:
            self._random_stream.install()
        observation, previous_observation, next_observation, reward, terminated, done = self._outputs
        previous_observation[:] = observation
        action = self._action
        if self._workers:
            for lane, worker in enumerate(self._workers):
                if enabled is None or enabled[lane]:
                    worker.send("step", action[lane])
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
                self.errors.setdefault(lane // self._shape[1], error)
        if on_device:
            self._copy_to_device()

    def _set_masks(self, lane: int, mask: Any, next_mask: Any) -> None:
        assert self._masks is not None
        self._masks[0, lane], self._masks[1, lane] = mask, next_mask
        if self._seen_masks is not None:
            self._seen_masks[self._observation[lane]] |= mask

    def _copy_to_device(self) -> None:
        host_buffer: Any
        for device_buffer, host_buffer in zip(self.buffers, self._host_buffers, strict=True):
            if isinstance(device_buffer, Tensor) and device_buffer is not host_buffer:
                device_buffer.copy_(host_buffer)

    def get_wrapper_state(self) -> StateDict:
        """After `close`, return the latest result again."""
        if self._envs:
            copies, count = [env.get_statistics() for env in self._envs], self._shape[1]
            learners = [
                merge_statistics(copies[lane : lane + count]) for lane in range(0, len(copies), count)
            ]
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
            env.load_statistics({name: x[lane // self._shape[1]] for name, x in arrays.items()}, frozen)

    def get_known_masks(self) -> Tensor | None:
        """An action that a state has never allowed has no learned value there."""
        seen = self._seen_masks
        return None if seen is None else torch.from_numpy(seen | ~seen.any(1, keepdims=True))

    def state_dict(self) -> StateDict:
        return {} if self._seen_masks is None else {"seen": torch.from_numpy(self._seen_masks)}

    def load_state_dict(self, state: StateDict) -> None:
        """`state` also has the wrapper state, under "wrappers.". The caller resets before the next step."""
        if self._seen_masks is not None:
            self._seen_masks[:] = state["seen"].cpu().numpy()
        self._load_wrapper_state(select_prefix(state, "wrappers"), frozen=False)

    def close(self) -> None:
        self._envs, self._step_functions = [], []  # a finished Run must not keep the instances in memory
        self._resources.close()


def _index_states(step: Callable[[int], tuple], seen_states: SeenStates) -> Callable[[int], tuple]:
    """Replace the observation keys in the results of `step` by state indices."""
    get_index = seen_states.get_index

    def step_with_indices(action: int) -> tuple:
        next_key, next_mask, reward, terminated, done, key, mask, error = step(action)
        return get_index(next_key), next_mask, reward, terminated, done, get_index(key), mask, error

    return step_with_indices


@dataclass(frozen=True)
class GymnasiumBuilder:
    """The `build` function of an EnvSpec on this backend."""

    constructor: EnvConstructor

    def __call__(self, request: EnvRequest) -> GymnasiumVectorEnv:
        return GymnasiumVectorEnv(self.constructor, request)


def index_seen_states(env_spec: EnvSpec, max_states: int | None) -> EnvSpec:
    """Assign state indices in the order of first observation, unless `max_states` is None."""
    space = env_spec.observations
    if max_states is None:
        return env_spec
    if not isinstance(env_spec.build, GymnasiumBuilder):
        raise UsageError(f"--max-states is for the Gymnasium backend; {env_spec.name} runs as tensors")
    observations = (space.source or space).index_seen_states(max_states)
    constructor = replace(env_spec.build.constructor, observations=observations)
    return replace(env_spec, observations=observations, build=GymnasiumBuilder(constructor))
