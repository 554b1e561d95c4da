"""`qtorch predict`: a copy of a table, with a stored policy's action for each row."""

from itertools import chain
from pathlib import Path
from typing import Any

from qtorch.api.exporting import create_output_file, parse_output_path
from qtorch.api.loading import load
from qtorch.errors import UsageError
from qtorch.inference.export_csv import join_values
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.logs.column_roles import normalize_column_name
from qtorch.logs.table import open_table
from qtorch.storage.run_directory import PathLike, write_csv


def predict(run: PathLike, data: PathLike, out: PathLike, overwrite: bool = False, **options: Any) -> Path:
    """Write the rows of the file `data` to `out`, with the action as a last column, and return its path.

    `options` are those of `load`. An existing file is replaced only with `overwrite`, and `data` never.
    """
    policy = load(run, **options)
    table: Any = open_table(Path(data), policy.list_state_columns())
    path = parse_output_path(out, (".csv", ".tsv") if table.delimiter else (".csv", ".parquet"))
    if path.exists() and path.samefile(Path(data).expanduser()):
        raise UsageError(f"--out {out} is the file that --data reads; choose another --out")
    with limit_torch_threads(1):
        actions = list(map(join_values, policy.predict(table)))
    name = "action"
    while normalize_column_name(name) in map(normalize_column_name, table.column_names):
        name = f"predicted_{name}"
    with create_output_file(path, overwrite) as partial, table.connect() as connection:
        if path.suffix.lower() == ".parquet":
            query = f"COPY (FROM log POSITIONAL JOIN (SELECT unnest($actions) AS {name})) TO $path"
            connection.execute(query, {"actions": actions, "path": str(partial.resolve())})
        else:
            connection.execute("SELECT COLUMNS(*)::VARCHAR FROM log")
            rows = chain.from_iterable(iter(lambda: connection.fetchmany(2**14), []))
            cells = ((*row, action) for row, action in zip(rows, actions, strict=True))
            write_csv(partial, chain([[*table.column_names, name]], cells), table.delimiter or ",")
    return path
