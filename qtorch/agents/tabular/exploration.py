"""The behavior policies of `--exploration`, which `table` and `model` share."""

from typing import NamedTuple

from torch import Tensor

from qtorch.agents.tabular.q_table import QTable, Sample, TabularQFunction, create_table
from qtorch.kernels.exploration import (
    compute_boltzmann_value,
    compute_epsilon_greedy_value,
    compute_value_spread,
    epsilon_greedy,
    sample_boltzmann_action,
)
from qtorch.kernels.primitives import (
    Batch,
    Value,
    get_learner,
    iterate_lanes,
    load,
    maximum,
    sqrt,
    store,
    to_double,
    to_float,
    where,
)
from qtorch.kernels.random import advance_counter, create_counters, derive_seed, sample_uniform
from qtorch.kernels.rows import Row, map_row
from qtorch.kernels.targets import best_value
from qtorch.types import Rates, Setup, StateDict, StepBuffers

NOVELTY_DISCOUNT = 0.99
_EXPLOITING_EPSILON = 0.05
_SWITCH_PROBABILITY = 2.0**-9  # per step, so that an episode that never ends still alternates


def compute_novelty_bonus(visit_count: Value) -> Value:
    """Return 1/√(n + 1)."""
    return to_float(1.0 / sqrt(to_double(visit_count) + 1.0))


def compute_successor_novelty(next_novelty: Row, next_mask: Row, terminated: Value) -> Value:
    """Return γ·max U(s′,·)."""
    return where(terminated, 0.0, NOVELTY_DISCOUNT * best_value(next_novelty, next_mask))


def compute_novelty_target(next_novelty: Row, next_mask: Row, terminated: Value, visit_count: Value) -> Value:
    next_value = compute_successor_novelty(next_novelty, next_mask, terminated)
    return maximum(next_value, compute_novelty_bonus(visit_count))


def resample_episode_uniform(previous: Value, done: Value, uniform: Value) -> Value:
    """Return the number that decides whether an episode is directed."""
    unchanged = where(uniform < _SWITCH_PROBABILITY, uniform / _SWITCH_PROBABILITY, previous)
    return where(done, uniform, unchanged)


def _select(if_true: Value, if_false: Value, condition: Value) -> Value:
    return where(condition, if_true, if_false)


class BehaviorPolicy(NamedTuple):
    """ε-greedy, unless it has a temperature or a novelty table.

    With the latter, a fraction ε of the episodes is greedy in U, and the rest are nearly so in Q.
    U(s,a) = max(1/√(n(s,a) + 1), γ·E[max U(s′,·)]) leads toward the least visited pair within reach.
    It ignores rewards, so it neither biases Q nor depends on their unit.
    """

    q_function: TabularQFunction
    counters: Tensor  # [L, N]: the agent's random state
    temperature: float | None = None  # 0 selects ε·(max Q − min Q), which is scale-free
    novelty: QTable | None = None  # U
    episode_uniforms: Tensor | None = None  # [L, N]: an episode is directed if its number is below ε

    def get_temperature(self, q: Row, mask: Row, epsilon: Value) -> Value:
        return self.temperature or epsilon * compute_value_spread(q, mask)

    def select_action(self, lane: Value, learner: Value, state: Value, mask: Row, epsilon: Value) -> Value:
        q = self.q_function.table.get_action_values(learner, state)
        uniform = sample_uniform(advance_counter(self.counters, lane), 0)
        if self.temperature is not None:
            return sample_boltzmann_action(q, mask, self.get_temperature(q, mask, epsilon), uniform)
        if self.novelty is not None and self.episode_uniforms is not None:
            directed = load(self.episode_uniforms, lane) < epsilon
            values = map_row(_select, self.novelty.get_action_values(learner, state), q, (directed,))
            return epsilon_greedy(values, mask, where(directed, 0.0, _EXPLOITING_EPSILON), uniform)
        return epsilon_greedy(q, mask, epsilon, uniform)

    def compute_expected_value(self, q: Row, mask: Row, epsilon: Value) -> Value:
        """Return the expectation of q under this policy, for Expected SARSA."""
        if self.temperature is not None:
            return compute_boltzmann_value(q, mask, self.get_temperature(q, mask, epsilon))
        return compute_epsilon_greedy_value(q, mask, epsilon if self.novelty is None else _EXPLOITING_EPSILON)

    def finish_step(self, lane: Value, done: Value, counter: Value) -> None:
        if self.episode_uniforms is not None:
            previous, uniform = load(self.episode_uniforms, lane), sample_uniform(counter, 2)
            store(self.episode_uniforms, lane, resample_episode_uniform(previous, done, uniform))

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        for lane in iterate_lanes(batch):
            learner, mask = get_learner(batch, lane), buffers.get_mask(lane)
            state = self.q_function.indexer.get_state(load(buffers.observation, lane))
            action = self.select_action(lane, learner, state, mask, load(rates.epsilon, learner))
            store(buffers.action, lane, action)

    def read_sample(self, batch: Batch, lane: Value, buffers: StepBuffers, rates: Rates) -> Sample:
        indexer, learner = self.q_function.indexer, get_learner(batch, lane)
        state = indexer.get_state(load(buffers.previous_observation, lane))
        action = load(buffers.action, lane)
        return Sample(
            learner,
            state,
            action,
            (learner * indexer.state_count + state) * self.q_function.table.action_count + action,
            load(buffers.reward, lane),
            indexer.get_state(load(buffers.next_observation, lane)),
            buffers.get_next_mask(lane),
            load(buffers.terminated, lane),
            load(rates.alpha, learner),
            buffers.get_discount_sign(lane),
        )

    def state_dict(self) -> StateDict:
        state = {"counters": self.counters}
        if self.novelty is not None and self.episode_uniforms is not None:
            state |= {"novelty": self.novelty.values, "episode_uniforms": self.episode_uniforms}
        return state


def create_behavior_policy(setup: Setup, q_function: TabularQFunction) -> BehaviorPolicy:
    settings, shape = setup.settings, (setup.learners, setup.settings.num_envs)
    counters = create_counters(derive_seed(settings.seed, 5), shape, setup.device)
    if settings.exploration == "count":
        novelty = create_table(setup, q_function.indexer.state_count, 1.0)
        return BehaviorPolicy(q_function, counters, None, novelty, novelty.values.new_zeros(shape))
    temperature = settings.temperature or 0.0
    return BehaviorPolicy(q_function, counters, temperature if settings.exploration == "boltzmann" else None)
