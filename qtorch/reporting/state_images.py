"""A learner's values or visit counts as an image, for TensorBoard, figures and animations.

Importing matplotlib takes longer than a short training, so this module uses only its font file.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from qtorch.reporting.history import Frame, select_ranked_states
from qtorch.reporting.layouts import PANELS_PER_ROW, Axis, Panel, StateLayout

# Five colors of viridis (Smith and van der Walt, CC0), which reads without color vision.
_COLOR_STOPS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])
_BLANK_COLOR, _GOAL_COLOR, _LETTER_COLORS = 226, 255, {"T": 0, "#": 120}  # gray levels
_MIN_SYMBOL_CELL_SIZE, _MIN_NUMBER_CELL_SIZE, _LINE_HEIGHT, _FONT_SIZE, _GAP = 8, 48, 22, 14, 4  # in pixels
_FONT_PATH = "mpl-data/fonts/ttf/DejaVuSans.ttf"
_MIN_TITLE_WIDTH = 380  # enough for any step count, so that an animation's frames have one size
_RANKED_STATE_COUNT, _CHART_WIDTH, _CHART_HEIGHT, _MAX_SIZE = 20, 480, 200, 1024
# The fraction of the scale at each row of a chart, [H, 1]. The outer of its five ticks are at 1 and 0.
_LEVELS = np.linspace(1.125, -0.125, _CHART_HEIGHT)[:, None]


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own font has no arrows."""
    package = Path(find_spec("matplotlib").origin).parent  # type: ignore[arg-type, union-attr]
    return ImageFont.FreeTypeFont(package / _FONT_PATH, size, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(4096)
def _render_text(text: str, font_size: int = _FONT_SIZE) -> Image.Image:
    """Return the opacity of one line of text."""
    font = _load_font(max(1, font_size))
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, sum(font.getmetrics())))
    # Thin arrows would vanish when TensorBoard scales the image down.
    ImageDraw.Draw(mask).text((0, 0), text, 255, font, stroke_width=0.5 * (text in "←↓→↑"))
    return mask


def _paste_centered(image: Image.Image, mask: Image.Image, x: float, y: float, color: int = 0) -> None:
    image.paste(color, (round(x - mask.width / 2), round(y - mask.height / 2)), mask)


def arrange_images(images: Sequence[Image.Image], column_count: int, title: str = "") -> Image.Image:
    """Return a table of `images` under a title. Each image is centered in its cell."""
    rows, columns = np.divmod(np.arange(len(images)), column_count)
    sizes = np.zeros((rows[-1] + 1, columns.max() + 1, 2), int)
    sizes[rows, columns] = np.add([image.size for image in images], _GAP)
    widths, heights, mask = sizes[..., 0].max(0), sizes[..., 1].max(1), _render_text(title, _FONT_SIZE + 1)
    top, title_width = (_LINE_HEIGHT, max(mask.width, _MIN_TITLE_WIDTH)) if title else (0, 0)
    canvas = Image.new("RGB", (max(widths.sum(), title_width), heights.sum() + top), "white")
    _paste_centered(canvas, mask, canvas.width / 2, top / 2)
    xs, ys = widths.cumsum() - widths // 2, heights.cumsum() - heights // 2 + top
    for image, x, y in zip(images, xs[columns] + (canvas.width - widths.sum()) // 2, ys[rows], strict=True):
        canvas.paste(image, (x - image.width // 2, y - image.height // 2))
    return canvas


def _add_axes(image: Image.Image, x_axis: Axis, y_axis: Axis, title: str = "", left: int = 0) -> Image.Image:
    """Surround `image` with labels, and with as many ticks as fit. `left` is the least left margin."""
    x_masks, y_masks = (list(map(_render_text, axis.ticks)) for axis in (x_axis, y_axis))
    x_width, y_width = (max((mask.width + 8 for mask in masks), default=4) for masks in (x_masks, y_masks))
    left, bottom = max(left, y_width + _LINE_HEIGHT * bool(y_axis.label)), image.height + _LINE_HEIGHT
    margins = (left, _LINE_HEIGHT, x_width // 2, 4 + 2 * _LINE_HEIGHT * bool(x_masks))
    draw = ImageDraw.Draw(canvas := ImageOps.expand(image, margins, "white"))
    draw.rectangle((left - 1, _LINE_HEIGHT - 1, left + image.width, bottom), outline="black")
    for index in range(0, len(x_masks), 1 + len(x_masks) * x_width // (image.width + 1)):
        x = left + (index + 0.5) * image.width / len(x_masks)
        draw.line((x, bottom, x, bottom + 3), "black")
        _paste_centered(canvas, x_masks[index], x, bottom + 13)
    for index in range(0, len(y_masks), 1 + len(y_masks) * _LINE_HEIGHT // (image.height + 1)):
        y = _LINE_HEIGHT + (index + 0.5) * image.height / len(y_masks)
        draw.line((left - 4, y, left - 1, y), "black")
        _paste_centered(canvas, y_masks[index], left - 6 - y_masks[index].width / 2, y)
    _paste_centered(canvas, _render_text(title), left + image.width / 2, 11)
    _paste_centered(canvas, _render_text(x_axis.label), left + image.width / 2, bottom + 33)
    _paste_centered(canvas, _render_text(y_axis.label).rotate(90, expand=True), 11, bottom - image.height / 2)
    return canvas


def _enlarge_cells(colors: np.ndarray, width: int, height: int = _CHART_HEIGHT) -> Image.Image:
    size = np.clip((width, height), _MIN_SYMBOL_CELL_SIZE, _MAX_SIZE).tolist()
    return Image.fromarray(colors.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def _outline_cells(image: Image.Image, cells: np.ndarray, indices: Sequence[int]) -> Image.Image:
    """`image` is divided evenly among `cells`, [rows, columns] of display indices."""
    size = np.divide(image.size, cells.T.shape)
    for corner in np.argwhere(np.isin(cells.T, indices)) * size:
        ImageDraw.Draw(image).rectangle((*corner, *corner + size), outline="#D55E00", width=3)
    return image


def _map_colors(fractions: np.ndarray) -> np.ndarray:
    """Return the colors of fractions of the scale, with RGB on a new last axis."""
    stops = np.linspace(0, 1, len(_COLOR_STOPS))
    colors = np.stack([np.interp(fractions, stops, channel) for channel in _COLOR_STOPS.T], -1)
    return np.nan_to_num(colors, nan=_BLANK_COLOR)


class StateRenderer:
    """Draws any of `frames` on the scale that they share: linear for values, logarithmic for visits."""

    def __init__(self, layout: StateLayout, frames: Sequence[Frame], of_visits: bool = False) -> None:
        self._layout, self._of_visits = layout, of_visits
        self._states = np.concatenate([panel.cells.ravel() for panel in layout.panels])
        if layout.kind == "ranking":
            self._states = select_ranked_states(frames[-1].action, frames[-1].visits, _RANKED_STATE_COUNT)
        shown = np.ma.masked_invalid([self._get_values(each)[self._states] for each in frames]).compressed()
        low, high = (shown.min(), shown.max()) if len(shown) else (1, 1)
        high = high if high > low else low + (abs(low) or 1)
        self._scale = (np.geomspace if of_visits else np.linspace)(low, high, 257)
        digit_count = 3 + int(math.log10(max(-low, high) / (high - low)))  # more for a narrow range
        ticks = [f"{float(f'{tick:.{digit_count}g}'):,.10g}" for tick in self._scale[::-64]]
        self._scale_axis = Axis("visits" if of_visits else "value (max Q)", ticks)

    def _get_values(self, frame: Frame) -> np.ndarray:
        """Return [C], with NaN where nothing is known."""
        visits = frame.action >= 0 if frame.visits is None else frame.visits
        if self._of_visits:
            return visits.double().where(visits > 0, math.nan).numpy()
        is_known = (visits > 0) | (frame.action >= 0) | (self._layout.letters is not None)
        return frame.value.double().where(is_known, math.nan).numpy()

    def render(self, frame: Frame, title: str = "", path: Sequence[int] = ()) -> Image.Image:
        """`path` has the display indices to outline."""
        layout, values = self._layout, self._get_values(frame)
        fractions = np.interp(values, self._scale, np.linspace(0, 1, len(self._scale)))
        actions = np.full(len(values), -1) if self._of_visits else frame.action.numpy()
        title = title or f"{'Visits' if self._of_visits else 'Value and greedy action'}, step {frame.step:,}"
        if layout.kind != "grid":
            return arrange_images(self._draw_charts(fractions, actions, path), 1, title)
        colors, symbols = _map_colors(fractions), layout.get_symbols(actions, "")
        if layout.letters is not None:
            for letter in set(layout.letters.tolist()) - {".", "S"}:
                is_letter = layout.letters == letter
                colors[is_letter], values[is_letter] = _LETTER_COLORS.get(letter, _GOAL_COLOR), math.nan
        grids = [self._draw_grid(panel, colors, symbols, values, path) for panel in layout.panels]
        color_bar = _add_axes(_enlarge_cells(_map_colors(_LEVELS), 16), Axis(), self._scale_axis)
        image = arrange_images([arrange_images(grids, PANELS_PER_ROW), color_bar], 2, layout.legend)
        return arrange_images([image], 1, title)

    def _draw_grid(
        self, panel: Panel, colors: np.ndarray, symbols: np.ndarray, values: np.ndarray, path: Sequence[int]
    ) -> Image.Image:
        """Draw each cell's color, and if there is space, its symbol and its value. The arrays are [C]."""
        layout, (rows, columns) = self._layout, panel.cells.shape
        size = max(1, min(72, 576 // max(rows, columns * min(PANELS_PER_ROW, len(layout.panels)))))
        image = _enlarge_cells(colors[panel.cells], columns * size, rows * size)
        has_numbers, inks = size >= _MIN_NUMBER_CELL_SIZE, (colors @ (0.3, 0.59, 0.11) < 128) * 0xFFFFFF
        has_text = (symbols[panel.cells] != "") | has_numbers
        for row, column in np.argwhere(has_text & (size >= _MIN_SYMBOL_CELL_SIZE)).tolist():
            index = panel.cells[row, column]
            texts = [(str(symbols[index]), 0.6 if has_numbers else 0.8, 0.5, 0.44)]  # font size, x, y
            if has_numbers and math.isfinite(value := values[index]):
                texts.append((f"{value:.0f}" if self._of_visits else f"{value:.3g}", 0.2, 0.5, 0.84))
            if layout.letters is not None and layout.letters[index] == "S":
                texts.append(("S", 0.25, 0.15, 0.17))
            for text, font_size, x, y in texts:
                mask = _render_text(text, round(size * min(font_size, 1.5 / max(1, len(text)))))
                _paste_centered(image, mask, (column + x) * size, (row + y) * size, int(inks[index]))
        for row, column in panel.walls:
            image.paste("black", (column * size - 2, row * size, column * size + 2, (row + 1) * size))
        return _add_axes(_outline_cells(image, panel.cells, path), panel.x_axis, panel.y_axis, panel.title)

    def _draw_charts(self, fractions: np.ndarray, actions: np.ndarray, path: Sequence[int]) -> list:
        """Draw a bar for each state: in a row above the actions, or for a ranking, in a list."""
        layout, states, scale = self._layout, self._states, self._scale_axis
        bars = np.where((fractions[states] >= _LEVELS)[..., None], _map_colors(fractions[states]), 255)
        if layout.kind == "ranking":
            names, symbols = list(map(layout.format_state, states)), layout.get_symbols(actions, "")[states]
            rows = Axis("state" + ", action" * any(symbols), list(map("{}  {}".format, names, symbols)))
            image = _enlarge_cells(bars[::-1].swapaxes(0, 1), _CHART_WIDTH, _LINE_HEIGHT * len(states))
            left = 60 + 9 * (max(map(len, names)) + max(map(len, layout.symbols)))  # the same in every frame
            return [_add_axes(image, Axis(scale.label, scale.ticks[::-1]), rows, left=left)]
        (panel,), count, charts = layout.panels, len(layout.symbols), [(bars, scale)]
        if not self._of_visits:
            distances = abs(np.linspace(count - 0.5, -0.5, _CHART_HEIGHT)[:, None] - actions)
            marks = np.where(((distances < count / 50) & (actions >= 0))[..., None], _COLOR_STOPS[0], 255)
            charts.append((marks, Axis("greedy action", layout.symbols[::-1])))
        images = []
        for colors, y_axis in charts:
            image = _outline_cells(_enlarge_cells(colors, max(_CHART_WIDTH, len(states))), panel.cells, path)
            images.append(_add_axes(image, panel.x_axis, y_axis, left=100))
        return images
