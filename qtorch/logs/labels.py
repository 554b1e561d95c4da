"""Spaces whose states and actions are a log's own labels."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np

from qtorch.errors import UsageError
from qtorch.spaces import Actions, Observations

type Label = bool | int | float | str
_VECTOR_TEXT = re.compile(r"\[.*\]|\(.*\)", re.DOTALL)


def split_vector_text(text: str) -> list[str] | None:
    """Return the items of `[0.1, 2]`, `[ 0.1  2. ]` or `(14, 10, False)`; None for any other text."""
    if not _VECTOR_TEXT.fullmatch(text):
        return None
    return re.findall(r"[^\s,\[\]()]+", re.sub(r"np\.\w+", "", text)) or None


def compute_label_key(label: Any) -> Any:
    """Fractions match at float32 precision, so that 0.1 + 0.2 and np.float32(0.3) both select 0.3."""
    return float(np.float32(label)) if isinstance(label, float) and label % 1 else label


class LabelIndex:
    """Finds a label's index. If that is unambiguous, the text "7" finds the number 7, and 7 finds "007"."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self._labels = labels
        self._indices = {compute_label_key(label): index for index, label in enumerate(labels)}

    @cached_property
    def _indices_by_number(self) -> dict[float, int | None]:
        indices: dict[float, int | None] = {}
        for index, label in enumerate(self._labels):
            with suppress(ValueError):
                indices[float(label)] = None if float(label) in indices else index
        return indices

    def has_numbers(self) -> bool:
        return bool(self._indices_by_number)

    def find(self, label: Any) -> int | None:
        if (index := self._indices.get(compute_label_key(label))) is not None:
            return index
        if not isinstance(label, str):
            return self._indices_by_number.get(label)
        with suppress(ValueError):
            text = {"true": "1", "false": "0"}.get(label.lower(), label.replace(",", "."))
            return self._indices.get(compute_label_key(int(text) if text.isdigit() else float(text)))
        return None


def list_distinct_labels(labels: Sequence[Label]) -> list[Label]:
    """Return them in the order in which they are indexed: numbers, then text."""
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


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

    @cached_property
    def _label_indices(self) -> list[LabelIndex | None]:
        return [None if labels is None else LabelIndex(labels) for labels in self.labels]

    @cached_property
    def _state_indices(self) -> dict[tuple, int]:
        return {codes: index for index, codes in enumerate(zip(*self.states or (), strict=True))}

    def get_state_labels(self, state: int) -> list[Label]:
        columns = zip(self.labels, self.states or (), strict=True)
        return [labels[codes[state]] for labels, codes in columns if labels]

    def _split_state(self, raw: Any) -> list[Any]:
        if hasattr(raw, "keys") and all(name in raw for name in self.names):  # also a DataFrame's row
            raw = [raw[name] for name in self.names]
        elif isinstance(raw, str):
            raw = (split_vector_text(raw) if self.raw_shape else None) or [raw]
        values = [] if isinstance(raw, Mapping) else np.asarray(raw, object).ravel().tolist()
        if len(values) != len(self.names) or any(isinstance(value, list | dict | set) for value in values):
            raise UsageError(
                f"a state needs one value for each of {', '.join(self.names[:20])}, not {raw!r:.200}"
            )
        return [value.item() if hasattr(value, "item") else value for value in values]

    def find_state(self, values: Sequence[Any]) -> int | np.ndarray | None:
        """Encode D values, or return None if the log has no such state or label."""
        codes = [
            value if index is None else index.find(value)
            for value, index in zip(values, self._label_indices, strict=True)
        ]
        if self.states is not None:
            return self._state_indices.get(tuple(codes))
        with suppress(TypeError, ValueError):
            vector = np.array(codes, np.float32)  # None becomes NaN
            return vector if np.isfinite(vector).all() else None
        return None

    def encode(self, raw: Any, strict: bool = True) -> int | np.ndarray:
        values = self._split_state(raw)
        if (encoded := self.find_state(values)) is not None:
            return encoded
        cause = (
            "no row of the log starts in it" if self.finite else "it needs finite numbers and logged labels"
        )
        for value, labels in zip(values, self.labels, strict=True):
            if isinstance(value, str) and labels and value not in labels:
                cause += "".join(
                    f"; did you mean {text!r}?" for text in get_close_matches(value, map(str, labels), n=1)
                )
        raise UsageError(f"unknown state {tuple(values) if self.raw_shape else values[0]!r:.200}: {cause}")


@dataclass(frozen=True, kw_only=True)
class LabelledActions(Actions):
    labels: list[Any]  # for each action: a label, or a list of labels if it has several columns

    def decode(self, index: int) -> Any:
        label = self.labels[index]
        return tuple(label) if isinstance(label, list) else label


def restore_spaces(notes: Mapping[str, Any]) -> tuple[Observations, Actions]:
    """Return the spaces in a checkpoint's notes."""
    if "labels" in notes["actions"]:
        return LabelledObservations(**notes["observations"]), LabelledActions(**notes["actions"])
    return Observations.from_json(notes["observations"]), Actions(**notes["actions"])
