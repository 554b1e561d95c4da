"""A Q-table as files and as text."""

import csv
import textwrap
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction, compute_bin_centers, count_states, format_states
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.inference.policy import Policy
from qtorch.kernels.targets import mask_values
from qtorch.reporting.console import format_table
from qtorch.reporting.history import find_unlearned_states
from qtorch.storage.csv_file import escape_csv_cell
from qtorch.storage.run_directory import replace_atomically
from qtorch.types import EnvSpec

_PRINTED_ROW_COUNT, _PRINTED_ACTION_COUNT, _ROWS_PER_CHUNK = 64, 20, 2**16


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
    masks = None if policy.masks is None else policy.masks[states]
    values = mask_values(policy.batch_q_values(observations).float(), masks)

    def list_rows(indices: Tensor) -> zip:
        if seen is None:
            labels = format_states(space, settings, indices)
        else:
            labels = [" ".join(map(str, seen[index - 1])) if index else "other" for index in indices.tolist()]
        return zip(labels, *values[indices].T.tolist(), strict=True)

    with replace_atomically(directory / "q_table.npy") as path:
        np.save(path, values.numpy())
    with (
        replace_atomically(directory / "q_table.csv") as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerow(map(escape_csv_cell, header))
        # The cells are numbers, which need no quoting. Nine digits restore a float32 exactly.
        row_format = "%s" + ",%.9g" * values.shape[1] + "\r\n"
        file.writelines(
            row_format % (escape_csv_cell(row[0]), *row[1:])
            for chunk in states.split(_ROWS_PER_CHUNK)
            for row in list_rows(chunk)
        )

    if values.shape[1] > _PRINTED_ACTION_COUNT:
        return [
            "",
            f"The Q-table has {state_count:,} states and {values.shape[1]:,} actions; see q_table.csv.",
        ]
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
