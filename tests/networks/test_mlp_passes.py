"""The explicit forward and backward passes, against torch's own layers and autograd."""

import pytest
import torch
from builders import CPU, make_column
from torch import nn
from torch.nn import functional

from qtorch.agents.deep.optimizer import create_adam
from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.backends.fused import FusedBackend
from qtorch.kernels.random import RandomStream
from qtorch.networks.cnn import CnnArchitecture
from qtorch.networks.interface import Inputs
from qtorch.networks.mlp import MlpArchitecture
from qtorch.networks.passes import NetworkPasses, can_fuse_mlp
from qtorch.networks.preprocessing import ImageLayout


def compute_reference_outputs(parameters, x, hidden, action_count):
    """One learner's outputs for the input vectors `x`, by the layout in docs/networks.md."""
    for width in hidden:
        block, parameters = parameters.tensor_split([(x.shape[-1] + 1) * width])
        matrix = block.view(-1, width)
        x = functional.rms_norm(x @ matrix[:-1] + matrix[-1], [width], eps=1e-5).relu()
    weight, bias = parameters.tensor_split([(1 + action_count) * x.shape[-1]])
    head = functional.linear(x, weight.view(1 + action_count, -1), bias)
    return head[:, :1] + 0.25 * head[:, 1:]


def assert_passes_match(architecture, backend, parameters, inputs, compute_expected):
    leaves = parameters.clone().requires_grad_()
    expected = torch.stack([compute_expected(row, learner) for learner, row in enumerate(leaves)])
    outputs, inference_outputs, output_gradient = (torch.randn_like(expected) for _ in range(3))
    passes, gradient = NetworkPasses(architecture, parameters, {}, backend), torch.randn_like(parameters)
    forward, backward = passes.create_training_stages(inputs, outputs, output_gradient, gradient)
    stages = [forward, passes.create_forward_stage(inputs, inference_outputs), backward]
    assert all(map(callable, stages)) == (backend.name == "eager")
    backend.bind_stages(stages, len(parameters), cost=10**9)()
    torch.testing.assert_close(outputs, expected.detach(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(inference_outputs, outputs)
    expected_gradient = torch.autograd.grad(expected, leaves, output_gradient)[0]
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("dense_width", "group_count", "hidden", "batch_size", "action_count"),
    [(5, 0, (32,), 1, 1), (0, 1, (64, 32), 7, 3), (3, 2, (32, 96, 64), 130, 6)],
)
def test_mlp_matches_autograd(fused, dense_width, group_count, hidden, batch_size, action_count):
    torch.manual_seed(0)
    architecture = MlpArchitecture(
        dense_width + 3 * group_count, hidden, action_count, dense_width + group_count
    )
    parameters = 0.3 * torch.randn(3, architecture.parameter_count)
    dense, levels = torch.randn(3, batch_size, dense_width), torch.randint(3, (3, batch_size, group_count))
    vectors = torch.cat([dense, functional.one_hot(levels, 3).flatten(2)], -1)
    indices = levels + dense_width + 3 * torch.arange(group_count)
    assert can_fuse_mlp(architecture)
    assert_passes_match(
        architecture,
        FusedBackend(2) if fused else EagerBackend(CPU),
        parameters,
        Inputs(dense if dense_width else None, indices if group_count else None),
        lambda row, learner: compute_reference_outputs(row, vectors[learner], hidden, action_count),
    )


def test_widths_that_are_not_whole_vectors_are_not_fused():
    assert not can_fuse_mlp(MlpArchitecture(4, (64, 40), 2, 4))


@pytest.mark.parametrize("channels_first", [False, True])
def test_cnn_matches_autograd(channels_first):
    torch.manual_seed(0)
    architecture = CnnArchitecture(ImageLayout(13, 15, 2, channels_first), (4, 3), (8,), 3)
    parameters, images = 0.3 * torch.randn(2, architecture.parameter_count), torch.randn(2, 5, 2, 13, 15)

    def compute_expected(row, learner):
        first_weight, first_bias, second_weight, second_bias, rest = row.tensor_split([72, 76, 184, 187])
        x = functional.conv2d(images[learner], first_weight.view(4, 2, 3, 3), first_bias, stride=2).relu()
        x = functional.conv2d(x, second_weight.view(3, 4, 3, 3), second_bias).relu()
        return compute_reference_outputs(rest, x.movedim(1, -1).flatten(1), (8,), 3)

    inputs = Inputs((images if channels_first else images.movedim(2, -1)).flatten(2), None)
    assert_passes_match(architecture, EagerBackend(CPU), parameters, inputs, compute_expected)


@pytest.mark.parametrize("backend", [EagerBackend(CPU), FusedBackend(1)], ids=lambda backend: backend.name)
def test_stacked_training_matches_torch_adamw_with_clipping(backend):
    torch.manual_seed(0)
    architecture, learning_rates = MlpArchitecture(5, (8,), 2, 3), (0.01, 0.1)
    parameters = architecture.create_weights(2, RandomStream(0, CPU))[0]
    parameters += 0.1 * torch.randn_like(parameters)
    dense, levels = torch.randn(2, 7, 2), torch.randint(3, (2, 7, 1))
    vectors, expected = torch.cat([dense, functional.one_hot(levels[..., 0], 3)], -1), []
    for learner, learning_rate in enumerate(learning_rates):
        row = nn.Parameter(parameters[learner].clone())
        optimizer = torch.optim.AdamW([row], learning_rate, weight_decay=0.3)
        for _ in range(5):
            optimizer.zero_grad()
            compute_reference_outputs(row, vectors[learner], (8,), 2).square().sum().backward()
            nn.utils.clip_grad_norm_([row], 0.5)
            optimizer.step()
        expected.append(compute_reference_outputs(row.detach(), vectors[learner], (8,), 2))

    network, inputs = architecture.bind(parameters, {}), Inputs(dense, levels + 2)
    adam = create_adam(parameters, 0.5, 0.3)._replace(learning_rate=make_column(*learning_rates))
    for _ in range(5):
        outputs, backward = network.forward_for_training(inputs)
        adam.gradient.copy_(backward(2 * outputs))
        backend.bind_stages([adam], 2)()
    torch.testing.assert_close(network(inputs), torch.stack(expected), atol=1e-3, rtol=0)
