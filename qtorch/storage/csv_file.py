"""CSV files whose text a spreadsheet does not evaluate."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from qtorch.storage.run_directory import replace_atomically

# A sign starts a formula unless only numbers follow it, as in -1.5, +5% or "-1 2".
_FORMULA = re.compile(r"'*([=@\t\r]|[+-](?!(inf|[\d., ]*([eE][+-]?\d+)?%?)\Z))")


def escape_csv_cell(cell: Any) -> Any:
    """A formula gets a leading apostrophe, as does one that already has some, so that cells stay distinct."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]], delimiter: str = ",") -> None:
    with replace_atomically(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(map(escape_csv_cell, row) for row in rows)
