"""AdamW (Loshchilov and Hutter 2019) with a learning rate for each learner, unlike that of torch.optim."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import Batch, iterate_learners, iterate_row, load, sqrt, store, where
from qtorch.kernels.simd import compute_row_norm

FIRST_BETA, SECOND_BETA = 0.9, 0.999
_EPSILON = 1e-8
_MIN_MOMENT = 1e-30  # the moments of an unused weight would decay to subnormal numbers, which are slow


class AdamStage(NamedTuple):
    """The first four tensors are [L, P], and the others [L, 1]. Each learner's gradient is clipped.

    The moments are stored with their bias correction applied, so a step needs no counter.
    """

    parameters: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    first_rate: Tensor  # the weight of step t's gradient in the moment: (1 − β) / (1 − β^t)
    second_rate: Tensor
    learning_rate: Tensor
    parameter_count: int
    max_gradient_norm: float
    weight_decay: float

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            norm = compute_row_norm(self.gradient, learner, self.parameter_count)
            clipping = where(norm > self.max_gradient_norm, self.max_gradient_norm / norm, 1.0)
            first_rate, second_rate = load(self.first_rate, learner), load(self.second_rate, learner)
            learning_rate = load(self.learning_rate, learner)
            retention = 1.0 - self.weight_decay * learning_rate
            for index in iterate_row(learner, self.parameter_count):
                gradient = load(self.gradient, index) * clipping
                first, second = load(self.first_moment, index), load(self.second_moment, index)
                first += first_rate * (gradient - first + _MIN_MOMENT)
                second += second_rate * (gradient * gradient - second + _MIN_MOMENT)
                store(self.first_moment, index, first)
                store(self.second_moment, index, second)
                step = learning_rate * first / (sqrt(second) + _EPSILON)
                store(self.parameters, index, retention * load(self.parameters, index) - step)
            store(self.first_rate, learner, first_rate / (first_rate + FIRST_BETA))
            store(self.second_rate, learner, second_rate / (second_rate + SECOND_BETA))


def create_adam(parameters: Tensor, max_gradient_norm: float, weight_decay: float) -> AdamStage:
    """parameters: [L, P], modified in place. The learning rate is 0 until the caller sets or replaces it."""
    gradient, first_moment, second_moment = (torch.zeros_like(parameters) for _ in range(3))
    first_rate, second_rate, learning_rate = (parameters.new_full((len(parameters), 1), x) for x in (1, 1, 0))
    return AdamStage(
        parameters, gradient, first_moment, second_moment, first_rate, second_rate, learning_rate,
        parameters.shape[1], float(max_gradient_norm), float(weight_decay),
    )  # fmt: skip
