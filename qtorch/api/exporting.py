"""`qtorch.export` and `qtorch predict`: a stored policy, or its actions for a table, as a file."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from qtorch.api.loading import load
from qtorch.errors import UsageError
from qtorch.inference.export_csv import join_values, list_policy_rows
from qtorch.inference.export_onnx import convert_to_onnx
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.logs.column_roles import normalize_column_name
from qtorch.logs.table import open_table
from qtorch.storage.run_directory import PathLike, replace_atomically, report_write_errors, write_csv


def parse_output_path(out: PathLike, suffixes: Sequence[str]) -> Path:
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UsageError(f"--out must name a file that ends in {' or '.join(suffixes)}, not {str(out)!r}")
    return path


@contextmanager
def create_output_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path for the content. Without `overwrite`, no existing content is lost."""
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as partial:
        yield partial
        if not overwrite and path.exists() and path.stat().st_size and not filecmp.cmp(partial, path, False):
            raise UsageError(f"{path} exists; choose another --out, or replace it with --overwrite")


def export(
    run: PathLike, out: PathLike, learner: int = 0, best: bool = False, overwrite: bool = False, **code: Any
) -> Path:
    """Write the policy that `load` returns to `out`, a .onnx or .csv file, and return its path.

    `code` may have `agent` and `network`, as in `load`.
    A .csv file may be the user's data, so one with other content is replaced only with `overwrite`.
    """
    path = parse_output_path(out, (".onnx", ".csv"))
    policy, is_onnx = load(run, learner, best, **code), path.suffix.lower() == ".onnx"
    with limit_torch_threads(1), create_output_file(path, overwrite or is_onnx) as partial:
        if is_onnx:
            partial.write_bytes(convert_to_onnx(policy))
        else:
            write_csv(partial, list_policy_rows(policy))
    return path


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
