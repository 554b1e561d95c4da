"""Gymnasium's transition table as arrays, and the exact score of a Q-table on it.

S states, A actions, K outcomes of an action, L learners.
"""

import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np

SCORED_TABLES = 8


class Model(NamedTuple):
    cumulative: np.ndarray  # [S, A, K], running sum of the outcomes' probabilities
    next_state: np.ndarray  # [S, A, K]
    reward: np.ndarray  # [S, A, K]
    terminated: np.ndarray  # [S, A, K]
    starts: np.ndarray  # the start states, all equally likely
    limit: int  # steps after which an episode is truncated


def load_arrays(path: str) -> Model:
    arrays = np.load(path)
    fields = [arrays[name] for name in ("probability", "next_state", "reward", "terminated")]
    return create_model(*fields, arrays["start"], int(arrays["time_limit"]))


def load_model(name: str) -> Model:
    """`name` is a Gymnasium id or an .npz file."""
    if name.endswith(".npz"):
        return load_arrays(name)
    env = gym.make(name)
    transitions = env.unwrapped.P
    outcomes = max(len(row) for actions in transitions.values() for row in actions.values())
    fields = np.zeros((env.observation_space.n, env.action_space.n, outcomes, 4))
    for state, actions in transitions.items():
        for action, row in actions.items():
            fields[state, action, : len(row)] = row
    return create_model(
        *np.moveaxis(fields, -1, 0), env.unwrapped.initial_state_distrib, env.spec.max_episode_steps
    )


def create_model(probability, next_state, reward, terminated, start, limit: int) -> Model:
    return Model(
        cumulative=probability.cumsum(-1).astype(np.float32),
        next_state=next_state.astype(np.int32),
        reward=reward.astype(np.float32),
        terminated=terminated.astype(bool),
        starts=np.flatnonzero(start).astype(np.int32),
        limit=limit,
    )


def exact_return(model: Model, table: np.ndarray) -> float:
    """Expected undiscounted return of the greedy policy under the step limit. table: [S, A]."""
    greedy = np.arange(len(table)), table.argmax(-1)
    probability = np.diff(model.cumulative[greedy], prepend=0)
    reward, next_state, goes_on = model.reward[greedy], model.next_state[greedy], ~model.terminated[greedy]
    value = np.zeros(len(table))
    for _ in range(model.limit):
        value = (probability * (reward + goes_on * value[next_state])).sum(-1)
    return float(value[model.starts].mean())


def score_tables(model: Model, tables: np.ndarray) -> dict[str, object]:
    """The report's evidence that the first few tables learned. tables: [L, S, A]."""
    start = time.perf_counter()
    scores = [round(exact_return(model, table), 5) for table in tables[:SCORED_TABLES]]
    return {"scores": scores, "score_seconds": time.perf_counter() - start}
