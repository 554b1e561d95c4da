"""A Q-table as files and as text."""

import csv
import io
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction, count_states, format_states, get_bins
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.inference.policy import Policy
from qtorch.kernels.discretizer import create_discretizer
from qtorch.kernels.targets import mask_values
from qtorch.reporting.console import format_table
from qtorch.reporting.history import find_unlearned_states
from qtorch.storage.run_directory import replace_atomically
from qtorch.types import EnvSpec

_PRINTED_ROW_COUNT = 64
_PRINTED_ACTION_COUNT = 20
_ROWS_PER_CHUNK = 2**16


class QTable(NamedTuple):
    values: Tensor  # [S, A]; −inf for a masked action, so that the argmax is always allowed
    action_labels: Sequence[str]
    format_states: Callable[[Tensor], list[str]]  # from state indices, [B]


def create_q_table(env_spec: EnvSpec, settings: Settings, policy: Policy) -> QTable | None:
    """Return None if the states cannot be listed: they are continuous and not binned, or too many."""
    space = env_spec.observations
    if policy.seen_states is not None:
        return _create_seen_state_table(env_spec, policy, policy.seen_states.get_observations())
    if not space.finite and not isinstance(policy.q_function, TabularQFunction):
        return None
    state_count = count_states(space, settings)
    if state_count * env_spec.actions.size > limits.TABLE_CELLS:
        return None
    states = torch.arange(state_count)
    observations = (
        states if space.finite else create_discretizer(*get_bins(space, settings)).get_centers(states)
    )
    values = mask_values(policy.batch_q_values(observations).float(), policy.masks)
    return QTable(values, env_spec.action_labels, lambda indices: format_states(space, settings, indices))


def _create_seen_state_table(env_spec: EnvSpec, policy: Policy, observations: np.ndarray) -> QTable:
    """observations: [K, D], those of states 1 to K."""

    def format_observations(indices: Tensor) -> list[str]:
        return [
            " ".join(map(str, observations[index - 1].tolist())) if index else "other"
            for index in indices.tolist()
        ]

    states = torch.arange(len(observations) + 1)
    values = mask_values(
        policy.batch_q_values(states), None if policy.masks is None else policy.masks[states]
    )
    return QTable(values, env_spec.action_labels, format_observations)


def write_q_table(table: QTable, directory: Path) -> None:
    with replace_atomically(directory / "q_table.npy") as path:
        np.save(path, table.values.numpy())
    header = io.StringIO()
    csv.writer(header).writerow(["state", *table.action_labels])
    # The cells are numbers, which need no quoting. Nine digits restore a float32 exactly.
    row_format = "%s" + ",%.9g" * len(table.action_labels) + "\r\n"
    with (
        replace_atomically(directory / "q_table.csv") as path,
        path.open("w", encoding="utf-8", newline="") as file,
    ):
        file.write(header.getvalue())
        for states in torch.arange(len(table.values)).split(_ROWS_PER_CHUNK):
            rows = zip(table.format_states(states), *table.values[states].T.tolist(), strict=True)
            file.write("".join([row_format % row for row in rows]))


def format_q_table(table: QTable, env_spec: EnvSpec, initial_q: float) -> str:
    """Format the reachable states. If there are too many, those with learned values come first."""
    mdp, values = env_spec.mdp, table.values
    if len(table.action_labels) > _PRINTED_ACTION_COUNT:
        return f"The Q-table has {len(values):,} states and {values.shape[1]:,} actions; see q_table.csv."
    states = torch.arange(len(values)) if mdp is None else mdp.state_observations[mdp.reachable].unique()
    omitted_count = max(0, len(states) - _PRINTED_ROW_COUNT)
    if omitted_count:
        is_unchanged = find_unlearned_states(values[states], initial_q)
        states = torch.cat([states[~is_unchanged], states[is_unchanged]])[:_PRINTED_ROW_COUNT]
    rows = [
        [
            textwrap.shorten(label, 60, placeholder=" ..."),
            *("-" if value == -np.inf else f"{value:.4g}" for value in row),
        ]
        for label, row in zip(table.format_states(states), values[states].tolist(), strict=True)
    ]
    note = f"\n... and {omitted_count:,} more states, in q_table.csv" if omitted_count else ""
    return format_table(["state", *table.action_labels], rows) + note
