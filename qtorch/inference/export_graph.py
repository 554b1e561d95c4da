"""A policy as one traceable module, from raw observations to raw actions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.inference.policy import Policy
from qtorch.kernels.exploration import select_greedy_action
from qtorch.logs.labels import LabelledActions, LabelledObservations


def _are_integers(labels: Any) -> bool:
    return all(isinstance(label, int) and abs(label) < 2**63 for label in labels)


def _is_fed_by_index(labels: list[Any] | None) -> bool:
    return labels is not None and any(isinstance(label, str) or abs(label) >= 2**63 for label in labels)


class RowLookup:
    """Finds rows in a fixed table by an unrolled binary search, since ONNX has no search operator."""

    def __init__(self, rows: np.ndarray) -> None:
        """rows: [K, D]."""
        sorted_rows, order = np.unique(rows, axis=0, return_index=True)
        if len(order) < len(rows):
            raise UsageError(
                "some of this run's states are equal in float32, the graph's input; use --out policy.csv"
            )
        self._rows, self._order = torch.from_numpy(sorted_rows), torch.from_numpy(order)

    def __call__(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, D] to each query's index, and whether it was found, both [B]."""
        last = len(self._rows) - 1
        position = torch.zeros_like(queries[:, 0], dtype=torch.int64)
        for bit in reversed(range(last.bit_length())):
            candidate = (position + 2**bit).clamp(max=last)
            rows = self._rows[candidate]
            first_difference = (rows != queries).float().argmax(1, keepdim=True)
            is_before = (rows.gather(1, first_difference) <= queries.gather(1, first_difference))[:, 0]
            position = torch.where(is_before, candidate, position)
        return self._order[position], (self._rows[position] == queries).all(1)


class PolicyGraph(torch.nn.Module):
    """From `observation` to `action` and `q_values`. `metadata` has what a caller needs to interpret them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._lookup: RowLookup | None = None
        self._space = space = policy.observations.source or policy.observations
        self.metadata: dict[str, Any] = {}
        self.is_scalar = (
            len(space.low) == 1 and space.is_integer and (space.finite or policy.observations.finite)
        )
        self._shape = space.shape
        if policy.seen_states is not None:
            self._create_lookup(policy.seen_states.get_observations())
        elif isinstance(space, LabelledObservations):
            self._describe_labels(space)
        elif len(space.paths) > 1:
            self.metadata["observation_paths"] = space.paths
        self._action_values = self._list_action_values()

    def _create_lookup(self, rows: np.ndarray) -> None:
        self._lookup = RowLookup(rows.astype(np.int64 if self.is_scalar else np.float32))

    def _describe_labels(self, space: LabelledObservations) -> None:
        self._shape = space.raw_shape or [1]
        self.metadata["state_columns"] = space.names
        self.metadata["state_labels"] = {
            name: labels
            for name, labels in zip(space.names, space.labels, strict=True)
            if _is_fed_by_index(labels)
        }
        if space.states is not None:
            columns = [
                np.array(codes) if _is_fed_by_index(labels) else np.array(labels)[codes]
                for labels, codes in zip(space.labels, space.states, strict=True)
            ]
            self.is_scalar = len(columns) == 1 and columns[0].dtype.kind != "f"
            self._create_lookup(np.stack(columns, 1))

    def _list_action_values(self) -> Tensor:
        actions = self._policy.actions
        values = [actions.decode(index) for index in range(actions.size)]
        self.metadata["action_labels"] = [np.asarray(value, object).tolist() for value in values]
        is_index = isinstance(actions, LabelledActions) and not _are_integers(
            np.array(values, object).ravel()
        )
        self.metadata["action_encoding"] = "index" if is_index else "value"
        return torch.arange(actions.size) if is_index else torch.from_numpy(np.array(values, np.int64))

    def create_example(self) -> Tensor:
        """Return an input of the right type and shape; tracing does not read its values."""
        return torch.zeros(2, dtype=torch.int64) if self.is_scalar else torch.zeros(2, *self._shape)

    def _encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From [B, D] to observations as agents see them, and whether each is valid, [B]."""
        space = self._space
        if self._lookup is not None:
            index, is_found = self._lookup(values)
            if self._policy.seen_states is None:
                return index, is_found
            return torch.where(is_found, index + 1, 0), torch.ones_like(is_found)
        if space.finite:
            digits = values.long() - torch.tensor([int(low) for low in space.low])
            strides = torch.tensor([math.prod(space.levels[axis + 1 :]) for axis in range(len(space.levels))])
            is_valid = (digits >= 0) & (digits < torch.tensor(space.levels)) & (values.long() == values)
            return (digits * strides).sum(1), is_valid.all(1)
        limit = torch.finfo(torch.float32).max
        bounds = np.where(space.discrete, [space.low, space.high], [[-limit], [limit]])
        low, high = torch.tensor(bounds, dtype=torch.float32)
        return values, ((values >= low) & (values <= high)).all(1)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        policy = self._policy
        encoded, is_valid = self._encode(observation[:, None] if self.is_scalar else observation.flatten(1))
        q = policy.q_function(encoded[None])[0].float()
        action = select_greedy_action(q, None if policy.masks is None else policy.masks[encoded])
        # ONNX has no assertion. An index that is out of bounds makes the runtime raise an error instead.
        return self._action_values[torch.where(is_valid, action, policy.actions.size)], q
