"""Temporally extended ε-greedy exploration (compare Dabney et al. 2021)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.deep.loss import Outputs
from qtorch.kernels.exploration import sample_candidate_action
from qtorch.kernels.primitives import (
    Batch,
    Value,
    add_to_learner,
    iterate_learners,
    iterate_row,
    load,
    log,
    maximum,
    store,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.random import advance_counter, create_counters, derive_seed, sample_uniform
from qtorch.kernels.rows import gather_row, get_action_value
from qtorch.kernels.targets import best_value
from qtorch.types import Setup, StateDict

_MAX_DURATION = 32
_MIN_INVERSE_ROOT = (_MAX_DURATION + 1) ** -0.5


class PersistentEpsilonGreedy(NamedTuple):
    """Each environment keeps its random numbers for several steps, and so repeats an exploratory action.

    The durations are independent of those numbers, so each step is still exploratory with probability ε.
    Except for `min_epsilon`, each tensor is [L, N].
    """

    counters: Tensor
    remaining: Tensor  # the steps for which the next two are kept
    thresholds: Tensor  # compared with ε
    uniforms: Tensor  # selects among the candidate actions
    # By default only every other episode repeats actions: repetition builds momentum, but it tries
    # fewer sequences of distinct actions.
    repeats: Tensor
    # With sparse rewards, a policy that turns greedy before it has seen enough of them never finds more.
    min_epsilon: Tensor  # [L, 1]
    decrease_per_reward: float
    env_count: int
    geometric_scale: float | None  # None for durations with a density proportional to k^−1.5

    def sample_duration(self, lane: Value, uniform: Value) -> Value:
        """Apply the inverse distribution function to `uniform`."""
        if self.geometric_scale is None:
            inverse_root = uniform + _MIN_INVERSE_ROOT * (1.0 - uniform)
            return to_index(where(load(self.repeats, lane), 1.0 / (inverse_root * inverse_root), 1.0))
        return to_index(1.0 + self.geometric_scale * log(1.0 - uniform))

    def advance(self, lane: Value) -> None:
        counter, remaining = advance_counter(self.counters, lane), load(self.remaining, lane) - 1
        expired = remaining < 1
        store(
            self.remaining,
            lane,
            where(expired, self.sample_duration(lane, sample_uniform(counter, 2)), remaining),
        )
        store(self.thresholds, lane, where(expired, sample_uniform(counter, 0), load(self.thresholds, lane)))
        store(self.uniforms, lane, where(expired, sample_uniform(counter, 1), load(self.uniforms, lane)))

    def state_dict(self) -> StateDict:
        return {
            "counters": self.counters,
            "remaining": self.remaining,
            "thresholds": self.thresholds,
            "uniforms": self.uniforms,
            "repeats": self.repeats,
            "min_epsilon": self.min_epsilon,
        }


def create_exploration(setup: Setup) -> PersistentEpsilonGreedy:
    settings, shape = setup.settings, (setup.learners, setup.settings.num_envs)
    counters, hold = create_counters(derive_seed(settings.seed, 5), shape, setup.device), settings.hold
    return PersistentEpsilonGreedy(
        counters,
        remaining=torch.zeros_like(counters),
        thresholds=torch.zeros(shape, device=setup.device),
        uniforms=torch.zeros(shape, device=setup.device),
        repeats=(torch.arange(shape[1], device=setup.device) % 2 == 0).repeat(shape[0], 1),
        min_epsilon=torch.full((shape[0], 1), float(settings.explore_rewards > 0), device=setup.device),
        decrease_per_reward=1 / max(settings.explore_rewards, 1),
        env_count=shape[1],
        geometric_scale=None if hold is None else 0.0 if hold == 1 else 1 / math.log1p(-1 / hold),
    )


class ActionStage(NamedTuple):
    """Writes `action` and `explored`, [L, N]: whether that action is worse than the best."""

    policy: PersistentEpsilonGreedy
    outputs: Outputs
    masks: Tensor | None  # [R, A]
    mask_index: Tensor
    epsilon: Tensor  # [L, 1]
    value_scale: Tensor  # [L, 1]; while it is 0, all actions tie
    action: Tensor
    explored: Tensor

    def run(self, batch: Batch) -> None:
        policy = self.policy
        for learner in iterate_learners(batch):
            epsilon = maximum(load(self.epsilon, learner), load(policy.min_epsilon, learner))
            has_values = load(self.value_scale, learner) > 0.0
            for lane in iterate_row(learner, policy.env_count):
                policy.advance(lane)
                q = self.outputs.get_row(learner, lane)
                mask = gather_row(self.masks, load(self.mask_index, lane), self.outputs.action_count)
                explore = (load(policy.thresholds, lane) < epsilon) | ~has_values
                action = sample_candidate_action(q, mask, explore, load(policy.uniforms, lane))
                store(self.action, lane, action)
                store(self.explored, lane, has_values & (get_action_value(q, action) < best_value(q, mask)))


class OutcomeStage(NamedTuple):
    """Updates the policy's state after a step. reward, done: [L, N]."""

    policy: PersistentEpsilonGreedy
    reward: Tensor
    done: Tensor

    def run(self, batch: Batch) -> None:
        policy = self.policy
        for learner in iterate_learners(batch):
            for lane in iterate_row(learner, policy.env_count):
                store(policy.repeats, lane, load(policy.repeats, lane) ^ load(self.done, lane))
                is_rewarded = to_float(load(self.reward, lane) != 0.0)
                add_to_learner(policy.min_epsilon, learner, -policy.decrease_per_reward * is_rewarded)
