"""Settings as a command line that can be pasted."""

from qtorch.config.parsing import parse_list, parse_literal
from qtorch.config.schema import FIELDS, Overrides, format_flag
from qtorch.errors import quote_argument


def format_command(command: str, overrides: Overrides) -> str:
    """None stands for the default. A map has no flag: `env` names its file."""
    words = ["qtorch", command]
    for name, value in overrides.items():
        items = parse_list(value) if value is not None and name != "map" else ()
        if items and name == "columns":
            items = tuple(f"{role}={','.join(columns)}" for role, columns in value.items())
        elif isinstance(value, dict):
            items = tuple(f"{key}={x if parse_literal(str(x)) == x else repr(x)}" for key, x in value.items())
        elif items and not FIELDS[name].repeatable_flag:
            items = (",".join("{}:{}".format(*x) if name == "bounds" else str(x) for x in items),)
        for item in items:
            flag = format_flag(name).replace("--", "--no-" if value is False else "--")
            words += [flag] if isinstance(value, bool) else [flag, str(item)]
    return " ".join(map(quote_argument, words))
