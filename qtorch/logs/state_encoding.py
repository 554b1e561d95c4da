"""From a log's state columns to a space: finite if its states recur, and a vector otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qtorch.errors import UsageError
from qtorch.logs.cells import MAX_CATEGORY_COUNT, convert_to_labels
from qtorch.logs.labels import LabelledObservations
from qtorch.logs.table import Column, factorize

_MIN_ROWS_PER_STATE = 2
_SAMPLE_SIZE = 100_000


def is_continuous(column: Column, prefer_finite: bool) -> bool:
    """Return whether a column has fractions that are too many, or recur too rarely, to be labels."""
    values = column.values
    if column.labels is not None or values.dtype.kind != "f" or (values == np.rint(values)).all():
        return False
    sample = values[:: len(values) // _SAMPLE_SIZE + 1]
    distinct_count = len(np.unique(sample.astype(np.float32)))
    is_rare = not prefer_finite and _MIN_ROWS_PER_STATE * distinct_count > len(sample)
    return distinct_count > MAX_CATEGORY_COUNT or is_rare


def combine_columns(columns: Sequence[Column]) -> tuple[np.ndarray, list[list[int]]]:
    """Index the K distinct rows of labelled columns. Return the indices, [N], and their labels', [D][K]."""
    indices = columns[0].values
    if len(columns) == 1:
        return indices, [list(range(len(columns[0].labels or ())))]
    for column in columns[1:]:
        indices = factorize(indices.astype(np.int64) * len(column.labels or ()) + column.values)[1]
    examples = np.empty(indices.max() + 1, np.int64)
    examples[indices] = np.arange(len(indices))
    return indices, [column.values[examples].tolist() for column in columns]


def _concatenate_columns(first: Column, second: Column) -> Column:
    if not len(second.values):
        return first
    if first.labels is None and second.labels is None:
        return Column(first.name, np.concatenate([first.values, second.values]))
    first, second = convert_to_labels(first), convert_to_labels(second)
    first_labels, second_labels = first.labels or [], second.labels or []
    labels = first_labels + second_labels
    # In a CSV file, one of the two may have only numbers while the other has the same ones among text.
    if any(all(isinstance(label, str) for label in each) for each in (first_labels, second_labels)):
        labels = list(map(str, labels))
    return Column(first.name, np.concatenate([first.values, second.values + len(first_labels)]), labels)


def encode_states(
    states: Sequence[Column], successors: Sequence[Column], shape: list[int], prefer_finite: bool
) -> tuple[LabelledObservations, np.ndarray, np.ndarray]:
    """Return the space, the encoded states and the encoded successors."""
    row_count, names = len(states[0].values), [column.name for column in states]
    if not len(successors[0].values):
        successors = [Column(name, np.empty(0)) for name in names]
    if len(states) != len(successors):
        raise UsageError(f"state has {len(states)} values in each row, but next_state has {len(successors)}")
    columns = list(map(_concatenate_columns, states, successors))
    if not any(is_continuous(column, prefer_finite) for column in states):
        labelled = list(map(convert_to_labels, columns))
        indices, codes = combine_columns(labelled)
        has_action = np.zeros(len(codes[0]), bool)
        has_action[indices[:row_count]] = True
        state_count = int(has_action.sum())
        has_measurement = any(
            column.labels is None and len(each.labels or ()) > MAX_CATEGORY_COUNT
            for column, each in zip(columns, labelled, strict=True)
        )
        is_sparse = len(columns) > 1 and has_measurement and _MIN_ROWS_PER_STATE * state_count > row_count
        if prefer_finite or not is_sparse:
            indices = np.where(has_action, has_action.cumsum() - 1, state_count).astype(np.int32)[indices]
            used = [factorize(np.array(each)[has_action]) for each in codes]
            labels: Any = [
                [(x.labels or [])[i] for i in kept] for x, (kept, _) in zip(labelled, used, strict=True)
            ]
            space = LabelledObservations(
                [[]], [0], [state_count - 1], [True], dtype="int64", names=names, raw_shape=shape,
                labels=labels, states=[each.tolist() for _, each in used],
            )  # fmt: skip
            return space, indices[:row_count], indices[row_count:]
    space, vectors = _encode_vectors(columns, shape)
    return space, vectors[:row_count], vectors[row_count:]


def _encode_vectors(columns: Sequence[Column], shape: list[int]) -> tuple[LabelledObservations, np.ndarray]:
    """A text column becomes its label's index. The bounds of the others are those of the log."""
    columns = [column if column.labels is None else convert_to_labels(column) for column in columns]
    vectors = np.stack([column.values.astype(np.float32) for column in columns], 1)
    space = LabelledObservations(
        [[]], vectors.min(0).tolist(), vectors.max(0).tolist(), [x.labels is not None for x in columns],
        shape, names=[x.name for x in columns], labels=[x.labels for x in columns], states=None,
        raw_shape=shape,
    )  # fmt: skip
    return space, vectors
