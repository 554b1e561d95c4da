"""L convolutional networks as one grouped convolution per layer, followed by the stacked MLP."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qtorch.errors import UsageError
from qtorch.kernels.random import RandomStream
from qtorch.networks.interface import Backward, Inputs
from qtorch.networks.mlp import MlpArchitecture, backpropagate_relu
from qtorch.networks.preprocessing import ImageLayout
from qtorch.types import StateDict

_KERNEL_SIZE = 3
_MAX_UNSTRIDED_SIZE = 12  # a layer whose input is larger than this on both axes has stride 2


class _Convolution(NamedTuple):
    weight_shape: tuple[int, int, int, int]  # output channels, input channels, height, width
    stride: int
    output_height: int
    output_width: int


def _plan_convolutions(image: ImageLayout, channels: Sequence[int]) -> list[_Convolution]:
    height, width = image.height, image.width
    convolutions: list[_Convolution] = []
    for inputs, outputs in pairwise([image.channels, *channels]):
        if min(height, width) < _KERNEL_SIZE:
            raise UsageError(
                f"--channels lists {len(channels)} layers, but a {image.height}×{image.width} image "
                f"allows at most {len(convolutions)}; list fewer"
            )
        stride = 2 if min(height, width) > _MAX_UNSTRIDED_SIZE else 1
        height, width = ((size - _KERNEL_SIZE) // stride + 1 for size in (height, width))
        convolutions.append(
            _Convolution((outputs, inputs, _KERNEL_SIZE, _KERNEL_SIZE), stride, height, width)
        )
    return convolutions


def choose_channels(image: ImageLayout) -> tuple[int, ...]:
    """Return 16 channels for the first layer, and 32 for each further one that the image's size needs."""
    channels: tuple[int, ...] = (16,)
    while min(_plan_convolutions(image, channels)[-1][2:]) > _MAX_UNSTRIDED_SIZE:
        channels += (32,)
    return channels


class CnnArchitecture:
    """A 3×3 convolution without padding and a ReLU for each entry of `channels`, then the MLP."""

    def __init__(
        self, image: ImageLayout, channels: Sequence[int], hidden: Sequence[int], action_count: int
    ) -> None:
        self.image, self.convolutions = image, _plan_convolutions(image, channels)
        feature_counts = [
            each.weight_shape[0] * each.output_height * each.output_width for each in self.convolutions
        ]
        self.mlp = MlpArchitecture(feature_counts[-1], hidden, action_count, feature_counts[-1])
        shapes = [each.weight_shape for each in self.convolutions]
        self.block_sizes = [size for shape in shapes for size in (math.prod(shape), shape[0])]
        self.parameter_count = sum(self.block_sizes) + self.mlp.parameter_count
        layer, start = self.mlp.output_layer, sum(self.block_sizes)
        self.output_layer = layer._replace(
            weight_start=start + layer.weight_start, bias_start=start + layer.bias_start
        )
        self.buffer_shapes: dict[str, torch.Size] = {}
        self.activation_count = math.prod(image[:3]) + sum(feature_counts) + self.mlp.activation_count

    def create_weights(self, learner_count: int, random_stream: RandomStream) -> tuple[Tensor, StateDict]:
        """Draw each layer within ±1/√fan_in, as nn.Conv2d does."""
        blocks = [
            random_stream.roll(learner_count, math.prod(shape) + shape[0]).mul_(2).sub_(1)
            / math.sqrt(math.prod(shape[1:]))
            for shape, *_ in self.convolutions
        ]
        return torch.cat([*blocks, self.mlp.create_weights(learner_count, random_stream)[0]], 1), {}

    def bind(self, parameters: Tensor, buffers: StateDict) -> "StackedCnn":
        return StackedCnn(parameters, self)


class StackedCnn:
    """The learners are the groups of each convolution, so feature maps are [B, L·C, H, W]."""

    def __init__(self, parameters: Tensor, architecture: CnnArchitecture) -> None:
        *blocks, mlp_parameters = parameters.split(
            [*architecture.block_sizes, architecture.mlp.parameter_count], 1
        )
        self._layers = list(zip(blocks[::2], blocks[1::2], architecture.convolutions, strict=True))
        self._mlp = architecture.mlp.bind(mlp_parameters, {})
        self._image, self._learner_count = architecture.image, len(parameters)

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.forward_for_training(inputs)[0]

    def forward_for_training(self, inputs: Inputs) -> tuple[Tensor, Backward]:
        assert inputs.dense is not None
        maps, kernels = [self._merge_learners(self._image.unflatten(inputs.dense))], []
        for weight, bias, convolution in self._layers:
            kernels.append(weight.reshape(-1, *convolution.weight_shape[1:]))
            x = functional.conv2d(
                maps[-1], kernels[-1], bias.flatten(), convolution.stride, groups=self._learner_count
            )
            maps.append(x.relu_())
        features = maps[-1].unflatten(1, (self._learner_count, -1)).permute(1, 0, 3, 4, 2)  # [L, B, H, W, C]
        mlp_inputs = Inputs(features.flatten(2), None)
        outputs, activations = self._mlp.forward(mlp_inputs)

        def backward(gradient: Tensor) -> Tensor:
            blocks, gradient = self._mlp.backward(mlp_inputs, activations, gradient)
            gradient = torch.bmm(gradient, self._mlp.weights[0].mT).view(features.shape)
            return torch.cat(self._backpropagate(maps, kernels, self._merge_learners(gradient)) + blocks, 1)

        return outputs, backward

    @staticmethod
    def _merge_learners(images: Tensor) -> Tensor:
        """From [L, B, H, W, C] to [B, L·C, H, W], with the channels last in memory."""
        return images.permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)

    def _backpropagate(self, maps: list[Tensor], kernels: list[Tensor], gradient: Tensor) -> list[Tensor]:
        """Return the convolutions' gradients as [L, any] blocks. gradient: that of the last of `maps`."""
        blocks: list[Tensor] = []
        for layer, (_, bias, convolution) in reversed(list(enumerate(self._layers))):
            gradient, *gradients = torch.ops.aten.convolution_backward(
                backpropagate_relu(gradient, maps[layer + 1], 0),
                maps[layer],
                kernels[layer],
                bias_sizes=[bias.numel()],
                stride=[convolution.stride] * 2,
                padding=[0, 0],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=self._learner_count,
                output_mask=[layer > 0, True, True],
            )
            blocks = [each.reshape(self._learner_count, -1) for each in gradients] + blocks
        return blocks
