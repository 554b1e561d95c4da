"""Writing TD updates into a table when several lanes hit the same cell."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.kernels.primitives import (
    SCALAR_FORMS,
    Batch,
    Value,
    gather,
    get_accumulator_dtype,
    iterate_lanes,
    scatter_add,
    store,
    to_double,
    to_float,
)


def compute_step_size(alpha: Tensor, alpha_end: Tensor, spent_fraction: Tensor) -> Tensor:
    """Return the scheduled step size. The arguments broadcast together.

    The decay is exponential, or linear if `alpha_end` is 0. If `alpha_end` is NaN, `alpha` is constant.
    """
    ratio = (alpha_end / alpha).nan_to_num(1)
    return alpha * (1 - spent_fraction).where(ratio == 0, ratio**spent_fraction)


def _compute_change(alpha: Value, error_sum: Value, sample_count: Value) -> Value:
    """1 − (1 − alpha)^sample_count is the combined step of that many updates toward one target."""
    return to_float((1.0 - (1.0 - to_double(alpha)) ** sample_count) * (error_sum / sample_count))


class PendingUpdates(NamedTuple):
    """One update for each lane, held until every lane has read the table."""

    table: Tensor
    cells: Tensor  # flat indices into the table, [L, N·width], as are the next two
    errors: Tensor
    step_sizes: Tensor  # 0 disables an update; otherwise equal for lanes that share a cell
    cells_per_learner: int
    owners: Tensor | None  # scratch of the tensor form: for each cell, one of the lanes that hit it
    sums: Tensor | None  # scratch of the scalar form: [threads, cells_per_learner · 3], zero between calls

    def set_update(self, lane: Value, cell: Value, error: Value, step_size: Value) -> None:
        store(self.cells, lane, cell)
        store(self.errors, lane, error)
        store(self.step_sizes, lane, step_size)

    def set_target(self, lane: Value, cell: Value, target: Value, step_size: Value) -> None:
        self.set_update(lane, cell, target - gather(self.table, cell), step_size)


def create_pending_updates(table: Tensor, shape: tuple[int, int], thread_count: int) -> PendingUpdates:
    """`shape` is (L, N·width). Scratch pages that are never touched take no memory."""
    cell_count = table.numel() // shape[0]
    return PendingUpdates(
        table,
        torch.zeros(shape, dtype=torch.int64, device=table.device),
        table.new_zeros(shape),
        table.new_zeros(shape),
        cell_count,
        torch.empty(table.numel() if shape[1] > 1 else 0, dtype=torch.int32, device=table.device),
        torch.from_numpy(np.zeros((thread_count, 3 * cell_count * (shape[1] > 1)))) if table.is_cpu else None,
    )


def apply_td_updates(updates: PendingUpdates, batch: Batch, width: int = 1) -> None:
    """table[cell] += α·error.

    A cell that n samples hit moves 1 − (1 − α)^n of the way to the mean of their targets, so every
    sample counts, their order is irrelevant, and the value never overshoots.
    """
    table, cells, errors, step_sizes = (tensor.view(-1) for tensor in updates[:4])
    if batch.env_count * width == 1:
        table.scatter_add_(0, cells, step_sizes * errors)
        return
    slots, sparse = cells, table.numel() > 2 * len(cells)
    if sparse:  # accumulate duplicate indices at one of their lanes, in O(batch size)
        assert updates.owners is not None
        updates.owners.scatter_(0, cells, torch.arange(len(cells), dtype=torch.int32, device=cells.device))
        slots = updates.owners[cells].long()
    enabled, dtype = step_sizes > 0, get_accumulator_dtype(table.device)
    sums = [table.new_zeros(len(cells) if sparse else table.numel(), dtype=dtype) for _ in range(3)]
    for total, values in zip(sums, (enabled, errors.where(enabled, 0), step_sizes), strict=True):
        scatter_add(total, slots, values)
    sample_count = sums[0].clamp(min=1)
    change = _compute_change(sums[2] / sample_count, sums[1], sample_count)
    if sparse:
        table.scatter_add_(0, cells, change)
    else:
        table.add_(change)


def _apply_td_updates_by_lane(updates: Any, batch: Batch, width: int = 1) -> None:
    table, lane_count = updates.table, batch.env_count * width
    if lane_count == 1:
        for lane in iterate_lanes(batch):
            table[updates.cells[lane]] += updates.step_sizes[lane] * updates.errors[lane]
        return
    sums, cell_count = updates.sums, updates.cells_per_learner
    for learner in range(batch.first_learner, batch.stop_learner):
        first_lane, first_cell = learner * lane_count, learner * cell_count
        offset = batch.worker * cell_count - first_cell
        for lane in range(first_lane, first_lane + lane_count):
            if updates.step_sizes[lane] > 0:
                slot = 3 * (updates.cells[lane] + offset)
                sums[slot] += 1
                sums[slot + 1] += updates.errors[lane]
                sums[slot + 2] = updates.step_sizes[lane]
        dense = cell_count < lane_count
        for index in range(cell_count if dense else lane_count):
            cell = first_cell + index if dense else updates.cells[first_lane + index]
            slot = 3 * (cell + offset)
            if sums[slot] > 0:
                table[cell] += _compute_change(sums[slot + 2], sums[slot + 1], np.int64(sums[slot]))
                sums[slot], sums[slot + 1] = 0, 0


SCALAR_FORMS[apply_td_updates] = _apply_td_updates_by_lane
