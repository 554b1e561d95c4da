"""What the value estimates share: their form, the log's episodes, and the split into folds."""

from typing import NamedTuple

import numpy as np

from qtorch.kernels.random import derive_seed
from qtorch.logs.dataset import Dataset

NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval
MIN_TRANSITION_COUNT = 50  # for any estimate
_MIN_EPISODE_COUNT = 10


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def from_variance(cls, value: float, variance: float, quantile: float = NORMAL_QUANTILE) -> "Interval":
        margin = quantile * variance**0.5
        return cls(float(value), float(value - margin), float(value + margin))


class Estimate(NamedTuple):
    quantity: str  # what both values measure, in words
    policy: Interval
    behavior: Interval
    support: float  # the share of the policy's steps for which the held-out rows have evidence


def find_episodes(dataset: Dataset) -> np.ndarray | None:
    """Return the first row of each episode, or None if the log does not have enough to resample."""
    if dataset.is_episode_start is None or dataset.is_episode_start.sum() < _MIN_EPISODE_COUNT:
        return None
    return np.flatnonzero(dataset.is_episode_start)


def assign_groups(dataset: Dataset, seed: int) -> np.ndarray:
    """Number the episodes, or if they are too few the rows, at random. Return each row's number, [N]."""
    generator, starts = np.random.default_rng(derive_seed(seed, 7)), find_episodes(dataset)
    if starts is None:
        return generator.permutation(np.arange(len(dataset.action), dtype=np.int32))
    numbers = generator.permutation(np.arange(len(starts), dtype=np.int32))
    return np.repeat(numbers, np.diff(starts, append=len(dataset.action)))


def measure_logged_return(
    dataset: Dataset, starts: np.ndarray, time_limit: int | None
) -> tuple[int, Interval]:
    """Return a horizon, and the mean return within it of the episodes that terminate or reach it."""
    lengths = np.diff(starts, append=len(dataset.action))
    terminated = dataset.terminated[starts + lengths - 1]
    horizon = int(lengths.max())
    if time_limit and np.mean(terminated | (lengths >= time_limit)) >= 0.5:
        horizon = time_limit
    elif terminated.mean() < 0.5:
        horizon = int(np.quantile(lengths[~terminated], 0.5, method="lower"))
    totals = np.append(0, dataset.reward.cumsum())
    returns = (totals[starts + np.minimum(lengths, horizon)] - totals[starts])[
        terminated | (lengths >= horizon)
    ]
    return horizon, Interval.from_variance(returns.mean(), returns.var(ddof=1) / len(returns))
