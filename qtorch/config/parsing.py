"""Declaring a setting, and parsers for its values as people type them in flags, keywords and TOML files.

Each parser takes text or a Python value, and raises ValueError with a description of what it expected.
"""

import ast
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qtorch.config import limits
from qtorch.errors import UsageError, report_file_errors, require_at_most, suggest_name

Parser = Callable[[Any], Any]
_OTHER_ROLES = ("next_state", "terminated", "truncated", "episode", "step", "propensity", "allowed_actions")
COLUMN_ROLES = ("state", "action", "reward", *_OTHER_ROLES)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}
# What cannot be done without the code that a setting names: load the policy, build the environment, or train.
type CodeUse = Literal["policy", "environment", "training"]
# What a run must have for a setting to apply: steps of its own, an environment, --data, or any log.
type Requirement = Literal["interaction", "env", "data", "log"]


class _BareWords(ast.NodeTransformer):
    """A shell strips quotes, so `[SF,FG]` means ["SF", "FG"]; and `1/3` is a number."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not isinstance(node.op, ast.Div):
            raise ValueError
        return ast.Constant(ast.literal_eval(node.left) / ast.literal_eval(node.right))


def parse_literal(text: str) -> Any:
    """Parse `false`, `0.8`, `(1,-1,0)`; anything else, such as `8x8`, stays text."""
    text = text.strip()
    if text.isidentifier():
        return _WORDS.get(text.lower(), text)
    if "#" in text and not any(quote in text for quote in "'\""):
        return text  # Python would drop the rest as a comment
    try:
        return ast.literal_eval(_BareWords().visit(ast.parse(text, mode="eval")))
    except (ValueError, SyntaxError, TypeError, ArithmeticError, RecursionError, MemoryError):
        return text


def is_serializable(value: Any) -> bool:
    """Return whether a value round-trips through its repr, and so through a settings file."""
    return repr(parse_literal(repr(value))) == repr(value)


def make_parser(expected: str, convert: Parser, is_valid: Callable[[Any], Any]) -> Parser:
    """`expected` describes the values for which `convert` succeeds and its result `is_valid`."""

    def parse(value: Any) -> Any:
        with suppress(ValueError, TypeError, ArithmeticError):
            if is_valid(result := convert(value)):
                return result
        raise ValueError(expected)

    return parse


def make_integer_parser(low: int, high: int) -> Parser:
    expected = f"a whole number from {low:,} to {high:,}"
    parse = make_parser(expected, lambda x: Decimal(str(x)), lambda x: low <= x <= high and x == int(x))
    return lambda value: int(parse(value))


def make_integer_list_parser(low: int, high: int) -> Parser:
    def convert(value: Any) -> tuple[int, ...]:
        items = parse_list(parse_literal(value) if isinstance(value, str) else value)
        return tuple(map(make_integer_parser(low, high), items))

    return make_parser(f"whole numbers from {low:,} to {high:,}, with commas between them", convert, len)


def make_number_parser(low: float = -1e30, high: float = 1e30, *, above: bool = False) -> Parser:
    """A float in [low, high], or in (low, high] with `above`."""
    span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    minimum = math.nextafter(low, high) if above else low
    return make_parser(f"a number {span}", lambda x: float(str(x)), lambda x: minimum <= x <= high)


def make_choice_parser(*names: str, allows_code: bool = False) -> Parser:
    expected = ", ".join([*names, *["file.py:Name or module:Name"] * allows_code])
    return make_parser(f"one of {expected}", parse_name, lambda x: x in names or (allows_code and is_code(x)))


def parse_name(value: Any) -> Any:
    """Normalize a built-in name. Custom code stays as it is."""
    return value if is_code(value) else str(value).strip().lower().replace("_", "-")


def is_code(value: Any) -> bool:
    """Return whether `value` is a class or a function, `module:Name`, or the placeholder of an object."""
    return callable(value) or is_object_name(value) or (isinstance(value, str) and ":" in value)


def parse_list(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def format_object_name(value: Any) -> str:
    """Return the placeholder that settings store for a Python object, which no file can reproduce."""
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def is_object_name(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<")


def parse_names(value: Any) -> tuple[str, ...]:
    return tuple(str(x).strip() for x in parse_list(value.split(",") if isinstance(value, str) else value))


def _convert_intervals(value: Any) -> tuple[tuple[float, float], ...]:
    """`-1:1,0:5`, or pairs of numbers."""
    if isinstance(value, str):
        value = [part.split(":") for part in value.strip("()[] ").split(",")]
    return tuple((make_number_parser()(low), make_number_parser()(high)) for low, high in value)


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_keywords(value: Any) -> dict[str, Any]:
    """A mapping, or `key=value` texts."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    pairs = [str(item).partition("=") for item in parse_list(value)]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ValueError("key=value, such as is_slippery=False")
    return {key.strip().replace("-", "_"): parse_literal(text) for key, _, text in pairs}


def parse_columns(value: Any) -> dict[str, list[str]]:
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


def require_known(name: str, known: Any, what: str) -> None:
    if name not in known:
        raise UsageError(f"unknown {what} {name!r}; {suggest_name(name, known)}")


def read_text(path: Path, what: str) -> str:
    with report_file_errors(f"the {what} {path}"):
        size = path.stat().st_size
        require_at_most(f"the bytes in {path}", size, limits.TEXT_FILE_BYTES, f"is it a {what}?")
        return path.read_text(encoding="utf-8-sig")


parse_boolean = make_parser("true or false", lambda x: _BOOLEANS.get(str(x).lower()), lambda x: x is not None)
parse_code = make_parser("file.py:Name or module:Name", parse_name, is_code)
parse_count = make_integer_parser(1, 10**15)
parse_fraction = make_number_parser(0, 1)
parse_positive_fraction = make_number_parser(0, 1, above=True)
parse_intervals = make_parser(
    "low:high for each axis, with commas between them, such as -1:1,0:5",
    _convert_intervals,
    lambda pairs: pairs and all(low < high for low, high in pairs),
)
parse_run = make_parser("the directory of a saved run", os.fspath, lambda path: isinstance(path, str))
parse_environment = make_parser(
    "a Gymnasium id, a map file or file.py:Class",
    _convert_path,
    lambda value: not isinstance(value, int | float | list | dict),
)
parse_data = make_parser(
    "a CSV or Parquet file, a DataFrame or a dictionary of arrays",
    _convert_path,
    lambda value: isinstance(value, str) or hasattr(value, "keys"),  # a DataFrame is not a Mapping
)


class SettingInfo(NamedTuple):
    """One dataclass field is the flag, the keyword, the TOML key and the sweep axis."""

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
