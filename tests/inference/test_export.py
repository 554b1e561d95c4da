"""An exported policy acts as the loaded one does. benchmarks/offline.py converts more kinds to ONNX."""

import csv
import json
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from builders import Corridor, train
from onnx.reference import ReferenceEvaluator

import qtorch
from qtorch.inference.export_onnx import PolicyGraph, find_rows
from qtorch.storage.run_directory import escape_csv_cell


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


def run_graph(graph, observations):
    return graph(torch.as_tensor(observations), graph.examples["action_mask"][:1])[0].tolist()


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("row_count", [1, 2, 7, 64])
def test_row_lookup_equals_a_linear_search(row_count):
    queries = np.random.default_rng(0).permutation(np.indices((5, 5, 5)).reshape(3, -1).T - 2)
    index, is_found = find_rows(queries[:row_count], torch.from_numpy(queries))
    assert index[:row_count].tolist() == is_found.nonzero()[:, 0].tolist() == list(range(row_count))


def test_onnx_has_the_labels_and_the_masks_and_rejects_unknown_states():
    log = make_log([900, -7, -7], ["hold", "007", "sell"], [-5, -1, -2])
    model = onnx.load(qtorch.export(qtorch.train(data=log, out="run"), "policy.onnx"))
    onnx.checker.check_model(model)
    labels = {entry.key: json.loads(entry.value) for entry in model.metadata_props}["action_labels"]
    session = ReferenceEvaluator(model)
    actions, q = session.run(["action", "q_values"], {"observation": np.array([-7, 900, -7])})
    assert [labels[index] for index in actions] == ["007", "hold", "007"]
    assert q[[0, 0, 1], [0, 2, 1]].tolist() == [-1, -2, -5]
    with pytest.raises(IndexError):
        session.run(None, {"observation": np.array([5])})

    # "hold" was never logged in -7, so it is selected only if nothing else is allowed.
    masks = np.array([[0, 1, 1], [0, 1, 0], [1, 1, 1]], bool)
    (actions,) = session.run(["action"], {"observation": np.array([-7] * 3), "action_mask": masks})
    assert [labels[index] for index in actions] == ["sell", "hold", "007"]
    assert [qtorch.load("run")(-7, mask) for mask in masks] == ["sell", "hold", "007"]
    with pytest.raises(IndexError):
        session.run(None, {"observation": np.array([-7]), "action_mask": np.zeros((1, 3), bool)})


def test_onnx_network_has_the_scaling_of_the_selected_learner():
    run = qtorch.train(env="CartPole-v1", agent="mlp", steps=400, seeds=2, evals=1, backend="eager")
    session = ReferenceEvaluator(str(qtorch.export(run, "policy.onnx", learner=1, best=True)))
    policy, observations = qtorch.load(run, 1, best=True), np.random.default_rng(0).normal(0, 0.3, (50, 4))
    actions, q = session.run(None, {"observation": observations.astype(np.float32)})
    assert actions.tolist() == list(map(policy, observations))
    np.testing.assert_allclose(q, torch.stack(list(map(policy.q_values, observations))), 1e-4, 1e-4)
    inputs = {
        "observation": observations.astype(np.float32),
        "action_mask": np.eye(2, dtype=bool)[1 - actions],
    }
    assert session.run(["action"], inputs)[0].tolist() == (1 - actions).tolist()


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
    assert run_graph(PolicyGraph(policy), observations) == expected
    assert policy.predict({"state": observations}).tolist() == expected
    assert len(set(expected)) > 1


def test_graph_takes_text_columns_by_index():
    log = make_log([("red", 0.5), ("blue", 0.5), ("red", 2)] * 2, [3, -1, 8] * 2, [0] * 6)
    graph = PolicyGraph(train(data=log).policy())
    assert graph.metadata["state_labels"] == {"state[0]": ["blue", "red"]}
    assert run_graph(graph, [[1, 0.5], [0, 0.5], [1, 2]]) == [3, -1, 8]
    with pytest.raises(IndexError):
        run_graph(graph, [[0, 2.0]])


def test_graph_takes_nan_for_a_missing_cell_of_a_finite_state():
    log = make_log([("red", 1), (None, 1), ("red", None)], [3, -1, 8], [0] * 3)
    graph = PolicyGraph(train(data=log).policy())
    assert graph.metadata["state_labels"] == {"state[0]": ["red", None]}
    assert run_graph(graph, [[0, 1], [np.nan, 1], [1, 1], [0, np.nan]]) == [3, -1, -1, 8]


def test_onnx_imputes_and_flags_a_missing_measurement():
    states = np.random.default_rng(0).normal(size=(400, 2))
    states[::4, 0] = np.nan
    actions = np.arange(400) // 4 % 2
    log = make_log(states, actions, actions == np.isnan(states[:, 0]))
    run = qtorch.train(data=log, agent="model", bins=2)
    session = ReferenceEvaluator(str(qtorch.export(run, "policy.onnx")))
    queries = np.array([[np.nan, 0.3], [np.nanmedian(states[:, 0]), 0.3]], np.float32)
    assert session.run(["action"], {"observation": queries})[0].tolist() == [1, 0]
    assert list(map(run.policy(), queries)) == run.policy().predict({"state": queries}).tolist() == [1, 0]
    with pytest.raises(IndexError):  # this column was never missing
        session.run(None, {"observation": queries[:, ::-1]})


def test_csv_escapes_every_formula_and_keeps_labels_distinct():
    labels = ["'=1+1", "+1+1", "-2+3", "-2.5e-3", "=1+1", "@a", "it's"]
    run = qtorch.train(data=make_log(labels, [0] * 7, [0] * 7))
    expected = ["''=1+1", "'+1+1", "'-2+3", "-2.5e-3", "'=1+1", "'@a", "it's"]
    assert [row[0] for row in read_rows(qtorch.export(run, "policy.csv"))[1:]] == expected
    texts = ["".join(letters) for length in range(5) for letters in product("'=-1 ", repeat=length)]
    assert len(set(map(escape_csv_cell, texts))) == len(texts)


def test_csv_replaces_other_content_only_on_request():
    text = "state,action,q_value,reward,next_state,terminated\n0,0,1.0,1,0,1\n"
    Path("log.csv").write_text(text)
    run = qtorch.train(data="log.csv")
    with pytest.raises(qtorch.UsageError, match="--overwrite"):
        qtorch.export(run, "log.csv")
    assert Path("log.csv").read_text() == text
    assert qtorch.export(run, "policy.csv") == qtorch.export(run, "policy.csv")
    assert read_rows(qtorch.export(run, "log.csv", overwrite=True)) == read_rows("policy.csv")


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
