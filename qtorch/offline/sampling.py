"""The independent episodes of a log, in random order. Copies of an episode become one weighted episode."""

from typing import NamedTuple

import numpy as np

from qtorch.kernels.random import derive_seed
from qtorch.logs.dataset import Dataset
from qtorch.logs.table import factorize
from qtorch.offline.episodes import Objective

MIN_EPISODE_COUNT = 8
_MAX_COPY_COUNT = 10  # of a single row; one that is more frequent is a common outcome
_MIN_DISTINCT_COUNT = 64  # of values that count as measurements


class Sample(NamedTuple):
    """Some whole episodes of a log. Each array is [N]."""

    rows: np.ndarray  # indices into the log
    episodes: np.ndarray  # numbered from 0 in random order
    steps: np.ndarray
    copy_counts: np.ndarray

    def count_episodes(self) -> int:
        """The count includes the copies."""
        return int(self.copy_counts[self.steps == 0].sum())

    def select(self, mask: np.ndarray) -> "Sample":
        return Sample._make(array[mask] for array in self)


def index_rows(*arrays: np.ndarray) -> np.ndarray:
    """Return the index of each row among the distinct rows, [N]. Each array is [N] or [N, D]."""
    return factorize((_hash_rows(*arrays) >> 1).astype(np.int64))[1]


def _hash_rows(*arrays: np.ndarray) -> np.ndarray:
    hashes = np.ones(len(arrays[0]), np.uint64)
    for column in (column for array in arrays for column in array.reshape(len(array), -1).T):
        hashes ^= column.astype(np.float64).view(np.uint64)
        for _ in range(2):
            hashes = (hashes ^ hashes >> 32) * 0x9E3779B97F4A7C15
    return hashes


def _find_originals(dataset: Dataset, sample: Sample) -> np.ndarray:
    """Return a key for each episode of `sample`, which only its copies share."""
    rows, starts = sample.rows, np.flatnonzero(sample.steps == 0)
    states = index_rows(dataset.observation[rows])
    pairs = index_rows(states, dataset.action[rows])
    transitions = index_rows(pairs, dataset.next_observation[rows], dataset.terminated[rows])
    outcomes = index_rows(transitions, dataset.reward[rows])
    contents = index_rows(np.add.reduceat(_hash_rows(outcomes, sample.steps), starts) >> 11)
    counts, outcome_count = np.bincount(contents), outcomes.max() + 1

    # Equal episodes are copies if they are too long to recur by chance, or if they hold measurements:
    # states that do not recur, or many rewards that the transitions do not determine.
    surprisals = np.log(np.bincount(states)[states] / np.bincount(outcomes)[outcomes])
    is_copy = np.add.reduceat(surprisals, starts) > np.log(100 * len(starts))
    is_random = outcome_count > 1.1 * (transitions.max() + 1)
    has_measured_rewards = is_random and outcome_count > 3 * (pairs.max() + 1)
    if (has_measured_rewards and len(np.unique(dataset.reward[rows])) > _MIN_DISTINCT_COUNT) or (
        not dataset.observations.finite and 2 * (states.max() + 1) > outcome_count
    ):
        is_copy |= counts[contents] <= _MAX_COPY_COUNT
    # If all the counts have a common factor, the whole log was repeated.
    factor = (
        np.gcd.reduce(counts) if len(counts) >= MIN_EPISODE_COUNT and outcome_count > pairs.max() + 1 else 1
    )
    ranks = np.empty_like(contents)
    ranks[np.argsort(contents, kind="stable")] = np.arange(len(contents))
    return np.where(is_copy, (counts.cumsum() - counts)[contents], ranks) // factor


def draw_sample(dataset: Dataset, objective: Objective, max_row_count: int, seed: int) -> Sample:
    """A log of more than `max_row_count` rows gives about that many, from random episodes."""
    generator, lengths = np.random.default_rng(derive_seed(seed, 7)), objective.lengths
    steps, max_length = objective.list_steps(), max_row_count // MIN_EPISODE_COUNT
    episode_count = max_row_count / np.minimum(lengths, max_length).mean()
    is_drawn = generator.permutation(len(lengths)) < episode_count
    rows = np.flatnonzero(np.repeat(is_drawn, lengths) & (steps < max_length))
    sample = Sample(rows, (steps[rows] == 0).cumsum() - 1, steps[rows], np.ones_like(rows))

    keys = _find_originals(dataset, sample)
    originals = np.unique(keys, return_index=True)[1]
    numbers = np.full(len(keys), -1)
    numbers[originals] = generator.permutation(len(originals))
    copy_counts = np.bincount(keys)[keys][sample.episodes]
    sample = sample._replace(episodes=numbers[sample.episodes], copy_counts=copy_counts)
    return sample.select(sample.episodes >= 0)
