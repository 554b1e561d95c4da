"""The order of a log's rows, and where its episodes start and terminate."""

from typing import NamedTuple

import numpy as np

from qtorch.logs.cells import CellParser
from qtorch.logs.labels import convert_to_labels
from qtorch.logs.table import Column

_MIN_TERMINAL_VISITS = 3
_MAX_BREAK_SHARE = 0.25  # above this share of rows that do not continue the previous one, a log is shuffled


class RowOrder(NamedTuple):
    """Each array is [N], grouped by episode."""

    rows: np.ndarray  # indices into the table
    is_last: np.ndarray  # of the rows with its episode identifier
    is_latest: np.ndarray  # it is at the end of the log: the episode may have gone on


def order_rows(parser: CellParser, columns: dict[str, list[Column]]) -> RowOrder:
    """Sort the rows by episode and step, and drop the exact repeats of a row that has both."""
    rows, episodes = parser.rows, np.zeros(len(parser.rows), np.int32)
    if columns["episode"]:
        episodes = convert_to_labels(parser.require_values(parser.select_scalars(*columns["episode"])))[0]
    order = np.argsort(episodes, stable=True) if columns["episode"] else slice(None)
    is_last = np.append(np.diff(episodes[order]) != 0, True)
    if not columns["step"]:
        return RowOrder(rows[order], is_last, rows[order] == rows[-1])
    steps = parser.parse_steps(*columns["step"])
    by_step = np.lexsort((steps, episodes))
    ties = np.flatnonzero((np.diff(steps[by_step]) == 0) & ~is_last[:-1])
    is_repeat = np.full(len(ties), bool(columns["episode"]))
    for column in (column for each in columns.values() for column in each):
        first, second = (column.values[rows[by_step[indices]]] for indices in (ties, ties + 1))
        is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
        is_repeat &= is_equal.all(tuple(range(1, first.ndim)))
    restarts = np.flatnonzero((np.diff(steps[order]) < 0) & ~is_last[:-1]) + 1
    if len(restarts) and not is_repeat.all():
        first_steps = steps[by_step][np.roll(is_last, 1)]
        if (steps[order][restarts] == first_steps[episodes[order][restarts]]).all():
            is_last[restarts - 1] = True  # an identifier was reused, as when logs are concatenated
            return RowOrder(rows[order], is_last, steps[order] == steps.max())
        if not columns["next_state"]:
            is_conflict = np.isin(np.arange(len(rows)), by_step[ties[~is_repeat] + 1])
            problem = "as in another row of its episode, so their order is unknown; give each its own step"
            parser.reject_rows(columns["step"][0].select_rows(rows), is_conflict, problem)
    by_step, is_last = (np.delete(array, ties[is_repeat]) for array in (by_step, is_last))
    return RowOrder(rows[by_step], is_last, steps[by_step] == steps.max())


def find_terminal_successors(successor: np.ndarray, state_count: int, is_break: np.ndarray) -> np.ndarray:
    """Return which rows lead to a state with no logged action, unless a short log explains that.

    All are [N]. `successor` indexes such states from `state_count` upward. They are terminal if they recur,
    or if they account for most of the rows that the next row does not continue, `is_break`.
    """
    has_no_action = successor >= state_count
    if 2 * has_no_action.sum() > is_break.sum():
        return has_no_action
    return has_no_action & (np.bincount(successor) >= _MIN_TERMINAL_VISITS)[successor]


def find_episode_starts(is_end: np.ndarray, is_break: np.ndarray, has_identifiers: bool) -> np.ndarray | None:
    """Without identifiers, an episode also ends where `is_break`. Return None if the rows are shuffled."""
    if (is_break & ~is_end).sum() > _MAX_BREAK_SHARE * (~is_end).sum():
        return None
    return np.append(True, (is_end if has_identifiers else is_end | is_break)[:-1])


def find_early_ends(is_start: np.ndarray, is_latest: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """Return the last rows of the episodes that neither a time limit nor the end of the log explains.

    If only last rows have a reward, they hold the outcomes, and all of them terminate. All are [N].
    """
    is_end = np.roll(is_start, -1)
    if reward[~is_end].any():
        lengths = np.diff(np.flatnonzero(is_end), prepend=-1)
        is_end[is_end] = (lengths < lengths.max()) & ~is_latest[is_end]
    return is_end
