"""A log as named columns, from a DataFrame, a dictionary of arrays, or a file that DuckDB reads."""

import csv
import glob
import gzip
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import numpy as np

from qtorch.config.parsing import is_object_name
from qtorch.errors import UsageError, report_file_errors
from qtorch.logs.column_roles import normalize_column_name

MAX_EXACT_INTEGER = 2**53  # in float64
_DELIMITERS = (",", ";", "\t", "|")
_MAX_HEADER_LINE = 100
_BLANK_CHARACTERS = " \t\x1a"
# When DuckDB pads short rows, an unclosed quote silently ends the file. This blank row makes it an error.
_FINAL_ROW = '\n"\x1a"\n'


class Column(NamedTuple):
    """One cell for each of N rows."""

    name: str
    # Without `labels`: numbers, [N] or [N, ...], with NaN for an empty cell. Otherwise indices into it, [N].
    values: np.ndarray
    labels: list[Any] | None = None  # the distinct cells, with None for an empty one

    def get_cell(self, row: int) -> Any:
        return convert_cell(self.values[row]) if self.labels is None else self.labels[self.values[row]]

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
    """Return a number, text, a tuple of those, or None for an empty cell. 3.0 becomes 3."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, list | tuple):
        return tuple(map(convert_cell, np.asarray(cell, object).ravel().tolist()))
    if isinstance(cell, int | float):
        is_integer = isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER
        return int(cell) if is_integer else cell if cell == cell else None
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

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        keys = dict(zip(self.column_names, self._source, strict=True))
        columns = {name: create_column(name, self._source[keys[name]]) for name in names}
        if len({len(column.values) for column in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(column.values):,}" for name, column in columns.items())
            raise UsageError(f"the columns of data must have equal lengths, but {lengths}")
        return columns

    def locate_row(self, row: int) -> str:
        """Return where the user finds a row, such as "log.csv, line 12"."""
        return f"{self.name}, row index {row}"


def open_table(data: Any, expected_names: Collection[str]) -> Table:
    """`data` is a path, a DataFrame or a dictionary. `expected_names` identify a header below a title."""
    if not isinstance(data, str | os.PathLike):
        return data if isinstance(data, Table) else Table(data)
    name, path = os.fspath(data), Path(data).expanduser()
    if not path.is_file():
        in_memory = f"the log {name} was in memory and is not stored; give --data, or data= in Python"
        raise UsageError(in_memory if is_object_name(name) else f"there is no file {name} for --data")
    with report_file_errors(name), path.open("rb") as stream:
        if (signature := stream.read(4)) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{name} is a workbook or an archive; save the log as CSV (UTF-8) or Parquet")
        return FileTable(name, path) if signature == b"PAR1" else CsvTable(name, path, expected_names)


class FileTable(Table):
    """A Parquet file. Its subclass adds what a CSV file lacks: a known header, and types."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path
        with self.connect() as connection:
            self._types = {row[0]: row[1] for row in connection.execute("DESCRIBE log").fetchall()}
        self.column_names = list(self._types)

    def _create_query(self, scratch_path: Path) -> tuple[str, Path]:
        return "FROM read_parquet($path)", self._path

    @contextmanager
    def connect(self) -> Iterator[Any]:
        """Yield a DuckDB connection in which the view `log` has the rows."""
        try:
            import duckdb
        except ImportError:
            raise UsageError(f"reading {self.name} needs the `data` extra, or pip install duckdb") from None
        config: Any = {"autoinstall_known_extensions": False, "temp_directory": ""}
        with report_file_errors(self.name), TemporaryDirectory() as directory:
            query, path = self._create_query(Path(directory, "log.csv"))
            literal = "'" + glob.escape(str(path.resolve())).replace("'", "''") + "', hive_partitioning = 0"
            try:
                with duckdb.connect(config=config) as connection:
                    connection.execute("SET enable_progress_bar = false")
                    yield connection.execute(f"CREATE VIEW log AS {query.replace('$path', literal)}")
            except duckdb.Error as error:
                lines = str(error).partition("Possible")[0].strip().splitlines()  # the others quote the file
                cause = "; ".join(dict.fromkeys(line[:200] for line in (lines[0], lines[-1])))
                raise OSError(cause.replace("on Line:", "on line")) from None

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        fields = {name: f"#{self.column_names.index(name) + 1}" for name in names}
        text_names = [name for name in fields if re.fullmatch("VARCHAR|UUID|DATE|ENUM.*", self._types[name])]
        with self.connect() as connection:
            return _fetch_columns(connection, fields, text_names)


def _fetch_columns(connection: Any, expressions: dict[str, str], text_names: list[str]) -> dict[str, Column]:
    """Text is fetched as the codes of an ENUM type, so that only its distinct cells become objects."""
    labels, expressions = {}, dict(expressions)
    if texts := [f"coalesce({expressions[name]}::VARCHAR, '')" for name in text_names]:
        lists = ", ".join(f"list(DISTINCT {text}) AS l{index}" for index, text in enumerate(texts))
        connection.execute(f"CREATE OR REPLACE TABLE labels AS SELECT {lists} FROM log")
    for index, name in enumerate(text_names):
        connection.execute(f"CREATE OR REPLACE TYPE e{index} AS ENUM (SELECT unnest(l{index}) FROM labels)")
        distinct = connection.execute(f"SELECT enum_range(NULL::e{index})").fetchone()[0]
        labels[name] = [text.strip() or None for text in distinct]
        expressions[name] = f"enum_code({texts[index]}::e{index})"
    selection = ", ".join(f"{each} AS r{index}" for index, each in enumerate(expressions.values()))
    arrays = connection.execute(f"SELECT {selection} FROM log").fetchnumpy().values()
    return {
        name: Column(name, array, labels[name]) if name in labels else create_column(name, array)
        for name, array in zip(expressions, arrays, strict=True)
    }


class CsvTable(FileTable):
    delimiter: str

    def __init__(self, name: str, path: Path, expected_names: Collection[str]) -> None:
        self.name, self._path = name, path
        with self._open() as stream:
            candidates = [
                (index, delimiter, [field.strip() for field in next(csv.reader([line], delimiter=delimiter))])
                for index, line in enumerate(islice(stream, _MAX_HEADER_LINE))
                for delimiter in _DELIMITERS
            ]
        if not candidates:
            raise UsageError(f"{name} is empty; a log needs a header and at least one row")
        keys = set(map(normalize_column_name, expected_names))
        scores = [(len(keys & {*map(normalize_column_name, x)}), sum(map(bool, x))) for *_, x in candidates]
        self._header_index, self.delimiter, self.column_names = candidates[scores.index(max(scores))]
        if not max(scores)[0] and any(re.fullmatch(r"-?[\d.,]+", field) for field in self.column_names):
            raise UsageError(f"the header of {name} is missing; add a first line that names the columns")

    def _open(self) -> IO[str]:
        return (gzip.open if self._path.suffix == ".gz" else open)(self._path, "rt", encoding="utf-8-sig")

    def _create_query(self, scratch_path: Path) -> tuple[str, Path]:
        """DuckDB's strict mode needs one kind of line ending, so it reads a copy."""
        has_quotes = False  # short rows and quoted line breaks need a sequential scan
        with self._open() as source, scratch_path.open("w", encoding="utf-8", newline="\n") as target:
            for block in iter(partial(source.read, 2**20), ""):
                target.write(block)
                has_quotes |= '"' in block
            target.write(_FINAL_ROW * has_quotes)
        fields = [f"c{index}" for index in range(len(self.column_names))]
        is_filled = " OR ".join(f"ltrim({field}, '{_BLANK_CHARACTERS}') != ''" for field in fields)
        query = f"""FROM read_csv($path, auto_detect = false, header = true, skip = {self._header_index},
            delim = '{self.delimiter}', quote = '"', escape = '"', strict_mode = true,
            columns = {dict.fromkeys(fields, "VARCHAR")}, null_padding = true, parallel = {not has_quotes})
            WHERE CASE WHEN c0 >= '!' THEN true ELSE {is_filled} END"""
        return query, scratch_path

    def _cast_to_number(self, field: str) -> str:
        """Return SQL that gives infinity for a cell that DuckDB might misread, such as 007, 1_2 or 1.950."""
        is_special = f"({field} >= '00' AND {field} < '0:') OR contains({field}, '_')"
        if self.delimiter != ",":
            is_special += rf" OR regexp_full_match({field}, ' *[+-]?[1-9]\d?\d?\.\d{{3}} *')"
        return f"""CASE WHEN {field} IS NULL THEN 'nan'::DOUBLE WHEN {is_special} THEN 'inf'::DOUBLE
            ELSE coalesce(try_cast({field} AS DOUBLE), 'inf'::DOUBLE) END"""

    def read_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """A column is read as numbers if all its cells are plain ones that float64 holds, or else as text."""
        fields = {name: f"c{self.column_names.index(name)}" for name in names}
        numbers = {name: self._cast_to_number(field) for name, field in fields.items()}
        tests = ", ".join(f"bool_or(isinf({expression}))" for expression in numbers.values())
        with self.connect() as connection:
            has_text = connection.execute(f"SELECT {tests} FROM (FROM log LIMIT 1000)").fetchone()
            texts = {name: fields[name] for name, flag in zip(fields, has_text, strict=True) if flag}
            columns = _fetch_columns(connection, numbers | texts, list(texts))
            if texts := {x: fields[x] for x in fields if (abs(columns[x].values) >= MAX_EXACT_INTEGER).any()}:
                columns |= _fetch_columns(connection, texts, list(texts))
        return columns

    def locate_row(self, row: int) -> str:
        """Blank rows have no index, and a quoted cell may span several lines."""
        with report_file_errors(self.name), self._open() as stream:
            reader = csv.reader(islice(stream, self._header_index + 1, None), delimiter=self.delimiter)
            next(islice((x for x in reader if "".join(x).strip(_BLANK_CHARACTERS)), row, None), None)
            return f"{self.name}, line {self._header_index + 1 + reader.line_num}"
