"""Bounds for bins that follow the observations that occur, since a declared `Box` is often far too wide."""

from contextlib import closing
from functools import lru_cache

import numpy as np
import torch

from qtorch.kernels.exploration import select_greedy_action
from qtorch.types import EnvRequest, EnvSpec

_HOLD_LEVEL_COUNT = 8
_TAIL_QUANTILES = (0.005, 0.05, 0.95, 0.995)
_FULL_TRUST_COVERAGE = 0.2  # at this fraction of the declared range, the margin is the observed range itself


@lru_cache(maxsize=1)  # a sweep plans every configuration
def sample_observations(env_spec: EnvSpec, request: EnvRequest, step_count: int) -> np.ndarray:
    """Return the observations of about `step_count` random steps, and of further resets, [B, D].

    An action is held for 1, 2, 4 and up to 128 steps on average, which reaches far more than a random walk.
    """
    generator, samples, env_count = torch.Generator().manual_seed(0), [], request.env_count
    with closing(env_spec.build(request)) as env:
        buffers = env.buffers
        preferences = torch.rand(env_count, buffers.action_count, generator=generator)
        for step in range(0, step_count, env_count):
            level = (torch.arange(env_count) + _HOLD_LEVEL_COUNT * step // step_count) % _HOLD_LEVEL_COUNT
            changes = torch.rand(env_count, 1, generator=generator) < 0.5 ** level[:, None]
            preferences = torch.rand(preferences.shape, generator=generator).where(changes, preferences)
            buffers.action.copy_(select_greedy_action(preferences, buffers.get_mask(None)))
            env.step_on_host()
            samples.append(buffers.next_observation[0].clone())
        for seed in range(1, 2 + len(samples) // 16):  # some values change only between episodes
            env.reset(seed)
            samples.append(buffers.observation[0].clone())
    return torch.cat(samples).double().numpy()


def fit_bounds(samples: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the range that bins should cover on an axis declared as [low, high]. samples: [B].

    A trained policy may go further than the samples. The margin for that grows with the length of each tail,
    and with the fraction of the declared range that they cover, so bounds that are about right are kept.
    """
    first, lower_tail, upper_tail, last = np.quantile(samples, _TAIL_QUANTILES).tolist()
    if first == last:
        return (low, high) if high - low < 1e30 else (first - max(1, abs(first)), first + max(1, abs(first)))
    margin = (last - first) * ((last - first) / (high - low) / _FULL_TRUST_COVERAGE) ** 2
    digit_count = 3 - int(np.floor(np.log10(last - first)))
    start, stop = first - (lower_tail - first) - margin, last + (last - upper_tail) + margin
    return max(low, round(start, digit_count)), min(high, round(stop, digit_count))
