"""What the experiments share: their report, and the curves of runs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from qtorch.api import training
from qtorch.api.training import Run
from qtorch.reporting.animations import record_greedy_path
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import Line, create_subfigures, plot_lines
from qtorch.reporting.state_figures import StateFigure
from qtorch.reporting.state_images import create_views
from qtorch.sweeps.results import compute_margin_of_error

train = partial(training.train, save=False)


class Report:
    """An experiment's text and figure. Each drawing method fills the next panel."""

    def __init__(self, title: str, columns: int, rows: int = 1) -> None:
        self.figure, self._panels = create_subfigures([(max(7 / columns, 5.4), 4.2)] * columns, rows, title)
        self.paragraphs: list[str] = []
        self.values: dict[Any, Any] = {}  # the numbers in the text

    def add_text(self, text: str) -> None:
        self.paragraphs.append(text)

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.add_text(format_table(header, list(rows)))

    def add_axes(self) -> Axes:
        return self._panels.pop(0).subplots()

    def plot(
        self, lines: Mapping[str, Line], x_label: str, y_label: str, title: str = "", **levels: float
    ) -> Axes:
        plot_lines(axes := self.add_axes(), lines, x_label, y_label, title, levels)
        return axes

    def plot_runs(self, runs: Mapping[str, Run], tag: str = "exact/return", **levels: float) -> None:
        """Plot each run's curve against the steps, with a 95% band."""
        lines = {}
        for name, run in runs.items():
            line = Line.from_points(run.curves[tag])
            lines[name] = line._replace(spread=compute_margin_of_error(line.spread, run.settings.seeds))
        self.plot(lines, "environment steps", tag.replace("/", " "), "", **levels)

    def draw_policy(self, run: Run, title: str = "", with_path: bool = False, fraction: float = 1) -> None:
        """Draw the first learner's values and actions after `fraction` of its steps."""
        assert run.layout is not None
        index = sum(frame.step < fraction * run.frames[-1].step for frame in run.frames)
        view = create_views(run.layout, run.frames)[index]
        states = StateFigure(self._panels.pop(0), run.layout, view)
        states.draw(view._replace(title=title or view.title))
        if with_path:
            path = record_greedy_path(run.env_spec, run.settings, run.policy())
            states.outline(run.layout.get_indices(path).tolist())


def get_episode_curve(values: Tensor, window: int = 1) -> Line:
    """Return the mean of values, [L, episodes], over learners and `window` episodes, with a 95% band."""
    means = values.unfold(1, window, window).mean(-1).numpy()
    episodes = np.arange(1, means.shape[1] + 1) * window
    return Line(episodes, means.mean(0), compute_margin_of_error(means.std(0), len(means)))
