"""A finite log, and the counted model of any subset of its rows."""

from typing import NamedTuple

import numpy as np
import torch

from qtorch.agents.tabular.counted_model import CountedModel, Dynamics
from qtorch.kernels.discretizer import Discretizer, StateIndexer, compute_states
from qtorch.logs.dataset import Dataset
from qtorch.logs.table import factorize

_PRIOR_SAMPLE_COUNT = 2  # the weight of the pooled variance in each pair's own


class Counts(NamedTuple):
    """P logged pairs and their E outcomes. The tables have S + 1 rows: the last is for unknown successors."""

    table: np.ndarray  # each pair's transitions, [S + 1, A]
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


class OutcomeSums(NamedTuple):
    """Some rows' statistics for each of a log's E outcomes. A deviation is from the outcome's mean reward."""

    counts: np.ndarray
    deviations: np.ndarray
    square_deviations: np.ndarray


class FiniteLog:
    """A dataset whose states are indices: its own, or those of their bins."""

    def __init__(self, dataset: Dataset, indexer: StateIndexer | Discretizer) -> None:
        self.dataset, self.state_count, self.action_count = dataset, indexer.state_count, dataset.actions.size
        self.states, next_states = (
            compute_states(indexer, torch.from_numpy(each)).numpy()
            for each in (dataset.observation, dataset.next_observation)
        )
        keys = self.states.astype(np.int64) * self.action_count + dataset.action
        self.logged_pairs = self._tabulate_pairs(keys)  # with the rows that have no successor
        keys *= self.state_count + 2  # those of a CountedModel with S + 1 states
        keys += np.where(dataset.terminated, self.state_count + 1, next_states)
        self._rows = slice(None) if dataset.is_transition.all() else dataset.is_transition
        self._keys, self._outcomes = factorize(keys[self._rows])
        del keys
        rewards, counts = dataset.reward[self._rows], np.bincount(self._outcomes).astype(np.int32)
        self._mean_rewards = np.bincount(self._outcomes, rewards) / counts
        square_deviations = np.bincount(self._outcomes, (rewards - self._mean_rewards[self._outcomes]) ** 2)
        self._totals = OutcomeSums(counts, np.zeros(len(counts)), square_deviations)
        self.counts = self._create_counts(self._keys, counts, self._mean_rewards, square_deviations)

    def _tabulate_pairs(self, pairs: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """Return [S + 1, A]."""
        cell_count = (self.state_count + 1) * self.action_count
        return np.bincount(pairs, counts, cell_count).astype(np.int64).reshape(-1, self.action_count)

    def _create_counts(
        self, keys: np.ndarray, counts: np.ndarray, mean_rewards: np.ndarray, square_sums: np.ndarray
    ) -> Counts:
        pairs = keys // (self.state_count + 2)
        next_states = (keys - pairs * (self.state_count + 2)).astype(np.int32)
        table = self._tabulate_pairs(pairs, counts)
        return Counts(
            table, np.flatnonzero(table), ((table > 0).cumsum() - 1)[pairs], counts,
            np.minimum(next_states, self.state_count), next_states > self.state_count, mean_rewards,
            square_sums,
        )  # fmt: skip

    def sum_rows(self, rows: np.ndarray) -> OutcomeSums:
        """rows: a mask, [N]."""
        outcomes, size = self._outcomes[rows[self._rows]], len(self._keys)
        deviations = self.dataset.reward[rows & self.dataset.is_transition] - self._mean_rewards[outcomes]
        counts = np.bincount(outcomes, minlength=size).astype(np.int32)
        return OutcomeSums(counts, *(np.bincount(outcomes, x, size) for x in (deviations, deviations**2)))

    def select_counts(
        self, sums: OutcomeSums, inside: np.ndarray | bool, outside: np.ndarray | bool
    ) -> Counts:
        """Count the rows of `sums` for the pairs in `inside`, [P], and the other rows for `outside`."""
        uses_inside, uses_outside = (
            np.broadcast_to(mask, len(self.counts.pairs))[self.counts.outcome_pairs]
            for mask in (inside, outside)
        )
        sign = uses_inside.astype(np.int8) - uses_outside
        used = np.flatnonzero(uses_outside * self._totals.counts + sign * sums.counts)
        uses_outside, sign = uses_outside[used], sign[used]
        counts, deviations, squares = (
            uses_outside * total[used] + sign * part[used]
            for total, part in zip(self._totals, sums, strict=True)
        )
        squares = (squares - deviations**2 / counts).clip(min=0) * (counts > 1)
        return self._create_counts(
            self._keys[used], counts, self._mean_rewards[used] + deviations / counts, squares
        )
