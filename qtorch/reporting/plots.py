"""Charts. Lines differ in dash as well as color, and labels are never parsed as math."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, NullLocator

from qtorch.reporting.console import escape_control_characters
from qtorch.storage.run_directory import write_atomically
from qtorch.types import Point

# Okabe and Ito's palette for readers with color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_LEVEL_DASHES: tuple[Any, ...] = (*_DASHES, (0, (8, 4)))
_LONG_LABEL = re.compile(r"^(.{35}).{2,}(.{35})$")  # it would leave no space for the plot
DOTS_PER_INCH = 110


class Line(NamedTuple):
    x: Any  # [K]
    y: Any  # [K]
    spread: Any = None  # the band's distance from y: [K], or [2, K] for below and above

    @classmethod
    def from_points(cls, points: Sequence[Point]) -> "Line":
        return cls(*np.array(points, dtype=float).reshape(-1, 3).T)


def escape_label(label: object) -> str:
    return escape_control_characters(label).replace("$", r"\$")


def create_subfigures(
    sizes: Sequence[tuple[float, float]], rows: int = 1, title: str = ""
) -> tuple[Figure, list[SubFigure]]:
    """sizes: the width and the height of each column, in inches."""
    widths, heights = zip(*sizes, strict=True)
    figure = Figure((sum(widths), rows * max(heights)), DOTS_PER_INCH, layout="constrained")
    figure.suptitle(escape_label(title))
    return figure, list(figure.subfigures(rows, len(sizes), squeeze=False, width_ratios=widths).flat)


def create_figure(columns: int = 1, rows: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    figure, subfigures = create_subfigures([(max(7 / columns, 5.4), 4.2)] * columns, rows, title)
    return figure, [subfigure.subplots() for subfigure in subfigures]


def set_ticks(axis: Axis, labels: Sequence[str]) -> None:
    """Label the integer positions from 0: all of a few short labels, otherwise evenly spaced ones."""
    stride = 1 + len(labels) * max(map(len, labels), default=0) // 45
    axis.set_ticks(range(0, len(labels), stride), [escape_label(label) for label in labels[::stride]])


def plot_lines(
    axes: Axes,
    lines: Mapping[str, Line],
    x_label: str,
    y_label: str,
    title: str = "",
    levels: Mapping[str, float | None] | None = None,
) -> None:
    """`levels` are reference values, such as the optimum, drawn as thin horizontal lines."""
    handles, known_levels = [], {name: level for name, level in (levels or {}).items() if level is not None}
    for line, color, dash in zip(lines.values(), cycle(COLORS), cycle(_DASHES)):
        marker = "o" if len(line.x) <= 12 else ""
        handles += axes.plot(line.x, line.y, color=color, linestyle=dash, marker=marker, markersize=4)
        if line.spread is not None:
            below, above = np.broadcast_to(line.spread, (2, len(line.y)))
            axes.fill_between(line.x, line.y - below, line.y + above, color=color, alpha=0.15, linewidth=0)
    bottom = axes.get_ylim()[0] if lines else -np.inf
    for level, style in zip(known_levels.values(), cycle(_LEVEL_DASHES)):
        handles.append(axes.axhline(level, color="0.35", linewidth=0.8, linestyle=style, zorder=1))
    low, high = axes.get_ylim()
    if low < 2 * bottom - high:  # a level far below the lines would flatten them
        axes.set_ylim(bottom=bottom)
    names = [*lines, *(f"{name}: {level:.4g}" for name, level in known_levels.items())]
    labels = [escape_label(_LONG_LABEL.sub(r"\1…\2", label)) for label in names]
    axes.legend(handles, labels, fontsize="small").set_in_layout(False)
    axes.set(xlabel=escape_label(x_label), ylabel=escape_label(y_label))
    axes.set_title(escape_label(title), fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_xlim()[1] > 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def select_step_scale(all_axes: Iterable[Axes], lines: Iterable[Line]) -> None:
    """Use logarithmic step axes if each line makes 90% of its rise within the first tenth of the steps."""
    lines = [line for line in lines if len(line.x) > 1 and line.y[-1] > line.y.min()]
    for line in lines:
        start = line.y.argmin()
        has_risen = line.y[start:] >= 0.1 * line.y[start] + 0.9 * line.y[-1]
        if line.x[start + has_risen.argmax()] > 0.1 * line.x[-1]:
            return
    for axes in all_axes if lines else ():
        axes.set(xscale="log", xlabel=f"{axes.get_xlabel()} (log scale)")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_minor_locator(NullLocator())


def save_figure(figure: Figure, path: Path) -> Path:
    """Write the format that the suffix of `path` names."""
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: publishers reject the default, Type 3
        figure.savefig(content, format=path.suffix[1:])
    write_atomically(path, content.getvalue())
    return path
