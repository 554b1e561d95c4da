"""The Q-table: how observations index it, and how its one or two estimates are read."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.errors import UsageError, require_at_most, require_indices
from qtorch.kernels.discretizer import Discretizer, StateIndexer, compute_states, create_discretizer
from qtorch.kernels.primitives import Static, Value, where
from qtorch.kernels.rows import Row, gather_row, map_row
from qtorch.spaces import Observations
from qtorch.types import Setup, StateDict

_DEFAULT_STATE_COUNT = 20_000
_DEFAULT_SEEN_STATE_COUNT = 100_000
_MAX_SEEN_STATE_BYTES = 2**28


class Sample(NamedTuple):
    """One transition of one learner."""

    learner: Value
    state: Value
    action: Value
    pair: Value  # (learner·S + state)·A + action
    reward: Value
    next_state: Value
    next_mask: Row
    terminated: Value
    alpha: Value  # 0 if nothing may be learned from it
    discount_sign: Value  # see Transition


def _average(first: Value, second: Value) -> Value:
    return (first + second) * 0.5


class QTable(NamedTuple):
    """A *row* is learner·S + state, and a *cell* is row·A + action.

    With two estimates (van Hasselt 2010), a random one learns, and the policy uses their mean.
    """

    values: Tensor  # [L·S, A], or [L·2·S, A]
    state_count: int
    action_count: Static
    second_offset: int | None  # the rows from a learner's first estimate to its second: S, if there is one

    def get_action_values(self, learner: Value, state: Value) -> Row:
        if self.second_offset is None:
            return gather_row(self.values, learner * self.state_count + state, self.action_count)
        row = 2 * learner * self.state_count + state
        second = gather_row(self.values, row + self.second_offset, self.action_count)
        return map_row(_average, gather_row(self.values, row, self.action_count), second, ())

    def select_estimate(self, learner: Value, uniform: Value) -> tuple[Value, Value]:
        """Return the first row of the estimate that learns, and that of the other estimate."""
        first_row = learner * self.state_count
        if self.second_offset is None:
            return first_row, first_row
        offset = where(uniform < 0.5, self.second_offset, 0)
        return 2 * first_row + offset, 2 * first_row + self.second_offset - offset

    def get_pair(self, learner: Value, cell: Value) -> Value:
        if self.second_offset is None:
            return cell
        pair_count = self.state_count * self.action_count
        return learner * pair_count + cell % pair_count


class TabularQFunction(NamedTuple):
    indexer: StateIndexer | Discretizer
    table: QTable

    def __call__(self, observation: Tensor) -> Tensor:
        return self.read_rows(torch.arange(len(observation), device=observation.device)[:, None], observation)

    def read_rows(self, learner: Tensor, observation: Tensor) -> Tensor:
        """learner: [L, 1]; observation: [L, N] or [L, N, D]; the result: [L, N, A]."""
        return self.table.get_action_values(learner, compute_states(self.indexer, observation))

    def get_action_values(self, learner: Value, observation: Value) -> Row:
        return self.table.get_action_values(learner, self.indexer.get_state(observation))


def _expand_to_axes(values: tuple, axis_count: int, flag: str) -> list:
    if len(values) not in (1, axis_count):
        raise UsageError(
            f"{flag} needs one value, or one for each of {axis_count} continuous axes, not {len(values)}"
        )
    return list(values) * (axis_count // len(values))


def get_bins(space: Observations, settings: Settings) -> tuple[list[int], list[tuple[float, float]]]:
    """Return the bin count and the (low, high) range of each axis. A discrete axis has a bin per value."""
    counts = list(space.levels)
    bounds = [(low - 0.5, high + 0.5) for low, high in zip(space.low, space.high, strict=True)]
    if axes := [axis for axis, count in enumerate(counts) if not count]:
        space_bounds = tuple((space.low[axis], space.high[axis]) for axis in axes)
        default_count = min(40, max(3, int(_DEFAULT_STATE_COUNT ** (1 / len(axes)))))
        axis_bounds = _expand_to_axes(settings.bounds or space_bounds, len(axes), "--bounds")
        axis_counts = _expand_to_axes(settings.bins or (default_count,), len(axes), "--bins")
        for axis, count, (low, high) in zip(axes, axis_counts, axis_bounds, strict=True):
            if high - low > 1e30:
                raise UsageError(
                    f"a table needs bounds for axis {axis} of the observation, which has none; "
                    "give --bounds LOW:HIGH,LOW:HIGH,... or use --agent mlp"
                )
            counts[axis], bounds[axis] = count, (low, high if high > low else low + 1)
    return counts, bounds


def count_states(space: Observations, settings: Settings) -> int:
    return space.size or math.prod(get_bins(space, settings)[0])


def choose_max_states(space: Observations, action_count: int) -> int | None:
    """Return the default of `max_states`: None unless the space is integer, and too large for a table."""
    if not space.is_integer:
        return None
    is_bounded = all(map(math.isfinite, space.low + space.high))
    if is_bounded and count_states(space, Settings()) * action_count <= limits.TABLE_CELLS:
        return None
    observation_bytes = len(space.low) * np.dtype(space.key_dtype).itemsize
    return min(
        _DEFAULT_SEEN_STATE_COUNT,
        _MAX_SEEN_STATE_BYTES // observation_bytes,
        limits.TABLE_CELLS // action_count - 1,
    )


def create_indexer(setup: Setup, estimate_count: int = 1) -> StateIndexer | Discretizer:
    state_count = count_states(setup.observations, setup.settings)
    require_at_most(
        "the table's cells (learners × states × actions)",
        setup.learners * estimate_count * state_count * setup.actions,
        limits.TABLE_CELLS,
        "lower --max-states or --seeds"
        if setup.observations.source
        else "use fewer --bins or --seeds, --max-states if few observations occur, or --agent mlp",
    )
    if setup.observations.finite:
        return StateIndexer(state_count)
    return create_discretizer(*get_bins(setup.observations, setup.settings), setup.device)


def create_table(setup: Setup, state_count: int, initial_value: float, estimate_count: int = 1) -> QTable:
    shape = (setup.learners * estimate_count * state_count, setup.actions)
    values = torch.from_numpy(np.full(shape, initial_value, np.float32)).to(setup.device)  # in huge pages
    return QTable(values, state_count, setup.actions, state_count if estimate_count == 2 else None)


def create_q_function(setup: Setup, estimate_count: int = 1) -> TabularQFunction:
    indexer = create_indexer(setup, estimate_count)
    table = create_table(setup, indexer.state_count, setup.settings.initial_q, estimate_count)
    return TabularQFunction(indexer, table)


def require_learner_pairs(name: str, pairs: Tensor, pair_count: int) -> None:
    """Check that each row of `pairs`, [L, any], refers to its own learner's `pair_count` pairs."""
    first_pairs = torch.arange(len(pairs), device=pairs.device)[:, None] * pair_count
    require_indices(name, pairs - first_pairs, pair_count)


def build_tabular_q_function(setup: Setup, weights: StateDict) -> Any:
    """Return a TabularQFunction. weights["q"]: [L, S, A], or [L, 2·S, A] for two estimates."""
    indexer, q = create_indexer(setup), weights["q"]
    state_count = indexer.state_count
    shapes = [(setup.learners, estimate_count * state_count, setup.actions) for estimate_count in (1, 2)]
    if q.shape not in shapes or q.dtype != torch.float32:
        raise UsageError(f"the stored table, {q.dtype} {list(q.shape)}, does not fit its run's spaces")
    table = QTable(q.flatten(0, 1), state_count, setup.actions, q.shape[1] - state_count or None)
    return TabularQFunction(indexer, table)


def compute_bin_centers(space: Observations, settings: Settings, states: Tensor) -> Tensor:
    """Return `states`, [B], in the environment's values, [B, D]."""
    counts, bounds = get_bins(space, settings)
    digits, (low, high) = np.stack(np.unravel_index(states.numpy(), counts), 1), np.transpose(bounds)
    return torch.from_numpy(low + (digits + 0.5) * (high - low) / counts)


def list_table_states(space: Observations, settings: Settings) -> Tensor:
    """Return an encoded observation for each row of the table, [S] or [S, D]."""
    states = torch.arange(count_states(space, settings))
    return states if space.finite else compute_bin_centers(space, settings, states).float()


def format_states(space: Observations, settings: Settings, states: Tensor) -> list[str]:
    """Return each of `states`, [B], as the environment's observation; a bin is written as its center."""
    centers = compute_bin_centers(space, settings, states)
    template = " ".join(["%d" if space.finite else "%.3g"] * centers.shape[1])
    columns = (centers.round() if space.finite else centers).T.tolist()
    return [template % row for row in zip(*columns, strict=True)]
