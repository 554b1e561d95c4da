"""A policy as an ONNX model: one traceable module, from raw observations to raw actions."""

import io
import json
import logging
import warnings
from contextlib import redirect_stderr
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.inference.policy import Policy
from qtorch.logs.labels import LabelledObservations

_OPSET_VERSION = 18
_MISSING_KEY = -3e38  # stands for NaN in a search, since it is below every value of a log


def _is_fed_by_index(labels: Any) -> bool:
    return any(isinstance(label, str) or abs(label or 0) >= 2**63 for label in labels or ())


def find_rows(table: np.ndarray, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index in `table`, [K, D], of each of `queries`, [B, D], and whether it is there; both [B].

    This is an unrolled binary search, since ONNX has no search operator.
    """
    rows, order = map(torch.from_numpy, np.unique(table, axis=0, return_index=True))
    position = torch.zeros_like(queries[:, 0], dtype=torch.int64)
    for bit in reversed(range((len(table) - 1).bit_length())):
        candidate = (position + 2**bit).clamp(max=len(table) - 1)
        column = (rows[candidate] != queries).float().argmax(1, keepdim=True)  # the first that differs
        position = candidate.where((rows[candidate] <= queries).gather(1, column)[:, 0], position)
    return order[position], (rows[position] == queries).all(1)


class PolicyGraph(torch.nn.Module):
    """From `observation` and `action_mask` to `action` and `q_values`. `metadata` describes them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy, space, shape = policy, policy.raw_space, policy.raw_space.shape
        labels = [np.asarray(policy.actions.decode(x), object).tolist() for x in range(policy.actions.size)]
        are_integers = all(isinstance(x, int) and abs(x) < 2**63 for x in np.array(labels, object).flat)
        self._action_values = torch.tensor(np.array(labels if are_integers else range(len(labels)), np.int64))
        self.metadata: dict[str, Any] = {"action_labels": labels}
        self.metadata["action_encoding"] = "value" if are_integers else "index"
        self._is_scalar = (
            len(space.low) == 1 and space.is_integer and (space.finite or policy.observations.finite)
        )
        self._missing_values: Tensor | None = None  # what replaces NaN in each column, [D]
        rows = None if policy.seen_states is None else policy.seen_states.get_observations()
        if isinstance(space, LabelledObservations):
            shape, rows = space.raw_shape or [1], self._describe_labels(space)
        elif len(space.paths) > 1:
            self.metadata["observation_paths"] = space.paths
        self._rows = None if rows is None else rows.astype("i8" if self._is_scalar else "f4")
        if self._rows is not None and len(np.unique(self._rows, axis=0)) < len(self._rows):
            raise UsageError("some states are equal in float32, the graph's input; use --out policy.csv")
        observation = torch.zeros(2, dtype=torch.int64) if self._is_scalar else torch.zeros(2, *shape)
        self.examples = {"observation": observation, "action_mask": torch.ones(2, len(labels)).bool()}
        if policy.memory is not None:  # the summary, then 1 + the previous action; zeros start an episode
            self.examples["state"] = torch.zeros(2, len(policy.observations.low) + 1)

    def _describe_labels(self, space: LabelledObservations) -> np.ndarray | None:
        """Return the input for each state, [S, D], if they are finite."""
        texts = {name: x for name, x in zip(space.names, space.labels, strict=True) if _is_fed_by_index(x)}
        self.metadata |= {"state_columns": space.names, "state_labels": texts}
        inputs, missing_values = [], []
        for name, labels in zip(space.names, space.labels, strict=True):
            numbers = [_MISSING_KEY if label is None else label for label in labels or ()]
            inputs.append(np.arange(len(numbers)) if name in texts else np.array(numbers))
            missing_values.append(inputs[-1][-1] if None in (labels or ()) else np.nan)  # None sorts last
        self._is_scalar = space.finite and len(inputs) == 1 and inputs[0].dtype.kind != "f"
        self._missing_values = None if self._is_scalar else torch.tensor(missing_values, dtype=torch.float32)
        if space.states is None:
            return None
        return np.stack([x[codes] for x, codes in zip(inputs, space.states, strict=True)], 1)

    def forward(self, observation: Tensor, action_mask: Tensor, state: Any = None) -> tuple[Tensor, ...]:
        values = observation[:, None] if self._is_scalar else observation.flatten(1)
        if self._missing_values is not None:
            values = torch.where(values.isnan(), self._missing_values, values)
        rows, space = self._rows, self._policy.raw_space
        encoded, is_valid = space.encode_batch(values) if rows is None else find_rows(rows, values)
        if self._policy.seen_states is not None:
            encoded, is_valid = torch.where(is_valid, encoded + 1, 0), torch.ones_like(is_valid)
        if self._policy.memory is not None:
            encoded = self._policy.memory.advance(state[:, :-1], state[:, -1].long() - 1, encoded)
        q = self._policy.q_function(encoded[None])[0].float()
        action_mask = action_mask & is_valid[:, None]  # also broadcasts the default, [1, A]
        action = self._policy.select_actions(q, encoded, action_mask)
        # ONNX has no assertion. An index that is out of bounds makes the runtime raise an error instead.
        value = self._action_values[torch.where(action_mask.any(1), action, self._policy.actions.size)]
        return (value, q) if state is None else (value, q, torch.cat([encoded, action[:, None] + 1.0], 1))


def convert_to_onnx(policy: Policy) -> bytes:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UsageError("an .onnx file needs the `onnx` extra; install it, or pip install onnx onnxscript")
    graph, disabled_level = PolicyGraph(policy).eval(), logging.root.manager.disable
    try:  # the exporter warns about its own internals, and prints a partial graph when it fails
        logging.disable(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), torch.no_grad():
            shapes = ({0: torch.export.Dim("B")},) * len(graph.examples)
            examples = tuple(graph.examples.values())
            program = torch.onnx.export(
                torch.export.export(graph, examples, dynamic_shapes=shapes, strict=False),
                dynamic_shapes=shapes,
                input_names=list(graph.examples),
                output_names=["action", "q_values", "next_state"][: len(graph.examples)],
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except Exception as error:  # a custom network or agent may raise anything while it is traced
        cause = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise UsageError(
            f"cannot convert this policy to ONNX ({cause}); its Q-function must use only torch operators, "
            "and must not branch on a tensor's values"
        ) from error
    finally:
        logging.disable(disabled_level)
    assert program is not None
    model, size = program.model_proto, policy.actions.size
    # An input that has an initializer is optional. This one has one row, which is broadcast.
    mask_type = model.graph.input[1].type.tensor_type
    mask_type.shape.dim[0].dim_param = "B_or_1"
    model.graph.initializer.add(
        name="action_mask", data_type=mask_type.elem_type, dims=[1, size], int32_data=[1] * size
    )
    for part in (model.graph, *model.graph.node):  # stack traces, with this machine's paths
        del part.metadata_props[:]
    if policy.seen_states is None and policy.wrapper_state:
        graph.metadata["wrapper_state"] = {name: x[0].tolist() for name, x in policy.wrapper_state.items()}
    for key, value in graph.metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    return model.SerializeToString()
