"""A table's rows as a policy's inputs."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.envs.seen_states import SeenStates
from qtorch.errors import UsageError
from qtorch.logs.cells import CellParser
from qtorch.logs.column_roles import find_columns
from qtorch.logs.labels import LabelledObservations
from qtorch.logs.table import open_table
from qtorch.spaces import Actions, Observations


def list_state_columns(space: Observations) -> list[str]:
    """Return the names of a log's state columns or of a Dict's entries, or else `state`."""
    if isinstance(space, LabelledObservations):
        return list(dict.fromkeys(re.sub(r"\[\d+\]$", "", name) for name in space.names))
    paths = (space.source or space).paths
    return list(dict.fromkeys(path[0] if path and isinstance(path[0], str) else "state" for path in paths))


def read_states(
    data: Any, space: Observations, actions: Actions, seen_states: SeenStates | None
) -> tuple[Tensor, Tensor | None]:
    """Return the encoded states, [B] or [B, D], and the allowed actions, [B, A], if the table has them."""
    expected_names, space = list_state_columns(space), space.source or space
    table = open_table(data, expected_names)
    names, log_names = table.column_names, getattr(space, "names", ())
    found = [find_columns(name, names, allow_parts=name not in log_names) for name in expected_names]
    if not all(found):
        raise UsageError(f"{table.name} lacks the state's column {expected_names[found.index([])]!r}")
    mask_names = find_columns(getattr(actions, "mask_column", "allowed_actions"), names)
    mask_names = mask_names or find_columns("allowed_actions", names)
    cells = table.read_columns([name for each in (*found, mask_names) for name in each])
    columns = [cells[name] for each in (*found, mask_names) for name in each]
    if not len(columns[0].values):
        raise UsageError(f"{table.name} has no rows")
    parser = CellParser(table, np.arange(len(columns[0].values)))
    masks = torch.from_numpy(parser.parse_action_masks(columns.pop(), actions)) if mask_names else None
    columns = parser.parse_components(columns, getattr(space, "labels", [None] * len(space.low)))
    if isinstance(space, LabelledObservations):
        encoded, is_known = map(torch.from_numpy, space.encode_columns(columns))
    else:
        values = np.stack([np.where(column.labels is None, column.values, np.nan) for column in columns], 1)
        encoded, is_known = space.encode_batch(torch.from_numpy(values))
        if seen_states is not None and is_known.all():
            keys = (values + 0).astype(space.key_dtype)  # −0.0 + 0 is 0.0
            encoded = torch.tensor([seen_states.get_index(key.tobytes()) for key in keys])
    if rows := (~is_known).nonzero()[:, 0].tolist():
        state = ", ".join(f"{column.name}={column.get_cell(rows[0])!r}" for column in columns)
        raise UsageError(
            f"{table.locate_row(rows[0])}: unknown state {state:.200}; correct or remove the rows whose "
            f"state, label or missing value did not occur in training ({len(rows):,} in all)"
        )
    return encoded if encoded.is_floating_point() else encoded.long(), masks
