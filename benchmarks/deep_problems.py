"""The environments of deep_learning.py. qtorch can recognize none of them, so it steps them in Python."""

import importlib
import importlib.util
import math
import sys
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Anonymous(gymnasium.Env):
    """A registered environment behind a class that reveals only its spaces."""

    def __init__(self, name: str, **arguments: object) -> None:
        self._env = gymnasium.make(name, disable_env_checker=True, **arguments)
        self.observation_space, self.action_space = self._env.observation_space, self._env.action_space

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)

    def step(self, action):
        return self._env.step(action)


def create_minatar(game: str) -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 10_000)


class Inventory(gymnasium.Env):
    """Lost-sales inventory with Poisson demand, for 50 steps."""

    observation_space, action_space = Discrete(21), Discrete(11)
    HORIZON, MEAN_DEMAND = 50, 4

    def __init__(self, reward_scale: float) -> None:
        self.reward_scale = reward_scale

    @staticmethod
    def compute_outcome(stock: int, order: int, demand: int) -> tuple[int, float]:
        """Return the next stock and the unscaled reward."""
        available = min(20, stock + order)
        sold = min(available, demand)
        return available - sold, 5 * sold - 2 * order - 6 * (order > 0) - 0.3 * (available - sold)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.step_count = 0
        return self.stock, {}

    def step(self, action):
        self.stock, reward = self.compute_outcome(
            self.stock, int(action), self.np_random.poisson(self.MEAN_DEMAND)
        )
        self.step_count += 1
        return self.stock, float(reward * self.reward_scale), False, self.step_count == self.HORIZON, {}

    @classmethod
    def compute_fraction_of_optimum(cls, orders: list[int]) -> float:
        """Return the exact return of ordering `orders[stock]`, over that of the γ = 0.99 optimum."""
        transitions, rewards = np.zeros((21, 11, 21)), np.zeros((21, 11))
        for stock, order, demand in np.ndindex(21, 11, 40):
            probability = math.exp(-cls.MEAN_DEMAND) * cls.MEAN_DEMAND**demand / math.factorial(demand)
            next_stock, reward = cls.compute_outcome(stock, order, demand)
            transitions[stock, order, next_stock] += probability
            rewards[stock, order] += probability * reward
        q = np.zeros((21, 11))
        for _ in range(3000):
            q = rewards + 0.99 * transitions @ q.max(1)

        def compute_return(policy: object) -> float:
            values = np.zeros(21)
            for _ in range(cls.HORIZON):
                values = (rewards + transitions @ values)[np.arange(21), policy]
            return values[0]

        return compute_return(orders) / compute_return(q.argmax(1))


class SineTrading(gymnasium.Env):
    """Hold a share or nothing on a sine wave, observing the last three prices and their changes."""

    observation_space, action_space = Box(-np.inf, np.inf, (3, 2), np.float32), Discrete(2)
    PRICES = (100 + 10 * np.sin(np.arange(104) / 4)).astype(np.float32)
    CHANGES = np.diff(PRICES, prepend=PRICES[0])
    FEATURES = np.stack([PRICES, CHANGES], axis=1)
    OPTIMUM = float(CHANGES[4:].clip(min=0).sum())

    def __init__(self, reward_scale: float) -> None:
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        self.time = 3
        return self.FEATURES[1:4], {}

    def step(self, action):
        self.time += 1
        reward = action * self.reward_scale * float(self.CHANGES[self.time])
        return self.FEATURES[self.time - 2 : self.time + 1], float(reward), self.time == 103, False, {}


def create_cartpole_without_velocities() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(
        env, lambda observation: observation[::2], Box(-5, 5, (2,))
    )


def create_popgym(name: str) -> gymnasium.Env:
    import popgym.envs

    return getattr(popgym.envs, name)()


class Bsuite(gymnasium.Env):
    """An environment of bsuite (Osband et al. 2020). `path` is the module and the class, within bsuite."""

    def __init__(self, path: str, **arguments: object) -> None:
        # The package's own __init__ imports dependencies that have no build for this Python.
        sys.modules.setdefault("bsuite", importlib.util.module_from_spec(importlib.util.find_spec("bsuite")))
        module, _, name = path.rpartition(".")
        self._create = partial(getattr(importlib.import_module(f"bsuite.{module}"), name), **arguments)
        self._env = self._create()
        self.observation_space = Box(-np.inf, np.inf, self._env.observation_spec().shape)
        self.action_space = Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed=None, options=None):
        self._env = self._env if seed is None else self._create(seed=seed % 2**32)
        return self._env.reset().observation, {}

    def step(self, action):
        step = self._env.step(int(action))
        return step.observation, float(step.reward), step.last(), False, {}


def create_umbrella_chain(length: int) -> gymnasium.Env:
    return Bsuite("environments.umbrella_chain.UmbrellaChain", chain_length=length, n_distractor=20)


class Corridor(gymnasium.Env):
    """A sign at the start says which turn pays 1 after `length` steps; the other turn costs 1."""

    observation_space, action_space = Discrete(4), Discrete(2)

    def __init__(self, length: int) -> None:
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.remaining = int(self.np_random.integers(2)), self.length
        return self.sign, {}

    def step(self, action):
        self.remaining -= 1
        reward = (2.0 * (action == self.sign) - 1) * (self.remaining < 0)
        return 2 + (self.remaining <= 0), reward, self.remaining < 0, False, {}


class DeepSea(gymnasium.Env):
    """Descend a grid (Osband et al. 2019). Each move right has a small cost, and only all of them pay 1."""

    action_space = Discrete(2)

    def __init__(self, size: int) -> None:
        self.size, self.observation_space = size, Box(0, 1, (size, size))
        self.right_actions = np.random.default_rng(size).integers(2, size=(size, size))

    def get_observation(self) -> np.ndarray:
        cells = np.arange(self.size**2).reshape(self.size, self.size)
        return np.float32(cells == self.row * self.size + self.column)

    def reset(self, *, seed=None, options=None):
        self.row = self.column = 0
        return self.get_observation(), {}

    def step(self, action):
        is_right = action == self.right_actions[self.row, self.column]
        reward = is_right * (float(self.column == self.size - 1) - 0.01 / self.size)
        self.row, self.column = self.row + 1, min(max(self.column + 2 * is_right - 1, 0), self.size - 1)
        return self.get_observation(), reward, self.row == self.size, False, {}
