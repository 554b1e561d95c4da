"""A log as named columns, and the table that a DataFrame or a dictionary of arrays gives."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from qtorch.errors import UsageError

MAX_EXACT_INTEGER = 2**53  # in float64


class Column(NamedTuple):
    """One cell for each of N rows."""

    name: str
    # Without `labels`: numbers, [N] or [N, ...], with NaN for an empty cell. Otherwise indices into it, [N].
    values: np.ndarray
    labels: list[Any] | None = None  # the distinct cells, with None for an empty one

    def get_cell(self, row: int) -> Any:
        return self.values[row].tolist() if self.labels is None else self.labels[self.values[row]]

    def find_empty_cells(self) -> np.ndarray:
        """Return a mask, [N]."""
        if self.labels is not None:
            return np.array([label is None for label in self.labels], bool)[self.values]
        return np.isnan(self.values).all(tuple(range(1, self.values.ndim)))

    def select_rows(self, rows: np.ndarray) -> "Column":
        """Keep only the labels that the selected rows use."""
        if self.labels is None:
            return Column(self.name, self.values[rows])
        used, indices = factorize(self.values[rows])
        return Column(self.name, indices, [self.labels[index] for index in used.tolist()])


def find_empty_rows(columns: Sequence[Column]) -> np.ndarray:
    return np.all([column.find_empty_cells() for column in columns], 0)


def factorize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values, and each value's index among them. Dense integers take O(N)."""
    if len(values) and (low := values.min()) > -MAX_EXACT_INTEGER and values.dtype.kind != "b":
        span = float(values.max()) - float(low)
        if span < 4 * len(values) and (values.dtype.kind != "f" or (values == np.rint(values)).all()):
            offsets = values.astype(np.int64)
            offsets -= int(low)
            is_present = np.zeros(int(span) + 1, bool)
            is_present[offsets] = True
            return np.flatnonzero(is_present) + int(low), (is_present.cumsum(dtype=np.int32) - 1)[offsets]
    distinct, indices = np.unique(values, return_inverse=True)
    return distinct, indices.astype(np.int32)


def convert_cell(cell: Any) -> Any:
    """Return a number, text, a tuple of those, or None for an empty cell."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple):
        return tuple(map(convert_cell, np.asarray(cell, object).ravel().tolist()))
    if isinstance(cell, int | float):
        return cell if cell == cell else None
    return None if cell is None or str(cell) in ("", "<NA>", "NaT") else str(cell)


def create_column(name: str, cells: Any) -> Column:
    """`cells` is a list, an array, a masked array, a tensor or a pandas Series."""
    try:
        array = np.asanyarray(cells)
    except ValueError:  # ragged, as when a terminal row has None among vectors
        array = np.empty(len(cells), object)
    if array.ndim == 0:
        raise UsageError(f"data[{name!r}] must have one entry for each row, not be a {type(cells).__name__}")
    if array.dtype.kind == "M":  # `tolist` turns nanoseconds into integers
        array = array.astype("datetime64[us]")
    elif array.dtype.kind == "m":
        array = array / np.timedelta64(1, "s")
    is_exact = array.dtype.kind not in "iu" or not (abs(array) >= MAX_EXACT_INTEGER).any()
    if array.dtype.kind in "biuf" and is_exact:
        needs_float64 = np.ma.is_masked(array) or array.dtype == np.float16
        return Column(name, np.ma.filled(array.astype(float), np.nan) if needs_float64 else np.asarray(array))
    items = cells if isinstance(cells, list | tuple) else array.tolist()  # NumPy turns [1, "a"] into text
    if dict in (types := set(map(type, items))):
        raise UsageError(f"the cells of {name} are dictionaries; put each of their entries in its own column")
    if not types <= {str, int, float, bool, type(None)}:
        items = list(map(convert_cell, items))
    indices: defaultdict[Any, int] = defaultdict(count().__next__)
    values = np.fromiter(map(indices.__getitem__, items), np.int32, len(items))
    return Column(name, values, list(map(convert_cell, indices)))


class Table:
    """A DataFrame or a dictionary of arrays. Subclasses read files."""

    delimiter: str | None = None  # None if the cells have types of their own; in a CSV file they are all text

    def __init__(self, source: Any) -> None:
        if not hasattr(source, "keys"):
            raise UsageError(f"a table is a file, a DataFrame or a dictionary, not a {type(source).__name__}")
        self.name, self._source = f"<{type(source).__name__}>", source
        self.column_names = list(map(str, source))

    def read_columns(self, names: Sequence[str]) -> list[Column]:
        keys = dict(zip(self.column_names, self._source, strict=True))
        columns = [create_column(name, self._source[keys[name]]) for name in names]
        if len({len(column.values) for column in columns}) > 1:
            lengths = ", ".join(f"{column.name} has {len(column.values):,}" for column in columns)
            raise UsageError(f"the columns of data must have equal lengths, but {lengths}")
        return columns

    def locate_row(self, row: int) -> str:
        """Return where the user finds a row, such as "log.csv, line 12"."""
        return f"{self.name}, row index {row}"
