"""A log as arrays of transitions, ordered by episode, with the spaces that its labels define."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qtorch.config.parsing import COLUMN_ROLES
from qtorch.errors import UsageError
from qtorch.logs import labels
from qtorch.logs.cells import CellParser
from qtorch.logs.column_roles import resolve_column_roles
from qtorch.logs.table import open_table

_MIN_TERMINAL_VISITS = 3
_MAX_BREAK_SHARE = 0.25  # above this share of rows that do not continue the previous one, a log is shuffled


@dataclass(frozen=True)
class Dataset:
    """N logged steps. The steps of an episode are consecutive and in order. Each array is [N] or [N, D]."""

    name: str
    observations: labels.LabelledObservations
    actions: labels.LabelledActions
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


def load_dataset(
    data: Any, columns: Mapping[str, Sequence[str]] | None = None, prefer_finite: bool = False
) -> Dataset:
    """`data` is a path, a DataFrame or a dictionary. `prefer_finite` accepts states that do not recur."""
    return _LogReader(data, columns or {}).create_dataset(prefer_finite)


class _LogReader(CellParser):
    """Narrows `rows` to the N rows that have an action, in order. Each array is [N]."""

    def __init__(self, data: Any, mapping: Mapping[str, Sequence[str]]) -> None:
        mapped_names = [part for items in mapping.values() for item in items for part in item.split("+")]
        table = open_table(data, [*COLUMN_ROLES, *mapped_names])
        roles = resolve_column_roles(table.column_names, mapping, table.name)
        self.declaration = "" if roles["terminated"] else "".join(mapping.get("terminated", ())).lower()
        has_links = any(roles[role] for role in ("episode", "terminated", "truncated", "next_state"))
        self.is_one_step = self.declaration == "true" or not (self.declaration == "false" or has_links)
        if not roles["episode"] and (self.is_one_step or roles["next_state"]):
            roles["step"] = []  # no row depends on another
        columns = table.read_columns([name for names in roles.values() for name in names])
        self.columns = {role: [columns[name] for name in names] for role, names in roles.items()}
        is_empty = np.all([column.find_empty_cells() for column in columns.values()], 0)
        if is_empty.all():
            raise UsageError(f"{table.name} has no rows")
        super().__init__(table, np.flatnonzero(~is_empty).astype(np.int32))
        self.counts: dict[str, Any] = {"read": len(is_empty), "used": 0, "empty": is_empty.sum()}

    def _find_empty_rows(self, role: str) -> np.ndarray:
        return np.all([column.find_empty_cells() for column in self.columns[role]], 0)[self.rows]

    def _order_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows sorted by episode and step, without the exact repeats of a row that has both.

        Also return which are the last with their episode identifier, and which are at the end of the log.
        """
        rows, columns, episodes = self.rows, self.columns, np.zeros(len(self.rows), np.int32)
        for column in columns["episode"]:
            episodes = labels.convert_to_labels(self.require_values(self.select_scalars(column)))[0]
        order = np.argsort(episodes, stable=True) if columns["episode"] else slice(None)
        is_last = np.append(np.diff(episodes[order]) != 0, True)
        if not columns["step"]:
            return rows[order], is_last, rows[order] == rows[-1]
        steps = self.parse_steps(*columns["step"])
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
                return rows[order], is_last, steps[order] == steps.max()
            if not columns["next_state"]:
                is_conflict = np.isin(np.arange(len(rows)), by_step[ties[~is_repeat] + 1])
                problem = "as in another row of its episode, so their order is unknown; correct the steps"
                self.reject_rows(columns["step"][0].select_rows(rows), is_conflict, problem)
        by_step, is_last = (np.delete(array, ties[is_repeat]) for array in (by_step, is_last))
        return rows[by_step], is_last, steps[by_step] == steps.max()

    def _link_rows(self) -> tuple[np.ndarray, ...]:
        """Find each row's successor: in its `next_state` columns, or else in the next row of its episode.

        Return the table's row that has it, whether it exists, and terminated, truncated, is_end, is_latest.
        """
        rows, is_last, is_latest = self._order_rows()
        self.counts["exact repeats"], self.rows = len(self.rows) - len(rows), rows
        columns, has_no_action = self.columns, self._find_empty_rows("action")
        terminated, truncated = np.full(len(rows), self.is_one_step), np.zeros(len(rows), bool)
        for column in columns["terminated"]:
            terminated = self.parse_flags(column, may_be_empty=has_no_action)
        for column in columns["truncated"]:
            truncated = self.parse_flags(column, may_be_empty=True)
        is_end = is_last | terminated | truncated
        if columns["next_state"] or self.is_one_step:
            is_blank = self._find_empty_rows("next_state" if columns["next_state"] else "state")
            if not columns["terminated"]:
                terminated |= is_blank & ~truncated & (is_last | (not columns["episode"]))
                is_end |= terminated
            if (is_blank & ~is_end).any() and not self._find_empty_rows("state").any():
                problem = "but the episode does not end in this row"
                self.reject_rows(columns["next_state"][0].select_rows(rows), is_blank & ~is_end, problem)
            return rows, ~terminated & ~(is_blank & is_end), terminated, truncated, is_end, is_latest
        # An episode may end with a row that has only its final state.
        follows_end = np.roll(is_end & ~is_last, 1) & self._find_empty_rows("reward")
        if (is_final := has_no_action & (is_end | follows_end)).all():
            raise UsageError(f"{self.table.name} has no row with an action")
        precedes_final = np.roll(is_final, -1) & ~is_last
        flags = [x | (precedes_final & np.roll(x, -1)) for x in (terminated, truncated, is_end, is_latest)]
        has_successor = ~flags[0] & (~is_end | precedes_final)
        self.counts["final states"], self.rows = is_final.sum(), rows[~is_final]
        return tuple(array[~is_final] for array in (np.roll(rows, -1), has_successor, *flags))

    def _encode_states(self, rows: np.ndarray, has_successor: np.ndarray, prefer_finite: bool) -> tuple:
        """Return the space, the states, the successors, and the number of missing cells in those, [2, N]."""
        parser = CellParser(self.table, rows[has_successor])
        columns, successors = self.columns.pop("state"), self.columns.pop("next_state")
        states = self.parse_components(columns)
        shape = [] if [x.name for x in states] == [columns[0].name] else [len(states)]
        shape = list(columns[0].values.shape[1:] if len(columns) == 1 else ()) or shape
        known_labels = [column.labels for column in states]
        successors = parser.parse_components(successors or columns, known_labels) if len(parser.rows) else []
        del columns
        missing_counts = np.zeros((2, len(self.rows)), np.int32)
        for column in states:
            missing_counts[0] += (is_empty := column.find_empty_cells())
            self.reject_rows(column, is_empty & is_empty.all(), "like every cell of this column")
        space, observation = labels.infer_observations(states, successors, shape, prefer_finite)
        next_observation = observation.copy()
        if successors:
            missing_counts[1, has_successor] = sum(column.find_empty_cells() for column in successors)
            next_observation[has_successor], is_known = space.encode_columns(successors)
            if not space.finite:
                column = min(successors, key=lambda column: column.labels is None)
                parser.reject_rows(column, ~is_known, "in a next state that does not match the states")
        return space, observation, next_observation, missing_counts

    def create_dataset(self, prefer_finite: bool) -> Dataset:
        """Consumes `columns`, to limit the peak memory."""
        columns = self.columns
        rows, has_successor, terminated, truncated, is_end, is_latest = self._link_rows()
        is_ordered = bool(columns.pop("step")) or not columns["next_state"]
        is_inferred = not (columns.pop("terminated") or terminated.all())
        has_identifiers = bool(columns.pop("episode"))
        actions, action = labels.infer_actions(
            list(map(self.require_values, self.parse_components(columns.pop("action"), has_markers=False)))
        )
        reward = self.parse_numbers(*columns.pop("reward"))
        space, observation, successor, missing = self._encode_states(rows, has_successor, prefer_finite)
        if space.finite:  # with a missing cell, a successor that is not among the states may be any of them
            has_successor &= (successor < space.size) | (missing[1] == 0)
        # A break is a row that the next row does not continue.
        is_break = (np.roll(observation, -1, 0) != successor).any(tuple(range(1, successor.ndim)))
        is_break &= has_successor & (np.roll(missing[0], -1) == 0) & (missing[1] == 0)
        if is_inferred and space.finite:
            # A state with no logged action has an index from S upward. It is terminal, unless a short log
            # explains it: such states must recur, or account for most of the breaks.
            is_terminal = has_successor & (successor >= space.size)
            if 2 * is_terminal.sum() <= is_break.sum():
                visit_counts = np.bincount(successor, has_successor)
                is_terminal &= (visit_counts >= _MIN_TERMINAL_VISITS)[successor]
            terminated |= is_terminal & ~truncated
        is_end, starts = is_end | terminated, None
        if is_ordered or (is_break & ~is_end).sum() <= _MAX_BREAK_SHARE * (~is_end).sum():
            starts = np.append(True, (is_end if has_identifiers or is_ordered else is_end | is_break)[:-1])
            if is_inferred and self.declaration != "false" and (has_identifiers or not space.finite):
                terminated |= _find_early_ends(starts, is_latest, reward) & ~truncated
        has_successor &= ~terminated
        successor[~has_successor] = observation[~has_successor]
        note = f"The log has no terminated column; {terminated.sum():,} rows were inferred to terminate."
        if is_bandit := self.is_one_step and not self.declaration:
            note = "The log has no next_state, terminated or episode column, so each row is an episode."

        propensity = masks = next_masks = None
        for column in columns["propensity"]:
            propensity, problem = self.parse_numbers(column), "but must be above 0 and at most 1"
            self.reject_rows(self.select_scalars(column), (propensity <= 0) | (propensity > 1), problem)
        for column in columns["allowed_actions"]:
            masks = self.parse_action_masks(column, actions)
            is_forbidden = ~masks[np.arange(len(action)), action]
            self.reject_rows(column.select_rows(self.rows), is_forbidden, "which lacks this row's action")
            is_continued = np.zeros_like(is_break) if starts is None else ~np.roll(starts, -1) & ~is_break
            next_masks = np.roll(masks, -1, 0) | ~is_continued[:, None]
        if not (is_transition := terminated | has_successor).any():
            raise UsageError(f"{self.table.name} has no transition: no row terminates or has a next state")
        self.counts |= {"used": len(action), "without a successor": (~is_transition).sum()}
        self.counts["missing state cells"] = missing[0].sum()
        return Dataset(
            name=self.table.name,
            observations=space,
            actions=actions,
            observation=observation,
            action=action,
            reward=reward,
            next_observation=successor.clip(max=space.size) if space.finite else successor,
            terminated=terminated,
            is_transition=is_transition,
            is_episode_start=starts,
            propensity=propensity,
            allowed_actions=masks,
            next_allowed_actions=next_masks,
            row_counts={phrase: int(count) for phrase, count in self.counts.items() if count},
            notes=[note] if is_inferred or is_bandit else [],
        )


def _find_early_ends(is_start: np.ndarray, is_latest: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """Return the last rows of the episodes that neither a time limit nor the end of the log explains.

    If only last rows have a reward, they hold the outcomes, and all of them terminate. All are [N].
    """
    is_end = np.roll(is_start, -1)
    if reward[~is_end].any():
        lengths = np.diff(np.flatnonzero(is_end), prepend=-1)
        is_end[is_end] = (lengths < lengths.max()) & ~is_latest[is_end]
    return is_end
