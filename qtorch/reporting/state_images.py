"""A learner's values or visit counts as pixels, for TensorBoard's images and the cells of figures.

Importing matplotlib takes longer than a short training, so this module uses only its font file.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qtorch.reporting.history import Frame, select_ranked_states
from qtorch.reporting.layouts import PANELS_PER_ROW, Panel, StateLayout

# Five colors of viridis (Smith and van der Walt, CC0), which reads without color vision.
COLOR_STOPS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])
_BLANK_COLOR, _GOAL_COLOR, _LETTER_COLORS = 226, 255, {"T": 0, "#": 120}  # gray levels
_MIN_SYMBOL_CELL_SIZE, _MIN_NUMBER_CELL_SIZE, _LINE_HEIGHT = 8, 48, 20  # in pixels
_RANKED_STATE_COUNT = 20


class StateView(NamedTuple):
    """What one image shows."""

    title: str
    values: np.ndarray  # [C]; NaN where nothing is known
    actions: np.ndarray | None  # [C]; None if the values are visit counts, which use a log scale
    states: np.ndarray  # the display indices to show
    limits: tuple[float, float]  # of the color scale


def create_views(layout: StateLayout, frames: Sequence[Frame], of_visits: bool = False) -> list[StateView]:
    """Return a view of each frame. All show the same states on the same scale."""
    states = np.concatenate([panel.cells.ravel() for panel in layout.panels])
    if layout.kind == "ranking":
        states = select_ranked_states(frames[-1].action, frames[-1].visits, _RANKED_STATE_COUNT)
    views = []
    for step, value, action, visits in frames:
        is_known = action >= 0 if visits is None else visits > 0
        if not of_visits:
            is_known |= (action >= 0) | bool(layout.panels[0].letters)
        quantity = visits if of_visits and visits is not None else value
        values = quantity.where(is_known, math.nan).double().numpy()
        title = f"{'Visits' if of_visits else 'Value and greedy action'}, step {step:,}"
        views.append(StateView(title, values, None if of_visits else action.numpy(), states, (1, 2)))
    shown = np.ma.masked_invalid([view.values[states] for view in views]).compressed()
    low, high = (shown.min(), shown.max()) if len(shown) else (1, 1)
    return [view._replace(limits=(low, high if high > low else low + (abs(low) or 1))) for view in views]


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own font has no arrows."""
    package = Path(find_spec("matplotlib").origin).parent  # type: ignore[arg-type, union-attr]
    path = package / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(4096)
def _render_tile(text: str, size: int, font_fraction: float, center: tuple[float, float]) -> np.ndarray:
    """Return the opacity of one cell's text, [size, size]."""
    tile, font_size = Image.new("L", (size, size)), size * min(font_fraction, 1.5 / max(1, len(text)))
    position, font = (size * center[0], size * center[1]), _load_font(max(1, round(font_size)))
    # Thin arrows would vanish when TensorBoard scales the image down.
    ImageDraw.Draw(tile).text(position, text, 255, font, "mm", stroke_width=0.5 * (text in "←↓→↑"))
    return np.array(tile)


def _render_texts(
    texts: np.ndarray, size: int, font_fraction: float, center: tuple[float, float]
) -> Image.Image:
    """Return the mask of texts, [rows, columns], assembled from one tile for each distinct text."""
    distinct, indices = np.unique(texts, return_inverse=True)
    tiles = np.stack([_render_tile(text, size, font_fraction, center) for text in distinct.tolist()])
    return Image.fromarray(tiles[indices].swapaxes(1, 2).reshape(len(texts) * size, -1))


def _map_colors(view: StateView, states: np.ndarray) -> np.ndarray:
    """Return the color of each of `states`, with RGB on a new last axis."""
    scale = np.log if view.actions is None else np.asarray
    (low, high), values = scale(view.limits), scale(view.values[states])
    stops = np.linspace(low, high, len(COLOR_STOPS))
    colors = np.stack([np.interp(values, stops, channel) for channel in COLOR_STOPS.T], -1)
    return np.nan_to_num(colors, nan=_BLANK_COLOR).astype(np.uint8)


def get_cell_size(layout: StateLayout) -> int:
    """Return the side of a grid's cell, in pixels."""
    rows, columns = layout.panels[0].cells.shape
    return max(1, min(72, 640 // max(rows, columns * min(PANELS_PER_ROW, len(layout.panels)))))


def render_panel(layout: StateLayout, panel: Panel, view: StateView) -> Image.Image:
    """Draw each cell's color, and if there is space, its letter or action and its value."""
    if layout.kind != "grid":
        return _render_list(layout, view)
    size, (rows, columns), values = get_cell_size(layout), panel.cells.shape, view.values[panel.cells]
    letters = np.array(panel.letters or ["." * columns] * rows).view("U1").reshape(rows, columns)
    colors, is_floor = _map_colors(view, panel.cells), np.isin(letters, [".", "S"])
    colors[~is_floor] = _GOAL_COLOR
    for letter, color in _LETTER_COLORS.items():
        colors[letters == letter] = color
    inks = np.where(colors @ [0.3, 0.59, 0.11] < 128, 255, 0).astype(np.uint8)
    image, ink = (
        Image.fromarray(array).resize((columns * size, rows * size), Image.Resampling.NEAREST)
        for array in (colors, inks)
    )
    if size >= _MIN_SYMBOL_CELL_SIZE:
        symbols = "" if view.actions is None else np.array([*layout.symbols, ""])[view.actions[panel.cells]]
        has_numbers = size >= _MIN_NUMBER_CELL_SIZE
        layers = [(np.where(is_floor, symbols, letters), 0.6 if has_numbers else 0.8, (0.5, 0.44))]
        if has_numbers:
            numbers = np.char.mod("%d" if view.actions is None else "%.3g", np.nan_to_num(values))
            layers.append((np.where(np.isnan(values) | ~is_floor, "", numbers), 0.2, (0.5, 0.84)))
        layers += [(np.where(letters == "S", "S", ""), 0.25, (0.15, 0.17))] * bool(panel.letters)
        for texts, font_fraction, center in layers:
            image.paste(ink, mask=_render_texts(texts, size, font_fraction, center))
    for row, column in panel.walls:
        ImageDraw.Draw(image).line((column * size, row * size, column * size, (row + 1) * size), "black", 5)
    return image


def _render_list(layout: StateLayout, view: StateView) -> Image.Image:
    """Draw a bar for each state; of a long axis, for evenly spaced states."""
    states = view.states[:: 1 + len(view.states) // 40]
    draw = ImageDraw.Draw(image := Image.new("RGB", (600, _LINE_HEIGHT * max(1, len(states))), "white"))
    for row, state in enumerate(states):
        value, top = view.values[state], row * _LINE_HEIGHT
        label = f"{layout.x_label} {layout.format_state(state)}"
        if np.isfinite(value):
            box = (0, top, np.interp(value, view.limits, (10, 200)), top + _LINE_HEIGHT - 3)
            draw.rectangle(box, tuple(_map_colors(view, state).tolist()))
            label += f": {value:.5g}"
        if view.actions is not None and view.actions[state] >= 0:
            label += f", action {layout.symbols[view.actions[state]]}"
        draw.text((210, top), label, "black", _load_font(13))
    return image


def render_frame(layout: StateLayout, frame: Frame, of_visits: bool = False) -> Image.Image:
    """Arrange the panels under a title that gives the color scale."""
    (view,) = create_views(layout, [frame], of_visits)
    images = [render_panel(layout, panel, view) for panel in layout.panels]
    width, height = images[0].width + 8, images[0].height + _LINE_HEIGHT
    row_count, font = math.ceil(len(images) / PANELS_PER_ROW), _load_font(13)
    title = "{}: {:.3g} (purple) to {:.3g} (yellow)".format(view.title, *view.limits)
    size = max(540, width * len(images) // row_count), height * row_count + _LINE_HEIGHT
    draw = ImageDraw.Draw(canvas := Image.new("RGB", size, "white"))
    draw.text((0, 2), title, "black", font)
    for index, (panel, image) in enumerate(zip(layout.panels, images, strict=True)):
        left, top = index % PANELS_PER_ROW * width, index // PANELS_PER_ROW * height + _LINE_HEIGHT
        axis_names = f"rows: {layout.y_label}; columns: {layout.x_label}" * bool(layout.y_label)
        draw.text((left, top + 2), panel.title or axis_names, "black", font)
        canvas.paste(image, (left, top + _LINE_HEIGHT))
    return canvas
