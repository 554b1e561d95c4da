"""The jobs in docs/examples."""

import runpy
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
from builders import ROOT
from safetensors.torch import load_file

import qtorch
from qtorch.cli.main import main

EXAMPLES = ROOT / "docs" / "examples"


def test_the_maze_example_trains_and_diagnoses_a_low_gamma(capsys):
    assert main(["train", "--env", str(EXAMPLES / "maze.txt")]) == 0
    assert "What went wrong" not in capsys.readouterr().out
    assert main(["train", "--env", str(EXAMPLES / "maze.txt"), "--gamma", "0.6"]) == 0
    assert "gamma is too low" in capsys.readouterr().out


def test_the_corridor_example_has_no_diagnosis_with_a_model():
    run = qtorch.train(env=f"{EXAMPLES / 'corridor.py'}:Corridor", agent="model", steps=5000, save=False)
    assert (run.policy()(0), run.policy()(11), run.result["diagnosis"]) == (1, 0, {})


def test_the_log_example_improves_on_its_behavior():
    run = qtorch.train(data=EXAMPLES / "log.csv", save=False)
    assert run.policy()("empty") == "order" and run.result["diagnosis"] == {}
    assert run.result["estimated_value"] > run.result["behavior_value"]


def test_the_sweep_example_compares_two_rules(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["compare_rules.py", "5"])
    monkeypatch.syspath_prepend(EXAMPLES)
    study = runpy.run_path(str(EXAMPLES / "compare_rules.py"))["study"]
    assert len(Path(study.path, "results.csv").read_text().splitlines()) == 11
    assert all(outcome.mean > -14 for outcome in study.outcomes) and Path(study.path, "curves.png").exists()


def test_the_custom_agent_example_solves_taxi():
    names = runpy.run_path(str(EXAMPLES / "own_agent.py"))
    assert names["run"].result["exact_return"] > 7.8 and names["total"] > 0


def test_the_munchausen_example_widens_the_action_gap():
    """With one step and rewards of 1 and 0.9, the gap of 0.1 grows to 0.1 / (1 − 0.9) = 1."""
    env = qtorch.FiniteMDP([[[0], [0]]], 1, [[[1], [0.9]]], True)
    loss, settings = f"{EXAMPLES / 'munchausen.py'}:compute_loss", {"steps": 8000, "num_envs": 8, "evals": 1}
    q = qtorch.train(agent="mlp", env=env, loss=loss, save=False, **settings).policy().q_values(0)
    assert q.tolist() == pytest.approx([1, 0], abs=0.05)


def test_the_training_loop_example_learns_cartpole():
    with torch.random.fork_rng():
        first, *_, last = runpy.run_path(str(EXAMPLES / "own_loop.py"))["mean_lengths"]
    assert first < 60 and last > 120


class Frames(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), "uint8")
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.high, 1.0, True, False, {}


def test_the_nature_config_trains_the_published_network():
    small = {"steps": 12, "warmup": 4, "replay_size": 12, "evals": 1, "final_episodes": 1}
    run = qtorch.train(config=EXAMPLES / "nature_dqn.toml", env=Frames, out="run", **small)
    stored = load_file("run/checkpoint.safetensors")
    assert stored["run.weights.network"].shape == (1, 1_687_206) and run.settings.alpha_end is None
    assert stored["run.weights.input_scale"].unique().item() == pytest.approx(1 / 255)
    assert stored["run.agent.learner.update_count"] == 3
