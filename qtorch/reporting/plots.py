"""Charts and animations. Lines differ in dash as well as color, and labels are never parsed as math."""

import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator
from PIL.Image import Image, Quantize, Transform

from qtorch.reporting.console import escape_control_characters
from qtorch.storage.run_directory import write_atomically
from qtorch.types import Point

# Okabe and Ito's palette for readers with color vision deficiency.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MAX_LABEL_LENGTH = 70
_LAST_FRAME_MILLISECONDS = 1500
_DOTS_PER_INCH = 110


class Line(NamedTuple):
    x: Any  # [K]
    y: Any  # [K]
    spread: Any = None  # the band's distance from y: [K], or [2, K] for below and above

    @classmethod
    def from_points(cls, points: Sequence[Point]) -> "Line":
        return cls(*np.array(points, dtype=float).reshape(-1, 3).T)


def escape_label(label: object) -> str:
    return escape_control_characters(label).replace("$", r"\$")


def _shorten_label(label: str) -> str:
    """Remove the middle of a label that would leave no space for the plot."""
    half = _MAX_LABEL_LENGTH // 2
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"


def create_figure(columns: int = 1, rows: int = 1, title: str = "") -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(max(7, 5.4 * columns), 4.2 * rows), layout="constrained")
    figure.suptitle(escape_label(title))
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def plot_lines(
    axes: Axes,
    lines: Mapping[str, Line],
    x_label: str,
    y_label: str,
    title: str = "",
    levels: Mapping[str, float] | None = None,
) -> None:
    """`levels` are reference values, such as the optimum, drawn as thin horizontal lines."""
    handles = []
    for line, color, dash in zip(lines.values(), cycle(COLORS), cycle(_DASHES)):
        marker = "o" if len(line.x) <= 12 else ""
        handles += axes.plot(line.x, line.y, color=color, linestyle=dash, marker=marker, markersize=4)
        if line.spread is not None:
            below, above = np.broadcast_to(line.spread, (2, len(line.y)))
            axes.fill_between(line.x, line.y - below, line.y + above, color=color, alpha=0.15, linewidth=0)
    for level, dash in zip((levels or {}).values(), cycle(_DASHES)):
        handles.append(axes.axhline(level, color="0.35", linewidth=0.8, linestyle=dash, zorder=1))
    labels = [escape_label(_shorten_label(label)) for label in (*lines, *(levels or {}))]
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


def append_image(figure: Figure, image: Image) -> None:
    """Widen the figure by `image`, which keeps its size in pixels so that its text stays legible."""
    plot_width, plot_height = (figure.get_size_inches() * _DOTS_PER_INCH).tolist()
    width, height = plot_width + image.width, max(plot_height, image.height + 30)
    figure.set_size_inches(width / _DOTS_PER_INCH, height / _DOTS_PER_INCH)
    figure.set_layout_engine("constrained", rect=(0, 0, plot_width / width, 1))
    figure.figimage(np.asarray(image), plot_width, (height - 30 - image.height) // 2)


def draw_image(axes: Axes, image: Image) -> None:
    axes.imshow(image)
    axes.set_axis_off()


def save_figure(figure: Figure, path: Path) -> Path:
    """Write the format that the suffix of `path` names."""
    content = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType: publishers reject the default, Type 3
        figure.savefig(content, format=path.suffix[1:], dpi=_DOTS_PER_INCH)
    write_atomically(path, content.getvalue())
    return path


def save_animation(images: Iterable[Image], path: Path, frame_milliseconds: int) -> Path:
    """Write a looping GIF that pauses on its last frame."""
    # A palette image needs a quarter of the memory.
    frames = [image if image.mode == "P" else image.quantize(method=Quantize.FASTOCTREE) for image in images]
    size = tuple(map(max, zip(*(frame.size for frame in frames), strict=True)))
    for index, frame in enumerate(frames):
        if frame.size != size:
            padded = frame.convert("RGB").transform(
                size, Transform.AFFINE, (1, 0, 0, 0, 1, 0), fillcolor="white"
            )
            frames[index] = padded.quantize(method=Quantize.FASTOCTREE)
    gif, durations = io.BytesIO(), [frame_milliseconds] * (len(frames) - 1) + [_LAST_FRAME_MILLISECONDS]
    frames[0].save(
        gif, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=False
    )
    write_atomically(path, gif.getvalue())
    return path
