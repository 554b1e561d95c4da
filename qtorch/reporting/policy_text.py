"""A greedy policy as text for the terminal."""

from __future__ import annotations

import sys
from itertools import groupby
from typing import TYPE_CHECKING

from qtorch.reporting.console import format_table

if TYPE_CHECKING:  # the command line imports this module before it needs torch
    from torch import Tensor

    from qtorch.reporting.layouts import Panel, StateLayout

_ARROWS = {(0, -1): "←<", (1, 0): "↓v", (0, 1): "→>", (-1, 0): "↑^"}  # Unicode, then ASCII
_NO_ACTION = "."
_MAX_GRID_SIZE = 60
_MAX_LINE_LENGTH = 100
_MAX_RANGE_COUNT = 60
_RANKED_STATE_COUNT = 10


def format_policy(layout: StateLayout, actions: Tensor, visits: Tensor | None = None) -> str:
    """actions, [C], is negative where no action is preferred. visits, [C], orders a list of states."""
    style = 0 if "utf" in (sys.stdout.encoding or "utf").lower() else 1
    symbols = [glyph if isinstance(glyph, str) else _ARROWS[glyph][style] for glyph in layout.glyphs]
    symbols.append(_NO_ACTION)  # at index -1
    if layout.kind == "ranking":
        lines = _format_ranking(layout, symbols, actions, visits)
    elif layout.kind == "axis":
        lines = _format_ranges(layout, [symbols[action] for action in actions.tolist()])
    elif max(shape := layout.panels[0].cells.shape) > _MAX_GRID_SIZE:
        lines = [f"({shape[0]} by {shape[1]} cells are too many for a terminal; `qtorch show` draws them)"]
    else:
        lines = _format_grid(layout, [symbols[action] for action in actions.tolist()])
    if any(_NO_ACTION in line.replace("|", " ").split() for line in lines):
        lines.append(f"(a {_NO_ACTION} marks a state with no preferred action)")
    return "\n".join(f"  {line}" for line in lines)


def _format_ranking(
    layout: StateLayout, symbols: list[str], actions: Tensor, visits: Tensor | None
) -> list[str]:
    counts = None if visits is None or not len(visits) else visits.numpy()
    states = layout.select_ranked_states(actions.numpy(), counts, _RANKED_STATE_COUNT)
    header = ["state", "action"] if counts is None else ["most visited state", "action", "visits"]
    rows = [
        [
            layout.format_state(state),
            symbols[actions[state]],
            *([] if counts is None else [f"{counts[state]:,.0f}"]),
        ]
        for state in states
    ]
    return format_table(header, rows).splitlines()


def _format_ranges(layout: StateLayout, symbols: list[str]) -> list[str]:
    """Merge neighboring states that have the same action, and wrap the two rows at the line length."""
    ranges = []
    for symbol, group in groupby(zip(layout.panels[0].x_ticks, symbols, strict=True), lambda pair: pair[1]):
        first, *others = (tick for tick, _ in group)
        ranges.append((f"{first}..{others[-1]}" if others else first, symbol))
    blocks = [[(layout.x_label, "action")]]
    for entry in ranges[:_MAX_RANGE_COUNT]:
        if sum(max(map(len, column)) + 2 for column in [*blocks[-1], entry]) > _MAX_LINE_LENGTH:
            blocks.append(blocks[0][:1])
        blocks[-1].append(entry)
    tables = [format_table([s for s, _ in block], [[a for _, a in block]]) for block in blocks]
    omitted = [f"... and {len(ranges) - _MAX_RANGE_COUNT:,} more ranges"] * (len(ranges) > _MAX_RANGE_COUNT)
    return [*"\n".join(tables).splitlines(), *omitted]


def _format_grid(layout: StateLayout, symbols: list[str]) -> list[str]:
    blocks = [_format_panel(panel, symbols) for panel in layout.panels]
    lines = []
    for start in range(0, len(blocks), layout.panels_per_row):
        row_blocks = blocks[start : start + layout.panels_per_row]
        width = max(len(line) for block in row_blocks for line in block) + 3
        for index in range(max(map(len, row_blocks))):
            lines.append("".join((block[index:] or [""])[0].ljust(width) for block in row_blocks).rstrip())
    return lines


def _format_panel(panel: Panel, symbols: list[str]) -> list[str]:
    """symbols has each display index's action."""
    width = max(map(len, [*symbols, *panel.x_ticks]))
    tick_width = max(map(len, panel.y_ticks), default=0)
    lines = [panel.title] if panel.title else []
    for row, indices in enumerate(panel.cells.tolist()):
        line = f"{panel.y_ticks[row]:>{tick_width}}:" if panel.y_ticks else ""
        for column, index in enumerate(indices):
            letter = panel.letters[row][column] if panel.letters else "."
            separator = "|" if (row, column) in panel.walls else " " * bool(line)
            line += separator + (symbols[index] if letter in ".S" else letter).rjust(width)
        lines.append(line)
    if panel.x_ticks:
        lines.append(" " * (tick_width + 2) + " ".join(tick.rjust(width) for tick in panel.x_ticks))
    return lines
