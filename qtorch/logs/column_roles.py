"""Which of a log's columns hold the state, the action, the reward and so on."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from qtorch.config.data_settings import COLUMN_ROLES
from qtorch.errors import UsageError

type ColumnRoles = dict[str, list[str]]  # the columns of each role; an absent role has none
_REQUIRED_ROLES, _VECTOR_ROLES = ("state", "action", "reward"), ("state", "next_state", "action")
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
    matches = [each for each in names if each == name] or [
        each for each in names if normalize_column_name(each) == normalize_column_name(name)
    ]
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
        name = state_columns[pairs.index([])]
        raise UsageError(
            f"the log has no column 'next_{name}' for the state's column {name!r}; name the columns "
            "with --columns state=A+B,next_state=C+D"
        )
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
    listed = ", ".join(each[:40] for each in names[:30] if each) + ", ..." * (len(names) > 30)

    def find_synonyms(role: str) -> list[str]:
        unused = (name for name in names if not any(name in columns for columns in roles.values()))
        return [
            name for name in unused if re.fullmatch(_SYNONYMS.get(role, "$^."), normalize_column_name(name))
        ]

    def create_missing_column_error(role: str, name: str) -> UsageError:
        candidates = [each for each in names if each.lower() not in COLUMN_ROLES]
        suggestion = [*find_synonyms(role), *get_close_matches(name, candidates, n=1), "NAME"][0]
        alternative = f", or declare that it has none with {role}=none" * (role not in _REQUIRED_ROLES)
        return UsageError(
            f"{source} has no column {name!r} (it has: {listed}); name the column with "
            f"--columns {role}={suggestion}{alternative}"
        )

    roles: ColumnRoles = {role: [] for role in COLUMN_ROLES}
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
    unmapped = [name for name in names if not any(name in columns for columns in roles.values())]
    for role in (role for role in COLUMN_ROLES if role not in mapping):
        if role == "action":
            roles[role] = _find_action_columns(unmapped)
        elif role == "next_state":
            roles[role] = _find_successor_columns(roles["state"], unmapped) or find_columns(
                role, unmapped, True
            )
        else:
            roles[role] = find_columns(role, unmapped, role == "state")
    # The absence of these roles changes the meaning of the rows, so a likely column is not silently ignored.
    structural_roles = ["terminated"] + ["next_state", "episode"] * (
        not roles["next_state"] + roles["episode"]
    )
    for role in (*_REQUIRED_ROLES, *structural_roles):
        if not roles[role] and role not in mapping and (role in _REQUIRED_ROLES or find_synonyms(role)):
            raise create_missing_column_error(role, role)
    if roles["next_state"] and len(roles["next_state"]) != len(roles["state"]):
        raise UsageError(
            f"state has the columns {', '.join(roles['state'])}, but next_state has "
            f"{', '.join(roles['next_state'])}; name equally many with --columns state=A+B,next_state=C+D"
        )
    return roles
