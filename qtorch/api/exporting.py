"""`qtorch.export`: a stored policy as a file that needs neither qtorch nor torch."""

from pathlib import Path
from typing import Any

from qtorch.api.loading import load
from qtorch.errors import UsageError
from qtorch.inference.export_csv import write_policy_csv
from qtorch.inference.export_onnx import convert_to_onnx
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.storage.run_directory import PathLike, report_write_errors, write_atomically


def export(
    run: PathLike, out: PathLike, learner: int = 0, best: bool = False, agent: Any = None, network: Any = None
) -> Path:
    """Write the policy that `load` returns to `out`, a .onnx or .csv file, and return its path."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".onnx", ".csv") or path.is_dir():
        raise UsageError(f"--out must name a file that ends in .onnx or .csv, not {str(out)!r}")
    policy = load(run, learner, best, agent, network=network)
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with limit_torch_threads(1):
        if path.suffix.lower() == ".csv":
            write_policy_csv(policy, path)
        else:
            write_atomically(path, convert_to_onnx(policy))
    return path
