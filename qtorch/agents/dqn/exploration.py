"""Temporally extended ε-greedy exploration (compare Dabney et al. 2021)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.exploration import sample_candidate_action
from qtorch.kernels.primitives import (
    Batch,
    Value,
    add_to_learner,
    get_learner,
    iterate_lanes,
    load,
    log,
    maximum,
    store,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.rows import gather_row, get_action_value
from qtorch.kernels.targets import best_value
from qtorch.types import Setup, StateDict, Transition

_MAX_DURATION = 32
_MIN_INVERSE_ROOT = (_MAX_DURATION + 1) ** -0.5


class _ActionKernel(NamedTuple):
    """Each environment keeps its random numbers for several steps, and so repeats an exploratory action.

    The durations are independent of those numbers, so each step is still exploratory with probability ε.
    Each tensor is [L, N], unless stated.
    """

    q: Tensor  # [L·N, A]
    mask: Tensor | None  # [L·N, A]
    epsilon: Tensor  # [L, 1]
    # With sparse rewards, a policy that turns greedy before it has seen enough of them never finds more.
    min_epsilon: Tensor  # [L, 1]
    reward: Tensor  # this and the next are the latest step's
    done: Tensor
    new_thresholds: Tensor  # this and the next two are uniform in [0, 1)
    new_uniforms: Tensor
    duration_uniforms: Tensor
    remaining: Tensor  # the steps for which the next two are kept
    thresholds: Tensor  # compared with ε
    uniforms: Tensor  # selects among the candidate actions
    # By default only every other episode repeats actions: repetition builds momentum, but it tries
    # fewer sequences of distinct actions.
    repeats: Tensor
    directed_action: Tensor  # replaces the ε-greedy one, unless it is −1
    action: Tensor
    explored: Tensor  # whether the action is worse than the best
    action_count: int
    decrease_per_reward: float
    geometric_scale: float | None  # None for durations with a density proportional to k^−1.5

    def sample_duration(self, lane: Value) -> Value:
        """Apply the inverse distribution function."""
        uniform = load(self.duration_uniforms, lane)
        if self.geometric_scale is None:
            inverse_root = uniform + _MIN_INVERSE_ROOT * (1.0 - uniform)
            return to_index(where(load(self.repeats, lane), 1.0 / (inverse_root * inverse_root), 1.0))
        return to_index(1.0 + self.geometric_scale * log(1.0 - uniform))

    def select_actions(self, batch: Batch) -> None:
        for lane in iterate_lanes(batch):
            remaining = load(self.remaining, lane) - 1
            expired = remaining < 1
            threshold = where(expired, load(self.new_thresholds, lane), load(self.thresholds, lane))
            uniform = where(expired, load(self.new_uniforms, lane), load(self.uniforms, lane))
            q, mask = (
                gather_row(self.q, lane, self.action_count),
                gather_row(self.mask, lane, self.action_count),
            )
            learner = get_learner(batch, lane)
            epsilon = maximum(load(self.epsilon, learner), load(self.min_epsilon, learner))
            action = sample_candidate_action(q, mask, threshold < epsilon, uniform)
            action = where(load(self.directed_action, lane) < 0, action, load(self.directed_action, lane))
            store(self.remaining, lane, where(expired, self.sample_duration(lane), remaining))
            store(self.thresholds, lane, threshold)
            store(self.uniforms, lane, uniform)
            store(self.action, lane, action)
            store(self.explored, lane, get_action_value(q, action) < best_value(q, mask))

    def observe(self, batch: Batch) -> None:
        for lane in iterate_lanes(batch):
            store(self.repeats, lane, load(self.repeats, lane) ^ load(self.done, lane))
            is_rewarded = to_float(load(self.reward, lane) != 0.0)
            add_to_learner(
                self.min_epsilon, get_learner(batch, lane), -self.decrease_per_reward * is_rewarded
            )


class PersistentEpsilonGreedy:
    def __init__(self, setup: Setup) -> None:
        settings, device = setup.settings, setup.device
        shape, hold = (setup.learners, settings.num_envs), settings.hold
        self._generator = setup.dice.generator
        self._q = torch.zeros(*shape, setup.actions, device=device)
        self._mask = torch.ones_like(self._q, dtype=torch.bool) if setup.masked else None
        self._random = torch.zeros(3, *shape, device=device)
        self.explored = torch.zeros(shape, dtype=torch.bool, device=device)
        self._kernel = _ActionKernel(
            q=self._q.flatten(0, 1),
            mask=None if self._mask is None else self._mask.flatten(0, 1),
            epsilon=torch.zeros_like(setup.gamma),
            min_epsilon=torch.full_like(setup.gamma, settings.explore_rewards > 0),
            reward=torch.zeros(shape, device=device),
            done=torch.zeros_like(self.explored),
            new_thresholds=self._random[0],
            new_uniforms=self._random[1],
            duration_uniforms=self._random[2],
            remaining=torch.zeros(shape, dtype=torch.int64, device=device),
            thresholds=torch.zeros(shape, device=device),
            uniforms=torch.zeros(shape, device=device),
            repeats=(torch.arange(shape[1], device=device) % 2 == 0).repeat(shape[0], 1),
            directed_action=torch.full(shape, -1, device=device),
            action=torch.zeros(shape, dtype=torch.int64, device=device),
            explored=self.explored,
            action_count=setup.actions,
            decrease_per_reward=1 / max(settings.explore_rewards, 1),
            geometric_scale=None if hold is None else 0.0 if hold == 1 else 1 / math.log1p(-1 / hold),
        )
        self._select_actions = setup.backend.bind(_ActionKernel.select_actions, self._kernel, shape).step
        self._observe = setup.backend.bind(_ActionKernel.observe, self._kernel, shape).step

    def select_actions(self, observation: Tensor, q: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        """q and mask: [L, N, A]; epsilon: [L, 1]."""
        self._q.copy_(q)
        if self._mask is not None:
            self._mask[:] = True if mask is None else mask
        self._kernel.epsilon.copy_(epsilon)
        self._random.uniform_(generator=self._generator)
        self._select_actions()
        return self._kernel.action.clone()

    def observe(self, step: Transition) -> None:
        self._kernel.reward.copy_(step.reward)
        self._kernel.done.copy_(step.done)
        self._observe()

    def state_dict(self) -> StateDict:
        return {
            "remaining": self._kernel.remaining,
            "thresholds": self._kernel.thresholds,
            "uniforms": self._kernel.uniforms,
            "repeats": self._kernel.repeats,
            "min_epsilon": self._kernel.min_epsilon,
        }
