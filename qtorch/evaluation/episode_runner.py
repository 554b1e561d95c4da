"""Greedy episodes: the one rollout loop behind evaluation and animations."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import StepRunner
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.primitives import (
    Batch,
    add_to_learner,
    gather,
    get_accumulator_dtype,
    get_learner,
    iterate_lanes,
    load,
    store,
    to_double,
    to_index,
    where,
)
from qtorch.types import EnvKernel, EnvRequest, EnvSpec, QFunction, StateDict, StepBuffers

_MAX_LANE_STEPS_PER_CALL = 2**23


class _Kernels(NamedTuple):
    """Unless stated, each tensor is [L, N]."""

    q_function: TabularQFunction | None  # None if the actions are selected outside the kernels
    env: EnvKernel | None
    buffers: StepBuffers
    goals: Tensor | None  # [S]; None if every termination is a success
    remaining: Tensor  # the episodes that each lane has yet to finish
    learner_remaining: Tensor  # [L, 1]
    current_returns: Tensor
    return_sums: Tensor
    square_sums: Tensor
    length_sums: Tensor
    success_counts: Tensor


def _act(kernels: _Kernels, batch: Batch) -> None:
    if kernels.q_function is not None:
        for lane in iterate_lanes(batch):
            q = kernels.q_function.get_action_values(
                get_learner(batch, lane), load(kernels.buffers.observation, lane)
            )
            store(kernels.buffers.action, lane, select_greedy_action(q, kernels.buffers.get_mask(lane)))


def _act_eagerly(q_function: QFunction, buffers: StepBuffers) -> None:
    q, expected_shape = q_function(buffers.observation), (*buffers.action.shape, buffers.action_count)
    if q.shape[-1:] != expected_shape[2:]:  # the environment's kernel does not check the action
        raise UsageError(f"q_values returned shape {list(q.shape)}, not [L, N, A] = {list(expected_shape)}")
    buffers.action.copy_(select_greedy_action(q, None if buffers.masks is None else buffers.get_mask(None)))


def _complete_step(kernels: _Kernels, batch: Batch) -> None:
    buffers = kernels.buffers
    if kernels.env is not None:
        kernels.env.step(batch, buffers)
    for lane in iterate_lanes(batch):
        remaining = load(kernels.remaining, lane)
        counting = remaining > 0
        finished, succeeded = counting & load(buffers.done, lane), counting & load(buffers.terminated, lane)
        episode_return = load(kernels.current_returns, lane) + to_double(load(buffers.reward, lane))
        final_return = where(finished, episode_return, 0.0)
        if kernels.goals is not None:
            succeeded = succeeded & gather(kernels.goals, load(buffers.next_observation, lane))
        store(kernels.current_returns, lane, where(finished, 0.0, episode_return))
        store(kernels.return_sums, lane, load(kernels.return_sums, lane) + final_return)
        store(kernels.square_sums, lane, load(kernels.square_sums, lane) + final_return * final_return)
        store(kernels.length_sums, lane, load(kernels.length_sums, lane) + to_index(counting))
        store(kernels.success_counts, lane, load(kernels.success_counts, lane) + to_index(succeeded))
        store(kernels.remaining, lane, remaining - to_index(finished))
        add_to_learner(kernels.learner_remaining, get_learner(batch, lane), -to_index(finished))


def _take_step(kernels: _Kernels, batch: Batch) -> None:
    _act(kernels, batch)
    _complete_step(kernels, batch)


class EpisodeRunner:
    """L × N environments under a live Q-function.

    Each runs a set number of whole episodes: counting the first ones to end would favor short ones.
    """

    def __init__(
        self, env_spec: EnvSpec, settings: Settings, q_function: QFunction, shape: tuple[int, int]
    ) -> None:
        device, backend = torch.device(settings.device), create_backend(settings)
        self.env = env_spec.build(EnvRequest(*shape, settings.horizon, 0, device, settings.workers))
        buffers, dtype = self.env.buffers, get_accumulator_dtype(device)
        goals = env_spec.goals
        self._kernels = kernels = _Kernels(
            q_function=q_function if isinstance(q_function, TabularQFunction) else None,
            env=self.env.kernel,
            buffers=buffers,
            goals=goals.to(device) if goals is not None and env_spec.observations.finite else None,
            remaining=torch.zeros_like(buffers.action),
            learner_remaining=buffers.action.new_zeros(shape[0], 1),
            current_returns=torch.zeros_like(buffers.reward, dtype=dtype),
            return_sums=torch.zeros_like(buffers.reward, dtype=dtype),
            square_sums=torch.zeros_like(buffers.reward, dtype=dtype),
            length_sums=torch.zeros_like(buffers.action),
            success_counts=torch.zeros_like(buffers.action),
        )
        if kernels.q_function is not None and kernels.env is not None and backend.name == "fused":
            self._runner: Any = backend.bind(_take_step, kernels, shape, kernels.learner_remaining)
            self._steps_per_call = max(64, _MAX_LANE_STEPS_PER_CALL // buffers.action.numel())
            return
        act: Callable[[], None] = partial(_act_eagerly, q_function, buffers)
        if kernels.q_function is not None:
            act = backend.bind(_act, kernels, shape).step
        complete_step = backend.bind(_complete_step, kernels._replace(q_function=None), shape).step
        step_on_host = self.env.step_on_host  # a closure over `self` would be a reference cycle

        def take_step(enabled: Any = None) -> None:
            act()
            step_on_host(enabled)
            complete_step()

        self._runner, self._steps_per_call = StepRunner(take_step), 8

    def reset(self, seed: int, wrapper_state: StateDict) -> None:
        self.env.reset(seed, wrapper_state)

    @torch.no_grad()
    def run(self, episode_count: int, max_steps: int = sys.maxsize) -> Tensor | None:
        """Return each learner's sums of return, squared return, length and success, [4, L].

        The result is None if `max_steps` vector steps pass first, which only the Gymnasium backend checks.
        """
        kernels = self._kernels
        env_count = kernels.remaining.shape[1]
        kernels.remaining.copy_((episode_count + torch.arange(env_count)) // env_count)
        kernels.learner_remaining.fill_(episode_count)
        sums = (kernels.return_sums, kernels.square_sums, kernels.length_sums, kernels.success_counts)
        for buffer in (kernels.current_returns, *sums):
            buffer.zero_()
        if kernels.env is None:
            remaining, step_count = kernels.remaining.view(-1), 0
            get_enabled: Any = remaining.numpy().tolist if remaining.is_cpu else remaining.tolist
            while any(enabled := get_enabled()):
                if step_count == max_steps:
                    return None
                self._runner.step(enabled)
                step_count += 1
        while kernels.learner_remaining.any():
            self._runner.run(self._steps_per_call)
        return torch.stack([buffer.sum(1).cpu().double() for buffer in sums])

    @torch.no_grad()
    def record_episode(self, seed: int, wrapper_state: StateDict, max_steps: int) -> Tensor:
        """Return the observations of the first lane's next episode, [T + 1] or [T + 1, D]."""
        self.reset(seed, wrapper_state)
        buffers = self._kernels.buffers
        observations = [buffers.observation[0, 0].clone()]
        for _ in range(max_steps):
            self._kernels.learner_remaining.fill_(1)
            self._runner.step()
            observations.append(buffers.next_observation[0, 0].clone())
            if buffers.done[0, 0]:
                break
        return torch.stack(observations)
