"""Parsing of `--vary`: the settings and constructor arguments that a sweep varies, and their values."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from qtorch.config import limits
from qtorch.config.parsing import parse_list, parse_literal
from qtorch.config.schema import FIELDS, normalize_name, parse_settings
from qtorch.errors import UsageError, require_at_most

Axes = dict[str, list[Any]]  # keyed by a setting's name, or by env.KEY or agent.KEY for an argument
VaryArgument = Mapping[str, Iterable[Any] | str] | Sequence[str] | str
ARGUMENT_SETTINGS = {"env": "env_args", "agent": "agent_args"}  # by the prefix of an axis


def format_value(value: Any) -> str:
    """Format a varied value for display. None means that the setting does not apply."""
    if isinstance(value, tuple) and all(isinstance(item, str) or callable(item) for item in value):
        return "+".join(map(format_value, value)) or "none"  # wrappers or observation keys
    return "-" if value is None else str(getattr(value, "__name__", value))


def is_unused(name: str, value: Any) -> bool:
    """Return whether a varied value marks a setting, or an agent's argument, that does not apply."""
    return value is None and not name.startswith("env.")


def format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(x)}" for name, x in values.items() if not is_unused(name, x))


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?<!\w)(?:'[^']*'|"[^"]*")|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def _split_flag(text: str) -> tuple[str, str]:
    """Split KEY=VALUES at the first equals sign. `env-arg=KEY=VALUES` means `env.KEY=VALUES`."""
    key, _, values = text.partition("=")
    if (name := normalize_name(key)) in ARGUMENT_SETTINGS.values():
        argument, _, values = values.partition("=")
        key = f"{name.removesuffix('_args')}.{argument}"
    return key, values


def _parse_group(value: Any) -> Any:
    """Read `(a,b)` as a repeatable flag that is given twice, and `()` as one that is not given."""
    if not isinstance(value, str) or not value.startswith(("(", "[", "{")):
        return value
    literal = parse_literal(value)
    return literal if isinstance(literal, tuple | list | dict) else _split_values(value[1:-1])


def _parse_axis(key: str, values: Any) -> tuple[str, list[Any]]:
    is_text = isinstance(values, str)
    values = _split_values(values) if is_text else values.tolist() if hasattr(values, "tolist") else values
    if not key.strip() or not isinstance(values, Iterable) or not (values := list(values)):
        raise UsageError(f"--vary needs KEY=A,B,C, such as alpha=0.1,0.5, not {key[:80]!r}")
    name = normalize_name(key)
    if name in FIELDS:
        if FIELDS[name].repeatable_flag:
            values = list(map(_parse_group, values))
        return name, [parse_settings({name: value}).get(name) for value in values]
    if "." not in key and (matches := get_close_matches(name, FIELDS, n=1, cutoff=0.8)):
        raise UsageError(f"--vary {key} is not a setting; did you mean {matches[0]}, or env.{key}?")
    prefix, _, argument = key.strip().replace("-", "_").rpartition(".")
    name = f"{'agent' if prefix.startswith('agent') else 'env'}.{argument}"
    return name, [parse_literal(value) if is_text else value for value in values]


def parse_axes(vary: VaryArgument) -> Axes:
    """Parse {"alpha": [0.1, 0.5]}, or flag values such as "alpha=0.1,0.5"."""
    if not isinstance(vary, Mapping | Sequence):
        raise UsageError(f'vary must be a mapping such as {{"alpha": [0.1, 0.5]}}, not {vary!r}')
    pairs = vary.items() if isinstance(vary, Mapping) else [_split_flag(str(x)) for x in parse_list(vary)]
    axes: Axes = {}
    for pair in pairs:
        name, values = _parse_axis(*pair)
        if name in axes or len(set(map(repr, values))) < len(values):
            raise UsageError(f"--vary names {name}, or one of its values, twice; remove the duplicate")
        axes[name] = values
    if not axes:
        raise UsageError("a sweep needs --vary KEY=A,B,C, such as --vary alpha=0.1,0.5")
    count = math.prod(map(len, axes.values()))
    require_at_most("the number of configurations", count, limits.SWEEP_CONFIGURATIONS, "vary fewer values")
    return axes
