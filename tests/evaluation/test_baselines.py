"""Baselines and intervals, against values worked out on paper."""

import json
import math
import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from builders import ConstantAgent, Corridor, train
from gymnasium import spaces

import qtorch
from qtorch.cli.main import main
from qtorch.evaluation.rollouts import compute_interval


class Forecast(gymnasium.Env):
    """Each of 3 steps pays the episode's random `level`, minus the action's distance from 6."""

    observation_space = spaces.Dict(level=spaces.Box(0, 1, (1,), np.float64), day=spaces.Discrete(4))
    action_space = spaces.Discrete(9, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = {"level": self.np_random.random(1), "day": 0}
        return self.observation, {}

    def step(self, action):
        self.np_random.random(action)  # the policy affects the random stream
        self.observation = self.observation | {"day": self.observation["day"] + 1}
        reward = float(self.observation["level"][0]) - abs(action - 6)
        return self.observation, reward, self.observation["day"] == 3, False, {}


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (10, 2.262), (100, 1.984)])
def test_interval_matches_the_table_of_students_distribution(count, quantile):
    returns = torch.arange(float(count))
    margin = quantile * float(returns.std()) / math.sqrt(count)
    one_learner = {
        "greedy/return": returns.mean()[None],
        "greedy/return_std": returns.std(correction=0)[None],
    }
    for low, high in (compute_interval({"greedy/return": returns}, 1), compute_interval(one_learner, count)):
        assert ((low + high) / 2, (high - low) / 2) == pytest.approx(((count - 1) / 2, margin), rel=0.015)
    assert compute_interval(one_learner, 1) is None


def test_known_model_has_exact_baselines_that_respect_masks():
    # State 0 pays the action's index and leads to state 1, which allows two actions that pay 30 and 0.
    mdp = qtorch.FiniteMDP(
        np.ones((2, 3, 1)),
        1.0,
        np.reshape([0, 1, 2, 30, 0, 99], (2, 3, 1)),
        np.indices((2, 3, 1))[0],
        masks=[[1, 1, 1], [1, 1, 0]],
    )
    result = train(env=mdp, steps=200, backend="eager", baseline=lambda state: 2 - state).result
    assert result["baselines"] == pytest.approx({"random": 16, "constant": 32, "custom": 2})
    assert result["constant_action"] == "2"


def test_sampled_baselines_share_the_episodes_and_the_budget_of_the_evaluation():
    def choose_last(observation):
        assert observation["level"].dtype == np.float64 and observation["day"] < 3
        return 9

    result = train(env=Forecast, agent=ConstantAgent, steps=12_000, baseline=choose_last).result
    baselines, (low, high) = result["baselines"], result["baseline_intervals"]["random"]
    assert baselines["custom"] == result["greedy_return"]
    assert result["baseline_intervals"]["custom"] == result["greedy_interval"]
    assert result["constant_action"] == "6" and baselines["constant"] == pytest.approx(1.5, abs=0.4)
    assert low < 3 * (0.5 - 21 / 9) < high and result["eval_steps"] <= 0.3 * 12_000
    assert "a constant action" in result["diagnosis"]["baseline"]


def test_rule_on_a_tensor_environment_gets_gymnasiums_observation():
    def balance(observation):
        return int(observation[2] + 0.5 * observation[3] + 0.05 * observation[1] > 0)

    baselines = train(env="CartPole-v1", steps=1000, baseline=balance).result["baselines"]
    assert baselines["custom"] > 450 and 18 < baselines["random"] < 27 and 9 < baselines["constant"] < 10


def test_run_below_the_users_rule_prints_a_command_that_runs(capsys):
    Path("my rule.py").write_text(
        "def choose(state):\n    return 0 if state == 36 else 1 + (state % 12 == 11)\n"
    )
    flags = ["--env", "CliffWalking-v1", "--env-arg", "is_slippery=False", "--baseline", "my rule.py:choose"]
    assert main(["train", *flags, "--steps", "300", "--out", "run"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "your rule -13" in lines
    (command,) = (shlex.split(line)[1:] for line in lines if line.startswith("qtorch train"))
    assert main([*command, "--out", "next"]) == 0
    result = json.loads(Path("next/result.json").read_text())
    assert (result["exact_return"], result["diagnosis"]) == (-13, {})
    assert qtorch.evaluate("run")["greedy_interval"]  # the rule need not be named again


@pytest.mark.parametrize("rule", [lambda _: 2, lambda _: 0.5, lambda _: None, lambda: 0])
def test_faulty_rule_is_refused_before_training(rule):
    with pytest.raises(qtorch.UsageError, match="--baseline must map an observation, such as 10,"):
        qtorch.train(env=Corridor, baseline=rule)
    assert not Path("runs").exists()


def test_rule_that_fails_after_training_does_not_lose_the_run():
    actions = iter([1] * 4)
    run = qtorch.train(env=Corridor, steps=500, baseline=lambda _: next(actions))
    assert "StopIteration" in run.result["baseline_error"] and run.result["finished"]
    assert qtorch.train(resume=run, env=Corridor, baseline=lambda _: 1).result["baselines"]["custom"] == 1
