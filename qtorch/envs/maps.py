"""Reading a map: its options, its cells and its distances. docs/environments.md has the format.

A line that could be a row is never skipped.
"""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from qtorch.config import limits
from qtorch.config.parsing import parse_literal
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
_SEPARATORS = r"""\s,;|"'\[\]"""
_TOKEN = re.compile(f"[^{_SEPARATORS}]+")
_QUOTES = str.maketrans("\"'[]", "    ")
_ANNOTATION = re.compile(rf"(?<=[{_SEPARATORS}])#(?=[^#]*$)|(?<=[{_SEPARATORS}])(?:#(?= )|--|[(<←])|//|<-")
_CELL_LEGEND = "cells are S (start), . or F (floor), G (goal), T or H (trap) and #, * or W (wall)"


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
    location = f"{source}, " + (f"lines {min(rows)} to {max(rows)}" if len(rows) > 1 else f"line {min(rows)}")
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
    uses_blank_floor = not has_floor_letter and _uses_blank_floor(list(rows.values()))
    cells = _split_blank_floor(rows, lines) if uses_blank_floor else _split_separated(rows, has_floor_letter)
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


def _uses_blank_floor(rows: list[str]) -> bool:
    """Spaces are floor if cells are adjacent elsewhere, so that spaces cannot be separators."""
    text = "\n".join(row.rstrip(",;\t ") for row in rows)
    if re.search(r"[,;|\t]", text) or not re.search(r"\S\S", text):
        return False
    return bool(re.search(r"\S +\S", text)) or len({len(row) - len(row.lstrip()) for row in rows}) > 1


def _split_blank_floor(rows: dict[int, str], lines: dict[int, str]) -> dict[int, str]:
    rows = {number: row.rstrip(",;\t") for number, row in rows.items()}
    first_column = min(len(row) - len(row.lstrip()) for row in rows.values())
    end_column = max(len(row.rstrip(",;\t ")) for row in rows.values())
    for number in range(min(rows), max(rows)):
        if len(lines.get(number, "")) >= end_column and lines[number].isspace():
            raise LineError(number, "this line has only spaces; write . for floor, or remove the line")
    return {number: re.sub(r"[\s,;]", ".", row[first_column:end_column]) for number, row in rows.items()}


def _split_separated(rows: dict[int, str], has_floor_letter: bool) -> dict[int, str]:
    cells, leading_field_counts = {}, set()
    gaps = set()
    for number, row in rows.items():
        tokens = _TOKEN.findall(row)
        cells[number] = "".join(tokens)
        separator = "[,;|]" if re.search("[,;|]", row) else "\t" if "\t" in row.strip() else "\n"
        is_filled = [bool(field.strip()) for field in re.split(separator, row)]
        first_field, filled_count = is_filled.index(True), sum(is_filled)
        leading_field_counts.add(first_field)
        if not has_floor_letter and separator == "\n":
            gaps |= set(re.findall(" +", row.strip()))
        if 1 < len(tokens) < len(cells[number]):
            raise LineError(number, "some cells are separated and some are not; write . for floor")
        is_contiguous = all(is_filled[first_field : first_field + filled_count])
        if not is_contiguous or len(leading_field_counts) > 1 or gaps - {" "}:
            raise LineError(number, "a cell is left blank, in this row or above; write . for floor")
    return cells
