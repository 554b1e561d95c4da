"""The behavior policies of `--exploration`, which `table` and `model` share."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import QTable, Sample, create_table
from qtorch.kernels.exploration import (
    compute_boltzmann_value,
    compute_epsilon_greedy_value,
    compute_value_spread,
    epsilon_greedy,
    sample_boltzmann_action,
)
from qtorch.kernels.primitives import Value, gather, load, maximum, sqrt, store, to_double, to_float, where
from qtorch.kernels.rows import Row, map_row
from qtorch.kernels.targets import best_value
from qtorch.kernels.updates import PendingUpdates
from qtorch.types import Setup

NOVELTY_DISCOUNT = 0.99
_EXPLOITING_EPSILON = 0.05
_SWITCH_PROBABILITY = 2.0**-9  # per step, so that an episode that never ends still alternates


class Choice(NamedTuple):
    """Everything from which a behavior policy may select an action."""

    lane: Value
    learner: Value
    state: Value
    q: Row
    mask: Row
    epsilon: Value
    uniform: Value


class EpsilonGreedy(NamedTuple):
    def select_action(self, choice: Choice) -> Value:
        return epsilon_greedy(choice.q, choice.mask, choice.epsilon, choice.uniform)

    def compute_expected_value(self, q: Row, mask: Row, epsilon: Value) -> Value:
        """Return the expectation of q under this policy, for Expected SARSA."""
        return compute_epsilon_greedy_value(q, mask, epsilon)


class Boltzmann(NamedTuple):
    temperature: float
    spread_factor: float  # 1 adds ε·(max Q − min Q) to the temperature, which makes it scale-free

    def get_temperature(self, q: Row, mask: Row, epsilon: Value) -> Value:
        return self.temperature + self.spread_factor * epsilon * compute_value_spread(q, mask)

    def select_action(self, choice: Choice) -> Value:
        temperature = self.get_temperature(choice.q, choice.mask, choice.epsilon)
        return sample_boltzmann_action(choice.q, choice.mask, temperature, choice.uniform)

    def compute_expected_value(self, q: Row, mask: Row, epsilon: Value) -> Value:
        return compute_boltzmann_value(q, mask, self.get_temperature(q, mask, epsilon))


def compute_novelty_bonus(visit_count: Value) -> Value:
    """Return 1/√(n + 1)."""
    return to_float(1.0 / sqrt(to_double(visit_count) + 1.0))


def _select(if_true: Value, if_false: Value, condition: Value) -> Value:
    return where(condition, if_true, if_false)


class CountExploration(NamedTuple):
    """A fraction ε of the episodes is greedy in the novelty table U, and the rest are nearly greedy in Q.

    U(s,a) = max(1/√(n(s,a) + 1), γ·E[max U(s′,·)]) leads toward the least visited pair within reach.
    It ignores rewards, so it neither biases Q nor depends on their unit.
    """

    novelty: QTable
    episode_uniforms: Tensor  # [L, N]: an episode is directed if its number is below ε

    def select_action(self, choice: Choice) -> Value:
        directed = load(self.episode_uniforms, choice.lane) < choice.epsilon
        novelty = self.novelty.get_action_values(choice.learner, choice.state)
        values = map_row(_select, novelty, choice.q, (directed,))
        return epsilon_greedy(values, choice.mask, where(directed, 0.0, _EXPLOITING_EPSILON), choice.uniform)

    def compute_expected_value(self, q: Row, mask: Row, epsilon: Value) -> Value:
        return compute_epsilon_greedy_value(q, mask, _EXPLOITING_EPSILON)

    def finish_step(self, lane: Value, done: Value, uniform: Value) -> None:
        switch = uniform < _SWITCH_PROBABILITY
        unchanged = where(switch, uniform / _SWITCH_PROBABILITY, load(self.episode_uniforms, lane))
        store(self.episode_uniforms, lane, where(done, uniform, unchanged))


class NoveltyLearner(NamedTuple):
    """TD learning of the table U, with a step size of 1: U must be current, not exact."""

    exploration: CountExploration
    visit_counts: Tensor
    updates: PendingUpdates

    def compute_update(self, lane: Value, sample: Sample) -> None:
        next_u = self.exploration.novelty.get_action_values(sample.learner, sample.next_state)
        next_novelty = where(sample.terminated, 0.0, NOVELTY_DISCOUNT * best_value(next_u, sample.next_mask))
        target = maximum(next_novelty, compute_novelty_bonus(gather(self.visit_counts, sample.pair)))
        self.updates.set_target(lane, sample.pair, target, to_float(sample.alpha > 0.0))


type ExplorationPolicy = EpsilonGreedy | Boltzmann | CountExploration


def create_exploration(setup: Setup, state_count: int) -> ExplorationPolicy:
    settings = setup.settings
    if settings.exploration == "boltzmann":
        return Boltzmann(settings.temperature or 0.0, float(settings.temperature is None))
    if settings.exploration == "count":
        episode_uniforms = torch.zeros(setup.learners, settings.num_envs, device=setup.device)
        return CountExploration(create_table(setup, state_count, 1.0), episode_uniforms)
    return EpsilonGreedy()
