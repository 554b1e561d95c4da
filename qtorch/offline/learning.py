"""One offline training: the policy, its coverage and its estimated value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.factory import AgentFactory
from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.agents.tabular.q_table import create_indexer
from qtorch.config.schema import Settings
from qtorch.errors import TrainingError
from qtorch.inference.policy import create_inference_setup, tabulate_q_function
from qtorch.kernels.exploration import select_greedy_action
from qtorch.logs.dataset import Dataset
from qtorch.offline import fitted_evaluation
from qtorch.offline.counts import Counts, FiniteLog
from qtorch.offline.estimates import MIN_TRANSITION_COUNT, Estimate, assign_groups
from qtorch.offline.fitting import fit_network, fit_table, list_model_transitions, select_transitions
from qtorch.offline.model_evaluation import estimate_on_model
from qtorch.offline.pessimism import COARSE_TOLERANCE, FINE_TOLERANCE, find_rare_pairs, solve_pessimistically
from qtorch.offline.result import create_log_result, list_offline_scalars
from qtorch.types import Curves, StateDict

_HELD_OUT_PERIOD = 5  # on continuous states, one episode in this many is held out
_MAX_HELD_OUT_ROWS = 20_000


class LogOutcome(NamedTuple):
    weights: StateDict  # each [1, ...]
    masks: Tensor | None  # [S, A]
    curves: Curves
    result: dict[str, Any]  # entries of result.json


class _Fit(NamedTuple):
    weights: StateDict
    masks: Tensor | None
    coverage: dict[str, Any]
    estimate: Estimate | None


class _UpdateLog:
    """Reports the progress of all fits, and keeps the TD errors of the first, which gives the policy."""

    def __init__(
        self, settings: Settings, total_count: int, on_progress: Callable[[int, float], None]
    ) -> None:
        self._step_count, self._total_count = settings.steps or 0, total_count
        self._interval, self._on_progress = max(1, self._step_count // settings.logs), on_progress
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


def learn_from_log(
    dataset: Dataset, factory: AgentFactory, on_progress: Callable[[int, float], None]
) -> LogOutcome:
    """`on_progress` receives the number of updates and the completed fraction."""
    settings = factory.settings
    step_count = settings.steps or 1
    if dataset.observations.finite or settings.agent != "mlp":
        updates = _UpdateLog(settings, 3 * step_count, on_progress)
        fit = _learn_finite(dataset, factory, updates)
    else:
        updates = _UpdateLog(
            settings, step_count + fitted_evaluation.count_updates(settings.gamma), on_progress
        )
        fit = _learn_continuous(dataset, factory, updates)
    result = create_log_result(dataset, settings, fit.coverage, fit.estimate)
    points = {tag: [(settings.steps or 0, value, 0.0)] for tag, value in list_offline_scalars(result).items()}
    return LogOutcome(fit.weights, fit.masks, updates.curves | points, result)


def _learn_finite(dataset: Dataset, factory: AgentFactory, updates: _UpdateLog) -> _Fit:
    settings = factory.settings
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
    return _Fit(weights, masks if dataset.observations.finite else None, coverage, estimate)


def _learn_continuous(dataset: Dataset, factory: AgentFactory, updates: _UpdateLog) -> _Fit:
    settings = factory.settings
    groups = assign_groups(dataset, settings.seed)
    period = max(_HELD_OUT_PERIOD, len(groups) // _MAX_HELD_OUT_ROWS)
    is_held_out = dataset.is_transition & (groups % period == 0)
    is_held_out &= is_held_out.cumsum() <= 2 * _MAX_HELD_OUT_ROWS  # a few very long episodes
    if not MIN_TRANSITION_COUNT <= is_held_out.sum() < dataset.is_transition.sum():
        is_held_out[:] = False
    transitions = select_transitions(dataset, dataset.is_transition & ~is_held_out)
    network = fit_network(factory, transitions, updates, settings.pessimism or 0)
    estimate = None
    if is_held_out.any():
        rows = np.flatnonzero(is_held_out)
        estimate = fitted_evaluation.estimate_by_fitting(factory, dataset, rows, groups, network, updates)
    coverage = {"coverage": estimate.support} if estimate else {}
    return _Fit(network.get_weights(), None, coverage, estimate)
