"""The dueling MLP of layers.py as one autograd op, for the CPU. Its tests compare the two.

At the sizes of a DQN, dispatching a torch op takes longer than its arithmetic. Here the matrix products are
torch's, on buffers that are reused, and everything between two of them is one compiled kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.agents.dqn.layers import ADVANTAGE_WEIGHT, RMS_EPSILON, Mlp
from qtorch.agents.dqn.preprocessing import standardize
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.primitives import Batch, accumulate_sum, iterate_learners, iterate_row, sqrt, to_float
from qtorch.types import StateDict

MAX_FUSED_BATCH_SIZE = 1024  # larger batches gain little, and their buffers would be kept


class _Input(NamedTuple):
    x: Any  # [L·B, D]
    mean: Any  # [L, D]
    scale: Any
    limits: Any  # [D]
    batch_size: int
    width: int

    def forward(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            for row in iterate_row(learner, self.batch_size):
                for column in range(self.width):
                    index, statistic = row * self.width + column, learner * self.width + column
                    self.x[index] = standardize(
                        self.x[index], self.mean[statistic], self.scale[statistic], self.limits[column]
                    )


class _Layer(NamedTuple):
    """What follows a matrix product: the bias, then the activation or the dueling sum."""

    x: Any  # the product, [L·B, width]. The bias is added in place, and the backward pass leaves its gradient
    y: Any  # the result, [L·B, any]. The backward pass finds its gradient here
    parameters: Any  # [L, P]
    gradient: Any
    value_offset: Any  # [L, 1]
    value_scale: Any
    bias_start: int  # among the P parameters
    bias_count: int  # `width`, or 0 if x includes the bias
    parameter_count: int
    batch_size: int
    width: int
    shared_count: int  # the head's K

    def add_bias(self, learner: int, row: int) -> None:
        for column in range(self.bias_count):
            self.x[row * self.width + column] += self.parameters[
                learner * self.parameter_count + self.bias_start + column
            ]

    def add_bias_gradient(self, learner: int, row: int) -> None:
        for column in range(self.bias_count):
            index = learner * self.parameter_count + self.bias_start + column
            self.gradient[index] = self.x[row * self.width + column] + (
                self.gradient[index] if row > learner * self.batch_size else 0.0
            )

    def compute_inverse_rms(self, row: int) -> float:
        total = 0.0
        for index in iterate_row(row, self.width):
            total = accumulate_sum(total, self.x[index] * self.x[index])
        return 1.0 / sqrt(total / to_float(self.width) + RMS_EPSILON)

    def forward_hidden(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            for row in iterate_row(learner, self.batch_size):
                self.add_bias(learner, row)
                inverse_rms = self.compute_inverse_rms(row)
                for index in iterate_row(row, self.width):
                    self.y[index] = 0.0 if self.x[index] < 0.0 else self.x[index] * inverse_rms

    def backward_hidden(self, batch: Batch) -> None:
        """With r = 1 / RMS(x), and g the gradient where x > 0, x's gradient is r·(g − x·r²·mean(g·x))."""
        for learner in iterate_learners(batch):
            for row in iterate_row(learner, self.batch_size):
                inverse_rms, total = self.compute_inverse_rms(row), 0.0
                for index in iterate_row(row, self.width):
                    gradient = self.y[index]
                    self.y[index] = gradient = gradient if self.x[index] > 0.0 else 0.0
                    total = accumulate_sum(total, gradient * self.x[index])
                projection = total * inverse_rms * inverse_rms / to_float(self.width)
                for index in iterate_row(row, self.width):
                    self.x[index] = inverse_rms * (self.y[index] - self.x[index] * projection)
                self.add_bias_gradient(learner, row)

    def forward_head(self, batch: Batch) -> None:
        count = self.shared_count
        for learner in iterate_learners(batch):
            for row in iterate_row(learner, self.batch_size):
                self.add_bias(learner, row)
                for shared in range(row * self.width, row * self.width + count):
                    for index in range(shared + count, (row + 1) * self.width, count):
                        output = self.x[shared] + ADVANTAGE_WEIGHT * self.x[index]
                        self.y[index - (row + 1) * count] = (
                            self.value_offset[learner] + self.value_scale[learner] * output
                        )

    def backward_head(self, batch: Batch) -> None:
        count = self.shared_count
        for learner in iterate_learners(batch):
            for row in iterate_row(learner, self.batch_size):
                for shared in range(row * self.width, row * self.width + count):
                    self.x[shared] = 0.0
                    for index in range(shared + count, (row + 1) * self.width, count):
                        gradient = self.value_scale[learner] * self.y[index - (row + 1) * count]
                        self.x[shared] += gradient
                        self.x[index] = ADVANTAGE_WEIGHT * gradient
                self.add_bias_gradient(learner, row)


class _Passes:
    """The buffers for one batch size, and the calls that make up each pass."""

    def __init__(self, op: "FusedMlp", batch_size: int, is_trained: bool) -> None:
        mlp, weights, flat = op.mlp, op.weights, op.weights["network"]
        self.is_pending = False  # between a forward pass and its backward pass
        self.gradient = torch.zeros_like(flat) if is_trained else flat.new_zeros(0)
        self._forward: list[Callable[[], Any]] = []
        self._backward: list[Callable[[], Any]] = []  # in reverse order

        def bind(kernel: Any, state: Any) -> Callable[[], None]:
            return op.backend.bind(kernel, state, (len(flat), 1)).step

        x = self._input = flat.new_zeros(
            len(flat), batch_size, mlp.first.weight.shape[1 if op.limits is not None else 2]
        )
        if op.limits is not None and weights["input_mean"].numel():
            statistics = (weights["input_mean"][:, 0], weights["input_scale"][:, 0], op.limits)
            self._forward.append(bind(_Input.forward, _Input(x.view(-1), *statistics, *x.shape[1:])))
        for layer in (mlp.first, *mlp.layers, mlp.head):
            is_head, has_product = layer is mlp.head, layer is not mlp.first or op.limits is not None
            width, weight = layer.bias.shape[-1], layer.weight.detach()
            product = x.new_zeros(*x.shape[:2], width) if has_product else x
            y = x.new_zeros(*x.shape[:2], *(mlp.head.shape if is_head else [width]))
            state = _Layer(
                x=product.view(-1),
                y=y.view(-1),
                parameters=flat,
                gradient=self.gradient,
                value_offset=weights["value_offset"],
                value_scale=weights["value_scale"],
                bias_start=layer.bias.storage_offset(),
                bias_count=width * has_product,
                parameter_count=flat.shape[1],
                batch_size=batch_size,
                width=width,
                shared_count=mlp.head.shared_count,
            )
            matrix = weight.mT if is_head else weight
            self._forward += [_bind_product(x, matrix, product)] * has_product
            self._forward.append(bind(_Layer.forward_head if is_head else _Layer.forward_hidden, state))
            if is_trained and has_product:
                gradient = self.gradient.as_strided(weight.shape, weight.stride(), weight.storage_offset())
                self._backward += [_bind_product(product, matrix.mT, x)] * (layer is not mlp.first)
                self._backward.append(
                    _bind_product(product.mT, x, gradient)
                    if is_head
                    else _bind_product(x.mT, product, gradient)
                )
            if is_trained:
                self._backward.append(
                    bind(_Layer.backward_head if is_head else _Layer.backward_hidden, state)
                )
            x = y
        self._output = x

    def run_forward(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        for call in self._forward:
            call()
        return self._output.clone()

    def run_backward(self, gradient: Tensor) -> Tensor:
        """Fill `self.gradient`, and return the input's gradient if the input is the first layer's output."""
        self._output.copy_(gradient)
        for call in reversed(self._backward):
            call()
        return self._input


def _bind_product(left: Tensor, right: Tensor, result: Tensor) -> Callable[[], Tensor]:
    if len(left) == 1:
        return partial(torch.mm, left[0], right[0], out=result[0])
    return partial(torch.bmm, left, right, out=result)


class _MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, parameters: Tensor, passes: _Passes) -> Tensor:
        context.passes, passes.is_pending = passes, True
        return passes.run_forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:  # type: ignore[override]
        passes = context.passes
        if not passes.is_pending or torch.is_grad_enabled():
            raise RuntimeError("the fused MLP allows one first-order backward pass; use --backend eager")
        passes.is_pending, input_gradient = False, passes.run_backward(gradient)
        return input_gradient if context.needs_input_grad[0] else None, passes.gradient, None


class FusedMlp:
    def __init__(self, mlp: Mlp, weights: StateDict, limits: Tensor | None, backend: Backend) -> None:
        """weights: the network's live tensors, whose `network`, [L, P], holds the parameters of `mlp`.

        With the preprocessor's `limits`, the input is the observation. Otherwise it is `mlp.first`'s output.
        """
        self.mlp, self.weights, self.limits, self.backend = mlp, weights, limits, backend
        self.parameters = weights["network"].detach().requires_grad_()
        self._passes: dict[tuple[int, bool], _Passes] = {}

    def __call__(self, x: Tensor, is_trained: bool) -> Tensor:
        """Return the values in the reward's unit. Only one trained call may await its backward pass."""
        key = (x.shape[1], is_trained)
        passes = self._passes.get(key) or self._passes.setdefault(key, _Passes(self, *key))
        return _MlpFunction.apply(x, self.parameters, passes) if is_trained else passes.run_forward(x)
