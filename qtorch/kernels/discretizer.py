"""From observations to state indices, for tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import Value, clamp, gather, to_index


class StateIndexer(NamedTuple):
    """For a finite space, whose observations are state indices already."""

    state_count: int

    def get_state(self, observation: Value) -> Value:
        return observation


class Discretizer(NamedTuple):
    """Cuts each axis into equal bins, numbered in row-major order. The end bins extend to infinity."""

    state_count: int
    low: Tensor  # [D]
    scale: Tensor  # [D]: bins per unit
    last_bin: Tensor  # [D]
    stride: Tensor  # [D]

    def get_state(self, observation: Value) -> Value:
        """observation: a tuple of D values."""
        state = self.get_offset(observation[0], 0)
        for axis in range(1, len(observation)):
            state = state + self.get_offset(observation[axis], axis)
        return state

    def get_offset(self, value: Value, axis: int | slice) -> Value:
        position = (value - gather(self.low, axis)) * gather(self.scale, axis)
        return to_index(clamp(position, 0.0, gather(self.last_bin, axis))) * gather(self.stride, axis)


def create_discretizer(
    bin_counts: Sequence[int], bounds: Sequence[Sequence[float]], device: torch.device | str = "cpu"
) -> Discretizer:
    """`bounds` has a (low, high) pair for each axis."""
    low, high = torch.tensor(bounds, dtype=torch.float32, device=device).T
    counts = torch.tensor(bin_counts, dtype=torch.float32, device=device)
    stride = torch.tensor([math.prod(bin_counts[axis + 1 :]) for axis in range(len(counts))], device=device)
    return Discretizer(math.prod(bin_counts), low.clone(), counts / (high - low), counts - 1, stride)


def compute_states(indexer: StateIndexer | Discretizer, observations: Tensor) -> Tensor:
    """Index a tensor of observations, [...] or [..., D], outside a kernel."""
    if isinstance(indexer, StateIndexer):
        return observations
    return indexer.get_offset(observations, slice(None)).sum(-1)
