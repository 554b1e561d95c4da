"""One offline training: the policy, its coverage and its estimated value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.agents.tabular.q_table import create_indexer
from qtorch.errors import TrainingError
from qtorch.inference.policy import create_inference_setup, tabulate_q_function
from qtorch.kernels.exploration import select_greedy_action
from qtorch.offline import fitted_evaluation
from qtorch.offline.counts import Counts, FiniteLog
from qtorch.offline.estimates import MIN_TRANSITION_COUNT, Estimate, assign_groups
from qtorch.offline.fitting import fit_network, fit_table, list_model_transitions, select_transitions
from qtorch.offline.model_evaluation import estimate_on_model
from qtorch.offline.pessimism import COARSE_TOLERANCE, FINE_TOLERANCE, find_rare_pairs, solve_pessimistically
from qtorch.offline.plan import OfflinePlan
from qtorch.types import Curves, StateDict

_HELD_OUT_PERIOD = 5  # on continuous states, one episode in this many is held out
_MAX_HELD_OUT_ROWS = 20_000


class OfflineOutcome(NamedTuple):
    weights: StateDict  # each [1, ...]
    masks: Tensor | None  # [S, A]
    coverage: dict[str, Any]
    estimate: Estimate | None
    curves: Curves


class _UpdateLog:
    """Reports the progress of all fits, and keeps the TD errors of the first, which gives the policy."""

    def __init__(
        self, plan: OfflinePlan, total_count: int, on_progress: Callable[[int, float], None]
    ) -> None:
        self._step_count, self._total_count = plan.settings.steps or 0, total_count
        self._interval, self._on_progress = max(1, self._step_count // plan.settings.logs), on_progress
        self._count = 0
        self.curves: Curves = {}

    def __call__(self, td_errors: Tensor) -> None:
        self._count += 1
        if self._count % self._interval == 0 or self._count == self._step_count:
            self._on_progress(self._count, min(1.0, self._count / self._total_count))
            if self._count <= self._step_count:
                if not (error := float(td_errors.abs().mean())) < np.inf:
                    raise TrainingError(f"the values diverged at update {self._count:,}; lower --alpha")
                self.curves.setdefault("learning/td_error", []).append((self._count, error, 0.0))


def learn_from_log(plan: OfflinePlan, on_progress: Callable[[int, float], None]) -> OfflineOutcome:
    """`on_progress` receives the number of updates and the completed fraction."""
    step_count = plan.settings.steps or 1
    if plan.dataset.observations.finite or plan.settings.agent != "mlp":
        return _learn_finite(plan, _UpdateLog(plan, 3 * step_count, on_progress))
    return _learn_continuous(
        plan, _UpdateLog(plan, step_count + fitted_evaluation.count_updates(plan.settings.gamma), on_progress)
    )


def _learn_finite(plan: OfflinePlan, updates: _UpdateLog) -> OfflineOutcome:
    factory, settings, dataset = plan.factory, plan.settings, plan.dataset
    log = FiniteLog(dataset, create_indexer(create_inference_setup(factory, 1, torch.device("cpu"))))
    logged_pairs = log.logged_pairs

    def fit_policy(counts: Counts, tolerance: float) -> tuple[StateDict, Tensor, np.ndarray]:
        """Return the weights, the masks and the greedy actions."""
        model = solve_pessimistically(counts, logged_pairs, settings, tolerance)
        masks = torch.from_numpy(model.masks[:-1])
        if settings.agent == "mlp":
            network = fit_network(factory, list_model_transitions(model, settings.gamma), updates)
            weights, states = network.get_weights(), torch.arange(len(masks), device=settings.device)
            q = tabulate_q_function(network, states, 1)[0].cpu()
        else:
            q = fit_table(factory, model, updates) if settings.agent == "table" else model.q[:-1].float()
            q[torch.from_numpy(~counts.table[:-1].any(1))] = model.unknown_value
            weights = {"q": demote_untried_actions(q, masks)[None]}  # bins have no masks
        return weights, masks, select_greedy_action(q, masks).numpy()

    weights, masks, actions = fit_policy(log.counts, FINE_TOLERANCE)
    counts, estimate = log.counts, None
    if counts.table.sum() >= MIN_TRANSITION_COUNT:
        estimate = estimate_on_model(
            log, settings, actions, lambda counts: fit_policy(counts, COARSE_TOLERANCE)[2]
        )
    state_count = int(logged_pairs.any(1).sum())
    is_unknown = ~counts.terminated & ~counts.table.any(1)[counts.next_states]
    coverage = {
        "states": state_count,
        "coverage": len(counts.pairs) / (state_count * log.action_count),
        "logged_pairs": len(counts.pairs),
        "rare_pairs": int(find_rare_pairs(counts.table, settings.pessimism or 0).sum()),
        "unknown_successors": int(counts.outcome_counts[is_unknown].sum()),
    }
    return OfflineOutcome(
        weights, masks if dataset.observations.finite else None, coverage, estimate, updates.curves
    )


def _learn_continuous(plan: OfflinePlan, updates: _UpdateLog) -> OfflineOutcome:
    dataset, settings = plan.dataset, plan.settings
    groups = assign_groups(dataset, settings.seed)
    period = max(_HELD_OUT_PERIOD, len(groups) // _MAX_HELD_OUT_ROWS)
    is_held_out = dataset.is_transition & (groups % period == 0)
    is_held_out &= is_held_out.cumsum() <= 2 * _MAX_HELD_OUT_ROWS  # a few very long episodes
    if not MIN_TRANSITION_COUNT <= is_held_out.sum() < dataset.is_transition.sum():
        is_held_out[:] = False
    transitions = select_transitions(dataset, dataset.is_transition & ~is_held_out)
    network = fit_network(plan.factory, transitions, updates, settings.pessimism or 0)
    estimate = None
    if is_held_out.any():
        rows = np.flatnonzero(is_held_out)
        estimate = fitted_evaluation.estimate_by_fitting(
            plan.factory, dataset, rows, groups, network, updates
        )
    coverage = {"coverage": estimate.support} if estimate else {}
    return OfflineOutcome(network.get_weights(), None, coverage, estimate, updates.curves)
