"""A greedy policy and a Q-table as text for the terminal, and the Q-table as files."""

import csv
import sys
import textwrap
from itertools import batched, groupby, zip_longest
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction, compute_bin_centers, count_states, format_states
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.inference.policy import Policy
from qtorch.reporting.console import format_table
from qtorch.reporting.history import find_unlearned_states, select_ranked_states
from qtorch.reporting.layouts import PANELS_PER_ROW, Axis, Panel, StateLayout
from qtorch.storage.run_directory import escape_csv_cell, replace_atomically
from qtorch.types import EnvSpec

_ASCII_ARROWS = str.maketrans("←↓→↑", "<v>^")
_NO_ACTION = "."
_MAX_GRID_SIZE, _MAX_LINE_LENGTH, _MAX_RANGE_COUNT, _RANKED_STATE_COUNT = 60, 100, 60, 10
_PRINTED_ROW_COUNT, _PRINTED_ACTION_COUNT, _ROWS_PER_CHUNK = 64, 20, 2**16


def format_policy(layout: StateLayout, actions: Tensor, visits: Tensor | None = None) -> str:
    """actions, [C], is negative where no action is preferred. visits, [C], orders a list of states."""
    symbols, panel = layout.get_symbols(actions.numpy(), _NO_ACTION), layout.panels[0]
    if layout.kind == "ranking":
        rows = [
            [layout.format_state(state), symbols[state], "" if visits is None else f"{visits[state]:,.0f}"]
            for state in select_ranked_states(actions, visits, _RANKED_STATE_COUNT)
        ]
        header = ["state", "action", ""] if visits is None else ["most visited state", "action", "visits"]
        lines = format_table(header, rows).splitlines()
    elif layout.kind == "axis":
        lines = _format_ranges(panel.x_axis, symbols)
    elif max(shape := panel.cells.shape) > _MAX_GRID_SIZE:
        lines = [f"({shape[0]} by {shape[1]} cells are too many for a terminal; `qtorch show` draws them)"]
    else:
        lines = []
        for blocks in batched((_format_panel(each, symbols) for each in layout.panels), PANELS_PER_ROW):
            width = max(len(line) for block in blocks for line in block) + 3
            lines += ("".join(x.ljust(width) for x in row) for row in zip_longest(*blocks, fillvalue=""))
    if any(_NO_ACTION in line.replace("|", " ").split() for line in lines):
        lines.append(f"(a {_NO_ACTION} marks a state with no preferred action)")
    text = "\n".join(f"  {line}".rstrip() for line in lines)
    return text if "utf" in (sys.stdout.encoding or "utf").lower() else text.translate(_ASCII_ARROWS)


def _format_ranges(axis: Axis, symbols: np.ndarray) -> list[str]:
    """Merge neighboring states that have the same action, and wrap the two rows at the line length."""
    ranges = []
    for symbol, group in groupby(zip(axis.ticks, symbols, strict=True), lambda pair: pair[1]):
        first, *others = (tick for tick, _ in group)
        ranges.append((f"{first}..{others[-1]}" if others else first, symbol))
    lines, width = [], 2 + max(len(text) for entry in ranges for text in entry)
    for block in batched(ranges[:_MAX_RANGE_COUNT], max(1, _MAX_LINE_LENGTH // width)):
        states, actions = zip((axis.label, "action"), *block, strict=True)
        lines += format_table(states, [actions]).splitlines()
    omitted_count = len(ranges) - _MAX_RANGE_COUNT
    return lines + [f"... and {omitted_count:,} more ranges"] * (omitted_count > 0)


def _format_panel(panel: Panel, symbols: np.ndarray) -> list[str]:
    x_ticks, y_ticks, lines = panel.x_axis.ticks, panel.y_axis.ticks, [panel.title] * bool(panel.title)
    width, tick_width = max(map(len, [*symbols, *x_ticks])), max(map(len, y_ticks), default=0)
    for row, row_symbols in enumerate(symbols[panel.cells]):
        line = f"{y_ticks[row]:>{tick_width}}:" if y_ticks else ""
        for column, symbol in enumerate(row_symbols):
            line += ("|" if (row, column) in panel.walls else " " * bool(line)) + symbol.rjust(width)
        lines.append(line)
    return lines + [" " * (tick_width + 2) + " ".join(tick.rjust(width) for tick in x_ticks)] * bool(x_ticks)


def write_q_table(env_spec: EnvSpec, settings: Settings, policy: Policy, directory: Path) -> list[str]:
    """Return the table as text; nothing if the states are continuous and not binned, or too many."""
    space, header = env_spec.observations, ["state", *env_spec.action_labels]
    seen = None if policy.seen_states is None else policy.seen_states.get_observations()  # states 1 to K
    if not space.finite and not isinstance(policy.q_function, TabularQFunction):
        return []
    state_count = count_states(space, settings) if seen is None else len(seen) + 1
    if state_count * env_spec.actions.size > limits.TABLE_CELLS:
        return []
    states = torch.arange(state_count)
    observations = states if space.finite else compute_bin_centers(space, settings, states).float()
    values = policy.compute_masked_q_values(observations)

    def list_rows(indices: Tensor) -> zip:
        if seen is None:
            labels = format_states(space, settings, indices)
        else:
            labels = [" ".join(map(str, seen[index - 1])) if index else "other" for index in indices.tolist()]
        return zip(labels, *values[indices].T.tolist(), strict=True)

    with replace_atomically(directory / "q_table.npy") as path:
        np.save(path, values.numpy())
    # The values need no quoting, and nine digits restore a float32 exactly.
    row_format, csv_path = "%s" + ",%.9g" * values.shape[1] + "\r\n", directory / "q_table.csv"
    with replace_atomically(csv_path) as path, path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(map(escape_csv_cell, header))
        for chunk in states.split(_ROWS_PER_CHUNK):
            file.writelines(row_format % (escape_csv_cell(row[0]), *row[1:]) for row in list_rows(chunk))

    if values.shape[1] > _PRINTED_ACTION_COUNT:
        return [f"\nThe Q-table has {state_count:,} states and {values.shape[1]:,} actions; see q_table.csv."]
    if mdp := env_spec.mdp:
        states = mdp.state_observations[mdp.reachable].unique()
    if omitted_count := max(0, len(states) - _PRINTED_ROW_COUNT):  # those with learned values come first
        states = states[find_unlearned_states(values[states], settings.initial_q).argsort(stable=True)]
    rows = [
        [textwrap.shorten(label, 60), *(f"{value:.4g}".replace("-inf", "-") for value in row)]
        for label, *row in list_rows(states[:_PRINTED_ROW_COUNT])
    ]
    note = f"\n... and {omitted_count:,} more states, in q_table.csv" * bool(omitted_count)
    return ["", format_table(header, rows) + note]
