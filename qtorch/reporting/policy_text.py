"""A greedy policy as text for the terminal."""

import sys
from itertools import batched, groupby, zip_longest

from torch import Tensor

from qtorch.reporting.console import format_table
from qtorch.reporting.history import select_ranked_states
from qtorch.reporting.layouts import PANELS_PER_ROW, Panel, StateLayout

_ASCII_ARROWS = str.maketrans("←↓→↑", "<v>^")
_NO_ACTION = "."
_MAX_GRID_SIZE, _MAX_LINE_LENGTH, _MAX_RANGE_COUNT, _RANKED_STATE_COUNT = 60, 100, 60, 10


def format_policy(layout: StateLayout, actions: Tensor, visits: Tensor | None = None) -> str:
    """actions, [C], is negative where no action is preferred. visits, [C], orders a list of states."""
    labels = [*layout.symbols, _NO_ACTION]
    symbols, shape = [labels[action] for action in actions.tolist()], layout.panels[0].cells.shape
    if layout.kind == "ranking":
        rows = [
            [layout.format_state(state), symbols[state], "" if visits is None else f"{visits[state]:,.0f}"]
            for state in select_ranked_states(actions, visits, _RANKED_STATE_COUNT)
        ]
        header = ["state", "action", ""] if visits is None else ["most visited state", "action", "visits"]
        lines = format_table(header, rows).splitlines()
    elif layout.kind == "axis":
        lines = _format_ranges(layout, symbols)
    elif max(shape) > _MAX_GRID_SIZE:
        lines = [f"({shape[0]} by {shape[1]} cells are too many for a terminal; `qtorch show` draws them)"]
    else:
        lines = []
        for blocks in batched((_format_panel(panel, symbols) for panel in layout.panels), PANELS_PER_ROW):
            width = max(len(line) for block in blocks for line in block) + 3
            lines += [
                "".join(part.ljust(width) for part in row) for row in zip_longest(*blocks, fillvalue="")
            ]
    if any(_NO_ACTION in line.replace("|", " ").split() for line in lines):
        lines.append(f"(a {_NO_ACTION} marks a state with no preferred action)")
    text = "\n".join(f"  {line}".rstrip() for line in lines)
    return text if "utf" in (sys.stdout.encoding or "utf").lower() else text.translate(_ASCII_ARROWS)


def _format_ranges(layout: StateLayout, symbols: list[str]) -> list[str]:
    """Merge neighboring states that have the same action, and wrap the two rows at the line length."""
    ranges = []
    for symbol, group in groupby(zip(layout.panels[0].x_ticks, symbols, strict=True), lambda pair: pair[1]):
        first, *others = (tick for tick, _ in group)
        ranges.append((f"{first}..{others[-1]}" if others else first, symbol))
    lines, width = [], 2 + max(len(text) for entry in ranges for text in entry)
    for block in batched(ranges[:_MAX_RANGE_COUNT], max(1, _MAX_LINE_LENGTH // width)):
        states, actions = zip((layout.x_label, "action"), *block, strict=True)
        lines += format_table(states, [actions]).splitlines()
    omitted_count = len(ranges) - _MAX_RANGE_COUNT
    return lines + [f"... and {omitted_count:,} more ranges"] * (omitted_count > 0)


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
