"""`--init` on a log: the source run's labels in the log's spaces, and its values in the log's rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qtorch.agents.tabular.source_values import compute_source_weight, find_known_states
from qtorch.config.schema import Overrides
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import LabelledActions, LabelledObservations
from qtorch.offline.environment import EnvAdapter
from qtorch.spaces import Observations
from qtorch.types import EnvSpec

_MIN_ROW_COUNT = 5  # of the source's greedy action in each state, so that it does not count as rare


def _merge_labels(old: Sequence[Any], new: Sequence[Any]) -> tuple[list[Any], np.ndarray]:
    """Return the distinct labels, with `old` first, and the index of each of `new` among them."""
    indices = {label: index for index, label in enumerate(dict.fromkeys([*old, *new]))}
    return list(indices), np.array([indices[label] for label in new])


def _list_states(space: Observations) -> list[tuple]:
    if isinstance(space, LabelledObservations):
        return [tuple(space.get_state_labels(state)) for state in range(space.size)]
    values = np.indices(space.levels).reshape(-1, space.size).T + np.array(space.low, int)
    return list(map(tuple, values.tolist()))


def extend_spaces(log: Dataset, source: EnvSpec, overrides: Overrides) -> Dataset:
    """Return `log` with the source's actions and finite states at their indices there, and its own after."""
    actions = list(map(log.actions.decode, range(log.actions.size)))
    if isinstance(source.actions, LabelledActions):
        old_actions = list(map(source.actions.decode, range(source.actions.size)))
    else:
        old_actions = [
            tuple(x) if len(x) > 1 else x[0]
            for x in source.actions.values.reshape(source.actions.size, -1).tolist()
        ]
        adapter = EnvAdapter(source, log.observations, log.actions, overrides)
        for index, label in zip(adapter.action_indices.tolist(), actions, strict=True):
            old_actions[index] = label
    labels, indices = _merge_labels(old_actions, actions)
    labels = [list(label) if isinstance(label, tuple) else label for label in labels]
    changes: dict[str, Any] = {"actions": replace(log.actions, levels=[len(labels)], labels=labels)}
    for name in ("allowed_actions", "next_allowed_actions"):
        if (mask := getattr(log, name)) is not None:
            changes[name] = np.zeros((len(mask), len(labels)), bool)
            changes[name][:, indices] = mask
    log, space = replace(log, action=indices[log.action], **changes), log.observations
    if not (space.finite and source.observations.finite):
        return log
    states, indices = _merge_labels(_list_states(source.observations), _list_states(space))
    columns, codes = zip(*(_merge_labels([], column) for column in zip(*states, strict=True)), strict=True)
    space = replace(space, high=[len(states) - 1], labels=list(columns), states=np.stack(codes).tolist())
    next_states = np.append(indices, len(states))[log.next_observation]
    return replace(
        log, observations=space, observation=indices[log.observation], next_observation=next_states
    )


def _correct_rows(log: Dataset, rows: np.ndarray, q: np.ndarray, gamma: float) -> dict[str, np.ndarray]:
    """Return the fields of the `rows`, [N], with the rewards of source_values.py, and of the added rows."""
    is_known = np.append(find_known_states(torch.from_numpy(q)).numpy(), False)
    rows = rows & log.is_transition
    states, actions, next_states = log.observation[rows], log.action[rows], log.next_observation[rows]
    pairs, terminated = states.astype(np.int64) * q.shape[1] + actions, log.terminated[rows]
    targets = log.reward[rows] + gamma * np.append(q.max(1), 0)[next_states] * ~terminated
    is_comparable = is_known[states] & (terminated | is_known[next_states])
    errors = (targets - q[states, actions]) * is_comparable
    counts, sums, squares = (np.bincount(pairs, x, q.size) for x in (is_comparable, errors, errors**2))
    variance = (squares - sums**2 / counts.clip(min=1)).sum() / max(1, (counts - 1).clip(min=0).sum())
    weights = compute_source_weight(*map(torch.as_tensor, (counts, sums, squares, variance))).numpy()
    weights *= (counts @ weights / max(1, counts.sum())) ** 2
    # A successor that starts no row has lost its label, so such a row says nothing against the source.
    is_lost = is_known[states] & ~terminated & (next_states == len(q))
    rewards = np.where(is_lost, q[states, actions], log.reward[rows] - weights[pairs] * errors)
    row_counts = np.bincount(pairs, minlength=q.size).reshape(q.shape)[np.arange(len(q)), q.argmax(1)]
    added = np.arange(len(q)).repeat((_MIN_ROW_COUNT - row_counts).clip(min=0) * is_known[:-1])
    return {
        "observation": np.append(states, added),
        "action": np.append(actions, q.argmax(1)[added]),
        "reward": np.append(rewards, q.max(1)[added]),
        "next_observation": np.append(next_states, added),
        "terminated": np.append(terminated | is_lost, np.ones(len(added), bool)),
    }


def add_source_values(
    log: Dataset, row_sets: np.ndarray, q: np.ndarray, gamma: float
) -> tuple[Dataset, np.ndarray]:
    """Return rows whose solution keeps the source's `q`, [S, A], wherever `log` does not contradict it.

    Each of `row_sets`, [F, N], gets its own copy, so that no fit depends on another's rows. Where the
    source's greedy action has few rows, terminal rows are added that pay its value.
    """
    parts = [_correct_rows(log, rows, q, gamma) for rows in row_sets]
    fields: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    fits = np.arange(len(parts)).repeat([len(part["action"]) for part in parts])
    log = replace(log, is_transition=fits >= 0, next_allowed_actions=None, **fields)
    return log, fits == np.arange(len(parts))[:, None]
