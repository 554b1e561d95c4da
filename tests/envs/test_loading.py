import gc
import itertools
import random
import sys
import weakref
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

import qtorch
from qtorch.envs.loading import create_renderable_env, load_env
from qtorch.envs.wrappers import get_time_limit, set_time_limit

if TYPE_CHECKING:
    from pathlib import Path


class Endless(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, reward=0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, False, False, {}


def measure_episode_length(env):
    env.reset(seed=0)
    return next(count for count in itertools.count(1) if any(env.step(1)[2:4]))


@pytest.mark.parametrize("time_limit", [50, 200, 600])
@pytest.mark.parametrize(
    "factory",
    [
        lambda: gymnasium.make("MountainCar-v0"),
        lambda: RecordEpisodeStatistics(gymnasium.make("MountainCar-v0")),
        lambda: TimeLimit(RecordEpisodeStatistics(TimeLimit(Endless(), 200)), 300),
        lambda: RecordEpisodeStatistics(gymnasium.make("qtorch/Grid-v0", map="S" + "." * 17 + "G")),
    ],
)
def test_time_limit_applies_under_any_wrapper(factory, time_limit):
    assert get_time_limit(factory()) == 200
    assert measure_episode_length(set_time_limit(factory(), time_limit)) == time_limit


def test_inner_limit_shorter_than_the_registered_one_is_the_time_limit(monkeypatch):
    registration = gymnasium.envs.registration.EnvSpec(
        "Short-v0", lambda: TimeLimit(gymnasium.envs.toy_text.FrozenLakeEnv(), 7), max_episode_steps=100
    )
    monkeypatch.setitem(gymnasium.registry, "Short-v0", registration)
    assert load_env({"env": "Short-v0"}).time_limit == 7


@pytest.mark.parametrize(
    ("env", "cls", "name", "value"),
    [
        ("Acrobot-v1", AcrobotEnv, "LINK_MASS_2", 3.0),
        ("Acrobot-v1", AcrobotEnv, "AVAIL_TORQUE", [-2, 0, 2]),
        ("CartPole-v1", CartPoleEnv, "step", lambda self, action: (np.zeros(4), 0, True, False, {})),
    ],
)
def test_change_on_the_class_selects_the_gymnasium_backend(env, cls, name, value, monkeypatch):
    assert not load_env({"env": env}).uses_gymnasium
    monkeypatch.setattr(cls, name, value)
    assert load_env({"env": env}).uses_gymnasium


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 475),
        ({"env_args": {"sutton_barto_reward": False}, "max_episode_steps": 500}, 475),
        ({"env_args": {"sutton_barto_reward": True}}, None),
        ({"max_episode_steps": 100}, None),
        ({"wrappers": ["gymnasium.wrappers:ClipReward(max_reward=0.5)"]}, None),
    ],
)
def test_reward_threshold_holds_only_for_the_registered_environment(settings, expected):
    assert load_env({"env": "CartPole-v1"} | settings).threshold == expected


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_annotations_may_name_imports_that_only_type_checkers_see():
    class Annotated(Endless):
        def __init__(self, log_path: Path | None = None):
            super().__init__()

        def reset(self, *, seed=None, options: Path | None = None):
            return 0, {}

    assert load_env({"env": Annotated}).uses_gymnasium


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Ant-v3", "removed from Gymnasium; use --env Ant-v5"),
        ("Taxi-v3", "removed from Gymnasium; use --env Taxi-v4"),
        ("GymV26Environment-v0", "needs a package"),
    ],
)
def test_removed_id_is_refused_with_its_replacement(env, message):
    with pytest.raises(qtorch.UsageError, match=message):
        load_env({"env": env})


def test_module_and_class_name_an_unregistered_environment():
    env_spec = load_env({"env": "gymnasium.envs.toy_text:FrozenLakeEnv", "env_args": {"map_name": "8x8"}})
    assert (env_spec.observations.size, env_spec.time_limit) == (64, None)


def test_factory_without_arguments_is_made_renderable():
    env = create_renderable_env({"env": lambda: RecordEpisodeStatistics(gymnasium.make("MountainCar-v0"))})
    env.reset(seed=0)
    assert env.render().shape == (400, 600, 3)
    assert create_renderable_env({"env": Endless}) is None


def test_loading_creates_two_instances_releases_them_and_restores_the_global_generators():
    references = []

    def create_env():
        env = Endless(np.random.random() + random.random())
        env.cycle = env
        references.append(weakref.ref(env))
        return env

    states = random.getstate(), np.random.get_state()[1:3]
    gc.disable()
    try:
        load_env({"env": create_env})
    finally:
        gc.enable()
    assert [reference() for reference in references] == [None, None]
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), states)


def test_factory_that_returns_one_shared_instance_is_refused():
    env = Endless()
    with pytest.raises(qtorch.UsageError, match="new one each time"):
        load_env({"env": lambda: TimeLimit(env, 5)})
