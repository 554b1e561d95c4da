"""The user's own vector environments, against the same problem stepped one instance at a time."""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from builders import ROOT, make_vector_env, step_vector_env, train
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import qtorch
from qtorch.envs.loading import load_env

OWN_LIMIT = 5


def get_mask(position):
    return [True, True, position < 13]


class Walk(gymnasium.Env):
    """From position 10 to 14, in moves of 0, 1 or 2 that cost 1, 1 and 3. The optimum is −4."""

    observation_space, action_space = spaces.Discrete(5, start=10), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.position, self.time = 10, 0
        return 10, {"action_mask": np.array(get_mask(10))}

    def step(self, action):
        assert get_mask(self.position)[action]
        self.position, self.time = self.position + int(action), self.time + 1
        info = {"action_mask": np.array(get_mask(self.position))}
        return self.position, -1.0 - 2 * (action == 2), self.position == 14, self.time == OWN_LIMIT, info


def create_numpy_walks(num_envs, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([Walk] * num_envs, autoreset_mode=mode)


class TorchWalks(VectorEnv):
    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space

    def __init__(self, num_envs, mode=AutoresetMode.NEXT_STEP):
        self.num_envs, self.mode, self.metadata = num_envs, mode, {"autoreset_mode": mode}
        self.position, self.time = torch.zeros(2, num_envs, dtype=torch.int32)
        self.done = torch.zeros(num_envs, dtype=torch.bool)

    def get_info(self):
        return {"action_mask": torch.tensor([14, 14, 12]) >= self.position[:, None]}

    def reset(self, *, seed=None, options=None):
        lanes = options["reset_mask"].clone() if options else slice(None)
        self.position[lanes], self.time[lanes], self.done[lanes] = 10, 0, False
        return self.position, self.get_info()

    def step(self, action):
        was_done = self.done
        self.position += action
        self.time += 1
        terminated, truncated = (self.position == 14) & ~was_done, (self.time == OWN_LIMIT) & ~was_done
        reward, self.done = (-1.0 - 2 * (action == 2)) * ~was_done, terminated | truncated
        info = {"final_obs": self.position.clone(), "final_info": self.get_info()}
        self.reset(options={"reset_mask": self.done if self.mode is AutoresetMode.SAME_STEP else was_done})
        return self.position, reward, terminated, truncated, info | self.get_info()


@pytest.fixture(params=[np, torch], ids=["as on the CPU", "as on a GPU"])
def select_array_module(request, monkeypatch):
    monkeypatch.setattr("qtorch.envs.batched_env._select_array_module", lambda device: request.param)


@pytest.mark.usefixtures("select_array_module")
@pytest.mark.parametrize("time_limit", [None, 3])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("factory", [create_numpy_walks, TorchWalks])
def test_every_transition_and_episode_equals_that_of_a_single_instance(factory, mode, time_limit):
    env = make_vector_env(partial(factory, mode=mode), 4, learners=2, time_limit=time_limit)
    generator, episode_count, single = torch.Generator().manual_seed(0), 0, Walk()
    episodes = {lane: [] for lane in itertools.product(range(2), range(4))}
    for _ in range(30):
        scores = torch.rand(2, 4, 3, generator=generator) + env.buffers.get_mask(None)
        step = step_vector_env(env, scores.argmax(-1))
        for lane, episode in episodes.items():
            state, action, reward, next_state, terminated, done, next_mask = (
                x[lane].tolist() for x in step[:7]
            )
            single.position, single.time = state + 10, len(episode)
            *expected, truncated, info = single.step(action)
            assert [next_state + 10, reward, terminated] == expected
            assert next_mask == info["action_mask"].tolist()
            episode.append(action)
            if env.buffers.episode_end[lane]:
                assert done and sum(episode) == next_state
                assert terminated or truncated or len(episode) == time_limit
                episode_count += 1
            assert done or (sum(episode) == next_state and len(episode) < (time_limit or OWN_LIMIT))
            episode[:] = [] if done else episode
    assert not env.errors and episode_count >= 40


@pytest.mark.parametrize("agent", ["table", "model", "mlp"])
def test_every_agent_reaches_the_optimum_and_only_whole_episodes_count(agent):
    run = train(env=TorchWalks, agent=agent, steps=9600, num_envs=32, seeds=2, evals=1, keep_episodes=True)
    assert run.scores.tolist() == [-4, -4]
    assert run.episode_lengths.nan_to_num(OWN_LIMIT).min() == 2  # a fragment would have length 1


def test_run_resumes_with_its_masks():
    run = qtorch.train(env=TorchWalks, steps=3200, num_envs=32, seeds=2, evals=1, keep_episodes=True)
    assert qtorch.train(env=TorchWalks, resume=run, steps=6400).scores.tolist() == [-4, -4]
    assert qtorch.load(run).masks.tolist()[:4] == [get_mask(position) for position in range(10, 14)]


@pytest.mark.usefixtures("select_array_module")
def test_nested_observations_are_encoded_as_those_of_a_single_instance():
    def create_envs(num_envs, space, mode):
        def create_env():
            space.seed(0)
            return gymnasium.wrappers.TransformObservation(Walk(), lambda x: observations[x], space)

        return SyncVectorEnv([create_env] * num_envs, autoreset_mode=mode)

    grid = spaces.MultiDiscrete([3, 4], start=[1, -1])
    for space in (spaces.Tuple([grid, spaces.Discrete(2)]), spaces.Dict(a=spaces.Box(0, 1, (2, 2)), b=grid)):
        observations = {position: space.sample() for position in range(10, 15)}
        factory = partial(create_envs, space=space, mode=AutoresetMode.SAME_STEP)
        env, encode = make_vector_env(factory, 2), load_env({"env": factory}).observations.encode
        for position in (12, 14):
            step = step_vector_env(env, torch.tensor([[2, 2]]))
            np.testing.assert_array_equal(step.next_observation[0, 1], encode(observations[position]))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [(0, 15, "outside its space"), (1, np.nan, "not finite"), (2, None, "terminated must be an array")],
)
def test_invalid_data_is_named(index, value, message):
    class Faulty(TorchWalks):
        def step(self, action):
            result = list(super().step(action))
            result[index] = value and np.full(self.num_envs, value)
            return tuple(result)

    env = make_vector_env(Faulty, 2)
    assert step_vector_env(env, torch.zeros(1, 2, dtype=torch.int64)).done.all() and message in env.errors[0]


def test_same_step_autoreset_that_is_not_declared_is_refused():
    def create_envs(num_envs):
        env = TorchWalks(num_envs, AutoresetMode.SAME_STEP)
        env.metadata = {}
        return env

    env = make_vector_env(create_envs, 2)
    for _ in range(3):
        step_vector_env(env, torch.tensor([[2, 0]]))
    assert "autoreset_mode" in env.errors[0]


def test_examples_load_as_batched_environments(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    for name in ("Queue", "Target", "make_cart_poles", "Queue-v0"):
        env = make_vector_env(f"batched:{name}", 8)
        steps = [step_vector_env(env, torch.ones(1, 8, dtype=torch.int64)) for _ in range(40)]
        assert not env.errors and any(step.done.any() for step in steps)
    with pytest.raises(qtorch.UsageError, match="is batched"):
        load_env({"env": "batched:Queue", "wrappers": ["gymnasium.wrappers:FlattenObservation"]})


@pytest.mark.parametrize("mode", AutoresetMode)
def test_memory_summarizes_a_whole_episode_in_every_lane(mode):
    """The summary's sum of the actions must lead from its first position, 10, to the current one."""
    env = qtorch.make_vector_env(partial(create_numpy_walks, mode=mode), 6, learners=2, memory=True)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        step = env.step((torch.rand(env.mask.shape, generator=generator) * env.mask).argmax(-1))
        for summary in (step.observation, step.next_observation):
            rows = summary.unflatten(-1, (8, 5 + 3))
            assert torch.equal(rows[..., 0, :5].argmax(-1).float(), rows[..., 6, 5:] @ torch.arange(3.0))
            assert rows[..., 7, 0].all()
