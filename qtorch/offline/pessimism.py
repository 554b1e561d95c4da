"""Pessimistic Q-iteration on a log's counts (compare Rashidinejad et al. 2021 and Laroche et al. 2019)."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from qtorch.config.schema import Settings
from qtorch.logs.dataset import Dataset
from qtorch.offline.defaults import compute_effective_horizon
from qtorch.offline.evaluation import LinearMap, create_sparse_map

_PRIOR_SAMPLE_COUNT = 2  # the weight of the pooled variance in each pair's own
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 40, 512  # fewer cannot determine the prior, and the cost is cubic
_OWN_VARIANCES, _SHARED_VARIANCES = (1e-5, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1), (0.01, 0.1, 1, 10)
_LENGTH_SCALE = 2.0
_RARE_COUNT, _RARE_RATIO = 5, 10  # a rare action has under 5 transitions, and another has 10 times as many
_STANDARD_ERROR_COUNT = 1.5
_UNDISCOUNTED_STEP_COST = 1e-6  # relative to the largest reward
_SWEEPS_PER_CHECK = 6  # a multiple of the period of short cycles


class PessimisticModel(NamedTuple):
    """The problem that every agent solves on a finite log. Tables are [S + 1, A]; the last row is empty."""

    counts: np.ndarray  # of transitions
    masks: np.ndarray  # the actions that a policy may select
    rewards: np.ndarray  # penalized; a successor with no transitions terminates, and its value is included
    logged_rewards: np.ndarray  # the plain means
    q: np.ndarray
    coverage: dict[str, Any]  # entries of result.json


def _shrink_values(
    counts: np.ndarray, values: np.ndarray, rewards: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return what a Gaussian process subtracts from `values`, whose errors have `variances`. Each is [P].

    Two states, or two actions, are similar if their successors have similar mean values, so the labels play
    no part. The marginal likelihood selects the prior's variances: without such structure, nothing is shrunk.
    """
    if not (_MIN_PAIR_COUNT <= len(values) <= _MAX_PAIR_COUNT and variances.all() and values.std() > 0):
        return np.zeros_like(values)
    weights, main_effects, distances = counts[counts > 0], *np.zeros((2, len(values), len(values)))
    for group in counts.nonzero():  # each pair's state, and then its action
        means = np.bincount(group, weights * (values - rewards))[group] / np.bincount(group, weights)[group]
        main_effects += group[:, None] == group
        if means.std() > 1e-9 * abs(means).max():
            distances += ((means[:, None] - means) / (_LENGTH_SCALE * means.std())) ** 2
    similarities, targets = np.exp(-distances / 2), torch.from_numpy(values - values.mean())

    def fit_prior(own_variance: float, shared_variance: float) -> tuple[float, float, np.ndarray]:
        prior = main_effects + shared_variance * similarities + own_variance * np.eye(len(values))
        factor = torch.linalg.cholesky(torch.from_numpy(values.var() * prior + np.diag(variances)))
        solution = torch.cholesky_solve(targets[:, None], factor)[:, 0]
        return float(factor.diagonal().log().sum() + targets @ solution / 2), own_variance, solution.numpy()

    fits = (fit_prior(*each) for each in product(_OWN_VARIANCES, _SHARED_VARIANCES))
    _, own_variance, solution = min(fits, key=lambda fit: fit[0])  # the negative log likelihood
    # With a large variance of their own, similar pairs say little that a pair's rows do not.
    return variances * solution * (own_variance * values.var() <= np.median(variances))


def _iterate_values(expect: LinearMap, rewards: np.ndarray, gamma: float, tolerance: float) -> np.ndarray:
    """Return V, [S], within a relative `tolerance`. rewards: [S, A], with −inf for a masked action."""
    table = torch.from_numpy(rewards)
    values, change, magnitudes = table.new_zeros(3, len(table))
    for _ in range(int(30 * compute_effective_horizon(gamma)) // _SWEEPS_PER_CHECK + 10):
        previous_values, previous_change = values, change
        for _ in range(_SWEEPS_PER_CHECK):
            values = expect(values).view_as(table).add_(table).amax(1)
        change, magnitudes = values - previous_values, magnitudes.maximum(values.abs())
        if (change.abs() <= tolerance * magnitudes).all():
            break
        # Once the changes decay geometrically, add all the remaining ones.
        ratio = float(change @ previous_change / (previous_change @ previous_change))
        errors = (change - ratio * previous_change).abs()
        if 0 < ratio < 1 - 1e-6 and (errors <= 0.1 * (1 - ratio) * change.abs() + 1e-14 * magnitudes).all():
            values, change = values + change * (ratio / (1 - ratio)), torch.zeros_like(change)
    return values.numpy()


def solve_log(log: Dataset, rows: np.ndarray, settings: Settings) -> PessimisticModel:
    """`log` has finite states, and `rows` is a mask, [N]."""
    pessimism, gamma, state_count = settings.pessimism or 0.0, settings.gamma, log.observations.size
    pairs, shape = log.observation.astype(np.int64) * log.actions.size + log.action, (state_count + 1, -1)

    def sum_by_pair(pairs: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(pairs, values, (state_count + 1) * log.actions.size).reshape(shape)

    logged_counts, rows = sum_by_pair(pairs[rows]), rows & log.is_transition
    pairs, rewards, terminated = pairs[rows], log.reward[rows], log.terminated[rows]
    counts, next_states = sum_by_pair(pairs), np.where(terminated, state_count, log.next_observation[rows])
    is_logged, is_unknown, sizes = counts > 0, ~counts.any(1), counts.clip(min=1)
    is_rare = (counts < _RARE_COUNT * pessimism) & (_RARE_RATIO * counts <= counts.max(1, keepdims=True))
    masks = is_logged & ~is_rare
    fallback_actions = np.where(logged_counts.any(1), logged_counts.argmax(1), counts.sum(0).argmax())
    masks[is_unknown, fallback_actions[is_unknown]] = True

    # A state with no transitions is worth a lower bound on the others: the lowest best reward, forever.
    logged_rewards = sum_by_pair(pairs, rewards) / sizes
    lowest_reward = np.where(masks, logged_rewards, -np.inf).max(1).min()
    unknown_value = lowest_reward * (1 / (1 - gamma) if gamma < 1 else compute_effective_horizon(1))
    has_unknown_successor = is_unknown[next_states] & ~terminated
    rewards[has_unknown_successor] += gamma * unknown_value
    mean_rewards = sum_by_pair(pairs, rewards) / sizes
    expect = create_sparse_map(pairs, next_states, (gamma / sizes).ravel()[pairs], counts.size, len(counts))

    def solve(rewards: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        values = _iterate_values(expect, np.where(masks, rewards, -np.inf), gamma, tolerance)
        return values, rewards + expect(torch.from_numpy(values)).numpy().reshape(shape)

    # Without a step cost, a loop with no reward would tie with progress.
    penalties = is_logged * (gamma == 1) * _UNDISCOUNTED_STEP_COST * abs(mean_rewards).max()
    if pessimism:
        values, q = solve(mean_rewards, tolerance=1e-4)
        square_sums = sum_by_pair(pairs, (rewards + gamma * values[next_states] - q.ravel()[pairs]) ** 2)
        # A few samples say little about their own variance, so it is shrunk toward that of all pairs.
        square_sums += _PRIOR_SAMPLE_COUNT * square_sums.sum() / max(1, (sizes - 1).sum())
        variances = square_sums / (sizes - 1 + _PRIOR_SAMPLE_COUNT) / sizes
        # The margin is relative to the state's most logged action. An absolute one would be a cost on every
        # step, and make ending the episode attractive.
        errors = np.sqrt(variances) - np.sqrt(np.take_along_axis(variances, counts.argmax(1)[:, None], 1))
        margins = pessimism * _STANDARD_ERROR_COUNT * errors[is_logged].clip(min=0)
        margins += _shrink_values(counts, q[is_logged], mean_rewards[is_logged], variances[is_logged])
        penalties[is_logged] += margins.clip(min=0)  # a bonus would be collected forever in a loop
    q = solve(mean_rewards - penalties, tolerance=1e-7)[1]
    q[is_unknown] = unknown_value
    coverage = {
        "states": int(logged_counts.any(1).sum()),
        "coverage": float(is_logged[logged_counts.any(1)].mean()),
        "logged_pairs": int(is_logged.sum()),
        "rare_pairs": int((is_logged & is_rare).sum()),
        "unknown_successors": int(has_unknown_successor.sum()),
    }
    return PessimisticModel(counts, masks, mean_rewards - penalties, logged_rewards, q, coverage)
