"""A sweep's results: statistics over seeds, as recommended by Agarwal et al. 2021, and their ranking."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.reporting.console import format_table
from qtorch.reporting.history import CountedPoint
from qtorch.sweeps.grid import Axes, Configuration, format_value
from qtorch.sweeps.jobs import COLUMNS, ShardResult
from qtorch.types import Curves

_Z_95 = 1.959964  # the 97.5th percentile of the standard normal distribution
_RESAMPLE_COUNT = 2000
_MAX_RESAMPLED_SCORES = 1000
CURVE_COLUMNS = ("tag", "step", "mean", "standard_deviation", "interval_low", "interval_high", "learners")
_RELATIVE_TIE_TOLERANCE = 1e-9


def compute_interquartile_mean(scores: np.ndarray) -> float:
    """Return the mean of scores, [L], without their lowest and highest quarters."""
    trim_count = len(scores) // 4
    return float(np.sort(scores)[trim_count : len(scores) - trim_count].mean())


def compute_margin_of_error(standard_deviation: np.ndarray, sample_count: int | np.ndarray) -> np.ndarray:
    """Return the half-width of the normal 95% interval of a mean, for curves that keep no samples.

    standard_deviation is that of the samples, without Bessel's correction; the result has its shape, and
    is NaN for a single sample.
    """
    return _Z_95 * standard_deviation / np.sqrt(np.where(sample_count > 1, sample_count - 1, np.nan))


def compute_bootstrap_interval(scores: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval of the mean of scores, [L]; NaN if L < 2."""
    if len(scores) < 2:
        return np.nan, np.nan
    if len(scores) <= _MAX_RESAMPLED_SCORES:
        means = np.random.default_rng(0).choice(scores, (_RESAMPLE_COUNT, len(scores))).mean(1)
        low, high = np.quantile(means, [0.025, 0.975])
        return float(low), float(high)
    # The Cornish-Fisher expansion gives the same percentiles in O(L), with a relative error of O(1 / L).
    mean, deviation = scores.mean(), scores.std()
    skewness = np.mean(((scores - mean) / (deviation or 1)) ** 3)
    center = mean + deviation * skewness * (_Z_95**2 - 1) / (6 * len(scores))
    margin = compute_margin_of_error(deviation, len(scores))
    low, high = np.clip([center - margin, center + margin], scores.min(), scores.max())
    return float(low), float(high)


def _pool_curves(curves: Sequence[list[CountedPoint]]) -> np.ndarray:
    """Combine shards' curves into rows of step, mean, standard deviation and learner count, [4, K]."""
    arrays = [np.array(points, dtype=float).T for points in curves]
    if len(arrays) == 1:
        return arrays[0]
    steps = max(arrays, key=lambda array: array[0, -1])[0]
    means, deviations, counts = (
        np.array([np.interp(steps, array[0], array[row]) for array in arrays]) for row in (1, 2, 3)
    )
    mean = np.average(means, 0, counts)
    deviation = np.sqrt(np.average(deviations**2 + (means - mean) ** 2, 0, counts))
    return np.array([steps, mean, deviation, counts.sum(0).round()])


class Outcome:
    """One configuration's results. Its statistics exclude the learners that failed."""

    def __init__(self, configuration: Configuration, results: Sequence[ShardResult]) -> None:
        self.configuration, self.varied, self.label = configuration, configuration.varied, configuration.label
        self._results = results or [ShardResult.from_error(1, configuration.error)]
        self.failures = [reason for result in self._results for reason in result.failures]
        self.values = np.concatenate([result.values for result in self._results])  # [L, len(COLUMNS)]
        finished = self.values[[not reason for reason in self.failures]]
        self.scores = finished[:, COLUMNS.index("score")]
        self.failed = len(self.failures) - len(finished)
        self.mean = self.interquartile_mean = self.exploring = np.nan
        if len(finished):
            self.mean = float(self.scores.mean())
            self.interquartile_mean = compute_interquartile_mean(self.scores)
            self.exploring = float(finished[:, COLUMNS.index("mean_exploring_return")].mean())

    @cached_property
    def interval(self) -> tuple[float, float]:
        return compute_bootstrap_interval(self.scores)

    @cached_property
    def curve_arrays(self) -> dict[str, np.ndarray]:
        """For each tag, rows of step, mean, standard deviation and learner count, [4, K].

        The count varies: exact evaluations before the last one score a sample of the learners.
        """
        tags = dict.fromkeys(tag for result in self._results for tag in result.curves)
        return {
            tag: _pool_curves([result.curves[tag] for result in self._results if tag in result.curves])
            for tag in tags
        }

    @cached_property
    def curves(self) -> Curves:
        return {
            tag: [(int(step), mean, deviation) for step, mean, deviation, _ in array.T.tolist()]
            for tag, array in self.curve_arrays.items()
        }


def rank_outcomes(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Sort by failure rate, then by mean score, then by mean exploring return.

    Means that differ only by rounding error, relative to the scores' magnitude, are equal.
    """

    def get_sort_key(outcome: Outcome, mean: float) -> tuple[float, ...]:
        failure_rate = outcome.failed / len(outcome.failures)
        return failure_rate, *np.nan_to_num([-mean, -outcome.exploring], nan=np.inf)

    keys, reference_mean = {}, np.nan
    for outcome in sorted(outcomes, key=lambda outcome: get_sort_key(outcome, outcome.mean)):
        tolerance = _RELATIVE_TIE_TOLERANCE * np.abs(outcome.scores).max(initial=0)
        if not abs(outcome.mean - reference_mean) <= tolerance:
            reference_mean = outcome.mean
        keys[outcome] = get_sort_key(outcome, reference_mean)
    return sorted(keys, key=keys.__getitem__)


def _format_number(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.4g}"


@dataclass
class Sweep:
    path: Path | None
    axes: Axes
    outcomes: list[Outcome]  # best first
    best_failure_reason: str = ""  # why the directory has no best/

    @property
    def axis_columns(self) -> list[str]:
        """The axes' names in CSV files: env.KEY is shortened to KEY unless another column has that name."""
        reserved = {*self.axes, *COLUMNS, "learner", "status", *CURVE_COLUMNS}
        short_names = {name: name.removeprefix("env.") for name in self.axes}
        return [name if short in reserved else short for name, short in short_names.items()]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of results.csv, one for each learner."""
        header, rows = [*self.axis_columns, "learner", *COLUMNS, "status"], []
        for outcome in self.outcomes:
            for learner, (values, reason) in enumerate(zip(outcome.values, outcome.failures, strict=True)):
                status = f"failed: {reason}" if reason else "ok"
                row = [*outcome.varied.values(), learner, *values.tolist(), status]
                rows.append(dict(zip(header, row, strict=True)))
        return rows

    def __str__(self) -> str:
        return self.format_outcomes(enumerate(self.outcomes, 1))

    def format_outcomes(self, ranked_outcomes: Iterable[tuple[int, Outcome]]) -> str:
        rows, failure_lines = [], []
        for rank, outcome in ranked_outcomes:
            interval = " to ".join(map(_format_number, outcome.interval)) if len(outcome.scores) > 1 else "-"
            means = map(_format_number, (outcome.mean, outcome.interquartile_mean))
            row = [rank, *map(format_value, outcome.varied.values()), len(outcome.scores)]
            rows.append([*row, *means, interval, _format_number(outcome.exploring)])
            if outcome.failed:
                count, reason = len(outcome.failures), next(filter(None, outcome.failures))
                failure_lines.append(f"{outcome.label}: {outcome.failed} of {count} failed: {reason}")
        header = ["rank", *self.axes, "seeds", "mean", "IQM", "95% interval of mean", "while exploring"]
        title = "Final greedy return (exact where the model is known):"
        return "\n".join([title, format_table(header, rows, left=1 + len(self.axes)), *failure_lines])
