"""The jobs in docs/examples."""

import runpy
import sys
from pathlib import Path

from builders import ROOT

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
