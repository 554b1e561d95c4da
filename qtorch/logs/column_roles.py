"""Which of a log's columns hold the state, the action, the reward and so on."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from qtorch.config.data_settings import COLUMN_ROLES
from qtorch.errors import UsageError

type ColumnRoles = dict[str, list[str]]  # the columns of each role; an absent role has none
_VECTOR_ROLES = ("state", "next_state", "action")
_SYNONYMS = {
    "state": ("observation", "observations", "obs"),
    "next_state": ("nextobservation", "nextobservations", "nextobs"),
    "terminated": ("done", "dones", "terminal", "terminals"),
}


def normalize_column_name(name: str) -> str:
    """`Next State`, `next_state` and `nextState` are the same name."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def _find_columns(name: str, names: Sequence[str], allow_parts: bool) -> list[str]:
    """With `allow_parts`, `x+y` names two columns, and `state` also names `state_0`, `state_x` and so on."""
    key = normalize_column_name(name)
    matches = [each for each in names if each == name] or [
        each for each in names if normalize_column_name(each) == key
    ]
    if len(matches) > 1:
        raise UsageError(f"the log has {len(matches)} columns named {name!r}; rename all but one")
    if matches or not allow_parts:
        return matches
    if "+" in name:
        parts = [_find_columns(part.strip(), names, False) for part in name.split("+")]
        return [part[0] for part in parts] if all(parts) else []
    prefix = r"[\s_-]*".join(map(re.escape, re.split(r"[\s_-]+", name)))
    return [each for each in names if re.match(rf"{prefix}[\s_.\[\d-]", each, re.IGNORECASE)]


def count_known_columns(names: Sequence[str], mapping: Mapping[str, Sequence[str]]) -> int:
    mapped = (part for items in mapping.values() for item in items for part in item.split("+"))
    return len({*map(normalize_column_name, (*COLUMN_ROLES, *mapped))} & {*map(normalize_column_name, names)})


def _find_successor_columns(state_columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Pair each state column `x` with `next_x` or `x_next`."""
    pairs = [
        _find_columns(f"next_{name}", names, False) or _find_columns(f"{name}_next", names, False)
        for name in state_columns
    ]
    if any(pairs) and not all(pairs):
        name = state_columns[pairs.index([])]
        raise UsageError(
            f"the log has no column 'next_{name}' for the state's column {name!r}; name the columns "
            "with --columns state=A+B,next_state=C+D"
        )
    return [pair[0] for pair in pairs if pair]


def _create_missing_column_error(role: str, name: str, names: Sequence[str], source: str) -> UsageError:
    candidates = {normalize_column_name(each): each for each in names if each.lower() not in COLUMN_ROLES}
    close = [key for key in _SYNONYMS.get(role, ()) if key in candidates]
    close += get_close_matches(normalize_column_name(name), candidates, n=1)
    alternative = {
        "next_state": ", or add an episode column",
        "terminated": ", or give --columns terminated=false if no episode terminates",
    }.get(role, "")
    listed = ", ".join(each[:40] for each in names[:30] if each) + ", ..." * (len(names) > 30)
    return UsageError(
        f"{source} has no column {name!r} (it has: {listed}); name the column with "
        f"--columns {role}={candidates[close[0]] if close else 'NAME'}{alternative}"
    )


def resolve_column_roles(
    names: Sequence[str], mapping: Mapping[str, Sequence[str]], source: str
) -> ColumnRoles:
    """`mapping` is the `columns` setting. In it, `false` or `none` declares that a role has no column."""
    roles: ColumnRoles = {}
    for role, items in mapping.items():
        roles[role] = []
        for item in items:
            found = _find_columns(item, names, role in _VECTOR_ROLES)
            if not found and (item.lower() not in ("false", "none") or role in ("state", "action", "reward")):
                missing = next(part for part in item.split("+") if not _find_columns(part, names, False))
                raise _create_missing_column_error(role, missing, names, source)
            roles[role] += found
        if len(roles[role]) > 1 and role not in _VECTOR_ROLES:
            raise UsageError(f"--columns {role} takes one column, not {', '.join(roles[role])}")
    unmapped = [name for name in names if not any(name in columns for columns in roles.values())]
    for role in COLUMN_ROLES:
        if role == "next_state" and role not in mapping:
            roles[role] = _find_successor_columns(roles["state"], unmapped)
        if role not in mapping and not roles.get(role):
            roles[role] = _find_columns(role, unmapped, role in _VECTOR_ROLES)
    required = ["state", "action", "reward"] + ["next_state"] * (not roles["episode"])
    for role in required + ["terminated"] * ("terminated" not in mapping):
        if not roles[role]:
            raise _create_missing_column_error(role, role, names, source)
    if roles["next_state"] and len(roles["next_state"]) != len(roles["state"]):
        raise UsageError(
            f"state has the columns {', '.join(roles['state'])}, but next_state has "
            f"{', '.join(roles['next_state'])}; name equally many with --columns state=A+B,next_state=C+D"
        )
    return roles
