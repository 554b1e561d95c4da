"""The episodes of a log: its time limit, and the return that the estimates measure."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qtorch.config.schema import Settings
from qtorch.logs.dataset import Dataset
from qtorch.offline.defaults import compute_effective_horizon

_MIN_EPISODE_COUNT = 10
_DISCOUNTED_HORIZON_COUNT = 8  # γ^t is below 4e-4 after this many effective horizons
_TIME_LIMIT_P_VALUE = 1e-4


class Objective(NamedTuple):
    """The expected sum of discount^t · reward over `horizon` steps from the first row of an episode."""

    description: str
    horizon: int
    discount: float
    lengths: np.ndarray  # of the episodes. In a log with too few, each row is an episode
    time_limit: int | None = None  # the length at which episodes were cut off, but logged as terminated
    logged_return: float | None = None
    logged_error: float = 0.0  # the standard error of `logged_return`

    def list_steps(self) -> np.ndarray:
        """Return each row's index in its episode, [N]."""
        return np.arange(self.lengths.sum()) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)


def create_objective(dataset: Dataset, settings: Settings) -> Objective:
    if dataset.is_episode_start is None or dataset.is_episode_start.sum() < _MIN_EPISODE_COUNT:
        description = f"discounted return (gamma {settings.gamma:g}) from the logged states"
        horizon = round(_DISCOUNTED_HORIZON_COUNT * compute_effective_horizon(settings.gamma))
        return Objective(description, horizon, settings.gamma, np.ones(len(dataset.action), np.int32))

    lengths = np.diff(np.flatnonzero(dataset.is_episode_start), append=len(dataset.action))
    # For each step: the episodes that end there, that terminate there, and that reach it.
    ended = np.bincount(lengths - 1)
    terminated = np.bincount(lengths - 1, dataset.terminated[lengths.cumsum() - 1])
    at_risk = ended[::-1].cumsum()[::-1]
    # The Kaplan-Meier probability that the log still observes a running episode at each step.
    observed = np.append(1, 1 - (ended - terminated)[:-1] / (at_risk - terminated)[:-1]).cumprod()
    horizon = min(int((observed >= 0.5).sum()), settings.max_episode_steps or len(ended))

    # Terminations at the last step are a time limit if the previous step's hazard does not explain them.
    hazard = (terminated[-2] + 1) / (at_risk[-2] + 2) if len(ended) > 1 else 1
    has_time_limit = terminated[-1] == ended[-1] and hazard ** ended[-1] < _TIME_LIMIT_P_VALUE
    description = f"return of an episode of at most {horizon:,} step{'s' * (horizon > 1)}"
    objective = Objective(description, horizon, 1.0, lengths, len(ended) if has_time_limit else None)
    weights = np.where(np.arange(len(ended)) < horizon, 1 / observed, 0)[objective.list_steps()]
    returns = np.add.reduceat(weights * dataset.reward, lengths.cumsum() - lengths)
    error = float(returns.std() / len(returns) ** 0.5)
    return objective._replace(logged_return=float(returns.mean()), logged_error=error)


def compute_return_bounds(dataset: Dataset, objective: Objective) -> tuple[float, float]:
    """Return the lowest and the highest return that the logged rewards can add up to."""
    step_count = float((objective.discount ** np.arange(objective.horizon)).sum())
    running, terminal = (
        [float(rewards.min()), float(rewards.max())] if len(rewards) else []
        for rewards in (dataset.reward[~dataset.terminated], dataset.reward[dataset.terminated])
    )
    returns = terminal + [(step_count - 1) * each + last for each in running for last in (each, *terminal)]
    return min(returns), max(returns)


def truncate_at_time_limit(dataset: Dataset, objective: Objective) -> Dataset:
    """Treat terminations by a time limit as truncations, since a policy would take them for random risks.

    They stay where the state shows that the time is up, and if they pay the episode's outcome.
    """
    if objective.time_limit is None:
        return dataset
    is_last = objective.list_steps() == objective.time_limit - 1
    square_deviations = (dataset.reward - dataset.reward[~is_last].mean()) ** 2
    if square_deviations[is_last].mean() > 4 * square_deviations[~is_last].mean():
        return dataset
    states, earlier = dataset.observation[is_last], dataset.observation[~is_last]
    is_last[is_last.copy()] = (
        np.isin(states, earlier)
        if dataset.observations.finite
        else ((earlier.min(0) <= states) & (states <= earlier.max(0))).all(1)
    )
    return replace(
        dataset, terminated=dataset.terminated & ~is_last, is_transition=dataset.is_transition & ~is_last
    )
