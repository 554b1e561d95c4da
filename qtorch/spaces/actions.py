"""Discrete action spaces, and their masks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most
from qtorch.spaces.observations import Observations


@dataclass(frozen=True)
class Actions:
    """A discrete action space. Agents index its actions from 0 to A − 1."""

    starts: list[int]
    levels: list[int]
    shape: list[int]  # empty for Discrete, whose actions are plain ints
    dtype: str = field(default="int64", compare=False)  # absent from format 1

    @classmethod
    def of(cls, space: spaces.Space) -> "Actions":
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise UsageError(
                f"Q-learning needs discrete actions, not {' '.join(str(space).split())[:100]}; select a few "
                "with --wrapper 'gymnasium.wrappers:DiscretizeAction(bins=5)', "
                "or use a continuous-control method such as SAC"
            )
        columns = Observations.of(space)
        starts = [int(low) for low in columns.low]
        result = cls(starts, columns.levels, list(space.shape or ()), columns.dtype)
        require_at_most("the number of actions", result.size, limits.ACTIONS, "reduce them with --wrapper")
        return result

    @cached_property
    def size(self) -> int:
        return math.prod(self.levels)

    @cached_property
    def values(self) -> np.ndarray:
        """Each action as the environment takes it, [A, *shape]."""
        digits = np.stack(np.unravel_index(np.arange(self.size), self.levels), axis=1)
        return (digits + self.starts).astype(self.dtype).reshape(self.size, *self.shape)

    def decode(self, index: int) -> Any:
        """Return the action for `env.step`."""
        return self.values[index].copy() if self.shape else self.starts[0] + index

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """Return the allowed actions as a new Boolean array, [A].

        `mask` has one entry for each action, or has the format of Gymnasium's `space.sample(mask)`:
        a tuple with one array for each axis of a MultiDiscrete, or 0, 1 or 2 (either) for each bit of a
        MultiBinary.
        """
        try:
            if isinstance(mask, tuple | list) and not np.isscalar(mask[0]):
                axis_masks = [np.array(axis_mask, bool) for axis_mask in _walk_axis_masks(mask)]
            elif (array := np.asarray(mask)).shape == (self.size,) and array.dtype.kind in "biuf":
                return array.astype(bool)
            else:
                is_binary = list(array.shape) == self.shape and self.dtype == "int8"
                axis_masks = [np.array([bit != 1, bit != 0]) for bit in array.flat if is_binary]
            if [len(axis_mask) for axis_mask in axis_masks] == self.levels:
                return reduce(lambda head, tail: (head[:, None] & tail).ravel(), axis_masks)
        except (TypeError, ValueError, IndexError):
            pass
        per_axis = f", or a tuple of arrays of lengths {self.levels}" if self.shape else ""
        raise UsageError(
            f"action_mask needs {self.size} entries{per_axis}, not {' '.join(repr(mask).split())[:100]}"
        )


def _walk_axis_masks(mask: Any) -> Iterator[Any]:
    for part in mask:
        yield from [part] if np.isscalar(part[0]) else _walk_axis_masks(part)
