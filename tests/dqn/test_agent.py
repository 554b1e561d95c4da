import re
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from builders import ROOT, make_agent, make_column, make_transition, train
from gymnasium import spaces
from safetensors.torch import load_file
from torch.nn import functional

import qtorch
from qtorch.agents.dqn import agent as dqn
from qtorch.agents.dqn.defaults import MLP
from qtorch.agents.dqn.learner import DqnLearner
from qtorch.envs.loading import load_env
from qtorch.spaces import Observations
from qtorch.types import TransitionBatch

QUICK = {"agent": "mlp", "evals": 1, "final_episodes": 1}
ZERO = torch.zeros(1, 1, dtype=torch.int64)


class BrightPixel(gymnasium.Env):
    """One step: the action that names the half with the bright pixel pays 1."""

    observation_space, action_space = spaces.Box(0, 255, (6, 6, 2), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, column = self.np_random.integers(6, size=2)
        self.image = np.zeros((6, 6, 2), np.uint8)
        self.image[self.row, column, 0] = 255
        return self.image, {}

    def step(self, action):
        return self.image, float(action == self.row // 3), True, False, {}


def update_once(learner, batch, learning_rate):
    return learner.update(batch, learning_rate, needs_errors=True)


@pytest.mark.parametrize(
    ("advantage", "mask", "expected_reward"), [(0.1, None, 8), (9, None, 4), (9, [True, False], 8)]
)
def test_return_stops_before_an_action_whose_regret_exceeds_the_td_errors(advantage, mask, expected_reward):
    """Action 0 has the value 0 and is taken twice, for 4 each; action 1 has the value `advantage`."""
    agent = make_agent(
        agent="mlp",
        gammas=(1,),
        masked=True,
        value_scale=1,
        n_step=2,
        max_regret=1,
        batch_size=64,
        updates_per_step=2,
        warmup=0,
    )
    agent.learner.parameters.zero_()[0, -1] = 4 * advantage
    agent.learner.target_parameters.zero_()  # so that the TD errors are the rewards: 4 and 8
    agent.learn(make_transition(0, 0, 4, 1, mask=mask), make_column(0), None)
    agent.learn(make_transition(1, 0, 4, 2, terminated=True), make_column(0), None)
    batch = agent.replay.sample(100)
    assert batch.reward[batch.observation == 0].unique().tolist() == [expected_reward]


def test_target_every_copies_the_network_only_at_its_interval():
    learner = make_agent(agent="mlp", value_scale=1, target_every=3, batch_size=1).learner
    batch, initial = (
        TransitionBatch(ZERO, ZERO, make_column(3), make_column(0), ZERO),
        learner.target_parameters.clone(),
    )
    for _ in range(3):
        assert torch.equal(learner.target_parameters, initial)
        update_once(learner, batch, make_column(0.1))
    assert torch.equal(learner.target_parameters, learner.parameters)


@pytest.mark.parametrize("network", [None, lambda shape, count: torch.nn.Linear(shape[0], count)])
def test_target_normalization_preserves_q_values(network):
    setup = make_agent(agent="mlp", batch_size=4).setup
    setup = replace(setup, network=network, settings=replace(setup.settings, network=network and "<linear>"))
    learner, states = DqnLearner(setup), torch.arange(4)[None]
    batch = TransitionBatch(states, states % 2, states * 100.0, torch.zeros(1, 4), states)
    for _ in range(15):
        update_once(learner, batch, make_column(0.01))
    before, scale = learner.online(states), learner.online.value_scale.item()
    update_once(learner, batch._replace(reward=batch.reward * 50), make_column(1e-20))
    assert learner.online.value_scale.item() > 10 * scale
    torch.testing.assert_close(learner.online(states), before, atol=0.05, rtol=0)


def test_rare_reward_sets_the_minimum_value_scale():
    learner, states = make_agent(agent="mlp", batch_size=1000).learner, ZERO.expand(1, 1000)
    reward = -10.0 * (torch.arange(1000)[None] == 0)  # the standard deviation is 0.32
    update_once(
        learner, TransitionBatch(states, states, reward, torch.zeros(1, 1000), states), make_column(0.01)
    )
    assert learner.online.value_scale.item() == 2


def test_reward_unit_scales_q_values_and_changes_nothing_else():
    """Powers of two scale without rounding, so the results are equal to the bit."""
    tables = []
    for unit in (2.0**-20, 1.0, 2.0**20):
        agent, generator = (
            make_agent(agent="mlp", num_envs=6, warmup=0, n_step=3, prioritized_replay=True),
            torch.Generator(),
        )
        for _ in range(30):
            state, next_state, reward = torch.randint(4, (3, 1, 6), generator=generator)
            action = agent.act(state, None, make_column(0.3))
            agent.learn(make_transition(state, action, reward * unit, next_state), make_column(0.01), None)
        tables.append(agent.q_values(torch.arange(4)[None]) / unit)
    assert tables[1].min() > 1
    assert torch.equal(tables[0], tables[1]) and torch.equal(tables[2], tables[1])


@pytest.mark.parametrize(("rate", "expected"), [(0.25, 3), (1, 12), (2.5, 30)])
def test_updates_per_step_counts_updates_after_the_warmup(rate, expected):
    agent = make_agent(agent="mlp", num_envs=2, warmup=10, updates_per_step=rate, hidden=(4,))
    for _ in range(4 + 12):
        agent.learn(make_transition([0, 1], 0, 1, 1), make_column(0.1), make_column(0))
    assert agent.learner.update_count == expected
    assert agent.can_capture() == (rate == 1)


@pytest.mark.parametrize(("hold", "repeat_probability"), [(1, 0), (5, 0.8), (None, 0.81 / 2)])
def test_exploration_has_rate_epsilon_and_repeats_its_action(hold, repeat_probability):
    """By default half of the episodes repeat actions, for 5.3 steps on average."""
    agent = make_agent(agent="mlp", actions=4, num_envs=500, hold=hold, value_scale=1)
    agent.weights()["network"][0, -1] = 1  # the last action is the best
    state = ZERO.expand(1, 500)
    greedy_fraction = (
        torch.cat([agent.act(state, None, make_column(0.4)) for _ in range(50)]).eq(3).float().mean()
    )
    assert greedy_fraction == pytest.approx(0.6 + 0.4 / 4, abs=0.03)
    actions = torch.cat([agent.act(state, None, make_column(1)) for _ in range(50)])
    expected = repeat_probability + (1 - repeat_probability) / 4
    assert (actions[1:] == actions[:-1]).float().mean() == pytest.approx(expected, abs=0.015)


def test_epsilon_stays_high_until_a_learner_has_seen_enough_rewards():
    agent = make_agent(
        agent="mlp", gammas=(0.9,) * 3, num_envs=2000, value_scale=1, hold=1, explore_rewards=8, warmup=10**4
    )
    agent.weights()["network"][:, -1] = 1  # action 1 is the best
    state, reward = ZERO.expand(3, 2000), -1e-6 * (torch.arange(2000) < make_column(0, 4, 20))
    agent.learn(make_transition(state, 0, reward, 0), make_column(0, 0, 0), None)
    actions = agent.act(state, None, make_column(0.2, 0.2, 0.2))
    assert (actions == 0).float().mean(1).tolist() == pytest.approx([1 / 2, 0.5 / 2, 0.2 / 2], abs=0.03)


def test_default_network_balances_gymnasium_cartpole():
    policy, env = train(env="CartPole-v1", **QUICK).policy(), gymnasium.make("CartPole-v1")
    total_reward = 0
    for seed in range(5):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total_reward, done = total_reward + reward, terminated or truncated
    assert total_reward / 5 > 400


def test_images_select_the_convolutional_network_which_learns():
    run = train(agent="mlp", env=BrightPixel, steps=1600, num_envs=8, evals=1, final_episodes=100)
    assert run.settings.channels == (16,) and run.scores.item() >= 0.97


def test_documented_formula_gives_the_stored_q_values():
    run = qtorch.train(env="CartPole-v1", steps=800, num_envs=8, hidden=(8, 6), out="run", **QUICK)
    namespace, observation = {}, np.float32([0.1, -0.2, 0.05, 900])
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/networks.md").read_text("utf-8"), re.S)[-1],
        namespace,
    )
    expected = namespace["compute_q_values"]("run/checkpoint.safetensors", observation, (8, 6), 2)
    assert qtorch.load(run).q_values(observation).tolist() == pytest.approx(expected, rel=1e-4)


def test_finished_run_stores_a_bounded_replay_and_can_be_extended(monkeypatch):
    monkeypatch.setattr(dqn, "MAX_FINAL_REPLAY_BYTES", 33 * 8 * 10)
    qtorch.train(
        env="CartPole-v1", steps=400, num_envs=8, prioritized_replay=True, round_size=1, out="run", **QUICK
    )
    update_count = load_file("run/checkpoint.safetensors")["run.agent.learner.update_count"]
    qtorch.train(resume="run", steps=480)
    stored = load_file("run/checkpoint.safetensors")
    assert stored["run.agent.replay.reward"].shape == (1, 8, 10)
    assert stored["run.agent.learner.update_count"] == update_count + 10


def test_format_1_network_keeps_its_q_values_and_resumes():
    directory = shutil.copytree(ROOT / "tests/stored/1/mlp", "run")
    parameters = load_file("run/checkpoint.safetensors")["run.weights.network"][1]
    table = qtorch.load(directory, learner=1).q_table()
    first, head = (
        block.view(-1, width) for block, width in zip(parameters.tensor_split([-68]), (16, 4), strict=True)
    )
    expected = functional.layer_norm(first[:-1] + first[-1], [16]).relu() @ head[:-1] + head[-1]
    torch.testing.assert_close(table, expected, atol=1e-4, rtol=1e-4)
    run = qtorch.train(resume=directory, steps=12_032)
    assert run.result["steps"] == 12_032
    assert 0 < (run.policy(1).q_table() - table).abs().mean() < 0.1 * table.abs().mean()


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "CartPole-v1", "n_step": 4},
        {"env": "Taxi-v4", "batch_size": 16, "hold": 3},
        {"env": "Blackjack-v1", "batch_size": 1024, "prioritized_replay": True},
    ],
    ids=lambda settings: settings["env"],
)
def test_backends_agree_and_the_thread_count_changes_nothing(settings):
    settings = QUICK | settings | {"steps": 120, "num_envs": 4, "warmup": 80, "seeds": 3, "alpha": 1e-4}
    eager, fused, threaded = (
        train(backend=backend, threads=threads, **settings).policy(2).q_function.get_weights()["network"]
        for backend, threads in (("eager", 1), ("fused", 1), ("fused", 2))
    )
    assert torch.equal(fused, threaded)
    torch.testing.assert_close(fused, eager, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1", "Taxi-v4", BrightPixel])
def test_a_larger_budget_never_has_far_fewer_updates(env):
    """N is a whole number, and preferably a divisor of the budget."""
    most_updates, env_spec = 0, load_env({"env": env})
    for steps in (2000, 25_000, 50_000, 99_999, 100_000, 100_001, 150_000, 200_000, 625_001, 5_000_000):
        update_count = steps / MLP.get_defaults({"steps": steps}, env_spec)["num_envs"]
        assert update_count > 0.75 * most_updates
        most_updates = max(most_updates, update_count)


def test_defaults_follow_the_updates_that_the_users_n_leaves():
    env_spec = load_env({"env": "CartPole-v1"})
    few, many = (MLP.get_defaults({"steps": 160_000, "num_envs": count}, env_spec) for count in (200, 4))
    assert (few["hidden"], few["steady_n_step"], many["hidden"], many["steady_n_step"]) == (
        (64, 64),
        20,
        (128, 128),
        4,
    )


def test_default_network_learns_the_values_of_frozen_lake_without_bias():
    exact = qtorch.solve(env="FrozenLake-v1")["q"].amax(1).float()
    learned = train(env="FrozenLake-v1", **QUICK).policy().q_table().amax(1)
    assert (learned - exact[:16])[exact[:16] > 0].mean().abs() < 0.02


class Combination(gymnasium.Env):
    """Twelve binary choices in a row must be right, which random actions do once in 4,096 episodes."""

    observation_space, action_space = spaces.Box(0, 12), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.float32([0]), {}

    def step(self, action):
        is_right = action == 0b010011101001 >> self.position & 1
        self.position += is_right
        return (
            np.float32([self.position]),
            float(self.position == 12),
            self.position == 12 or not is_right,
            False,
            {},
        )


@pytest.mark.parametrize("exploration", ["count", "epsilon-greedy"])
def test_count_exploration_finds_a_reward_that_random_actions_miss(exploration):
    run = train(env=Combination, exploration=exploration, steps=800, num_envs=4, keep_episodes=True, **QUICK)
    assert (run.episode_returns.nansum() >= 2) == (exploration == "count")


class CostlyCombination(Combination):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - 0.01 * action, *rest


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"env": CostlyCombination}, "count"),
        ({"env": CostlyCombination, "epsilon_end": 0.1}, None),
        ({"env": Combination}, None),  # nothing costs
        ({"env": BrightPixel}, None),  # random actions are paid
        ({"env": lambda: gymnasium.wrappers.TransformReward(Combination(), lambda reward: reward - 1)}, None),
    ],
)
def test_count_exploration_is_the_default_where_doing_nothing_beats_random_actions(overrides, expected):
    assert MLP.get_defaults(overrides | {"steps": 1000}, load_env(overrides)).get("exploration") == expected


def test_defaults_have_no_jump_in_the_number_of_states():
    env_spec, previous = load_env({"env": "FrozenLake-v1"}), None
    for size in np.geomspace(512, 16_384, 41).astype(int).tolist():
        observations = Observations.of(spaces.MultiDiscrete([size // 2, 2]))
        defaults = MLP.get_defaults({"num_envs": 16}, replace(env_spec, observations=observations))
        previous = previous or defaults
        assert defaults["batch_size"] > 0.9 * previous["batch_size"]
        assert defaults["n_step"] <= previous["n_step"] + 1
        assert defaults["weight_decay"] < previous["weight_decay"] + 0.01
        previous = defaults
    assert (defaults["batch_size"], defaults["n_step"], defaults["weight_decay"]) == (128, 10, 0.15)


def test_input_decay_moves_weight_from_weak_inputs_to_strong_ones():
    body = qtorch.QNetwork(spaces.Box(-1, 1, (3,)), 2, hidden=(2,), learners=2).requires_grad_(False).body
    body.first.weight.copy_(torch.tensor([[4.0, -4.0], [0.5, 0.5], [0.0, 0.0]]))
    body.shrink_inputs(make_column(1, 0))
    assert body.first.weight.tolist() == [[[4.5, -4.5], [0, 0], [0, 0]], [[4, -4], [0.5, 0.5], [0, 0]]]


def test_the_random_steps_before_a_run_keep_the_users_time_limit():
    class Series(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(21), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.times = iter(range(1, 21))
            return 0, {}

        def step(self, action):
            return next(self.times), -float(action), False, False, {}

    overrides = {"env": Series, "max_episode_steps": 20}
    assert MLP.get_defaults(overrides, load_env(overrides))["exploration"] == "count"
