"""A log as arrays of transitions, with the spaces that its labels define."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from qtorch.config.data_settings import COLUMN_ROLES
from qtorch.errors import UsageError
from qtorch.logs import episodes
from qtorch.logs.cells import CellParser
from qtorch.logs.column_roles import resolve_column_roles
from qtorch.logs.labels import LabelledActions, LabelledObservations
from qtorch.logs.space_inference import infer_actions, infer_observations
from qtorch.logs.table import Column, Table, find_empty_rows
from qtorch.logs.table_files import open_table

type _Columns = dict[str, list[Column]]  # by role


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
    is_transition: np.ndarray  # False where the row does not terminate and its successor was not logged
    is_episode_start: np.ndarray | None  # None if the rows are not in the order of episodes
    propensity: np.ndarray | None = None  # the probability with which `action` was selected
    allowed_actions: np.ndarray | None = None  # bool [N, A]
    next_allowed_actions: np.ndarray | None = None  # bool [N, A]; all True where no next row shows them
    row_counts: dict[str, int] = field(default_factory=dict)  # by a phrase that the summary prints
    notes: list[str] = field(default_factory=list)  # sentences on what was inferred


class _Steps(NamedTuple):
    """The N rows that have an action, in order. Each array is [N]."""

    rows: np.ndarray  # indices into the table
    successor_rows: np.ndarray  # where each row's next state is, if `has_successor`
    has_successor: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_end: np.ndarray  # by its episode identifier or a flag
    is_latest: np.ndarray


def load_dataset(
    data: Any, columns: Mapping[str, Sequence[str]] | None = None, prefer_finite: bool = False
) -> Dataset:
    """`data` is a path, a DataFrame or a dictionary. `prefer_finite` accepts states that do not recur."""
    mapping = columns or {}
    mapped_names = [part for items in mapping.values() for item in items for part in item.split("+")]
    table = open_table(data, [*COLUMN_ROLES, *mapped_names])
    roles = resolve_column_roles(table.column_names, mapping, table.name)
    declaration = "" if roles["terminated"] else "".join(mapping.get("terminated", ())).lower()
    is_sequential = declaration == "false" or roles["episode"] + roles["terminated"] + roles["truncated"]
    is_one_step = declaration == "true" or not (is_sequential or roles["next_state"])
    if not roles["episode"] and (is_one_step or roles["next_state"]):
        roles["step"] = []  # no row depends on another
    read = iter(table.read_columns([name for names in roles.values() for name in names]))
    cells = {role: [next(read) for _ in names] for role, names in roles.items()}
    del read
    is_empty = find_empty_rows([column for each in cells.values() for column in each])
    if is_empty.all():
        raise UsageError(f"{table.name} has no rows")
    order = episodes.order_rows(CellParser(table, np.flatnonzero(~is_empty).astype(np.int32)), cells)
    steps = _link_rows(table, cells, order, is_one_step)
    dataset = _create_dataset(table, cells, steps, declaration != "false", prefer_finite)
    if not dataset.is_transition.any():
        raise UsageError(f"{table.name} has no complete transition: no row terminates or has a next state")
    if is_one_step and not declaration:
        dataset.notes.append(
            "The log has no next_state, terminated or episode column, so each row is an episode."
        )
    counts = {
        "read": len(is_empty),
        "used": len(steps.rows),
        "empty": is_empty.sum(),
        "exact repeats": (~is_empty).sum() - len(order.rows),
        "final states": len(order.rows) - len(steps.rows),
        "without a successor": (~dataset.is_transition).sum(),
    } | dataset.row_counts
    return replace(dataset, row_counts={phrase: int(count) for phrase, count in counts.items() if count})


def _link_rows(table: Table, columns: _Columns, order: episodes.RowOrder, is_one_step: bool) -> _Steps:
    """Find each row's successor: in its `next_state` columns, or else in the next row of its episode."""
    rows, is_last, is_latest = order
    parser, has_no_action = CellParser(table, rows), find_empty_rows(columns["action"])[rows]
    terminated, truncated = np.full(len(rows), is_one_step), np.zeros(len(rows), bool)
    if columns["terminated"]:
        terminated = parser.parse_flags(columns["terminated"][0], may_be_empty=has_no_action)
    if columns["truncated"]:
        truncated = parser.parse_flags(columns["truncated"][0], may_be_empty=True)
    is_end = is_last | terminated | truncated
    if columns["next_state"] or is_one_step:
        is_blank = find_empty_rows(columns["next_state"] or columns["state"])[rows]
        if not columns["terminated"]:
            terminated |= is_blank & ~truncated & (is_last | (not columns["episode"]))
            is_end |= terminated
        if (is_blank & ~is_end).any() and not find_empty_rows(columns["state"])[rows].any():
            problem = "but the episode does not end in this row"
            parser.reject_rows(columns["next_state"][0].select_rows(rows), is_blank & ~is_end, problem)
        has_successor = ~terminated & ~(is_blank & is_end)
        return _Steps(rows, rows, has_successor, terminated, truncated, is_end, is_latest)
    # An episode may end with a row that has only its final state.
    follows_end = np.roll(is_end & ~is_last, 1) & find_empty_rows(columns["reward"])[rows]
    if (is_final := has_no_action & (is_end | follows_end)).all():
        raise UsageError(f"{table.name} has no row with an action")
    precedes_final = np.roll(is_final, -1) & ~is_last
    flags = [x | (precedes_final & np.roll(x, -1)) for x in (terminated, truncated, is_end, is_latest)]
    has_successor = ~flags[0] & (~is_end | precedes_final)
    return _Steps(*(array[~is_final] for array in (rows, np.roll(rows, -1), has_successor, *flags)))


def _encode_states(
    table: Table, columns: _Columns, steps: _Steps, prefer_finite: bool
) -> tuple[LabelledObservations, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the space, the states, the successors, and the number of missing cells in each of those, [N]."""
    parser = CellParser(table, steps.rows)
    successor_parser = CellParser(table, steps.successor_rows[steps.has_successor])
    successor_columns = columns.pop("next_state") or columns["state"]
    (states, shape), successors = parser.parse_states(columns.pop("state")), []
    if steps.has_successor.any():
        successors = successor_parser.parse_states_like(successor_columns, [x.labels for x in states])
    del successor_columns
    missing_counts = np.zeros((2, len(steps.rows)), np.int32)
    for column in states:
        missing_counts[0] += (is_empty := column.find_empty_cells())
        parser.reject_rows(column, is_empty & is_empty.all(), "like every cell of this column")
    space, observation = infer_observations(states, successors, shape, prefer_finite)
    next_observation = observation.copy()
    if successors:
        missing_counts[1, steps.has_successor] = sum(column.find_empty_cells() for column in successors)
        next_observation[steps.has_successor], is_known = space.encode_columns(successors)
        if not space.finite:
            column = min(successors, key=lambda column: column.labels is None)
            successor_parser.reject_rows(column, ~is_known, "in a next state that does not match the states")
    return space, observation, next_observation, missing_counts[0], missing_counts[1]


def _create_dataset(
    table: Table, columns: _Columns, steps: _Steps, may_terminate: bool, prefer_finite: bool
) -> Dataset:
    """Consumes `columns`, to limit the peak memory. `terminated=false` makes `may_terminate` False."""
    parser, has_flags = CellParser(table, steps.rows), bool(columns.pop("terminated"))
    has_identifiers, has_steps = bool(columns.pop("episode")), bool(columns.pop("step"))
    is_ordered = has_steps or not columns["next_state"]
    actions, action = infer_actions(parser.parse_actions(columns.pop("action")))
    reward = parser.parse_numbers(columns.pop("reward")[0])
    space, observation, successor, missing_counts, successor_missing_counts = _encode_states(
        table, columns, steps, prefer_finite
    )
    has_successor, terminated = steps.has_successor.copy(), steps.terminated.copy()
    if space.finite:  # with a missing cell, a successor that is not among the states may be any of them
        has_successor &= (successor < space.size) | (successor_missing_counts == 0)
    is_break = (np.roll(observation, -1, 0) != successor).any(tuple(range(1, successor.ndim))) & has_successor
    is_break &= (np.roll(missing_counts, -1) == 0) & (successor_missing_counts == 0)
    if not has_flags and space.finite:
        is_terminal = episodes.find_terminal_successors(successor * has_successor, space.size, is_break)
        terminated |= is_terminal & ~steps.truncated
    starts = episodes.find_episode_starts(
        steps.is_end | terminated, is_break & (not is_ordered), has_identifiers
    )
    if not has_flags and may_terminate and starts is not None and (has_identifiers or not space.finite):
        terminated |= episodes.find_early_ends(starts, steps.is_latest, reward) & ~steps.truncated
    has_successor &= ~terminated
    successor[~has_successor] = observation[~has_successor]
    notes = []
    if not has_flags and not steps.terminated.all():
        notes.append(
            f"The log has no terminated column; {terminated.sum():,} rows were inferred to terminate."
        )

    propensity = None
    if columns["propensity"]:
        propensity = parser.parse_numbers(columns["propensity"][0], is_probability=True)
    masks = next_masks = None
    for column in columns["allowed_actions"]:
        actions, masks = replace(actions, mask_column=column.name), parser.parse_action_masks(column, actions)
        is_forbidden = ~masks[np.arange(len(action)), action]
        parser.reject_rows(column.select_rows(steps.rows), is_forbidden, "which lacks this row's action")
        is_continued = np.zeros_like(has_successor) if starts is None else ~np.roll(starts, -1) & ~is_break
        next_masks = np.roll(masks, -1, 0) | ~is_continued[:, None]
    return Dataset(
        name=table.name,
        observations=space,
        actions=actions,
        observation=observation,
        action=action,
        reward=reward,
        next_observation=successor.clip(max=space.size) if space.finite else successor,
        terminated=terminated,
        is_transition=terminated | has_successor,
        is_episode_start=starts,
        propensity=propensity,
        allowed_actions=masks,
        next_allowed_actions=next_masks,
        row_counts={"missing state cells": missing_counts.sum()},
        notes=notes,
    )
