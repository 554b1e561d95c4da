"""The built-in networks, and the fused op against autograd on the modules."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from builders import make_agent, make_column
from gymnasium import spaces
from torch import nn

import qtorch
from qtorch.agents.dqn.optimizer import Optimizer
from qtorch.kernels.backends.fused import FusedBackend
from qtorch.spaces import Observations

IMAGE = spaces.Box(0, 255, (7, 7, 2), np.uint8)
MIXED = spaces.Dict(camera=IMAGE, gear=spaces.Discrete(3), speed=spaces.Box(-1, 1, (2,)))


def sample_observations(space, learner_count, batch_size):
    space.seed(0)
    encoded = [Observations.of(space).encode(space.sample()) for _ in range(learner_count * batch_size)]
    return torch.as_tensor(np.array(encoded)).unflatten(0, (learner_count, batch_size))


@pytest.mark.parametrize("learner_count", [1, 3])
@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Box(-30, 30, (5,)), {"hidden": (13, 40, 7)}),
        (spaces.Box(-1, 1, (3,)), {"hidden": (9,), "quantiles": 4}),
        (spaces.Discrete(6), {"hidden": (8,)}),
        (spaces.Discrete(500), {"hidden": (8, 8)}),
        (MIXED, {"hidden": (8,), "channels": (3, 2)}),
    ],
    ids=["vector", "quantiles", "tabulated", "lookup", "image"],
)
def test_fused_op_has_the_values_and_gradients_of_the_modules(space, options, learner_count):
    torch.manual_seed(0)
    plain = qtorch.QNetwork(space, 3, learners=learner_count, **options)
    plain.flatten_parameters()
    for tensor in plain.get_weights().values():
        tensor.uniform_(-0.5, 0.7)
    fused, observation, results = deepcopy(plain), sample_observations(space, learner_count, 10), []
    fused.flatten_parameters()
    fused.fuse(FusedBackend(2))
    for network in (plain, fused):
        gradient = torch.zeros_like(network.get_weights()["network"])
        for _ in range(2):  # the second pass reuses the buffers
            values = network.compute_values(observation, is_trained=True)
            values.sin().sum().backward()
        for parameter, part in network.view_as_parameters(gradient):
            part += 0 if parameter.grad is None else parameter.grad
        with torch.no_grad():
            results.append((values, network.compute_values(observation), gradient))
    assert fused.fused.parameters.grad.any()
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


def test_plain_architecture_is_the_network_of_mnih_et_al():
    space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    options = {"channels": (32, 64, 64), "kernel_sizes": (8, 4, 3), "architecture": "plain"}
    network = qtorch.QNetwork(space, 6, (512,), **options)
    convolutions = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)]
    observation = sample_observations(space, 1, 2)
    x = observation.view(2, 4, 84, 84) / 255
    for convolution, layer in zip(convolutions, network.body.branches[0].layers, strict=True):
        convolution.load_state_dict({"weight": layer.weight[0], "bias": layer.bias[0]})
        x = convolution(x).relu()
    first, head = network.body.first, network.body.head
    x = (x.permute(0, 2, 3, 1).flatten(1) @ first.weight[0] + first.bias[0]).relu()
    torch.testing.assert_close(network(observation)[0], x @ head.weight[0].T + head.bias[0])
    assert sum(map(torch.numel, network.parameters())) == 1_687_206


def test_an_image_inside_a_dict_gets_a_convolutional_branch():
    network = qtorch.QNetwork(MIXED, 2, (8,), channels=(4,))
    # A 5×5×4 feature map, two speeds and a one-hot gear.
    assert network.body.first.weight.shape == (1, 100 + 2 + 3, 8)


@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_optimizer_follows_its_published_rule_for_each_learner(name):
    settings = {
        "optimizer": name,
        "weight_decay": 0.1 * (name == "adamw"),
        "max_grad_norm": 2,
        "batch_size": 4,
    }
    parameters, rates = torch.randn(2, 9, generator=torch.Generator().manual_seed(0)), (0.1, 0.01)
    optimizer = Optimizer(parameters, make_agent(agent="mlp", gammas=(1, 1), **settings).setup)
    optimizer.learning_rate.copy_(make_column(*rates))
    expected = [nn.Parameter(row.clone()) for row in parameters]
    references = [
        torch.optim.AdamW([row], rate, weight_decay=0.1) for row, rate in zip(expected, rates, strict=True)
    ]
    mean, mean_square = torch.zeros(2, 2, 9)
    for step in range(1, 20):
        optimizer.gradient.copy_((parameters * step).sin())
        for learner, row in enumerate(expected):
            row.grad = optimizer.gradient[learner].clone()
            nn.utils.clip_grad_norm_(row, 2)
            if name == "adamw":
                references[learner].step()
                continue
            total = 4 * row.grad  # Mnih et al. sum over the batch
            mean[learner] = 0.95 * mean[learner] + 0.05 * total
            mean_square[learner] = 0.95 * mean_square[learner] + 0.05 * total**2
            row.data -= rates[learner] * total / (mean_square[learner] - mean[learner] ** 2 + 0.01).sqrt()
        optimizer.step()
    torch.testing.assert_close(parameters, torch.stack(expected).detach(), atol=1e-4, rtol=1e-4)


def test_network_refuses_invalid_arguments_and_input():
    with pytest.raises(qtorch.UsageError, match="hidden"):
        qtorch.QNetwork(spaces.Box(0, 1, (4,)), 2, hidden=())
    with pytest.raises(qtorch.UsageError, match=r"not \[1, 5, 1\]"):
        qtorch.QNetwork(spaces.Box(0, 1, (4,)), 2, hidden=8)(torch.zeros(1, 5, 1))
