"""MiniGrid's kind of reward: it depends on the step count, which the observation omits."""

import gymnasium
from builders import train
from gymnasium import spaces


class TimedCorridor(gymnasium.Env):
    """Actions 0 and 1 move left and right, and the other five do nothing."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(7)

    def reset(self, *, seed=None, options=None):
        self.position, self.step_count = 0, 0
        return 0, {}

    def step(self, action):
        self.position = max(0, self.position + (action == 1) - (action == 0))
        self.step_count += 1
        terminated = self.position == 8
        return (
            self.position,
            terminated * (1 - 0.009 * self.step_count),
            terminated,
            self.step_count == 100,
            {},
        )


def test_looping_greedy_policy_is_diagnosed_and_the_advice_works():
    results = [train(env=TimedCorridor, steps=10_000, seed=seed).result for seed in range(6)]
    diagnoses = [result["diagnosis"] for result in results if result["greedy_return"] == 0]
    assert diagnoses and all(
        "--gamma 0.9 --alpha-visits 0" in diagnosis["gamma-high"] for diagnosis in diagnoses
    )
    assert train(env=TimedCorridor, steps=10_000, seeds=6, gamma=0.9, alpha_visits=0).scores.min() > 0.9
