"""A finite policy as a table: each state with its action and its Q-values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most
from qtorch.inference.policy import Policy
from qtorch.logs.labels import LabelledObservations
from qtorch.spaces import Observations

_ROWS_PER_CHUNK = 2**12


def join_values(value: Any) -> Any:
    """Several values share one cell, with spaces between them."""
    values = np.asarray(value, object).ravel().tolist()
    return values[0] if len(values) == 1 else " ".join(map(str, values))


def decode_states(space: Observations, states: np.ndarray) -> np.ndarray:
    """From the indices of a finite space's states, [B], to their values, [B, D]."""
    return np.stack(np.unravel_index(states, space.levels), 1) + np.array(space.low, np.int64)


def list_policy_rows(policy: Policy) -> Iterator[list[Any]]:
    """Yield a header, then a row for each state. The Q-value of an action that is masked there is −inf."""
    space = policy.observations
    if not space.finite:
        raise UsageError("a .csv lists every state, and this run's are continuous; use --out policy.onnx")
    seen = None if policy.seen_states is None else policy.seen_states.get_observations()
    state_count = space.size if seen is None else len(seen) + 1
    cell_count = state_count * policy.actions.size
    require_at_most("the Q-values in the .csv", cell_count, limits.TABLE_CELLS, "use --out policy.onnx")
    names = space.names if isinstance(space, LabelledObservations) and len(space.names) > 1 else ["state"]
    labels = [join_values(policy.actions.decode(action)) for action in range(policy.actions.size)]
    yield [*names, "action", *(f"q_{label}" for label in labels)]
    for states in torch.arange(state_count).split(_ROWS_PER_CHUNK):
        if isinstance(space, LabelledObservations):
            rows = list(map(space.get_state_labels, states.tolist()))
        elif seen is None:
            rows = [[join_values(values)] for values in decode_states(space, states.numpy())]
        else:  # row 0 is for all the observations that have no row of their own
            rows = [[join_values(seen[state - 1]) if state else "other"] for state in states.tolist()]
        for cells, q in zip(rows, policy.compute_masked_q_values(states).numpy(), strict=True):
            yield [*cells, labels[q.argmax()], *q]
