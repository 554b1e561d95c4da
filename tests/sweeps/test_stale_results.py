"""A sweep never reports stored scores for an environment or an agent that has changed."""

import inspect
from pathlib import Path

import pytest
import torch
from builders import Corridor

import qtorch

REQUEST = {"vary": {"gamma": [0.5, 0.9]}, "steps": 400, "max_episode_steps": 9, "out": "s", "jobs": 1}


def assert_refused_after_change(original, create_changed):
    expected = qtorch.sweep(**REQUEST | original).rows
    assert repr(qtorch.sweep(**REQUEST | original).rows) == repr(expected)
    results = Path("s/results.csv").read_bytes()
    with pytest.raises(qtorch.UsageError, match="has changed"):
        qtorch.sweep(**REQUEST | create_changed())
    assert Path("s/results.csv").read_bytes() == results


def test_edited_environment_file_is_refused():
    source = "import gymnasium, numpy as np\nfrom gymnasium import spaces\n" + inspect.getsource(Corridor)
    Path("custom.py").write_text(source)
    settings = {"env": "custom.py:Corridor"}

    def edit_file():
        Path("custom.py").write_text(source.replace("float(arrived)", "2.0 * arrived"))
        return settings

    assert_refused_after_change(settings, edit_file)
    with pytest.raises(qtorch.UsageError, match="has changed"):
        qtorch.sweep(resume="s", **settings)


def test_other_finite_mdp_is_refused():
    def create_settings(reward):
        return {"env": qtorch.FiniteMDP([[[0], [0]]], 1.0, [[[0.0], [reward]]])}

    assert_refused_after_change(create_settings(1.0), lambda: create_settings(2.0))


def test_other_agent_class_with_the_same_name_is_refused():
    def create_settings(action):
        class ConstantAgent:
            def __init__(self, setup):
                self.q = torch.eye(setup.actions)[action].repeat(setup.learners, 1, 1)

            def q_values(self, observation):
                return self.q.expand(-1, observation.shape[1], -1)

            def act(self, observation, mask, epsilon):
                return self.q_values(observation).argmax(-1)

            def learn(self, transition, alpha, epsilon):
                return None

            def weights(self):
                return {"q": self.q}

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass

        return {"env": "grid", "agent": ConstantAgent}

    assert_refused_after_change(create_settings(0), lambda: create_settings(1))
