"""The best configuration of a sweep, as a config file and as the run best/."""

import inspect
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import Corridor
from gymnasium import spaces

import qtorch
from qtorch.cli.main import main

SMALL = {"steps": 2000, "seeds": 3, "jobs": 1}


def test_best_is_a_run_of_the_best_configuration():
    result = qtorch.sweep(
        {"gamma": [0.1, 0.9]}, env="grid", env_args={"map": "A = 1\nAS..G"}, out="s", **SMALL
    )
    assert qtorch.evaluate("s/best")["exact_return"] == pytest.approx(result.outcomes[0].mean) == 9.8
    repeated = qtorch.train(config="s/config.toml", save=False)
    assert repeated.settings.gamma == 0.9
    assert torch.equal(qtorch.load("s/best").q_table(), repeated.policy().q_table())
    assert "Greedy policy" in qtorch.show("s/best")
    assert qtorch.train(resume="s/best", steps=3000).result["steps"] == 3000
    extended = Path("s/best/checkpoint.safetensors").read_bytes()
    qtorch.sweep(resume="s")
    assert Path("s/best/checkpoint.safetensors").read_bytes() == extended


def test_config_of_a_class_file_works_from_another_directory(monkeypatch, capsys):
    source = "import gymnasium, numpy as np\nfrom gymnasium import spaces\n" + inspect.getsource(Corridor)
    Path("custom.py").write_text(source)
    qtorch.sweep({"gamma": [0.9]}, env="custom.py:Corridor", max_episode_steps=9, out="s", **SMALL)
    Path("other").mkdir()
    monkeypatch.chdir("other")
    for command in ("train --config ../s/config.toml", "eval ../s/best"):
        assert main(command.split()) == 2
        assert main(shlex.split(capsys.readouterr().err.partition("run: qtorch ")[2])) == 0


def test_config_of_a_map_or_a_finite_mdp_needs_no_other_file(monkeypatch):
    Path("maze.txt").write_text("S.G")
    qtorch.sweep({"gamma": [0.9]}, env="maze.txt", out="map", **SMALL)
    qtorch.sweep(
        {"gamma": [0.9]},
        env=qtorch.FiniteMDP([[[0], [0]]], 1.0, [[[0.0], [2.0]]]),
        max_episode_steps=5,
        out="mdp",
        **SMALL,
    )
    Path("maze.txt").unlink()
    Path("other").mkdir()
    monkeypatch.chdir("other")
    assert qtorch.train(config="../map/config.toml", save=False).scores.item() == pytest.approx(9.9)
    assert qtorch.train(config="../mdp/config.toml", save=False).scores.item() == pytest.approx(10)


def test_failure_to_train_best_keeps_the_results(monkeypatch):
    def fail(**settings):
        raise qtorch.UsageError("the values diverged")

    monkeypatch.setattr("qtorch.sweeps.outputs.train", fail)
    result = qtorch.sweep({"gamma": [0.9]}, env="grid", out="s", **SMALL)
    assert result.best_failure_reason == "the values diverged"
    assert Path("s/results.csv").exists() and not list(Path("s").glob("best*"))


def test_best_config_with_a_row_for_each_seen_observation_keeps_its_score():
    class UnboundedCorridor(Corridor):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Box(0, np.inf, (), np.int64)

    request = {"env": UnboundedCorridor, "max_episode_steps": 9}
    result = qtorch.sweep({"gamma": [0.5, 0.9]}, out="s", **request | SMALL)
    assert result.outcomes[0].mean == qtorch.evaluate("s/best", **request)["greedy_return"] == 1
    assert qtorch.train(config="s/config.toml", save=False, **request).scores.item() == 1


def test_the_best_config_applies_memory_once():
    settings = {"agent": "mlp", "memory": True, "env": "CartPole-v1", "steps": 200, "evals": 1}
    qtorch.sweep({"gamma": [0.9]}, out="s", seeds=1, jobs=1, final_episodes=1, **settings)
    configs = [tomllib.loads(Path(name, "config.toml").read_text()) for name in ("s", "s/best")]
    assert configs[0]["round_size"] == configs[1]["round_size"] == 8
