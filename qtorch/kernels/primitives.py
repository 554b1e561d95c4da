"""The elementwise and indexing primitives, each with a tensor form and a scalar form.

A *kernel* is a function or a NamedTuple method that uses only Python operators, other kernels and
primitives. Torch calls it once with [L, N] tensors. The fused backend compiles the same code for
scalars: each *lane* (one environment of one learner) is then one loop iteration, and a tensor is a
flat buffer. In both backends, float literals are float32 and integers wrap around.
"""

import math
from collections.abc import Callable, Iterable
from operator import getitem, setitem
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

type Value = Any  # [L, N] or [L, 1] in torch; one number in a fused kernel
Static = Annotated[int, "static"]  # a NamedTuple field that is compiled as a constant, as every bool is
IS_FUSED = False  # the compiler keeps only the first branch of `if IS_FUSED:`, which is the scalar form


class Batch(NamedTuple):
    """The lanes of one kernel call. In a fused kernel, N > 1 implies a single learner."""

    first_learner: int
    stop_learner: int
    env_count: int
    lane_offset: int  # where a thread's share of a single learner's lanes starts; otherwise 0
    device: Any


def get_accumulator_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64


def _iterate_rows(first_row: int, stop_row: int, width: int, device: Any, offset: int = 0) -> Iterable[Value]:
    if IS_FUSED:
        return range(offset + first_row * width, offset + stop_row * width)
    return [torch.arange(stop_row * width, device=device).view(stop_row, -1)]


def iterate_lanes(batch: Batch, width: int = 1) -> Iterable[Value]:
    """Yield flat indices into an [L, N·width] tensor. A loop finishes before the next one starts."""
    lane_count, offset = batch.env_count * width, batch.lane_offset * width
    return _iterate_rows(batch.first_learner, batch.stop_learner, lane_count, batch.device, offset)


def iterate_learners(batch: Batch) -> Iterable[Value]:
    """Yield flat indices into an [L, 1] tensor."""
    return _iterate_rows(batch.first_learner, batch.stop_learner, 1, batch.device)


def iterate_first_learner(batch: Batch) -> Iterable[Value]:
    """Yield the lanes of learner 0, [1, N]. Read them with `gather`."""
    return _iterate_rows(0, int(batch.first_learner == 0), batch.env_count, batch.device)


def iterate_row(learner: Value, width: int) -> Iterable[Value]:
    """Yield the flat indices of `learner`'s row in an [L, width] tensor."""
    if IS_FUSED:
        return range(learner * width, (learner + 1) * width)
    return [learner * width + torch.arange(width, device=learner.device)]


def iterate_columns(lane: Value, count: int, stop: Value) -> Iterable[Value]:
    """Yield 0 to `count` − 1 on a new first axis, for `gather`. Those from a lane's `stop` may be skipped."""
    if IS_FUSED:
        return range(stop)
    return [torch.arange(count, device=lane.device)[:, None, None]] if count else []


def accumulate_sum(total: Value, value: Value) -> Value:
    """Add a value of a loop over `iterate_columns` or `iterate_row`, in an unspecified order."""
    return total + (value if IS_FUSED else value.sum_to_size(total.shape))


def accumulate_min(smallest: Value, value: Value) -> Value:
    return min(smallest, value) if IS_FUSED else smallest.minimum(value.amin(0))


def get_learner(batch: Batch, lane: Value) -> Value:
    if IS_FUSED:
        return lane if batch.env_count == 1 else batch.first_learner
    return torch.arange(batch.stop_learner, device=batch.device)[:, None]


def load(buffer: Tensor, index: Value) -> Value:
    """Read the loop's own element. An element of a float [L, N, D] buffer is a tuple of D values."""
    return buffer.clone().unbind(-1) if buffer.ndim == 3 else buffer.clone()


def gather(table: Value, index: Value) -> Value:
    """Read `table` at any flat index."""
    return table.flatten(0, 1)[index].unbind(-1) if table.ndim == 3 else table.view(-1)[index]


def store(buffer: Tensor, index: Value, value: Value) -> None:
    """Write the loop's own element."""
    if isinstance(value, int | float):
        buffer.fill_(value)  # `copy_` would read it from the host, which a CUDA graph cannot capture
    else:
        buffer.copy_(torch.stack(value, -1) if isinstance(value, tuple) else value)


def scatter(table: Value, index: Value, value: Value) -> None:
    """Write `table` at any flat index. Lanes that share an index must write equal values."""
    table.view(-1)[index] = value.to(table.dtype)


def copy_row(destination: Tensor, row: Value, source: Value, source_row: Value, width: int) -> None:
    """Copy between tensors that are viewed as [any, width], converting the dtype."""
    if IS_FUSED:
        for column in range(width):
            destination[row * width + column] = source[source_row * width + column]
    else:
        destination.view(-1, width)[row] = source.view(-1, width)[source_row].to(destination.dtype)


def scatter_add(table: Tensor, index: Value, value: Value) -> None:
    """Add at any flat index, duplicates included."""
    if IS_FUSED:
        table[index] += value
        return
    totals, flat_index = table.view(-1), index.reshape(-1)
    values = value.to(table.dtype).expand_as(index).reshape(-1)
    copy_count = min(len(flat_index) // len(totals), 1024)
    if totals.is_cpu or copy_count < 4:
        totals.scatter_add_(0, flat_index, values)
        return
    # Atomic additions at one address serialize on a GPU, so spread them over copies of the table.
    copy = torch.arange(len(flat_index), device=index.device) % copy_count
    copies = totals.new_zeros(copy_count * len(totals))
    totals.add_(copies.scatter_add_(0, flat_index + copy * len(totals), values).view(copy_count, -1).sum(0))


def scatter_max(table: Tensor, index: Value, value: Value) -> None:
    if IS_FUSED:
        table[index] = max(table[index], value)
    else:
        table.view(-1).scatter_reduce_(0, index.reshape(-1), value.to(table.dtype).reshape(-1), "amax")


def add_to(buffer: Tensor, index: Value, value: Value) -> None:
    """Add to the loop's own element."""
    buffer.add_(value)


def add_to_learner(counter: Tensor, learner: Value, value: Value) -> None:
    """Add every lane's value to its learner's element of `counter`, [L, 1]."""
    counter.add_(value.sum(1, keepdim=True))


def allocate_index(counter: Tensor, learner: Value, condition: Value) -> Value:
    """Return consecutive values of `counter`, [L, 1], to the lanes where `condition` holds, in order."""
    index = load(counter, learner) + (condition if IS_FUSED else condition.cumsum(1)) - 1
    add_to_learner(counter, learner, condition)
    return index


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    if IS_FUSED:
        return if_true if condition else if_false
    if isinstance(if_true, tuple):
        return tuple(torch.where(condition, *pair) for pair in zip(if_true, if_false, strict=True))
    return torch.where(condition, if_true, if_false)


def maximum(value: Value, lower_bound: Value) -> Value:
    """Return `lower_bound` where `value` is NaN."""
    return where(value > lower_bound, value, lower_bound)


def minimum(value: Value, upper_bound: Value) -> Value:
    """Return `upper_bound` where `value` is NaN."""
    return where(value < upper_bound, value, upper_bound)


def clamp(value: Value, lower_bound: Value, upper_bound: Value) -> Value:
    return minimum(maximum(value, lower_bound), upper_bound)


def to_float(value: Value) -> Value:
    return value.float()


def to_double(value: Value) -> Value:
    return value.to(get_accumulator_dtype(value.device))


def to_index(value: Value) -> Value:
    """Truncate toward zero."""
    return value.long()


sin, cos, exp, log, sqrt = torch.sin, torch.cos, torch.exp, torch.log, torch.sqrt
clip = torch.clamp  # one op, but NaN gives no bound

# The primitives whose scalar form is another function, which the compiler substitutes.
SCALAR_FORMS: dict[Any, Callable[..., Any]] = {clip: clamp, add_to: scatter_add, add_to_learner: scatter_add}
SCALAR_FORMS |= {load: getitem, gather: getitem, store: setitem, scatter: setitem}
SCALAR_FORMS |= {to_float: np.float32, to_double: np.float64, to_index: np.int64}
SCALAR_FORMS |= {sin: math.sin, cos: math.cos, exp: math.exp, log: math.log, sqrt: math.sqrt}
