import gymnasium
import pytest
from builders import train
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.spaces import Discrete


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
    observation_space, action_space = Discrete(1000), Discrete(20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return int(self.np_random.integers(1000)), {}

    def step(self, action):
        return 0, 1.0, True, False, {}


BIG_LAKE = {"env_args": {"desc": generate_random_map(16, seed=11), "is_slippery": False}, "steps": 1e6}


@pytest.mark.parametrize(
    ("settings", "cause", "advice"),
    [
        (BIG_LAKE | {"exploration": "epsilon-greedy"}, "no-reward", "--exploration count"),
        (BIG_LAKE | {"exploration": "epsilon-greedy"}, "no-reward", "--initial-q 1"),
        ({"gamma": 1}, "gamma-high", "--gamma 0.99"),
        ({"env_args": {"desc": ["SFH", "FHF", "HFG"]}, "steps": 1000}, "unreachable-goal", "Check the map"),
        ({"env_args": {"reward_schedule": (1e-9, 0, 0)}, "steps": 30}, "no-reward", "--steps"),
        ({"env": TimedThermostat, "steps": 20_000}, "time-limit-as-termination", "truncated=True"),
        ({"env": WideBandit, "steps": 3000}, "coverage", "--steps"),
        ({"env": "MountainCar-v0", "steps": 20_000, "num_envs": 50}, "no-reward", "--steps"),
        ({"epsilon_end": 0.8}, "epsilon-high", "--epsilon-end"),
        ({"alpha": 1, "seeds": 5}, "alpha-high", "--alpha"),
        ({"alpha": 1e-5}, "alpha-low", "--alpha"),
        ({"gamma": 0.3}, "gamma-low", "--gamma 0.99"),
        ({"env": "Taxi-v4", "steps": 3000}, "budget", "--steps"),
        ({"env": "CliffWalking-v1", "episodes": 2}, "loops", "--episodes"),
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
