"""Which of a log's columns hold the state, the action, the reward and so on."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from qtorch.config.parsing import COLUMN_ROLES
from qtorch.errors import UsageError

type ColumnRoles = dict[str, list[str]]  # the columns of each role; an absent role has none
_REQUIRED_ROLES, _VECTOR_ROLES = ("state", "action", "reward"), ("state", "next_state", "action")
_EXAMPLE = "--columns state=A+B,next_state=C+D"
_SYNONYMS = {  # patterns of normalized names
    "state": "obs(ervations?)?",
    "next_state": r"next.*|.*next|new(state|obs).*|s(tate)?('|2|prime)",
    "terminated": "(is|episode)?(dones?|termina.*|last|final|end(ed)?|finished|gameover)",
    "episode": "(episode|traj).*",
}


def normalize_column_name(name: str) -> str:
    """`Next State`, `next_state` and `nextState` are the same name."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def find_columns(name: str, names: Sequence[str], allow_parts: bool = False) -> list[str]:
    """With `allow_parts`, `x+y` names two columns, and `state` also names `state_0`, `state_x` and so on."""
    matches = [each for each in names if each == name]
    matches = matches or [x for x in names if normalize_column_name(x) == normalize_column_name(name)]
    if len(matches) > 1:
        raise UsageError(f"the log has {len(matches)} columns named {name!r}; rename all but one")
    if matches or not allow_parts:
        return matches
    if "+" in name:
        found = [find_columns(part.strip(), names) for part in name.split("+")]
        return [each[0] for each in found] if all(found) else []
    prefix = r"[\s_-]*".join(map(re.escape, re.split(r"[\s_-]+", name)))
    parts = [each for each in names if re.match(rf"{prefix}(?!.*next$)[\s_.\[\d-]", each, re.IGNORECASE)]
    are_numbered = all(re.fullmatch(rf"{prefix}[\W_]*\d+\]?", each, re.IGNORECASE) for each in parts)
    return sorted(parts, key=lambda each: int(re.findall(r"\d+", each)[-1])) if are_numbered else parts


def _find_successor_columns(state_columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Pair each state column `x` with `next_x` or `x_next`."""
    pairs = [find_columns(f"next_{x}", names) or find_columns(f"{x}_next", names) for x in state_columns]
    if any(pairs) and not all(pairs):
        name, remedy = state_columns[pairs.index([])], f"name the columns with {_EXAMPLE}"
        raise UsageError(f"the log has no column 'next_{name}' for the state's column {name!r}; {remedy}")
    return [pair[0] for pair in pairs if pair]


def _find_action_columns(names: Sequence[str]) -> list[str]:
    """`action_0` and `action_1` form one action, but a column such as `action_prob` only describes it."""
    found = [x for x in find_columns("action", names, True) if not re.search("prob|propens|mask", x.lower())]
    if len(found) > 1 and not all(re.fullmatch(r"action[\W_]*(\d+|[a-z])\]?", x.lower()) for x in found):
        raise UsageError(
            f"the action could be any of {', '.join(found)}; select it with --columns action={found[0]}, "
            f"or combine them with --columns action={'+'.join(found)}"
        )
    return found


def resolve_column_roles(
    names: Sequence[str], mapping: Mapping[str, Sequence[str]], source: str
) -> ColumnRoles:
    """`mapping` is the `columns` setting. In it, `false` or `none` declares that a role has no column."""
    roles: ColumnRoles = {role: [] for role in COLUMN_ROLES}

    def list_unused_names(pattern: str = ".*") -> list[str]:
        unused = (name for name in names if not any(name in columns for columns in roles.values()))
        return [name for name in unused if re.fullmatch(pattern, normalize_column_name(name))]

    def create_missing_column_error(role: str, name: str) -> UsageError:
        listed = ", ".join(each[:40] for each in names[:30] if each) + ", ..." * (len(names) > 30)
        similar = get_close_matches(name, [each for each in names if each.lower() not in COLUMN_ROLES], n=1)
        suggestion = [*list_unused_names(_SYNONYMS.get(role, "$^.")), *similar, "NAME"][0]
        remedy = f"name the column with --columns {role}={suggestion}"
        remedy += f", or declare that it has none with {role}=none" * (role not in _REQUIRED_ROLES)
        return UsageError(f"{source} has no column {name!r} (it has: {listed}); {remedy}")

    for role, items in mapping.items():
        for item in items:
            found = find_columns(item, names, role in _VECTOR_ROLES)
            is_constant = item.lower() in ("false", "none") or (role, item.lower()) == ("terminated", "true")
            if not found and (role in _REQUIRED_ROLES or not is_constant):
                missing = (part for part in item.split("+") if not find_columns(part, names))
                raise create_missing_column_error(role, next(missing, item))
            roles[role] += found
        if len(roles[role]) > 1 and role not in _VECTOR_ROLES:
            raise UsageError(f"--columns {role} takes one column, not {', '.join(roles[role])}")
    unmapped = list_unused_names()
    for role in (role for role in COLUMN_ROLES if role not in mapping):
        if role == "next_state":
            roles[role] = _find_successor_columns(roles["state"], unmapped)
        elif role == "action":
            roles[role] = _find_action_columns(unmapped)
        if role != "action" and not roles[role]:
            roles[role] = find_columns(role, unmapped, role in _VECTOR_ROLES)
    # The absence of these roles changes the meaning of the rows, so a likely column is not silently ignored.
    links = () if roles["next_state"] or roles["episode"] else ("next_state", "episode")
    for role in (x for x in (*_REQUIRED_ROLES, "terminated", *links) if not roles[x] and x not in mapping):
        if role in _REQUIRED_ROLES or list_unused_names(_SYNONYMS[role]):
            raise create_missing_column_error(role, role)
    if roles["next_state"] and len(roles["next_state"]) != len(roles["state"]):
        first, second = (", ".join(roles[role]) for role in ("state", "next_state"))
        raise UsageError(f"state has {first}, but next_state has {second}; name equally many with {_EXAMPLE}")
    return roles
