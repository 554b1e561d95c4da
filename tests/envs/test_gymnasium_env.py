import inspect
import itertools
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
import torch
from builders import Corridor, RecordingObserver, make_vector_env, run_episodes, step_vector_env, train
from gymnasium import spaces

import qtorch

SMALL = {"steps": 3000, "num_envs": 8, "max_episode_steps": 20, "evals": 1, "final_episodes": 2}


class Counter(gymnasium.Env):
    """Counts 0, 1, 2, 3 in one array that it reuses, as it does its mask. Only action t % 2 is allowed."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.count, self.mask = np.zeros(1, np.float32), np.zeros(2, np.int8)

    def reset(self, *, seed=None, options=None):
        self.count[:], self.mask[:] = 0, (1, 0)
        return self.count, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        self.count += 1
        self.mask[:] = (1 - self.mask) * (self.count < 3)
        return self.count, -1, self.count[0] == 3, False, {"action_mask": self.mask}


@pytest.mark.parametrize("workers", [False, True])
def test_transitions_are_correct_across_resets_and_reused_arrays(workers, scratch):
    source = "import gymnasium, numpy as np\nfrom gymnasium import spaces\n" + inspect.getsource(Counter)
    (scratch / "counter.py").write_text(source)
    observer, settings = RecordingObserver(), SMALL | {"steps": 60, "num_envs": 2, "alpha": 1, "gamma": 1}
    run = train(env="counter.py:Counter", observers=[observer], workers=workers, **settings)
    steps = [
        (s.observation[0, 0].item(), s.next_observation[0, 0].item(), s.next_mask[0, 0].tolist())
        for s in observer.transitions
    ]
    assert steps == [(0, 1, [False, True]), (1, 2, [True, False]), (2, 3, [False, False])] * 10
    assert run.policy().q_values([0.0]).tolist() == [-3, 0]
    assert run.policy()([0.0], action_mask=[1, 0]) == 0


@pytest.mark.parametrize("agent", ["table", "mlp", "model"])
def test_offset_spaces_train_with_every_agent(agent):
    policy = train(env=Corridor, agent=agent, gamma=0.8, **SMALL).policy()
    assert [policy(position) for position in range(10, 14)] == [1] * 4
    assert run_episodes(policy, Corridor()) == 1


class NestedBit(gymnasium.Env):
    """One step: both parts of the action must equal a bit of the observation."""

    observation_space = spaces.Dict(
        noise=spaces.Box(-1, 1, (1,)),
        parts=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2], start=[5])]),
    )
    action_space = spaces.MultiDiscrete([2, 2], start=[0, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        self.observation = {
            "parts": (self.np_random.integers(2, size=2), [5 + self.bit]),
            "noise": self.np_random.uniform(-1, 1, 1),
        }
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action.tolist() == [self.bit, 3 + self.bit]), True, False, {}


@pytest.mark.parametrize("options", [{"bins": 2}, {"agent": "mlp"}], ids=str)
def test_nested_spaces_are_learned(options):
    assert run_episodes(qtorch.load(qtorch.train(env=NestedBit, **SMALL | options)), NestedBit(), 20) == 1


def test_wrapper_that_changes_the_space_drops_the_family_defaults():
    def create_env():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: int(x[2] > 0), spaces.Discrete(2))

    settings = train(env=create_env, **SMALL).settings
    assert (settings.bins, settings.initial_q) == (None, 0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "reward of nan"), ("inf", "reward of inf"), ("outside", "99 is outside")]
)
def test_invalid_data_stops_the_run_and_is_named(fault, cause):
    with pytest.raises(qtorch.UsageError, match=cause):
        train(env=Corridor, env_args={"fault": fault}, **SMALL)


def test_invalid_data_fails_only_its_learner():
    indices = itertools.count()  # instances 0 and 1 are inspected, and 2 to 9 are the first learner's
    run = train(env=lambda: Corridor("nan" if next(indices) == 2 else None), seeds=3, gamma=0.8, **SMALL)
    assert list(run.result["failures"]) == [0]
    assert run.scores.nan_to_num(-1).tolist() == [-1, 1, 1]


@pytest.mark.parametrize("fickle", [False, True])
def test_loaded_policy_applies_the_training_masks(fickle):
    run = qtorch.train(env="Taxi-v4", env_args={"fickle_passenger": fickle}, **SMALL)
    policy, taxi = qtorch.load(run), gymnasium.make("Taxi-v4").unwrapped
    learned_states = policy.q_table().diff(dim=1).any(1).nonzero()[:, 0].tolist()
    assert len(learned_states) > 100
    assert all(taxi.action_mask(state)[policy(state)] for state in learned_states)


class Bandit(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.get_reward(action), True, False, self.reset()[1]

    def get_reward(self, action):
        return float(action)


class LegacySeed(Bandit):
    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)  # it accepts only seeds below 2^32
        return 0, {}


class ArrayReward(Bandit):
    def get_reward(self, action):
        return np.array([action], np.float32)


class Int32Actions(Bandit):
    action_space = spaces.MultiDiscrete([2, 3], dtype=np.int32)

    def get_reward(self, action):
        assert self.action_space.contains(action)
        return float(action[0])


class TupleMask(Bandit):
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": (np.int8([1, 1]), np.int8([1, 1, 0]))}

    def get_reward(self, action):
        assert action[1] < 2
        return float(sum(action))


@pytest.mark.parametrize(
    ("env", "expected"), [(LegacySeed, 1), (ArrayReward, 1), (Int32Actions, 1), (TupleMask, 2)]
)
def test_ordinary_gymnasium_usage_reaches_the_optimum(env, expected):
    assert train(env=env, seed=2**40, **SMALL).scores.tolist() == [expected]


class GlobalRandom(Bandit):
    def __init__(self):
        self.offset = np.random.normal()

    def get_reward(self, action):
        return self.offset + np.random.normal(action) + random.random() + torch.rand(()).item()


def get_global_state():
    return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()


def test_seed_covers_the_global_generators_when_threads_train_concurrently():
    class Yielding(GlobalRandom):
        def get_reward(self, action):
            time.sleep(1e-4)  # lets the other thread run
            return super().get_reward(action)

    class Synchronizer(qtorch.Observer):
        def on_start(self, settings, env_spec):
            barrier.wait(60)

    def train_q_values(seed, observers=()):
        run = train(env=Yielding, seed=seed, observers=observers, **SMALL | {"steps": 400})
        return run.policy().q_values(0).tolist()

    expected, caller_state = [train_q_values(1), train_q_values(2)], get_global_state()
    barrier = threading.Barrier(2)
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(train_q_values, [1, 2], [[Synchronizer()]] * 2)) == expected
    np.testing.assert_equal(get_global_state(), caller_state)


def test_seed_covers_the_global_generators_and_leaves_them_unchanged():
    def train_q_values(seed, evals):
        random.random(), np.random.random(), torch.rand(())
        expected = get_global_state()
        run = train(env=GlobalRandom, seed=seed, **SMALL | {"steps": 400, "evals": evals, "eval_episodes": 1})
        np.testing.assert_equal(get_global_state(), expected)
        return run.policy().q_values(0).tolist()

    assert train_q_values(1, evals=1) == train_q_values(1, evals=5) != train_q_values(2, evals=1)


def test_time_limit_is_raised_under_another_wrapper():
    def create_env():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(Endless(), 20))

    class Endless(Bandit):
        def step(self, action):
            return 0, 1.0, False, False, {}

    run = train(env=create_env, **SMALL | {"steps": 200, "num_envs": 1, "max_episode_steps": 60})
    assert (run.scores.item(), run.result["episodes"]) == (60, 3)


class AliasedMasks(Bandit):
    """All instances have the same observation, and each allows only one action."""

    action_space = spaces.Discrete(3)

    def __init__(self, allowed_action):
        self.mask = np.arange(3) == allowed_action

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": self.mask}


def test_known_mask_is_the_union_over_aliased_states():
    allowed_actions = itertools.cycle([0, 1])
    policy = train(env=lambda: AliasedMasks(next(allowed_actions)), **SMALL).policy()
    assert policy.masks.tolist() == [[True, True, False]]


@pytest.mark.parametrize("agent", ["table", "model", "mlp"])
def test_default_run_creates_at_most_twelve_instances_and_releases_them(agent):
    references = []

    def create_env():
        references.append(weakref.ref(env := Bandit()))
        return env

    run = train(env=create_env, agent=agent, stop_at=1)
    assert run.scores.tolist() == [1] and 3 <= len(references) <= 12
    assert not any(reference() for reference in references)


@pytest.mark.parametrize("delegates", [True, False])
def test_only_a_class_around_a_gymnasium_environment_may_exceed_its_box(delegates):
    class Overshooting(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

        def __init__(self):
            self.inner = gymnasium.make("CartPole-v1") if delegates else None

        def reset(self, *, seed=None, options=None):
            return np.float32([0]), {}

        def step(self, action):
            return np.float32([3]), 0.0, True, False, {}

    env = make_vector_env(Overshooting, 1)
    step_vector_env(env, torch.zeros(1, 1, dtype=torch.int64))
    assert ("outside its space" in env.errors.get(0, "")) != delegates
