"""Stored runs of every released format, and corrupt checkpoints."""

import json
import shutil
from pathlib import Path

import gymnasium
import pytest
import torch
from builders import ROOT, ConstantAgent, run_episodes
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qtorch

STORED_RUNS = sorted((ROOT / "tests" / "stored").glob("*/*"))


@pytest.mark.parametrize("path", STORED_RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_loads_and_resumes(path):
    run = shutil.copytree(path, "run")
    assert run_episodes(qtorch.load(run, learner=1), gymnasium.make("qtorch/Grid-v0")) == pytest.approx(9.5)
    assert qtorch.evaluate(run, best=True)["exact_return"] == pytest.approx(9.5)
    if path.name != "mlp":
        stored_q = load_file(path / "checkpoint.safetensors")["run.weights.q"][1]
        assert torch.equal(qtorch.load(run, learner=1).q_table(), stored_q)
    resumed = qtorch.train(resume=run, steps=13_000)
    assert resumed.curves["exact/return"][0][0] < 7000 and resumed.result["steps"] >= 13_000
    assert resumed.scores.tolist() == pytest.approx([9.5] * 2)


@pytest.fixture(params=["format 1", "current"])
def checkpoint(request):
    if request.param == "current":
        return qtorch.train(steps=1000, out="run").path / "checkpoint.safetensors"
    return Path(shutil.copytree(ROOT / "tests/stored/1/table", "run"), "checkpoint.safetensors")


def test_a_zeroed_end_is_detected(checkpoint):
    content = checkpoint.read_bytes()
    checkpoint.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    with pytest.raises(qtorch.UsageError, match="corrupt"):
        qtorch.evaluate("run")


def test_nan_weights_are_detected(checkpoint):
    with safe_open(checkpoint, "pt") as file:
        header = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint).items()}
    tensors["run.weights.q"].fill_(torch.nan)
    save_file(tensors, checkpoint, header)
    with pytest.raises(qtorch.UsageError, match="corrupt"):
        qtorch.load("run")


class HalfPrecisionAgent(ConstantAgent):
    def __init__(self, setup):
        self.q = torch.full((setup.learners, 1, setup.actions), 1.5, dtype=torch.bfloat16)


def test_bfloat16_weights_and_infinite_bounds_are_stored_as_valid_json():
    run = qtorch.train(agent=HalfPrecisionAgent, env="CartPole-v1", steps=100)
    assert qtorch.load(run, agent=HalfPrecisionAgent).q_values([0, 0, 0, 0]).tolist() == [1.5, 1.5]
    with safe_open(run.path / "checkpoint.safetensors", "pt") as file:
        assert json.loads(file.metadata()["notes"], parse_constant=pytest.fail)["observations"]


def test_a_missing_tensor_is_detected():
    checkpoint = qtorch.train(steps=1000, out="run").path / "checkpoint.safetensors"
    with safe_open(checkpoint, "pt") as file:
        header = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint).items()}
    del tensors["run.agent.novelty"]
    save_file(tensors, checkpoint, header)
    with pytest.raises(qtorch.UsageError, match=r"corrupt.*novelty"):
        qtorch.train(resume="run", steps=2000)
