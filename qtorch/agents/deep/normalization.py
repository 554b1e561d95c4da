"""PopArt (van Hasselt et al. 2016): the network learns standardized targets, whatever the reward's unit."""

from typing import NamedTuple

from torch import Tensor

from qtorch.kernels.primitives import (
    Batch,
    Value,
    add_to_learner,
    gather,
    iterate_columns,
    iterate_learners,
    iterate_row,
    load,
    maximum,
    scatter,
    scatter_max,
    sqrt,
    store,
    to_double,
    to_float,
    where,
)
from qtorch.networks.interface import OutputLayer

_RATE = 0.0025  # of the moving averages, in each update
_MIN_RELATIVE_VARIANCE = 1e-4  # of the targets' mean square, for when they are almost constant
# A rare reward barely changes the variance, and the outputs could not reach it at that scale.
_MAX_NORMALIZED_REWARD = 5.0
_MIN_NORMAL_FLOAT = 2.0**-126


def invert_scale(scale: Value) -> Value:
    """Return 1 / scale, or 0 where the scale is 0, as it is until a target differs from 0."""
    return where(scale > _MIN_NORMAL_FLOAT, 1.0 / scale, 0.0)


class TargetMoments(NamedTuple):
    """Moving averages of 1, the target and its square, each [L, 1]. The first corrects the initial bias."""

    weight: Tensor
    total: Tensor
    square_total: Tensor


class NormalizationStage(NamedTuple):
    """Follows the statistics of the targets, and rescales both networks so that Q stays the same."""

    targets: Tensor  # [L, B]
    rewards: Tensor
    batch_size: int
    learning_rate: Tensor  # this and the following are [L, 1]; 0 freezes a learner
    moments: TargetMoments
    max_reward: Tensor  # in magnitude
    offset: Tensor
    scale: Tensor
    online: Tensor  # [L, P]
    target: Tensor
    parameter_count: int
    layer: OutputLayer

    def update_moments(self, learner: Value, active: Value) -> None:
        moments, rate = self.moments, to_double(where(active, _RATE, 0.0))
        store(moments.weight, learner, (1.0 - rate) * load(moments.weight, learner) + rate)
        store(moments.total, learner, (1.0 - rate) * load(moments.total, learner))
        store(moments.square_total, learner, (1.0 - rate) * load(moments.square_total, learner))
        for lane in iterate_row(learner, self.batch_size):
            target = to_double(where(active, load(self.targets, lane), 0.0))
            add_to_learner(moments.total, learner, rate / self.batch_size * target)
            add_to_learner(moments.square_total, learner, rate / self.batch_size * target * target)
            scatter_max(
                self.max_reward, lane // self.batch_size, where(active, abs(load(self.rewards, lane)), 0.0)
            )

    def rescale_outputs(self, parameters: Tensor, learner: Value, factor: Value, shift: Value) -> None:
        """Make each output y become factor·y + shift."""
        layer, start = self.layer, learner * self.parameter_count
        for column in iterate_columns(learner, layer.weight_count):
            index = start + layer.weight_start + column
            scatter(parameters, index, factor * gather(parameters, index))
        for column in iterate_columns(learner, layer.bias_count):
            index = start + layer.bias_start + column
            scatter(
                parameters,
                index,
                factor * gather(parameters, index) + where(column < layer.shifted_count, shift, 0.0),
            )

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            active, old_offset, old_scale = (
                load(self.learning_rate, learner) > 0.0,
                load(self.offset, learner),
                load(self.scale, learner),
            )
            self.update_moments(learner, active)
            weight = load(self.moments.weight, learner)
            mean, mean_square = (
                load(self.moments.total, learner) / weight,
                load(self.moments.square_total, learner) / weight,
            )
            deviation = to_float(
                sqrt(maximum(mean_square - mean * mean, mean_square * _MIN_RELATIVE_VARIANCE))
            )
            min_scale = load(self.max_reward, learner) / _MAX_NORMALIZED_REWARD
            offset, scale = (
                where(active, to_float(mean), old_offset),
                where(active, maximum(min_scale, deviation), old_scale),
            )
            factor, shift = (
                where(active, old_scale * invert_scale(scale), 1.0),
                (old_offset - offset) * invert_scale(scale),
            )
            self.rescale_outputs(self.online, learner, factor, shift)
            self.rescale_outputs(self.target, learner, factor, shift)
            store(self.offset, learner, offset)
            store(self.scale, learner, scale)
