"""A network's forward and backward passes as stages: SIMD kernels where they apply, otherwise torch ops."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qtorch.kernels.backends.interface import Backend, Stage
from qtorch.kernels.simd import VECTOR_WIDTH
from qtorch.networks.interface import Architecture, Backward, Inputs
from qtorch.networks.mlp import MlpArchitecture
from qtorch.networks.mlp_kernels import SCRATCH_MATRIX_COUNT, BackwardPass, ForwardPass
from qtorch.types import StateDict

# Beyond these sizes torch's overhead is negligible, and its matrix products use the cache better.
_MAX_WIDTH = 256
_MAX_BATCH_SIZE = 1024


def can_fuse_mlp(architecture: MlpArchitecture) -> bool:
    widths, fan_in = architecture.widths, architecture.fan_in
    return max(fan_in, *widths[1:]) <= _MAX_WIDTH and not any(width % VECTOR_WIDTH for width in widths[1:-1])


class NetworkPasses:
    """Each stage reads and writes the tensors that it is given. The kernels do not check `inputs.indices`."""

    def __init__(
        self, architecture: Architecture, parameters: Tensor, buffers: StateDict, backend: Backend
    ) -> None:
        self._network = architecture.bind(parameters, buffers)
        self._parameters, self._thread_count = parameters, backend.thread_count
        self._fused_widths: list[int] = []
        if (
            backend.name == "fused"
            and isinstance(architecture, MlpArchitecture)
            and can_fuse_mlp(architecture)
        ):
            self._fused_widths = architecture.widths

    def _can_fuse(self, inputs: Inputs) -> bool:
        return bool(self._fused_widths) and inputs.batch_shape[1] <= _MAX_BATCH_SIZE

    def create_forward_stage(self, inputs: Inputs, outputs: Tensor) -> Stage:
        """outputs: [L, B, A]."""
        if self._can_fuse(inputs):
            return self._create_forward_kernel(inputs, outputs, keeps_activations=False)

        def run_forward() -> None:
            outputs.copy_(self._network(inputs))

        return run_forward

    def create_training_stages(
        self, inputs: Inputs, outputs: Tensor, output_gradient: Tensor, gradient: Tensor
    ) -> tuple[Stage, Stage]:
        """Return the forward and the backward stage. output_gradient: [L, B, A]; gradient: [L, P]."""
        if self._can_fuse(inputs):
            kernel = self._create_forward_kernel(inputs, outputs, keeps_activations=True)
            size = max(kernel.batch_size, kernel.max_width) * max(self._fused_widths[1:])
            scratch = gradient.new_empty(self._thread_count * SCRATCH_MATRIX_COUNT * size)
            return kernel, BackwardPass(kernel, output_gradient.view(-1), gradient, scratch, size)
        pending: list[Backward] = []

        def run_forward() -> None:
            result, backward = self._network.forward_for_training(inputs)
            outputs.copy_(result)
            pending.append(backward)

        def run_backward() -> None:
            gradient.copy_(pending.pop()(output_gradient))

        return run_forward, run_backward

    def _create_forward_kernel(self, inputs: Inputs, outputs: Tensor, keeps_activations: bool) -> ForwardPass:
        parameters, widths, (learner_count, batch_size) = (
            self._parameters,
            self._fused_widths,
            inputs.batch_shape,
        )
        dense = parameters.new_empty(0) if inputs.dense is None else inputs.dense
        indices = torch.empty(0, dtype=torch.int64) if inputs.indices is None else inputs.indices
        layer_count, max_width = len(widths) - 2, max(widths[1:-1])
        row_count = (learner_count if keeps_activations else self._thread_count) * layer_count * batch_size
        layer_sizes = [(rows + 1) * columns for rows, columns in pairwise(widths[:-1])]
        return ForwardPass(
            parameters=parameters,
            parameter_count=parameters.shape[1],
            widths=torch.tensor(widths),
            offsets=torch.tensor([0, *accumulate(layer_sizes)]),
            layer_count=layer_count,
            max_width=max_width,
            batch_size=batch_size,
            dense=dense.view(-1),
            dense_width=dense.shape[-1],
            indices=indices.view(-1),
            index_count=indices.shape[-1],
            normalized=parameters.new_empty(row_count * max_width),
            rectified=parameters.new_empty(row_count * max_width),
            inverse_norms=parameters.new_empty(row_count),
            keeps_activations=int(keeps_activations),
            outputs=outputs.view(-1),
        )
