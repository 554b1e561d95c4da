"""Default bins follow the observations that occur."""

import math

import gymnasium
import numpy as np
import pytest
from builders import run_episodes, train
from hypothesis import given
from hypothesis import strategies as st

import qtorch
from qtorch.agents.observed_bounds import fit_bounds
from qtorch.config.schema import parse_settings
from qtorch.training.plan import create_plan


class Thermometer(gymnasium.Env):
    """One step: action 1 pays 1 above 37.5 degrees, and action 0 below. Readings are 35 to 41."""

    def __init__(self, limit):
        self.observation_space = gymnasium.spaces.Box(-limit, limit, (1,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = self.np_random.uniform(35, 41, 1).astype(np.float32)
        return self.reading, {}

    def step(self, action):
        return self.reading, float(action == (self.reading[0] > 37.5)), True, False, {}


@pytest.mark.parametrize(("agent", "limit"), [("table", 1e4), ("model", math.inf)])
def test_a_table_separates_observations_in_a_small_part_of_their_box(agent, limit):
    run = qtorch.train(agent=agent, env=Thermometer, env_args={"limit": limit}, steps=4000, evals=1)
    assert run_episodes(qtorch.load(run), Thermometer(limit), 300) > 0.95


def test_a_batched_environment_is_measured_too():
    def create_batch(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Thermometer(1e4)] * num_envs)

    np.testing.assert_allclose(create_plan({"env": create_batch}).settings.bounds, [(35, 41)], atol=0.4)


def test_measuring_opens_no_more_environments_than_training_does():
    class Licensed(Thermometer):
        def __init__(self):
            super().__init__(1e4)
            instances.add(self)
            assert len(instances) <= 2

        def close(self):
            instances.discard(self)

    instances = set()
    bounds = create_plan({"env": Licensed, "num_envs": 2}).settings.bounds
    np.testing.assert_allclose(bounds, [(35, 41)], atol=0.4)


def test_given_bounds_are_kept():
    run = train(env=Thermometer, env_args={"limit": 1e4}, bounds="0:100", steps=100, evals=1)
    assert run.settings.bounds == ((0, 100),)


def test_declared_bounds_that_a_trained_policy_reaches_are_kept():
    """Random actions do not reach the ends of MountainCar's ranges."""
    plan = create_plan(parse_settings({"env": lambda: gymnasium.Wrapper(gymnasium.make("MountainCar-v0"))}))
    np.testing.assert_allclose(plan.settings.bounds, [(-1.2, 0.6), (-0.07, 0.07)], rtol=1e-6)


@given(st.integers(0, 999), st.sampled_from([1e-9, 1.0, 1e9]), st.sampled_from([1e4, math.inf]))
def test_bounds_fit_the_samples_at_any_scale_despite_an_outlier(seed, scale, limit):
    samples = np.append(np.random.default_rng(seed).uniform(2, 3, 1000), 999) * scale
    low, high = fit_bounds(samples, -limit * scale, limit * scale)
    assert 1.9 < low / scale < 2 and 3 < high / scale < 3.1


def test_a_constant_axis_keeps_its_bounds_or_gets_some():
    assert fit_bounds(np.zeros(9), 0, 5) == (0, 5)
    assert fit_bounds(np.zeros(9), 0, math.inf) == (-1, 1)
