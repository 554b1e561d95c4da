"""A learner's values or visit counts as a matplotlib figure, with axes and a color bar."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle
from PIL import Image

from qtorch.reporting.layouts import PANELS_PER_ROW, StateLayout
from qtorch.reporting.plots import COLORS, DOTS_PER_INCH, escape_label, set_ticks
from qtorch.reporting.state_images import COLOR_STOPS, StateView, get_cell_size, render_panel


def compute_figure_size(layout: StateLayout) -> tuple[float, float]:
    """Return the width and the height, in inches, at which a grid's cells keep their size."""
    if layout.kind != "grid":
        return 6.5, 4.8
    row_count = math.ceil(len(layout.panels) / PANELS_PER_ROW)
    height, width = np.array(layout.panels[0].cells.shape) * get_cell_size(layout) / DOTS_PER_INCH
    return max(4.5, width * len(layout.panels) / row_count + 1.8), max(2.5, (height + 0.4) * row_count + 0.7)


class StateFigure:
    """The constructor draws what all views on one scale share, and `draw` adds one of them."""

    def __init__(self, figure: FigureBase, layout: StateLayout, view: StateView) -> None:
        self._layout, self.title = layout, figure.suptitle(escape_label(view.title), fontsize="medium")
        is_visits, panels = view.actions is None, layout.panels
        norm, label = (LogNorm, "visits") if is_visits else (Normalize, "value (max Q)")
        row_count = 2 if layout.kind == "axis" and not is_visits else math.ceil(len(panels) / PANELS_PER_ROW)
        self._axes = figure.subplots(row_count, min(PANELS_PER_ROW, len(panels)), squeeze=False).ravel()
        for axes, panel in zip(self._axes, panels * 2, strict=False):
            rows, columns = panel.cells.shape
            axes.set(title=panel.title, xlabel=escape_label(layout.x_label), xlim=(-0.5, columns - 0.5))
            set_ticks(axes.xaxis, panel.x_ticks)
            if layout.kind != "axis":
                width, height = render_panel(layout, panel, view).size
                axes.set(ylabel=escape_label(layout.y_label), ylim=(rows - 0.5, -0.5))
                axes.set_box_aspect(height / width)
                set_ticks(axes.yaxis, panel.y_ticks)
        first, last = self._axes[0], self._axes[-1]
        if layout.kind != "axis":
            colormap = LinearSegmentedColormap.from_list("", COLOR_STOPS / 255)
            colors = ScalarMappable(norm(*view.limits), colormap)
            figure.colorbar(colors, ax=self._axes, shrink=0.7, label=label)
            figure.supxlabel(escape_label(layout.legend), fontsize="small")
        else:
            first.set(ylabel=label, yscale="log" if is_visits else "linear")
            first.update_datalim([(0, limit) for limit in view.limits])
            first.autoscale_view()
            first.autoscale(False)
            if not is_visits:
                last.set(ylabel="greedy action", ylim=(-0.5, len(layout.symbols) - 0.5))
                set_ticks(last.yaxis, layout.symbols)

    def draw(self, view: StateView) -> list[Artist]:
        """Return the artists that it added."""
        layout, first, last = self._layout, self._axes[0], self._axes[-1]
        self.title.set_text(escape_label(view.title))
        if layout.kind != "axis":
            return [
                axes.imshow(render_panel(layout, panel, view), aspect="auto", extent=axes.axis())
                for axes, panel in zip(self._axes, layout.panels, strict=True)
            ]
        artists = first.plot(view.values, ".-", color=COLORS[0])
        if view.actions is not None:
            artists += last.plot(np.ma.masked_less(view.actions, 0), ".", color=COLORS[1])
        return artists

    def outline(self, indices: Sequence[int]) -> list[Artist]:
        """Outline these display indices on a grid or an axis, and return the artists."""
        artists = []
        for axes, panel in zip(self._axes, self._layout.panels * 2, strict=False):
            for row, column in np.argwhere(np.isin(panel.cells, indices)):
                bottom, top = axes.get_ylim() if self._layout.kind == "axis" else (row - 0.5, row + 0.5)
                box = Rectangle((column - 0.5, bottom), 1, top - bottom, fill=False, color=COLORS[1], lw=2.5)
                artists.append(axes.add_patch(box))
        return artists


def animate_states(
    layout: StateLayout, views: Sequence[StateView], path: Sequence[int] = ()
) -> Iterator[Image.Image]:
    """Yield an image of each view, or of each state of `path` outlined on the only view.

    The layout and the axes take most of the time, so they are drawn once.
    """
    figure = Figure(compute_figure_size(layout), DOTS_PER_INCH, layout="constrained")
    canvas, states = FigureCanvasAgg(figure), StateFigure(figure, layout, views[-1])
    draw: Callable[[Any], list[Artist]] = (lambda index: states.outline([index])) if path else states.draw
    if path:
        states.draw(views[0])
    states.title.set_animated(True)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for item in path or views:
        canvas.restore_region(background)
        for artist in draw(item):
            figure.draw_artist(artist)
            artist.remove()
        figure.draw_artist(states.title)
        yield Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
