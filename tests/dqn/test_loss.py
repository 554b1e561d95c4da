"""The losses, on values worked out by hand, and a user's own."""

from pathlib import Path

import pytest
import torch
from builders import train

import qtorch
from qtorch.agents.dqn import loss
from qtorch.types import TransitionBatch

ZERO = torch.zeros(1, 1, dtype=torch.int64)
QUICK = {"agent": "mlp", "evals": 1, "final_episodes": 1, "num_envs": 8}
# In one step, action 0 pays 0 or 10 with probabilities 3/4 and 1/4, and action 1 pays 2.
LOTTERY = qtorch.FiniteMDP([[[0, 0]] * 2], [[[0.75, 0.25]] * 2], [[[0, 10], [2, 2]]], True)


class ConstantNetwork:
    value_scale = torch.tensor([[2.0]])

    def __init__(self, *values):
        self.values = torch.tensor(values, dtype=torch.float32).view(1, 1, len(values), -1)

    def __call__(self, observation):
        return self.values.mean(-1)

    def quantiles(self, observation):
        return self.values


def make_batch(mask=None):
    """Action 0, reward 3 and discount 0.5."""
    return TransitionBatch(ZERO, ZERO, ZERO + 3.0, ZERO + 0.5, ZERO, mask and torch.tensor([[mask]]))


@pytest.mark.parametrize(
    ("rule", "online", "target", "mask", "next_value"),
    [
        ("capped", [1, 2], [30, 1.5], None, 1.5),
        ("capped", [1, 2], [30, 1.5], [True, False], 1),
        ("capped", [1, 2], [0.5, 20], None, 2),
        ("capped", [-3, -2], [-9, -1], None, -1),
        ("capped", [-3, -2], [-9, 5], None, 0),
        ("double", [1, 2], [30, 20], None, 20),
        ("max", [1, 2], [30, 20], None, 30),
        ("max", [1, 2], [30, 20], [False, True], 20),
    ],
)
def test_squared_loss_with_each_next_value(rule, online, target, mask, next_value):
    result = loss.compute_double_dqn_loss(
        make_batch(mask), ConstantNetwork(*online), ConstantNetwork(*target), rule
    )
    assert result.item() == (3 + 0.5 * next_value - online[0]) ** 2


@pytest.mark.parametrize(("q", "expected", "slope"), [(4, 1, 2), (8, 16, 4), (-2, 16, -4)])
def test_huber_loss_is_linear_beyond_the_value_scale(q, expected, slope):
    online = ConstantNetwork(q)
    online.values.requires_grad_()
    result = loss.compute_huber_loss(make_batch(), online, ConstantNetwork(0), "max")
    assert result.item() == expected and torch.autograd.grad(result, online.values)[0].item() == slope


def test_quantile_loss_weighs_each_error_by_its_level():
    """The returns 3 and 7 differ by −1 and 3 from the quantile 4 (τ = ¼), and by −3 and 1 from 6 (τ = ¾)."""
    result = loss.compute_quantile_loss(
        make_batch(), ConstantNetwork([4, 6]), ConstantNetwork([0, 8]), "double"
    )
    assert result.item() == 4 * 2 * (0.75 * 1 + 0.25 * 3 + 0.25 * 3 + 0.75 * 1) / 4


def test_quantile_regression_recovers_a_lottery():
    run = qtorch.train(
        env=LOTTERY, loss="quantile", quantiles=4, steps=6000, epsilon_end=1, out="run", **QUICK
    )
    expected = torch.tensor([[0.0, 0, 0, 10], [2, 2, 2, 2]])
    torch.testing.assert_close(qtorch.load(run).quantiles(0), expected, atol=0.2, rtol=0)
    with pytest.raises(qtorch.UsageError, match="--loss quantile"):
        train(env=LOTTERY, steps=200, **QUICK).policy().quantiles(0)


def test_a_loss_from_a_file_trains_in_the_rewards_unit_and_is_not_needed_to_load():
    Path("loss.py").write_text(
        "def compute_loss(batch, online, target):\n"
        "    q = online(batch.observation).gather(-1, batch.action[..., None])[..., 0]\n"
        "    return (q - batch.reward - 1).square() + 0 * online(batch.next_observation).sum(-1)\n"
    )
    run = qtorch.train(env=LOTTERY, loss="loss.py:compute_loss", steps=4000, seeds=2, out="run", **QUICK)
    assert qtorch.load(run, 1).q_values(0).tolist() == pytest.approx([3.5, 3], abs=0.3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, online, target: online(batch.observation).mean(), r"returned shape \[\]"),
        (lambda batch, online, target: None, "returned NoneType"),
        (lambda batch, online, target: batch.reward, "no gradient"),
        (lambda batch, online, target: batch.rewards, r"AttributeError at test_loss\.py:\d+"),
        (lambda batch: 0, r"TypeError.*\(batch, online, target\)"),
    ],
)
def test_an_unusable_loss_is_refused_with_the_cause(function, message):
    with pytest.raises(qtorch.UsageError, match=message):
        train(env=LOTTERY, loss=function, steps=200, **QUICK)


def test_a_loss_with_random_numbers_is_seeded_and_keeps_the_callers_generator():
    def compute_loss(batch, online, target):
        return torch.rand_like(batch.reward) * loss.compute_double_dqn_loss(batch, online, target)

    state = torch.get_rng_state()
    first, second = (train(env=LOTTERY, loss=compute_loss, steps=200, **QUICK) for _ in range(2))
    assert first.policy().q_values(0).equal(second.policy().q_values(0)) and torch.get_rng_state().equal(
        state
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantiles": 4}, "learns only the mean"),
        ({"loss": "quantile", "network": lambda shape, count: torch.nn.Linear(1, count)}, "several outputs"),
    ],
)
def test_quantiles_need_a_loss_and_a_head_that_learn_them(settings, message):
    with pytest.raises(qtorch.UsageError, match=message):
        train(env=LOTTERY, steps=200, **QUICK | settings)
