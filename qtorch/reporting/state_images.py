"""Images of a learner's values, greedy actions and visit counts, in the form that its layout specifies."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from qtorch.reporting.charts import RANKED_STATE_COUNT, get_x_position, render_axis_chart, render_bar_chart
from qtorch.reporting.drawing import LINE_HEIGHT, WHITE, format_number
from qtorch.reporting.heatmaps import compute_geometry, render_heatmap
from qtorch.reporting.history import Frame
from qtorch.reporting.layouts import StateLayout

_OUTLINE_COLOR = (213, 94, 0)


def _get_displayed_values(layout: StateLayout, frame: Frame) -> np.ndarray:
    """Return the values, [C]. Except on a map, unvisited states with no preferred action are NaN."""
    values, is_known = frame.value.numpy(), frame.action.numpy() >= 0
    if len(frame.visits):
        is_known |= frame.visits.numpy() > 0
    return values if layout.panels[0].letters else np.where(is_known, values, np.nan)


def _select_displayed_states(layout: StateLayout, frame: Frame) -> np.ndarray:
    if layout.kind == "ranking":
        visits = frame.visits.numpy() if len(frame.visits) else None
        return np.array(
            layout.select_ranked_states(frame.action.numpy(), visits, RANKED_STATE_COUNT), dtype=int
        )
    return np.concatenate([panel.cells.ravel() for panel in layout.panels])


def _compute_finite_range(values: np.ndarray) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if len(values) else (1.0, 1.0)


def compute_value_range(layout: StateLayout, frames: Sequence[Frame]) -> tuple[float, float]:
    values = [_get_displayed_values(layout, each)[_select_displayed_states(layout, each)] for each in frames]
    return _compute_finite_range(np.concatenate(values))


def render_values(
    layout: StateLayout, frame: Frame, value_range: tuple[float, float] | None = None, title: str = ""
) -> Image.Image:
    title = title or f"Value and greedy action, step {frame.step:,}"
    values, actions = _get_displayed_values(layout, frame), frame.action.numpy()
    value_range = value_range or compute_value_range(layout, [frame])
    if layout.kind != "ranking":
        render = render_heatmap if layout.kind == "grid" else render_axis_chart
        return render(layout, title, values, value_range, actions)
    states = _select_displayed_states(layout, frame).tolist()
    columns: dict[str, Sequence[str]] = {"state": list(map(layout.format_state, states))}
    if len(frame.visits):
        title += " (most visited states)"
        columns["visits"] = list(map(format_number, frame.visits[states].tolist()))
    columns["action"] = ["" if action < 0 else str(layout.glyphs[action]) for action in actions[states]]
    return render_bar_chart(title, columns, "value (max Q)", values[states].tolist(), value_range)


def render_visits(layout: StateLayout, frame: Frame) -> Image.Image:
    visits = np.where(frame.visits.numpy() > 0, frame.visits.numpy(), np.nan)
    states = _select_displayed_states(layout, frame)
    visit_range, suffix = _compute_finite_range(visits[states]), f", step {frame.step:,}"
    if layout.kind == "grid":
        return render_heatmap(
            layout, f"Visits (log scale; light gray: none){suffix}", visits, visit_range, None
        )
    if layout.kind == "axis":
        return render_axis_chart(layout, f"Visits (log scale){suffix}", visits, visit_range, None)
    title = f"The most visited of {np.isfinite(visits).sum():,} states seen{suffix}"
    labels = list(map(layout.format_state, states.tolist()))
    return render_bar_chart(title, {"state": labels}, "visits", visits[states].tolist(), visit_range)


def outline_cells(image: Image.Image, layout: StateLayout, indices: Sequence[int]) -> Image.Image:
    """Return a copy of a grid or axis image from render_values, with these display indices outlined."""
    image = image.copy()
    boxes: list[tuple[float, float, float, float]] = []
    if layout.kind == "axis":
        for index in indices:
            left, right = (get_x_position(layout, index + offset) for offset in (-0.5, 0.5))
            boxes.append((left - 3, 2 * LINE_HEIGHT - 4, right + 3, image.height - LINE_HEIGHT - 4))
    else:
        size, origins, _, _ = compute_geometry(layout)
        padding = 0 if size >= 24 else 4  # the outline would hide a small cell
        for panel, (left, top) in zip(layout.panels, origins, strict=True):
            for row, column in np.argwhere(np.isin(panel.cells, indices)).tolist():
                x, y = left + column * size, top + row * size
                boxes.append((x - padding, y - padding, x + size + padding, y + size + padding))
    draw = ImageDraw.Draw(image)
    for box in boxes:
        draw.rectangle(box, outline=WHITE, width=4)
        draw.rectangle(box, outline=_OUTLINE_COLOR, width=3)
    return image
