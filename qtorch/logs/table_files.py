"""CSV and Parquet files as tables, read by DuckDB."""

import csv
import glob
import gzip
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from qtorch.config.parsing import is_object_name
from qtorch.errors import UsageError
from qtorch.logs.table import MAX_EXACT_INTEGER, Column, Table, create_column

_DELIMITERS = (",", ";", "\t", "|")
_MAX_HEADER_LINE = 100
_SURPLUS = "\n"  # a key that no header cell can have
_NUMERIC_TYPES = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)|FLOAT|DOUBLE|DECIMAL\([\d,]+\)")
# NaN for an empty cell, and infinity for one that is not a plain number. DuckDB would cast 007 and 1_2.
_CSV_NUMBER = (
    "CASE WHEN {0} IS NULL THEN 'nan'::DOUBLE "
    "WHEN ({0} >= '00' AND {0} < '0:') OR contains({0}, '_') THEN 'inf'::DOUBLE "
    "ELSE coalesce(try_cast({0} AS DOUBLE), 'inf'::DOUBLE) END"
)


def open_table(file: str, score_header: Callable[[list[str]], int]) -> Table:
    """`score_header` counts the expected names among a line's fields. It finds a header below a title."""
    path = Path(file).expanduser()
    if is_object_name(file) and not path.is_file():
        raise UsageError(f"the log {file} was in memory and is not stored; give --data, or data= in Python")
    if not path.is_file():
        raise UsageError(f"there is no file {file} for --data")
    with _report_read_errors(file), path.open("rb") as stream:
        signature = stream.read(4)
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UsageError(f"{file} is a workbook or an archive; save the log as CSV (UTF-8) or Parquet")
    return _ParquetTable(file, path) if signature == b"PAR1" else _CsvTable(file, path, score_header)


@contextmanager
def _report_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as CSV (UTF-8) or Parquet") from None
    except (OSError, EOFError, csv.Error) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _connect(name: str) -> Iterator[Any]:
    try:
        import duckdb
    except ImportError:
        raise UsageError(
            f"reading {name} needs DuckDB; install the `data` extra, or pip install duckdb"
        ) from None
    try:
        with duckdb.connect(
            config={"autoinstall_known_extensions": False, "temp_directory": ""}
        ) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
    except duckdb.Error as error:
        summary = str(error).partition("Possible")[0].partition("\n\n")[0]
        cause = "; ".join(line[:200] for line in summary.splitlines() if line.strip())
        raise UsageError(f"cannot read {name}: {cause}") from None


def _quote_path(path: Path) -> str:
    return "'" + glob.escape(str(path.resolve())).replace("'", "''") + "'"


def _list_labels(connection: Any, texts: Sequence[str]) -> list[list[str]]:
    """Create the ENUM type e0, e1, ... for each expression, so that only distinct cells become objects."""
    if texts:
        lists = ", ".join(f"list(DISTINCT {text}) AS l{index}" for index, text in enumerate(texts))
        connection.execute(f"CREATE OR REPLACE TABLE labels AS SELECT {lists} FROM log")
    for index in range(len(texts)):
        connection.execute(f"CREATE OR REPLACE TYPE e{index} AS ENUM (SELECT unnest(l{index}) FROM labels)")
    return [
        connection.execute(f"SELECT enum_range(NULL::e{index})").fetchone()[0] for index in range(len(texts))
    ]


def _fetch_columns(
    connection: Any, fields: dict[str, str], numbers: dict[str, str], convert: Callable[[str, str], Any]
) -> dict[str, Column]:
    """Read each of `fields` by its expression in `numbers`, or else as labels, `convert(name, text)`.

    A column in which a number is infinite, or too large for float64 to hold exactly, is read again as labels.
    """
    if not fields:
        return {}
    texts = {name: f"coalesce({x}::VARCHAR, '')" for name, x in fields.items() if name not in numbers}
    labels = {
        name: [convert(name, text) if text.strip() else None for text in distinct]
        for name, distinct in zip(texts, _list_labels(connection, list(texts.values())), strict=True)
    }
    expressions = numbers | {name: f"enum_code({texts[name]}::e{index})" for index, name in enumerate(texts)}
    selection = ", ".join(
        f"{expression} AS r{index}" for index, expression in enumerate(expressions.values())
    )
    arrays = connection.execute(f"SELECT {selection} FROM log").fetchnumpy().values()
    columns = {name: Column(name, x, labels.get(name)) for name, x in zip(expressions, arrays, strict=True)}
    inexact = {
        name: fields[name] for name in numbers if (abs(columns[name].values) >= MAX_EXACT_INTEGER).any()
    }
    return columns | _fetch_columns(connection, inexact, {}, convert)


class _CsvTable:
    def __init__(self, name: str, path: Path, score_header: Callable[[list[str]], int]) -> None:
        self.name, self._path = name, path
        with _report_read_errors(name), self._open() as stream:
            lines = list(islice(stream, _MAX_HEADER_LINE))
            candidates = [
                (index, delimiter, [field.strip() for field in next(csv.reader([line], delimiter=delimiter))])
                for index, line in enumerate(lines)
                for delimiter in _DELIMITERS
            ]
        if not candidates:
            raise UsageError(f"{name} is empty; a log needs a header and at least one row")
        self._header_index, delimiter, self.column_names = max(
            candidates, key=lambda each: (score_header(each[2]), sum(map(bool, each[2])))
        )
        self.delimiter: str | None = delimiter

    def _open(self, mode: str = "rt") -> IO[Any]:
        open_file: Any = gzip.open if self._path.suffix == ".gz" else open
        return open_file(
            self._path, mode, **({"encoding": "utf-8-sig", "newline": ""} if mode == "rt" else {})
        )

    def read_columns(self, names: Sequence[str]) -> list[Column]:
        # Only the lenient mode accepts mixed line endings. It ignores surplus cells, so one more is declared.
        column_count = len(self.column_names)
        types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(column_count + 1))
        fields = {name: f"c{self.column_names.index(name)}" for name in names}
        with _report_read_errors(self.name), self._open("rb") as stream:
            # DuckDB cannot pad short rows in parallel if a quoted cell may contain a line break.
            has_quotes = any(b'"' in block for block in iter(partial(stream.read, 2**20), b""))
        with _connect(self.name) as connection:
            connection.execute(
                f"CREATE VIEW log AS FROM read_csv({_quote_path(self._path)}, auto_detect = false, "
                f"header = true, skip = {self._header_index}, delim = '{self.delimiter}', quote = '\"', "
                f"escape = '\"', columns = {{{types}}}, null_padding = true, hive_partitioning = false, "
                f"strict_mode = false, parallel = {not has_quotes})"
            )
            numbers = {name: _CSV_NUMBER.format(field) for name, field in fields.items()}
            tests = ", ".join(f"bool_or(isinf({expression}))" for expression in numbers.values())
            has_text = connection.execute(f"SELECT {tests} FROM (FROM log LIMIT 1000)").fetchone()
            numbers = {name: numbers[name] for name, flag in zip(fields, has_text, strict=True) if not flag}
            numbers[_SURPLUS] = f"(coalesce(trim(c{column_count}), '') != '')::TINYINT"
            columns = _fetch_columns(connection, fields, numbers, lambda name, text: text.strip())
        if (has_surplus := columns[_SURPLUS].values).any():
            raise UsageError(
                f"{self.name}, {self.locate_row(int(has_surplus.argmax()))}: the row has more than the "
                f"header's {column_count} cells; put a cell that contains {self.delimiter!r} in double quotes"
            )
        return [columns[name] for name in names]

    def locate_row(self, row: int) -> str:
        """DuckDB skips blank lines, and a quoted cell may span several."""
        with _report_read_errors(self.name), self._open() as stream:
            reader = csv.reader(islice(stream, self._header_index + 1, None), delimiter=str(self.delimiter))
            next(islice(filter(None, reader), row, None), None)
            return f"line {self._header_index + 1 + reader.line_num}"


class _ParquetTable:
    delimiter: str | None = None

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._query = name, f"FROM read_parquet({_quote_path(path)}, hive_partitioning = false)"
        with _connect(name) as connection:
            self._types = {row[0]: row[1] for row in connection.execute(f"DESCRIBE {self._query}").fetchall()}
        self.column_names = list(self._types)

    def read_columns(self, names: Sequence[str]) -> list[Column]:
        fields = {name: f"#{self.column_names.index(name) + 1}" for name in names}
        vectors = {name: fields.pop(name) for name in names if self._types[name].endswith("]")}
        numbers = {
            name: f"coalesce({field}::DOUBLE, 'nan'::DOUBLE)"
            for name, field in fields.items()
            if _NUMERIC_TYPES.fullmatch(self._types[name])
        }

        def convert_label(name: str, text: str) -> Any:
            if name in numbers:
                return int(text) if text.lstrip("-").isdigit() else float(text)
            return text == "true" if self._types[name] == "BOOLEAN" else text

        with _connect(self.name) as connection:
            connection.execute(f"CREATE VIEW log AS {self._query}")
            columns = _fetch_columns(connection, fields, numbers, convert_label)
            for name, field in vectors.items():
                rows = connection.execute(f"SELECT {field} FROM log").fetchall()
                columns[name] = create_column(name, [cell for (cell,) in rows])
        return [columns[name] for name in names]

    def locate_row(self, row: int) -> str:
        return f"row index {row}"
