"""The dueling MLP of layers.py as one autograd op, for the CPU. Its tests compare the two.

At the sizes of a DQN, dispatching a torch op takes longer than its arithmetic. Here the matrix products are
torch's, on buffers that are reused, and everything between two of them is one compiled kernel.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.agents.dqn.layers import ADVANTAGE_WEIGHT, RMS_EPSILON, Mlp
from qtorch.agents.dqn.preprocessing import standardize
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.primitives import (
    Batch,
    accumulate_sum,
    iterate_learners,
    iterate_row,
    sqrt,
    to_float,
    where,
)
from qtorch.types import StateDict

MAX_FUSED_BATCH_SIZE = 1024  # larger batches gain little, and their buffers would be kept
_MIN_TILE_COST = 2**22  # multiplications; fewer take less time than waking a thread
type Calls = list[Callable[[], Any]]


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
                    mean, scale = self.mean[statistic], self.scale[statistic]
                    self.x[index] = standardize(self.x[index], mean, scale, self.limits[column])


class _Layer(NamedTuple):
    """What follows a matrix product: the bias, then the activation or the dueling sum."""

    x: Any  # the product, [L·B, width]. The bias is added in place, and the backward pass leaves its gradient
    y: Any  # the result, [L·B, any]. The backward pass finds its gradient here
    parameters: Any  # [L, P]
    gradient: Any
    value_offset: Any  # [L, 1]
    value_scale: Any
    parameter_count: int
    batch_size: int
    width: int
    bias_start: int  # among the P parameters
    bias_count: int  # `width`, or 0 if x includes the bias
    shared_count: int  # K for the head, and 0 for a hidden layer

    def forward(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            bias_start = learner * self.parameter_count + self.bias_start
            for row in iterate_row(learner, self.batch_size):
                for column in range(self.bias_count):
                    self.x[row * self.width + column] += self.parameters[bias_start + column]
                if self.shared_count:
                    self.combine_head(row, self.value_offset[learner], self.value_scale[learner])
                else:
                    self.activate(row)

    def backward(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            bias_start = learner * self.parameter_count + self.bias_start
            for column in range(self.bias_count):
                self.gradient[bias_start + column] = 0.0
            for row in iterate_row(learner, self.batch_size):
                if self.shared_count:
                    self.backpropagate_head(row, self.value_scale[learner])
                else:
                    self.backpropagate_activation(row)
                for column in range(self.bias_count):
                    self.gradient[bias_start + column] += self.x[row * self.width + column]

    def compute_inverse_rms(self, row: int) -> Any:
        total = 0.0
        for index in iterate_row(row, self.width):
            total = accumulate_sum(total, self.x[index] * self.x[index])
        return 1.0 / sqrt(total / to_float(self.width) + RMS_EPSILON)

    def activate(self, row: int) -> None:
        inverse_rms = self.compute_inverse_rms(row)
        for index in iterate_row(row, self.width):
            self.y[index] = 0.0 if self.x[index] < 0.0 else self.x[index] * inverse_rms

    def backpropagate_activation(self, row: int) -> None:
        """With r = 1 / RMS(x), and g the gradient where x > 0, x's gradient is r·(g − x·r²·mean(g·x))."""
        inverse_rms, total = self.compute_inverse_rms(row), 0.0
        for index in iterate_row(row, self.width):
            self.y[index] = gradient = where(self.x[index] > 0.0, self.y[index], 0.0)
            total = accumulate_sum(total, gradient * self.x[index])
        projection = total * inverse_rms * inverse_rms / to_float(self.width)
        for index in iterate_row(row, self.width):
            self.x[index] = inverse_rms * (self.y[index] - self.x[index] * projection)

    def combine_head(self, row: int, offset: float, scale: float) -> None:
        count = self.shared_count
        for shared in range(row * self.width, row * self.width + count):
            for index in range(shared + count, (row + 1) * self.width, count):
                output = self.x[shared] + ADVANTAGE_WEIGHT * self.x[index]
                self.y[index - (row + 1) * count] = offset + scale * output

    def backpropagate_head(self, row: int, scale: float) -> None:
        count = self.shared_count
        for shared in range(row * self.width, row * self.width + count):
            self.x[shared] = 0.0
            for index in range(shared + count, (row + 1) * self.width, count):
                gradient = scale * self.y[index - (row + 1) * count]
                self.x[shared] += gradient
                self.x[index] = ADVANTAGE_WEIGHT * gradient


def _bind_product(left: Tensor, right: Tensor, result: Tensor) -> Callable[[], Tensor]:
    if len(left) == 1:
        return partial(torch.mm, left[0], right[0], out=result[0])
    return partial(torch.bmm, left, right, out=result)


def _call_in_order(calls: Calls) -> None:
    for call in calls:
        call()


class _Passes:
    """The buffers for one batch size, and each thread's calls.

    A tile of learners takes a whole pass while its data is in the cache. No tile depends on the thread count.
    """

    def __init__(self, op: "FusedMlp", x: Tensor, is_trained: bool) -> None:
        flat = op.weights["network"]
        self.is_pending = False  # between a forward pass and its backward pass
        self.gradient = torch.zeros_like(flat if is_trained else flat[:, :0])
        self._input, self._output = flat.new_zeros(x.shape), flat.new_zeros(*x.shape[:2], *op.mlp.head.shape)
        tile_count = min(max(x.shape[1] * flat.numel() // _MIN_TILE_COST, 1), len(x))
        worker_count = min(op.backend.thread_count, tile_count)
        self._pool = ThreadPoolExecutor(worker_count)  # it starts threads only on demand
        self._forward: list[Calls] = [[] for _ in range(worker_count)]
        self._backward: list[Calls] = [[] for _ in range(worker_count)]
        for tile in range(tile_count):
            learners = slice(len(x) * tile // tile_count, len(x) * (tile + 1) // tile_count)
            forward, backward = self._bind_tile(op, learners)
            self._forward[tile * worker_count // tile_count] += forward
            self._backward[tile * worker_count // tile_count] += reversed(backward)

    def _bind_tile(self, op: "FusedMlp", learners: slice) -> tuple[Calls, Calls]:
        """Return the calls of the forward pass, and those of the backward pass in reverse order."""
        mlp, x, gradient = op.mlp, self._input[learners], self.gradient[learners]
        weights = {name: tensor[learners] for name, tensor in op.weights.items()}
        shared = (weights["network"], gradient, weights["value_offset"], weights["value_scale"])
        shared_count = mlp.head.shared_count
        forward: Calls = []
        backward: Calls = []

        def bind(kernel: Any, state: Any) -> Callable[[], None]:
            return op.backend.bind(kernel, state, (len(x), 1)).step

        if op.limits is not None and weights["input_mean"].numel():
            statistics = (weights["input_mean"][:, 0], weights["input_scale"][:, 0], op.limits)
            forward.append(bind(_Input.forward, _Input(x.view(-1), *statistics, *x.shape[1:])))
        for layer in (mlp.first, *mlp.layers, mlp.head):
            is_head, has_product = layer is mlp.head, layer is not mlp.first or op.limits is not None
            width, weight = layer.bias.shape[-1], layer.weight.detach()[learners]
            product = x.new_zeros(*x.shape[:2], width) if has_product else x
            y = self._output[learners] if is_head else torch.zeros_like(product)
            sizes = (shared[0].shape[1], x.shape[1], width, layer.bias.storage_offset(), width * has_product)
            state = _Layer._make((product.view(-1), y.view(-1), *shared, *sizes, shared_count * is_head))
            matrix = weight.mT if is_head else weight
            forward += [_bind_product(x, matrix, product)] * has_product + [bind(_Layer.forward, state)]
            if gradient.numel() and has_product:
                result = gradient.as_strided(weight.shape, weight.stride(), weight.storage_offset())
                left, right = (product, x) if is_head else (x, product)
                backward += [_bind_product(product, matrix.mT, x)] * (layer is not mlp.first)
                backward.append(_bind_product(left.mT, right, result))
            backward += [bind(_Layer.backward, state)] if gradient.numel() else []
            x = y
        return forward, backward

    def _run(self, workers: list[Calls]) -> None:
        futures = [self._pool.submit(_call_in_order, calls) for calls in workers[1:]]
        _call_in_order(workers[0])
        for future in futures:
            future.result()

    def run_forward(self, x: Tensor) -> Tensor:
        self._input.copy_(x)
        self._run(self._forward)
        return self._output.clone()

    def run_backward(self, gradient: Tensor) -> Tensor:
        """Fill `self.gradient`, and return the input's gradient if the input is the first layer's output."""
        self._output.copy_(gradient)
        self._run(self._backward)
        return self._input


class _MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, parameters: Tensor, passes: _Passes) -> Tensor:
        context.passes, passes.is_pending = passes, True
        return passes.run_forward(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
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
        passes = self._passes.get(key) or self._passes.setdefault(key, _Passes(self, x, is_trained))
        return _MlpFunction.apply(x, self.parameters, passes) if is_trained else passes.run_forward(x)
