"""A log as arrays of transitions, with the spaces that its labels define."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtorch.config import limits
from qtorch.errors import UsageError
from qtorch.logs.cells import CellParser, convert_to_labels
from qtorch.logs.column_roles import ColumnRoles, count_known_columns, resolve_column_roles
from qtorch.logs.labels import LabelledActions, LabelledObservations
from qtorch.logs.state_encoding import combine_columns, encode_states, is_continuous
from qtorch.logs.table import Column, MemoryTable, Table, factorize
from qtorch.logs.table_files import open_table


@dataclass(frozen=True)
class Dataset:
    """N logged steps. The steps of an episode are consecutive and in order. Each array is [N] or [N, D]."""

    name: str
    observations: LabelledObservations
    actions: LabelledActions
    observation: np.ndarray  # a state index, or float32 [D]
    action: np.ndarray
    reward: np.ndarray
    next_observation: np.ndarray  # the index S stands for any state in which no action was logged
    terminated: np.ndarray
    is_transition: np.ndarray  # False where an episode was truncated and the successor was not logged
    is_episode_start: np.ndarray | None  # None if the rows are not in the order of episodes


class _RowOrder(NamedTuple):
    order: np.ndarray | slice  # groups the rows by episode
    is_last: np.ndarray  # of its episode, in that order


def load_dataset(
    data: Any, columns: Mapping[str, Sequence[str]] | None = None, prefer_finite: bool = False
) -> Dataset:
    """`data` is a path, a DataFrame or a dictionary. `prefer_finite` accepts states that do not recur."""
    mapping = columns or {}
    table: Table = (
        open_table(data, partial(count_known_columns, mapping=mapping))
        if isinstance(data, str)
        else MemoryTable(data)
    )
    roles = resolve_column_roles(table.column_names, mapping, table.name)
    return _create_dataset(table, _read_roles(table, roles), prefer_finite)


def _read_roles(table: Table, roles: ColumnRoles) -> dict[str, list[Column]]:
    names = list(dict.fromkeys(name for names in roles.values() for name in names))
    columns = dict(zip(names, table.read_columns(names), strict=True))
    return {role: [columns[name] for name in names] for role, names in roles.items()}


def _find_empty_rows(columns: Sequence[Column]) -> np.ndarray:
    is_empty = columns[0].find_empty_cells()
    for column in columns[1:]:
        if is_empty.any():
            is_empty &= column.find_empty_cells()
    return is_empty


def _read_components(parser: CellParser, columns: Sequence[Column]) -> tuple[list[Column], list[int]]:
    """Return one column for each component of a state or an action, and its shape."""
    splits = list(map(parser.split_components, columns))
    components = [parser.infer_values(part) for parts, _ in splits for part in parts]
    return components, splits[0][1] if len(splits) == 1 else [len(components)]


def _order_rows(parser: CellParser, columns: dict[str, list[Column]], row_count: int) -> _RowOrder:
    """Episodes may be interleaved. Within one, a numeric `step` gives the order, unless it repeats."""
    order: np.ndarray | slice = slice(None)
    is_last = np.arange(row_count) == row_count - 1
    if columns["episode"]:
        episodes = parser.parse_identifiers(*columns["episode"])
        if (episodes[1:] < episodes[:-1]).any():
            order = np.argsort(episodes, kind="stable")
        is_last[:-1] = np.diff(episodes[order]) != 0
        if columns["step"] and columns["step"][0].labels is None:
            steps = parser.parse_numbers(*columns["step"])
            if ((np.diff(steps[order]) < 0) & ~is_last[:-1]).any():
                by_step = np.lexsort((steps, episodes))
                if ((np.diff(steps[by_step]) > 0) | is_last[:-1]).all():
                    order = by_step
                else:  # an identifier was reused, as when logs are concatenated
                    is_last[:-1] |= np.diff(steps[order]) < 0
    return _RowOrder(order, is_last)


def _encode_actions(parser: CellParser, columns: Sequence[Column]) -> tuple[np.ndarray, LabelledActions]:
    components = _read_components(parser, columns)[0]
    for column in components:
        if is_continuous(column, prefer_finite=True) or len(factorize(column.values)[0]) > limits.ACTIONS:
            raise UsageError(
                f"Q-learning needs discrete actions, but {column.name} has "
                f"{len(factorize(column.values)[0]):,} distinct values; round them to a few levels"
            )
    components = list(map(convert_to_labels, components))
    indices, codes = combine_columns(components)
    if len(codes[0]) > limits.ACTIONS:
        raise UsageError(
            f"the log has {len(codes[0]):,} distinct actions, above the limit of {limits.ACTIONS:,}"
        )
    by_column = [[(x.labels or [])[code] for code in each] for x, each in zip(components, codes, strict=True)]
    labels = by_column[0] if len(by_column) == 1 else list(map(list, zip(*by_column, strict=True)))
    return indices, LabelledActions([0], [len(labels)], [], labels=labels)


def _create_dataset(table: Table, columns: dict[str, list[Column]], prefer_finite: bool) -> Dataset:
    is_row = ~_find_empty_rows([column for each in columns.values() for column in each])
    parser, row_count = CellParser(table, is_row), int(is_row.sum())
    if not row_count:
        raise UsageError(f"{table.name} has no rows")
    order, is_last = _order_rows(parser, columns, row_count)
    has_no_action = _find_empty_rows(columns["action"])[is_row]
    terminated, truncated = (
        parser.parse_flags(columns[role][0], may_be_empty)[order]
        if columns[role]
        else np.zeros(row_count, bool)
        for role, may_be_empty in (("terminated", has_no_action), ("truncated", np.ones(row_count, bool)))
    )
    ends_episode = (is_last if columns["episode"] else False) | terminated | truncated

    def create_parser(mask: np.ndarray) -> CellParser:
        """`mask` selects rows in episode order."""
        rows, unordered = is_row.copy(), np.empty_like(mask)
        unordered[order] = mask
        rows[is_row] = unordered
        return CellParser(table, rows)

    def get_order(mask: np.ndarray) -> np.ndarray | slice:
        """Return the permutation from what `create_parser(mask)` reads to episode order."""
        return order if isinstance(order, slice) else np.argsort(np.argsort(order[mask]))

    is_step = np.ones(row_count, bool)
    if columns["next_state"]:
        is_missing = _find_empty_rows(columns["next_state"])[is_row][order]
        has_successor = ~terminated & ~(is_missing & (ends_episode | is_last))
        states, shape = _read_components(parser, columns["state"])
        successors = _read_components(create_parser(has_successor), columns["next_state"])[0]
        states = [column._replace(values=column.values[order]) for column in states]
        successor_order = get_order(has_successor)
        successors = [column._replace(values=column.values[successor_order]) for column in successors]
    else:
        # An episode may end with a row that has only its final state.
        is_step = ~(is_last & has_no_action[order])
        terminated[:-1] |= terminated[1:] & ~is_step[1:] & ~is_last[:-1]
        has_successor = ~terminated & ~ends_episode & is_step
        components, shape = _read_components(parser, columns["state"])
        components = [column._replace(values=column.values[order]) for column in components]
        states = [column.select_rows(is_step) for column in components]
        successors = [column.select_rows(np.roll(has_successor, 1)) for column in components]
        ends_episode[:-1] |= ~is_step[1:]
    del columns["state"], columns["next_state"]
    if not (terminated | has_successor)[is_step].any():
        raise UsageError(f"{table.name} has no complete transition: no row terminates or has a next state")

    step_parser, step_order = create_parser(is_step), get_order(is_step)
    action, actions = _encode_actions(step_parser, columns.pop("action"))
    reward = step_parser.parse_numbers(*columns.pop("reward")).astype(np.float64, copy=False)[step_order]
    terminated, has_successor = terminated[is_step], has_successor[is_step]
    has_episodes = bool(columns["episode"])
    columns.clear()
    observations, observation, successor = encode_states(states, successors, shape, prefer_finite)
    next_observation = observation.copy()
    next_observation[has_successor] = successor
    starts = _find_episode_starts(observation, next_observation, ends_episode[is_step], has_episodes)
    return Dataset(
        table.name, observations, actions, observation, action[step_order], reward, next_observation,
        terminated, terminated | has_successor, starts,
    )  # fmt: skip


def _find_episode_starts(
    observation: np.ndarray, next_observation: np.ndarray, ends_episode: np.ndarray, has_episodes: bool
) -> np.ndarray | None:
    """Without an episode column, an episode also starts where a row does not continue the previous one."""
    is_break = (observation[1:] != next_observation[:-1]).any(tuple(range(1, observation.ndim)))
    is_break &= ~ends_episode[:-1]
    if is_break.sum() > 0.25 * (~ends_episode[:-1]).sum():  # shuffled or interleaved rows
        return None
    return np.append(True, ends_episode[:-1] | (is_break & (not has_episodes)))
