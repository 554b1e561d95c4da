"""A log as named columns, and the table that a DataFrame or a dictionary of arrays gives."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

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
        return np.isnan(self.values).any(tuple(range(1, self.values.ndim)))

    def select_rows(self, mask: np.ndarray) -> "Column":
        """Keep only the labels that the selected rows use."""
        values = self.values if mask.all() else self.values[mask]
        if self.labels is None:
            return Column(self.name, values)
        used, indices = factorize(values)
        return Column(self.name, indices, [self.labels[index] for index in used.tolist()])


class Table(Protocol):
    name: str
    column_names: list[str]
    delimiter: str | None  # None if the cells have types of their own; in a CSV file they are all text

    def read_columns(self, names: Sequence[str]) -> list[Column]: ...

    def locate_row(self, row: int) -> str:
        """Return where the user finds a row, such as "line 12"."""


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


def _convert_cell(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, str):
        return cell or None
    if isinstance(cell, int | float):
        return cell if cell == cell else None
    return (
        None
        if cell is None or str(cell) in ("<NA>", "NaT")
        else cell
        if isinstance(cell, tuple)
        else str(cell)
    )


def _freeze_cell(cell: Any) -> Any:
    """Make a list or an array hashable."""
    if isinstance(cell, list | tuple) or (hasattr(cell, "tolist") and np.ndim(cell)):
        return tuple(map(_convert_cell, np.asarray(cell, object).ravel().tolist()))
    return cell.tolist() if hasattr(cell, "tolist") else cell


def create_column(name: str, cells: Any) -> Column:
    """`cells` is a list, an array, a tensor or a pandas Series."""
    try:
        array = np.asarray(cells)
    except ValueError:  # ragged, as when a terminal row has None among vectors
        array = np.empty(len(cells), object)
    if array.ndim == 0:
        raise UsageError(f"data[{name!r}] must have one entry for each row, not be a {type(cells).__name__}")
    is_exact = array.dtype.kind not in "iu" or not array.size or abs(array).max() < MAX_EXACT_INTEGER
    if array.dtype.kind in "biuf" and is_exact:
        return Column(name, array.astype(np.float32) if array.dtype == np.float16 else array)
    items = cells if isinstance(cells, list | tuple) else array.tolist()  # NumPy turns [1, "a"] into text
    if not set(map(type, items)) <= {str, int, float, bool, type(None)}:
        items = list(map(_freeze_cell, items))
    indices: defaultdict[Any, int] = defaultdict(count().__next__)
    try:
        values = np.fromiter(map(indices.__getitem__, items), np.int32, len(items))
    except TypeError as error:
        raise UsageError(f"the cells of data[{name!r}] must be numbers, text or arrays ({error})") from None
    return Column(name, values, list(map(_convert_cell, indices)))


class MemoryTable:
    delimiter: str | None = None

    def __init__(self, source: Any) -> None:
        self.name, self._source = f"<{type(source).__name__}>", source
        self._keys = {str(key): key for key in source}
        self.column_names = list(map(str, source))

    def read_columns(self, names: Sequence[str]) -> list[Column]:
        columns = [create_column(name, self._source[self._keys[name]]) for name in names]
        if len({len(column.values) for column in columns}) > 1:
            lengths = ", ".join(f"{column.name} has {len(column.values):,}" for column in columns)
            raise UsageError(f"the columns of data must have equal lengths, but {lengths}")
        return columns

    def locate_row(self, row: int) -> str:
        return f"row index {row}"
