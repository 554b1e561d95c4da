"""One cheap problem as a user would write it, for a single environment and for a batch."""

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

CAPACITY, MAX_DELIVERY, MAX_DEMAND, HORIZON = 20, 10, 7, 50


def compute_outcome(level, delivery, demand):
    """Return the next level and the reward. The arguments are numbers or arrays."""
    available = np.minimum(level + delivery, CAPACITY)
    next_level = np.maximum(available - demand, 0)
    return next_level, 5.0 * (available - next_level) - 1.5 * delivery - 4.0 * (
        delivery > 0
    ) - 0.25 * next_level


class Depot(gymnasium.Env):
    """Choose each day's delivery, which has a fixed cost, before a uniform demand arrives."""

    observation_space, action_space = Discrete(CAPACITY + 1), Discrete(MAX_DELIVERY + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.time = 0
        return self.level, {}

    def step(self, action):
        level, reward = compute_outcome(self.level, action, self.np_random.integers(MAX_DEMAND + 1))
        self.level, self.time = int(level), self.time + 1
        return self.level, float(reward), False, self.time == HORIZON, {}


class BatchedDepot(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = Depot.observation_space, Depot.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = np.zeros(self.num_envs, int), 0
        return self.level, {}

    def step(self, action):
        demand = self.np_random.integers(MAX_DEMAND + 1, size=self.num_envs)
        self.level, reward = compute_outcome(self.level, action, demand)
        self.time += 1
        truncated, info = np.full(self.num_envs, self.time == HORIZON), {"final_obs": self.level}
        if self.time == HORIZON:
            self.reset()
        return self.level, reward, np.zeros_like(truncated), truncated, info
