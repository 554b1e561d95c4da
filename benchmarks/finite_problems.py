"""Finite problems with known optima, and a Gymnasium class that hides their models from qtorch."""

import math
from bisect import bisect
from functools import cache
from random import Random
from typing import NamedTuple

import gymnasium
import numpy as np

from qtorch import FiniteMDP
from qtorch.envs.loading import load_env
from qtorch.experiments.tutorials import create_deep_sea as create_deep_sea_mdp


class Problem(NamedTuple):
    mdp: FiniteMDP
    time_limit: int


@cache
def convert_to_lists(mdp: FiniteMDP, reward_scale: float) -> list[list]:
    """Instances share the result, which keeps it in the processor's cache."""
    cdfs = (array.cumsum(-1)[..., :-1] for array in (mdp.start, mdp.probability))
    return [array.tolist() for array in (*cdfs, mdp.next_state, mdp.reward * reward_scale, mdp.terminated)]


class SampledEnv(gymnasium.Env):
    """Samples a problem in Python, as a user's simulator would."""

    def __init__(self, problem: Problem, reward_scale: float = 1.0) -> None:
        mdp, self.time_limit = problem
        self.observation_space = gymnasium.spaces.Discrete(mdp.states)
        self.action_space = gymnasium.spaces.Discrete(mdp.actions)
        self.start_cdf, self.cdf, self.next_state, self.reward, self.terminated = convert_to_lists(
            mdp, reward_scale
        )
        self.infos = [{} if mdp.masks is None else {"action_mask": mask} for mask in mdp.allowed.numpy()]
        self.random = Random(0)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.random.seed(seed)
        self.state, self.step_count = bisect(self.start_cdf, self.random.random()), 0
        return self.state, self.infos[self.state]

    def step(self, action):
        state, outcome = self.state, bisect(self.cdf[self.state][action], self.random.random())
        self.state, self.step_count = self.next_state[state][action][outcome], self.step_count + 1
        reward, terminated = self.reward[state][action][outcome], self.terminated[state][action][outcome]
        return self.state, reward, terminated, self.step_count == self.time_limit, self.infos[self.state]


def load_problem(name: str) -> Problem:
    env_spec = load_env({"env": name})
    return Problem(env_spec.mdp, env_spec.time_limit)


def create_deep_sea(size: int) -> Problem:
    return Problem(create_deep_sea_mdp(size), size)


def create_river_swim() -> Problem:
    """12 states. Swimming left pays 0.005 at the bank; swimming right often fails, and pays 1 at the end."""
    state, _, outcome = np.indices((12, 2, 3))
    probability, reward = np.zeros((2, 12, 2, 3))
    probability[:, 0], probability[:, 1] = (1, 0, 0), (0.05, 0.6, 0.35)
    probability[0, 1], probability[11, 1] = (0, 0.4, 0.6), (0.4, 0.6, 0)
    reward[0, 0], reward[11, 1] = 0.005, 1
    return Problem(FiniteMDP((state + outcome - 1).clip(0, 11), probability, reward), 100)


def create_inventory() -> Problem:
    """Lost sales with Poisson demand of mean 4: up to 20 units in stock, and orders of 0 to 10."""
    stock, order, demand = np.indices((21, 11, 21))
    probability = np.array([math.exp(-4) * 4**count / math.factorial(count) for count in range(21)])
    available = np.minimum(20, stock + order)
    sold = np.minimum(available, demand)
    reward = 5 * sold - 2 * order - 6 * (order > 0) - 0.3 * (available - sold)
    return Problem(FiniteMDP(available - sold, probability[demand] / probability.sum(), reward), 50)


def create_gambler() -> Problem:
    """Sutton and Barto, Example 4.3, with a goal of 32, a start of 10 and a win probability of 0.4."""
    capital, stake_index, wins = np.indices((33, 16, 2))
    stake = stake_index + 1
    next_capital = (capital + stake * (2 * wins - 1)).clip(0, 32)
    masks = (stake <= np.minimum(capital, 32 - capital).clip(1))[..., 0]
    probability, terminated = np.where(wins, 0.4, 0.6), next_capital % 32 == 0
    return Problem(FiniteMDP(next_capital, probability, next_capital == 32, terminated, 10, masks=masks), 100)


def create_access_control() -> Problem:
    """Sutton and Barto, Example 10.2: accept or reject customers who pay 1, 2, 4 or 8, with 10 servers."""
    free, priority, accept, released, next_priority = np.indices((11, 4, 2, 11, 4))
    served = accept * (free > 0)
    busy = 10 - free + served
    combinations = np.vectorize(math.comb)(busy, released)
    probability = combinations * 0.06**released * 0.94 ** (busy - released) / 4
    next_state = (free - served + released).clip(max=10) * 4 + next_priority
    arrays = (array.reshape(44, 2, 44) for array in (next_state, probability, served * 2**priority))
    return Problem(FiniteMDP(*arrays, start=40), 200)


def create_key_and_door() -> Problem:
    """A 12×12 room where 20% of the moves fail. The exit pays 100 only with the key; a step costs 1."""
    has_key, row, column, action, moves = np.indices((2, 12, 12, 4, 2))
    next_row = (row + moves * np.array([0, 1, 0, -1])[action]).clip(0, 11)
    next_column = (column + moves * np.array([-1, 0, 1, 0])[action]).clip(0, 11)
    has_key = has_key | ((next_row == 11) & (next_column == 0))
    terminated = (next_row == 0) & (next_column == 11)
    next_state, reward = (has_key * 12 + next_row) * 12 + next_column, 100 * has_key * terminated - 1
    arrays = (next_state, np.where(moves, 0.8, 0.2), reward, terminated)
    return Problem(FiniteMDP(*(array.reshape(288, 4, 2) for array in arrays)), 150)


def create_job_search() -> Problem:
    """Accept one of 30 wage offers for 20 times its value, or pay 3 to wait for the next, binomial, offer."""
    wage, accept, next_wage = np.indices((30, 2, 30))
    probability = np.vectorize(math.comb)(29, next_wage) * 0.5**29
    return Problem(FiniteMDP(next_wage, probability, np.where(accept, 20 * wage, -3), accept == 1, 10), 100)


def create_battery() -> Problem:
    """Charge, hold or discharge a battery of 8 units, as the price takes a random walk over 7 levels."""
    charge, price, action, move = np.indices((9, 7, 3, 3))
    next_charge = (charge + action - 1).clip(0, 8)
    bought = next_charge - charge
    reward = -bought * (20 + 5 * price) * np.where(bought > 0, 1, 0.9)
    arrays = (next_charge * 7 + (price + move - 1).clip(0, 6), np.full(move.shape, 1 / 3), reward)
    return Problem(FiniteMDP(*(array.reshape(63, 3, 3) for array in arrays), start=3), 168)


def create_braking() -> Problem:
    """Stop exactly at position 40 of 50. An acceleration fails 10% of the time, and the wall costs 50."""
    position, speed, action, succeeds = np.indices((50, 7, 3, 2))
    next_speed = (speed + (action - 1) * succeeds).clip(0, 6)
    next_position = position + next_speed
    crashed, parked = next_position >= 50, (next_position == 40) & (next_speed == 0)
    next_state, reward = next_position.clip(max=49) * 7 + next_speed, 100 * parked - 50 * crashed - 1
    arrays = (next_state, np.where(succeeds, 0.9, 0.1), reward, crashed | parked)
    return Problem(FiniteMDP(*(array.reshape(350, 3, 2) for array in arrays)), 60)


def create_random_problem() -> Problem:
    """10,000 states, 5 actions and 3 outcomes with random probabilities; 1% of the outcomes terminate."""
    generator, shape = np.random.default_rng(7), (10_000, 5, 3)
    next_state, probability = generator.integers(10_000, size=shape), generator.dirichlet([1] * 3, shape[:2])
    reward, terminated = generator.normal(size=shape), generator.random(shape) < 0.01
    return Problem(FiniteMDP(next_state, probability, reward, terminated), 200)
