"""Spaces whose states and actions are a log's own labels. States are finite if they recur."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.errors import UsageError, require_at_most
from qtorch.logs.table import Column, convert_cell, factorize
from qtorch.spaces import Actions, Observations

type Label = bool | int | float | str | None  # None is a missing value
MAX_CATEGORY_COUNT = 64  # a column with more distinct fractions than this is a measurement
_MIN_ROWS_PER_STATE = 2
_SAMPLE_SIZE, _MAX_FLOAT32 = 100_000, 3.4e38
_MISSING_MARKERS = re.compile(r"n/?a|nan|null|none|[-?]|#.*[!?a]", re.IGNORECASE)


def is_missing(cell: Any) -> bool:
    """Return whether a cell is empty, or is text such as `NA` that stands for an absent number."""
    return cell is None or (isinstance(cell, str) and bool(_MISSING_MARKERS.fullmatch(cell)))


def split_vector_text(text: str) -> list[str]:
    """Return the items of `[0.1, 2]`, `[ 0.1  2. ]` or `(14, 10, False)`. Any other text has none."""
    is_vector = text[:1] + text[-1:] in ("[]", "()")
    return re.findall(r"[^\s,\[\]()]+", re.sub(r"np\.\w+", "", text)) if is_vector else []


def _compute_label_key(label: Any) -> Any:
    """Fractions match at float32 precision, so that 0.1 + 0.2 and np.float32(0.3) both select 0.3."""
    return float(np.float32(label)) if isinstance(label, float) and label % 1 else label


def _sort_labels(cells: Sequence[Any]) -> list[Label]:
    """Return the distinct labels: numbers, then text, then None."""
    labels = {_compute_label_key(label): label for label in cells}.values()
    return sorted(labels, key=lambda label: (label is None, isinstance(label, str), label))


def convert_to_labels(column: Column) -> tuple[np.ndarray, list[Label]]:
    """Return each cell's index, [N], among the sorted distinct labels."""
    cells, indices = column.labels, column.values
    if cells is None:
        distinct, indices = factorize(column.values)
        cells = list(map(convert_cell, distinct.tolist()))
    if (labels := _sort_labels(cells)) != cells:
        indices = np.array(list(map(LabelIndex(labels).find, cells)), np.int32)[indices]
    return indices, labels


def _index_distinct_rows(columns: Sequence[Column]) -> tuple[np.ndarray, list[list[int]], list[Any]]:
    """Return each row's index, [N], among the K sorted distinct rows; their codes, [D][K]; and the labels."""
    codes, labels = zip(*map(convert_to_labels, columns), strict=True)
    indices = codes[0]
    for column_codes, column_labels in zip(codes[1:], labels[1:], strict=True):
        indices = factorize(indices.astype(np.int64) * len(column_labels) + column_codes)[1]
    examples = np.empty(indices.max(initial=-1) + 1, np.int32)
    examples[indices] = np.arange(len(indices), dtype=np.int32)
    return indices, [each[examples].tolist() for each in codes], list(labels)


def _decode_rows(codes: Sequence[Sequence[int]], labels: Sequence[Any]) -> list[tuple[Label, ...]]:
    """From [D][K] indices into each column's labels to [K][D] labels."""
    return list(zip(*(map(x.__getitem__, each) for x, each in zip(labels, codes, strict=True)), strict=True))


class LabelIndex:
    """Finds a label's index. If that is unambiguous, the text "7" finds the number 7, and 7 finds "007"."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._indices = {_compute_label_key(label): index for index, label in enumerate(labels)}
        self.numbers: dict[float, int | None] = {}  # the index of the only label that spells each
        for index, label in enumerate(labels):
            with suppress(TypeError, ValueError):
                self.numbers[float(label)] = None if float(label) in self.numbers else index

    def find(self, label: Any) -> int | None:
        if (index := self._indices.get(_compute_label_key(label))) is not None or label is None:
            return index
        if not isinstance(label, str):
            return self._indices.get(str(label), self.numbers.get(label))
        with suppress(ValueError):
            text = {"true": "1", "false": "0"}.get(label.lower(), label.replace(",", "."))
            number = None if is_missing(label) else int(text) if text.isdigit() else float(text)
            return self._indices.get(_compute_label_key(number))
        return None


def find_similar_labels(labels: Sequence[Any]) -> tuple[str, str] | None:
    """Return two texts that differ only in case, spacing, Unicode form or a final period."""
    texts: dict[str, str] = {}
    for label in labels:
        if isinstance(label, str) and len(label) > 1:
            key = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
            if texts.setdefault(key, label) != label:
                return texts[key], label
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelledObservations(Observations):
    """A state has a value for each of `names`. A finite space has only the combinations in `states`."""

    names: list[str]
    labels: list[list[Label] | None]  # for each of the D columns; None for a continuous one
    states: list[list[int]] | None  # [D][S]: each state's indices into `labels`; None if it is not finite
    raw_shape: list[int]  # of one state as it was logged: empty for a single value
    # The index and the imputed value of each of the M continuous columns that had missing cells in the log.
    imputations: list[tuple[int, float]] = field(default_factory=list)

    @cached_property
    def _label_indices(self) -> list[LabelIndex | None]:
        return [None if labels is None else LabelIndex(labels) for labels in self.labels]

    @cached_property
    def _state_indices(self) -> dict[tuple, int]:
        return {codes: index for index, codes in enumerate(zip(*self.states or (), strict=True))}

    def get_state_labels(self, state: int) -> list[Label]:
        columns = zip(self.labels, self.states or (), strict=True)
        return [labels[codes[state]] for labels, codes in columns if labels]

    def encode_batch(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From continuous states, [B, D], to [B, D + M]: impute missing values, and append their flags."""
        if fill_values := dict(self.imputations):
            filled = torch.tensor([fill_values.get(index, np.nan) for index in range(len(self.names))])
            flags = values.isnan().float()[:, list(fill_values)]
            values = torch.cat([torch.where(values.isnan(), filled, values), flags], 1)
        return super().encode_batch(values)

    def _encode_cell(self, column_index: int, cell: Any) -> float:
        """Return a label's index or a continuous value: NaN if that is missing, and infinity if invalid."""
        if (label_index := self._label_indices[column_index]) is not None:
            return np.inf if (code := label_index.find(cell)) is None else code
        with suppress(TypeError, ValueError):
            return np.nan if is_missing(cell) else float(cell)
        return np.inf

    def find_state(self, values: Sequence[Any]) -> int | np.ndarray | None:
        """Encode D values, or return None if the log has no such state or label."""
        codes = [self._encode_cell(index, value) for index, value in enumerate(values)]
        if self.states is not None:
            return self._state_indices.get(tuple(codes))
        for index, value in self.imputations:  # as in `encode_batch`, which is slow for one state
            codes.append(is_empty := math.isnan(codes[index]))
            codes[index] = value if is_empty else codes[index]
        return np.array(codes, np.float32) if all(abs(code) < _MAX_FLOAT32 for code in codes) else None

    def encode_columns(self, columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
        """Encode D columns. Return [N] or [N, D + M], and whether each state is known, [N].

        Each distinct unknown state of a finite space has its own index, from S upward.
        """
        if self.states is not None:
            indices, *distinct = _index_distinct_rows(columns)
            found = enumerate(map(self.find_state, _decode_rows(*distinct)), self.size)
            states = np.array([unknown if x is None else x for unknown, x in found], np.int32)[indices]
            return states, states < self.size
        vectors = np.empty((len(columns[0].values), len(columns)), np.float32)
        for index, column in enumerate(columns):
            if column.labels is None and self.labels[index] is None:
                vectors[:, index] = column.values
            else:
                codes, labels = convert_to_labels(column)
                vectors[:, index] = np.array([self._encode_cell(index, label) for label in labels])[codes]
        encoded, is_valid = self.encode_batch(torch.from_numpy(vectors))
        return encoded.numpy(), is_valid.numpy()

    def encode(self, raw: Any, strict: bool = True) -> int | np.ndarray:
        if hasattr(raw, "keys") and all(name in raw for name in self.names):  # also a DataFrame's row
            raw = [raw[name] for name in self.names]
        elif isinstance(raw, str) and self.raw_shape:
            raw = split_vector_text(raw) or raw
        values: tuple = () if isinstance(raw, Mapping) else convert_cell([raw])
        if len(values) != len(self.names):
            names = ", ".join(self.names[:20])
            raise UsageError(f"a state needs one value for each of {names}, not {raw!r:.200}")
        if (encoded := self.find_state(values)) is not None:
            return encoded
        cause = "no row of the log starts in it" if self.finite else "it needs numbers and logged labels"
        for value, labels in zip(values, self.labels, strict=True):
            if isinstance(value, str) and labels and value not in labels:
                for match in get_close_matches(value, map(str, labels), n=1):
                    cause += f"; did you mean {match!r}?"
        raise UsageError(f"unknown state {values if self.raw_shape else values[0]!r:.200}: {cause}")


@dataclass(frozen=True, kw_only=True)
class LabelledActions(Actions):
    labels: list[Any]  # for each action: a label, or a list of labels if it has several columns

    def decode(self, index: int) -> Any:
        label = self.labels[index]
        return tuple(label) if isinstance(label, list) else label


def _is_continuous(column: Column, prefer_finite: bool) -> bool:
    """Return whether a column has fractions that are too many, or recur too rarely, to be labels."""
    values = column.values
    if column.labels is not None or values.dtype.kind != "f" or not (np.floor(values) < values).any():
        return False
    sample = values[~np.isnan(values)][:: len(values) // _SAMPLE_SIZE + 1]
    distinct_count = len(np.unique(sample.astype(np.float32)))
    is_rare = not prefer_finite and _MIN_ROWS_PER_STATE * distinct_count > len(sample)
    return distinct_count > MAX_CATEGORY_COUNT or is_rare


def infer_actions(columns: Sequence[Column]) -> tuple[LabelledActions, np.ndarray]:
    """Return the space, and each row's action index, [N]."""
    advice = "round them to a few levels"
    for name, values, _ in (x for x in columns if _is_continuous(x, prefer_finite=True)):
        problem = f"{name} has {len(factorize(values)[0]):,} distinct values"
        raise UsageError(f"Q-learning needs discrete actions, but {problem}; {advice}")
    indices, codes, labels = _index_distinct_rows(columns)
    rows = _decode_rows(codes, labels)
    require_at_most("the number of discrete actions", len(rows), limits.ACTIONS, advice)
    return LabelledActions([0], [len(rows)], [], labels=[list(x) if x[1:] else x[0] for x in rows]), indices


def infer_observations(
    states: Sequence[Column], successors: Sequence[Column], shape: list[int], prefer_finite: bool
) -> tuple[LabelledObservations, np.ndarray]:
    """Return the space, and the encoded states, [N] or [N, D]."""
    create_space = partial(LabelledObservations, [[]], names=[x.name for x in states], raw_shape=shape)
    if not any(_is_continuous(column, prefer_finite) for column in states):
        indices, codes, labels = _index_distinct_rows(states)
        size = len(codes[0])
        label_counts = [len(each) for x, each in zip(states, labels, strict=True) if x.labels is None]
        has_measurement = max(label_counts, default=0) > MAX_CATEGORY_COUNT
        if prefer_finite or not has_measurement or _MIN_ROWS_PER_STATE * size <= len(indices):
            return create_space([0], [size - 1], [True], dtype="int64", labels=labels, states=codes), indices
    # A text column becomes its label's index, and a missing cell is one of its labels.
    texts: list[Any] = [None] * len(states)
    bounds, imputations = [], []
    for index, pair in enumerate(zip(states, successors or states, strict=True)):
        if pair[0].labels is None:
            values = np.concatenate([x.values for x in pair if x.labels is None], dtype=np.float32)
            imputations += [(index, float(np.nanmedian(values)))] if np.isnan(values).any() else []
            bounds.append((float(np.nanmin(values)), float(np.nanmax(values)), False))
        else:
            texts[index] = _sort_labels([*pair[0].labels, *(pair[1].labels or ())])
            bounds.append((0.0, len(texts[index]) - 1.0, True))
    low, high, discrete = map(list, zip(*bounds, *[(0.0, 1.0, True)] * len(imputations), strict=True))
    shape = [] if imputations else shape
    space = create_space(low, high, discrete, shape, labels=texts, states=None, imputations=imputations)
    return space, space.encode_columns(states)[0]


def restore_spaces(notes: Mapping[str, Any]) -> tuple[Observations, Actions]:
    """Return the spaces in a checkpoint's notes, some of which have the unused entry `mask_column`."""
    if "labels" not in notes["actions"]:
        return Observations.from_json(notes["observations"]), Actions(**notes["actions"])
    space: Observations = LabelledObservations(
        **notes["observations"].get("current") or notes["observations"]
    )
    if notes["observations"].get("current"):  # with --memory, the labels are those of the summarized space
        space = replace(Observations.from_json(notes["observations"] | {"current": None}), current=space)
    return space, LabelledActions(**{key: x for key, x in notes["actions"].items() if key != "mask_column"})
