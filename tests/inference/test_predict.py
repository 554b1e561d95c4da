"""`policy.predict` and `qtorch predict` select an action for each row of a table."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import qtorch
from qtorch.cli.main import main

# The best action is `call` for size 1, `mail` for size 2, and `none` where the size is missing.
REWARDS = {1: [3, 2, 1], 2: [1, 3, 2], None: [2, 1, 3]}
LOG = pd.DataFrame(
    [
        ("007", size, offer, reward, None)
        for size, rewards in REWARDS.items()
        for offer, reward in zip(["call", "mail", "none"], rewards, strict=True)
    ],
    columns=["shop", "size", "action", "reward", "offers"],
)
CUSTOMERS = 'Id;Size;Shop;Offers;Note\n01;1;007;;"a;\nb"\n\n02;2;007;call|none;=1+1\n03;NA;007;;1,50\n'


@pytest.fixture
def policy(scratch):
    Path("customers.csv").write_text(CUSTOMERS)
    return qtorch.train(data=LOG, columns="state=shop+size,allowed_actions=offers", out="run").policy()


def test_rows_get_the_best_allowed_action(policy):
    table = pd.DataFrame({"size": [2, np.nan, 1, 1], "shop": "007"}, index=[9, 8, 7, 6])
    assert policy.predict(table).tolist() == ["mail", "none", "call", "call"]
    assert [policy(row) for _, row in table.iterrows()] == ["mail", "none", "call", "call"]
    table["allowed_actions"] = [["call"], ["call", "mail"], ["none", "visit"], None]
    assert policy.predict(table).tolist() == ["call", "call", "none", "call"]
    assert policy.predict("customers.csv").tolist() == ["call", "none", "none"]


def test_bad_rows_are_named(policy):
    for table, message in [
        (
            {"shop": ["007"] * 3, "size": [1, 5, 6]},
            r"row index 1: unknown state shop='007', size=5.*2 in all",
        ),
        ({"shop": ["007"], "size": [1], "offers": ["visit"]}, "row index 0: offers is 'visit', which allows"),
        ({"shop": ["007"], "size_class": [1]}, "lacks the state's column 'size'"),
        ({"shop": [], "size": []}, "has no rows"),
        ([("007", 1)], "not a list"),
    ]:
        with pytest.raises(qtorch.UsageError, match=message):
            policy.predict(table)


def test_command_keeps_the_other_columns_and_every_existing_file(policy, capsys):
    def run_predict(data, *flags):
        return main(["predict", "run", "--data", data, "--out", *flags])

    assert run_predict("customers.csv", "actions.csv") == 0
    assert Path("actions.csv").read_text() == (
        'Id;Size;Shop;Offers;Note;action\n01;1;007;;"a;\nb";call\n'
        "02;2;007;call|none;'=1+1;none\n03;NA;007;;1,50;none\n"
    )
    assert run_predict("actions.csv", "./actions.csv", "--overwrite") == 2
    assert run_predict("actions.csv", "customers.csv") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert Path("customers.csv").read_text() == CUSTOMERS

    duckdb.sql("COPY (SELECT '007' AS shop, 2 AS size, DATE '2024-01-31' AS action) TO 'states.parquet'")
    assert run_predict("states.parquet", "actions.parquet") == 0
    output = duckdb.sql("FROM 'actions.parquet'")
    assert output.columns == ["shop", "size", "action", "predicted_action"]
    assert output.fetchall() == [(*duckdb.sql("FROM 'states.parquet'").fetchall()[0], "mail")]
