import shlex

import gymnasium
import numpy as np
import pytest
from builders import ConstantAgent, train
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from qtorch.cli.parser import parse_arguments
from qtorch.config.command_line import format_command
from qtorch.config.schema import parse_settings


class TimedThermostat(gymnasium.Env):
    """It reports its time limit as termination."""

    observation_space, action_space = Discrete(30), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.time = int(self.np_random.integers(30)), 0
        return self.temperature, {}

    def step(self, action):
        self.temperature, self.time = min(29, max(0, self.temperature + action - 1)), self.time + 1
        return self.temperature, float(self.temperature == 20), self.time == 40, False, {}


class TimedChain(gymnasium.Env):
    """Every episode terminates after 12 steps, but the time is its observation."""

    observation_space, action_space = Discrete(13), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(action), self.time == 12, False, {}


class WideBandit(gymnasium.Env):
    observation_space, action_space = MultiDiscrete([100] * 3), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.integers(100, size=3)
        return self.context, {}

    def step(self, action):
        return self.context, float(action == (self.context[0] < 50)), True, False, {}


class Recall(gymnasium.Env):
    """Each step pays for repeating the observation of `lag` steps ago."""

    observation_space, action_space = Discrete(2), Discrete(2)

    def __init__(self, lag):
        self.lag = lag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = [0] * (1 + self.lag)
        return 0, {}

    def step(self, action):
        self.bits.append(int(self.np_random.integers(2)))
        return self.bits[-1], float(action == self.bits[-2 - self.lag]), False, len(self.bits) > 12, {}


class Oscillator(gymnasium.Env):
    """The reward is the position, whose change follows from a velocity that may be hidden."""

    action_space = Discrete(2)

    def __init__(self, column_count):
        self.observation_space = Box(-2, 2, (column_count,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.phase, self.time = self.np_random.uniform(0, 2 * np.pi), 0
        return self.step(0)[0], {}

    def step(self, action):
        self.phase, self.time = self.phase + 0.3, self.time + 1
        state = np.float32([np.sin(self.phase), np.cos(self.phase)])
        return state[: self.observation_space.shape[0]], float(state[0]), False, self.time > 10, {}


class Deposit(gymnasium.Env):
    """Action 0 pays 1 at the start. Otherwise step 12 pays 2."""

    observation_space, action_space = Discrete(13), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        withdraws = self.time == 1 and action == 0
        return self.time, withdraws + 2.0 * (self.time == 12), withdraws or self.time == 12, False, {}


BIG_LAKE = {"env_args": {"desc": generate_random_map(16, seed=11), "is_slippery": False}, "steps": 1e6}


@pytest.mark.parametrize(
    ("settings", "cause", "advice"),
    [
        (BIG_LAKE | {"exploration": "epsilon-greedy"}, "no-reward", "--exploration count"),
        ({"gamma": 1}, "gamma-high", "--gamma 0.99"),
        ({"env_args": {"desc": ["SFH", "FHF", "HFG"]}, "steps": 1000}, "unreachable-goal", "Check the map"),
        ({"env_args": {"reward_schedule": (1e-9, 0, 0)}, "steps": 30}, "no-reward", "--steps"),
        ({"env": TimedThermostat, "steps": 20_000}, "time-limit-as-termination", "truncated=True"),
        ({"env": WideBandit, "steps": 3000}, "table-size", "--agent mlp"),
        ({"env": Recall, "env_args": {"lag": 2}, "steps": 2000}, "not-markov", "--agent mlp --memory"),
        ({"env": "MountainCar-v0", "steps": 20_000, "num_envs": 50}, "no-reward", "--steps"),
        ({"epsilon_end": 0.8}, "epsilon-high", "qtorch train --exploration epsilon-greedy"),
        ({"alpha": 1, "seeds": 5}, "alpha-high", "\nqtorch train --seeds 5"),
        ({"alpha": 1e-5}, "alpha-low", "\nqtorch train"),
        ({"gamma": 0.3}, "gamma-low", "--gamma 0.99"),
        ({"env": "Taxi-v4", "steps": 3000}, "budget", "--steps"),
        ({"env": "CliffWalking-v1", "episodes": 2}, "budget", "--episodes 40"),
        (
            {"env": "grid", "gamma": 0.9, "env_args": {"slip": 0.4, "trap_reward": -0.15}},
            "weak-trap",
            "trap_reward",
        ),
    ],
)
def test_a_bad_setting_or_problem_is_diagnosed(settings, cause, advice):
    assert advice in train(**settings).result["diagnosis"][cause]


@pytest.mark.parametrize(
    "settings",
    [
        BIG_LAKE,
        {"env": "FrozenLake8x8-v1"},
        {"agent": "model"},
        {"agent": "mlp"},
        {"env": "grid", "env_args": {"slip": 0.4}},
    ],
    ids=["16x16", "8x8", "model", "mlp", "slippery grid"],
)
def test_a_healthy_run_has_no_diagnosis(settings):
    result = train(**settings).result
    assert result["gap"] < 0.025 and result["diagnosis"] == {}


def test_a_fixed_horizon_with_the_time_in_the_observation_has_no_diagnosis():
    result = train(env=TimedChain, steps=5000).result
    assert (result["greedy_return"], result["diagnosis"]) == (12, {})


@pytest.mark.parametrize(
    ("env", "arguments", "is_markov"),
    [
        (Recall, {"lag": 0}, True),
        (Recall, {"lag": 1}, False),
        (Oscillator, {"column_count": 2}, True),
        (Oscillator, {"column_count": 1}, False),
    ],
)
def test_history_predicts_better_only_if_the_observation_is_not_markov(env, arguments, is_markov):
    run = train(env=env, env_args=arguments, agent=ConstantAgent, steps=1600, num_envs=8, evals=1)
    gain = run._trainer.env.get_trajectories().measure_history_gain(run.env_spec.observations)
    assert gain == 0 if is_markov else gain > 0.8


def test_printed_gamma_reaches_a_late_reward():
    result = train(env=Deposit, gamma=0.9, steps=1000).result
    assert result["greedy_return"] == 1 and list(result["diagnosis"]) == ["gamma-low"]
    flags = parse_arguments(shlex.split(result["diagnosis"]["gamma-low"].splitlines()[1])[1:])
    result = train(env=Deposit, gamma=flags["gamma"], steps=flags["steps"]).result
    assert (result["greedy_return"], result["diagnosis"]) == (2, {})


def test_printed_command_gives_the_same_settings():
    settings = {"env": "my env.py:A", "wrappers": ["a:B(x=1)", "c:D"], "hidden": (8, 8), "centering": False}
    settings |= {
        "env_args": {"text": "1", "name": "it's", "rows": ["SF", "FG"], "none": None},
        "memory": True,
    }
    settings |= {"bounds": [(-1, 1), (0, 1e-5)], "columns": {"state": ["x", "y"]}, "initial_q": -1e-9}
    expected = parse_settings(settings)
    assert parse_arguments(shlex.split(format_command("train", expected))[1:]) == expected | {
        "command": "train"
    }
