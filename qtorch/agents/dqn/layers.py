"""The built-in networks, as modules that hold L learners' weights. docs/networks.md gives their layout."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from qtorch.agents.dqn.preprocessing import Inputs, Preprocessor
from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most
from qtorch.spaces.observations import ImageLayout

ADVANTAGE_WEIGHT = 0.25
RMS_EPSILON = 1e-5
_MAX_UNSTRIDED_SIZE = 12  # by default, a convolution whose input is larger on both axes has stride 2
# Normalization discards the input's magnitude, except in relation to the first layer's bias.
_FIRST_BIAS_GAIN = 2.0


def check_weight_count(count: int, cause: str = "--hidden, --channels") -> None:
    require_at_most("the networks' weights", count, limits.NETWORK_WEIGHTS, f"lower {cause} or --seeds")


def _create_parameter(*shape: int, fan_in: float) -> nn.Parameter:
    """Sample within ±1/√fan_in, as nn.Linear does."""
    check_weight_count(math.prod(shape))
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in))


class StackedLinear(nn.Module):
    def __init__(self, learner_count: int, input_width: int, output_width: int, fan_in: int) -> None:
        super().__init__()
        self.weight = _create_parameter(learner_count, input_width, output_width, fan_in=fan_in)
        self.bias = _create_parameter(learner_count, 1, output_width, fan_in=fan_in)

    def forward(self, x: Tensor, indices: Tensor | None = None) -> Tensor:
        """x, [L, B, D], has the first D inputs. The rest are 1 at the negative `indices`, [L, B, C]."""
        if indices is None:
            return torch.baddbmm(self.bias, x, self.weight)
        weight, starts = self.weight, torch.arange(len(indices), device=indices.device).view(-1, 1, 1)
        rows = weight.flatten(0, 1).index_select(0, (indices + (starts + 1) * weight.shape[1]).flatten())
        rows = rows.unflatten(0, indices.shape)
        result = self.bias + (rows.sum(2) if indices.shape[2] > 1 else rows.squeeze(2))
        return result.baddbmm(x, weight[:, : x.shape[-1]]) if x.shape[-1] else result


class Head(nn.Module):
    """K outputs for each action. A dueling head (Wang et al. 2016) adds K that all actions share."""

    def __init__(self, learner_count: int, input_width: int, shape: Sequence[int], is_dueling: bool) -> None:
        """shape: (A,) or (A, K)."""
        super().__init__()
        self.shape, self.shared_count = tuple(shape), math.prod(shape[1:]) * is_dueling
        width, fan_in = self.shared_count + math.prod(shape), math.inf if is_dueling else input_width
        self.weight = _create_parameter(learner_count, width, input_width, fan_in=fan_in)
        self.bias = _create_parameter(learner_count, 1, width, fan_in=fan_in)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.baddbmm(self.bias, x, self.weight.mT)
        if len(self.shape) > 1:
            x = x.unflatten(-1, (-1, self.shape[1]))
        if not self.shared_count:
            return x
        value, advantages = x.split_with_sizes((1, self.shape[0]), 2)
        return value.add(advantages, alpha=ADVANTAGE_WEIGHT)

    def map_actions(self, indices: Tensor, action_count: int) -> None:
        """Make action i become `indices[i]` of `action_count`. Any other gets the mean of their outputs."""

        def map_rows(rows: Tensor) -> Tensor:
            actions = rows[:, self.shared_count :].unflatten(1, (len(indices), -1))
            mapped = actions.mean(1, keepdim=True).repeat(1, action_count, 1, 1)
            mapped[:, indices] = actions
            return torch.cat([rows[:, : self.shared_count], mapped.flatten(1, 2)], 1)

        self.weight.data, self.bias.data = map_rows(self.weight.data), map_rows(self.bias.data.mT).mT
        self.shape = (action_count, *self.shape[1:])

    def rescale(self, factor: Tensor, shift: Tensor) -> None:
        """Make each output y become factor·y + shift. Both are [L, 1, 1]."""
        self.weight.mul_(factor)
        self.bias.mul_(factor)[..., : self.shared_count or None].add_(shift)


class StackedConvolution(nn.Module):
    """A convolution without padding, and a ReLU. The learners are its groups: maps are [B, L·C, H, W]."""

    def __init__(self, learner_count: int, image: ImageLayout, channels: int, size: int) -> None:
        """size: of the kernel, with a stride of half of it; 0 for the default, 3×3."""
        super().__init__()
        self.stride = max(size // 2, 1) if size else 1 + (min(image[:2]) > _MAX_UNSTRIDED_SIZE)
        size = size or 3
        if min(image[:2]) < size:
            raise UsageError(
                f"a {size}×{size} convolution does not fit its {image.height}×{image.width} input; "
                "list fewer --channels"
            )
        height, width = ((extent - size) // self.stride + 1 for extent in image[:2])
        self.output, fan_in = ImageLayout(height, width, channels), image.channels * size**2
        self.weight = _create_parameter(learner_count, channels, image.channels, size, size, fan_in=fan_in)
        self.bias = _create_parameter(learner_count, channels, fan_in=fan_in)

    def forward(self, maps: Tensor) -> Tensor:
        weight, bias = self.weight.flatten(0, 1), self.bias.flatten()
        return functional.conv2d(maps, weight, bias, self.stride, groups=len(self.weight)).relu_()


def choose_channels(image: ImageLayout) -> tuple[int, ...]:
    """Return 16 channels for the first layer, and 32 for each further one that the image's size needs."""
    channels, size = [16], min(image[:2])
    while (size := (size - 1) // 2) > _MAX_UNSTRIDED_SIZE:
        channels.append(32)
    return tuple(channels)


class ConvolutionalBranch(nn.Module):
    def __init__(
        self, learner_count: int, image: ImageLayout, channels: Sequence[int], sizes: Sequence[int] | None
    ) -> None:
        super().__init__()
        self.image, self.layers = image, nn.Sequential()
        for count, size in zip(channels, sizes or [0] * len(channels), strict=True):
            self.layers.append(layer := StackedConvolution(learner_count, image, count, size))
            image = layer.output
        self.width = math.prod(image[:3])

    def forward(self, pixels: Tensor) -> Tensor:
        """From [L, B, D] to [L, B, H·W·C]. The channels stay last in memory, which is fastest."""
        maps = self.image.unflatten(pixels).permute(1, 2, 3, 0, 4).flatten(3).permute(0, 3, 1, 2)
        return self.layers(maps).unflatten(1, (len(pixels), -1)).permute(1, 0, 3, 4, 2).flatten(2)


class Mlp(nn.Module):
    """A convolutional branch for each image, then the hidden layers, then the head."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        branches: Sequence[ConvolutionalBranch],
        hidden: Sequence[int],
        output_shape: Sequence[int],
        is_plain: bool,
    ) -> None:
        """is_plain: ReLU without RMSNorm, and a linear head."""
        super().__init__()
        learner_count = len(preprocessor.mean)
        change = sum(branch.width - math.prod(branch.image[:3]) for branch in branches)
        widths = [preprocessor.width + change, *hidden, math.prod(output_shape)]
        check_weight_count(learner_count * sum(map(math.prod, pairwise(widths))))
        # A one-hot group counts as one input.
        first = StackedLinear(learner_count, widths[0], widths[1], preprocessor.column_count + change)
        first.bias.data *= 1 if is_plain else _FIRST_BIAS_GAIN
        self.branches, self.first = nn.ModuleList(branches), first
        self.layers = nn.ModuleList(StackedLinear(learner_count, *pair, pair[0]) for pair in pairwise(hidden))
        self.head = Head(learner_count, hidden[-1], output_shape, not is_plain)
        self.is_plain = is_plain

    def forward(self, inputs: Inputs) -> Tensor:
        x = self._activate(self.apply_first_layer(inputs))
        for layer in self.layers:
            x = self._activate(layer(x))
        return self.head(x)

    def apply_first_layer(self, inputs: Inputs) -> Tensor:
        x = inputs.dense
        if inputs.images:
            features = [branch(image) for branch, image in zip(self.branches, inputs.images, strict=True)]
            x = torch.cat([*features, x], -1) if x.shape[-1] or len(features) > 1 else features[0]
        return self.first(x, inputs.indices)

    def shrink_inputs(self, amount: Tensor) -> None:
        """Lower the RMS of each input's weights by `amount`, [L, 1] (a group lasso), and restore their sum.

        The inputs compete, which removes those that only help to memorize noise. The normalization that
        follows ignores the layer's scale, so no gradient would oppose a decay of all inputs together.
        """
        weight = self.first.weight
        rms = weight.square().mean(-1).sqrt()
        shrunk = (rms - amount.minimum(rms.amax(1, keepdim=True) / 2)).clamp_(min=0)
        shrunk *= rms.sum(1, keepdim=True) / shrunk.sum(1, keepdim=True)
        weight.mul_((shrunk / rms).nan_to_num_(0).unsqueeze(-1))

    def _activate(self, x: Tensor) -> Tensor:
        return (x if self.is_plain else functional.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)).relu()

    def rescale(self, factor: Tensor, shift: Tensor) -> None:
        self.head.rescale(factor, shift)
