"""The primitives on rows of A action values.

A row is [L, N, A] in torch. In a fused kernel it is a lazy view with `length` and `get(action)`, so
nothing is allocated, and the loops below are unrolled. A mask is a Boolean row, or None for all actions.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import Value, scalar_form, to_double, to_float, to_index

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
        allowed = True
        if self.mask is not None:
            allowed = self.mask.get(action)
        return self.function(self.q.get(action), allowed, *self.parameters)


def gather_row(table: Tensor | None, row: Value, action_count: int) -> Row:
    """table: [R, A]. The result is None if `table` is."""
    return None if table is None else table[row]


@scalar_form(gather_row)
def _(table: Any, row: Value, action_count: int) -> Row:
    if table is None:
        return None
    return _StoredRow(table, row * action_count, action_count)


def map_row(function: Callable[..., Value], q: Row, mask: Row, parameters: tuple[Value, ...]) -> Row:
    """Apply `function(value, allowed, *parameters)` to each action. Each parameter is [L, N] or [L, 1].

    `mask` may also be a second row of values.
    """
    allowed = q.new_ones((), dtype=torch.bool) if mask is None else mask
    return function(q, allowed, *(parameter.unsqueeze(-1) for parameter in parameters))


@scalar_form(map_row)
def _(function: Callable[..., Value], q: Row, mask: Row, parameters: tuple[Value, ...]) -> Row:
    return _MappedRow(function, q, mask, parameters, q.length)


def get_action_value(q: Row, action: Value) -> Value:
    return q.gather(-1, action.unsqueeze(-1)).squeeze(-1)


@scalar_form(get_action_value)
def _(q: Row, action: Value) -> Value:
    # A user's rule may pass any index. A kernel cannot contain `raise`, but a tuple checks its bounds.
    return q.get((action,)[to_index((action < 0) | (action >= q.length))])


def reduce_max(row: Row) -> Value:
    return row.amax(-1)


@scalar_form(reduce_max)
def _(row: Row) -> Value:
    result = row.get(0)
    for action in range(1, row.length):
        value = row.get(action)
        result = value if value > result else result
    return result


def reduce_argmax(row: Row) -> Value:
    """Return the first index of the maximum."""
    return row.max(-1).indices


@scalar_form(reduce_argmax)
def _(row: Row) -> Value:
    best, result = row.get(0), 0
    for action in range(1, row.length):
        value = row.get(action)
        best, result = (value, action) if value > best else (best, result)
    return result


def _accumulate_row(row: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and row.shape[-1] <= 8:  # Inductor cannot fuse a cumsum
        return torch.stack(list(accumulate(row.unbind(-1))), -1)
    return row.cumsum(-1)


def reduce_sum(row: Row) -> Value:
    return row.double().sum(-1).float() if row.is_cpu else row.sum(-1)


@scalar_form(reduce_sum)
def _(row: Row) -> Value:
    total = to_double(row.get(0))  # summed in float64 like the tensor form, so the order does not matter
    for action in range(1, row.length):
        total += row.get(action)
    return to_float(total)


def sample_weighted_index(weights: Row, uniform: Value) -> Value:
    """Sample an index with probability proportional to its weight. `uniform` is in [0, 1)."""
    totals = _accumulate_row(weights)
    return (totals[..., :-1] <= (uniform * totals[..., -1]).unsqueeze(-1)).sum(-1)


@scalar_form(sample_weighted_index)
def _(weights: Row, uniform: Value) -> Value:
    total = weights.get(0)
    for action in range(1, weights.length):
        total += weights.get(action)
    threshold, partial_sum, index = uniform * total, 0.0, 0
    for action in range(weights.length - 1):  # counting avoids an unpredictable branch
        partial_sum += weights.get(action)
        index += partial_sum <= threshold
    return index
