import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from builders import train
from gymnasium.spaces import Box, Discrete
from torch import nn

import qtorch
from qtorch.errors import UsageError

CARTPOLE = {"agent": "mlp", "env": "CartPole-v1", "num_envs": 8, "evals": 1, "final_episodes": 1}
NETWORK_SOURCE = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self, observation_shape, action_count):
        super().__init__(nn.Linear(observation_shape[0], 16), nn.Tanh(), nn.Linear(16, action_count))
"""


def create_regularized_network(observation_shape, action_count):
    return nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, action_count))


class Postprocessed(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 2)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


class Interrupter(qtorch.Observer):
    def on_progress(self, step, progress, is_block_end):
        if step >= 200 and not hasattr(self, "step"):
            self.step = step
            signal.raise_signal(signal.SIGINT)


def test_network_from_a_file_learns_and_loads_only_when_named():
    Path("network.py").write_text(NETWORK_SOURCE)
    # Action 1 pays 1,000 in state 0 and action 0 in state 1; every step terminates.
    env = qtorch.FiniteMDP(
        [[[2], [2]]] * 3, 1, [[[0], [1000]], [[1000], [0]], [[0], [0]]], True, [0.5, 0.5, 0]
    )
    settings = {"steps": 1600, "num_envs": 8, "alpha": 0.02, "alpha_end": 0, "seeds": 2, "evals": 1}
    run = qtorch.train(agent="mlp", env=env, network="network.py:Network", out="run", **settings)
    for learner in range(2):
        table = qtorch.load(run, learner, network="network.py:Network").q_table()
        assert table[:2].flatten().tolist() == pytest.approx([0, 1000, 1000, 0], abs=20)
    with pytest.raises(UsageError, match="network"):
        qtorch.load(run)
    with pytest.raises(UsageError, match="do not match"):
        qtorch.load(run, network=create_regularized_network)


def test_resume_is_exact_with_buffers_and_dropout_and_keeps_the_global_generator():
    settings = CARTPOLE | {"network": create_regularized_network, "steps": 400, "seeds": 2}
    generator_state = torch.get_rng_state()
    expected = train(**settings)
    assert torch.equal(torch.get_rng_state(), generator_state)
    with pytest.raises(KeyboardInterrupt):
        qtorch.train(out="run", observers=[Interrupter()], **settings)
    resumed = qtorch.train(resume="run", network=create_regularized_network)
    first, second = (expected.policy(learner).q_values([0.1] * 4) for learner in range(2))
    assert torch.equal(resumed.policy(1).q_values([0.1] * 4), second) and not torch.equal(first, second)


@pytest.mark.parametrize("is_affine", [True, False])
def test_outputs_are_rescaled_only_through_a_final_linear_layer(is_affine):
    def create_module(observation_shape, action_count):
        last = nn.Linear(2, 2)
        nn.init.constant_(last.bias, 5)  # the outputs are positive, so the ReLU does not change them
        return nn.Sequential(nn.Linear(4, 2), last, nn.Identity() if is_affine else nn.ReLU(True))

    network, observation = qtorch.QNetwork(Box(0, 1, (4,)), 2, network=create_module), torch.rand(1, 5, 4)
    with torch.no_grad():
        before = network(observation)
        network.body.rescale(torch.tensor([[[3.0]]]), torch.tensor([[[7.0]]]))
        torch.testing.assert_close(network(observation), 3 * before + 7 if is_affine else before)


class EmbeddingNetwork(nn.Sequential):
    def __init__(self, observation_shape, action_count):
        super().__init__(nn.Embedding(100, 8), nn.Flatten(), nn.Linear(16, action_count))

    def forward(self, observation):
        return super().forward(observation.long())


class Catalog(gymnasium.Env):
    """One step: the parity of the first of two ids pays 1."""

    observation_space, action_space = Box(0, 99, (2,), np.int64), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ids = self.np_random.integers(100, size=2)
        return self.ids, {}

    def step(self, action):
        return self.ids, float(action == self.ids[0] % 2), True, False, {}


def test_ids_in_an_integer_box_reach_the_module_unchanged():
    settings = {"steps": 4000, "num_envs": 8, "alpha": 0.03, "evals": 1, "final_episodes": 200}
    assert train(agent="mlp", env=Catalog, network=EmbeddingNetwork, **settings).scores.item() > 0.95


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: nn.Linear(4, 2), r"must accept the arguments \(observation_shape, action_count\)"),
        (nn.Linear(4, 2), "is an instance"),
        (lambda shape, count: "text", "must return an nn.Module"),
        (lambda shape, count: nn.Linear(5, 2), r"raised RuntimeError .* on input \[3, 4\]"),
        (lambda shape, count: nn.Linear(4, 3), r"must return \[3, 2\]"),
        (lambda shape, count: nn.LSTM(4, 2), "returned tuple"),
        (lambda shape, count: nn.Linear(4, 2).requires_grad_(False), "no trainable parameters"),
        (lambda shape, count: Postprocessed(torch.detach), "no gradient"),
        (lambda shape, count: Postprocessed(lambda x: x / 0), "NaN or infinity"),
        (lambda shape, count: Postprocessed(lambda x: x + torch.randn_like(x)), "random or stateful"),
    ],
)
def test_unusable_module_is_refused_with_the_cause(network, message):
    with pytest.raises(UsageError, match=message):
        train(network=network, steps=400, **CARTPOLE)
