"""The first learner's training steps on the Gymnasium backend, as evidence for the diagnosis."""

from typing import Any

import numpy as np
import torch

from qtorch.spaces import Observations
from qtorch.types import VectorEnv

_MAX_STEPS, _MAX_BYTES, _MAX_COLUMNS = 2**18, 2**25, 128
_QUERY_COUNT, _REFERENCE_COUNT, _NEIGHBOR_COUNT, _BUCKET_COUNT, _MAX_LAG = 512, 4096, 32, 16, 3


class Trajectories:
    """T steps, ordered by environment and then by time. Each attribute is [T], or [T, D] for observations."""

    def __init__(self, records: np.ndarray) -> None:
        """records: for each vector step, the fields of `RecordingEnv`, each [N] or [N, D]."""
        self.action, self.reward, self.terminated, self.done, *observation = (
            np.concatenate(records[name].swapaxes(0, 1)) for name in records.dtype.names or ()
        )
        self.observation = observation[0] if observation else None
        self.is_first = np.roll(self.done, 1)
        self.is_first[:: len(records)] = True
        self.episode = self.is_first.cumsum() - 1
        self.time = np.arange(len(self.done)) - np.flatnonzero(self.is_first)[self.episode]

    def compute_returns(self, gamma: float = 1) -> np.ndarray:
        """Return the discounted return of each episode that ended, [E]."""
        discounts = gamma ** np.arange(self.time.max() + 1)
        return np.bincount(self.episode, self.reward * discounts[self.time])[self.episode[self.done]]

    def find_hidden_time_limit(self) -> int:
        """Return the step at which all episodes terminate, in states where others continue; or else 0."""
        lengths, states = self.time[self.done] + 1, self.observation
        if states is None or states.ndim > 1 or len(lengths) < 2 or not 10 <= lengths.min() == lengths.max():
            return 0
        is_hidden = self.terminated[self.done] & np.isin(states[self.done], states[~self.done])
        return int(lengths[0]) if is_hidden.mean() > 0.5 else 0

    def measure_history_gain(self, space: Observations) -> float:
        """Return the largest fraction of a prediction error that knowing the episode's history removes.

        The reward, and each column's change, are predicted from another step with the same action and a near
        observation: any such step, or the one with the most similar history. If the observation is Markov,
        the second is no better. A gain that is small beside the variance, or not significant, counts as 0.
        """
        if self.observation is None or len(self.done) < 2 * _QUERY_COUNT:
            return 0
        x = self.observation  # [T, D] from here on
        x = np.stack(np.unravel_index(x, space.levels), 1) if space.finite else x
        generator, step_count = np.random.default_rng(0), len(x)
        # Half of the queries have the most unusual rewards, since a reward may be rare.
        order = generator.permutation(step_count)[: 16 * _REFERENCE_COUNT]
        ranked = order[np.argsort(-abs(self.reward - np.median(self.reward))[order], kind="stable")]
        queries = np.union1d(ranked[: _QUERY_COUNT // 2], order[-_QUERY_COUNT // 2 :])
        references, scale = order[:_REFERENCE_COUNT], x[order].std(0, dtype=float) + 1e-30
        first, second = (torch.from_numpy((x[each] - x[0]) / scale) for each in (queries, references))
        distances = torch.cdist(first, second).numpy() + 1e-3 * generator.random((len(first), len(second)))
        has_next = ~np.roll(self.is_first, -1)
        kind = 2 * self.action + has_next  # only steps of one kind are comparable
        distances += 1e3 * ((queries[:, None] == references) | (kind[queries, None] != kind[references]))
        closest = distances.argpartition(_NEIGHBOR_COUNT)[:, :_NEIGHBOR_COUNT]
        ranks = np.take_along_axis(distances, closest, 1).argsort()
        neighbors = references[np.take_along_axis(closest, ranks, 1)]
        steps = np.concatenate([queries[:, None], neighbors], 1)  # [Q, 1 + K]

        changes = (x[(steps + 1) % step_count] - x[steps]) * has_next[steps, None]
        targets = np.concatenate([self.reward[steps, None], changes], 2, dtype=float)
        errors, variance = (targets[:, 1:] - targets[:, :1]) ** 2, targets[:, 0].var(0)  # [Q, K, 1 + D]
        plain = np.where(errors[:, 0].sum(0) < errors.mean(1).sum(0), errors[:, 0], errors.mean(1))

        # The histories: what was visited, or the sum of the observations; the first one; and recent steps.
        features = np.eye(_BUCKET_COUNT, dtype=bool)[self.observation % _BUCKET_COUNT] if space.finite else x
        starts, totals = (
            steps - self.time[steps],
            features.cumsum(0, dtype=np.int32 if space.finite else float),
        )
        totals = totals[steps] - totals[starts]
        lagged = [np.maximum(steps - lag, starts) for lag in range(1, 1 + _MAX_LAG)]
        histories = [np.sign(totals) if space.finite else totals / scale, x[starts] / scale]
        histories += [(x[each] - x[steps]) / scale for each in lagged]
        gains = [0.0]
        for history in [*histories, *(self.action[each, None] for each in lagged)]:
            nearest = ((history[:, 1:] - history[:, :1]) ** 2).sum(2).argmin(1)
            savings = plain - errors[np.arange(len(errors)), nearest]
            is_clear = savings.mean(0) > np.maximum(4 * savings.std(0) / len(savings) ** 0.5, 0.2 * variance)
            gains += (savings.mean(0)[is_clear] / plain.mean(0)[is_clear]).tolist()
        return max(gains)


class RecordingEnv:
    """A vector environment on the CPU that keeps the first steps of its first learner."""

    def __init__(self, env: VectorEnv) -> None:
        self._env, self._log, buffers = env, bytearray(), env.buffers
        tensors = [buffers.action, buffers.reward, buffers.terminated, buffers.done]
        tensors += [buffers.previous_observation] * (buffers.observation[0, 0].numel() <= _MAX_COLUMNS)
        self._views = [tensor[0].numpy().data for tensor in tensors]
        self._dtype = np.dtype([("", view.format, view.shape) for view in self._views])
        self._capacity = min(_MAX_BYTES, self._dtype.itemsize * _MAX_STEPS // buffers.action.shape[1])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step_on_host(self, enabled: Any = None) -> None:
        self._env.step_on_host(enabled)
        if len(self._log) < self._capacity:
            self._log += b"".join(self._views)

    def get_trajectories(self) -> Trajectories | None:
        return Trajectories(np.frombuffer(self._log, self._dtype)) if self._log else None
