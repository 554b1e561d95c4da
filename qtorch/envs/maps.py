"""Reading a map: its options, its cells and its distances. docs/environments.md has the format."""

import re
from dataclasses import dataclass

import numpy as np

from qtorch.config import limits
from qtorch.config.parsing import parse_literal
from qtorch.envs.map_syntax import LineError, split_rows
from qtorch.errors import UsageError, require_at_most, suggest_name
from qtorch.mdp.graph import compute_distances

OPTIONS = ("step_reward", "goal_reward", "trap_reward", "slip")
MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))  # left, down, right, up, as on FrozenLake
_CELLS = "S.FGTH#W*"
_SYNONYMS = str.maketrans("FHW*", ".T##")
_OPTION = re.compile(r"""[\s,;"]*([A-Za-z0-9][\w -]*?)\s*=\s*([^#]*?)[\s,;"]*((?:#|//).*)?""")
_FORMAT_MARKER = re.compile(r'\s*```\w*\s*|"?sep=."?[,;\s]*')  # a Markdown fence, or Excel's separator line
# Without the equals sign, only a known name followed by a number is an option.
_LOOSE_OPTION = re.compile(
    r"""[\s"]*((?:slip|step|goal|trap)(?:.reward)?|\w(?=\s*:))[\s:,;"]+([-+−.\d][^#]*?)[\s,;"]*(#.*)?""", re.I
)


@dataclass(frozen=True)
class Map:
    rows: list[str]  # S start, . floor, # wall, T trap, G goal, or an extra goal's letter
    options: dict[str, object]  # the `name = value` lines
    goals: dict[str, object]  # the rewards of the extra goals
    distance: int  # moves from the start to the farthest goal


def is_goal_letter(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch("[A-Z0-9]", name) is not None and name not in _CELLS


def read_map(text: str, source: str, extra_goals: tuple[str, ...] = ()) -> Map:
    """`source` names the map in messages. `extra_goals` are letters whose rewards the caller supplies."""
    try:
        options, goals, lines = _extract_options(text)
        rows = split_rows(lines, {*_CELLS, *goals, *extra_goals})
    except LineError as error:
        raise UsageError(f"{source}, line {error.args[0]}: {error.args[1]}") from None
    if not rows:
        raise UsageError(f"{source} holds no map")
    line_numbers, cells = list(rows), [row.translate(_SYNONYMS) for row in rows.values()]
    width = len(cells[0])
    require_at_most(f"the cells of {source}", len(cells) * width, limits.MAP_CELLS, "use a smaller map")

    letters = encode_letters(cells)
    location = (
        f"{source}, lines {min(rows)} to {max(rows)}" if len(rows) > 1 else f"{source}, line {min(rows)}"
    )
    if ord("S") not in letters:
        raise UsageError(f"{location}: the map has no start; mark one with S")
    goal_cells = np.flatnonzero(~np.isin(letters, [*b"S.#T"]))
    if not len(goal_cells):
        raise UsageError(f"{location}: the map has no goal; mark one with G")
    distances = compute_start_distances(cells)[goal_cells]
    if distances.min() < 0:
        row, column = divmod(int(goal_cells[distances.argmin()]), width)
        raise UsageError(
            f"{source}, line {line_numbers[row]}: the goal in column {column + 1} cannot be reached"
        )
    return Map(cells, options, goals, int(distances.max()))


def _extract_options(text: str) -> tuple[dict[str, object], dict[str, object], dict[int, str]]:
    """Return the options, the rewards of the extra goals, and the other lines by line number."""
    options: dict[str, object] = {}
    goals: dict[str, object] = {}
    lines = {}
    for number, line in enumerate(text.splitlines(), 1):
        if _FORMAT_MARKER.fullmatch(line):
            continue
        match = len(line) < 200 and (_OPTION.fullmatch(line) or _LOOSE_OPTION.fullmatch(line))
        if not match:
            lines[number] = line
            continue
        name, value = re.sub("[ -]", "_", match[1].lower()), parse_literal(match[2].replace("−", "-"))
        name = f"{name}_reward" if f"{name}_reward" in OPTIONS else {"g": "goal_reward"}.get(name, name)
        name, destination = (name.upper(), goals) if is_goal_letter(name.upper()) else (name, options)
        if destination is options and name not in OPTIONS:
            raise LineError(number, f"unknown option {match[1]!r}; {suggest_name(name, OPTIONS)}")
        if name in destination or not isinstance(value, int | float):
            raise LineError(number, f"{name} must be given once, as a number such as 0.5")
        destination[name] = value
    return options, goals, lines


def encode_letters(rows: list[str]) -> np.ndarray:
    """Return the ASCII code of each cell, row by row, [S]."""
    return np.frombuffer("".join(rows).encode("ascii"), np.uint8)


def compute_successors(rows: list[str]) -> np.ndarray:
    """Return the cell that each of MOVES leads to, [S, 4]. Walls, edges and terminal cells block a move."""
    letters = encode_letters(rows)
    cells = np.arange(len(letters))
    height, width = len(rows), len(rows[0])
    padded = np.pad(cells.reshape(height, width), 1, mode="edge")
    can_move, is_open = np.isin(letters, [*b"S.#"]), letters != ord("#")
    neighbors = (padded[1 + down :, 1 + right :][:height, :width].ravel() for down, right in MOVES)
    return np.stack([np.where(can_move & is_open[cell], cell, cells) for cell in neighbors], 1)


def compute_start_distances(rows: list[str]) -> np.ndarray:
    """Return the number of moves from the nearest start to each cell, [S]; −1 if it is unreachable."""
    return compute_distances(compute_successors(rows), np.flatnonzero(encode_letters(rows) == ord("S")))
