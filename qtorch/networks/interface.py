"""What a learner requires of a stack of L networks. B is the batch size and P the parameter count."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Size, Tensor

from qtorch.kernels.random import RandomStream
from qtorch.types import StateDict

# From the gradient of the loss with respect to the outputs, [L, B, A], to that of the parameters, [L, P].
Backward = Callable[[Tensor], Tensor]


class Inputs(NamedTuple):
    """Preprocessed observations. The input vector is `dense`, followed by a one-hot part."""

    dense: Tensor | None  # [L, B, D]
    indices: Tensor | None  # [L, B, C]: the indices of the one-hot part's ones in the input vector

    @property
    def batch_shape(self) -> Size:
        """[L, B]."""
        part = self.indices if self.dense is None else self.dense
        assert part is not None
        return part.shape[:2]


class OutputLayer(NamedTuple):
    """The last linear layer's ranges among the P parameters. They are empty if the layer is not known."""

    weight_start: int = 0
    weight_count: int = 0
    bias_start: int = 0
    bias_count: int = 0
    shifted_count: int = 0  # adding a constant to this many biases adds it to every output


class StackedNetwork(Protocol):
    """L networks of one architecture, from inputs to normalized Q-values."""

    def __call__(self, inputs: Inputs) -> Tensor:
        """Return the outputs, [L, B, A]."""

    def forward_for_training(self, inputs: Inputs) -> tuple[Tensor, Backward]:
        """Return the outputs, [L, B, A], and their backward pass."""


class Architecture(Protocol):
    """Describes one network, and holds no weights."""

    parameter_count: int
    output_layer: OutputLayer
    activation_count: int  # per sample
    buffer_shapes: dict[str, Size]  # the tensors that are stored but not trained

    def create_weights(self, learner_count: int, random_stream: RandomStream) -> tuple[Tensor, StateDict]:
        """Return initial parameters, [L, P], and buffers, each [L, ...]."""

    def bind(self, parameters: Tensor, buffers: StateDict) -> StackedNetwork:
        """Return the networks that view these tensors, without a copy."""
