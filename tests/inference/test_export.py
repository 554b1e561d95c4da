"""An exported policy acts as the loaded one does. benchmarks/offline.py converts more kinds to ONNX."""

import csv
import json

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from builders import Corridor, train
from onnx.reference import ReferenceEvaluator

import qtorch
from qtorch.inference.export_graph import PolicyGraph, RowLookup


def make_log(states, actions, rewards):
    return {
        "state": states,
        "action": actions,
        "reward": rewards,
        "next_state": states,
        "terminated": [1] * len(states),
    }


def make_wrapped_cliff():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CliffWalking-v1"), float)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("row_count", [1, 2, 7, 64])
def test_row_lookup_equals_a_linear_search(row_count):
    queries = np.random.default_rng(0).permutation(np.indices((5, 5, 5)).reshape(3, -1).T - 2)
    index, is_found = RowLookup(queries[:row_count])(torch.from_numpy(queries))
    assert index[:row_count].tolist() == is_found.nonzero()[:, 0].tolist() == list(range(row_count))


def test_onnx_has_the_labels_and_the_masks_and_rejects_unknown_states():
    log = make_log([900, -7, -7], ["hold", "007", "sell"], [-5, -1, -2])
    model = onnx.load(qtorch.export(qtorch.train(data=log), "policy.onnx"))
    onnx.checker.check_model(model)
    labels = {entry.key: json.loads(entry.value) for entry in model.metadata_props}["action_labels"]
    session = ReferenceEvaluator(model)
    actions, q = session.run(["action", "q_values"], {"observation": np.array([-7, 900, -7])})
    assert [labels[index] for index in actions] == ["007", "hold", "007"]
    assert q[[0, 0, 1], [0, 2, 1]].tolist() == [-1, -2, -5]
    with pytest.raises(IndexError):
        session.run(None, {"observation": np.array([5])})


def test_onnx_network_has_the_scaling_of_the_selected_learner():
    run = qtorch.train(env="CartPole-v1", agent="mlp", steps=400, seeds=2, evals=1, backend="eager")
    session = ReferenceEvaluator(str(qtorch.export(run, "policy.onnx", learner=1, best=True)))
    policy, observations = qtorch.load(run, 1, best=True), np.random.default_rng(0).normal(0, 0.3, (50, 4))
    actions, q = session.run(None, {"observation": observations.astype(np.float32)})
    assert actions.tolist() == list(map(policy, observations))
    np.testing.assert_allclose(q, torch.stack(list(map(policy.q_values, observations))), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("settings", "observations"),
    [
        ({"env": Corridor}, np.arange(10, 15)),
        ({"env": make_wrapped_cliff, "max_states": 10}, np.arange(48)),
        ({"env": "Taxi-v4"}, np.arange(500)),
        ({"env": "Blackjack-v1", "agent": "model"}, np.indices((22, 11, 2), np.float32).reshape(3, -1).T),
        (
            {"env": "CartPole-v1", "rule": "double"},
            np.random.default_rng(0).normal(0, 0.1, (200, 4)).astype("f"),
        ),
    ],
)
def test_graph_maps_raw_observations_to_raw_actions(settings, observations):
    policy = train(steps=600, num_envs=4, evals=1, max_episode_steps=20, backend="eager", **settings).policy()
    expected = list(map(policy, observations))
    assert PolicyGraph(policy)(torch.from_numpy(observations))[0].tolist() == expected
    assert len(set(expected)) > 1


def test_graph_takes_text_columns_by_index():
    log = make_log([("red", 0.5), ("blue", 0.5), ("red", 2)] * 2, [3, -1, 8] * 2, [0] * 6)
    graph = PolicyGraph(train(data=log).policy())
    assert graph.metadata["state_labels"] == {"state[0]": ["blue", "red"]}
    assert graph(torch.tensor([[1, 0.5], [0, 0.5], [1, 2]]))[0].tolist() == [3, -1, 8]
    with pytest.raises(IndexError):
        graph(torch.tensor([[0, 2.0]]))


def test_csv_has_labels_as_text():
    run = qtorch.train(data=make_log(["007", "=1+1"], ["a,b", "+5%"], [1.5, -2]))
    assert read_rows(qtorch.export(run, "policy.csv")) == [
        ["state", "action", "q_+5%", "q_a,b"],
        ["007", "a,b", "-inf", "1.5"],
        ["'=1+1", "+5%", "-2.0", "-inf"],
    ]


def test_csv_has_the_environments_own_values():
    run = qtorch.train(env=Corridor, steps=600, evals=1, max_episode_steps=20, backend="eager")
    header, *rows = read_rows(qtorch.export(run, "policy.csv"))
    assert header == ["state", "action", "q_-1", "q_0", "q_1"]
    assert [row[:2] for row in rows] == [[str(state), str(run.policy()(state))] for state in range(10, 15)]
    assert torch.equal(torch.tensor([list(map(float, row[2:])) for row in rows]), run.policy().q_table())


def test_csv_refuses_continuous_states():
    run = qtorch.train(env="CartPole-v1", steps=50, evals=1, backend="eager")
    with pytest.raises(qtorch.UsageError, match=r"policy\.onnx"):
        qtorch.export(run, "policy.csv")
