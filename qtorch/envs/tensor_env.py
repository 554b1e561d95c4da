"""L × N copies of an environment as tensors: the time limit and the resets, around any dynamics."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import require_indices
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.primitives import Batch, Value, iterate_lanes, load, store, where
from qtorch.kernels.random import advance_counter, create_counters
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Observations
from qtorch.types import (
    EnvKernel,
    EnvRequest,
    StateDict,
    StepBuffers,
    VectorEnv,
    copy_state,
    create_step_buffers,
)


class Dynamics(Protocol):
    """The rules of one environment, as a NamedTuple of kernels. A state is an index or a tuple of floats."""

    def sample_start(self, counter: Value) -> Value:
        """Return an initial state, using random stream 0, or streams 0 to 3 if `step` uses none."""

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        """Return the next state, the reward and whether the episode terminated, using streams 1 to 7."""

    def observe(self, state: Value) -> Value: ...


class TensorEnvKernel(NamedTuple):
    dynamics: Dynamics
    state: Tensor  # [L, N] or [L, N, D]
    elapsed: Tensor  # [L, N]: steps since the reset
    counters: Tensor
    time_limit: int

    def step(self, batch: Batch, buffers: StepBuffers) -> None:
        for lane in iterate_lanes(batch):
            counter = advance_counter(self.counters, lane)
            action = load(buffers.action, lane)
            state, reward, terminated = self.dynamics.step(load(self.state, lane), action, counter)
            elapsed = load(self.elapsed, lane) + 1
            done = terminated | (elapsed >= self.time_limit)
            store(buffers.previous_observation, lane, load(buffers.observation, lane))
            store(buffers.reward, lane, reward)
            store(buffers.next_observation, lane, self.dynamics.observe(state))
            store(buffers.terminated, lane, terminated)
            store(buffers.done, lane, done)
            if buffers.masks is not None:  # they are by state
                store(buffers.next_mask_index, lane, state)
            store(self.elapsed, lane, elapsed * ~done)
            self.set_state(buffers, lane, where(done, self.dynamics.sample_start(counter), state))

    def set_state(self, buffers: StepBuffers, lane: Value, state: Value) -> None:
        store(self.state, lane, state)
        store(buffers.observation, lane, self.dynamics.observe(state))
        if buffers.masks is not None:
            store(buffers.mask_index, lane, state)


class TensorEnv(VectorEnv):
    kernel: TensorEnvKernel

    def __init__(
        self,
        dynamics: Dynamics,
        observations: Observations,
        action_count: int,
        request: EnvRequest,
        mdp: FiniteMDP | None = None,  # if a state is an index
    ) -> None:
        self._shape, self._device, self._mdp = (request.learner_count, request.env_count), request.device, mdp
        self.errors: dict[int, str] = {}
        masks = None if mdp is None or mdp.masks is None else mdp.masks.to(request.device).contiguous()
        self.buffers = create_step_buffers(self._shape, observations, action_count, masks, request.device)
        counters = torch.zeros_like(self.buffers.action)
        example = dynamics.sample_start(counters[:1, :1])
        is_vector = isinstance(example, tuple)
        state = self.buffers.reward.new_zeros(*self._shape, len(example)) if is_vector else counters.clone()
        time_limit = request.time_limit or 2**62
        self.kernel = TensorEnvKernel(dynamics, state, counters.clone(), counters, time_limit)
        self.reset(request.seed)

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        kernel = self.kernel
        kernel.counters.copy_(create_counters(seed, self._shape, self._device))
        kernel.elapsed.zero_()
        kernel.set_state(self.buffers, None, kernel.dynamics.sample_start(kernel.counters))

    def step_on_host(self, enabled: Any = None) -> None:
        """The kernel is the whole step."""

    def get_known_masks(self) -> Tensor | None:
        return None if self._mdp is None else self._mdp.observed_masks

    def state_dict(self) -> StateDict:
        return {"state": self.kernel.state, "elapsed": self.kernel.elapsed, "counters": self.kernel.counters}

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self.state_dict(), state)
        if self._mdp is not None:
            require_indices("env.state", self.kernel.state, self._mdp.states)
        self.kernel.set_state(self.buffers, None, load(self.kernel.state, None))

    def close(self) -> None:
        """Tensors hold no resources."""


class _Step(NamedTuple):
    env: EnvKernel
    buffers: StepBuffers

    def run(self, batch: Batch) -> None:
        self.env.step(batch, self.buffers)


def bind_step(env: VectorEnv) -> Callable[..., None]:
    """Return the whole step of any vector environment, outside the kernels of the training loop."""
    if env.kernel is None:
        return env.step_on_host
    action = env.buffers.action
    backend = create_backend(Settings(device=str(action.device)))
    step = backend.bind(_Step.run, _Step(env.kernel, env.buffers), (len(action), action.shape[1])).step
    return lambda enabled=None: step()
