"""The counted model of a log with finite or binned states."""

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
