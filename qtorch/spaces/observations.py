"""Observation spaces, the images in them, and the encoding of raw observations."""

__lazy_modules__ = ["torch"]  # the worker process of an environment does not need it

import math
import operator
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from qtorch.errors import UsageError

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
    """Yield (path, dtype, low, high, discrete) for each array in a nested space."""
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
        raise NotImplementedError(type(space).__name__)


def get_subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Return the entries of a Dict or a Tuple by key or index. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def _format_remedy(space: spaces.Space) -> str:
    flags = []
    for key, part in get_subspaces(space).items():
        with suppress(NotImplementedError):
            flags += [f"--observation-key {shlex.quote(str(key))}"] * bool(list(_walk_leaves(part, [])))
    if flags:
        return f"keep the supported entries, or some of them, with {' '.join(flags)}"
    return "convert them to Discrete or Box with --wrapper module:Class"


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
        try:
            leaves = list(_walk_leaves(space, []))
        except NotImplementedError as name:
            remedy = _format_remedy(space)
            raise UsageError(f"observations of type {name} are not supported; {remedy}") from None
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
        if (self.source or self).paths[-1:] != [[PLAYER_KEY]] or (
            isinstance(raw, Mapping) and PLAYER_KEY in raw
        ):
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
        count = 1
        for level_count in self.levels:
            count *= level_count
            if not 0 < count <= 2**_MAX_STATE_BITS:
                return 0
        return count

    @property
    def finite(self) -> bool:
        return self.size > 0

    @cached_property
    def _encoder(self) -> "_IndexEncoder | _VectorEncoder":
        return _IndexEncoder(self) if self.finite else _VectorEncoder(self, np.float32, self.discrete)

    @cached_property
    def _key_encoder(self) -> "_VectorEncoder":
        return _VectorEncoder(self, self.key_dtype, [self.is_integer or flag for flag in self.discrete])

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

    def encode_key(self, raw: Any, strict: bool = True) -> bytes:
        """Return the D values of one raw observation as `key_dtype`."""
        try:
            values = self._key_encoder.encode(raw, strict)
        except (TypeError, ValueError, LookupError):
            raise _create_observation_error(raw) from None
        return (values if self.is_integer else values + 0).tobytes()  # −0.0 + 0 is 0.0

    def encode(self, raw: Any, strict: bool = True) -> int | np.ndarray:
        """Return one raw observation as agents see it, always a copy.

        With `strict=False`, continuous columns may exceed their bounds.
        """
        try:
            return self._encoder.encode(raw, strict)
        except (TypeError, ValueError, LookupError):
            raise _create_observation_error(raw) from None

    def encode_batch(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """`encode` in tensor operators, for flat rows, [B, D]. Also return which rows are valid, [B]."""
        encoder = self._encoder
        bounds = encoder.bounds[False] if isinstance(encoder, _VectorEncoder) else (self.low, self.high)
        low, high = torch.tensor(np.array(bounds), dtype=values.dtype)
        is_continuous = ~torch.tensor(self.discrete)
        is_valid = (values >= low) & (values <= high) & (is_continuous | (values % 1 == 0))
        if not self.finite:
            return values.float(), is_valid.all(1)
        strides = torch.tensor(self.list_digits()[0])
        return ((values.long() - low.long()) * strides).sum(1), is_valid.all(1)


def _create_observation_error(raw: Any) -> UsageError:
    return UsageError(f"the observation {' '.join(repr(raw).split())[:200]} is outside its space")


def _concatenate_leaves(raw: Any, paths: list[Path]) -> np.ndarray:
    if len(paths) == 1 and not isinstance(raw, Mapping | tuple | list):  # an entry without its container
        return np.asarray(raw).ravel()
    return np.concatenate([reduce(operator.getitem, path, raw) for path in paths], axis=None)


class _IndexEncoder:
    """Encodes a finite space as a mixed-radix index, with the first column most significant."""

    def __init__(self, space: Observations) -> None:
        self.paths, self.levels, self.starts = space.paths, space.levels, [int(low) for low in space.low]
        self.is_array = self.paths == [[]]
        self.start, self.scalar_count = self.starts[0], space.size * (self.is_array and len(self.starts) == 1)
        self.is_scalar_tuple = self.paths == [[column] for column in range(len(self.starts))]
        self.indices: dict[tuple, int] = {}

    def encode(self, raw: Any, strict: bool) -> int:
        if isinstance(raw, (int, np.integer)) and 0 <= (index := int(raw) - self.start) < self.scalar_count:
            return index
        if self.is_scalar_tuple and type(raw) is tuple:
            try:
                return self.indices[raw]
            except (KeyError, TypeError):  # not cached yet, or an element is an array
                pass
        array = np.asarray(raw).ravel() if self.is_array else _concatenate_leaves(raw, self.paths)
        values = tuple(array.tolist())
        if (cached_index := self.indices.get(values)) is not None:
            return cached_index
        index = 0
        for value, start, level_count in zip(values, self.starts, self.levels, strict=True):
            if not 0 <= value - start < level_count or value % 1:
                raise ValueError
            index = index * level_count + int(value) - start
        if len(self.indices) < _MAX_CACHED_INDICES:
            self.indices[values] = index
        return index


class _VectorEncoder:
    """Encodes any space as [D]. The columns flagged in `integer_columns` must be integers within bounds."""

    def __init__(self, space: Observations, dtype: Any, integer_columns: Sequence[bool]) -> None:
        self.paths, self.column_count, self.is_array = space.paths, len(space.low), space.paths == [[]]
        self.dtype, discrete = dtype, np.array(integer_columns)
        self.discrete_columns = np.flatnonzero(discrete) if discrete.any() else None
        low, high = np.clip(np.array([space.low, space.high], float), -_MAX_FLOAT32, _MAX_FLOAT32)
        margin = 1e-6 * ~discrete  # for rounding errors in the environment
        self.bounds = {
            True: (low - margin * (1 + abs(low)), high + margin * (1 + abs(high))),
            False: (np.where(discrete, low, -_MAX_FLOAT32), np.where(discrete, high, _MAX_FLOAT32)),
        }
        self.bound_lists = {strict: np.array(pair).tolist() for strict, pair in self.bounds.items()}
        self.includes_uint8 = low.max() <= 0 and high.min() >= 255  # an image then needs no check

    def encode(self, raw: Any, strict: bool) -> np.ndarray:
        values = np.asarray(raw).ravel() if self.is_array else _concatenate_leaves(raw, self.paths)
        count, kind = self.column_count, values.dtype.kind
        if len(values) != count or kind not in "biuf":
            raise ValueError
        if count <= _MAX_PYTHON_COLUMNS:
            (low, high), items = self.bound_lists[strict], values.tolist()
            is_inside = all(map(operator.le, low, items)) and all(map(operator.le, items, high))
        elif not (is_inside := self.includes_uint8 and values.dtype == np.uint8):
            low, high = self.bounds[strict]
            is_inside = np.count_nonzero(low <= values) == count == np.count_nonzero(values <= high)
        has_categories = kind == "f" and self.discrete_columns is not None
        if not is_inside or (has_categories and np.count_nonzero(values[self.discrete_columns] % 1)):
            raise ValueError
        return values.astype(self.dtype)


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
