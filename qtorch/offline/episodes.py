"""The episodes of a log: the return that the estimates measure, the time limit, and which are copies."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.envs.memory import Memory
from qtorch.inference.policy import summarize_episodes
from qtorch.kernels.random import derive_seed
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import MAX_CATEGORY_COUNT
from qtorch.logs.table import factorize
from qtorch.offline.defaults import compute_effective_horizon

_MIN_EPISODE_COUNT = 10
_DISCOUNTED_HORIZON_COUNT = 8  # γ^t is below 4e-4 after this many effective horizons
_TIME_LIMIT_P_VALUE = 1e-4
_MAX_BOUND_COST = 10**7  # operations
_MIN_SAMPLE_EPISODES, _MIN_TRANSITION_COUNT = 8, 50  # for any estimate
_MAX_FINITE_SAMPLE_SIZE, _MAX_CONTINUOUS_SAMPLE_SIZE = 1_000_000, 100_000  # rows
_MAX_COPY_COUNT = 10  # of a single row; one that is more frequent is a common outcome


class Objective(NamedTuple):
    """The expected sum of discount^t · reward over `horizon` steps from the first row of an episode."""

    description: str
    horizon: int
    discount: float
    lengths: np.ndarray  # of the episodes. In a log with too few, each row is an episode
    time_limit: int | None = None  # the length at which episodes were cut off, but logged as terminated
    logged_return: float | None = None
    logged_error: float = 0.0  # the standard error of `logged_return`
    extra_steps: int = 0  # for the estimator, where all episodes terminate but its features blur the time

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
    horizon, limit = int((observed >= 0.5).sum()), settings.max_episode_steps
    if limit and 2 * (terminated[: limit - 1].sum() + ended[limit - 1 :].sum()) >= len(lengths):
        horizon = limit  # most episodes are complete, but a better policy's may be longer than any of them

    # Terminations at the last step are a time limit if the previous step's hazard does not explain them.
    hazard = (terminated[-2] + 1) / (at_risk[-2] + 2) if len(ended) > 1 else 1
    has_time_limit = terminated[-1] == ended[-1] and hazard ** ended[-1] < _TIME_LIMIT_P_VALUE
    horizon = min(horizon, limit or horizon, len(ended) if has_time_limit else horizon)
    description = f"return of an episode of at most {horizon:,} step{'s' * (horizon > 1)}"
    objective = Objective(description, horizon, 1.0, lengths, len(ended) if has_time_limit else None)
    weights = np.where(np.arange(len(ended)) < horizon, 1 / observed, 0)[objective.list_steps()]
    returns = np.add.reduceat(weights * dataset.reward, lengths.cumsum() - lengths)
    error = float(returns.std() / len(returns) ** 0.5)
    return objective._replace(logged_return=float(returns.mean()), logged_error=error)


def compute_return_bounds(dataset: Dataset, objective: Objective) -> list[float]:
    """Return the lowest and the highest return of a chain of logged rows. Many states count as one."""
    size, states, next_states = dataset.observations.size, dataset.observation, dataset.next_observation
    if not 0 < size**2 * objective.horizon <= _MAX_BOUND_COST:
        size, states, next_states = 1, *np.zeros((2, len(states)), np.int8)
    # The successor `size` is any state, and size + 1 is termination.
    next_states = np.where(dataset.terminated, size + 1, np.where(dataset.is_transition, next_states, size))
    bounds = []
    for sign in (-1, 1):
        rewards, values = np.full((size, size + 2), -np.inf), np.zeros(size)
        np.maximum.at(rewards.ravel(), states * (size + 2) + next_states, sign * dataset.reward)
        for _ in range(objective.horizon):
            values = (rewards + objective.discount * np.append(values, [values.max(), 0])).max(1)
        bounds.append(sign * float(values[states[objective.lengths.cumsum() - objective.lengths]].max()))
    return bounds


def resolve_time_limit(log: Dataset, objective: Objective) -> tuple[Dataset, Objective]:
    """Return the log in which a time limit truncates, since a policy would take it for a random risk.

    Its terminations stay if they pay the episode's outcome, and where the state shows that the time is up.
    If every last state shows that, they are ordinary terminations for the objective too.
    """
    if objective.time_limit is None:
        return log, objective
    is_last, is_finite = objective.list_steps() == objective.time_limit - 1, log.observations.finite
    states, earlier = log.observation[is_last], log.observation[~is_last]
    is_inside = (
        np.isin(states, earlier) if is_finite else states == states.clip(earlier.min(0), earlier.max(0))
    )
    if not (is_hidden := is_inside.reshape(len(states), -1).all(1)).any():
        extra_steps = objective.horizon * (objective.horizon == objective.time_limit)
        return log, objective._replace(time_limit=None, extra_steps=extra_steps)
    square_deviations = (log.reward - log.reward[~is_last].mean()) ** 2
    is_last[is_last.copy()] = is_hidden & (
        square_deviations[is_last].mean() <= 4 * square_deviations[~is_last].mean()
    )
    return replace(
        log, terminated=log.terminated & ~is_last, is_transition=log.is_transition & ~is_last
    ), objective


def summarize_log(log: Dataset) -> Dataset:
    """Return the log whose states are the summaries of `--memory`."""
    assert log.is_episode_start is not None
    memory, arrays = Memory(log.observations, log.actions.size), (log.observation, log.next_observation)
    states, successors, actions = map(torch.from_numpy, (*arrays, log.action.astype(np.int64)))
    summaries = summarize_episodes(memory, states, actions, log.is_episode_start)
    is_known = not log.observations.finite or log.next_observation < log.observations.size
    changes: Any = {"observations": memory.observations, "is_transition": log.is_transition & is_known}
    next_summaries = memory.advance(summaries, actions, successors)
    return replace(log, observation=summaries.numpy(), next_observation=next_summaries.numpy(), **changes)


class Sample(NamedTuple):
    """Some whole episodes of a log, without their copies. Each tensor is [N]."""

    rows: Tensor  # indices into the log
    episodes: Tensor  # numbered from 0 in random order
    steps: Tensor
    rewards: Tensor
    discounts: Tensor
    propensities: Tensor  # NaN if the log has none
    copy_counts: Tensor
    start_weights: Tensor  # 0 except in the first row of an episode
    inner_weights: Tensor  # of the rows that represent the steps before the last
    final_weights: Tensor  # of those that represent the last step

    def select(self, mask: Tensor) -> "Sample":
        return Sample._make(tensor[mask] for tensor in self)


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


def _find_originals(dataset: Dataset, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return a key for each episode in `rows`, which only its copies share."""
    states, starts = index_rows(dataset.observation[rows]), np.flatnonzero(steps == 0)
    pairs = index_rows(states, dataset.action[rows])
    transitions = index_rows(pairs, dataset.next_observation[rows], dataset.terminated[rows])
    outcomes = index_rows(transitions, dataset.reward[rows])
    contents = index_rows(np.add.reduceat(_hash_rows(outcomes, steps), starts) >> 11)
    counts, outcome_count = np.bincount(contents), outcomes.max() + 1

    # Equal episodes are copies if they are too long to recur by chance, or if they hold measurements:
    # states that do not recur, or many rewards that the transitions do not determine.
    surprisals = np.log(np.bincount(states)[states] / np.bincount(outcomes)[outcomes])
    is_copy = np.add.reduceat(surprisals, starts) > np.log(100 * len(starts))
    has_random_rewards = outcome_count > max(1.1 * (transitions.max() + 1), 3 * (pairs.max() + 1))
    has_measured_rewards = has_random_rewards and len(np.unique(dataset.reward[rows])) > MAX_CATEGORY_COUNT
    if has_measured_rewards or (not dataset.observations.finite and 2 * (states.max() + 1) > outcome_count):
        is_copy |= counts[contents] <= _MAX_COPY_COUNT
    # If all the counts have a common factor, the whole log was repeated.
    may_repeat = len(counts) >= _MIN_SAMPLE_EPISODES and outcome_count > pairs.max() + 1
    keys = np.where(is_copy, (counts.cumsum() - counts)[contents], contents.argsort(stable=True).argsort())
    return keys // np.gcd.reduce(counts) if may_repeat else keys


def draw_sample(dataset: Dataset, objective: Objective, settings: Settings) -> Sample:
    """Return the rows for the estimates. In a large log they are those of random episodes."""
    generator, lengths = np.random.default_rng(derive_seed(settings.seed, 7)), objective.lengths
    is_finite = dataset.observations.finite and not settings.memory
    size = _MAX_FINITE_SAMPLE_SIZE if is_finite else _MAX_CONTINUOUS_SAMPLE_SIZE
    steps, max_length = objective.list_steps(), size // _MIN_SAMPLE_EPISODES
    is_drawn = generator.permutation(len(lengths)) < size / np.minimum(lengths, max_length).mean()
    rows = np.flatnonzero(np.repeat(is_drawn, lengths) & (steps < max_length))
    keys, steps = _find_originals(dataset, rows, steps[rows]), steps[rows]
    originals, numbers = np.unique(keys, return_index=True)[1], np.full(len(keys), -1)
    numbers[originals], episodes = generator.permutation(len(originals)), (steps == 0).cumsum() - 1
    counts, is_limit = np.bincount(keys)[keys][episodes].astype(float), steps + 1 == objective.time_limit
    propensities = np.full(len(rows), np.nan) if dataset.propensity is None else dataset.propensity[rows]
    outcomes = dataset.reward[rows], objective.discount * ~dataset.terminated[rows], propensities
    weights = counts, counts * (steps == 0) / len(keys), counts * (dataset.is_transition[rows] & ~is_limit)
    final_weights = counts * (is_limit == (objective.horizon == objective.time_limit))
    sample = Sample._make(
        map(torch.from_numpy, (rows, numbers[episodes], steps, *outcomes, *weights, final_weights))
    )
    return sample.select(sample.episodes >= 0)


def split_rows(dataset: Dataset, sample: Sample) -> np.ndarray:
    """Return the rows of each fit, [F, N]: the odd and the even episodes, if they suffice, and all rows."""
    row_sets = np.zeros((3, len(dataset.action)), bool)
    row_sets[1 - sample.episodes.numpy() % 2, sample.rows.numpy()] = row_sets[2] = True
    is_large = (
        dataset.is_transition.sum() >= _MIN_TRANSITION_COUNT
        and sample.episodes.max() + 1 >= _MIN_SAMPLE_EPISODES
    )
    return row_sets if is_large and (row_sets & dataset.is_transition).any(1).all() else row_sets[2:]
