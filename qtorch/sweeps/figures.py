"""A sweep's figures: learning curves, and the score against each varied setting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.reporting.plots import (
    COLORS,
    Line,
    create_figure,
    escape_label,
    plot_lines,
    save_figure,
    select_step_scale,
)
from qtorch.sweeps.axes import Axes, format_assignments, format_value, is_unused
from qtorch.sweeps.results import Outcome, Sweep
from qtorch.sweeps.statistics import compute_margin_of_error

_MAX_LINES = len(COLORS)
_MAX_TICKS = 10
_MIN_EXACT_LEARNERS = 20


def write_figures(sweep: Sweep, directory: Path) -> None:
    outcomes = [outcome for outcome in sweep.outcomes if len(outcome.scores)]
    _write_curves(outcomes, directory)
    _write_sensitivity(outcomes, sweep.axes, directory)


def _create_curve_line(outcome: Outcome, tag: str) -> Line:
    steps, mean, deviation, counts = outcome.curve_arrays.get(tag, np.empty((4, 0)))
    return Line(steps, mean, compute_margin_of_error(deviation, counts))


def _has_exact_curve(outcome: Outcome) -> bool:
    """An exact curve of a few learners says less than a sampled curve of all."""
    array = outcome.curve_arrays.get("exact/return")
    return array is not None and array[3].min() >= min(len(outcome.scores), _MIN_EXACT_LEARNERS)


def _write_curves(outcomes: Sequence[Outcome], directory: Path) -> None:
    selection = f"the best {_MAX_LINES} of {len(outcomes)} configurations; " * (len(outcomes) > _MAX_LINES)
    figure, panels = create_figure(2, title=f"Learning curves ({selection}bands: 95% interval of the mean)")
    outcomes = outcomes[:_MAX_LINES]
    is_exact = all(map(_has_exact_curve, outcomes))
    greedy, exploring = (
        {outcome.label: _create_curve_line(outcome, tag) for outcome in outcomes}
        for tag in ("exact/return" if is_exact else "greedy/return", "exploring/return")
    )
    plot_lines(panels[0], greedy, "environment steps", f"greedy return, {'exact' if is_exact else 'sampled'}")
    plot_lines(panels[1], exploring, "environment steps", "exploring return")
    select_step_scale(panels, greedy.values())
    panels[0].legend([], [], frameon=False)  # the second panel's legend applies to both
    save_figure(figure, directory / "curves.png")
    figure.set_layout_engine("none")  # reuse the layout, which is most of the drawing time
    save_figure(figure, directory / "curves.pdf")


def _matches(outcome: Outcome, name: str, value: Any) -> bool:
    """An agent that does not use a setting has the same score at all of its values."""
    return repr(outcome.varied[name]) == repr(value) or is_unused(name, outcome.varied[name])


def _create_sensitivity_lines(outcomes: Sequence[Outcome], name: str, values: list[Any]) -> dict[str, Line]:
    """Return the score against one axis, for the best combinations of the other axes."""
    lines: dict[str, Line] = {}
    plotted: set[Outcome] = set()
    # Configurations that use every setting come first, since their lines include the others.
    for reference in sorted(outcomes, key=lambda outcome: sum(v is None for v in outcome.varied.values())):
        if reference in plotted or len(lines) == _MAX_LINES:
            continue
        fixed = {key: value for key, value in reference.varied.items() if key != name}
        group = [each for each in outcomes if all(_matches(each, *item) for item in fixed.items())]
        plotted.update(group)
        by_value = {repr(each.varied[name]): each for each in group}
        unaffected = by_value.get("None") if is_unused(name, None) else None
        selected = {
            x: each for x, value in enumerate(values) if (each := by_value.get(repr(value), unaffected))
        }
        x, mean, low, high = np.array([(x, each.mean, *each.interval) for x, each in selected.items()]).T
        lines[format_assignments(fixed) or "mean"] = Line(x, mean, np.array([mean - low, high - mean]))
    return lines


def _write_sensitivity(outcomes: Sequence[Outcome], axes: Axes, directory: Path) -> None:
    figure, panels = create_figure(len(axes), title="Sensitivity (bands: 95% bootstrap interval)")
    for panel, (name, values) in zip(panels, axes.items(), strict=True):
        lines = _create_sensitivity_lines(outcomes, name, values)
        plot_lines(panel, lines, name, "final greedy return")
        ticks = range(0, len(values), -(-len(values) // _MAX_TICKS))
        panel.set_xticks(ticks, [escape_label(format_value(values[index])[:20]) for index in ticks])
    save_figure(figure, directory / "sensitivity.png")
