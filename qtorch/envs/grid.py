"""Grid worlds: a map's text, its finite MDP, and the Gymnasium environment `qtorch/Grid-v0`.

docs/environments.md has the format. A line that could be a row is never skipped.
"""

import re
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
_SKIPPED = re.compile(r'\s*(//.*|```\w*\s*)|"?sep=."?[,;\s]*')  # a comment, a Markdown fence, Excel's header
# Without the equals sign, only a known name followed by a number is an option.
_LOOSE_OPTION = re.compile(
    r"""[\s"]*((?:slip|step|goal|trap)(?:.reward)?|\w(?=\s*:))[\s:,;"]+([-+−.\d][^#]*?)[\s,;"]*(#.*)?""", re.I
)
_SEPARATORS = r"""\s,;|"'\[\]"""
_TOKEN = re.compile(f"[^{_SEPARATORS}]+")
_QUOTES = str.maketrans("\"'[]", "    ")
_ANNOTATION = re.compile(rf"(?<=[{_SEPARATORS}])#(?=[^#]*$)|(?<=[{_SEPARATORS}])(?:#(?= )|--|[(<←])|//|<-")
_LEGEND = "cells are S (start), . or F (floor), G (goal), T or H (trap) and #, * or W (wall)"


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
        rows = _split_rows(lines, {*_CELLS, *filter(is_goal_letter, options), *extra_goals})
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
        if not match or _SKIPPED.fullmatch(line):
            lines[number] = "" if _SKIPPED.fullmatch(line) else line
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


def _split_rows(lines: dict[int, str], alphabet: set[str]) -> dict[int, str]:
    """Return the rows by line number, with one upper-case character of `alphabet` for each cell."""
    unknown = re.compile(f"[^{re.escape(''.join(alphabet))}{_SEPARATORS}]")
    texts = {number: _strip_annotation(line.upper(), unknown) for number, line in lines.items()}
    texts = {number: text for number, text in texts.items() if _TOKEN.search(text)}
    rows = {number: text.translate(_QUOTES) for number, text in texts.items() if not unknown.search(text)}
    has_floor_letter = any("." in row or "F" in row for row in rows.values())
    cells = None if has_floor_letter else _split_blank_floor(rows, lines)
    cells = cells or _split_separated(rows, has_floor_letter)
    width = len(next(iter(cells.values()), ""))
    for number, text in texts.items():
        if letter := unknown.search(text):
            is_title_or_comment = number < min(rows, default=number + 1) or _TOKEN.findall(text)[0][0] == "#"
            if not is_title_or_comment or _resembles_row(text, width, unknown, has_floor_letter):
                raise LineError(number, f"unknown letter {letter[0]!r}; {_LEGEND}; begin a comment with //")
        elif len(cells[number]) != width:
            raise LineError(number, f"this row has {len(cells[number])} cells, but the first has {width}")
    return cells


def _find_word(text: str, unknown: re.Pattern) -> re.Match | None:
    """A word has several characters, and one of them is no cell."""
    return next((word for word in _TOKEN.finditer(text) if word[0][1:] and unknown.search(word[0])), None)


def _strip_annotation(line: str, unknown: re.Pattern) -> str:
    """Remove `# words`, `// words`, `<- words` or `(words)` after a row. A # that cells follow is a wall."""
    letter = unknown.search(line)
    starts = [
        each.start() for each in _ANNOTATION.finditer(line) if letter and each.start() <= letter.start()
    ]
    if not starts:
        return line
    row, marker, note = line[: starts[-1]], line[starts[-1]], line[starts[-1] + 1 :]
    # In `# T . # x . # note`, the letter before the first word is a misspelled cell.
    is_wall = marker == "#" and (not _find_word(note, unknown) or "#" in "".join(_TOKEN.findall(note)[:2]))
    return line if is_wall or _TOKEN.findall(row) in ([], ["#"]) else row


def _resembles_row(line: str, width: int, unknown: re.Pattern, has_floor_letter: bool) -> bool:
    """Return whether a line with unknown letters could be a misspelled or annotated row of `width` cells."""
    if not (match := _find_word(line := line.strip(), unknown)):
        return True
    word, letters = match[0], _TOKEN.findall(re.split("[=:]", line[: match.start()])[0])
    if len(letters) >= min(3, max(2, width)) or len("".join(letters)) >= max(2, width):
        return True
    body = word.lstrip("#*")
    is_mostly_cells = 2 * len(unknown.findall(body)) <= len(body)
    is_repetitive = len(set(body) - {"X", "O"}) < 2  # two common notations for cells
    fills_width = len(line) == width or line[width - 1 : width] == line[0]  # where spaces may be floor
    if not has_floor_letter and line[0] in "#*" and (is_repetitive or fills_width or not body.isalpha()):
        return True
    if letters:
        return False
    if len(word) == width and (not word.isalpha() or len(set(word)) <= 2 < width):
        return True
    return (is_mostly_cells and not body.isalnum()) or (
        word == line and (is_mostly_cells or len(set(body)) <= 2)
    )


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
        cells[number] = "".join(tokens := _TOKEN.findall(row))
        if 1 < len(tokens) < len(cells[number]):
            raise LineError(number, "some cells are separated and some are not; write . for floor")
        separator = "[,;|]" if re.search("[,;|]", row) else "\t" if "\t" in row.strip() else "\n"
        fields = "".join("x" if field.strip() else " " for field in re.split(separator, row))
        leading_field_counts.add(fields.index("x"))
        has_wide_gap = not has_floor_letter and separator == "\n" and "  " in row.strip()
        if " " in fields.strip() or len(leading_field_counts) > 1 or has_wide_gap:
            raise LineError(number, "a cell is left blank, in this row or above; write . for floor")
    return cells


def _create_grid_mdp(rows: list[str], options: Mapping[str, float]) -> FiniteMDP:
    """`options` has each of OPTIONS, and the reward of each extra goal by its letter."""
    letters, slip = encode_letters(rows), options["slip"]
    rewards = {**options, "G": options["goal_reward"], "T": options["trap_reward"]}
    letter_rewards = np.array([rewards.get(chr(code), options["step_reward"]) for code in range(128)], float)
    is_terminal, is_start = ~np.isin(letters, [*b"S.#"]), letters == ord("S")
    turns, probabilities = ([0, -1, 1], [1 - slip, slip / 2, slip / 2]) if slip else ([0], [1.0])
    next_state = compute_successors(rows).take((np.arange(4)[:, None] + turns) % 4, 1)
    probability = torch.tensor(probabilities, dtype=torch.float64).expand(next_state.shape)
    reward = letter_rewards[letters][next_state]
    reward[is_terminal] = 0
    arrays = (next_state, probability, reward, is_terminal[next_state], is_start / is_start.sum())
    return FiniteMDP(*map(torch.as_tensor, arrays), goals=is_terminal & (letters != ord("T")))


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
