"""`--memory`, from the transform to the exported policy."""

import signal

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from builders import train
from gymnasium import spaces
from onnx.reference import ReferenceEvaluator

import qtorch
from qtorch.envs.memory import Memory
from qtorch.spaces import Observations
from qtorch.spaces.observations import detect_images

QUICK = {"agent": "mlp", "memory": True, "evals": 1, "num_envs": 8}


class DelayedCue(gymnasium.Env):
    """The first observation names the action that pays 1 at the sixth step. Action 2 is masked."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return self.cue, {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == 6
        return 2, float(is_last and action == self.cue), is_last, False, {"action_mask": np.int8([1, 1, 0])}


def test_summary_has_the_window_the_traces_and_the_first_step():
    memory = Memory(Observations.of(spaces.Tuple([spaces.Box(-9, 9), spaces.Discrete(2, start=3)])), 2)
    summary = torch.full((8 * 5,), 99.0)  # another episode's
    for action, observation in ((-1, [1, 3]), (1, [4, 4]), (0, [2, 4])):
        summary = memory.advance(summary, torch.tensor(action), torch.tensor(observation).float())
    expected = [
        [2, 0, 1, 1, 0],
        [-2, 0, 1, 0, 1],
        [3, 1, 0, 0, 0],
        [0, 0, 0, 0, 0],
        [2 + 0.6 * 4 + 0.36, 0.36, 1.6, 1, 0.6],
        [2 + 0.9 * 4 + 0.81, 0.81, 1.9, 1, 0.9],
        [7, 1, 2, 1, 1],
        [1, 1, 0, 0, 0],
    ]
    torch.testing.assert_close(summary.view(8, 5), torch.tensor(expected))


def test_an_image_gives_a_stack_of_its_last_four_frames():
    memory, summary = Memory(Observations.of(spaces.Box(0, 255, (6, 5), np.uint8)), 2), torch.ones(120)
    for frame, action in enumerate((-1, 0, 1), 7):
        summary = memory.advance(summary, torch.tensor(action), torch.full((30,), float(frame)))
    assert memory.observations.shape == [6, 5, 4] and memory.observations.dtype == "uint8"
    assert summary.view(30, 4).unique(dim=0).tolist() == [[0, 7, 8, 9]]


def test_memory_solves_a_delayed_cue_in_training_in_the_loaded_policy_and_in_onnx():
    run = qtorch.train(env=DelayedCue, steps=4000, out="run", **QUICK)
    assert run.scores.item() == qtorch.evaluate(run, env=DelayedCue, episodes=20)["greedy_return"] == 1
    assert run.result["baselines"]["constant"] < 0.8
    policy, model = qtorch.load(run), onnx.load(qtorch.export(run, "policy.onnx"))
    session, mask = ReferenceEvaluator(model), np.array([[True, True, False]])
    for cue in (0, 1, 1, 0):
        policy.reset()
        state = np.zeros((1, model.graph.input[2].type.tensor_type.shape.dim[1].dim_value), np.float32)
        for observation in (cue, 2, 2, 2, 2, 2):
            inputs = {"observation": np.array([observation]), "action_mask": mask, "state": state}
            action, q, state = session.run(None, inputs)
            assert q[0] == pytest.approx(policy.q_values(observation).numpy(), abs=1e-4)
            assert action[0] == policy(observation, mask[0])
        assert action[0] == cue


class Interrupter(qtorch.Observer):
    def on_snapshot(self, snapshot):
        if 0.5 <= snapshot.progress < 0.52:
            signal.raise_signal(signal.SIGINT)


def test_resume_is_exact_with_memory_and_count_exploration():
    settings = QUICK | {"env": "CartPole-v1", "exploration": "count", "steps": 800, "seeds": 2}
    with pytest.raises(KeyboardInterrupt):
        qtorch.train(out="run", observers=[Interrupter()], **settings)
    resumed, expected = qtorch.train(resume="run").policy(1), train(**settings).policy(1)
    assert torch.equal(resumed.q_values([0.01] * 4), expected.q_values([0.01] * 4))


def test_a_table_is_referred_to_the_network():
    with pytest.raises(qtorch.UsageError, match="--agent mlp"):
        train(memory=True)


@pytest.mark.parametrize(("shape", "expected"), [((6, 8, 3), (8, 6, 12)), ((4, 10, 12), (12, 10, 16))])
def test_a_stack_of_wide_frames_keeps_its_channels(shape, expected):
    memory = Memory(Observations.of(spaces.Box(0, 255, shape, np.uint8)), 2)
    assert detect_images(memory.observations)[0][:4] == (*expected, False)


def test_make_vector_env_takes_memory_and_refuses_an_agents_setting():
    assert qtorch.make_vector_env("CartPole-v1", 3, memory=True).observation.shape == (1, 3, 8 * 6)
    with pytest.raises(qtorch.UsageError, match="alpha does not describe"):
        qtorch.make_vector_env("CartPole-v1", alpha=0.1)
