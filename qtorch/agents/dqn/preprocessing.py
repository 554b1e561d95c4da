"""From encoded observations to a network's inputs: standardized, one-hot, or unchanged, column by column."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qtorch.errors import UsageError
from qtorch.kernels.primitives import Value, clip, get_accumulator_dtype
from qtorch.spaces import Observations
from qtorch.spaces.observations import ImageLayout

_MAX_STANDARD_SCORE = 10.0
_MAX_DENSE_LEVELS = 64  # for wider one-hot groups, a row lookup is faster than a matrix product


def standardize(value: Value, mean: Value, scale: Value, limit: Value) -> Value:
    return clip((value - mean) * scale, -limit, limit)


class Inputs(NamedTuple):
    images: Sequence[Tensor]  # each [L, B, pixels], for the convolutional branches
    dense: Tensor  # [L, B, D]
    indices: Tensor | None  # [L, B, C]: the ones of the one-hot groups that follow, counted from the end


class Preprocessor(nn.Module):
    """The input vector is the dense columns in their order, then a group for each one-hot column.

    A continuous column is standardized by the statistics of what the learner has been trained on.
    """

    mean: Tensor  # this and the next are [L, 1, dense columns], or [L, 1, 0] if none is standardized
    scale: Tensor

    def __init__(
        self,
        observations: Observations,
        learner_count: int,
        images: Sequence[ImageLayout],
        is_built_in: bool,
        standardizes: bool = True,
    ) -> None:
        """images: those whose channels share their statistics, and that the built-in network convolves."""
        super().__init__()
        levels, low = np.array(observations.levels), np.array(observations.low)
        dtypes = np.concatenate([[dtype] * math.prod(shape) for shape, dtype in observations.list_arrays()])
        is_pixel = np.isin(np.arange(len(levels)), [column for image in images for column in image.columns])
        if is_built_in:  # one input with the values 0 and 1 does the work of two one-hot inputs
            is_one_hot = (levels > 0) & ((levels != 2) | (low != 0)) & ~is_pixel
            is_numeric = is_standardized = (levels == 0) | is_pixel
        else:  # integers may be ids, so only those of pixels are standardized
            is_one_hot = (levels > 0) & (not observations.is_array)
            is_numeric = levels == 0
            is_standardized = is_numeric & (np.char.startswith(dtypes, "float") | is_pixel)
        dense, one_hot = np.flatnonzero(~is_one_hot), np.flatnonzero(is_one_hot)
        *starts, self.width = accumulate(levels[one_hot].tolist(), initial=len(dense))
        self.column_count, self.is_finite = len(levels), observations.finite
        self._column_shape = () if self.is_finite else (len(levels),)
        self._one_hot_width = self.width - len(dense)
        self._looks_up = is_built_in and self._one_hot_width > _MAX_DENSE_LEVELS * len(one_hot)
        self._images = [image._replace(start=int(np.searchsorted(dense, image.start))) for image in images]
        self._branch_images = self._images if is_built_in else []

        shape = (learner_count, 1, len(dense) * bool(is_numeric.any()))
        is_scaled_pixel = is_pixel & (dtypes == "uint8") & (levels == 0) & (not standardizes)
        is_standardized = is_standardized & standardizes
        buffers = {
            "mean": torch.zeros(shape),
            "scale": torch.ones(shape) / torch.tensor(np.where(is_scaled_pixel, 255, 1)[dense[: shape[2]]]),
            "limits": torch.tensor(np.where(is_standardized, _MAX_STANDARD_SCORE, np.inf)[dense]).float(),
            "dense_columns": torch.tensor(dense),
            "other_columns": torch.tensor(np.flatnonzero(~is_pixel[dense])),
            "one_hot_columns": torch.tensor(one_hot),
            "index_offsets": torch.tensor(np.subtract(starts, low[one_hot]) - self.width).long(),
            "digits": torch.tensor(observations.list_digits() if self.is_finite else []),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.is_elementwise = not (self.is_finite or len(one_hot) or images)  # it only calls `standardize`
        self._is_uniform = bool(is_standardized[dense].all())

    def _decode(self, observation: Tensor) -> Tensor:
        """Return the columns, [L, B, D], also of a finite space's state index."""
        if not self.is_finite:
            return observation
        strides, levels, low = self.get_buffer("digits")
        return observation.unsqueeze(-1) // strides % levels + low

    def forward(self, observation: Tensor) -> Inputs:
        """observation: [L, B] or [L, B, D]."""
        buffers: dict = self._buffers  # a lookup through nn.Module takes as long as a small op
        if observation.shape[2:] != self._column_shape:
            expected = ["L", "B", *self._column_shape]
            raise UsageError(f"the observations must have shape {expected}, not {list(observation.shape)}")
        if self._looks_up and self.is_finite and self.column_count == 1:  # the state index is the row
            return Inputs((), buffers["mean"], observation.unsqueeze(-1) - self.width)
        dense, indices = self._decode(observation), None
        if len(buffers["one_hot_columns"]):
            indices = dense.index_select(-1, buffers["one_hot_columns"]).long() + buffers["index_offsets"]
            indices = indices.clamp(-self._one_hot_width, -1)  # an invalid observation is replaced by zeros
            dense = dense.index_select(-1, buffers["dense_columns"])
        dense = dense.float()
        if buffers["mean"].shape[-1]:
            limit = _MAX_STANDARD_SCORE if self._is_uniform else buffers["limits"]
            dense = standardize(dense, buffers["mean"], buffers["scale"], limit)
        images = [dense.narrow(-1, image.start, len(image.columns)) for image in self._branch_images]
        if images:
            dense = dense.index_select(-1, buffers["other_columns"])
        if indices is None or self._looks_up:
            return Inputs(images, dense, indices)
        groups = dense.new_zeros(*dense.shape[:2], self._one_hot_width)
        groups = groups.scatter(-1, indices + self._one_hot_width, 1.0)
        return Inputs(images, torch.cat([dense, groups], -1), None)

    def create_sums(self) -> Tensor:
        """Return zeros for `update_statistics`."""
        return self.mean.new_zeros(3, *self.mean.shape, dtype=get_accumulator_dtype(self.mean.device))

    def update_statistics(self, sums: Tensor, observation: Tensor, active: Tensor) -> None:
        """Add a batch to the `sums` of 1, x and x², for the learners in `active`, [L, 1]."""
        if not self.mean.shape[-1]:
            return
        x = self._decode(observation).index_select(-1, self.get_buffer("dense_columns")).to(sums.dtype)
        totals = torch.stack([x.sum(1), x.square().sum(1)]).unsqueeze(2)
        for image in self._images:  # a channel with one set pixel then weighs as much as a full one
            pixels = image.unflatten(totals.narrow(-1, image.start, len(image.columns)))
            pixels.copy_(pixels.mean((-3, -2), keepdim=True))
        updated = active.unsqueeze(-1) & self.get_buffer("limits").isfinite()
        sums[0].add_(updated, alpha=x.shape[1])
        sums[1:].add_(totals.where(updated, 0))
        mean, mean_square = sums[1:] / sums[0]
        variance = mean_square - mean * mean
        scale = variance.rsqrt().where(variance > 1e-12 * mean_square, 1)  # 1 while a column is constant
        self.mean.copy_(mean.where(updated, self.mean))
        self.scale.copy_(scale.where(updated, self.scale))
