"""CSV and Parquet files as tables, read by DuckDB."""

import csv
import glob
import gzip
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from qtorch.config.parsing import is_object_name
from qtorch.errors import UsageError
from qtorch.logs.column_roles import normalize_column_name
from qtorch.logs.table import MAX_EXACT_INTEGER, Column, Table, create_column

_DELIMITERS = (",", ";", "\t", "|")
_MAX_HEADER_LINE = 100
_BLANK_CHARACTERS = " \t\x1a"
# When DuckDB pads short rows, an unclosed quote silently ends the file. This blank row makes it an error.
_FINAL_ROW = '\n"\x1a"\n'


def open_table(data: Any, expected_names: Collection[str]) -> Table:
    """`data` is a path, a DataFrame or a dictionary. `expected_names` identify a header below a title."""
    if not isinstance(data, str | os.PathLike):
        return data if isinstance(data, Table) else Table(data)
    name, path = os.fspath(data), Path(data).expanduser()
    if is_object_name(name) and not path.is_file():
        raise UsageError(f"the log {name} was in memory and is not stored; give --data, or data= in Python")
    if not path.is_file():
        raise UsageError(f"there is no file {name} for --data")
    with _report_read_errors(name):
        with path.open("rb") as stream:
            signature = stream.read(4)
        if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{name} is a workbook or an archive; save the log as CSV (UTF-8) or Parquet")
        return ParquetTable(name, path) if signature == b"PAR1" else CsvTable(name, path, expected_names)


@contextmanager
def _report_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as CSV (UTF-8) or Parquet") from None
    except (OSError, EOFError, csv.Error) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def _connect(name: str, path: Path, query: str) -> Iterator[Any]:
    """Yield a connection in which the view `log` is `query`, with `path` in place of $path."""
    try:
        import duckdb
    except ImportError:
        raise UsageError(
            f"reading {name} needs the `data` extra; install it, or pip install duckdb"
        ) from None
    literal = "'" + glob.escape(str(path.resolve())).replace("'", "''") + "', hive_partitioning = false"
    config: Any = {"autoinstall_known_extensions": False, "temp_directory": ""}
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection.execute(f"CREATE VIEW log AS {query.replace('$path', literal)}")
    except duckdb.Error as error:
        lines = str(error).partition("Possible")[0].strip().splitlines()  # the middle lines quote the file
        cause = "; ".join(dict.fromkeys(line[:200] for line in (lines[0], lines[-1])))
        raise UsageError(f"cannot read {name}: {cause.replace('on Line:', 'on line')}") from None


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


class CsvTable(Table):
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

    @contextmanager
    def connect(self) -> Iterator[Any]:
        """DuckDB's strict mode needs one kind of line ending, so it reads a copy."""
        with _report_read_errors(self.name), TemporaryDirectory() as directory:
            copy, has_quotes = Path(directory, "log.csv"), False
            with self._open() as source, copy.open("w", encoding="utf-8", newline="\n") as target:
                for block in iter(partial(source.read, 2**20), ""):
                    target.write(block)
                    has_quotes |= '"' in block  # short rows and quoted line breaks need a sequential scan
                target.write(_FINAL_ROW * has_quotes)
            fields = [f"c{index}" for index in range(len(self.column_names))]
            is_filled = " OR ".join(f"ltrim({field}, '{_BLANK_CHARACTERS}') != ''" for field in fields)
            query = f"""FROM read_csv($path, auto_detect = false, header = true, skip = {self._header_index},
                delim = '{self.delimiter}', quote = '"', escape = '"', strict_mode = true,
                columns = {dict.fromkeys(fields, "VARCHAR")},
                null_padding = true, parallel = {not has_quotes})
                WHERE CASE WHEN c0 >= '!' THEN true ELSE {is_filled} END"""
            with _connect(self.name, copy, query) as connection:
                yield connection

    def _cast_to_number(self, field: str) -> str:
        """Return SQL that gives infinity for a cell that DuckDB might misread, such as 007, 1_2 or 1.950."""
        is_special = f"({field} >= '00' AND {field} < '0:') OR contains({field}, '_')"
        if self.delimiter != ",":
            is_special += rf" OR regexp_full_match({field}, ' *[+-]?[1-9]\d?\d?\.\d{{3}} *')"
        return f"""CASE WHEN {field} IS NULL THEN 'nan'::DOUBLE WHEN {is_special} THEN 'inf'::DOUBLE
            ELSE coalesce(try_cast({field} AS DOUBLE), 'inf'::DOUBLE) END"""

    def read_columns(self, names: Sequence[str]) -> list[Column]:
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
        return [columns[name] for name in names]

    def locate_row(self, row: int) -> str:
        """Blank rows have no index, and a quoted cell may span several lines."""
        with _report_read_errors(self.name), self._open() as stream:
            reader = csv.reader(islice(stream, self._header_index + 1, None), delimiter=self.delimiter)
            next(islice((x for x in reader if "".join(x).strip(_BLANK_CHARACTERS)), row, None), None)
            return f"{self.name}, line {self._header_index + 1 + reader.line_num}"


class ParquetTable(Table):
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.connect = name, partial(_connect, name, path, "FROM read_parquet($path)")
        with self.connect() as connection:
            self._types = {row[0]: row[1] for row in connection.execute("DESCRIBE log").fetchall()}
        self.column_names = list(self._types)

    def read_columns(self, names: Sequence[str]) -> list[Column]:
        fields = {name: f"#{self.column_names.index(name) + 1}" for name in names}
        text_names = [name for name in fields if re.fullmatch("VARCHAR|UUID|DATE|ENUM.*", self._types[name])]
        with self.connect() as connection:
            columns = _fetch_columns(connection, fields, text_names)
        return [columns[name] for name in names]
