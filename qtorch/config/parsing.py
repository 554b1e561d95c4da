"""Declaring a setting, and parsers for its values as people type them in flags, keywords and TOML files.

Each parser takes text or a Python value, and raises ValueError with a description of what it expected.
"""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import field
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, NamedTuple

from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most, suggest_name

Parser = Callable[[Any], Any]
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


def make_integer_parser(low: int, high: int) -> Parser:
    def parse(value: Any) -> int:
        try:
            exact = Decimal(str(value))
            if low <= exact <= high and exact == int(exact):
                return int(exact)
        except InvalidOperation:
            pass
        raise ValueError(f"a whole number from {low:,} to {high:,}")

    return parse


def make_number_parser(low: float = -1e30, high: float = 1e30, *, above: bool = False) -> Parser:
    """A float in [low, high], or in (low, high] with `above`."""
    span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"

    def parse(value: Any) -> float:
        try:
            result = float(str(value))
        except ValueError:
            result = math.nan
        if not low <= result <= high or (above and result == low):
            raise ValueError(f"a number {span}")
        return result

    return parse


def parse_name(value: Any) -> str:
    return str(value).strip().lower().replace("_", "-")


def is_code(value: Any) -> bool:
    """Return whether `value` is a class or a function, `module:Name`, or the placeholder of an object."""
    return callable(value) or is_object_name(value) or (isinstance(value, str) and ":" in value)


def make_code_parser(*built_in_names: str) -> Parser:
    def parse(value: Any) -> Any:
        if not is_code(value) and parse_name(value) not in built_in_names:
            raise ValueError(", ".join([*built_in_names, "file.py:Name or module:Name"]))
        return value if is_code(value) else parse_name(value)

    return parse


def parse_list(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def format_object_name(value: Any) -> str:
    """Return the placeholder that settings store for a Python object, which no file can reproduce."""
    return f"<{getattr(value, '__name__', type(value).__name__).strip('<>')}>"


def is_object_name(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<")


def make_choice_parser(*names: str) -> Parser:
    def parse(value: Any) -> str:
        name = parse_name(value)
        if name not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return name

    return parse


def parse_boolean(value: Any) -> bool:
    value = parse_literal(str(value))
    if value not in (True, False):
        raise ValueError("true or false")
    return bool(value)


def make_integer_list_parser(low: int, high: int) -> Parser:
    def parse(value: Any) -> tuple[int, ...]:
        value = parse_literal(value) if isinstance(value, str) else value
        items = value if isinstance(value, list | tuple) and value else [value]
        try:
            return tuple(map(make_integer_parser(low, high), items))
        except ValueError:
            raise ValueError(f"whole numbers from {low:,} to {high:,}, with commas between them") from None

    return parse


def parse_intervals(value: Any) -> tuple[tuple[float, float], ...]:
    """`-1:1,0:5`, or pairs of numbers."""
    try:
        if isinstance(value, str):
            value = [part.split(":") for part in value.strip("()[] ").split(",")]
        pairs = tuple((make_number_parser()(low), make_number_parser()(high)) for low, high in value)
        if pairs and all(low < high for low, high in pairs):
            return pairs
    except (ValueError, TypeError):
        pass
    raise ValueError("low:high for each axis, with commas between them, such as -1:1,0:5")


def parse_keywords(value: Any) -> dict[str, Any]:
    """A mapping, or `key=value` texts."""
    if isinstance(value, Mapping):
        return {str(key): item for key, item in value.items()}
    pairs = [str(item).partition("=") for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise ValueError("key=value, such as is_slippery=False")
    return {key.strip().replace("-", "_"): parse_literal(text) for key, _, text in pairs}


def require_known(name: str, known: Any, what: str) -> None:
    if name not in known:
        raise UsageError(f"unknown {what} {name!r}; {suggest_name(name, known)}")


def read_text(path: Path, what: str) -> str:
    try:
        require_at_most(
            f"the bytes in {path}", path.stat().st_size, limits.TEXT_FILE_BYTES, f"is it a {what}?"
        )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"the {what} {path} is not UTF-8 text; save it as UTF-8") from None


parse_count = make_integer_parser(1, 10**15)
parse_fraction = make_number_parser(0, 1)
parse_positive_fraction = make_number_parser(0, 1, above=True)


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
