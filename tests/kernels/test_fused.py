"""The fused backend against the eager one."""

import numpy as np
import pytest
import torch
from builders import ConstantAgent, RecordingObserver, train

import qtorch
from qtorch.kernels.backends import selection


def create_random_mdp(seed):
    """It has masks, reward noise, aliased states, termination and several start states."""
    random, shape = np.random.default_rng(seed), (7, 3, 3)
    masks = random.random(shape[:2]) < 0.7
    masks[:, 1] = True
    return qtorch.FiniteMDP(
        random.integers(7, size=shape), random.dirichlet([1] * 3, shape[:2]), random.normal(size=shape),
        random.random(shape) < 0.1, random.dirichlet([1] * 7),
        masks=masks, reward_noise=random.random(shape), observations=[0, 1, 2, 3, 4, 5, 5],
    )  # fmt: skip


VARIANTS = [
    *({"rule": rule, "num_envs": 5} for rule in ("q", "double", "sarsa", "expected-sarsa")),
    {"rule": "sarsa", "trace_decay": 0.5, "num_envs": 1, "steps": None, "episodes": 9, "epsilon_decay": 0.9},
    {"rule": "expected-sarsa", "exploration": "boltzmann", "planning_steps": 2, "num_envs": 3},
    {"agent": "model", "num_envs": 4},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_eager_and_fused_agree(variant):
    for seed in range(2):
        settings = {"env": create_random_mdp(seed), "steps": 200, "seeds": 3, "seed": seed, "evals": 1}
        settings |= {"max_episode_steps": 12, "final_episodes": 4, "logs": 3} | variant
        eager, fused = (train(backend=backend, **settings) for backend in ("eager", "fused"))
        assert (eager.result["backend"], fused.result["backend"]) == ("eager", "fused")
        assert eager.policy(2).q_table().abs().max() > 0.1
        torch.testing.assert_close(eager.policy(2).q_table(), fused.policy(2).q_table())
        for tag in ("exploring/return", "learning/td_error", "greedy/return"):
            np.testing.assert_allclose(eager.curves[tag], fused.curves[tag], rtol=1e-4, atol=1e-5)


def test_eager_and_fused_agree_on_binned_physics():
    settings = {"env": "CartPole-v1", "steps": 400, "num_envs": 4, "evals": 1, "final_episodes": 2}
    eager, fused = (train(backend=backend, **settings) for backend in ("eager", "fused"))
    eager_q, fused_q = (run._trainer.collector.agent.weights()["q"] for run in (eager, fused))
    assert eager_q.count_nonzero() > 50
    torch.testing.assert_close(eager_q, fused_q)


@pytest.mark.parametrize(
    "variant", [{"num_envs": 1}, {"num_envs": 5}, {"agent": "model", "num_envs": 4}], ids=str
)
def test_a_learner_does_not_depend_on_the_learner_count_or_the_thread_count(variant):
    settings = {"env": create_random_mdp(0), "max_episode_steps": 12, "evals": 1} | variant
    steps = 400 if "agent" in variant else 20_000
    few, many = (
        train(seeds=seeds, threads=threads, steps=steps, **settings) for seeds, threads in ((3, 1), (700, 2))
    )
    assert torch.equal(few.policy(2).q_table(), many.policy(2).q_table())
    assert not torch.equal(many.policy(2).q_table(), many.policy(699).q_table())


@pytest.mark.parametrize("rule", ["q", "sarsa"])
def test_a_table_whose_environments_are_divided_among_threads_has_the_same_bits(rule):
    settings = {"env": create_random_mdp(0), "max_episode_steps": 12, "evals": 1, "rule": rule}
    one, three = (train(threads=threads, num_envs=50_001, steps=10**6, **settings) for threads in (1, 3))
    assert torch.equal(one.policy().q_table(), three.policy().q_table())
    assert one.curves["exploring/return"] == three.curves["exploring/return"]


def test_fused_is_the_default_except_for_a_custom_agent():
    assert train(steps=10, observers=[RecordingObserver()]).result["backend"] == "fused"
    assert train(steps=10, agent=ConstantAgent).result["backend"] == "eager"
    with pytest.raises(qtorch.UsageError, match="--backend fused does not support"):
        train(steps=10, backend="fused", agent=ConstantAgent)


def test_the_device_probe_needs_no_float64(monkeypatch):
    def create_zeros_without_float64(*shape, dtype=torch.float32, device):
        assert dtype != torch.float64, "MPS has no float64"
        devices.append(device)
        return torch.ones(shape)

    devices = []
    monkeypatch.setattr(torch, "zeros", create_zeros_without_float64)
    selection.require_device("mps")
    assert devices == ["mps"]
