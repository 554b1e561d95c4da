"""The `table` agent: a TD kernel assembled from a rule, a behavior policy, traces and planning."""

import torch
from torch import Tensor

from qtorch.agents.tabular.centering import Centering
from qtorch.agents.tabular.dyna import create_transition_log
from qtorch.agents.tabular.exploration import CountExploration, NoveltyLearner
from qtorch.agents.tabular.kernel_agent import TabularAgent
from qtorch.agents.tabular.q_table import (
    DoubleQTable,
    QTable,
    TabularQFunction,
    create_indexer,
    create_table,
    require_learner_pairs,
)
from qtorch.agents.tabular.rules import get_rule
from qtorch.agents.tabular.step_sizes import create_step_sizes
from qtorch.agents.tabular.td import TemporalDifferenceKernel
from qtorch.agents.tabular.traces import create_traces
from qtorch.errors import require_indices
from qtorch.kernels.updates import create_pending_updates
from qtorch.types import Setup, StateDict, copy_state, prefix_keys, select_prefix


class TableAgent(TabularAgent):
    def __init__(self, setup: Setup) -> None:
        settings, rule = setup.settings, get_rule(setup.settings.rule)
        indexer = create_indexer(setup, rule.estimate_count)
        state_count, shape = indexer.state_count, (setup.learners, settings.num_envs)
        values = create_table(setup, rule.estimate_count * state_count, settings.initial_q).values
        table_class = QTable if rule.estimate_count == 1 else DoubleQTable
        q_function = TabularQFunction(indexer, table_class(values, state_count, setup.actions))
        super().__init__(setup, q_function, q_function)

        exploration, thread_count = self.policy.exploration, setup.backend.thread_count
        step_sizes, novelty = create_step_sizes(setup, state_count), None
        if isinstance(exploration, CountExploration) and step_sizes.visit_counts is not None:
            novelty_updates = create_pending_updates(exploration.novelty.values, shape, thread_count)
            novelty = NoveltyLearner(exploration, step_sizes.visit_counts, novelty_updates)
        updates = create_pending_updates(values, shape, thread_count)
        traces = create_traces(setup, values, state_count, rule.on_policy) if settings.trace_decay else None
        plans = settings.planning_steps > 0
        self._centering = Centering(setup, self.weights()["q"]) if settings.centering else None
        self.td_errors = updates.errors
        self.kernel = self._kernel = TemporalDifferenceKernel(
            policy=self.policy,
            compute_next_value=rule.compute_next_value,
            gamma=setup.gamma,
            step_sizes=step_sizes,
            updates=updates,
            next_actions=torch.full_like(updates.cells, -1) if rule.samples_next_action else None,
            novelty=novelty,
            error_window=None if self._centering is None else self._centering.window,
            traces=traces,
            transition_log=create_transition_log(setup, state_count) if plans else None,
            planning_updates=updates._replace(errors=updates.errors.clone()) if plans else updates,
            planning_steps=settings.planning_steps,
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
            centering={} if self._centering is None else self._centering.state_dict(),
        )
        return self.get_policy_state() | kernel.step_sizes.state_dict() | next_actions | parts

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
