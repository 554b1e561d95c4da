"""Logs with other columns than the standard five, and logs whose rows are shuffled, repeated or respelled."""

from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from qtorch import UsageError
from qtorch.config.schema import parse_settings
from qtorch.logs.dataset import load_dataset


def load_log(header, rows, columns=None):
    """`rows` has a space between rows."""
    Path("log.csv").write_text(header + "\n" + rows.replace(" ", "\n"))
    return load_dataset("log.csv", parse_settings({"columns": columns}).get("columns"))


def format_rows(dataset):
    """One letter for each row: T terminates, - continues, ? has no successor. A space precedes an episode."""
    letters = np.where(dataset.terminated, "T", np.where(dataset.is_transition, "-", "?"))
    return "".join(
        " " * x + letter for x, letter in zip(dataset.is_episode_start.tolist(), letters, strict=True)
    )


@pytest.mark.parametrize(
    ("header", "rows", "columns", "expected"),
    [
        ("state,action,reward", "a,0,1 ,1,0 a,0,1", None, " T T T"),
        ("episode,state,action,reward", "1,a,0,1 1,b,0,1", "terminated=true", " T T"),
        ("state,action,reward", "a,0,1 b,1,0 a,0,1", "terminated=false", " --?"),
        ("state,action,reward,terminated", "a,0,0,0 b,0,1,1 a,0,0,1 a,0,0,0 b,0,0,0", None, " -T T -?"),
        ("state,action,reward,terminated", "a,0,1,1 end,,, a,0,2,0 end,,,1 a,0,3,1", None, " T T T"),
        ("step,state,action,reward,terminated", "3,a,0,0,1 2,a,0,0,0 1,a,0,0,1", None, " T -T"),
        ("state,action,reward,next_state", "a,0,0,b b,0,1,won a,1,0,b b,1,-1,lost", None, " -T -T"),
        ("state,action,reward,next_state", "a,0,0,b b,0,1, a,1,0,b", None, " -T -"),
        (
            "state,action,reward,next_state",
            "1.5,0,1,2.5 2.5,0,1,3.5 3.5,0,1,4.5 "
            "0.1,0,1,0.2 "
            "0.2,0,1,0.3 0.4,0,1,0.5 0.5,0,1,0.6 0.6,0,1,0.7 0.7,0,1,0.8",
            None,
            " --T -T ----",
        ),
        ("episode,state,action,reward", "1,a,0,1 2,a,0,1 2,b,0,1 3,a,0,1", None, " T -? ?"),
        ("episode,state,action,reward", "1,a,0,1 2,a,0,1 2,b,0,1", "terminated=false", " ? -?"),
        ("episode,state,action,reward", "1,a,0,0 1,b,0,1 2,a,0,0 2,b,0,-1", None, " -T -T"),
        (
            "episode,step,state,action,reward",
            "1,1,a,0,1 2,1,a,0,1 2,2,a,0,1 2,3,a,0,1 3,3,a,0,1",
            None,
            " T --? ?",
        ),
    ],
)
def test_episodes_and_terminations_follow_from_the_columns(header, rows, columns, expected):
    dataset = load_log(header, rows, columns)
    assert format_rows(dataset) == expected
    counts = dataset.row_counts
    assert counts["read"] == len(rows.split()) == counts["used"] + counts.get("final states", 0)


def test_one_new_successor_of_a_continuing_task_is_not_terminal():
    rows = "a,0,-1,b b,0,-1,a a,0,-1,a a,0,-1,b " * 3 + "a,1,-1,new"
    assert not load_log("state,action,reward,next_state", rows).terminated.any()


def test_missing_measurements_are_imputed_flagged_and_counted():
    dataset = load_log("state_x,state_y,action,reward", "0.5,a,0,0 NA,b,0,0 1.5,,0,0 4.5,NA,0,0 ,a,0,0")
    assert dataset.observations.labels == [None, ["NA", "a", "b", None]]
    assert dataset.observation.tolist() == [[0.5, 1, 0], [1.5, 2, 1], [1.5, 3, 0], [4.5, 0, 0], [1.5, 1, 1]]
    assert dataset.row_counts == {"read": 5, "used": 5, "missing state cells": 3}


@pytest.mark.parametrize(
    ("actions", "cells"),
    [
        (["a", "b c", "d"], ["a|b c", "b c", "a | d | unlogged"]),
        (["a", "b c", "d"], ["['a' 'b c']", '["b c"]', "d, a"]),
        (["a", "b c", "d"], [["a", "b c"], ["b c"], ("d", "a")]),
        (["a", "b c", "d"], np.array([[1, 1, 0], [0, 1, 0], [1, 0, 1]], bool)),
        ([0, 1, 2], ["0,1", "1", "[0 2]"]),
        ([0, 1, 2], ["[1 1 0]", "[False, True, False]", "1,0,1"]),
        ([0, 1, 3], [[1, 1, 1, 0], [0, 1, 0, 0], [1, 0, 0, 1]]),
    ],
)
def test_allowed_actions_are_lists_or_flags(actions, cells):
    log = {"state": [0] * 3, "action": actions, "reward": [0] * 3, "terminated": [0, 1, 1]}
    dataset = load_dataset(log | {"allowed_actions": cells, "propensity": [0.5, 1, 0.25]})
    assert dataset.allowed_actions.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 1]]
    assert dataset.next_allowed_actions.tolist() == [[0, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert dataset.propensity.tolist() == [0.5, 1, 0.25]


def test_a_description_of_the_action_is_not_part_of_it():
    assert load_log("state,action_name,action_prob,reward", "0,a,0.4,0 0,a,0.6,0").actions.labels == ["a"]
    assert load_log("state,action_10,action_2,reward", "0,1,a,0").actions.labels == [["a", 1]]


SEQUENCE = "episode,step,state,action,reward"


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("state,action,reward,note", '0,0,0,a 0,0,0,"b 0,0,0,c', "line 3; Value with unterminated quote"),
        ("state;action;reward", "0;0;950 0;0;1.950", "line 3: reward is '1.950', which is ambiguous"),
        ("state,action,reward", " ".join(f"${x}.5,0,0" for x in range(70)), "line 2: .* with a unit"),
        ("state,action,reward", ",0,0 ,0,1", "state is empty or NaN, like every cell"),
        ("2,work,1", "2,meet,2", "the header of log.csv is missing"),
        ("state,action,reward,is_done", "0,0,0,0", "--columns terminated=is_done"),
        ("state,action,reward,episode_id", "0,0,0,0", "--columns episode=episode_id"),
        ("state,action_name,action_cost,reward", "0,0,0,0", "--columns action=action_name,"),
        ("state,action,reward,propensity", "0,0,0,1 0,0,0,0", "line 3: propensity is 0"),
        ("state,action,reward,allowed_actions", "0,a,0,a 0,b,0,a", "line 3: .* lacks this row's action"),
        (SEQUENCE, "1,01/02/2024,a,0,0 1,02/01/2024,a,0,0", "line 2: .* the day or the month"),
        (SEQUENCE, "1,2024-01-31,a,0,0 1,soon,a,0,0", "line 3: step is 'soon'"),
        (SEQUENCE, "1,3,a,0,0 1,2,a,0,0 1,2,b,0,0 1,1,a,0,0", "line 4: step is 2, as in another row"),
    ],
)
def test_ambiguous_logs_are_refused(header, rows, message):
    with pytest.raises(UsageError, match=message):
        load_log(header, rows)


STEP_SPELLINGS = [
    lambda step, time: step,
    lambda step, time: f"{step:03}",
    lambda step, time: time,
    lambda step, time: time.date(),
    lambda step, time: f"{time:%d.%m.%Y}",
    lambda step, time: f"{time:%m/%d/%y %I:%M %p}",
    lambda step, time: f"{time:%d %b %Y}",
    lambda step, time: f"2024-01-01T00:00:00+{23 - step:02}:00",
]


@pytest.mark.parametrize("seed", range(24))
def test_shuffled_repeated_and_respelled_logs_give_the_same_transitions(seed):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(9, 14, 12)
    log = pd.DataFrame({"episode": np.repeat(np.arange(12), lengths)})
    log["step"], row_count = log.groupby("episode").cumcount(), len(log)
    log["state_x"] = np.where(
        generator.random(row_count) < 0.1, np.nan, generator.integers(9, size=row_count) / 4
    )
    log["state_y"] = generator.choice(["low", "très haut", "a, b; c"], row_count)
    log["action"], log["reward"] = (
        generator.integers(-1, 2, row_count),
        generator.normal(0, 900, row_count).round(2),
    )
    log["terminated"] = (log.episode % 2 == 0) & (log.episode != log.episode.shift(-1))
    expected = load_dataset(log)
    assert (expected.reward.tolist(), expected.is_episode_start.sum()) == (log.reward.tolist(), 12)

    spell_step, start = STEP_SPELLINGS[seed % 8], datetime(2023, 12, 27, 11)
    log["step"] = [spell_step(step, start + timedelta(days=step)) for step in log.step]
    log = pd.concat([log, log.sample(5, random_state=seed)]).sample(frac=1, random_state=seed)
    log = log[["terminated", "state_x", "reward", "step", "state_y", "action", "episode"]]
    source = log
    if seed // 8 == 1:
        source = "log.parquet"
        duckdb.from_df(log).write_parquet(source)
    elif seed // 8 == 2:
        source, separator = "log.csv", generator.choice([",", ";", "\t"])
        log["terminated"] = np.array([["no", "yes"], ["FALSE", "TRUE"], ["", "1"]][seed % 3])[
            log.terminated * 1
        ]
        lines = (
            log.rename(columns=str.title)
            .to_csv(
                index=False,
                sep=separator,
                decimal=",."[int(separator != ";")],
                na_rep=generator.choice(["", "NA", "#N/A"]),
            )
            .splitlines()
        )
        lines.insert(generator.integers(len(lines)), "  ")
        Path(source).write_bytes("".join(line + generator.choice(["\n", "\r\n"]) for line in lines).encode())
    dataset = load_dataset(source)
    for name in ("observation", "action", "reward", "next_observation", "terminated", "is_episode_start"):
        assert getattr(dataset, name).tolist() == getattr(expected, name).tolist(), name
    assert dataset.observations.labels == expected.observations.labels
    assert dataset.row_counts == expected.row_counts | {"read": row_count + 5, "exact repeats": 5}
