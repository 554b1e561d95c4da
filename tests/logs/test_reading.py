"""From files, DataFrames and dictionaries to transitions."""

import gzip
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from qtorch import UsageError
from qtorch.config.schema import parse_settings
from qtorch.logs.dataset import load_dataset

HEADER = "state,action,reward,next_state,terminated\n"
CLEAN = HEADER + "low,order,-1.5,high,false\nhigh,wait,1250.25,low,false\nhigh,sell,2,,true\n"
EXPECTED = [("low", "order", -1.5, "high"), ("high", "wait", 1250.25, "low"), ("high", "sell", 2, "end")]


def list_transitions(data, columns=None):
    """The successor is "end" after termination, and "unknown" if it has no logged action."""
    dataset = load_dataset(data, parse_settings({"columns": columns}).get("columns"))
    space = dataset.observations
    labels = [space.get_state_labels(state) for state in range(space.size)]
    states = [each[0] if len(each) == 1 else tuple(each) for each in labels] + ["unknown"]
    return [
        (
            states[dataset.observation[row]],
            dataset.actions.decode(dataset.action[row]),
            dataset.reward[row],
            "end" if dataset.terminated[row] else states[dataset.next_observation[row]],
        )
        for row in np.flatnonzero(dataset.is_transition)
    ]


def write_log(text, name="log.csv"):
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("1250.25", "1.250,25").replace("1.5", "1,5"),
        CLEAN.replace("1250.25", '"1,250.25"').replace("false", "FALSE").replace("true", "TRUE"),
        "Stock log,,,,\n,,,,\n\n" + CLEAN.replace("\nhigh", "\n,,,,\n\nhigh") + ",,,,\n",
        CLEAN.replace(HEADER, "State, ACTION, Reward, Next State, Terminated\n").replace(",", ", "),
        CLEAN.replace("false", "").replace("true", "1.0"),
    ],
)
def test_spreadsheet_forms_equal_the_clean_file(text):
    assert list_transitions(write_log(text)) == EXPECTED


def test_all_sources_give_the_same_transitions():
    frame = pd.read_csv(write_log(CLEAN))
    duckdb.sql("COPY (FROM 'log.csv') TO 'log.parquet'")
    Path("log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    sources = [frame, frame.convert_dtypes(), frame.to_dict("list"), "log.parquet", "log.csv.gz"]
    for source in [*sources, write_log(CLEAN, "it's [1].csv")]:
        assert list_transitions(source) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("007", "7"), ("007", "7")),
        (("-3.0", "1e3"), (-3, 1000)),
        (("1_2", "12"), ("1_2", "12")),
        (('"1,1"', '"1,10"'), ("1,1", "1,10")),
        (("9007199254740993", "9007199254740992"), (2**53 + 1, 2**53)),
        (("TRUE", "false"), (True, False)),
        (("None", "3+"), ("None", "3+")),
        (('"(1, 2)"', "[3 4]"), ((1, 2), (3, 4))),
    ],
)
def test_labels_keep_their_identity_and_type(cells, expected):
    log = write_log(HEADER + "{0},{1},1,{1},0\n{1},{0},2,{0},0\n".format(*cells))
    first, second = expected
    transitions = [(*each[:2], each[3]) for each in list_transitions(log)]
    assert repr(transitions) == repr([(first, second, second), (second, first, first)])


def test_numeric_states_match_successors_among_text():
    log = write_log(HEADER + "1,0,0,2,0\n2,0,0,lost,0\n2,0,0,goal,1\n")
    assert [each[3] for each in list_transitions(log)] == [2, "unknown", "end"]


@pytest.mark.parametrize("columns", ["state=size+color,action=do", ["state=size,color", "action=do"]])
def test_several_state_columns_find_their_successors(columns):
    log = write_log(
        "size,color,do,reward,color_next,next_size,terminated\n1,red,a,0,blue,2,0\n2,blue,b,1,red,2,0\n"
    )
    assert list_transitions(log, columns) == [
        ((1, "red"), "a", 0, (2, "blue")),
        ((2, "blue"), "b", 1, "unknown"),
    ]


def test_interleaved_episodes_give_successors_within_each_episode():
    rows = ["b,1,11,0,2,0", "a,0,0,0,3,0", "b,0,10,0,1,0", "a,1,1,0,4,0", "b,2,12,0,5,0", "a,2,2,,,1"]
    log = write_log("episode,step,state,action,reward,terminated\n" + "\n".join(rows))
    assert list_transitions(log) == [(0, 0, 3, 1), (1, 0, 4, "end"), (10, 0, 1, 11), (11, 0, 2, 12)]


def test_a_restarting_step_separates_episodes_with_one_identifier():
    log = write_log(
        "episode,step,state,action,reward,terminated\n1,0,0,0,1,0\n1,1,1,0,2,0\n1,0,5,0,3,0\n1,1,6,0,4,0"
    )
    assert list_transitions(log) == [(0, 0, 1, 1), (5, 0, 3, 6)]


def test_interleaved_episodes_keep_each_rows_own_successor():
    log = write_log("episode," + HEADER + "2,5,0,1,6,0\n1,7,0,2,5,0\n2,6,0,3,,1\n1,5,0,4,7,0\n")
    assert list_transitions(log) == [(7, 0, 2, 5), (5, 0, 4, 7), (5, 0, 1, 6), (6, 0, 3, "end")]


@pytest.mark.parametrize(
    ("states", "is_finite"),
    [
        (np.arange(400.0) % 200, True),
        (np.arange(400), False),
        (np.arange(400) % 4 / 10, True),
        (np.arange(400) / 10, False),
        (np.arange(800).reshape(400, 2), False),
        (np.arange(800).reshape(400, 2) % 6, True),
    ],
)
def test_states_are_finite_if_they_recur(states, is_finite):
    zeros = np.zeros(400)
    data = {"state": states, "action": zeros, "reward": zeros, "next_state": states, "terminated": zeros}
    assert load_dataset(data).observations.finite == is_finite


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN + "\n,,,,\nlow,order,n/a,low,0\n", "line 9: reward is 'n/a'"),
        (CLEAN + '"a\nb",order,1,low,0\nlow,,1,low,0\n', "line 7: action is empty"),
        (CLEAN + "low,order,1,low,maybe\n", "line 5: terminated is 'maybe'"),
        (CLEAN + "low,order,1,low,\n", "line 5: terminated is empty"),
        (CLEAN.replace("-1.5,high", "-1.5,"), "line 2: next_state is empty"),
        (CLEAN + "low,order,1,5,low,0\n", "line 5; Expected Number of Columns: 5 Found: 6"),
        (HEADER + "1,0,0,1,0\n" * 20 + "l,0,0,1,0\n", "line 22: state is 'l'"),
        (HEADER + '1,0,"1,250",1,0\n', "line 2: reward is '1,250', which is ambiguous"),
        (CLEAN.replace("reward", "rewards"), "no column 'reward'.*--columns reward=rewards"),
        (CLEAN.replace("terminated", "done"), "--columns terminated=done"),
        (CLEAN.replace("next_state", "new_state"), "--columns next_state=new_state"),
        (HEADER + "".join(f"1,{x / 7},0,1,0\n" for x in range(100)), "discrete actions"),
        (HEADER, "has no rows"),
        ("", "is empty"),
    ],
)
def test_bad_input_is_named_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        load_dataset(write_log(text))


def test_bad_arrays_are_named():
    data = {
        "state": [0, 1],
        "action": [0, 0],
        "reward": [0, np.nan],
        "next_state": [1, 0],
        "terminated": [0, 0],
    }
    with pytest.raises(UsageError, match="row index 1: reward"):
        load_dataset(data)
    with pytest.raises(UsageError, match="state are dictionaries"):
        load_dataset(data | {"state": [{"x": 0}, {"x": 1}]})
    with pytest.raises(UsageError, match="reward has 1"):
        load_dataset(data | {"reward": [0]})
