"""Batched environments of each kind. Try `qtorch train --env docs/examples/batched.py:Queue`."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Queue(VectorEnv):
    """In NumPy: choose how many of 3 servers run, for 40 steps. Servers and waiting jobs both cost."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space, single_action_space = spaces.Discrete(11), spaces.Discrete(4)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs, self.time = np.zeros(self.num_envs, int), 0
        return self.jobs, {}

    def step(self, servers):
        self.jobs = (self.jobs + self.np_random.poisson(1.2, self.num_envs) - servers).clip(0, 10)
        self.time += 1
        reward, truncated = -0.5 * servers - self.jobs, np.full(self.num_envs, self.time == 40)
        info = {"final_obs": self.jobs}
        if self.time == 40:
            self.reset()
        return self.jobs, reward, np.zeros_like(truncated), truncated, info


class Target(VectorEnv):
    """In torch: move left or right until within 0.1 of the origin. qtorch resets the finished episodes."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space, single_action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.position = num_envs, torch.zeros(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        finished = options["reset_mask"] if options else slice(None)
        self.position[finished] = 2 * torch.rand_like(self.position[finished]) - 1
        return self.position[:, None], {}

    def step(self, action):
        self.position = (self.position + 0.2 * action - 0.1).clamp(-1, 1)
        arrived = self.position.abs() < 0.1
        return self.position[:, None], -torch.ones_like(self.position), arrived, arrived & False, {}


def make_cart_poles(num_envs):
    """A function with a `num_envs` parameter."""
    return gymnasium.make_vec("CartPole-v1", num_envs)


gymnasium.register("Queue-v0", vector_entry_point=Queue)  # an id: --env batched:Queue-v0
