"""Charts. Lines differ in dash as well as color, and labels are never parsed as math."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator
from PIL import Image

from qtorch.reporting.console import escape_control_characters
from qtorch.reporting.state_images import arrange_images
from qtorch.storage.run_directory import replace_atomically
from qtorch.types import Point

# Okabe and Ito's palette for readers with color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES: tuple[Any, ...] = ("-", "--", "-.", ":", (0, (8, 4)))
_LONG_LABEL = re.compile(r"^(.{35}).{2,}(.{35})$")  # it would leave no space for the plot


class Line(NamedTuple):
    x: Any  # [K]
    y: Any  # [K]
    spread: Any = None  # the band's distance from y: [K], or [2, K] for below and above

    @classmethod
    def from_points(cls, points: Sequence[Point]) -> "Line":
        return cls(*np.array(points, dtype=float).reshape(-1, 3).T)


def escape_label(label: object) -> str:
    return escape_control_characters(label).replace("$", r"\$")


def create_figure(columns: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    figure = Figure((max(7, 5.6 * columns), 4.6), dpi=110, layout="constrained")
    figure.suptitle(escape_label(title))
    return figure, list(figure.subplots(1, columns, squeeze=False).flat)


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
    for level, style in zip(known_levels.values(), cycle(_DASHES)):
        handles.append(axes.axhline(level, color="0.35", linewidth=0.8, linestyle=style, zorder=1))
    low, high = axes.get_ylim()
    if low < 2 * bottom - high:  # a level far below the lines would flatten them
        axes.set_ylim(bottom=bottom)
    names = [*lines, *(f"{name}: {level:.4g}" for name, level in known_levels.items())]
    labels = [escape_label(_LONG_LABEL.sub(r"\1…\2", label)) for label in names]
    legend: dict = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}  # under the axes
    axes.legend(handles, labels, ncols=1 + all(len(each) <= 36 for each in labels), fontsize=8, **legend)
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
    # Type 42 is TrueType: publishers reject the default, Type 3.
    with matplotlib.rc_context({"pdf.fonttype": 42}), replace_atomically(path) as partial:
        figure.savefig(partial)
    return path


def save_panels(panels: Sequence[Figure | Image.Image], column_count: int, title: str, path: Path) -> Path:
    """Write figures and images as one image, each at its own resolution."""
    images = [_render_figure(panel) if isinstance(panel, Figure) else panel for panel in panels]
    with replace_atomically(path) as partial:
        arrange_images(images, column_count, escape_control_characters(title)).save(partial)
    return path


def _render_figure(figure: Figure) -> Image.Image:
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels)
