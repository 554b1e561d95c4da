"""State indices for a space that is too large for a table, assigned in the order of first observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qtorch.errors import UsageError
from qtorch.spaces import Observations

STATE_KEY = "seen_observations"  # in a run's wrapper state


class SeenStates:
    """Index 0 stands for every observation that has no index of its own, and index i + 1 for row i."""

    def __init__(self, space: Observations) -> None:
        """`space` is the result of `Observations.index_seen_states`."""
        assert space.source is not None
        self.source, self._capacity = space.source, space.size - 1
        self._indices: dict[bytes, int] = {}
        self.frozen = False

    def get_index(self, key: Any) -> int:
        """`key` is from `Observations.encode_key`, or 0 for an invalid observation."""
        index = self._indices.get(key, 0)
        if index or self.frozen or not key or len(self._indices) == self._capacity:
            return index
        self._indices[key] = index = len(self._indices) + 1
        return index

    def get_observations(self) -> np.ndarray:
        """Return [K, D]."""
        values = np.frombuffer(bytearray().join(self._indices), self.source.key_dtype)
        return values.reshape(len(self._indices), len(self.source.low))

    def load(self, wrapper_state: Mapping[str, Any], frozen: bool) -> None:
        rows = np.asarray(wrapper_state[STATE_KEY][0], self.source.key_dtype)
        if len(rows) > self._capacity:  # a table's kernel does not check the indices
            raise UsageError(f"the run has {len(rows):,} seen states, but max_states is {self._capacity:,}")
        self._indices = {row.tobytes(): index for index, row in enumerate(rows, 1)}
        self.frozen = frozen
