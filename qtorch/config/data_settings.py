"""The settings of learning from logged transitions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qtorch.config.parsing import declare_setting, make_number_parser, parse_list

_OTHER_ROLES = ("next_state", "terminated", "truncated", "episode", "step", "propensity", "allowed_actions")
COLUMN_ROLES = ("state", "action", "reward", *_OTHER_ROLES)


def parse_data(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "keys"):  # a DataFrame is not a Mapping
        raise ValueError("a CSV or Parquet file, a DataFrame or a dictionary of arrays")
    return value


def _parse_columns(value: Any) -> dict[str, list[str]]:
    """`state=x+y,action=order` or `state=x,y,action=order`; or a mapping to names or lists of names."""
    columns: dict[str, list[str]] = {}
    if isinstance(value, Mapping):
        columns = {str(role): list(map(str, parse_list(names))) for role, names in value.items()}
    else:
        role = ""
        for item in ",".join(map(str, parse_list(value))).split(","):
            key, equals, name = item.partition("=")
            role = key.strip().lower().replace("-", "_") if equals else role
            columns.setdefault(role, []).append((name if equals else key).strip())
    if not all(role in COLUMN_ROLES and names and all(names) for role, names in columns.items()):
        raise ValueError(f"ROLE=COLUMN pairs, where ROLE is one of {', '.join(COLUMN_ROLES)}")
    return columns


# fmt: off
@dataclass(frozen=True)
class DataSettings:
    data: str | None = declare_setting(None, parse_data, "logged data", "FILE",
        "learn from the transitions in this CSV or Parquet file; --env then only evaluates the policy",
        requires="data")
    columns: dict[str, list[str]] | None = declare_setting(None, _parse_columns, "logged data",
        "ROLE=NAME[,...]", "the log's column names, such as state=x+y,action=order; repeatable", "--columns",
        requires="log")
    pessimism: float | None = declare_setting(None, make_number_parser(0, 1000), "logged data", "X",
        "scales the penalty on rare actions (default 1, or selected on held-out rows)", requires="data")
# fmt: on
