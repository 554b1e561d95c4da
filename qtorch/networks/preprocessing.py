"""From encoded observations to a network's inputs: standardized, one-hot, or unchanged, column by column."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import (
    Batch,
    Value,
    clamp,
    clear_row,
    gather,
    get_accumulator_dtype,
    iterate_columns,
    iterate_learners,
    iterate_row,
    load,
    scatter,
    to_float,
    to_index,
)
from qtorch.networks.interface import Inputs
from qtorch.spaces import Observations

_MIN_IMAGE_SIZE = 5
_MAX_STANDARD_SCORE = 10.0
# With more one-hot groups than this, one matrix product is faster than a row lookup for each group,
# unless the groups are wide.
_MAX_LOOKUP_COUNT = 4
_MAX_DENSE_LEVELS = 64


class ImageLayout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False

    def unflatten(self, columns: Tensor) -> Tensor:
        """View [..., D] as [..., H, W, C]."""
        if self.channels_first:
            return columns.unflatten(-1, (self.channels, self.height, self.width)).movedim(-3, -1)
        return columns.unflatten(-1, self[:3])


def detect_image(observations: Observations) -> ImageLayout | None:
    """An image has three axes, with the channels on the smaller outer one, or two axes of integers."""
    shape = observations.shape
    if len(shape) == 3 and shape[0] < min(shape[1:]):
        image = ImageLayout(shape[1], shape[2], shape[0], channels_first=True)
    elif len(shape) == 3 or (len(shape) == 2 and not observations.dtype.startswith("float")):
        image = ImageLayout(shape[0], shape[1], math.prod(shape[2:]))
    else:
        return None
    return image if min(image.height, image.width) >= _MIN_IMAGE_SIZE else None


class _Digits(NamedTuple):
    """The mixed-radix code of a finite space's state index. Each tensor has a value for each column."""

    strides: Tensor
    levels: Tensor
    low: Tensor

    def decode(self, state: Value, column: Value) -> Value:
        return state // gather(self.strides, column) % gather(self.levels, column) + gather(self.low, column)


def _standardize(value: Value, mean: Value, scale: Value, limit: Value) -> Value:
    return clamp((to_float(value) - mean) * scale, -limit, limit)


def _find_input_index(value: Value, offset: Value, width: int) -> Value:
    """An invalid observation is replaced by zeros, which may be out of range."""
    return clamp(to_index(value) + offset, 0, width - 1)


class _PreprocessingStage(NamedTuple):
    """Writes the inputs for B observations of each learner, in place. See ObservationPreprocessor."""

    observation: Tensor  # [L, B·D], or [L, B] with `digits`
    batch_size: int
    column_count: int  # D
    digits: _Digits | None
    dense_columns: Tensor
    dense_count: int
    mean: Tensor  # [L, dense_count]
    scale: Tensor
    limits: Tensor  # [dense_count]
    one_hot_columns: Tensor
    index_offsets: Tensor
    width: int  # of the input vector
    dense: Tensor  # [L, B·dense_width]
    dense_width: int
    expanded_count: int  # the one-hot columns, if their groups are written to `dense`
    indices: Tensor  # [L, B·index_count]
    index_count: int  # the one-hot columns otherwise

    def get_value(self, lane: Value, column: Value) -> Value:
        if self.digits is None:
            return gather(self.observation, lane * self.column_count + column)
        return self.digits.decode(load(self.observation, lane), column)

    def find_index(self, lane: Value, group: Value) -> Value:
        value = self.get_value(lane, gather(self.one_hot_columns, group))
        return _find_input_index(value, gather(self.index_offsets, group), self.width)

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            if self.expanded_count:
                clear_row(self.dense, learner, self.batch_size * self.dense_width)
            for lane in iterate_row(learner, self.batch_size):
                for column in iterate_columns(lane, self.dense_count):
                    value, index = (
                        self.get_value(lane, gather(self.dense_columns, column)),
                        learner * self.dense_count + column,
                    )
                    result = _standardize(
                        value,
                        gather(self.mean, index),
                        gather(self.scale, index),
                        gather(self.limits, column),
                    )
                    scatter(self.dense, lane * self.dense_width + column, result)
                for group in iterate_columns(lane, self.expanded_count):
                    scatter(
                        self.dense,
                        lane * self.dense_width + self.find_index(lane, group),
                        to_float(group >= 0),
                    )
                for group in iterate_columns(lane, self.index_count):
                    scatter(self.indices, lane * self.index_count + group, self.find_index(lane, group))


class ObservationPreprocessor:
    """The input vector is the dense columns in their order, then a group for each one-hot column.

    A continuous column is standardized by the statistics of what the learner has been trained on.
    """

    def __init__(
        self,
        observations: Observations,
        learner_count: int,
        device: torch.device,
        one_hot: Sequence[bool],
        image: ImageLayout | None = None,
        is_built_in: bool = True,
    ) -> None:
        """one_hot: a flag for each column; image: if given, a channel's pixels share their statistics."""
        levels, low = observations.levels, observations.low
        self.dense_columns = [column for column, flag in enumerate(one_hot) if not flag]
        self.one_hot_columns = [column for column, flag in enumerate(one_hot) if flag]
        group_widths = [levels[column] for column in self.one_hot_columns]
        *group_starts, self.width = accumulate(group_widths, initial=len(self.dense_columns))
        prefers_product = _MAX_LOOKUP_COUNT < len(group_widths) >= sum(group_widths) / _MAX_DENSE_LEVELS
        self.returns_indices = bool(group_widths) and is_built_in and not prefers_product
        self._image, self._finite = image, observations.finite

        def create_tensor(values: Sequence[float], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        self._dense_index, self._one_hot_index = map(
            create_tensor, (self.dense_columns, self.one_hot_columns)
        )
        offsets = [
            start - int(low[column]) for start, column in zip(group_starts, self.one_hot_columns, strict=True)
        ]
        self._index_offsets = create_tensor(offsets)
        self._is_state_index = self._finite and len(levels) == 1 and self.returns_indices
        self._column_count, self._digits = len(levels), None
        if self._finite:
            strides = [math.prod(levels[column + 1 :]) for column in range(len(levels))]
            self._digits = _Digits(*map(create_tensor, (strides, levels, [int(value) for value in low])))
            self._all_columns = torch.arange(len(levels), device=device)

        # In the built-in network's images, a channel with one set pixel then weighs as much as a full one.
        continuous = [
            not levels[column] or (is_built_in and image is not None) for column in self.dense_columns
        ]
        self._standardizes, self._continuous = any(continuous), create_tensor(continuous, torch.bool)
        self._limits = torch.where(self._continuous, _MAX_STANDARD_SCORE, math.inf)
        # Without a continuous column there is nothing to store.
        shape = (learner_count, 1, len(continuous) * self._standardizes)
        self.mean, self.scale = torch.zeros(shape, device=device), torch.ones(shape, device=device)
        self.sums = torch.zeros(
            3, *shape, dtype=get_accumulator_dtype(device), device=device
        )  # of 1, x and x²

    def __call__(self, observation: Tensor) -> Inputs:
        """observation: [L, B] or [L, B, D]."""
        if self._is_state_index:
            return Inputs(None, observation.unsqueeze(-1))
        values = self._decode(observation)
        dense = self._select_dense(values).float() if self.dense_columns else None
        if dense is not None and self._standardizes:
            dense = _standardize(dense, self.mean, self.scale, self._limits)
        if not self.one_hot_columns:
            return Inputs(dense, None)
        indices = _find_input_index(
            values.index_select(-1, self._one_hot_index), self._index_offsets, self.width
        )
        if self.returns_indices:
            return Inputs(dense, indices)
        vector = self.mean.new_zeros(*indices.shape[:2], self.width).scatter_(-1, indices, 1.0)
        if dense is not None:
            vector[..., : dense.shape[-1]] = dense
        return Inputs(vector, None)

    def create_stage(self, observation: Tensor) -> tuple[Inputs, _PreprocessingStage]:
        """Return new buffers, and a stage that writes the inputs for the content of `observation` to them."""
        learner_count, batch_size = observation.shape[:2]
        dense_count, group_count = len(self.dense_columns), len(self.one_hot_columns)
        dense_width, index_count = (dense_count, group_count) if self.returns_indices else (self.width, 0)
        dense = self.mean.new_zeros(learner_count, batch_size, dense_width)
        indices = self._dense_index.new_zeros(learner_count, batch_size, index_count)
        mean, scale = self.mean, self.scale
        if not self._standardizes:
            mean, scale = (mean.new_full((learner_count, dense_count), value) for value in (0, 1))
        stage = _PreprocessingStage(
            observation.flatten(1), batch_size, self._column_count, self._digits,
            self._dense_index, dense_count, mean.flatten(1), scale.flatten(1), self._limits,
            self._one_hot_index, self._index_offsets, self.width,
            dense.flatten(1), dense_width, group_count - index_count, indices.flatten(1), index_count,
        )  # fmt: skip
        return Inputs(dense if dense_width else None, indices if index_count else None), stage

    def _decode(self, observation: Tensor) -> Tensor:
        """Return [L, B, D], also for a finite space."""
        if self._digits is None:
            return observation
        return self._digits.decode(observation.unsqueeze(-1), self._all_columns)

    def _select_dense(self, values: Tensor) -> Tensor:
        return values.index_select(-1, self._dense_index) if self.one_hot_columns else values

    def update_statistics(self, observation: Tensor, active: Tensor) -> None:
        """Include a batch of observations in the statistics of the learners in `active`, [L, 1]."""
        if not self._standardizes:
            return
        x = self._select_dense(self._decode(observation)).to(self.sums.dtype)
        sums = torch.stack([x.sum(1), x.square().sum(1)]).unsqueeze(2)
        if self._image is not None:
            pixels = self._image.unflatten(sums)
            pixels.copy_(pixels.mean((-3, -2), keepdim=True))
        updated = active.unsqueeze(-1) & self._continuous
        self.sums[0].add_(updated, alpha=x.shape[1])
        self.sums[1:].add_(sums.where(updated, 0))
        mean, mean_square = self.sums[1:] / self.sums[0]
        variance = mean_square - mean * mean
        scale = variance.rsqrt().where(variance > 1e-12 * mean_square, 1)  # 1 while a column is constant
        self.mean.copy_(mean.where(updated, self.mean))
        self.scale.copy_(scale.where(updated, self.scale))
