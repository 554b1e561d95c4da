"""Declaring a setting: one dataclass field is the flag, the keyword, the TOML key and the sweep axis."""

from dataclasses import field
from typing import Any, Literal, NamedTuple

from qtorch.config.parsing import Parser, make_integer_parser, make_number_parser

parse_count = make_integer_parser(1, 10**15)
parse_fraction = make_number_parser(0, 1)
parse_positive_fraction = make_number_parser(0, 1, above=True)

# What cannot be done without the code that a setting names: load the policy, build the environment, or train.
type CodeUse = Literal["policy", "environment", "training"]
# What a run must have for a setting to apply: steps of its own, an environment, --data, or any log.
type Requirement = Literal["interaction", "env", "data", "log"]


class SettingInfo(NamedTuple):
    parse: Parser
    section: str  # its heading in --help; empty for a setting with no flag
    metavar: str  # empty for a Boolean flag
    help: str
    repeatable_flag: str = ""  # the singular flag of a setting that collects several values
    code: CodeUse | None = None  # if its value can be a class or a function, or `file.py:Name`
    requires: Requirement | None = None
    inherited: bool = False  # whether --init takes it from the source run, because the values depend on it


def declare_setting(default: Any, *info: Any, **options: Any) -> Any:
    """`info` and `options` have the fields of SettingInfo."""
    return field(default=default, metadata={"info": SettingInfo(*info, **options)})
