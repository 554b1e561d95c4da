"""The `table` agent: TD control (Watkins 1989; Sutton and Barto, section 6.5).

Q(s,a) ← Q(s,a) + α · [r + γ · V(s′) − Q(s,a)]
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.centering import Centering, create_centering
from qtorch.agents.tabular.dyna import TransitionLog, create_transition_log
from qtorch.agents.tabular.exploration import BehaviorPolicy
from qtorch.agents.tabular.kernel_agent import TabularAgent
from qtorch.agents.tabular.pair_statistics import PairStatistics, create_pair_statistics
from qtorch.agents.tabular.q_table import Sample, create_q_function, require_learner_pairs
from qtorch.agents.tabular.rules import get_rule
from qtorch.agents.tabular.source_values import SourceValues
from qtorch.agents.tabular.traces import EligibilityTraces, create_traces
from qtorch.errors import require_indices
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    get_learner,
    iterate_lanes,
    iterate_learners,
    load,
    scatter_add,
    store,
    to_float,
    where,
)
from qtorch.kernels.random import advance_counter, sample_uniform
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import NextState, td_target
from qtorch.kernels.updates import PendingUpdates, create_pending_updates
from qtorch.types import Rates, Setup, StateDict, StepBuffers, copy_state, prefix_keys


class TemporalDifferenceKernel(NamedTuple):
    policy: BehaviorPolicy
    compute_next_value: Callable[[NextState], Value]  # V(s′): see rules.py
    gamma: Tensor  # [L, 1]
    td_errors: Tensor  # [L, N]
    updates: PendingUpdates  # of 1 and the TD error
    statistics: PairStatistics | None
    next_actions: Tensor | None  # [L, N]: SARSA's a′; −1 at the start of an episode
    centering: Centering | None
    traces: EligibilityTraces | None
    transition_log: TransitionLog | None
    planning_steps: int
    source: SourceValues | None

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.policy.act(batch, buffers, rates)
        for lane in iterate_lanes(batch):
            if self.next_actions is not None:
                chosen = load(self.next_actions, lane)
                store(buffers.action, lane, where(chosen >= 0, chosen, load(buffers.action, lane)))
            if self.traces is not None:
                learner, observation = get_learner(batch, lane), load(buffers.observation, lane)
                q = self.policy.q_function.get_action_values(learner, observation)
                self.traces.check_action(lane, q, buffers.get_mask(lane), load(buffers.action, lane))

    def compute_update(self, lane: Value, sample: Sample, rates: Rates, counter: Value) -> tuple:
        """Store the update of Q(s,a) for one transition in `updates`, and return the TD error and a′."""
        table, learner = self.policy.q_function.table, sample.learner
        first_row, other_first_row = table.select_estimate(learner, sample_uniform(counter, 0))
        q = gather_row(table.values, first_row + sample.next_state, table.action_count)
        other_q = gather_row(table.values, other_first_row + sample.next_state, table.action_count)
        mask, action, epsilon = sample.next_mask, sample.action, load(rates.epsilon, learner)
        if self.next_actions is not None:
            action = self.policy.select_action(lane, learner, sample.next_state, mask, epsilon)
        next_state = NextState(q, other_q, mask, action, self.policy, epsilon, sample_uniform(counter, 1))

        cell = (first_row + sample.state) * table.action_count + sample.action  # (s, a)
        gamma = load(self.gamma, learner) * sample.discount_sign
        target = td_target(sample.reward, self.compute_next_value(next_state), sample.terminated, gamma)
        if self.source is not None:
            target = target - self.source.get_weight(learner, sample.pair) * self.source.compute_error(sample)
        error = to_float(target - gather(table.values, cell))  # r + γ·V(s′) − Q(s,a)

        enabled = (sample.alpha > 0.0) & (cell >= 0)  # the second operand broadcasts to [L, N]
        weighted_error = (to_float(enabled), where(enabled, error, 0.0))
        self.updates.set_sample(lane, cell, weighted_error)
        if self.statistics is not None:
            self.statistics.set_sample(lane, sample, *weighted_error)
        return error, action

    def update_table(self, batch: Batch, updates: PendingUpdates, rates: Rates) -> None:
        """Q(s,a) += α·error."""
        table = self.policy.q_function.table
        for learner in iterate_learners(batch):
            alpha = step_size = load(rates.alpha, learner)
            for slot in updates.merge(learner):
                cell, (count, error_sum) = load(updates.slot_cells, slot), load(updates.sums, slot)
                if self.statistics is not None:
                    step_size = self.statistics.get_step_size(table.get_pair(learner, cell), alpha)
                scatter_add(table.values, cell, updates.compute_change(step_size, error_sum, count))
            if self.statistics is not None:
                self.statistics.apply_updates(learner, alpha)

    def compute_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        if self.source is not None:
            self.source.record(batch, self.policy, buffers, rates)
        for lane in iterate_lanes(batch):
            counter, done = advance_counter(self.policy.counters, lane), load(buffers.done, lane)
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            error, next_action = self.compute_update(lane, sample, rates, counter)
            store(self.td_errors, lane, error)
            self.policy.finish_step(lane, done, counter)
            if self.next_actions is not None:
                store(self.next_actions, lane, where(done, -1, next_action))
            if self.centering is not None:
                self.centering.record(lane, error, sample.terminated)

    def apply_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        if self.statistics is not None:
            self.statistics.count_visits(batch, buffers.terminated)
        if self.traces is not None:
            self.traces.set_samples(batch, self.updates, self.policy.q_function.table, buffers)
        self.update_table(batch, self.updates if self.traces is None else self.traces.updates, rates)
        if self.transition_log is not None:  # Dyna-Q: the same update, on transitions from the model
            self.transition_log.append(batch, self.policy, buffers, rates)
            for _ in range(self.planning_steps):
                for lane in iterate_lanes(batch):
                    counter = advance_counter(self.policy.counters, lane)
                    sample = self.transition_log.sample(batch, lane, rates, counter)
                    self.compute_update(lane, sample, rates, counter)
                self.transition_log.advance_cursors(batch)
                self.update_table(batch, self.updates, rates)


class TableAgent(TabularAgent):
    kernel: TemporalDifferenceKernel

    def __init__(self, setup: Setup) -> None:
        settings, rule = setup.settings, get_rule(setup.settings.rule)
        q_function = create_q_function(setup, rule.estimate_count)
        super().__init__(setup, q_function, q_function)
        table = q_function.table
        self.kernel = TemporalDifferenceKernel(
            policy=self.policy,
            compute_next_value=rule.compute_next_value,
            gamma=setup.gamma,
            td_errors=self.td_errors,
            updates=create_pending_updates(table.values, (setup.learners, settings.num_envs), 2),
            statistics=create_pair_statistics(setup, table.state_count, self.policy.novelty),
            next_actions=torch.full_like(self.policy.counters, -1) if rule.samples_next_action else None,
            centering=create_centering(settings, self.weights()["q"]) if settings.centering else None,
            traces=create_traces(setup, table, rule.on_policy) if settings.trace_decay else None,
            transition_log=create_transition_log(setup, table) if settings.planning_steps else None,
            planning_steps=settings.planning_steps,
            source=self.source,
        )

    def get_step_limit(self) -> int:
        return sys.maxsize if self.kernel.centering is None else self.kernel.centering.get_step_limit()

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        if self.kernel.centering is not None:
            self.kernel.centering.finish_steps(step_count, self.weights()["q"], self.kernel.gamma, active)

    def flush(self, learners: Tensor) -> None:
        """No transition is buffered."""

    def state_dict(self, slot_count: int | None = None) -> StateDict:
        """`slot_count` is that of `TransitionLog.state_dict`."""
        kernel, state = self.kernel, self.policy.state_dict()
        state |= {} if kernel.statistics is None else kernel.statistics.state_dict()
        state |= {} if kernel.next_actions is None else {"next_actions": kernel.next_actions}
        return state | prefix_keys(
            traces={} if kernel.traces is None else kernel.traces.state_dict(),
            source={} if self.source is None else self.source.state_dict(),
            centering={} if kernel.centering is None else kernel.centering._asdict(),
            log={} if kernel.transition_log is None else kernel.transition_log.state_dict(slot_count),
        )

    def load_state_dict(self, state: StateDict) -> None:
        kernel, table = self.kernel, self.q_function.table
        copy_state(self.state_dict(kernel.transition_log and state["log.rewards"].shape[1]), state)
        if kernel.next_actions is not None:
            require_indices("next_actions", kernel.next_actions, table.action_count, -1)
        if kernel.traces is not None:
            require_learner_pairs("traces.pairs", kernel.traces.pairs, table.state_count * table.action_count)
        if kernel.transition_log is not None:
            kernel.transition_log.check_indices()

    def mark_truncated(self) -> None:
        if self.kernel.next_actions is not None:
            self.kernel.next_actions.fill_(-1)
        if self.kernel.traces is not None:
            self.kernel.traces.eligibilities.zero_()
