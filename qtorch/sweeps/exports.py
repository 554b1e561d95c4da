"""A sweep's results as CSV files and TensorBoard runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.reporting.tensorboard import EventLog
from qtorch.storage.csv_file import write_csv
from qtorch.storage.run_directory import create_subdirectory, sanitize_file_name
from qtorch.storage.run_writer import write_config
from qtorch.sweeps.axes import format_value
from qtorch.sweeps.best_config import get_portable_settings
from qtorch.sweeps.results import CURVE_COLUMNS, Outcome, Sweep
from qtorch.sweeps.statistics import compute_margin_of_error
from qtorch.types import Point


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0") if value == value else ""
    return format_value(value)


def _iterate_curve_rows(sweep: Sweep) -> Iterator[list[Any]]:
    yield [*sweep.axis_columns, *CURVE_COLUMNS]
    for outcome in sweep.outcomes:
        for tag, (steps, mean, deviation, counts) in outcome.curve_arrays.items():
            margin = compute_margin_of_error(deviation, counts)
            table = np.stack([steps, mean, deviation, mean - margin, mean + margin, counts], 1)
            yield from ([*outcome.varied.values(), tag, *values] for values in table.tolist())


def write_tables(sweep: Sweep, directory: Path) -> None:
    for name, rows in (("results.csv", sweep.iterate_rows()), ("curves.csv", _iterate_curve_rows(sweep))):
        write_csv(directory / name, (map(_format_cell, row) for row in rows))


def write_tensorboard_runs(sweep: Sweep, directory: Path, outcomes: Sequence[Outcome]) -> None:
    """Write a run for each valid configuration, numbered in the order of `outcomes`."""
    for number, outcome in enumerate(outcomes, 1):
        if (plan := outcome.configuration.plan) is None:
            continue
        name = sanitize_file_name(outcome.label.replace(" ", ""))
        run_directory = create_subdirectory(directory, f"{number}_{name}")
        write_config(run_directory, get_portable_settings(plan.settings), plan.env_spec)
        # HParams opens on at most five settings, so it gets only the varied ones; the Text tab has all.
        varied = {key: x if type(x) in (int, float) else format_value(x) for key, x in outcome.varied.items()}
        event_log = EventLog(run_directory, plan.settings, hyperparameters=varied)
        points_by_step: dict[int, dict[str, Point]] = defaultdict(dict)
        for tag, points in outcome.curves.items():
            for point in points:
                points_by_step[point[0]][tag] = point
        for step in sorted(points_by_step):
            event_log.add_scalars(points_by_step[step])
        event_log.add_text("summary", max(points_by_step, default=0), sweep.format_outcomes([outcome]))
        event_log.flush()
