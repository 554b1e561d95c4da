"""The Gymnasium backend: any environment, stepped in Python, writing straight into the step buffers.

Some environments use the global generators instead of `self.np_random`, so those are seeded and restored.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any, ClassVar, cast

import numpy as np
import torch
from gymnasium.wrappers import TransformObservation
from torch import Tensor

from qtorch.config import limits
from qtorch.envs.encoded_env import EncodedEnv, EnvConstructor, WorkerEnv, call_env, seed_global_generators
from qtorch.envs.games import Opponent, Strategy
from qtorch.envs.user_code import serialize
from qtorch.envs.wrappers import STATE_KEY, SeenStates, apply_wrapper, merge_statistics
from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.types import (
    EnvRequest,
    EnvSpec,
    StateDict,
    StepBuffers,
    VectorEnv,
    copy_state,
    create_step_buffers,
    select_prefix,
)

# A thread holds this from installing its stream until it has finished calling the environment.
_GLOBAL_RANDOM_LOCK = threading.RLock()


class GlobalRandomStream:
    """One vector environment's state of the global generators.

    Swapping the state costs more than a typical step, so a stream stays installed until another is.
    The caller's stream is installed again when the last other one closes.
    """

    installed: ClassVar["GlobalRandomStream"]
    _open_streams: ClassVar[list["GlobalRandomStream"]] = []
    _state: Any = None

    def install(self, seed: int | None = None) -> None:
        """The caller holds _GLOBAL_RANDOM_LOCK. The first call needs `seed`."""
        generator = torch.default_generator
        GlobalRandomStream.installed._state = random.getstate(), np.random.get_state(), generator.get_state()
        GlobalRandomStream.installed = self
        if self not in self._open_streams:
            self._open_streams.append(self)
        if seed is not None:
            seed_global_generators(seed)
        else:
            random.setstate(self._state[0])
            np.random.set_state(self._state[1])
            generator.set_state(self._state[2])

    @contextmanager
    def use(self, seed: int | None = None) -> Iterator[None]:
        with _GLOBAL_RANDOM_LOCK:
            if seed is not None or GlobalRandomStream.installed is not self:
                self.install(seed)
            yield

    def close(self) -> None:
        with _GLOBAL_RANDOM_LOCK:
            self._open_streams[:] = [stream for stream in self._open_streams if stream is not self]
            if GlobalRandomStream.installed is self:
                (self._open_streams or [_CALLER_STREAM])[-1].install()


GlobalRandomStream.installed = _CALLER_STREAM = GlobalRandomStream()


@contextmanager
def isolate_global_generators(seed: int) -> Iterator[None]:
    with closing(GlobalRandomStream()) as stream, stream.use(seed):
        yield


class HostEnv(VectorEnv):
    """The buffers, masks and random state of a vector environment that calls the user's Python code."""

    kernel = None

    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        self.errors: dict[int, str] = {}
        self._env_count, self._random_stream = request.env_count, GlobalRandomStream()
        self._resources = ExitStack()
        self._resources.callback(self._random_stream.close)
        shape, device = (request.learner_count, request.env_count), request.device
        observations, action_count = constructor.observations, constructor.actions.size
        lanes, masks, self._seen_masks = torch.arange(shape[0] * shape[1]).view(shape), None, None
        if constructor.masked:  # L·N rows for `observation`, and then L·N for `next_observation`
            masks = torch.ones(2 * lanes.numel(), action_count, dtype=torch.bool, device=device)
            if 0 < observations.size * action_count <= limits.TABLE_CELLS:
                self._seen_masks = masks.new_zeros(observations.size, action_count)
        self.buffers = create_step_buffers(shape, observations, action_count, masks, device)
        self.buffers.mask_index.copy_(lanes)
        self.buffers.next_mask_index.copy_(lanes + lanes.numel())

    def get_known_masks(self) -> Tensor | None:
        """An action that a state has never allowed has no learned value there."""
        seen = self._seen_masks
        return None if seen is None else (seen | ~seen.any(1, keepdim=True)).cpu()

    def state_dict(self) -> StateDict:
        return {} if self._seen_masks is None else {"seen": self._seen_masks}

    def load_state_dict(self, state: StateDict) -> None:
        """The caller resets before the next step."""
        copy_state(self.state_dict(), state)

    def close(self) -> None:
        self._resources.close()


class GymnasiumVectorEnv(HostEnv):
    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        super().__init__(constructor, request._replace(device=torch.device("cpu")))
        sign = torch.ones_like(self.buffers.reward)
        host = self.buffers._replace(discount_sign=sign if constructor.is_game else None)
        fields: list[Any] = [x.to(request.device) if isinstance(x, Tensor) else x for x in host]
        self.buffers, self._host_action = StepBuffers(*fields), host.action
        self._device_copies = [(copy, x) for copy, x in zip(fields, host, strict=True) if copy is not x]
        outputs: tuple = (host.previous_observation, host.next_observation, host.reward, sign)
        outputs += (host.terminated, host.done)
        self._action, self._observation = _create_view(host.action), _create_view(host.observation)
        self._outputs = (self._observation, *map(_create_view, outputs))
        self._masks = None if host.masks is None else host.masks.numpy().reshape(2, len(self._action), -1)
        self._seen_mask_array = None if self._seen_masks is None else self._seen_masks.numpy()
        space = constructor.observations
        self._seen_states = None if space.source is None else SeenStates(space)
        self._wrapper_state: StateDict = {}
        self._envs: list[Any] = []
        self._workers: list[WorkerEnv] = self._envs if request.workers else []
        with self._resources as resources:  # they are released at once if a constructor raises
            resources.callback(self._envs.clear)  # a finished Run must not keep the instances
            payload = serialize(constructor, "remove --workers") if request.workers else b""
            for seed in self._derive_seeds(request.seed, 1):
                if request.workers:
                    self._envs.append(WorkerEnv(payload, request.time_limit, seed))
                else:
                    with self._random_stream.use(seed):
                        self._envs.append(EncodedEnv(constructor, request.time_limit))
                resources.callback(self._envs[-1].close)
            for worker in self._workers:
                worker.wait_until_started()
                resources.callback(worker.request_exit)  # so that they all exit at the same time
            self.reset(request.seed)
            self._resources = resources.pop_all()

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
        for copy, host_buffer in self._device_copies:
            copy.copy_(host_buffer)

    def step_on_host(self, enabled: Any = None) -> None:
        if self._device_copies:
            self._host_action.copy_(self.buffers.action)
        observation, previous_observation, next_observation, reward, sign, terminated, done = self._outputs
        previous_observation[:] = observation
        action, seen_states = self._action, self._seen_states
        for lane, worker in enumerate(self._workers):
            if enabled is None or enabled[lane]:
                worker.send(call_env, "step", action[lane])
        with _GLOBAL_RANDOM_LOCK:  # `use` would cost as much as a small step
            if GlobalRandomStream.installed is not self._random_stream:
                self._random_stream.install()
            for lane, env in enumerate(self._envs):
                if enabled is not None and not enabled[lane]:
                    continue
                (
                    successor, next_mask, reward[lane], sign[lane], terminated[lane], done[lane],
                    current, mask, error,
                ) = env.step(action[lane])  # fmt: skip
                if seen_states is not None:
                    successor, current = seen_states.get_index(successor), seen_states.get_index(current)
                next_observation[lane], observation[lane] = successor, current
                if self._masks is not None:
                    self._set_masks(lane, mask, next_mask)
                if error:
                    self.errors.setdefault(lane // self._env_count, error)
        for copy, host_buffer in self._device_copies:
            copy.copy_(host_buffer)

    def _set_masks(self, lane: int, mask: Any, next_mask: Any) -> None:
        assert self._masks is not None
        self._masks[0, lane], self._masks[1, lane] = mask, next_mask
        if self._seen_mask_array is not None:
            self._seen_mask_array[self._observation[lane]] |= mask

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


def _create_view(buffer: Tensor) -> Any:
    array = buffer.flatten(0, 1).numpy()
    return array.data if array.ndim == 1 else array  # a memoryview assigns scalars faster


def get_constructor(env_spec: EnvSpec) -> EnvConstructor:
    """`env_spec` runs on this backend."""
    return cast(partial, env_spec.build).args[0]


def wrap_instances(env_spec: EnvSpec, wrapper: Callable[[Any], Any] | None, **changes: Any) -> EnvSpec:
    """Put `wrapper` around each instance and its time limit, and change other fields of the constructor."""
    constructor = get_constructor(env_spec)
    factory = partial(apply_wrapper, wrapper, constructor.factory) if wrapper else constructor.factory
    constructor = replace(constructor, factory=factory, **changes)
    build = partial(GymnasiumVectorEnv, constructor)
    return replace(env_spec, build=build, observations=constructor.observations, is_game=constructor.is_game)


def add_opponent(env_spec: EnvSpec, side: int, strategy: Strategy | None = None) -> EnvSpec:
    """Return a game as the problem of one player; see Opponent."""
    return wrap_instances(env_spec, partial(Opponent, side=side, strategy=strategy), is_game=False)


def index_seen_states(env_spec: EnvSpec, max_states: int | None) -> EnvSpec:
    """Assign state indices in the order of first observation, unless `max_states` is None."""
    if max_states is None:
        return env_spec
    if not env_spec.uses_gymnasium:
        raise UsageError(f"--max-states is for the Gymnasium backend; {env_spec.name} runs as tensors")
    observations = (env_spec.observations.source or env_spec.observations).index_seen_states(max_states)
    return wrap_instances(env_spec, None, observations=observations)


def record_observations(env_spec: EnvSpec, record: Callable[[Any], Any]) -> EnvSpec:
    """Pass each raw observation to `record`, if the environment runs on this backend."""
    if not env_spec.uses_gymnasium:
        return env_spec
    return wrap_instances(env_spec, lambda env: TransformObservation(env, lambda x: record(x) or x, None))
