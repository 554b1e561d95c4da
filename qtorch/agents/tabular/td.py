"""Tabular TD control (Watkins 1989; Sutton and Barto, section 6.5), as kernels:

Q(s,a) ← Q(s,a) + α · [r + γ · V(s′) − Q(s,a)]
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from qtorch.agents.tabular.centering import ErrorWindow
from qtorch.agents.tabular.dyna import TransitionLog
from qtorch.agents.tabular.exploration import NoveltyLearner
from qtorch.agents.tabular.kernel_agent import BehaviorPolicy
from qtorch.agents.tabular.q_table import Sample
from qtorch.agents.tabular.step_sizes import StepSizes
from qtorch.agents.tabular.traces import EligibilityTraces
from qtorch.kernels.primitives import Batch, Value, gather, get_learner, iterate_lanes, load, store, where
from qtorch.kernels.random import advance_counter, sample_uniform
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import NextState, td_target
from qtorch.kernels.updates import PendingUpdates, apply_td_updates
from qtorch.types import Rates, StepBuffers


class TemporalDifferenceKernel(NamedTuple):
    policy: BehaviorPolicy
    compute_next_value: Callable[[NextState], Value]  # V(s′): see rules.py
    gamma: Tensor  # [L, 1]
    step_sizes: StepSizes
    updates: PendingUpdates
    next_actions: Tensor | None  # [L, N]: SARSA's a′; −1 at the start of an episode
    novelty: NoveltyLearner | None
    error_window: ErrorWindow | None
    traces: EligibilityTraces | None
    transition_log: TransitionLog | None
    planning_updates: PendingUpdates  # the same as `updates`, except that `errors` are not logged
    planning_steps: int

    def compute_update(
        self, updates: PendingUpdates, lane: Value, sample: Sample, rates: Rates, counter: Value
    ) -> Value:
        """Store the update of Q(s,a) for one transition in `updates`, and return a′."""
        table, epsilon = self.policy.q_function.table, load(rates.epsilon, sample.learner)
        first_row, other_first_row = table.select_estimate(sample.learner, sample_uniform(counter, 0))
        next_action = sample.action
        if self.next_actions is not None:
            next_action = self.policy.select_action(
                lane, sample.learner, sample.next_state, sample.next_mask, epsilon
            )
        next_state = NextState(
            gather_row(table.values, first_row + sample.next_state, table.action_count),
            gather_row(table.values, other_first_row + sample.next_state, table.action_count),
            sample.next_mask, next_action, self.policy.exploration, epsilon, sample_uniform(counter, 1),
        )  # fmt: skip

        cell = (first_row + sample.state) * table.action_count + sample.action  # (s, a)
        next_value = self.compute_next_value(next_state)  # V(s′)
        target = td_target(sample.reward, next_value, sample.terminated, load(self.gamma, sample.learner))
        error = target - gather(table.values, cell)  # r + γ·V(s′) − Q(s,a)
        updates.set_update(lane, cell, error, self.step_sizes.get_step_size(sample.pair, sample.alpha))

        self.step_sizes.record_error(lane, sample, error)
        if self.novelty is not None:
            self.novelty.compute_update(lane, sample)
        return next_action

    def learn(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.step_sizes.count_visits(batch, self.policy, buffers, rates)
        for lane in iterate_lanes(batch):  # every lane reads the table ...
            counter, done = advance_counter(self.policy.counters, lane), load(buffers.done, lane)
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            next_action = self.compute_update(self.updates, lane, sample, rates, counter)
            if self.next_actions is not None:
                store(self.next_actions, lane, where(done, -1, next_action))
            if self.novelty is not None:
                self.novelty.exploration.finish_step(lane, done, sample_uniform(counter, 2))
            if self.error_window is not None:
                self.error_window.record(lane, load(self.updates.errors, lane), sample.terminated)
            if self.traces is not None:
                self.traces.set_pair(lane, sample.pair)
        if self.traces is None:  # ... before any writes it: Q(s,a) += α·error
            apply_td_updates(self.updates, batch)
        else:
            self.traces.apply(batch, self.updates, self.step_sizes, buffers.done, rates)
        self.apply_statistics(batch)
        if self.transition_log is not None:
            self.transition_log.append(batch, self.policy, buffers, rates)
            self.plan(batch, self.transition_log, self.planning_updates, rates)

    def plan(self, batch: Batch, log: TransitionLog, updates: PendingUpdates, rates: Rates) -> None:
        """Dyna-Q (Sutton and Barto, section 8.2): the same update, on transitions from the model."""
        for _ in range(self.planning_steps):
            for lane in iterate_lanes(batch):
                counter = advance_counter(self.policy.counters, lane)
                sample = log.sample(batch, lane, rates, counter)
                self.compute_update(updates, lane, sample, rates, counter)
            log.advance_cursors(batch)
            apply_td_updates(updates, batch)
            self.apply_statistics(batch)

    def apply_statistics(self, batch: Batch) -> None:
        self.step_sizes.apply(batch)
        if self.novelty is not None:
            apply_td_updates(self.novelty.updates, batch)

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.policy.act(batch, buffers, rates)
        if self.next_actions is not None:
            for lane in iterate_lanes(batch):
                chosen = load(self.next_actions, lane)
                store(buffers.action, lane, where(chosen >= 0, chosen, load(buffers.action, lane)))
        if self.traces is not None:
            for lane in iterate_lanes(batch):
                learner, observation = get_learner(batch, lane), load(buffers.observation, lane)
                q = self.policy.q_function.get_action_values(learner, observation)
                self.traces.check_action(lane, q, buffers.get_mask(lane), load(buffers.action, lane))
