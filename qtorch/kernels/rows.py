"""The primitives on rows of A action values.

A row is [L, N, A] in torch. In a fused kernel it is a lazy view with `length` and `get(action)`, so
nothing is allocated, and the loops below are unrolled. A mask is a Boolean row, or None for all actions.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import IS_FUSED, Value, to_double, to_float, to_index

type Row = Any


class _StoredRow(NamedTuple):
    table: Any
    offset: int
    length: int

    def get(self, action: int) -> Value:
        return self.table[self.offset + action]


class _MappedRow(NamedTuple):
    function: Callable[..., Value]
    q: Row
    mask: Row
    parameters: tuple[Value, ...]
    length: int

    def get(self, action: int) -> Value:
        allowed = True if self.mask is None else self.mask.get(action)
        return self.function(self.q.get(action), allowed, *self.parameters)


def gather_row(table: Tensor | None, row: Value, action_count: int) -> Row:
    """table: [R, A]. The result is None if `table` is."""
    if table is None:
        return None
    return _StoredRow(table, row * action_count, action_count) if IS_FUSED else table[row]


def map_row(function: Callable[..., Value], q: Row, mask: Row, parameters: tuple[Value, ...]) -> Row:
    """Apply `function(value, allowed, *parameters)` to each action. Each parameter is [L, N] or [L, 1].

    `mask` may also be a second row of values.
    """
    if IS_FUSED:
        return _MappedRow(function, q, mask, parameters, q.length)
    allowed = q.new_ones((), dtype=torch.bool) if mask is None else mask
    return function(q, allowed, *(parameter.unsqueeze(-1) for parameter in parameters))


def get_action_value(q: Row, action: Value) -> Value:
    if IS_FUSED:
        # A user's rule may pass any index. A kernel cannot contain `raise`, but a tuple checks its bounds.
        return q.get((action,)[to_index((action < 0) | (action >= q.length))])
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


def _find_maximum(row: Row) -> tuple[Value, Value]:
    """The scalar form of `row.max(-1)`. The compiler removes the result that is not used."""
    best, index = row.get(0), 0
    for action in range(1, row.length):
        value = row.get(action)
        best, index = (value, action) if value > best else (best, index)
    return best, index


def reduce_max(row: Row) -> Value:
    return _find_maximum(row)[0] if IS_FUSED else row.amax(-1)


def reduce_argmax(row: Row) -> Value:
    """Return the first index of the maximum."""
    return _find_maximum(row)[1] if IS_FUSED else row.max(-1).indices


def reduce_sum(row: Row) -> Value:
    """On the CPU, both forms add in float64, so the order does not matter."""
    if IS_FUSED:
        total = to_double(row.get(0))
        for action in range(1, row.length):
            total += row.get(action)
        return to_float(total)
    return row.double().sum(-1).float() if row.is_cpu else row.sum(-1)


def sample_weighted_index(weights: Row, uniform: Value) -> Value:
    """Sample an index with probability proportional to its weight. `uniform` is in [0, 1)."""
    if IS_FUSED:
        total = weights.get(0)
        for action in range(1, weights.length):
            total += weights.get(action)
        threshold, partial_sum, index = uniform * total, 0.0, 0
        for action in range(weights.length - 1):  # counting avoids an unpredictable branch
            partial_sum += weights.get(action)
            index += partial_sum <= threshold
        return index
    is_unrolled = torch.compiler.is_compiling() and weights.shape[-1] <= 8  # Inductor cannot fuse a cumsum
    totals = torch.stack(list(accumulate(weights.unbind(-1))), -1) if is_unrolled else weights.cumsum(-1)
    return (totals[..., :-1] <= (uniform * totals[..., -1]).unsqueeze(-1)).sum(-1)
