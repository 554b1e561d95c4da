"""Pessimistic Q-iteration on a counted model (compare Rashidinejad et al. 2021 and Laroche et al. 2019)."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.counted_model import Dynamics, run_sweeps
from qtorch.config.schema import Settings
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.targets import best_value
from qtorch.offline.counts import Counts
from qtorch.offline.defaults import compute_effective_horizon
from qtorch.offline.shrinkage import shrink_values

# An action is rare if it has under RARE_COUNT transitions, and another in its state RARE_RATIO times as many.
RARE_COUNT, RARE_RATIO = 5, 10
_STANDARD_ERROR_COUNT = 1.5
_UNDISCOUNTED_STEP_COST = 1e-6  # relative to the largest reward
_SWEEPS_PER_CHECK = 6  # a multiple of the period of short cycles
_FINE_TOLERANCE, _COARSE_TOLERANCE = 1e-7, 1e-4  # relative to each Q-value
_MIN_FUSED_OUTCOME_COUNT = 2**16  # a smaller model is solved before the kernel would be compiled


class PessimisticModel(NamedTuple):
    """The problem that every agent solves on a finite log."""

    counts: Counts
    masks: np.ndarray  # the actions that a policy may select, [S + 1, A]
    penalties: np.ndarray  # subtracted from each pair's reward, [P]
    unknown_value: float  # of a state that has no transitions
    q: Tensor  # its solution, [S + 1, A]


def find_rare_pairs(table: np.ndarray, pessimism: float) -> np.ndarray:
    """table: the counts of pairs, [S, A]."""
    return (
        (table > 0) & (table < RARE_COUNT * pessimism) & (RARE_RATIO * table <= table.max(1, keepdims=True))
    )


def _compute_unknown_value(counts: Counts, rewards: np.ndarray, masks: np.ndarray, gamma: float) -> float:
    """Return a lower bound on the logged states' values: that of the lowest best reward, forever."""
    table = np.full(masks.shape, -np.inf)
    table.ravel()[counts.pairs] = rewards
    best_rewards = np.where(masks, table, -np.inf).max(1)[counts.table.any(1)]
    return min(0.0, float(best_rewards.min())) * (
        1 / (1 - gamma) if gamma < 1 else compute_effective_horizon(1)
    )


def _iterate_to_convergence(
    dynamics: Dynamics, q: Tensor, masks: Tensor, rewards: np.ndarray, settings: Settings, tolerance: float
) -> None:
    """Run Q-iteration on `q` in place. Once its changes decay geometrically, add all the remaining ones."""
    is_large = dynamics.outcome_pairs.numel() >= _MIN_FUSED_OUTCOME_COUNT
    backend = create_backend(replace(settings, device="cpu", backend="fused" if is_large else "eager"))
    gamma, pairs = settings.gamma, dynamics.pairs[0]
    if gamma == 1:  # the fixed point is not unique: a loop with no reward keeps any initial value
        q.view(-1)[pairs] = 0
    terms = torch.from_numpy(rewards)[None], q.new_full((1, len(pairs)), gamma)
    values = q.view(-1)[pairs]
    magnitudes, previous_change = values.abs(), None
    for _ in range(int(30 * compute_effective_horizon(gamma)) // _SWEEPS_PER_CHECK + 10):
        run_sweeps(backend, dynamics, q, masks, _SWEEPS_PER_CHECK, *terms)
        change = q.view(-1)[pairs] - values
        values += change
        magnitudes = torch.maximum(magnitudes, values.abs())
        if (change.abs() <= tolerance * magnitudes).all():
            return
        if previous_change is not None:
            ratio = float(change @ previous_change / (previous_change @ previous_change))
            error = (change - ratio * previous_change).abs()
            if (
                0 < ratio < 1 - 1e-6
                and (error <= 0.1 * (1 - ratio) * change.abs() + 1e-14 * magnitudes).all()
            ):
                values += change * (ratio / (1 - ratio))
                q.view(-1)[pairs], previous_change = values, None
                continue
        previous_change = change


def solve_pessimistically(counts: Counts, settings: Settings, is_final: bool) -> PessimisticModel:
    pessimism, gamma, table = settings.pessimism or 0.0, settings.gamma, counts.table
    masks = (table > 0) & ~find_rare_pairs(table, pessimism)
    unknown_states = np.flatnonzero(~masks.any(1))
    logged = counts.logged_pairs[unknown_states]
    masks[unknown_states, np.where(logged.any(1), logged.argmax(1), table.sum(0).argmax())] = True

    rewards, mask_tensor = counts.average_outcomes(counts.mean_rewards), torch.from_numpy(masks)
    unknown_value = _compute_unknown_value(counts, rewards, masks, gamma)
    dynamics, q = counts.estimate_dynamics(), torch.zeros(masks.shape, dtype=torch.float64)
    q[unknown_states] = unknown_value
    _iterate_to_convergence(dynamics, q, mask_tensor, rewards, settings, _COARSE_TOLERANCE)

    penalties = np.zeros_like(rewards)
    if pessimism:
        values = q.view(-1).numpy()[counts.pairs]
        variances = counts.estimate_target_variances(gamma * best_value(q, mask_tensor).numpy())
        variances /= counts.pair_counts
        means = shrink_values(counts, values, rewards, variances)
        # The margin is relative to the state's most logged action. An absolute one would be a cost on every
        # step, and make ending the episode attractive.
        errors = np.zeros(masks.shape)
        errors.ravel()[counts.pairs] = np.sqrt(variances)
        errors -= np.take_along_axis(errors, table.argmax(1)[:, None], 1)
        margins = pessimism * _STANDARD_ERROR_COUNT * errors.ravel()[counts.pairs].clip(min=0)
        # A value is never raised: a bonus would be collected forever in a loop.
        penalties = (values - means + margins).clip(min=0)
    if gamma == 1:  # otherwise a loop with no reward ties with progress
        penalties += _UNDISCOUNTED_STEP_COST * abs(rewards).max()
    tolerance = _FINE_TOLERANCE if is_final else _COARSE_TOLERANCE
    _iterate_to_convergence(dynamics, q, mask_tensor, rewards - penalties, settings, tolerance)
    return PessimisticModel(counts, masks, penalties, unknown_value, q)
