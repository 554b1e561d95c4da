"""The `table` agent: TD control (Watkins 1989; Sutton and Barto, section 6.5).

Q(s,a) ← Q(s,a) + α · [r + γ · V(s′) − Q(s,a)]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.centering import Centering, ErrorWindow
from qtorch.agents.tabular.dyna import TransitionLog, create_transition_log
from qtorch.agents.tabular.exploration import BehaviorPolicy
from qtorch.agents.tabular.kernel_agent import TabularAgent
from qtorch.agents.tabular.q_table import (
    Sample,
    TabularQFunction,
    create_indexer,
    create_table,
    require_learner_pairs,
)
from qtorch.agents.tabular.rules import get_rule
from qtorch.agents.tabular.source_values import SourceValues
from qtorch.agents.tabular.step_sizes import StepSizes, create_step_sizes
from qtorch.agents.tabular.traces import EligibilityTraces, create_traces
from qtorch.errors import require_indices
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    get_learner,
    iterate_lanes,
    load,
    store,
    to_float,
    where,
)
from qtorch.kernels.random import advance_counter, sample_uniform
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import NextState, td_target
from qtorch.kernels.updates import PendingUpdates, apply_td_updates, create_pending_updates
from qtorch.types import Rates, Setup, StateDict, StepBuffers, copy_state, prefix_keys, select_prefix


class TemporalDifferenceKernel(NamedTuple):
    policy: BehaviorPolicy
    compute_next_value: Callable[[NextState], Value]  # V(s′): see rules.py
    gamma: Tensor  # [L, 1]
    step_sizes: StepSizes
    updates: PendingUpdates
    next_actions: Tensor | None  # [L, N]: SARSA's a′; −1 at the start of an episode
    novelty_updates: Any  # PendingUpdates, if the policy has a novelty table
    error_window: ErrorWindow | None
    traces: EligibilityTraces | None
    transition_log: TransitionLog | None
    planning_updates: PendingUpdates  # the same as `updates`, except that `errors` are not logged
    planning_steps: int
    source: SourceValues | None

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
            sample.next_mask, next_action, self.policy, epsilon, sample_uniform(counter, 1),
        )  # fmt: skip

        cell = (first_row + sample.state) * table.action_count + sample.action  # (s, a)
        next_value = self.compute_next_value(next_state)  # V(s′)
        gamma = load(self.gamma, sample.learner) * sample.discount_sign
        target = td_target(sample.reward, next_value, sample.terminated, gamma)
        if self.source is not None:
            target = target - self.source.get_weight(sample.learner, sample.pair) * self.source.compute_error(
                sample
            )
        error = target - gather(table.values, cell)  # r + γ·V(s′) − Q(s,a)
        updates.set_update(lane, cell, error, self.step_sizes.get_step_size(sample.pair, sample.alpha))

        self.step_sizes.record_error(lane, sample, error)
        if self.policy.novelty is not None:  # the step size is 1, because U must be current, not exact
            visit_count = gather(self.step_sizes.visit_counts, sample.pair)
            target = self.policy.novelty.compute_target(sample, visit_count)
            self.novelty_updates.set_target(lane, sample.pair, target, to_float(sample.alpha > 0.0))
        return next_action

    def learn(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.step_sizes.count_visits(batch, self.policy, buffers, rates)
        if self.source is not None:
            self.source.record(batch, self.policy, buffers, rates)
        for lane in iterate_lanes(batch):  # every lane reads the table ...
            counter, done = advance_counter(self.policy.counters, lane), load(buffers.done, lane)
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            next_action = self.compute_update(self.updates, lane, sample, rates, counter)
            if self.next_actions is not None:
                store(self.next_actions, lane, where(done, -1, next_action))
            if self.policy.novelty is not None:
                self.policy.novelty.finish_step(lane, done, sample_uniform(counter, 2))
            if self.error_window is not None:
                self.error_window.record(lane, load(self.updates.errors, lane), sample.terminated)
            if self.traces is not None:
                self.traces.set_pair(lane, sample.pair)
        if self.traces is None:  # ... before any writes it: Q(s,a) += α·error
            apply_td_updates(self.updates, batch)
        else:
            self.traces.apply(batch, self.updates, self.step_sizes, buffers, rates)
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
        if self.policy.novelty is not None:
            apply_td_updates(self.novelty_updates, batch)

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


class TableAgent(TabularAgent):
    def __init__(self, setup: Setup) -> None:
        settings, rule = setup.settings, get_rule(setup.settings.rule)
        indexer = create_indexer(setup, rule.estimate_count)
        state_count, shape = indexer.state_count, (setup.learners, settings.num_envs)
        table = create_table(setup, state_count, settings.initial_q, rule.estimate_count)
        q_function, values = TabularQFunction(indexer, table), table.values
        super().__init__(setup, q_function, q_function)

        novelty, thread_count = self.policy.novelty, setup.backend.thread_count
        updates = create_pending_updates(values, shape, thread_count)
        traces = create_traces(setup, values, state_count, rule.on_policy) if settings.trace_decay else None
        plans = settings.planning_steps > 0
        self._centering = Centering(setup, self.weights()["q"]) if settings.centering else None
        self.td_errors = updates.errors
        self.kernel = self._kernel = TemporalDifferenceKernel(
            policy=self.policy,
            compute_next_value=rule.compute_next_value,
            gamma=setup.gamma,
            step_sizes=create_step_sizes(setup, state_count),
            updates=updates,
            next_actions=torch.full_like(updates.cells, -1) if rule.samples_next_action else None,
            novelty_updates=novelty and create_pending_updates(novelty.table.values, shape, thread_count),
            error_window=None if self._centering is None else self._centering.window,
            traces=traces,
            transition_log=create_transition_log(setup, state_count) if plans else None,
            planning_updates=updates._replace(errors=updates.errors.clone()) if plans else updates,
            planning_steps=settings.planning_steps,
            source=self.source,
        )

    def get_step_limit(self) -> int:
        return super().get_step_limit() if self._centering is None else self._centering.get_step_limit()

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        if self._centering is not None:
            self._centering.finish_steps(step_count, active)

    def _get_fixed_size_state(self) -> StateDict:
        kernel = self._kernel
        next_actions = {} if kernel.next_actions is None else {"next_actions": kernel.next_actions}
        parts = prefix_keys(
            traces={} if kernel.traces is None else kernel.traces.state_dict(),
            source={} if self.source is None else self.source.state_dict(),
            centering={} if self._centering is None else self._centering.state_dict(),
        )
        return self.policy.state_dict() | kernel.step_sizes.state_dict() | next_actions | parts

    def state_dict(self) -> StateDict:
        log = self._kernel.transition_log
        return self._get_fixed_size_state() | ({} if log is None else prefix_keys(log=log.state_dict()))

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self._get_fixed_size_state(), state)
        kernel, table = self._kernel, self.q_function.table
        if kernel.next_actions is not None:
            require_indices("next_actions", kernel.next_actions, table.action_count, -1)
        if kernel.traces is not None:
            require_learner_pairs("traces.pairs", kernel.traces.pairs, table.state_count * table.action_count)
        if kernel.transition_log is not None:
            kernel.transition_log.load_state_dict(select_prefix(state, "log"))

    def mark_truncated(self) -> None:
        if self._kernel.next_actions is not None:
            self._kernel.next_actions.fill_(-1)
        if self._kernel.traces is not None:
            self._kernel.traces.eligibilities.zero_()
