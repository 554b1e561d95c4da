"""The state that a policy depends on besides its weights: normalizer statistics and seen observations."""

import csv

import gymnasium
import numpy as np
import pytest
import torch
from builders import RecordingObserver, run_episodes, train
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

import qtorch
from qtorch.envs.wrappers import merge_statistics


class Threshold(gymnasium.Env):
    """Classify a reading that is uniform in 0 to 100 as above 80 or not."""

    observation_space, action_space = spaces.Box(0, 100, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = self.np_random.uniform(0, 100, 1).astype(np.float32)
        return self.reading, {}

    def step(self, action):
        return self.reading, float(action == (self.reading[0] > 80)), True, False, {}


def create_normalized_threshold():
    return NormalizeObservation(Threshold())


NORMALIZED = {"env": create_normalized_threshold, "bins": 40, "bounds": "-2:2", "evals": 1, "num_envs": 2}


def test_evaluation_and_loaded_policy_use_the_frozen_training_statistics():
    run = qtorch.train(steps=4000, seeds=2, final_episodes=3, **NORMALIZED)
    policy = qtorch.load(run, learner=1)
    assert policy.wrapper_state["0.mean"].item() == pytest.approx(50, abs=2)
    assert policy.wrapper_state["0.var"].item() == pytest.approx(100**2 / 12, rel=0.06)
    assert policy.wrapper_state["0.mean"] != run.policy(0).wrapper_state["0.mean"]
    # With new statistics, the only observation of a single episode would be normalized to 0.
    scores = [
        qtorch.evaluate(run, env=create_normalized_threshold, learner=1, episodes=1, seed=seed)[
            "greedy_return"
        ]
        for seed in range(30)
    ]
    assert np.mean(scores) > 0.9
    env = policy.restore_wrappers(create_normalized_threshold())
    assert run_episodes(policy, env, 200) > 0.95
    assert env.obs_rms.mean.item() == policy.wrapper_state["0.mean"].item()


def test_resume_continues_the_statistics():
    run = qtorch.train(steps=1000, **NORMALIZED)
    count = run.policy().wrapper_state["0.count"].item()
    assert count == pytest.approx(2 * 500 + 1, abs=0.01)  # each instance observes twice in an episode
    unchanged = qtorch.train(resume=run, env=create_normalized_threshold)
    assert qtorch.load(unchanged).wrapper_state["0.count"].item() == pytest.approx(count)
    resumed = qtorch.train(resume=run, env=create_normalized_threshold, steps=1200)
    assert qtorch.load(resumed).wrapper_state["0.count"].item() == pytest.approx(count + 2 * 100 + 1)


def test_merged_statistics_equal_those_of_the_pooled_samples():
    samples = [np.array([1.0, 3.0]), np.array([10.0, 20.0, 60.0])]
    merged = merge_statistics([{"0.mean": x.mean(), "0.var": x.var(), "0.count": len(x)} for x in samples])
    pooled = np.concatenate(samples)
    assert (merged["0.mean"], merged["0.var"]) == pytest.approx((pooled.mean(), pooled.var()))


def test_returns_keep_their_unit_under_reward_normalization():
    observer = RecordingObserver()
    train(env=lambda: NormalizeReward(Threshold()), steps=50, num_envs=1, observers=[observer])
    assert {step.reward.item() for step in observer.transitions} == {0, 1}


class Parity(gymnasium.Env):
    """Classify one of `count` integers as odd or even. They are too large for float32 to distinguish."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,), np.int64), spaces.Discrete(2)

    def __init__(self, count=10):
        self.count = count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = 2**40 + self.np_random.integers(self.count, size=1)
        return self.value, {}

    def step(self, action):
        return self.value, float(action == self.value[0] % 2), True, False, {}


class ImageCorridor(gymnasium.Env):
    """Action 1 moves a pixel along an image, and the sixth pixel pays 1. Action 2 is never allowed."""

    observation_space, action_space = spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return self.observe(), {"action_mask": [1, 1, 0]}

    def observe(self):
        return (200 * (np.arange(48) == self.position)).astype(np.uint8).reshape(4, 4, 3)

    def step(self, action):
        self.position = self.position + 1 if action == 1 else 0
        return (
            self.observe(),
            float(self.position == 5),
            self.position == 5,
            False,
            {"action_mask": [1, 1, 0]},
        )


SMALL = {"steps": 2000, "max_episode_steps": 20, "evals": 1}


@pytest.mark.parametrize("agent", ["table", "model"])
@pytest.mark.parametrize(("env", "state_count"), [(Parity, 10), (ImageCorridor, 6)])
def test_table_indexes_the_seen_observations_of_a_huge_space(env, state_count, agent):
    run = qtorch.train(env=env, agent=agent, seeds=2, **SMALL)
    assert (run.result["backend"], run.result["seen_states"]) == ("fused", state_count)
    assert run.scores.tolist() == [1, 1]
    assert qtorch.evaluate(run, env=env, learner=1, seed=5)["greedy_return"] == 1
    assert run_episodes(qtorch.load(run, learner=1), env(), 30) == 1


def test_seen_states_do_not_depend_on_the_other_learners():
    values = [
        [policy.q_values([2**40 + offset]).tolist() for offset in range(10)]
        for policy in (train(env=Parity, seeds=seeds, **SMALL).policy() for seeds in (1, 3))
    ]
    assert values[0] == values[1]


def test_unseen_observation_has_initial_values_and_evaluation_adds_no_row():
    run = qtorch.train(env=Parity, initial_q=0.25, **SMALL)
    policy = qtorch.load(run)
    assert (policy.has_row([2**40 + 3]), policy.has_row([7])) == (True, False)
    assert policy.q_values([7]).tolist() == [0.25, 0.25]
    assert (policy([7]), policy([7], action_mask=[0, 1])) == (0, 1)
    with pytest.raises(qtorch.UsageError, match="outside its space"):
        policy([0.5])
    result = qtorch.evaluate(run, env=Parity, env_args={"count": 10**6}, episodes=400)
    assert result["greedy_return"] == pytest.approx(0.5, abs=0.1)
    assert train(env=Parity, env_args={"count": 10**9}, steps=100, num_envs=1).result["seen_states"] == 101


def test_resume_keeps_the_rows_and_show_labels_them():
    run = qtorch.train(env=Parity, steps=6, num_envs=1)
    before = run.policy().wrapper_state["seen_observations"][0]
    resumed = qtorch.train(resume=run, env=Parity, steps=2000)
    after = qtorch.load(resumed).wrapper_state["seen_observations"][0]
    assert len(before) < len(after) == 10 and torch.equal(after[: len(before)], before)
    qtorch.show(resumed, env=Parity)
    with open(resumed.path / "pictures" / "q_table.csv", newline="") as file:
        _, other, *rows = csv.reader(file)
    assert other[0] == "other"
    assert {int(state): int(float(odd) > float(even)) for state, even, odd in rows} == {
        2**40 + offset: offset % 2 for offset in range(10)
    }


def test_full_table_is_diagnosed():
    assert "--max-states" in train(env=Parity, max_states=4, **SMALL).result["diagnosis"]["table-full"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env": "Taxi-v4"}, "for the Gymnasium backend"), ({"env": Parity, "bins": 3}, "drop --bins")],
)
def test_max_states_is_refused_where_it_cannot_apply(settings, message):
    with pytest.raises(qtorch.UsageError, match=message):
        train(max_states=10, **settings)
