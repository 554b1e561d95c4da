"""Each tensor environment against Gymnasium's own implementation."""

from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from builders import make_vector_env, step_vector_env

from qtorch.envs.loading import load_env


def assert_same_frequencies(actual, expected):
    actual, expected = Counter(actual), Counter(expected)
    for outcome in actual | expected:
        p, q = actual[outcome] / actual.total(), expected[outcome] / expected.total()
        assert abs(p - q) <= 4.5 * (max(p, q) * (1 / actual.total() + 1 / expected.total())) ** 0.5, outcome


def get_outcomes(step):
    return zip(
        *(
            x[0].tolist()
            for x in (step.next_observation, step.reward.double().round(decimals=5), step.terminated)
        ),
        strict=True,
    )


@pytest.mark.parametrize(
    ("name", "arguments", "pairs"),
    [
        ("FrozenLake-v1", {}, [(0, 1), (6, 2), (14, 2)]),
        ("FrozenLake-v1", {"is_slippery": False}, [(4, 2), (14, 2)]),
        (
            "FrozenLake-v1",
            {"desc": ["SFH", "SFG"], "success_rate": 0.7, "reward_schedule": (5, -2, -1)},
            [(1, 2), (4, 2)],
        ),
        ("FrozenLake8x8-v1", {}, [(55, 1), (27, 3)]),
        ("Taxi-v4", {}, [(1, 4), (16, 5), (241, 0)]),
        ("Taxi-v4", {"is_rainy": True}, [(241, 0), (241, 2), (16, 5)]),
        ("CliffWalking-v1", {}, [(36, 1), (35, 2)]),
        ("CliffWalkingSlippery-v1", {}, [(36, 0), (25, 1), (35, 2)]),
    ],
)
def test_finite_reset_and_step_distributions_equal_gymnasium(name, arguments, pairs):
    reference, env = gymnasium.make(name, **arguments).unwrapped, make_vector_env(name, 20_000, **arguments)
    reference.reset(seed=0)
    assert_same_frequencies(env.buffers.observation[0].tolist(), [reference.reset()[0] for _ in range(3000)])
    for state, action in pairs:
        env.kernel.state.fill_(state)
        step, expected = step_vector_env(env, torch.full_like(env.kernel.state, action)), []
        for _ in range(1500):
            reference.s = state
            *outcome, _, info = reference.step(action)
            expected.append(tuple(outcome))
        assert_same_frequencies(get_outcomes(step), expected)
        if "action_mask" in info:
            assert (
                step.next_mask[0, 0].tolist()
                == reference.action_mask(step.next_observation[0, 0].item()).tolist()
            )


@pytest.mark.parametrize("rules", [{}, {"sab": False}, {"sab": False, "natural": True}], ids=str)
def test_blackjack_outcome_distribution_equals_gymnasium(rules):
    """Both play "hit below 17"; each step is compared by the player's sum, the ace and the result."""
    reference, env = (
        gymnasium.make("Blackjack-v1", **rules).unwrapped,
        make_vector_env("Blackjack-v1", 1000, **rules),
    )
    reference.reset(seed=0)
    expected, samples = [], []
    for _ in range(6000):
        (total, _, ace), terminated = reference.reset()[0], False
        while not terminated:
            (total, _, ace), reward, terminated, *_ = reference.step(int(total < 17))
            expected.append((total, ace, reward, terminated))
    for _ in range(60):
        step = step_vector_env(env, (env.buffers.observation // 22 < 17).long())
        samples += [
            (observation // 22, observation % 2, reward, terminated)
            for observation, reward, terminated in get_outcomes(step)
        ]
    assert_same_frequencies(samples[10_000:], expected)


@pytest.mark.parametrize(
    ("name", "arguments", "velocity_axis"),
    [
        ("CartPole-v1", {}, None),
        ("CartPole-v1", {"sutton_barto_reward": True}, None),
        ("MountainCar-v0", {}, 1),
        ("MountainCar-v0", {"goal_velocity": 0.02}, 1),
        ("Acrobot-v1", {}, 5),
    ],
)
def test_physics_follows_gymnasium_step_by_step(name, arguments, velocity_axis):
    """Accelerating along observation[velocity_axis] reaches the position limits and the goal."""
    reference, env = gymnasium.make(name, **arguments).unwrapped, make_vector_env(name, 1, **arguments)
    observation, random, termination_count = reference.reset(seed=0)[0], np.random.default_rng(0), 0
    for _ in range(700):
        action = (
            int(random.integers(reference.action_space.n))
            if velocity_axis is None or random.random() < 0.1
            else 2 * int(observation[velocity_axis] > 0)
        )
        env.kernel.state.copy_(torch.tensor(np.array(reference.state)))
        step = step_vector_env(env, torch.tensor([[action]]))
        observation, reward, terminated, *_ = reference.step(action)
        np.testing.assert_allclose(step.next_observation[0, 0], observation, atol=2e-5, rtol=1e-5)
        assert (step.reward.item(), step.terminated.item()) == (reward, terminated)
        if terminated:
            observation, termination_count = reference.reset()[0], termination_count + 1
    assert termination_count >= 2
    starts, expected = (
        make_vector_env(name, 2000).buffers.observation[0].numpy(),
        np.array([reference.reset()[0] for _ in range(2000)]),
    )
    np.testing.assert_allclose(
        np.quantile(starts, [0, 0.5, 1], 0), np.quantile(expected, [0, 0.5, 1], 0), atol=0.01
    )


def test_truncation_returns_the_final_observation_and_resets():
    env = make_vector_env("grid", 1, time_limit=2)
    steps = [step_vector_env(env, torch.tensor([[2]])) for _ in range(3)]
    assert [(s.observation.item(), s.next_observation.item(), s.done.item()) for s in steps] == [
        (0, 1, False), (1, 2, True), (0, 1, False),
    ]  # fmt: skip
    assert not steps[1].terminated


class MirroredLake(gymnasium.envs.toy_text.FrozenLakeEnv):
    def step(self, action):
        return super().step(3 - action)


def create_patched_env(name, **attributes):
    env = gymnasium.make(name)
    vars(env.unwrapped).update(attributes)
    return env


@pytest.mark.parametrize(
    ("env", "uses_gymnasium"),
    [
        (lambda: gymnasium.make("FrozenLake-v1"), False),
        (lambda: gymnasium.make("CartPole-v1"), False),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), True),
        (lambda: gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda r: -r), True),
        (MirroredLake, True),
        (lambda: create_patched_env("CartPole-v1", gravity=1.6), True),
        (lambda: create_patched_env("Acrobot-v1", book_or_nips="nips"), True),
        (lambda: create_patched_env("FrozenLake-v1", step=lambda action: (0, 0.0, True, False, {})), True),
    ],
)
def test_tensor_backend_is_used_only_for_an_unmodified_environment(env, uses_gymnasium):
    assert load_env({"env": env}).uses_gymnasium == uses_gymnasium
