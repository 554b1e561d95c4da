"""What a finished sweep writes: CSV files, TensorBoard runs, figures, and the run best/."""

import itertools
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.api.training import train
from qtorch.config.schema import CODE_SETTINGS, Overrides, Settings
from qtorch.config.toml_file import format_toml
from qtorch.reporting import plots
from qtorch.reporting.plots import Line, create_figure, plot_lines, save_figure
from qtorch.reporting.tensorboard import EVENT_FILE_PATTERN, EventLog
from qtorch.storage import run_directory
from qtorch.storage.checkpoint import write_config
from qtorch.storage.run_directory import CONFIG, create_subdirectory, report_write_errors, write_csv
from qtorch.sweeps.grid import format_assignments, format_value, is_unused
from qtorch.sweeps.jobs import JobObserver, ProgressCallback, ShardResult
from qtorch.sweeps.results import CURVE_COLUMNS, Outcome, Sweep, compute_margin_of_error
from qtorch.training.plan import create_plan
from qtorch.types import Point

_MAX_LINES = len(plots.COLORS)
_MIN_EXACT_LEARNERS = 20
BEST = "best"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0") if value == value else ""
    return format_value(value)


def write_tables(sweep: Sweep, directory: Path) -> None:
    rows = sweep.rows
    write_csv(directory / "results.csv", (map(_format_cell, x) for x in [rows[0], *map(dict.values, rows)]))
    curve_rows = [[*sweep.axis_columns, *CURVE_COLUMNS]]
    for outcome in sweep.outcomes:
        for tag, (steps, mean, deviation, counts) in outcome.curve_arrays.items():
            margin = compute_margin_of_error(deviation, counts)
            table = np.stack([steps, mean, deviation, mean - margin, mean + margin, counts], 1)
            curve_rows += ([*outcome.varied.values(), tag, *values] for values in table.tolist())
    write_csv(directory / "curves.csv", (map(_format_cell, row) for row in curve_rows))


def write_tensorboard_runs(sweep: Sweep, directory: Path, outcomes: Sequence[Outcome]) -> None:
    """Write a run for each valid configuration, numbered in the order of `outcomes`."""
    ranks = {outcome: rank for rank, outcome in enumerate(sweep.outcomes, 1)}
    for number, outcome in enumerate(outcomes, 1):
        if (plan := outcome.configuration.plan) is None:
            continue
        name = re.sub(r"^(.{1,79}),.*", r"\1", outcome.label.replace(" ", "") + ",")  # whole values only
        name = run_directory.sanitize_file_name(name)
        subdirectory = create_subdirectory(directory, f"{number}_{name}")
        write_config(subdirectory, get_portable_settings(plan.settings), plan.env_spec)
        # HParams opens on at most five settings, so it gets only the varied ones; the Text tab has all.
        varied = {key: x for key, x in outcome.varied.items() if not is_unused(key, x)}
        varied = {key: x if type(x) in (int, float) else format_value(x) for key, x in varied.items()}
        event_log = EventLog(subdirectory, plan.settings, hyperparameters=varied)
        points_by_step: dict[int, dict[str, Point]] = defaultdict(dict)
        for tag, points in outcome.curves.items():
            for point in points:
                points_by_step[point[0]][tag] = point
        for step in sorted(points_by_step):
            event_log.add_scalars(points_by_step[step])
        summary = sweep.format_outcomes([(ranks[outcome], outcome)])
        event_log.add_text("summary", max(points_by_step, default=0), summary)
        event_log.flush()


def write_sensitivity_figure(sweep: Sweep, directory: Path) -> None:
    figure, panels = create_figure(len(sweep.axes), title="Sensitivity (bands: 95% bootstrap interval)")
    for panel, (name, values) in zip(panels, sweep.axes.items(), strict=True):
        plot_lines(panel, _create_sensitivity_lines(sweep, name, values), name, "final greedy return")
        labels = [plots.escape_label(format_value(value)[:20]) for value in values]
        stride = 1 + len(labels) * max(map(len, labels)) // 45  # so that the labels do not overlap
        panel.set_xticks(range(0, len(labels), stride), labels[::stride])
    save_figure(figure, directory / "sensitivity.png")


def write_curve_figures(sweep: Sweep, directory: Path) -> None:
    outcomes = [outcome for outcome in sweep.outcomes if len(outcome.scores)]
    selection = f"the best {_MAX_LINES} of {len(outcomes)} configurations; " * (len(outcomes) > _MAX_LINES)
    figure, panels = create_figure(2, title=f"Learning curves ({selection}bands: 95% interval of the mean)")
    outcomes = outcomes[:_MAX_LINES]
    # An exact curve of a few learners says less than a sampled curve of all.
    exact = [(each.curve_arrays.get("exact/return"), len(each.scores)) for each in outcomes]
    is_exact = all(x is not None and x[3].min() >= min(count, _MIN_EXACT_LEARNERS) for x, count in exact)
    greedy = _create_curve_lines(outcomes, "exact/return" if is_exact else "greedy/return")
    exploring = _create_curve_lines(outcomes, "exploring/return")
    plot_lines(panels[0], greedy, "environment steps", f"greedy return, {'exact' if is_exact else 'sampled'}")
    plot_lines(panels[1], exploring, "environment steps", "exploring return")
    plots.select_step_scale(panels, greedy.values())
    legends: list[Any] = [panel.get_legend() for panel in panels]  # they are equal, so one replaces both
    labels = [text.get_text() for text in legends[1].get_texts()]
    figure.legend(panels[1].lines, labels, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    for legend in legends:
        legend.remove()
    save_figure(figure, directory / "curves.png")
    figure.set_layout_engine("none")  # reuse the layout, which is most of the drawing time
    save_figure(figure, directory / "curves.pdf")


def _create_curve_lines(outcomes: Sequence[Outcome], tag: str) -> dict[str, Line]:
    arrays = {outcome.label: outcome.curve_arrays.get(tag, np.empty((4, 0))) for outcome in outcomes}
    return {label: Line(x[0], x[1], compute_margin_of_error(x[2], x[3])) for label, x in arrays.items()}


def _create_sensitivity_lines(sweep: Sweep, name: str, values: list[Any]) -> dict[str, Line]:
    """Return the score against one axis, for the best combinations of the other axes."""
    points = defaultdict[str, list](list)
    for outcome in (outcome for outcome in sweep.outcomes if len(outcome.scores)):
        label = format_assignments({key: x for key, x in outcome.varied.items() if key != name}) or "mean"
        if label in points or len(points) < _MAX_LINES:
            own = outcome.varied[name]  # an agent that does not use the setting has one score at all values
            ticks = [x for x, value in enumerate(values) if is_unused(name, own) or repr(value) == repr(own)]
            points[label] += [(x, outcome.mean, *outcome.interval) for x in ticks]
    arrays = {label: np.array(sorted(rows)).T for label, rows in points.items()}
    return {label: Line(x[0], x[1], abs(x[2:] - x[1])) for label, x in arrays.items()}


def _resolve_files(values: Overrides) -> dict[str, Any]:
    """Return the settings that can name code, with the path in each `file.py:Name` made absolute."""

    def resolve(value: Any) -> Any:
        if isinstance(value, str) and ".py:" in value:
            stem, _, attribute = value.partition(".py:")
            return f"{Path(f'{stem}.py').expanduser().absolute()}:{attribute}"
        return tuple(map(resolve, value)) if isinstance(value, tuple) else value

    return {name: resolve(values[name]) for name in CODE_SETTINGS if name in values}


def get_portable_settings(settings: Settings) -> Settings:
    """Return settings whose files can be found from any working directory."""
    return replace(settings, **_resolve_files(vars(settings)))


def train_best_config(directory: Path, outcome: Outcome, report_progress: ProgressCallback) -> str:
    """Train one new learner into best/, whose score has no selection bias. Return any failure reason."""
    plan = outcome.configuration.get_plan()
    overrides: dict = outcome.configuration.overrides | {"seeds": 1, "num_envs": plan.settings.num_envs}
    overrides |= {"map": plan.settings.map} if plan.settings.map else {}
    settings = get_portable_settings(
        create_plan(overrides, plan.env_spec.without_memory or plan.env_spec).settings
    )
    best, partial, config = directory / BEST, directory / f"{BEST}.partial", directory / CONFIG
    with report_write_errors(best):
        if best.exists():
            if config.exists() and config.read_bytes() == format_toml(settings).encode():
                return ""
            # Another configuration is best now. The user may have extended the earlier run, so it stays.
            names = (directory / f"{BEST}.previous{number}" for number in itertools.count(1))
            best.rename(next(name for name in names if not name.exists()))
        write_config(directory, settings, plan.env_spec)
        shutil.rmtree(partial, ignore_errors=True)
    try:
        overrides |= _resolve_files(overrides)
        train(out=partial, observers=[JobObserver(report_progress, [1])], **overrides)
        for path in list(partial.glob(EVENT_FILE_PATTERN)):  # TensorBoard has this configuration already
            path.unlink()
        partial.rename(best)
    except Exception as error:  # the sweep's results stand without this run
        return ShardResult.from_error(1, error).failures[0]
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return ""
