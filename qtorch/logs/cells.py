"""From a column's cells to numbers, flags or labels. Each bad cell is reported with its line."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from qtorch.errors import UsageError
from qtorch.logs.labels import compute_label_key, list_distinct_labels, split_vector_text
from qtorch.logs.table import MAX_EXACT_INTEGER, Column, Table, factorize

MAX_CATEGORY_COUNT = 64  # a column with more distinct fractions than this is a measurement
_MAX_MAGNITUDE = 1e30
_MIN_NUMERIC_SHARE = 0.9  # in a column with this share of numbers, isolated text is a bad cell
_MISSING_MARKERS = re.compile(r"na|n/a|nan|null|-?inf|[-?]|#.*[!?a]", re.IGNORECASE)
_FLAGS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_NUMBER = (
    r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d+)?"
)
_NUMBER_FORMATS = {  # by decimal separator
    point: re.compile(_NUMBER.format(point=point, group=f"{group} '\u00a0\u202f"), re.ASCII)
    for point, group in (".,", ",.")
}


def _parse_number(cell: Any, point: str) -> float:
    """Return NaN for a cell that is not a number with this decimal separator."""
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, int | float) else np.nan
    text = cell.strip().replace("\u2212", "-")
    if not _NUMBER_FORMATS[point].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^\deE+{point}-]", "", text).replace(",", "."))


def _convert_number(value: Any) -> Any:
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < MAX_EXACT_INTEGER
    return int(value) if is_integer else value


def convert_to_labels(column: Column) -> Column:
    """Return a column whose labels are distinct and sorted. An integer-valued float becomes an int."""
    cells, indices = column.labels, column.values
    if cells is None:
        distinct, indices = factorize(column.values)
        cells = distinct.tolist()
    cells = list(map(_convert_number, cells))
    keys = list(map(compute_label_key, cells))
    labels = list_distinct_labels(list(dict(zip(keys, cells, strict=True)).values()))
    if labels == cells:
        return Column(column.name, indices, labels)
    order = {compute_label_key(label): index for index, label in enumerate(labels)}
    return Column(column.name, np.array([order[key] for key in keys], np.int32)[indices], labels)


class CellParser:
    """Reads the selected rows of a table's columns."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        """rows: a mask over the table's rows."""
        self._table, self._rows = table, rows

    def _reject(self, column: Column, is_bad: np.ndarray, problem: str) -> NoReturn:
        index = int(is_bad.reshape(len(is_bad), -1).any(1).argmax())
        location = self._table.locate_row(int(np.flatnonzero(self._rows)[index]))
        cell = _convert_number(column.get_cell(index))
        content = "empty or NaN" if cell is None or cell != cell else f"{cell!r:.80}"
        raise UsageError(f"{self._table.name}, {location}: {column.name} is {content}, {problem}")

    def _parse_cells(self, column: Column) -> np.ndarray:
        """Return each label's number, or NaN, by the decimal separator that fits the most labels."""
        labels = column.labels or []
        dotted = np.array([_parse_number(label, ".") for label in labels])
        has_comma = np.array([isinstance(label, str) and "," in label for label in labels])
        if not has_comma.any():
            return dotted
        with_comma = np.array([_parse_number(label, ",") for label in labels])
        dot_count, comma_count = np.isfinite(dotted).sum(), np.isfinite(with_comma).sum()
        if dot_count == comma_count == len(labels):
            problem = "in which the comma may separate decimals or thousands; write it as 1.234 or 1234"
            self._reject(column, has_comma[column.values], problem)
        return with_comma if comma_count > dot_count else dotted

    def _require_numbers(self, column: Column, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f" and not (is_valid := abs(values) < np.float64(_MAX_MAGNITUDE)).all():
            self._reject(column, ~is_valid, f"but must be a number within ±{_MAX_MAGNITUDE:g}")
        return values

    def parse_numbers(self, column: Column) -> np.ndarray:
        """Return [N]."""
        column = column.select_rows(self._rows)
        values = column.values if column.labels is None else self._parse_cells(column)[column.values]
        if values.size != len(values):
            self._reject(column, np.ones(1, bool), "but must be a single number")
        return self._require_numbers(column, values.reshape(-1))

    def parse_flags(self, column: Column, may_be_empty: np.ndarray) -> np.ndarray:
        """Return Booleans, [N]. Empty is False in the rows `may_be_empty`, or if only True is written out."""
        column = column.select_rows(self._rows)
        values = column.values
        if column.labels is not None:
            flags = [
                _FLAGS.get(str(label).strip().lower(), _parse_number(str(label or 0).replace(",", "."), "."))
                for label in column.labels
            ]
            values = np.nan_to_num(flags, nan=2)[values]
        is_true = values == 1
        is_bad, is_empty = ~is_true & (abs(values) > 0), column.find_empty_cells()
        if values.size != len(values):
            is_bad[:] = True
        elif not (is_true.any() and (is_true.ravel() | is_empty).all()):
            is_bad = is_bad.ravel() | (is_empty & ~may_be_empty)
        if is_bad.any():
            self._reject(column, is_bad, "but must be true, false, 1 or 0")
        return is_true.reshape(-1)

    def parse_identifiers(self, column: Column) -> np.ndarray:
        """Return integers that are equal where the cells are, [N]."""
        column = self._select_filled_rows(column)
        if column.labels is not None:
            return convert_to_labels(column).values
        return factorize(column.values.reshape(len(column.values), -1)[:, 0])[1]

    def _select_filled_rows(self, column: Column) -> Column:
        column = column.select_rows(self._rows)
        if (is_empty := column.find_empty_cells()).any():
            self._reject(column, is_empty, "but this row needs a value")
        return column

    def split_components(self, column: Column) -> tuple[list[Column], list[int]]:
        """Return a column for each component of the cells, and the shape of one cell."""
        column = self._select_filled_rows(column)
        if column.labels is None:
            shape = list(column.values.shape[1:])
            arrays = column.values.reshape(len(column.values), int(np.prod(shape))).T
            names = [f"{column.name}[{index}]" for index in range(len(arrays))] if shape else [column.name]
            return list(map(Column, names, arrays)), shape
        vectors = list(map(self._split_cell, column.labels))
        if not any(vectors) or (not all(vectors) and self._table.delimiter):
            return [column], []
        lengths = np.array([len(vector) if vector and None not in vector else 0 for vector in vectors])
        length = int(np.bincount(lengths[column.values]).argmax())
        if not length or (lengths != length).any():
            self._reject(column, (lengths != (length or -1))[column.values], f"but must have {length} values")
        parts = enumerate(zip(*vectors, strict=True))
        return [Column(f"{column.name}[{index}]", column.values, list(x)) for index, x in parts], [length]

    def _split_cell(self, cell: Any) -> Sequence[Any] | None:
        if isinstance(cell, str) and self._table.delimiter and (items := split_vector_text(cell)):
            is_numeric = all(x.lower() in ("true", "false") or _parse_number(x, ".") > -np.inf for x in items)
            return items if is_numeric and cell[0] + cell[-1] in ("[]", "()") else None
        return cell if isinstance(cell, tuple) else None

    def infer_values(self, column: Column) -> Column:
        """Return a result of `split_components` as numbers if it has only those, and otherwise as labels."""
        if (labels := column.labels) is None:
            return Column(column.name, self._require_numbers(column, column.values))
        if self._table.delimiter:
            if all(label.lower() in ("true", "false") for label in labels):
                return Column(
                    column.name, np.array([x.lower() == "true" for x in labels], bool)[column.values]
                )
            if all(re.fullmatch(r"-?(0|[1-9]\d*)", label, re.ASCII) for label in labels):
                labels = list(map(int, labels))
            else:
                return self._infer_from_text(column)
        if any(isinstance(x, str) or (isinstance(x, int) and abs(x) >= MAX_EXACT_INTEGER) for x in labels):
            return Column(column.name, column.values, labels)
        return Column(column.name, self._require_numbers(column, np.array(labels)[column.values]))

    def _infer_from_text(self, column: Column) -> Column:
        labels = column.labels or []
        if any(re.match(r"[+-]?0\d", label) for label in labels):  # an identifier such as 007
            return column
        numbers = self._parse_cells(column)
        is_number = np.isfinite(numbers)
        is_measurement = len(labels) > MAX_CATEGORY_COUNT and (numbers[is_number] % 1).any()
        # Cell coordinates such as "1,1" and "1,10" are not decimals.
        has_commas = any("," in label for label in labels)
        may_be_pairs = has_commas and not (is_measurement and 4 * len(labels) > len(column.values))
        if may_be_pairs and (self._table.delimiter == "," or len(set(numbers.tolist())) < len(set(labels))):
            return column
        if is_number.all():
            return Column(column.name, self._require_numbers(column, numbers[column.values]))
        counts = np.bincount(column.values, minlength=len(labels))
        is_marker = np.array([bool(_MISSING_MARKERS.fullmatch(label)) for label in labels])
        is_isolated = (is_number | is_marker | (counts == 1)).all()
        if counts[is_number].sum() >= _MIN_NUMERIC_SHARE * counts.sum() and (is_measurement or is_isolated):
            self._reject(column, ~is_number[column.values], "but the column's other cells are numbers")
        return column
