"""From a column's cells to numbers, flags, times or labels. Each bad cell is reported with its line."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from typing import Any

import numpy as np

from qtorch.errors import UsageError
from qtorch.logs.labels import MAX_CATEGORY_COUNT, LabelIndex, is_missing, split_vector_text
from qtorch.logs.table import MAX_EXACT_INTEGER, Column, Table, convert_cell, create_column
from qtorch.spaces import Actions

_MAX_MAGNITUDE, _NOT_A_NUMBER = 1e30, "but must be a number within ±1e30"
_MIN_NUMERIC_SHARE = 0.9  # in a column with this share of numbers, isolated text is a bad cell
_FLAGS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_NUMBER = r"[+-]?((\d+|[1-9]\d{{0,2}}([{0} '\u00a0\u202f]\d{{3}})+)([{1}]\d*)?|[{1}]\d+)([eE][+-]?\d+)?"
_NUMBER_FORMATS = {point: re.compile(_NUMBER.format(group, point), re.ASCII) for point, group in (".,", ",.")}
_NUMBER_WITH_UNIT = re.compile(r"-?([$€£¥₹]\s?-?[\d.,]+|[\d.,]+\s?[$€£¥₹%]|\d+[.,]\d+\s?[^\d\s]{1,4})")
_DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m/%d", "%d/%b/%Y", "%b/%d/%Y", "%Y/%m")
_TIME_FORMATS = ("", "/%H:%M", "/%H:%M:%S", "/%I:%M/%p", "/%I:%M:%S/%p")


def _parse_number(cell: Any, point: str = ".") -> float:
    """Return NaN for a cell that is not a number with this decimal separator."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) else np.nan
    text = cell.strip().replace("\u2212", "-")
    if not _NUMBER_FORMATS[point].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^\deE+{point}-]", "", text).replace(",", "."))


def _parse_time(text: str, time_format: str | None) -> float:
    """Return seconds, or NaN. The format None is ISO 8601. A time with no offset is taken as UTC."""
    with suppress(ValueError):
        if time_format is None:
            time = datetime.fromisoformat(text.removesuffix(" UTC"))
        else:
            time = datetime.strptime(re.sub("[-./, ]+", "/", text), time_format)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return np.nan


def _split_list(cell: Any, index: LabelIndex) -> list[Any]:
    """Return the items of a tuple, or of text such as `a|b`, `a;b`, `a, b`, `[0 2]` or `["a", "b"]`."""
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, tuple) else [cell]
    text = cell[1:-1] if cell[0] + cell[-1] in ("[]", "()", "{}") else cell
    text = re.sub(r"np\.\w+\((.*?)\)", r"\1", text)
    for label in (cell, text):
        if index.find(label) is not None and not re.fullmatch(r"\d+,\d+", label):  # not a decimal comma
            return [label]
    quoted = [item for _, item in re.findall(r"""(?:^|[\s,])(["'])(.*?)\1(?=$|[\s,])""", text)]
    return quoted or list(map(str.strip, text.split(next((x for x in "|;," if x in text), None))))


class CellParser:
    """Reads the selected rows of a table's columns. Each result has one entry for each of those N rows."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        self.table, self.rows = table, rows

    def reject_rows(self, column: Column, is_bad: np.ndarray, problem: str) -> None:
        """Raise for the table's first row in the mask `is_bad`, if any. `column` has the N selected rows."""
        if len(indices := np.flatnonzero(is_bad)):
            index = indices[self.rows[indices].argmin()]
            location, cell = self.table.locate_row(self.rows[index]), column.get_cell(index)
            content = "empty or NaN" if cell is None else f"{cell!r:.80}"
            raise UsageError(f"{location}: {column.name} is {content}, {problem}")

    def require_values(self, column: Column) -> Column:
        self.reject_rows(column, column.find_empty_cells(), "but this row needs a value")
        return column

    def select_scalars(self, column: Column) -> Column:
        column = column.select_rows(self.rows)
        if column.values.size != len(self.rows):
            self.reject_rows(column, np.ones(1, bool), "but must be a single value")
        return column._replace(values=column.values.reshape(-1))

    def _parse_labels(self, column: Column) -> np.ndarray:
        """Return each label's number, or NaN, by the decimal separator that fits the most labels."""
        labels = column.labels or []
        with_dot, with_comma = (np.array([_parse_number(x, point) for x in labels]) for point in ".,")
        dot_count, comma_count = np.isfinite(with_dot).sum(), np.isfinite(with_comma).sum()
        differs = abs(with_dot - with_comma) > 0
        # A dot before three digits is a decimal point, unless the file suggests a locale that groups by dots.
        may_group = self.table.delimiter == ";" or (self.table.delimiter and differs.sum() < dot_count)
        if dot_count == comma_count and (may_group or any("," in str(label) for label in labels)):
            problem = "which is ambiguous: it may have decimals or thousands; write 1.2340 or 1234"
            self.reject_rows(column, differs[column.values], problem)
        return with_comma if comma_count > dot_count else with_dot

    def parse_numbers(self, column: Column) -> np.ndarray:
        column = self.select_scalars(column)
        values = column.values if column.labels is None else self._parse_labels(column)[column.values]
        values = values.astype(float, copy=False)
        self.reject_rows(column, ~(abs(values) < _MAX_MAGNITUDE), _NOT_A_NUMBER)
        return values

    def parse_steps(self, column: Column) -> np.ndarray:
        """Return numbers that are in the order of the cells, which are numbers, dates or timestamps."""
        selected = self.select_scalars(column)
        texts = list(map(str, selected.labels or ()))
        formats = [None, *map("".join, product(_DATE_FORMATS, _TIME_FORMATS))]
        if not texts or _parse_number(texts[0].replace(",", ".")) > -np.inf:
            return self.parse_numbers(column)
        sample = texts[:: len(texts) // 20 + 1]
        formats = [each for each in formats if any(_parse_time(text, each) > -np.inf for text in sample)]
        readings = [np.array([_parse_time(text, each) for text in texts]) for each in formats or [None]]
        best = min(readings, key=lambda times: np.isnan(times).sum())
        problem = "but must be a number or a date in the format of the others; or give --columns step=none"
        self.reject_rows(selected, np.isnan(best)[selected.values], problem)
        for times in (times for times in readings if not np.isnan(times).any()):
            is_reordered = times.argsort(stable=True).argsort() != best.argsort(stable=True).argsort()
            problem = "which is ambiguous: the day or the month may be first; write dates as 2024-01-31"
            self.reject_rows(selected, is_reordered[selected.values], problem)
        return best[selected.values]

    def parse_flags(self, column: Column, may_be_empty: np.ndarray | bool) -> np.ndarray:
        """Empty is False in the rows `may_be_empty`, or if only True is written out."""
        column = self.select_scalars(column)
        values, is_empty = column.values, column.find_empty_cells()
        if column.labels is not None:
            texts = [str(label).strip().lower().replace(",", ".") for label in column.labels]
            values = np.array([_FLAGS.get(text, _parse_number(text)) for text in texts])[values]
        is_true = values == 1
        is_empty &= may_be_empty | (is_true.any() and (is_true | is_empty).all())
        self.reject_rows(column, ~(is_true | is_empty | (values == 0)), "but must be true, false, 1 or 0")
        return is_true

    def parse_action_masks(self, column: Column, actions: Actions) -> np.ndarray:
        """Return [N, A], from cells that list actions or that all have a flag for each. Empty allows all."""
        column = column.select_rows(self.rows)
        labels = [convert_cell(actions.decode(index)) for index in range(actions.size)]
        if column.labels is None:
            column = create_column(column.name, column.values.astype(object))
        cells, index, flag_index = column.labels or [], LabelIndex(labels), LabelIndex([0, 1])
        lists = {row: _split_list(cell, index) for row, cell in enumerate(cells) if cell is not None}
        flags = [list(map(flag_index.find, items)) for items in lists.values()]
        length = max(map(len, flags), default=0)
        # The flags of integer actions may include actions that were never logged.
        positions = list(range(length) if length == len(labels) else labels)
        are_flags = all(len(each) == length > 1 and None not in each for each in flags)
        lists_0_and_1 = index.numbers and all(list(map(str, x)) == ["0", "1"] for x in lists.values())
        masks = np.ones((len(cells), len(labels)), bool)
        if are_flags and not lists_0_and_1 and all(type(x) is int and 0 <= x < length for x in positions):
            masks[list(lists)] = np.array(flags)[:, positions]
        else:
            for row, items in lists.items():
                masks[row] = False
                masks[row, [x for x in map(index.find, items) if x is not None]] = True
        problem = f"which allows none of the actions {labels!r:.200}"
        self.reject_rows(column, ~masks.any(1)[column.values], problem)
        return masks[column.values]

    def parse_components(
        self, columns: Sequence[Column], labels: Sequence[Any] = (), has_markers: bool = True
    ) -> list[Column]:
        """Return a column of numbers or labels for each component of a state or an action.

        `labels` may have each component's known labels, or None. Cells stay text where those have text.
        """
        parts = [part for column in columns for part in self._split_vectors(column.select_rows(self.rows))]
        if labels and len(parts) != len(labels):
            names = "+".join(column.name for column in columns)
            raise UsageError(f"a state has {len(labels)} values, but {names} has {len(parts)} in each row")
        text_indices = {i for i, each in enumerate(labels) if any(isinstance(x, str) for x in each or ())}
        return [x if i in text_indices else self._infer_values(x, has_markers) for i, x in enumerate(parts)]

    def _split_vectors(self, column: Column) -> list[Column]:
        """Return a column for each component of the cells."""
        if column.values.ndim > 1:
            arrays = column.values.reshape(len(column.values), -1).T
            return [Column(f"{column.name}[{index}]", array) for index, array in enumerate(arrays)]
        if column.labels is None:
            return [column]
        vectors = list(map(self._split_cell, column.labels))
        is_scalar = np.array([not (x or is_missing(y)) for x, y in zip(vectors, column.labels, strict=True)])
        if not any(vectors) or (is_scalar.any() and self.table.delimiter):
            return [column]
        lengths = np.array(list(map(len, vectors)))[column.values]
        length = int(np.bincount(lengths, lengths > 0).argmax())
        is_bad = is_scalar[column.values] | ((lengths > 0) & (lengths != length))
        self.reject_rows(column, is_bad, f"but must have {length} values")
        parts = enumerate(zip(*(vector or [None] * length for vector in vectors), strict=True))
        return [Column(f"{column.name}[{index}]", column.values, list(x)) for index, x in parts]

    def _split_cell(self, cell: Any) -> Sequence[Any]:
        items = split_vector_text(cell) if isinstance(cell, str) and self.table.delimiter else []
        if all(x.lower() in ("true", "false") or is_missing(x) or _parse_number(x) > -np.inf for x in items):
            return cell if isinstance(cell, tuple) else items
        return ()

    def _infer_values(self, column: Column, has_markers: bool) -> Column:
        """Return the column as numbers if it has only those. With `has_markers`, `NA` among them is NaN."""
        if column.labels is not None:
            labels = self._parse_text(column, has_markers)
            if any(isinstance(x, str) or (type(x) is int and abs(x) >= MAX_EXACT_INTEGER) for x in labels):
                return column._replace(labels=labels)
            numbers = np.array([np.nan if label is None else label for label in labels])
            column = Column(column.name, numbers[column.values])
        self.reject_rows(column, abs(column.values) >= np.float64(_MAX_MAGNITUDE), _NOT_A_NUMBER)
        return column

    def _parse_text(self, column: Column, has_markers: bool) -> list[Any]:
        """Return the column's labels, converted if they spell numbers or Booleans."""
        labels, is_csv = column.labels or [], bool(self.table.delimiter)
        cells = [None if has_markers and is_missing(label) else label for label in labels]
        if not (texts := [cell for cell in cells if isinstance(cell, str)]):
            return labels if set(cells) == {None} else cells
        if is_csv and all(text.lower() in ("true", "false") for text in texts):
            return [cell and cell.lower() == "true" for cell in cells]
        if is_csv and all(re.fullmatch(r"-?(0|[1-9]\d*)", text) for text in texts):
            return [cell and int(cell) for cell in cells]
        has_many_labels = len(labels) > MAX_CATEGORY_COUNT
        has_unit = np.array([bool(_NUMBER_WITH_UNIT.fullmatch(str(label))) for label in labels])
        if has_many_labels and has_unit.mean() > 0.5:
            self.reject_rows(column, has_unit[column.values], "a number with a unit; remove the unit")
        if any(re.match(r"[+-]?0\d", text) for text in texts) or not (is_csv or has_many_labels):
            return labels  # identifiers such as 007, or text in a source that has types
        numbers = self._parse_labels(column)
        is_number = ~np.isnan(numbers)
        is_text = ~is_number & np.array([cell is not None for cell in cells])
        is_measurement = has_many_labels and (numbers[is_number] % 1).any()
        # Cell coordinates such as "1,1" and "1,10" are not decimals.
        is_sparse = is_measurement and 4 * len(labels) > len(self.rows)
        has_collisions = len(set(numbers.tolist())) < len(set(labels))
        are_pairs = any("," in text for text in texts) and (self.table.delimiter == "," or has_collisions)
        if (are_pairs and not is_sparse) or not (is_csv or is_measurement):
            return labels
        counts = np.bincount(column.values, minlength=len(labels))
        is_numeric = counts[is_number].sum() >= _MIN_NUMERIC_SHARE * counts[is_number | is_text].sum()
        if is_numeric and (is_measurement or (counts[is_text] == 1).all()):
            self.reject_rows(column, is_text[column.values], "but the column's other cells are numbers")
        return labels if is_text.any() else list(map(convert_cell, numbers.tolist()))
