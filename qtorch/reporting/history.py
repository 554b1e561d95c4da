"""What a run records of its progress: curves, and frames of the first learner's values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.inference.policy import Policy
from qtorch.reporting.layouts import StateLayout, create_layout
from qtorch.types import EnvSpec, Metrics, Point, StateDict

type CountedPoint = tuple[int, float, float, int]  # a Point, and the number of learners that it summarizes


def summarize_groups(step: int, metrics: Metrics, groups: Sequence[slice]) -> list[dict[str, CountedPoint]]:
    """Return the mean and standard deviation of each metric, [L], for consecutive groups of learners.

    A learner whose value is NaN does not count, and a tag that none of a group's learners has is omitted.
    """
    values = np.stack([tensor.numpy(force=True) for tensor in metrics.values()])
    starts, sizes = [group.start for group in groups], [group.stop - group.start for group in groups]
    is_known = ~np.isnan(values)
    counts = np.add.reduceat(is_known, starts, 1, dtype=np.int64)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(np.where(is_known, values, 0), starts, 1) / counts
        squares = np.where(is_known, values - means.repeat(sizes, 1), 0) ** 2
        deviations = np.sqrt(np.add.reduceat(squares, starts, 1) / counts)
    rows = zip(means.T.tolist(), deviations.T.tolist(), counts.T.tolist(), strict=True)
    groups_points = (zip(metrics, *row, strict=True) for row in rows)
    return [
        {tag: (step, mean, deviation, count) for tag, mean, deviation, count in points if mean == mean}
        for points in groups_points
    ]


def summarize_metrics(step: int, metrics: Metrics) -> dict[str, Point]:
    """Summarize all the learners as one group."""
    (points,) = summarize_groups(step, metrics, [slice(0, len(next(iter(metrics.values()))))])
    return {tag: point[:3] for tag, point in points.items()}


class Frame(NamedTuple):
    """One learner at one step. Each tensor has an entry for each of the layout's observations."""

    step: int
    value: Tensor  # max Q; NaN where an agent never acts
    action: Tensor  # the greedy action; −1 where no action is preferred
    visits: Tensor | None  # None if they were not counted


def find_unlearned_states(q: Tensor, initial_q: float) -> Tensor:
    """Return [S]: whether all of a state's allowed actions tie. q, [S, A], is −inf at masked actions.

    A tie counts at any value, because centering shifts the rows that were never updated. A single allowed
    action counts only at `initial_q`.
    """
    is_masked, value = q.isneginf(), q.amax(-1)
    is_tied = ((q == value[:, None]) | is_masked).all(-1)
    return is_tied & ((value == initial_q) | (is_masked.sum(-1) < q.shape[1] - 1))


def select_ranked_states(actions: Tensor, visits: Tensor | None, count: int) -> np.ndarray:
    """Return the most visited display indices, or the first that have an action. Both tensors are [C]."""
    scores = (actions >= 0 if visits is None else visits).float()
    return scores.argsort(descending=True, stable=True)[: scores.count_nonzero().clamp(1, count)].numpy()


def compute_greedy_values(
    layout: StateLayout, env_spec: EnvSpec, policy: Policy, initial_q: float
) -> tuple[Tensor, Tensor]:
    """Return a Frame's value and action."""
    q = policy.compute_masked_q_values(layout.observations)
    value, action = q.amax(-1), q.argmax(-1).masked_fill(find_unlearned_states(q, initial_q), -1)
    if (mdp := env_spec.mdp) is not None:
        unreachable = ~torch.isin(layout.observations, mdp.state_observations[mdp.reachable])
        value, action = value.masked_fill(unreachable, torch.nan), action.masked_fill(unreachable, -1)
    return value, action.short()


class ValueHistory:
    """A bounded number of frames: geometrically spaced at first, then evenly."""

    def __init__(self, env_spec: EnvSpec, settings: Settings) -> None:
        self._env_spec, self._initial_q = env_spec, settings.initial_q
        self.layout = layout = create_layout(env_spec, settings)
        self.frames: list[Frame] = []
        state_count = len(layout.observations) if layout else 0
        is_counted = state_count * env_spec.actions.size <= limits.TABLE_CELLS
        self.visit_indexer = layout.create_indexer(settings.device) if layout and is_counted else None
        self._capacity = min(48, 2**21 // max(state_count, 1) + 1)

    def is_frame_due(self, step: int, progress: float) -> bool:
        previous_step = self.frames[-1].step if self.frames else 0
        if self.visit_indexer is None or step <= previous_step:
            return False
        elapsed_fraction = (step - previous_step) / step * progress
        if progress >= 1 or self._capacity < 24:  # a frame of a large layout is slow to compute
            return progress >= 1 or elapsed_fraction >= 1 / self._capacity
        return step >= 1.4 * previous_step or elapsed_fraction >= 0.1

    def add_frame(self, step: int, policy: Policy, visit_counts: Tensor) -> None:
        """visit_counts: [C, A], indexed by `visit_indexer`."""
        layout, visits = self.layout, visit_counts.sum(1).float().cpu()
        assert layout is not None
        if layout.aliases is not None:
            visits = torch.zeros_like(visits).index_add(0, layout.aliases, visits)
        if len(self.frames) >= self._capacity:
            del self.frames[-2::-2]
        value, action = compute_greedy_values(layout, self._env_spec, policy, self._initial_q)
        self.frames.append(Frame(step, value, action, visits))

    def state_dict(self) -> StateDict:
        columns = zip(Frame._fields, zip(*self.frames, strict=True), strict=False)
        return {name: torch.stack(list(map(torch.as_tensor, column))) for name, column in columns}

    def load_state_dict(self, state: StateDict) -> None:
        if state and self.layout and state["value"].shape[1] == len(self.layout.observations):
            rows = zip(state["step"].tolist(), state["value"], state["action"], state["visits"], strict=True)
            self.frames = [Frame(*row) for row in rows]
