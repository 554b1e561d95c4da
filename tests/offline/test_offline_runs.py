"""A run on a log is stored, opened and evaluated like any other."""

import json
from pathlib import Path

import pytest
from builders import Corridor, read_events

import qtorch
from qtorch.cli.main import main

MOVES = [(state, move) for state in range(10, 14) for move in (-1, 1)] * 10


@pytest.fixture(autouse=True)
def corridor_log(scratch):
    rows = [f"{x},{move},{int(x + move == 14)},{max(10, x + move)},{x + move == 14}" for x, move in MOVES]
    Path("log.csv").write_text("position,action,reward,next_position,terminated\n" + "\n".join(rows))


def train_on_log(**settings):
    return qtorch.train(data=Path("log.csv"), columns="state=position", **settings)


def test_commands_open_the_run(capsys):
    assert main(["train", "--data", "log.csv", "--columns", "state=position", "--out", "run"]) == 0
    assert main(["show", "run"]) == main(["export", "run", "--out", "policy.csv"]) == 0
    assert capsys.readouterr().out.count("estimated from held-out rows") == 2
    assert Path("policy.csv").read_text() == Path("run/pictures/policy.csv").read_text()
    result, events = json.loads(Path("run/result.json").read_text()), read_events("run")
    assert result["estimated_value"] == pytest.approx((1 + 0.99 + 0.99**2 + 0.99**3) / 4)
    assert events["estimate/policy_value"][0][1].simple_value == pytest.approx(result["estimated_value"])
    assert events["data/coverage"][0][1].simple_value == 1
    assert qtorch.load("run", best=True)(12) == 1
    assert qtorch.train(config="run/config.toml").result["estimated_value"] == result["estimated_value"]


def test_labels_are_matched_with_an_environments_values():
    run = train_on_log(env=Corridor, final_episodes=2)
    assert (run.result["greedy_return"], run.result["greedy_length"], run.scores.tolist()) == (1, 4, [1])
    assert qtorch.evaluate(run, env=Corridor, episodes=2)["greedy_length"] == 4


def test_states_that_the_log_lacks_get_the_most_logged_action():
    log = {"state": [10], "action": [1], "reward": [0], "next_state": [11], "terminated": [False]}
    result = qtorch.train(data=log, env=Corridor, final_episodes=2, save=False).result
    assert (result["greedy_length"], result["unknown_states"]) == (4, 3)


def test_labels_that_differ_in_case_are_reported():
    log = {
        "state": ["Low", "low"],
        "action": [0, 0],
        "reward": [0, 0],
        "episode": [0, 1],
        "terminated": [1, 1],
    }
    assert "'Low' and 'low'" in qtorch.train(data=log, save=False).result["diagnosis"]["similar-labels"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --env log.csv", "--data log.csv"),
        ("train --resume run", "--resume does not apply"),
        ("train --pessimism 2", "needs --data"),
        ("sweep --data log.csv --vary gamma=0.5,0.9", "only with train"),
        ("eval run", "needs --env"),
        ("eval run --env CartPole-v1", "does not match the log"),
        ("eval run --env FrozenLake-v1", "no action -1"),
        ("show run run", "trained on a log"),
        ("train --config run/config.toml --epsilon-end 0.1", "does not apply"),
        ("train --config run/config.toml --hidden 8", "for --agent mlp"),
        ("train --config run/config.toml --seeds 2", "one learner"),
        ("train --data missing.csv --out other", "no file missing.csv"),
        ("export run --out log.csv", "--overwrite"),
        ("export run --out policy.pt", ".onnx or .csv"),
    ],
)
def test_what_cannot_apply_is_refused(arguments, message, capsys):
    train_on_log(out="run")
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["log.csv", "run"]


class NamedCorridor(Corridor):
    action_names = ("Back", "Wait", "Forward")


def test_text_actions_are_matched_by_the_environments_action_names():
    log = {"state": [10, 11, 12, 13], "action": ["forward"] * 4, "reward": [0, 0, 0, 1]}
    run = qtorch.train(data=log | {"next_state": [11, 12, 13, 14], "terminated": [0, 0, 0, 1]})
    assert qtorch.evaluate(run, env=NamedCorridor, episodes=1)["greedy_length"] == 4
    assert qtorch.evaluate(run, env=Corridor, episodes=1, action_names="a,b,forward")["greedy_length"] == 4
    with pytest.raises(qtorch.UsageError, match="--action-names"):
        qtorch.evaluate(run, env=Corridor)


def test_every_setting_of_the_update_applies_to_a_log():
    runs = [train_on_log(agent="mlp", steps=5, weight_decay=decay, backend="eager") for decay in (0, 50)]
    assert runs[0].policy().q_table().tolist() != runs[1].policy().q_table().tolist()
