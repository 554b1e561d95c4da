"""The named experiments, and how one is run and saved."""

import textwrap
from pathlib import Path

from qtorch.config.parsing import require_known
from qtorch.experiments import textbook, tutorials
from qtorch.experiments.report import Report
from qtorch.reporting.plots import save_panels
from qtorch.storage.run_directory import create_directory, require_empty_directory, write_atomically

EXPERIMENTS = tutorials.EXPERIMENTS | textbook.EXPERIMENTS


def run_experiment(
    name: str, out: str | None = None, full: bool = False, seeds: int | None = None, seed: int = 0
) -> str:
    """Save the finding and its figure, and return what the command prints."""
    require_known(name, EXPERIMENTS, "experiment")
    if directory := None if out is None else Path(out).expanduser():
        require_empty_directory(directory)
    summary, default_seeds, run, book_seeds = EXPERIMENTS[name]
    default_seeds = book_seeds if full and book_seeds else default_seeds
    run(report := Report(default_seeds if seeds is None else seeds, seed))
    title, directory = f"{summary} ({report.seeds:,} learners)", create_directory(directory, name)
    text = "\n\n".join(x if "\n" in x else textwrap.fill(x, 100) for x in (title, *report.paragraphs))
    write_atomically(directory / "finding.txt", text + "\n")
    column_count = 2 if len(report.panels) == 4 else 3
    return f"{text}\n\nFigure: {save_panels(report.panels, column_count, title, directory / f'{name}.png')}"
