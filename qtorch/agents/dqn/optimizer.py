"""Optimizers with a learning rate for each learner, which those of torch.optim lack."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import (
    Batch,
    accumulate_sum,
    iterate_learners,
    iterate_row,
    load,
    maximum,
    minimum,
    sqrt,
    store,
)
from qtorch.types import Setup, StateDict

_ADAM_BETAS, _ADAM_EPSILON = (0.9, 0.999), 1e-12  # small, since a user's loss may have any unit
_RMSPROP_BETA, _RMSPROP_EPSILON = 0.95, 0.01  # Mnih et al. 2015, for the sum of a batch's gradients
_MIN_MOMENT = 1e-30  # the moments of an unused weight would decay to subnormal numbers, which are slow


class _OptimizerKernel(NamedTuple):
    """The first four tensors are [L, P], and the others [L, 1].

    The moments are stored with Adam's bias correction applied, so a step needs no counter.
    """

    parameters: Tensor
    gradient: Tensor
    first_moment: Tensor
    second_moment: Tensor
    first_rate: Tensor  # the weight of step t's gradient in the moment: (1 − β) / (1 − β^t)
    second_rate: Tensor
    learning_rate: Tensor
    parameter_count: int
    is_adam: bool
    first_beta: float
    second_beta: float
    epsilon: float
    max_gradient_norm: float
    weight_decay: float

    def step(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            learning_rate = load(self.learning_rate, learner)
            square_sum = 0.0 * learning_rate
            for index in iterate_row(learner, self.parameter_count):
                gradient = load(self.gradient, index)
                square_sum = accumulate_sum(square_sum, gradient * gradient)
            clipping = minimum(self.max_gradient_norm / sqrt(square_sum), 1.0)
            first_rate, second_rate = load(self.first_rate, learner), load(self.second_rate, learner)
            retention = 1.0 - self.weight_decay * learning_rate
            for index in iterate_row(learner, self.parameter_count):
                gradient = load(self.gradient, index) * clipping
                first, second = load(self.first_moment, index), load(self.second_moment, index)
                first += first_rate * (gradient - first + _MIN_MOMENT)
                second += second_rate * (gradient * gradient - second + _MIN_MOMENT)
                store(self.gradient, index, 0.0)
                store(self.first_moment, index, first)
                store(self.second_moment, index, second)
                if self.is_adam:
                    direction = first / (sqrt(second) + self.epsilon)
                else:
                    direction = gradient / sqrt(maximum(second - first * first, 0.0) + self.epsilon)
                store(
                    self.parameters,
                    index,
                    retention * load(self.parameters, index) - learning_rate * direction,
                )
            store(self.first_rate, learner, first_rate / (first_rate + self.first_beta))
            store(self.second_rate, learner, second_rate / (second_rate + self.second_beta))


class Optimizer:
    """AdamW (Loshchilov and Hutter 2019), or centered RMSProp. Each learner's gradient is clipped."""

    def __init__(self, parameters: Tensor, setup: Setup) -> None:
        """parameters: [L, P], modified in place. The caller accumulates their gradient in `gradient`."""
        settings, is_adam = setup.settings, setup.settings.optimizer == "adamw"
        self.gradient, *moments = (torch.zeros_like(parameters) for _ in range(3))
        # RMSProp has no bias correction: 1 − β is the rate's fixed point.
        rates = [torch.full_like(setup.gamma, 1 if is_adam else 1 - _RMSPROP_BETA) for _ in range(2)]
        first_beta, second_beta = _ADAM_BETAS if is_adam else (_RMSPROP_BETA, _RMSPROP_BETA)
        self._kernel = _OptimizerKernel(
            parameters=parameters,
            gradient=self.gradient,
            first_moment=moments[0],
            second_moment=moments[1],
            first_rate=rates[0],
            second_rate=rates[1],
            learning_rate=torch.zeros_like(setup.gamma),
            parameter_count=parameters.shape[1],
            is_adam=is_adam,
            first_beta=first_beta,
            second_beta=second_beta,
            epsilon=_ADAM_EPSILON if is_adam else _RMSPROP_EPSILON / settings.batch_size**2,
            max_gradient_norm=float(settings.max_grad_norm),
            weight_decay=float(settings.weight_decay),
        )
        self.learning_rate = self._kernel.learning_rate  # [L, 1], where 0 freezes a learner
        # Applies the gradient, and zeroes it.
        self.step = setup.backend.bind(_OptimizerKernel.step, self._kernel, (len(parameters), 1)).step

    def state_dict(self) -> StateDict:
        return {
            "adam_first_moment": self._kernel.first_moment,
            "adam_second_moment": self._kernel.second_moment,
            "adam_first_rate": self._kernel.first_rate,
            "adam_second_rate": self._kernel.second_rate,
        }
