"""Declaring a setting: one dataclass field is the flag, the keyword, the TOML key and the sweep axis."""

from dataclasses import field
from typing import Any, NamedTuple

from qtorch.config.parsing import Parser, make_integer_parser, make_number_parser

parse_count = make_integer_parser(1, 10**15)
parse_fraction = make_number_parser(0, 1)
parse_positive_fraction = make_number_parser(0, 1, above=True)


class SettingInfo(NamedTuple):
    parse: Parser
    section: str  # its heading in --help; empty for a setting with no flag
    metavar: str  # empty for a Boolean flag
    help: str
    repeatable_flag: str = ""  # the singular flag of a setting that collects several values


def declare_setting(default: Any, *info: Any) -> Any:
    """`info` has the fields of SettingInfo."""
    return field(default=default, metadata={"info": SettingInfo(*info)})
