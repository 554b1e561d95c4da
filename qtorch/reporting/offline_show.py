"""`show` for a run on a log: its policy as a table, and its estimate as a figure."""

__lazy_modules__ = ["qtorch.reporting.plots"]

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from qtorch.inference.export_csv import list_policy_rows
from qtorch.inference.policy import Policy
from qtorch.reporting.console import format_table
from qtorch.reporting.offline_summary import format_offline_summary
from qtorch.reporting.plots import create_figure, escape_label, save_figure
from qtorch.storage.run_directory import write_csv

_PRINTED_ROW_COUNT, _PRINTED_ACTION_COUNT = 64, 12


def format_labelled_policy(policy: Policy, row_count: int = _PRINTED_ROW_COUNT) -> str:
    """Return the first states of a finite policy, with their actions and, if they fit, their Q-values."""
    header, *rows = islice(list_policy_rows(policy), row_count + 1)
    label_count = len(header) - policy.actions.size
    width = len(header) if policy.actions.size <= _PRINTED_ACTION_COUNT else label_count
    cells = [
        [
            *("(missing)" if label is None else label for label in row[:label_count]),
            *("-" if value == -float("inf") else f"{value:.4g}" for value in row[label_count:width]),
        ]
        for row in rows
    ]
    omitted_count = policy.observations.size - len(rows)
    note = f"\n... and {omitted_count:,} more states" * bool(omitted_count)
    return format_table(header[:width], cells, left=label_count) + note


def show_offline_run(result: Mapping[str, Any], policy: Policy, directory: Path) -> Iterator[str]:
    yield from format_offline_summary(result)
    if policy.observations.finite:
        write_csv(directory / "policy.csv", list_policy_rows(policy))
        yield "\n" + format_labelled_policy(policy)
    if "estimated_value" in result:
        figure, (axes,) = create_figure(title=f"{result['agent']} on {result['data']}")
        for position, prefix in enumerate(("behavior", "estimated")):
            axes.plot(
                result[f"{prefix}_interval"],
                [position] * 2,
                "C0|-",
                result[f"{prefix}_value"],
                position,
                "C0o",
            )
        axes.set_yticks([0, 1], ["logged behavior", "this policy"])
        axes.set(ylim=(-1, 2), xlabel=escape_label(f"estimated {result['estimate_of']}, with 95% intervals"))
        save_figure(figure, directory / "estimate.png")
    if names := sorted(path.name for path in directory.iterdir()):
        yield f"\nIn {directory}: {', '.join(names)}"
