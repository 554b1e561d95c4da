import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qtorch
from qtorch.mdp.policy_evaluation import evaluate_policies
from qtorch.mdp.solver import solve_mdp


@pytest.mark.parametrize(
    ("env", "arguments", "optimum", "ceiling", "digits"),
    [
        ("FrozenLake-v1", {}, 0.74016, 0.74419, 5),
        ("FrozenLake8x8-v1", {}, 0.86296, 0.91322, 5),
        ("FrozenLake-v1", {"map_name": "8x8"}, 0.63174, 0.64072, 5),
        ("Taxi-v4", {}, 7.93, 7.93, 5),
        ("Taxi-v4", {"is_rainy": True}, 3.95457, 3.95457, 5),
        ("CliffWalking-v1", {}, -13, -13, 5),
        ("CliffWalkingSlippery-v1", {}, -64.709, -64.709, 3),
        ("Blackjack-v1", {}, -0.0431, -0.0431, 4),
    ],
)
def test_optima_equal_the_reference_values(env, arguments, optimum, ceiling, digits):
    result = qtorch.solve(env, env_args=arguments)
    assert (round(result["optimal_return"], digits), round(result["ceiling"], digits)) == (optimum, ceiling)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_solver_agrees_with_linear_algebra(seed, horizon):
    random = np.random.default_rng(seed)
    probability, rewards = random.dirichlet(np.full(5, 0.3), (5, 3)), random.normal(size=(5, 3))
    mdp = qtorch.FiniteMDP.from_dense(probability, rewards, [0.25] * 4 + [0], terminal=[0, 0, 0, 0, 1])
    solution = solve_mdp(mdp, 0.9, horizon)
    pairs = (np.arange(4), solution.policy[:4].numpy())
    transitions, reward = probability[pairs][:, :4], rewards[pairs]
    value = np.linalg.solve(np.eye(4) - 0.9 * transitions, reward)
    np.testing.assert_allclose(solution.q[:4], rewards[:4] + 0.9 * probability[:4, :, :4] @ value, atol=1e-8)
    total = sum(np.linalg.matrix_power(transitions, step) @ reward for step in range(horizon)).mean()
    assert solution.optimal_return == pytest.approx(total)
    assert solution.ceiling >= total - 1e-9


def test_looping_policy_accumulates_reward_until_the_limit():
    mdp = gymnasium.make("qtorch/Grid-v0").unwrapped.mdp
    outcome = evaluate_policies(mdp, torch.tensor([[2, 0] * 8]), 10**6 + 1)
    assert (outcome.returns.item(), outcome.timed_out.item()) == pytest.approx((-100_000.1, 1))


def test_gamma_1_works_where_episodes_end_and_is_refused_where_values_are_unbounded():
    assert qtorch.solve("FrozenLake-v1", gamma=1, env_args={"is_slippery": False})["optimal_return"] == 1
    assert qtorch.solve("FrozenLake-v1", gamma=1)["start_value"] == pytest.approx(14 / 17)
    with pytest.raises(qtorch.UsageError, match="unbounded"):
        qtorch.solve("grid", gamma=1, env_args={"step_reward": 0.1})
