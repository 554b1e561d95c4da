"""The solver against enumeration of every policy, and against values worked out on paper."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qtorch
from qtorch.mdp import policy_evaluation
from qtorch.mdp.policy_evaluation import evaluate_policies
from qtorch.mdp.solver import solve_mdp


def create_random_mdp(seed, scale=1.0):
    """Few outcomes and many zero rewards make cycles, periodic chains and ties common."""
    random = np.random.default_rng(seed)
    shape = (random.integers(1, 6), random.integers(1, 4), random.integers(1, 3))
    masks = random.random(shape[:2]) < 0.8
    masks[:, 0] = True
    return qtorch.FiniteMDP(
        random.integers(shape[0], size=shape),
        random.dirichlet(np.full(shape[2], 3), shape[:2]),
        scale * random.integers(-3, 4, shape) * (random.random(shape) < random.choice([0.3, 1])),
        random.random(shape) < random.choice([0, 0.3]),
        random.dirichlet(np.ones(shape[0])),
        masks=masks,
        goals=random.random(shape[0]) < 0.5,
    )


def create_dense_arrays(mdp):
    """Return the non-terminal transitions, [S, A, S], and the expected rewards, [S, A]."""
    transitions = np.zeros((mdp.states, mdp.actions, mdp.states))
    for index in np.ndindex(*mdp.next_state.shape):
        transitions[(*index[:2], mdp.next_state[index])] += float(
            mdp.probability[index] * ~mdp.terminated[index]
        )
    return transitions, (mdp.probability * mdp.reward).sum(-1).numpy()


def enumerate_policies(mdp):
    return np.array(list(product(*map(np.flatnonzero, mdp.allowed.numpy()))))


def compute_values(mdp, policies, gamma):
    transitions, rewards = (array[np.arange(mdp.states), policies] for array in create_dense_arrays(mdp))
    return np.linalg.solve(np.eye(mdp.states) - gamma * transitions, rewards[..., None])[..., 0]


@given(
    st.integers(0, 10**6),
    st.sampled_from([0, 0.01, 0.5, 0.9, 0.99]),
    st.sampled_from([1e-25, 1e-9, 1, 1e9]),
    st.integers(1, 130),
)
def test_optimum_and_ceiling_equal_brute_force_at_any_reward_scale(seed, gamma, scale, horizon):
    mdp = create_random_mdp(seed, scale)
    solution = solve_mdp(mdp, gamma, horizon)
    expected = compute_values(mdp, enumerate_policies(mdp), gamma).max(0)
    np.testing.assert_allclose(solution.q.amax(1), expected, atol=1e-7 * scale)
    np.testing.assert_allclose(
        compute_values(mdp, solution.policy.numpy(), gamma), expected, atol=1e-7 * scale
    )
    transitions, rewards = create_dense_arrays(mdp)
    value = np.zeros(mdp.states)
    for _ in range(horizon):
        value = np.where(mdp.allowed, rewards + transitions @ value, -np.inf).max(1)
    assert solution.ceiling == pytest.approx(mdp.start.numpy() @ value, abs=1e-8 * scale)


def test_gamma_1_equals_the_limit_of_brute_force():
    solved_count = 0
    for seed in range(150):
        mdp = create_random_mdp(seed)
        policies = enumerate_policies(mdp)
        expected = compute_values(mdp, policies, 1 - 1e-9).max(0)
        if abs(expected).max() < 1e3:
            policy = solve_mdp(mdp, 1, 10).policy.numpy()
            np.testing.assert_allclose(
                compute_values(mdp, policy, 1 - 1e-9), expected, atol=1e-3, err_msg=seed
            )
            solved_count += 1
    assert solved_count > 40


@pytest.mark.parametrize("method", ["_evaluate_by_matrix_squaring", "_evaluate_by_stepping"])
@given(st.integers(0, 10**6), st.integers(1, 130))
def test_policy_evaluation_equals_dense_matrix_products(method, seed, horizon):
    mdp = create_random_mdp(seed)
    policies = enumerate_policies(mdp)[np.random.default_rng(seed).integers(-1, 1, 1 + seed % 6)]
    with pytest.MonkeyPatch.context() as patch:
        evaluate = getattr(policy_evaluation, method)
        patch.setattr(policy_evaluation, "_evaluate_by_matrix_squaring", evaluate)
        patch.setattr(policy_evaluation, "_evaluate_by_stepping", evaluate)
        outcome = evaluate_policies(mdp, torch.from_numpy(policies), horizon)
    transitions, rewards = create_dense_arrays(mdp)
    successes = (mdp.probability * mdp.terminated * mdp.goals[mdp.next_state]).sum(-1).numpy()
    for index, policy in enumerate(policies):
        pairs, distribution, visits = (np.arange(mdp.states), policy), mdp.start.numpy(), 0
        for _ in range(horizon):
            visits, distribution = visits + distribution, distribution @ transitions[pairs]
        success, timed_out = visits @ successes[pairs], distribution.sum()
        expected = [visits @ rewards[pairs], success, 1 - success - timed_out, timed_out]
        assert [column[index].item() for column in outcome] == pytest.approx(expected, abs=1e-9)


def create_chain(length, step_reward, slip=0.0):
    """Action 0 moves left, and action 1 right unless it slips. Leaving the right end pays 10."""
    state = np.arange(length)[:, None, None]
    moves, probability = ([[-1, -1], [1, 0]], [1 - slip, slip]) if slip else ([[-1], [1]], [1.0])
    next_state = state + moves
    terminated = next_state == length
    probability = np.broadcast_to(probability, next_state.shape)
    return qtorch.FiniteMDP(
        next_state.clip(0, length - 1), probability, np.where(terminated, 10, step_reward), terminated
    )


@pytest.mark.parametrize(
    ("length", "gamma", "step_reward", "slip"),
    [(400, 0.9, 0, 0), (400, 0.9, -0.1, 0), (4000, 0.99, 0, 0), (4000, 0.99, -1, 0), (4000, 1, 0, 0),
     (1000, 0.1, 0, 0), (1000, 0.1, -1, 0.5), (400, 0.9, -0.1, 0.5)],
)  # fmt: skip
def test_distant_goal_is_reached_however_small_its_discounted_value(length, gamma, step_reward, slip):
    solution = solve_mdp(create_chain(length, step_reward, slip), gamma, 10 * length)
    expected = 10 + step_reward * (length / (1 - slip) - 1)
    assert (solution.optimal_return, solution.ceiling) == pytest.approx((expected, expected))


def test_long_corridor_map_is_solved(scratch):
    (scratch / "corridor.txt").write_text("S" + "." * 398 + "G")
    assert qtorch.solve("corridor.txt", gamma=0.9, env_args={"step_reward": 0})["optimal_return"] == 10


@pytest.mark.parametrize("gamma", [0.99, 1])
@pytest.mark.parametrize(("horizon", "expected"), [(100, 0), (101, -1)])
def test_ceiling_of_a_periodic_chain_depends_on_the_parity_of_the_horizon(gamma, horizon, expected):
    solution = solve_mdp(qtorch.FiniteMDP([[[1]], [[0]]], 1.0, [[[-1.0]], [[1.0]]]), gamma, horizon)
    assert (solution.optimal_return, solution.ceiling) == (expected, expected)


def test_gamma_1_does_not_count_a_reward_without_its_later_cost():
    # In state 0: wait, take 1 and then pay 2, or terminate with 0.5.
    mdp = qtorch.FiniteMDP(
        [[[0], [1], [0]], [[1]] * 3], 1, [[[0], [1], [0.5]], [[-2]] * 3], [[[0], [0], [1]], [[1]] * 3]
    )
    solution = solve_mdp(mdp, 1, 100)
    assert (solution.q[0].tolist(), solution.optimal_return, solution.ceiling) == ([0.5, -1, 0.5], 0.5, 1)
