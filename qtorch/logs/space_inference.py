"""From a log's columns to its spaces. States are finite if they recur, and vectors otherwise."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most
from qtorch.logs.cells import MAX_CATEGORY_COUNT
from qtorch.logs.labels import (
    Label,
    LabelledActions,
    LabelledObservations,
    convert_to_labels,
    list_distinct_rows,
)
from qtorch.logs.table import Column, factorize

_MIN_ROWS_PER_STATE = 2
_SAMPLE_SIZE = 100_000


def _is_continuous(column: Column, prefer_finite: bool) -> bool:
    """Return whether a column has fractions that are too many, or recur too rarely, to be labels."""
    values = column.values
    if column.labels is not None or values.dtype.kind != "f" or not (np.floor(values) < values).any():
        return False
    sample = values[~np.isnan(values)][:: len(values) // _SAMPLE_SIZE + 1]
    distinct_count = len(np.unique(sample.astype(np.float32)))
    is_rare = not prefer_finite and _MIN_ROWS_PER_STATE * distinct_count > len(sample)
    return distinct_count > MAX_CATEGORY_COUNT or is_rare


def _index_cells(cells: Sequence[Label]) -> tuple[np.ndarray, list[Label]]:
    return convert_to_labels(Column("", np.arange(len(cells)), list(cells)))


def infer_actions(columns: Sequence[Column]) -> tuple[LabelledActions, np.ndarray]:
    """Return the space, and each row's action index, [N]."""
    for column in columns:
        if _is_continuous(column, prefer_finite=True):
            raise UsageError(
                f"Q-learning needs discrete actions, but {column.name} has "
                f"{len(factorize(column.values)[0]):,} distinct values; round them to a few levels"
            )
    indices, rows = list_distinct_rows(columns)
    require_at_most("the number of discrete actions", len(rows), limits.ACTIONS, "round them to a few levels")
    return LabelledActions([0], [len(rows)], [], labels=[list(x) if x[1:] else x[0] for x in rows]), indices


def infer_observations(
    states: Sequence[Column], successors: Sequence[Column], shape: list[int], prefer_finite: bool
) -> tuple[LabelledObservations, np.ndarray]:
    """Return the space, and the encoded states, [N] or [N, D]."""
    create_space = partial(LabelledObservations, [[]], names=[x.name for x in states], raw_shape=shape)
    if not any(_is_continuous(column, prefer_finite) for column in states):
        is_numeric = [column.labels is None for column in states]
        indices, rows = list_distinct_rows(states)
        codes, labels = zip(*map(_index_cells, zip(*rows, strict=True)), strict=True)
        has_measurement = any(
            x and len(y) > MAX_CATEGORY_COUNT for x, y in zip(is_numeric, labels, strict=True)
        )
        if prefer_finite or not has_measurement or _MIN_ROWS_PER_STATE * len(rows) <= len(indices):
            columns = [each.tolist() for each in codes]
            space = create_space(
                [0], [len(rows) - 1], [True], dtype="int64", labels=list(labels), states=columns
            )
            return space, indices
    # A text column becomes its label's index, and a missing cell is one of its labels.
    text_labels: list[Any] = []
    bounds, imputations = [], []
    for index, pair in enumerate(zip(states, successors or states, strict=True)):
        if pair[0].labels is None:
            values = np.concatenate(
                [column.values for column in pair if column.labels is None], dtype=np.float32
            )
            imputations += [(index, float(np.nanmedian(values)))] if np.isnan(values).any() else []
            bounds.append((float(np.nanmin(values)), float(np.nanmax(values)), False))
            text_labels.append(None)
        else:
            text_labels.append(_index_cells([*pair[0].labels, *(pair[1].labels or ())])[1])
            bounds.append((0.0, len(text_labels[-1]) - 1.0, True))
    low, high, discrete = map(list, zip(*bounds, *[(0.0, 1.0, True)] * len(imputations), strict=True))
    vector_shape = [] if imputations else shape
    space = create_space(
        low, high, discrete, vector_shape, labels=text_labels, states=None, imputations=imputations
    )
    return space, space.encode_columns(states)[0]
