"""The named experiments: each `run_*` function, with its docstring as its summary."""

import textwrap
from collections.abc import Callable
from pathlib import Path

from qtorch.config.parsing import require_known
from qtorch.experiments import algorithms, failures, textbook, tutorials
from qtorch.experiments.report import Report
from qtorch.reporting.plots import save_figure
from qtorch.storage.run_directory import create_directory, require_empty_directory, write_atomically

EXPERIMENTS: dict[str, Callable[..., Report]] = {
    name.removeprefix("run_").replace("_", "-"): function
    for module in (tutorials, failures, textbook, algorithms)
    for name, function in vars(module).items()
    if name.startswith("run_")
}
_BOOK_SEEDS = {"cliff": 50_000}  # where they differ from the default


def run_experiment(name: str, out: str | None = None, full: bool = False, **options: int) -> str:
    """Save the finding and its figure, and return what the command prints. `options`: seeds and seed."""
    require_known(name, EXPERIMENTS, "experiment")
    if directory := None if out is None else Path(out).expanduser():
        require_empty_directory(directory)
    if full and name in _BOOK_SEEDS:
        options.setdefault("seeds", _BOOK_SEEDS[name])
    report, directory = EXPERIMENTS[name](**options), create_directory(directory, name)
    text = "\n\n".join(each if "\n" in each else textwrap.fill(each, 100) for each in report.paragraphs)
    write_atomically(directory / "finding.txt", text + "\n")
    return f"{text}\n\nFigure: {save_figure(report.figure, directory / f'{name}.png')}"
