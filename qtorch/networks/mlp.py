"""L multilayer perceptrons as batched matrix products, with an explicit backward pass.

At these sizes, autograd's bookkeeping costs as much as the arithmetic. docs/networks.md gives the layout.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.random import RandomStream
from qtorch.networks.interface import Backward, Inputs, OutputLayer
from qtorch.types import StateDict

ADVANTAGE_WEIGHT = 0.25
VARIANCE_EPSILON = 1e-5
# Normalization discards the input's magnitude, except in relation to the first layer's bias.
_FIRST_BIAS_GAIN = 2.0
backpropagate_relu = torch.ops.aten.threshold_backward.default


class Activation(NamedTuple):
    """A hidden layer's values, scaled to unit length rather than to a unit mean square."""

    normalized: Tensor  # [L, B, H]
    inverse_norm: Tensor  # [L, B, 1]
    rectified: Tensor  # [L, B, H]


class MlpArchitecture:
    """Linear, RMSNorm and ReLU for each hidden layer, then a dueling head (Wang et al. 2016)."""

    def __init__(self, input_width: int, hidden: Sequence[int], action_count: int, fan_in: int) -> None:
        """fan_in: the number of inputs that can be nonzero together; a one-hot group counts as one."""
        self.widths = [input_width, *hidden, 1 + action_count]
        self.parameter_count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))
        self.activation_count = fan_in + sum(self.widths[1:])
        self.buffer_shapes: dict[str, torch.Size] = {}
        self.fan_in = fan_in
        weight_count, bias_start = self.widths[-2] * self.widths[-1], self.parameter_count - self.widths[-1]
        self.output_layer = OutputLayer(
            bias_start - weight_count, weight_count, bias_start, self.widths[-1], 1
        )

    def create_weights(self, learner_count: int, random_stream: RandomStream) -> tuple[Tensor, StateDict]:
        """Draw the hidden layers within ±1/√fan_in, as nn.Linear does. The head is zero."""
        parameters = random_stream.roll(learner_count, self.parameter_count).mul_(2).sub_(1)
        network = self.bind(parameters, {})
        scales = [fan_in**-0.5 for fan_in in (self.fan_in, *self.widths[1:-2])] + [0]
        for weight, bias, scale in zip(network.weights, network.biases, scales, strict=True):
            weight.mul_(scale)
            bias.mul_(scale)
        network.biases[0].mul_(_FIRST_BIAS_GAIN)
        return parameters, {}

    def bind(self, parameters: Tensor, buffers: StateDict) -> "StackedMlp":
        return StackedMlp(parameters, self.widths)


class StackedMlp:
    def __init__(self, parameters: Tensor, widths: Sequence[int]) -> None:
        """parameters: [L, P]; widths: of the input, of each hidden layer, and 1 + A."""
        shapes = list(pairwise(widths))
        blocks = parameters.split([size for rows, columns in shapes for size in (rows * columns, columns)], 1)
        # Each is [L, inputs, outputs]. The head is stored transposed, which is 3x faster for few actions.
        self.weights = [
            block.unflatten(1, shape) for block, shape in zip(blocks[:-2:2], shapes, strict=False)
        ]
        self.weights.append(blocks[-2].unflatten(1, shapes[-1][::-1]).mT)
        self.biases = [block.unsqueeze(1) for block in blocks[1::2]]
        self._transposed_weights = [weight.mT for weight in self.weights]
        # The factors from unit length to a unit mean square, which the next product applies at no cost.
        self._gains = [math.sqrt(width) for width in widths[1:-1]]
        self._epsilons = [parameters.new_tensor(VARIANCE_EPSILON * width) for width in widths[1:-1]]
        self._advantage_weight = parameters.new_tensor(ADVANTAGE_WEIGHT)
        self._head_sizes = (1, widths[-1] - 1)

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.forward(inputs)[0]

    def forward_for_training(self, inputs: Inputs) -> tuple[Tensor, Backward]:
        outputs, activations = self.forward(inputs)
        return outputs, lambda gradient: torch.cat(self.backward(inputs, activations, gradient)[0], 1)

    def forward(self, inputs: Inputs) -> tuple[Tensor, list[Activation]]:
        weight, x = self.weights[0], self.biases[0]
        dense, indices = inputs
        if dense is not None:
            x = torch.baddbmm(x, dense, weight if indices is None else weight[:, : dense.shape[-1]])
        if indices is not None:  # the product with a one-hot vector selects a row
            for index in indices.split(1, -1):
                x = x + weight.gather(1, index.expand(-1, -1, weight.shape[-1]))
        activations = []
        for layer, (gain, epsilon) in enumerate(zip(self._gains, self._epsilons, strict=True), 1):
            # On the CPU these four ops take under half the time of torch's layer_norm.
            norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            inverse_norm = torch.addcmul(epsilon, norm, norm).rsqrt_()
            normalized = x * inverse_norm
            rectified = normalized.relu()
            activations.append(Activation(normalized, inverse_norm, rectified))
            x = torch.baddbmm(self.biases[layer], rectified, self.weights[layer], alpha=gain)
        value, advantages = x.split_with_sizes(self._head_sizes, -1)
        return value.add(advantages, alpha=ADVANTAGE_WEIGHT), activations

    def backward(
        self, inputs: Inputs, activations: list[Activation], gradient: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """From the outputs' gradient, [L, B, A], return two others.

        The first is the parameters', as consecutive [L, any] blocks; the second is that of the first
        linear layer's output, [L, B, H].
        """
        gradient = torch.cat([gradient.sum(-1, keepdim=True), gradient * self._advantage_weight], -1)
        blocks: list[Tensor] = []  # in reverse order
        for layer in range(len(activations), 0, -1):
            (normalized, inverse_norm, rectified), gain = activations[layer - 1], self._gains[layer - 1]
            left, right = (rectified, gradient) if blocks else (gradient, rectified)
            # With beta=0, baddbmm is a scaled bmm that ignores its first argument.
            weight_gradient = torch.baddbmm(self._advantage_weight, left.mT, right, beta=0, alpha=gain)
            blocks += [gradient.sum(1), weight_gradient.flatten(1)]
            gradient = torch.baddbmm(rectified, gradient, self._transposed_weights[layer], beta=0, alpha=gain)
            projection = (gradient * rectified).sum(-1, keepdim=True)
            gradient = backpropagate_relu(gradient, rectified, 0)
            gradient.addcmul_(normalized, projection, value=-1).mul_(inverse_norm)
        blocks += [gradient.sum(1), self._compute_first_weight_gradient(inputs, gradient).flatten(1)]
        return blocks[::-1], gradient

    def _compute_first_weight_gradient(self, inputs: Inputs, gradient: Tensor) -> Tensor:
        """gradient: [L, B, H]; the result: [L, inputs, H]."""
        dense, indices = inputs
        if indices is None:
            assert dense is not None
            return torch.bmm(dense.mT, gradient)
        result = gradient.new_zeros(self.weights[0].shape)
        if dense is not None:
            result[:, : dense.shape[-1]] = torch.bmm(dense.mT, gradient)
        for index in indices.split(1, -1):
            result.scatter_add_(1, index.expand_as(gradient), gradient)
        return result
