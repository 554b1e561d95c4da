"""Observation spaces, the images in them, and the encoding of raw observations."""

__lazy_modules__ = ["torch"]  # the worker process of an environment does not need it

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from qtorch.errors import UsageError, quote_argument

_MAX_STATE_BITS = 40  # a discrete space with more than 2^40 states is encoded as a vector
_MAX_LEVELS = 64  # an axis of an integer Box with more levels is numeric, not categorical
_MAX_FLOAT32 = 3e38
_MAX_CACHED_INDICES = 2**16
_MAX_PYTHON_COLUMNS = 12  # up to here, a comparison of lists is faster than NumPy's
# Gymnasium stores an infinite bound of an integer Box as the limit of its dtype.
_INTEGER_LIMITS = (-(2.0**63), -(2.0**31), 2.0**31 - 1, 2.0**32 - 1, 2.0**63, 2.0**64)
Path = list[str | int]
_MIN_IMAGE_SIZE = 5
PLAYER_KEY = "player_to_move"  # the last entry of the observation, in a game that needs the player


def _walk_leaves(space: spaces.Space, path: Path) -> Iterator[tuple[Path, Any, Any, Any, Any]]:
    """Yield (path, dtype, low, high, discrete) for each array in a nested space.

    An unsupported space has its name for the dtype, and no bounds.
    """
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        levels = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield path, space.dtype, space.start, space.start.astype(np.int64) + levels.astype(np.int64) - 1, True
    elif isinstance(space, spaces.MultiBinary):
        yield path, space.dtype, np.zeros(space.shape), 1, True
    elif isinstance(space, spaces.Box):
        low = np.where(space.bounded_below, space.low.astype(float), -np.inf)
        high = np.where(space.bounded_above, space.high.astype(float), np.inf)
        is_integer = space.low.dtype.kind in "iub"
        if is_integer:
            low, high = _mark_unbounded(low), _mark_unbounded(high)
        yield path, space.dtype, low, high, is_integer and high - low < _MAX_LEVELS
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        for key, part in get_subspaces(space).items():
            yield from _walk_leaves(part, [*path, key])
    else:
        yield path, type(space).__name__, None, None, None


def get_subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Return the entries of a Dict or a Tuple by key or index. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def _mark_unbounded(bounds: Any) -> np.ndarray:
    return np.where(np.isin(bounds, _INTEGER_LIMITS), np.copysign(np.inf, bounds), bounds)


@dataclass(frozen=True, eq=False)
class Observations:
    """An observation space as D columns.

    Agents see a finite space as one state index, int64 [L, N], and any other as float32 [L, N, D].
    Two spaces are equal if their columns are; `shape` and `dtype` are absent from format 1.
    """

    paths: list[Path]  # the keys that lead to each array of a nested space
    low: list[float]  # infinite on an unbounded axis
    high: list[float]
    discrete: list[bool]
    shape: list[int] = field(default_factory=list)  # of a space that is one array; otherwise [D]
    dtype: str = "float32"  # the common type of the raw arrays
    # If set, this is a range of indices, which are assigned to the observations of `source` as they occur.
    source: "Observations | None" = None
    arrays: list[list[Any]] = field(default_factory=list)  # a nested space's shapes and dtypes
    current: "Observations | None" = None  # if set, this is a summary of an episode in that space

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", list(self.shape) or [len(self.low)])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Observations):
            return False
        first, second = (_mark_unbounded([each.low, each.high]) for each in (self, other))
        get_structure = operator.attrgetter("paths", "discrete", "source")
        return np.array_equal(first, second) and get_structure(self) == get_structure(other)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Observations":
        """`values` is the result of `asdict`, with None for each infinite bound."""
        low = [-math.inf if bound is None else bound for bound in values["low"]]
        high = [math.inf if bound is None else bound for bound in values["high"]]
        nested = {name: cls.from_json(values[name]) for name in ("source", "current") if values.get(name)}
        return cls(**{**values, "low": low, "high": high, **nested})

    @classmethod
    def of(cls, space: "spaces.Space | Observations") -> "Observations":
        if isinstance(space, Observations):
            return space
        leaves = list(_walk_leaves(space, []))
        if unsupported := [leaf for leaf in leaves if leaf[2] is None]:
            keys = [key for key in get_subspaces(space) if all(leaf[0][0] != key for leaf in unsupported)]
            flags = " ".join(f"--observation-key {quote_argument(str(key))}" for key in keys)
            remedy = f"keep the supported entries, or some of them, with {flags}"
            remedy = remedy if keys else "convert them to Discrete or Box with --wrapper module:Class"
            raise UsageError(f"observations of type {unsupported[0][1]} are not supported; {remedy}")
        bounds = zip(*(np.broadcast_arrays(*leaf[2:]) for leaf in leaves), strict=True)
        columns = [[value for array in each for value in array.ravel().tolist()] for each in bounds]
        low, high, discrete = columns or ([], [], [])
        if not low:
            raise UsageError(f"the space {space} is empty; a space needs at least one value")
        shape = np.shape(leaves[0][2]) if len(leaves) == 1 else ()
        dtype = np.result_type(*(leaf[1] for leaf in leaves))
        arrays = [[list(np.shape(leaf[2])), np.dtype(leaf[1]).name] for leaf in leaves if len(leaves) > 1]
        return cls([leaf[0] for leaf in leaves], low, high, discrete, list(shape), dtype.name, arrays=arrays)

    def list_arrays(self) -> list[list[Any]]:
        """Return the shape and the dtype of each array, in the order of the columns."""
        return self.arrays or [[self.shape, self.dtype]]

    def list_digits(self) -> list[list[int]]:
        """Return each column's stride in a finite space's state index, its levels and its lowest value."""
        strides = [math.prod(self.levels[column + 1 :]) for column in range(len(self.levels))]
        return [strides, self.levels, [int(low) for low in self.low]]

    def add_player(self, raw: Any, player: int | None) -> Any:
        """Return a game's own observation with its player, if this space has a column for that."""
        has_player = isinstance(raw, Mapping) and PLAYER_KEY in raw
        if has_player or [PLAYER_KEY] not in (self.source or self).paths:
            return raw
        if player is None:
            raise UsageError('this game\'s observation does not tell the player; pass player=info["player"]')
        return {"state": raw, PLAYER_KEY: player}

    @property
    def is_array(self) -> bool:
        """Whether an observation is one array, rather than one category or a nested value."""
        return len(self.paths) == 1 and (len(self.low) > 1 or not self.finite)

    @cached_property
    def levels(self) -> list[int]:
        """The number of values of each column; 0 for a continuous one."""
        return np.where(self.discrete, np.subtract(self.high, self.low) + 1, 0).astype(np.int64).tolist()

    @cached_property
    def size(self) -> int:
        """S, or 0 if the space is not finite."""
        is_small = all(self.levels) and np.log2(self.levels).sum() <= _MAX_STATE_BITS
        return math.prod(self.levels) if is_small else 0

    @cached_property
    def finite(self) -> bool:
        return self.size > 0

    @cached_property
    def is_integer(self) -> bool:
        return all(self.discrete) or np.dtype(self.dtype).kind in "biu"

    @cached_property
    def key_dtype(self) -> Any:
        """The smallest type that distinguishes all observations."""
        if not self.is_integer:
            return np.float64 if self.dtype == "float64" else np.float32
        low, high, dtypes = min(self.low), max(self.high), (np.uint8, np.int16, np.int32)
        return next((x for x in dtypes if np.iinfo(x).min <= low and high <= np.iinfo(x).max), np.int64)

    def index_seen_states(self, max_states: int) -> "Observations":
        """Index 0 is reserved for all observations that have no index of their own."""
        return Observations([[]], [0], [max_states], [True], dtype="int64", source=self)

    @cached_property
    def _bounds(self) -> dict[bool, Any]:
        """The lowest and the highest valid values, [2, D], by `strict`; as lists if D is small."""
        bounds = np.clip(np.array([self.low, self.high], float), -_MAX_FLOAT32, _MAX_FLOAT32)
        outward = np.outer([-1, 1], np.logical_not(self.discrete))
        strict = bounds + 1e-6 * outward * (1 + abs(bounds))  # a margin for the environment's rounding errors
        convert: Any = np.ndarray.tolist if len(self.low) <= _MAX_PYTHON_COLUMNS else tuple
        return {True: convert(strict), False: convert(np.where(outward, outward * _MAX_FLOAT32, bounds))}

    @cached_property
    def _digits(self) -> np.ndarray:
        return np.array(self.list_digits())

    @cached_property
    def _discrete_columns(self) -> np.ndarray:
        return np.flatnonzero(self.discrete)

    @cached_property
    def _is_any_byte_valid(self) -> bool:
        return max(self.low) <= 0 and min(self.high) >= 255

    @cached_property
    def _cached_indices(self) -> dict[tuple, int]:
        return {}

    def _flatten(self, raw: Any) -> np.ndarray:
        """The result is empty if `raw` has another structure. A single entry needs no container."""
        try:
            if self.paths == [[]] or (len(self.paths) == 1 and not isinstance(raw, Mapping | tuple | list)):
                return np.asarray(raw).ravel()
            return np.concatenate([reduce(operator.getitem, path, raw) for path in self.paths], axis=None)
        except (TypeError, ValueError, LookupError):
            return np.empty(0)

    def _read_values(self, raw: Any, strict: bool) -> np.ndarray:
        """Return the D values of a valid observation, possibly as a view."""
        values, (low, high) = self._flatten(raw), self._bounds[strict]
        is_valid = len(values) == len(low) and (kind := values.dtype.kind) in "biuf"
        if is_valid and type(low) is list:
            items = values.tolist()
            is_valid = all(map(operator.le, low, items)) and all(map(operator.le, items, high))
            is_valid = is_valid and not any(map(operator.mod, compress(items, self.discrete), repeat(1)))
        elif is_valid and not (self._is_any_byte_valid and values.dtype == np.uint8):
            is_valid = np.count_nonzero(low <= values) == len(low) == np.count_nonzero(values <= high)
            is_valid = is_valid and not (kind == "f" and (values[self._discrete_columns] % 1).any())
        if not is_valid:
            raise _create_observation_error(raw)
        return values

    def encode_key(self, raw: Any, strict: bool = True) -> bytes:
        """Return the D values of one raw observation as `key_dtype`."""
        values = self._read_values(raw, strict or self.is_integer)
        if self.is_integer and values.dtype.kind == "f" and (values % 1).any():
            raise _create_observation_error(raw)
        return (values.astype(self.key_dtype) + 0).tobytes()  # −0.0 + 0 is 0.0

    def encode(self, raw: Any, strict: bool = True) -> int | np.ndarray:
        """Return one raw observation as agents see it: a copy, or an index whose first column counts most.

        With `strict=False`, continuous columns may exceed their bounds.
        """
        if not self.finite:
            return self._read_values(raw, strict).astype(np.float32)
        is_flat = type(raw) is tuple and all(type(value) is int for value in raw)
        key = raw if is_flat else (raw,) if type(raw) is int else tuple(self._flatten(raw).tolist())
        try:
            return self._cached_indices[key]
        except (KeyError, TypeError):
            digits = self._read_values(raw, strict).astype(np.int64) - self._digits[2]
        index = int(digits @ self._digits[0])
        if len(self._cached_indices) < _MAX_CACHED_INDICES:
            self._cached_indices[key] = index
        return index

    def encode_batch(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`encode` in tensor operators, for flat rows, [B, D]. Also return which rows are valid, [B]."""
        low, high = torch.tensor(np.array(self._bounds[False]), dtype=values.dtype)
        is_continuous = ~torch.tensor(self.discrete)
        is_valid = (values >= low) & (values <= high) & (is_continuous | (values % 1 == 0))
        if not self.finite:
            return values.float(), is_valid.all(1)
        return ((values.long() - low.long()) * torch.tensor(self._digits[0])).sum(1), is_valid.all(1)


def _create_observation_error(raw: Any) -> UsageError:
    return UsageError(f"the observation {' '.join(repr(raw).split())[:200]} is outside its space")


class ImageLayout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False
    start: int = 0  # its first column in the observation

    @property
    def columns(self) -> range:
        return range(self.start, self.start + math.prod(self[:3]))

    def unflatten(self, columns: Tensor) -> Tensor:
        """View [..., D] as [..., H, W, C]."""
        if self.channels_first:
            return columns.unflatten(-1, (self.channels, self.height, self.width)).movedim(-3, -1)
        return columns.unflatten(-1, self[:3])


def detect_images(observations: Observations) -> list[ImageLayout]:
    """An image has three axes, with the channels on the smaller outer one, or two axes of integers."""
    images, start = [], 0
    for shape, dtype in observations.list_arrays():
        if len(shape) == 3 and shape[0] < min(shape[1:]):
            images.append(ImageLayout(shape[1], shape[2], shape[0], True, start))
        elif len(shape) == 3 or (len(shape) == 2 and not dtype.startswith("float")):
            images.append(ImageLayout(shape[0], shape[1], math.prod(shape[2:]), False, start))
        start += math.prod(shape)
    return [image for image in images if min(image[:2]) >= _MIN_IMAGE_SIZE]
