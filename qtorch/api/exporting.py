"""`qtorch.export`: a stored policy as a file that needs neither qtorch nor torch."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qtorch.api.loading import load
from qtorch.errors import UsageError
from qtorch.inference.export_csv import list_policy_rows
from qtorch.inference.export_onnx import convert_to_onnx
from qtorch.kernels.backends.selection import limit_torch_threads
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
    run: PathLike,
    out: PathLike,
    learner: int = 0,
    best: bool = False,
    agent: Any = None,
    network: Any = None,
    overwrite: bool = False,
) -> Path:
    """Write the policy that `load` returns to `out`, a .onnx or .csv file, and return its path.

    A .csv file may be the user's data, so one with other content is replaced only with `overwrite`.
    """
    path = parse_output_path(out, (".onnx", ".csv"))
    policy, is_onnx = load(run, learner, best, agent, network=network), path.suffix.lower() == ".onnx"
    with limit_torch_threads(1), create_output_file(path, overwrite or is_onnx) as partial:
        if is_onnx:
            partial.write_bytes(convert_to_onnx(policy))
        else:
            write_csv(partial, list_policy_rows(policy))
    return path
