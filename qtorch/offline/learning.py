"""One offline training: the policy, its coverage and its comparison with the logged behavior."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.agents.tabular.q_table import create_indexer
from qtorch.inference.policy import create_inference_setup, tabulate_q_function
from qtorch.kernels.discretizer import compute_states
from qtorch.logs.dataset import Dataset
from qtorch.offline import fitting, pessimism
from qtorch.offline.comparison import CrossFit, Learners, create_log_result, list_offline_scalars
from qtorch.offline.episodes import MIN_EPISODE_COUNT, create_objective, draw_sample, truncate_at_time_limit
from qtorch.types import Curves, StateDict

_IMITATION_LEVEL = 30.0  # with this much pessimism, a network's softmax imitates the behavior
_DEFAULT_LEVELS = (0.3, 0.01)
_MIN_TRANSITION_COUNT = 50  # for any estimate
_MAX_FINITE_SAMPLE_SIZE, _MAX_CONTINUOUS_SAMPLE_SIZE = 1_000_000, 100_000  # rows, for the estimates
type RowSets = Sequence[np.ndarray | slice]


class LogOutcome(NamedTuple):
    weights: StateDict  # each [1, ...]
    masks: Tensor | None  # [S, A]
    curves: Curves
    result: dict[str, Any]  # entries of result.json


class _Fit(NamedTuple):
    learners: Learners
    weights: StateDict  # each [L, ...]
    masks: Tensor | None
    coverage: dict[str, Any]


def _fit_finite(
    dataset: Dataset, factory: AgentFactory, loop: fitting.UpdateLoop, rows: np.ndarray | slice
) -> _Fit:
    settings, indexer = (
        factory.settings,
        create_indexer(create_inference_setup(factory, 1, torch.device("cpu"))),
    )
    counts = pessimism.count_transitions(dataset, indexer, rows)
    model = pessimism.solve_pessimistically(counts, settings, is_final=isinstance(rows, slice))
    masks = torch.from_numpy(model.masks[:-1])
    if settings.agent == "mlp":
        network = fitting.fit_network(factory, fitting.list_model_transitions(model, settings.gamma), loop)
        q = tabulate_q_function(network, torch.arange(len(masks), device=settings.device), 1)[0].cpu()
    else:
        q = fitting.fit_table(factory, model, loop) if settings.agent == "table" else model.q[:-1].float()
        q[torch.from_numpy(~counts.table[:-1].any(1))] = model.unknown_value
    q, state_count = demote_untried_actions(q, masks)[None], int(counts.logged_pairs.any(1).sum())
    coverage = {
        "states": state_count,
        "coverage": len(counts.pairs) / (state_count * dataset.actions.size),
        "logged_pairs": len(counts.pairs),
        "rare_pairs": int(pessimism.find_rare_pairs(counts.table, settings.pessimism or 0).sum()),
        "unknown_successors": int(counts.outcome_counts[counts.find_unknown_successors()].sum()),
    }
    return _Fit(
        lambda observations: q[:, compute_states(indexer, observations)],
        network.get_weights() if settings.agent == "mlp" else {"q": q},
        masks if dataset.observations.finite else None,
        coverage,
    )


def _fit_continuous(
    dataset: Dataset, factory: AgentFactory, loop: fitting.UpdateLoop, row_sets: RowSets, levels: list[float]
) -> list[_Fit]:
    """Train a learner for each set of rows and each level of pessimism, all at once."""
    transitions = fitting.select_transitions(dataset, row_sets, len(levels))
    network = fitting.fit_network(factory, transitions, loop, levels * len(row_sets))
    indices, reward_unit = torch.arange(len(row_sets) * len(levels)), transitions.compute_reward_unit()

    def compute_q_values(learners: Tensor, observations: Tensor) -> Tensor:
        q = tabulate_q_function(network, observations.to(factory.settings.device), len(indices), learners)
        return q.cpu() / reward_unit

    return [
        _Fit(
            partial(compute_q_values, each), {k: x[each] for k, x in network.get_weights().items()}, None, {}
        )
        for each in indices.split(len(levels))
    ]


def learn_from_log(
    dataset: Dataset, factory: AgentFactory, on_progress: Callable[[int, float], None]
) -> LogOutcome:
    """`on_progress` receives the number of updates and the completed fraction."""
    settings, objective = factory.settings, create_objective(dataset, factory.settings)
    training_log, is_finite = truncate_at_time_limit(dataset, objective), dataset.observations.finite
    sample_size = _MAX_FINITE_SAMPLE_SIZE if is_finite else _MAX_CONTINUOUS_SAMPLE_SIZE
    sample = draw_sample(dataset, objective, sample_size, settings.seed)
    cross_fit = CrossFit(dataset, objective, sample, settings.seed)
    row_sets: RowSets = [*cross_fit.list_training_rows(), slice(None)]
    if (
        dataset.is_transition.sum() < _MIN_TRANSITION_COUNT
        or sample.episodes.max() + 1 < MIN_EPISODE_COUNT
        or not all(training_log.is_transition[rows].any() for rows in row_sets)
    ):
        row_sets = row_sets[-1:]

    if is_finite or settings.agent != "mlp":
        levels, loop = [settings.pessimism or 0.0], fitting.UpdateLoop(len(row_sets), on_progress)
        fits = [_fit_finite(training_log, factory, loop, rows) for rows in row_sets]
    else:
        levels = [
            _IMITATION_LEVEL,
            *(_DEFAULT_LEVELS if settings.pessimism is None else [settings.pessimism]),
        ]
        loop = fitting.UpdateLoop(1, on_progress)
        fits = _fit_continuous(training_log, factory, loop, row_sets, levels)
    best, comparison = min(1, len(levels) - 1), None
    if len(fits) > 1:
        candidates = range(len(levels)) if settings.pessimism is None else [best]
        best, comparison = cross_fit.compare([fit.learners for fit in fits], candidates)

    result = create_log_result(dataset, settings, objective, sample, comparison) | fits[-1].coverage
    result |= {"pessimism": levels[best]} if settings.pessimism is None else {}
    curves = {tag: [(settings.steps or 0, value, 0.0)] for tag, value in list_offline_scalars(result).items()}
    if loop.td_errors:
        curves["learning/td_error"] = [(count, x[best - len(levels)], 0.0) for count, x in loop.td_errors]
    weights = {name: tensor[best, None].clone() for name, tensor in fits[-1].weights.items()}
    return LogOutcome(weights, fits[-1].masks, curves, result)
