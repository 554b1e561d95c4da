"""Grid worlds: a map's text, its finite MDP, and the Gymnasium environment `qtorch/Grid-v0`.

docs/environments.md has the format. A line that could be a row is never skipped.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch

from qtorch.config import limits
from qtorch.config.parsing import make_number_parser, parse_literal
from qtorch.errors import UsageError, require_at_most, suggest_name
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.mdp.graph import compute_distances

BUILT_IN = "S . . .\n. . T .\n. . . .\n. . . G\n"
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
_SEPARATORS = r"""\s,;|"'\[\]"""
_TOKEN = re.compile(f"[^{_SEPARATORS}]+")
_QUOTES = str.maketrans("\"'[]", "    ")
_ANNOTATION = re.compile(rf"(?<=[{_SEPARATORS}])#(?=[^#]*$)|(?<=[{_SEPARATORS}])(?:#(?= )|--|[(<←])|//|<-")
_CELL_LEGEND = "cells are S (start), . or F (floor), G (goal), T or H (trap) and #, * or W (wall)"


class Map(NamedTuple):
    rows: list[str]  # S start, . floor, # wall, T trap, G goal, or an extra goal's letter
    options: dict[str, float]  # the `name = value` lines; the name of an extra goal's reward is its letter
    distance: int  # moves from the start to the farthest goal


def is_goal_letter(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch("[A-Z0-9]", name) is not None and name not in _CELLS


def read_map(text: str, source: str, extra_goals: tuple[str, ...] = ()) -> Map:
    """`source` names the map in messages. `extra_goals` are letters whose rewards the caller supplies."""
    try:
        options, lines = _extract_options(text)
        rows = split_rows(lines, {*_CELLS, *filter(is_goal_letter, options), *extra_goals})
    except LineError as error:
        raise UsageError(f"{source}, line {error.args[0]}: {error.args[1]}") from None
    if not rows:
        raise UsageError(f"{source} holds no map")
    cells = [row.translate(_SYNONYMS) for row in rows.values()]
    width = len(cells[0])
    require_at_most(f"the cells of {source}", len(cells) * width, limits.MAP_CELLS, "use a smaller map")

    letters = encode_letters(cells)
    location = f"{source}, " + (f"lines {min(rows)} to {max(rows)}" if len(rows) > 1 else f"line {min(rows)}")
    if ord("S") not in letters:
        raise UsageError(f"{location}: the map has no start; mark one with S")
    goal_cells = np.flatnonzero(~np.isin(letters, [*b"S.#T"]))
    if not len(goal_cells):
        raise UsageError(f"{location}: the map has no goal; mark one with G")
    distances = compute_start_distances(cells)[goal_cells]
    if distances.min() < 0:
        row, column = divmod(int(goal_cells[distances.argmin()]), width)
        raise UsageError(f"{source}, line {[*rows][row]}: the goal in column {column + 1} cannot be reached")
    return Map(cells, options, int(distances.max()))


def _extract_options(text: str) -> tuple[dict[str, float], dict[int, str]]:
    """Return the options, and the other lines by line number."""
    options, lines = {}, {}
    for number, line in enumerate(text.splitlines(), 1):
        match = len(line) < 200 and (_OPTION.fullmatch(line) or _LOOSE_OPTION.fullmatch(line))
        if _FORMAT_MARKER.fullmatch(line):
            continue
        if not match:
            lines[number] = line
            continue
        name, value = re.sub("[ -]", "_", match[1].lower()), parse_literal(match[2].replace("−", "-"))
        name = f"{name}_reward" if f"{name}_reward" in OPTIONS else {"g": "goal_reward"}.get(name, name)
        if is_goal_letter(name.upper()):
            name = name.upper()
        elif name not in OPTIONS:
            raise LineError(number, f"unknown option {match[1]!r}; {suggest_name(name, OPTIONS)}")
        if name in options or not isinstance(value, int | float):
            raise LineError(number, f"{name} must be given once, as a number such as 0.5")
        options[name] = value
    return options, lines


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


class LineError(ValueError):
    """The arguments are a line number and a message."""


def split_rows(lines: dict[int, str], alphabet: set[str]) -> dict[int, str]:
    """Return the rows by line number, with one upper-case character of `alphabet` for each cell."""
    rows, others = {}, {}
    for number, line in lines.items():
        if _TOKEN.search(line) and not line.lstrip().startswith("//"):
            line = _strip_annotation(line.upper(), alphabet)
            if _contains_only(line, alphabet):
                rows[number] = line.translate(_QUOTES)
            else:
                others[number] = line
    has_floor_letter = any("." in row or "F" in row for row in rows.values())
    cells = None if has_floor_letter else _split_blank_floor(rows, lines)
    cells = cells or _split_separated(rows, has_floor_letter)
    width = Counter(map(len, cells.values())).most_common(1)[0][0] if cells else 0
    for number, line in others.items():
        is_title_or_comment = number < min(rows, default=number + 1) or _TOKEN.findall(line)[0][0] == "#"
        is_row = _resembles_row(line, width, alphabet)
        is_row |= not has_floor_letter and _resembles_blank_floor_row(line, width, alphabet)
        if is_row or not is_title_or_comment:
            letter = next(letter for letter in "".join(_TOKEN.findall(line)) if letter not in alphabet)
            raise LineError(number, f"unknown letter {letter!r}; {_CELL_LEGEND}; begin a comment with //")
    width = len(next(iter(cells.values()), ""))
    for number, row in cells.items():
        if len(row) != width:
            raise LineError(number, f"this row has {len(row)} cells, but the first has {width}")
    return cells


def _contains_only(text: str, alphabet: set[str]) -> bool:
    return not _TOKEN.search("".join(set(text) - alphabet))


def _contains_word(text: str, alphabet: set[str]) -> bool:
    return any(len(token) > 1 and not alphabet.issuperset(token) for token in _TOKEN.findall(text))


def _strip_annotation(line: str, alphabet: set[str]) -> str:
    """Remove `# words`, `// words`, `<- words` or `(words)` after a row. A # that cells follow is a wall."""
    if _contains_only(line, alphabet):
        return line
    first_unknown = next(index for index, letter in enumerate(line) if not _contains_only(letter, alphabet))
    markers = [match.start() for match in _ANNOTATION.finditer(line) if match.start() <= first_unknown]
    if not markers:
        return line
    row, annotation = line[: markers[-1]], line[markers[-1] :]
    tokens = _TOKEN.findall(row)
    if annotation[0] == "#":
        # In `# T . # x . # note`, the letter before the first word is a misspelled cell.
        words = _TOKEN.findall(annotation[1:])
        if not _contains_word(annotation[1:], alphabet) or "#" in "".join(words[:2]):
            return line
    return line if tokens in ([], ["#"]) else row


def _resembles_row(line: str, width: int, alphabet: set[str]) -> bool:
    """Return whether a line with unknown letters could be a misspelled or annotated row of `width` cells."""
    if not _contains_word(line, alphabet):
        return True
    tokens = _TOKEN.findall(line)
    first = tokens[0]
    if len(first) == 1:
        letters = tokens[: next((i for i, token in enumerate(tokens) if len(token) > 1 or token in "=:-"), 0)]
        return len(letters) >= max(2, width) or (len(letters) >= 3 and alphabet.issuperset(letters[:3]))
    body = first.lstrip("#*")
    is_mostly_cells = 2 * sum(letter in alphabet for letter in body) >= len(body)
    if not body or (len(first) == width and not first.isalpha()):
        return len(first) == width
    if len(tokens) == 1:
        return is_mostly_cells or len(set(body)) <= 2
    is_repetitive = len(first) == width > 2 and len(set(body)) <= 2
    return is_repetitive or alphabet.issuperset(body) or (is_mostly_cells and not body.isalnum())


def _resembles_blank_floor_row(line: str, width: int, alphabet: set[str]) -> bool:
    """As `_resembles_row`, where a row may contain spaces."""
    line = line.strip()
    if line[0] not in "#*" or width < 3:
        return len(line) == width and not line.replace(" ", "").isalnum()
    first_word = next(token for token in _TOKEN.findall(line[1:]) if not alphabet.issuperset(token))
    is_word = first_word.isalpha() and len(set(first_word) - {"X", "O"}) > 1
    return len(line) == width or line[width - 1 : width] == line[0] or not is_word


def _split_blank_floor(rows: dict[int, str], lines: dict[int, str]) -> dict[int, str] | None:
    """Spaces are floor if cells are adjacent elsewhere, so that spaces cannot be separators; else None."""
    stripped = [row.rstrip(",;\t ") for row in rows.values()]
    text, indents = "\n".join(stripped), {len(row) - len(row.lstrip()) for row in rows.values()}
    has_gaps = re.search(r"\S +\S", text) or len(indents) > 1
    if re.search(r"[,;|\t]", text) or not re.search(r"\S\S", text) or not has_gaps:
        return None
    columns = slice(min(indents), max(map(len, stripped)))
    for number in range(min(rows), max(rows)):
        if len(lines.get(number, "")) >= columns.stop and lines[number].isspace():
            raise LineError(number, "this line has only spaces; write . for floor, or remove the line")
    return {number: re.sub(r"[\s,;]", ".", row.rstrip(",;\t")[columns]) for number, row in rows.items()}


def _split_separated(rows: dict[int, str], has_floor_letter: bool) -> dict[int, str]:
    cells, leading_field_counts = {}, set()
    for number, row in rows.items():
        tokens = _TOKEN.findall(row)
        cells[number] = "".join(tokens)
        separator = "[,;|]" if re.search("[,;|]", row) else "\t" if "\t" in row.strip() else "\n"
        is_filled = [bool(field.strip()) for field in re.split(separator, row)]
        first_field, filled_count = is_filled.index(True), sum(is_filled)
        leading_field_counts.add(first_field)
        has_wide_gap = not has_floor_letter and separator == "\n" and "  " in row.strip()
        if 1 < len(tokens) < len(cells[number]):
            raise LineError(number, "some cells are separated and some are not; write . for floor")
        is_contiguous = all(is_filled[first_field : first_field + filled_count])
        if not is_contiguous or len(leading_field_counts) > 1 or has_wide_gap:
            raise LineError(number, "a cell is left blank, in this row or above; write . for floor")
    return cells


def _create_grid_mdp(rows: list[str], options: Mapping[str, float]) -> FiniteMDP:
    """`options` has each of OPTIONS, and the reward of each extra goal by its letter."""
    letters, slip = encode_letters(rows), options["slip"]
    rewards = {**options, "G": options["goal_reward"], "T": options["trap_reward"]}
    letter_rewards = np.array([rewards.get(chr(code), options["step_reward"]) for code in range(128)], float)
    is_terminal, is_start = ~np.isin(letters, [*b"S.#"]), letters == ord("S")
    turns, probability = ([0, -1, 1], [1 - slip, slip / 2, slip / 2]) if slip else ([0], [1.0])
    next_state = compute_successors(rows).take((np.arange(4)[:, None] + turns) % 4, 1)
    reward_array = letter_rewards[letters][next_state]
    reward_array[is_terminal] = 0
    return FiniteMDP(
        torch.from_numpy(next_state),
        torch.tensor(probability, dtype=torch.float64).expand(next_state.shape),
        torch.from_numpy(reward_array),
        torch.from_numpy(is_terminal[next_state]),
        torch.from_numpy(is_start / is_start.sum()),
        goals=is_terminal & (letters != ord("T")),
    )


class GridEnv(gymnasium.Env):
    """`map` is a map's text or its rows. The other arguments override the map's own option lines.

    It truncates its own episodes, after `time_limit` steps.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        map: str | Sequence[str] = BUILT_IN,
        step_reward: float | None = None,
        goal_reward: float | None = None,
        trap_reward: float | None = None,
        slip: float | None = None,
        goals: Mapping[str, float] | None = None,
        render_mode: str | None = None,
        name: str = "the map",
    ) -> None:
        goal_items = goals.items() if isinstance(goals, Mapping) else ()
        overrides = {str(letter).upper(): reward for letter, reward in goal_items}
        if (goals and not overrides) or not all(is_goal_letter(letter) for letter in overrides):
            raise UsageError("goals must give a reward for each of some unused letters, such as {A:5,B:2}")
        self.map = read_map(map if isinstance(map, str) else "\n".join(map), name, tuple(overrides))
        rows, distance = self.map.rows, self.map.distance
        # On a large map, a fixed penalty would make the nearest trap cost less than the path to the goal.
        options = dict(zip(OPTIONS, (-0.1, 10, -max(10, distance / 10), 0), strict=True)) | self.map.options
        arguments = zip(OPTIONS, (step_reward, goal_reward, trap_reward, slip), strict=True)
        overrides |= {key: value for key, value in arguments if value is not None}
        for key, value in (options | overrides).items():
            try:
                options[key] = (make_number_parser(0, 1) if key == "slip" else make_number_parser())(value)
            except ValueError as expected:
                raise UsageError(f"the map's {key} must be {expected}, not {value!r}") from None
        self.mdp = _create_grid_mdp(rows, options)
        self.time_limit = max(100, 10 * max(distance, len(rows) + len(rows[0])))
        self.observation_space = gymnasium.spaces.Discrete(self.mdp.states)
        self.action_space = gymnasium.spaces.Discrete(4)
        self.render_mode = render_mode
        self._starts = self.mdp.start.nonzero()[:, 0].numpy()
        self._cdf = self.mdp.probability[0, 0].cumsum(0)[:-1].numpy()
        self._tables = [x.numpy() for x in (self.mdp.next_state, self.mdp.reward, self.mdp.terminated)]
        self.state, self.elapsed = int(self._starts[0]), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state, self.elapsed = int(self.np_random.choice(self._starts)), 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        outcome = np.searchsorted(self._cdf, self.np_random.random(), side="right")
        self.state, reward, terminated = (table.item(self.state, action, outcome) for table in self._tables)
        self.elapsed += 1
        return self.state, reward, terminated, self.elapsed >= self.time_limit, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cells = [list(row) for row in self.map.rows]
        row, column = divmod(self.state, len(cells[0]))
        cells[row][column] = "@"
        return "".join(" ".join(row) + "\n" for row in cells)
