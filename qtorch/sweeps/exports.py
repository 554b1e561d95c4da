"""A sweep's results as CSV files and TensorBoard runs."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.reporting.tensorboard import EventLog
from qtorch.storage.run_directory import create_subdirectory, sanitize_file_name, write_atomically
from qtorch.sweeps.axes import format_value
from qtorch.sweeps.grid import Configuration
from qtorch.sweeps.jobs import COLUMNS
from qtorch.sweeps.results import CURVE_COLUMNS, Sweep, format_status
from qtorch.sweeps.statistics import compute_margin_of_error
from qtorch.sweeps.winner import write_config
from qtorch.types import Point


def _format_float(value: float) -> str:
    return repr(value).removesuffix(".0") if value == value else ""


def _format_cell(value: Any) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    if isinstance(value, float):
        return _format_float(float(value))
    text = format_value(value)
    return f"'{text}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", text) else text


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_format_cell, header))
    writer.writerows(rows)
    write_atomically(path, text.getvalue())


def _generate_result_rows(sweep: Sweep) -> Iterator[list[object]]:
    for outcome in sweep.outcomes:
        varied = list(map(_format_cell, outcome.varied.values()))
        for learner, (values, reason) in enumerate(
            zip(outcome.values.tolist(), outcome.failures, strict=True)
        ):
            yield [*varied, learner, *map(_format_float, values), format_status(reason)]


def _generate_curve_rows(sweep: Sweep) -> Iterator[list[str]]:
    for outcome in sweep.outcomes:
        varied = list(map(_format_cell, outcome.varied.values()))
        for tag, (steps, mean, deviation, counts) in outcome.curve_arrays.items():
            margin = compute_margin_of_error(deviation, counts)
            table = np.stack([steps, mean, deviation, mean - margin, mean + margin, counts], 1)
            yield from ([*varied, tag, *map(_format_float, values)] for values in table.tolist())


def write_tables(sweep: Sweep, directory: Path) -> None:
    header = [*sweep.axis_columns, "learner", *COLUMNS, "status"]
    _write_csv(directory / "results.csv", header, _generate_result_rows(sweep))
    _write_csv(directory / "curves.csv", [*sweep.axis_columns, *CURVE_COLUMNS], _generate_curve_rows(sweep))


def write_tensorboard_runs(sweep: Sweep, directory: Path, configurations: Sequence[Configuration]) -> None:
    """Write a run for each valid configuration, numbered in the order of `configurations`."""
    outcomes = {id(outcome.configuration): outcome for outcome in sweep.outcomes}
    for number, configuration in enumerate(configurations, 1):
        if configuration.plan is None:
            continue
        outcome, settings = outcomes[id(configuration)], configuration.plan.settings
        name = sanitize_file_name(outcome.label.replace(" ", ""))
        run_directory = create_subdirectory(directory, f"{number}_{name}")
        write_config(run_directory, configuration.plan)
        # HParams opens on at most five settings, so it gets only the varied ones; the Text tab has all.
        varied = {
            name: value if type(value) in (int, float) else format_value(value)
            for name, value in outcome.varied.items()
        }
        event_log = EventLog(run_directory, settings, hyperparameters=varied)
        points_by_step: dict[int, dict[str, Point]] = defaultdict(dict)
        for tag, points in outcome.curves.items():
            for point in points:
                points_by_step[point[0]][tag] = point
        for step in sorted(points_by_step):
            event_log.add_scalars(points_by_step[step])
        event_log.add_text("summary", max(points_by_step, default=0), sweep.format_outcomes([outcome]))
        event_log.flush()
