"""Pessimistic Q-iteration on a log's counts (compare Rashidinejad et al. 2021 and Laroche et al. 2019)."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.model_based import CountedModel, Dynamics, run_sweeps
from qtorch.config.schema import Settings
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.discretizer import Discretizer, StateIndexer, compute_states
from qtorch.kernels.targets import best_value
from qtorch.logs.dataset import Dataset
from qtorch.logs.table import factorize
from qtorch.offline.defaults import compute_effective_horizon

_PRIOR_SAMPLE_COUNT = 2  # the weight of the pooled variance in each pair's own
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 40, 512  # fewer cannot determine the prior, and the cost is cubic
# The candidates for each hyperparameter. The variances are relative to that of all Q-values.
_GRID = {
    "own_variance": (1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0),
    "shared_variance": (1e-3, 1e-2, 0.1, 1.0, 10.0),
    "length_scale": (1.0, 2.0, 4.0),
}
# An action is rare if it has under RARE_COUNT transitions, and another in its state RARE_RATIO times as many.
RARE_COUNT, RARE_RATIO = 5, 10
_STANDARD_ERROR_COUNT = 1.5
_UNDISCOUNTED_STEP_COST = 1e-6  # relative to the largest reward
_SWEEPS_PER_CHECK = 6  # a multiple of the period of short cycles
_FINE_TOLERANCE, _COARSE_TOLERANCE = 1e-7, 1e-4  # relative to each Q-value
_MIN_FUSED_OUTCOME_COUNT = 2**16  # a smaller model is solved before the kernel would be compiled


class Counts(NamedTuple):
    """P logged pairs and their E outcomes. The tables have S + 1 rows: the last is for unknown successors."""

    table: np.ndarray  # each pair's transitions, [S + 1, A]
    logged_pairs: np.ndarray  # the same, and the rows that have no successor
    pairs: np.ndarray  # flat indices into `table`, [P]
    outcome_pairs: np.ndarray  # indices into `pairs`, [E]
    outcome_counts: np.ndarray  # [E]
    next_states: np.ndarray  # [E]; meaningless where `terminated`
    terminated: np.ndarray  # [E]
    mean_rewards: np.ndarray  # [E]
    reward_square_sums: np.ndarray  # of the deviations from `mean_rewards`, [E]

    @property
    def pair_counts(self) -> np.ndarray:
        return self.table.ravel()[self.pairs]

    def find_unknown_successors(self) -> np.ndarray:
        """Return which outcomes lead to a state with no transitions, [E]."""
        return ~self.terminated & ~self.table.any(1)[self.next_states]

    def estimate_dynamics(self) -> Dynamics:
        row_count = len(self.table)
        keys = self.pairs[self.outcome_pairs] * (row_count + 1) + np.where(
            self.terminated, row_count, self.next_states
        )
        arrays = {
            "keys": keys,
            "counts": self.outcome_counts,
            "reward_sums": self.outcome_counts * self.mean_rewards,
        }
        model = CountedModel(row_count, self.table.shape[1], torch.device("cpu"))
        model.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        return model.estimate_dynamics()

    def average_outcomes(self, values: np.ndarray) -> np.ndarray:
        """From [E] to each pair's mean, [P]."""
        return np.bincount(self.outcome_pairs, self.outcome_counts * values) / self.pair_counts

    def estimate_target_variances(self, next_values: np.ndarray) -> np.ndarray:
        """Return the variance of r + next_values[s′] for each pair, [P]. next_values: [S + 1].

        A few samples say little about their own variance, so it is shrunk toward that of all pairs.
        """
        targets = self.mean_rewards + np.where(self.terminated, 0, next_values[self.next_states])
        deviations = targets - self.average_outcomes(targets)[self.outcome_pairs]
        square_sums = np.bincount(
            self.outcome_pairs, self.outcome_counts * deviations**2 + self.reward_square_sums
        )
        degrees_of_freedom = self.pair_counts - 1
        pooled_variance = square_sums.sum() / max(1, degrees_of_freedom.sum())
        return (square_sums + _PRIOR_SAMPLE_COUNT * pooled_variance) / (
            degrees_of_freedom + _PRIOR_SAMPLE_COUNT
        )


def count_transitions(
    dataset: Dataset, indexer: StateIndexer | Discretizer, rows: np.ndarray | slice
) -> Counts:
    """Count the `rows` of the log, by the indices of their states or of their bins."""
    state_count, action_count, is_transition = (
        indexer.state_count,
        dataset.actions.size,
        dataset.is_transition[rows],
    )
    states, next_states = (
        compute_states(indexer, torch.from_numpy(each[rows])).numpy()
        for each in (dataset.observation, dataset.next_observation)
    )
    keys, cell_count = (
        states.astype(np.int64) * action_count + dataset.action[rows],
        (state_count + 1) * action_count,
    )
    logged_pairs = np.bincount(keys, minlength=cell_count).reshape(-1, action_count)
    keys *= state_count + 2  # those of a CountedModel with S + 1 states
    keys += np.where(dataset.terminated[rows], state_count + 1, next_states)
    del states, next_states
    keys, outcomes = factorize(keys[is_transition])
    rewards, counts = dataset.reward[rows][is_transition], np.bincount(outcomes).astype(np.int32)
    mean_rewards = np.bincount(outcomes, rewards) / counts
    square_sums = np.bincount(outcomes, (rewards - mean_rewards[outcomes]) ** 2)
    pairs, successors = np.divmod(keys, state_count + 2)
    table = np.bincount(pairs, counts, cell_count).astype(np.int64).reshape(-1, action_count)
    return Counts(
        table=table,
        logged_pairs=logged_pairs,
        pairs=np.flatnonzero(table),
        outcome_pairs=((table > 0).cumsum() - 1)[pairs],
        outcome_counts=counts,
        next_states=successors.clip(max=state_count).astype(np.int32),
        terminated=successors > state_count,
        mean_rewards=mean_rewards,
        reward_square_sums=square_sums,
    )


def _compute_square_distances(groups: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Tensor:
    """Return those between the standardized means of `values` in each pair's group, [P, P]."""
    means = np.bincount(groups, weights * values)[groups] / np.bincount(groups, weights)[groups]
    is_constant = means.std() <= 1e-9 * abs(means).max()
    coordinates = torch.from_numpy(np.zeros_like(means) if is_constant else means / means.std())
    return (coordinates[:, None] - coordinates).square()


def _shrink_values(
    counts: Counts, values: np.ndarray, rewards: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Return a Gaussian process's posterior means of `values`, whose errors have `variances`. Each is [P].

    Two states, or two actions, are similar if their successors have similar mean values, so the labels play
    no part. The marginal likelihood selects the prior's variances: without such structure, nothing is shrunk.
    """
    scale = values.std()
    if not (_MIN_PAIR_COUNT <= len(values) <= _MAX_PAIR_COUNT and variances.all() and scale > 0):
        return values
    groups = np.divmod(counts.pairs, counts.table.shape[1])  # states and actions
    main_effects = sum(torch.from_numpy(each[:, None] == each).double() for each in groups)
    distances = sum(_compute_square_distances(each, values - rewards, counts.pair_counts) for each in groups)
    targets, noise = (
        torch.from_numpy((values - values.mean()) / scale),
        torch.from_numpy(variances / scale**2),
    )

    def factorize_covariance(own_variance: float, shared_variance: float, length_scale: float) -> Tensor:
        similarities = torch.as_tensor(distances * (-0.5 / length_scale**2)).exp()
        return torch.linalg.cholesky(
            main_effects + shared_variance * similarities + (noise + own_variance).diag()
        )

    @cache
    def compute_negative_log_likelihood(**hyperparameters: float) -> float:
        factor = factorize_covariance(**hyperparameters)
        whitened = torch.linalg.solve_triangular(factor, targets[:, None], upper=False)
        return float(factor.diagonal().log().sum() + whitened.square().sum() / 2)

    best = {"own_variance": 1e-2, "shared_variance": 0.1, "length_scale": 2.0}
    for name in (*_GRID, "own_variance"):  # coordinate descent
        candidates = [best | {name: value} for value in _GRID[name]]
        best = min(candidates, key=lambda each: compute_negative_log_likelihood(**each))
    if best["own_variance"] > noise.median():  # similar pairs say little that a pair's own rows do not
        return values
    weights = torch.cholesky_solve(targets[:, None], factorize_covariance(**best))[:, 0]
    return values - scale * (noise * weights).numpy()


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
        means = _shrink_values(counts, values, rewards, variances)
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
