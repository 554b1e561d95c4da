"""Writing TD updates into a table when several lanes hit the same cell."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import (
    IS_FUSED,
    Static,
    Value,
    gather,
    get_accumulator_dtype,
    iterate_row,
    load,
    maximum,
    scatter,
    scatter_add,
    store,
    to_double,
    to_float,
    to_index,
)


def compute_step_size(alpha: Tensor, alpha_end: Tensor, spent_fraction: Tensor) -> Tensor:
    """Return the scheduled step size. The arguments broadcast together.

    The decay is exponential, or linear if `alpha_end` is 0. If `alpha_end` is NaN, `alpha` is constant.
    """
    ratio = (alpha_end / alpha).nan_to_num(1)
    return alpha * (1 - spent_fraction).where(ratio == 0, ratio**spent_fraction)


class PendingUpdates(NamedTuple):
    """M samples for each learner, held until every lane has read the table, and then summed by cell.

    A sample is K floats, all 0 if it is disabled. The first is 1 otherwise, so its sum counts the samples.
    Each sum has a *slot*: its cell if the table is smaller than M, and otherwise one of the cell's samples.
    """

    cells: Tensor  # [L, M]: flat indices into the table
    samples: Tensor  # [L, M, K]
    owners: Tensor | None  # for each cell, its slot; None if they are equal
    slot_cells: Tensor  # [L, slots]
    sums: Tensor  # [L, slots, K]
    flat_sums: Tensor  # a view of `sums`, [L, slots·K]
    sample_count: int
    slot_count: int
    width: Static  # K
    is_single: bool  # M = 1, so `sums` is `samples`

    def set_sample(self, index: Value, cell: Value, sample: tuple[Value, ...]) -> None:
        store(self.cells, index, cell)
        store(self.samples, index, sample)

    def merge(self, learner: Value) -> Iterable[Value]:
        """Compute the learner's `sums`, and return its slots. Those without a sample have sums of 0."""
        if self.is_single:
            return iterate_row(learner, 1)
        for index in iterate_row(learner, self.slot_count * self.width):
            store(self.flat_sums, index, 0.0)
        if self.owners is not None:
            for index in iterate_row(learner, self.sample_count):
                scatter(self.owners, load(self.cells, index), index)
        for index in iterate_row(learner, self.sample_count):
            slot, sample = load(self.cells, index), load(self.samples, index)
            if self.owners is not None:
                slot = to_index(gather(self.owners, slot))
            for column in range(self.width):
                scatter_add(self.flat_sums, slot * self.width + column, sample[column])
        return iterate_row(learner, self.slot_count)

    def compute_change(self, alpha: Value, error_sum: Value, count: Value) -> Value:
        """A cell with n samples moves 1 − (1 − α)^n of the way to the mean of their targets.

        Every sample counts, their order is irrelevant, and the value never overshoots.
        """
        if self.is_single or (IS_FUSED and count <= 1.0):
            return to_float(alpha * error_sum)
        step_size = 1.0 - (1.0 - to_double(alpha)) ** to_index(count)
        return to_float(step_size * (error_sum / maximum(count, 1.0)))


def create_pending_updates(table: Tensor, shape: tuple[int, int], width: int) -> PendingUpdates:
    """`shape` is (L, M), and `width` is K."""
    cells, samples = (
        table.new_zeros(shape, dtype=torch.int64),
        torch.zeros(*shape, width, device=table.device),
    )
    slot_cells, owners, sums = cells, None, samples
    if shape[1] > 1:
        if table.numel() <= 2 * cells.numel():
            slot_cells = torch.arange(table.numel(), device=table.device).view(shape[0], -1)
        else:
            owners = table.new_empty(table.numel(), dtype=torch.int32)
        sums = table.new_zeros(*slot_cells.shape, width, dtype=get_accumulator_dtype(table.device))
    sizes = (shape[1], slot_cells.shape[1], width)
    return PendingUpdates(cells, samples, owners, slot_cells, sums, sums.flatten(1), *sizes, shape[1] == 1)
