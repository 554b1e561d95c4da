"""What the experiments share: their report, and the curves of runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from qtorch.api.training import Run, train
from qtorch.reporting.animations import record_greedy_path
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import Line, create_figure, plot_lines, select_step_scale
from qtorch.reporting.state_images import StateRenderer
from qtorch.sweeps.results import compute_margin_of_error


class Report:
    """An experiment's text and figure, and the `train` function for its runs."""

    def __init__(self, seeds: int, seed: int = 0) -> None:
        self.seeds, self.seed, self.train = seeds, seed, partial(train, save=False, seeds=seeds, seed=seed)
        self.panels: list[Any] = []  # figures and images
        self.paragraphs: list[str] = []
        self.rows: dict[Any, dict[str, Any]] = {}  # the cells of the tables

    def add_table(self, header: Sequence[str], rows: Mapping[Any, Sequence], caption: str = "") -> None:
        self.rows |= {name: dict(zip(header[1:], row, strict=True)) for name, row in rows.items()}
        cells = [[name, *(f"{x:.4g}" if isinstance(x, float) else x for x in rows[name])] for name in rows]
        self.paragraphs.append(f"{caption}\n{format_table(header, cells)}".lstrip())

    def plot(self, lines: Mapping[str, Line], x_label: str, y_label: str, **levels: float) -> Axes:
        figure, (axes,) = create_figure()
        plot_lines(axes, lines, x_label, y_label, "", levels)
        self.panels.append(figure)
        return axes

    def plot_runs(self, runs: Mapping[str, Run], tag: str = "exact/return", **levels: float) -> None:
        """Plot each run's curve against the steps, with a 95% band."""
        lines = {}
        for name, run in runs.items():
            line = Line.from_points(run.curves[tag])
            lines[name] = line._replace(spread=compute_margin_of_error(line.spread, self.seeds))
        axes = self.plot(lines, "environment steps", tag.replace("/", " "), **levels)
        select_step_scale([axes], lines.values())

    def draw_policy(self, run: Run, title: str = "", fraction: float = 1) -> None:
        """Draw the first learner's map after `fraction` of its steps; at the end, with one greedy episode."""
        if (layout := run.layout) and layout.kind == "grid":
            frame, path = next(each for each in run.frames if each.step >= fraction * run.frames[-1].step), []
            if fraction == 1:
                path = layout.get_indices(record_greedy_path(run.env_spec, run.settings, run.policy()))
                title = f"{title or 'At the end'}, with one greedy episode"
            self.panels.append(StateRenderer(layout, run.frames).render(frame, title, path))


class Experiment(NamedTuple):
    summary: str
    seeds: int
    run: Callable[[Report], None]
    book_seeds: int | None = None  # if the book used more


def get_episode_curve(values: Tensor, window: int = 1) -> Line:
    """Return the mean of values, [L, episodes], over learners and `window` episodes, with a 95% band."""
    means = values.unfold(1, window, window).mean(-1).numpy()
    episodes = np.arange(1, means.shape[1] + 1) * window
    return Line(episodes, means.mean(0), compute_margin_of_error(means.std(0), len(means)))
