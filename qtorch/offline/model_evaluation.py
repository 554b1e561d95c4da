"""A finite policy's value on the counted model of rows that did not train it, by two-fold cross-fitting."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtorch.config.schema import Settings
from qtorch.offline.counts import Counts, FiniteLog
from qtorch.offline.defaults import compute_effective_horizon
from qtorch.offline.estimates import Estimate, Interval, assign_groups, find_episodes, measure_logged_return

_DISCOUNTED_HORIZON_COUNT = 8  # γ^t is below 4e-4 after this many effective horizons
_TOLERANCE = 1e-4


class _Objective(NamedTuple):
    start_counts: np.ndarray  # [S + 1]
    discount: float
    horizon: int


class _Evaluation(NamedTuple):
    value: float
    model_variance: float
    start_variance: float
    visits: np.ndarray  # each pair's expected share of the steps, [P]; less than 1 in sum by unknown states


def _sum_powers(apply: Callable[[np.ndarray], np.ndarray], term: np.ndarray, count: int) -> np.ndarray:
    """Return x + Mx + ... + M^(count−1)·x for a linear map M. A tail that is geometric is summed at once."""
    total = term.copy()
    for remaining in range(count - 1, 0, -1):
        previous, term = term, apply(term)
        if not term.any():
            break
        ratio = abs(term).sum() / abs(previous).sum()
        if abs(term - ratio * previous).sum() < _TOLERANCE / remaining * abs(term).sum():
            return total + term * (ratio ** np.arange(remaining)).sum()
        total += term
    return total


def _evaluate_on_model(counts: Counts, probabilities: np.ndarray, objective: _Objective) -> _Evaluation:
    """probabilities: the policy's, [S + 1, A]. A state with no transitions leads to a logged one."""
    row_count, action_count = counts.table.shape
    pair_states, pair_probabilities = counts.pairs // action_count, probabilities.ravel()[counts.pairs]
    selected = np.flatnonzero((pair_probabilities > 0)[counts.outcome_pairs] & ~counts.terminated)
    pairs, successors = counts.outcome_pairs[selected], counts.next_states[selected].astype(np.intp)
    states = pair_states[pairs]
    weights = (pair_probabilities / counts.pair_counts)[pairs] * counts.outcome_counts[selected]
    is_unknown, state_shares = ~counts.table.any(1), counts.table.sum(1) / counts.table.sum()

    def propagate_distribution(distribution: np.ndarray) -> np.ndarray:
        flow = np.bincount(successors, weights * distribution[states], row_count)
        return objective.discount * (flow + distribution[is_unknown].sum() * state_shares)

    def back_up_values(values: np.ndarray) -> np.ndarray:
        expectations = np.bincount(states, weights * values[successors], row_count)
        return objective.discount * (expectations + is_unknown * (state_shares @ values))

    start = objective.start_counts / objective.start_counts.sum()
    rewards = np.bincount(
        pair_states, pair_probabilities * counts.average_outcomes(counts.mean_rewards), row_count
    )
    values = _sum_powers(back_up_values, rewards, objective.horizon)
    occupancy = _sum_powers(propagate_distribution, start, objective.horizon)
    visits, value = occupancy[pair_states] * pair_probabilities, start @ values
    # The delta method: the error of each pair's mean target counts once for each expected visit.
    variances = counts.estimate_target_variances(objective.discount * values) / counts.pair_counts
    start_variance = start @ (values - value) ** 2 / objective.start_counts.sum()
    return _Evaluation(value, visits**2 @ variances, start_variance, visits / occupancy.sum())


def _get_logged_probabilities(table: np.ndarray) -> np.ndarray:
    return table / np.maximum(table.sum(1, keepdims=True), 1)


def _get_greedy_probabilities(actions: np.ndarray, table: np.ndarray) -> np.ndarray:
    """actions: [S]. The result has the shape of `table`, [S + 1, A]."""
    probabilities = np.zeros(table.shape)
    probabilities[np.arange(len(actions)), actions] = 1
    return probabilities


def estimate_on_model(
    log: FiniteLog, settings: Settings, actions: np.ndarray, fit_actions: Callable[[Counts], np.ndarray]
) -> Estimate | None:
    """`actions`, [S], is the policy of the whole log, and `fit_actions` returns that of some of its rows."""
    dataset, starts = log.dataset, find_episodes(log.dataset)
    if starts is None:
        quantity = f"discounted return (gamma {settings.gamma:g}) from the logged states"
        horizon = round(_DISCOUNTED_HORIZON_COUNT * compute_effective_horizon(settings.gamma))
        objective = _Objective(log.counts.table.sum(1), settings.gamma, horizon)
        logged = _evaluate_on_model(log.counts, _get_logged_probabilities(log.counts.table), objective)
        behavior = Interval.from_variance(logged.value, logged.model_variance + logged.start_variance)
    else:
        horizon, behavior = measure_logged_return(dataset, starts, settings.max_episode_steps)
        quantity = f"return of an episode of at most {horizon:,} step{'s' * (horizon > 1)}"
        objective = _Objective(np.bincount(log.states[starts], minlength=log.state_count + 1), 1.0, horizon)

    half = log.sum_rows(assign_groups(dataset, settings.seed) % 2 == 0)
    if not 0 < half.counts.sum() < log.counts.table.sum():
        return None
    evaluations, supports = [], []
    for trains_on_half in (True, False):
        counts = log.select_counts(half, trains_on_half, not trains_on_half)
        probabilities = _get_greedy_probabilities(fit_actions(counts), counts.table)
        is_unknown, is_held_out = ~counts.table.any(1), (log.counts.table > counts.table).ravel()
        probabilities[is_unknown] = _get_logged_probabilities(log.counts.table[is_unknown])
        del counts
        # Only a pair that the held-out half lacks is evaluated on the training half.
        is_lacking = ~is_held_out[log.counts.pairs]
        counts = log.select_counts(half, *((is_lacking, True) if trains_on_half else (True, is_lacking)))
        evaluations.append(_evaluate_on_model(counts, probabilities, objective))
        is_supported = is_held_out[counts.pairs] & ~is_unknown[counts.pairs // log.action_count]
        supports.append(evaluations[-1].visits @ is_supported)
        del counts

    value, model_variance, start_variance = np.mean([each[:3] for each in evaluations], 0)
    policy = Interval.from_variance(value, model_variance / 2 + start_variance)
    # Half the rows give a worse policy than all of them, and its own rows overrate the final policy,
    # so the interval spans both estimates' own.
    in_sample = _evaluate_on_model(
        log.counts, _get_greedy_probabilities(actions, log.counts.table), objective
    )
    optimistic = Interval.from_variance(in_sample.value, in_sample.model_variance + in_sample.start_variance)
    policy = policy._replace(low=min(policy.low, optimistic.low), high=max(policy.high, optimistic.high))
    return Estimate(quantity, policy, behavior, float(np.mean(supports)))
