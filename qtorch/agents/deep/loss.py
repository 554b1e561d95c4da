"""The Double DQN loss (van Hasselt et al. 2016) and the target network, as stages."""

from typing import NamedTuple

from torch import Tensor

from qtorch.agents.deep.normalization import invert_scale
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.primitives import (
    Batch,
    Value,
    clear_row,
    iterate_learners,
    iterate_row,
    load,
    maximum,
    minimum,
    scatter_add,
    store,
    where,
)
from qtorch.kernels.rows import Row, gather_row, get_action_value


class Outputs(NamedTuple):
    """The normalized Q-values of a batch: a row for each sample, or with `states`, one for each state."""

    values: Tensor  # [L·R, A]
    states: Tensor | None  # [L, B]
    row_count: int  # R
    action_count: int

    def find_row(self, learner: Value, lane: Value) -> Value:
        if self.states is None:
            return lane
        return learner * self.row_count + load(self.states, lane)

    def get_row(self, learner: Value, lane: Value) -> Row:
        return gather_row(self.values, self.find_row(learner, lane), self.action_count)


def view_outputs(values: Tensor, states: Tensor | None = None) -> Outputs:
    """values: [L, R, A]."""
    return Outputs(values.flatten(0, 1), states, *values.shape[1:])


class LossStage(NamedTuple):
    """The gradient of each learner's mean of weight · (TD error / value_scale)² / 2. Shapes are [L, B]."""

    online: Outputs  # at the observation
    next_online: Outputs
    next_target: Outputs
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_mask: Tensor | None  # [L·B, A]
    weight: Tensor
    value_offset: Tensor  # [L, 1]
    value_scale: Tensor  # [L, 1]
    min_cap: float
    batch_size: int
    targets: Tensor  # this and the following are results
    td_errors: Tensor
    output_gradient: Tensor  # like `online.values`

    def estimate_next_value(self, learner: Value, lane: Value) -> Value:
        """The online network selects the next action, and the target network evaluates it.

        A target network that follows closely shares the online one's errors, so it still overestimates.
        So its value is capped by the online network's, or by `min_cap` if that is higher.
        """
        online, target = self.next_online.get_row(learner, lane), self.next_target.get_row(learner, lane)
        action = select_greedy_action(online, gather_row(self.next_mask, lane, self.online.action_count))
        offset, scale = load(self.value_offset, learner), load(self.value_scale, learner)
        cap = maximum(offset + scale * get_action_value(online, action), self.min_cap)
        return minimum(offset + scale * get_action_value(target, action), cap)

    def run(self, batch: Batch) -> None:
        action_count = self.online.action_count
        for learner in iterate_learners(batch):
            offset, scale = load(self.value_offset, learner), load(self.value_scale, learner)
            clear_row(self.output_gradient, learner, self.online.row_count * action_count)
            for lane in iterate_row(learner, self.batch_size):
                next_value = self.estimate_next_value(learner, lane)
                target = load(self.reward, lane) + load(self.discount, lane) * next_value
                action = load(self.action, lane)
                td_error = target - (
                    offset + scale * get_action_value(self.online.get_row(learner, lane), action)
                )
                store(self.targets, lane, target)
                store(self.td_errors, lane, td_error)
                gradient = -td_error * invert_scale(scale) * load(self.weight, lane) / self.batch_size
                scatter_add(
                    self.output_gradient,
                    self.online.find_row(learner, lane) * action_count + action,
                    gradient,
                )


class TargetStage(NamedTuple):
    """After every `interval` updates, move the target network toward the online one by `rate`."""

    target: Tensor  # [L, P]
    online: Tensor
    parameter_count: int
    update_count: Tensor  # [L, 1]
    interval: int
    rate: Tensor  # [L, 1]

    def get_rate(self, learner: Value) -> Value:
        return where(load(self.update_count, learner) % self.interval == 0, load(self.rate, learner), 0.0)

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            store(self.update_count, learner, load(self.update_count, learner) + 1)
            rate = self.get_rate(learner)
            for index in iterate_row(learner, self.parameter_count):
                store(
                    self.target,
                    index,
                    (1.0 - rate) * load(self.target, index) + rate * load(self.online, index),
                )
