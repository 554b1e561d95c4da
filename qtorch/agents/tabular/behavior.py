"""Acting on a table, and reading transitions in its indices. `table` and `model` share this."""

from typing import NamedTuple

from torch import Tensor

from qtorch.agents.tabular.exploration import Choice, ExplorationPolicy
from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.kernels.primitives import Batch, Value, get_learner, iterate_lanes, load, store
from qtorch.kernels.random import advance_counter, sample_uniform
from qtorch.kernels.rows import Row
from qtorch.types import Rates, StepBuffers


class Sample(NamedTuple):
    """One transition of one learner."""

    learner: Value
    state: Value
    action: Value
    pair: Value  # (learner·S + state)·A + action
    reward: Value
    next_state: Value
    next_mask: Row
    terminated: Value
    alpha: Value  # 0 if nothing may be learned from it


class BehaviorPolicy(NamedTuple):
    q_function: TabularQFunction
    exploration: ExplorationPolicy
    counters: Tensor  # [L, N]: the agent's random state

    def select_action(self, lane: Value, learner: Value, state: Value, mask: Row, epsilon: Value) -> Value:
        q = self.q_function.table.get_action_values(learner, state)
        uniform = sample_uniform(advance_counter(self.counters, lane), 0)
        return self.exploration.select_action(Choice(lane, learner, state, q, mask, epsilon, uniform))

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        for lane in iterate_lanes(batch):
            learner = get_learner(batch, lane)
            state = self.q_function.indexer.get_state(load(buffers.observation, lane))
            action = self.select_action(
                lane, learner, state, buffers.get_mask(lane), load(rates.epsilon, learner)
            )
            store(buffers.action, lane, action)

    def read_sample(self, batch: Batch, lane: Value, buffers: StepBuffers, rates: Rates) -> Sample:
        indexer, learner = self.q_function.indexer, get_learner(batch, lane)
        state, action = (
            indexer.get_state(load(buffers.previous_observation, lane)),
            load(buffers.action, lane),
        )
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
        )
