"""Value iteration (Sutton and Barto, section 4.4) in float64, which skips the states that have converged.

States are the last axis of every array here, so that each operation runs along contiguous rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qtorch.errors import UsageError
from qtorch.mdp.graph import sort_unique

_MIN_SWEEP_WORK = 20_000  # the fixed cost of a sweep, in outcomes


@dataclass(frozen=True)
class BellmanOperator:
    """Q(s,a) = reward(s,a) + Σₖ weight(s,a,k) · V(next_state(s,a,k))."""

    reward: np.ndarray  # expected, [A, S]; −inf for a masked action
    weight: np.ndarray  # γ × the probability of a non-terminal outcome, [K, A, S]
    next_state: np.ndarray  # [K, A, S]

    def compute_q(self, value: np.ndarray, states: np.ndarray | None = None) -> np.ndarray:
        """value: [S]; the result: [A, S], or [A, len(states)]."""
        arrays = (self.reward, self.weight, self.next_state)
        reward, weight, next_state = arrays if states is None else (x.take(states, -1) for x in arrays)
        next_value = value.take(next_state, mode="clip")  # the indices are valid, and "clip" skips the check
        next_value *= weight
        return reward + (next_value[0] if len(weight) == 1 else next_value.sum(0))

    @cached_property
    def _reverse_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The predecessors of state s are sources[offsets[s] : offsets[s + 1]]."""
        state_count = self.reward.shape[1]
        edges = sort_unique((self.next_state * state_count + np.arange(state_count))[self.weight > 0])
        targets, sources = np.divmod(edges, state_count)
        return np.append(0, np.bincount(targets, minlength=state_count).cumsum()), sources

    def find_predecessors(self, states: np.ndarray) -> np.ndarray:
        offsets, sources = self._reverse_edges
        ends = offsets[states + 1]
        counts = ends - offsets[states]
        return sort_unique(sources[np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())])


def iterate_values(
    operator: BellmanOperator,
    value: np.ndarray,
    max_work: int,
    *,
    horizon: int | None = None,
    tolerance: float = 1e-13,
    may_diverge: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply V ← max Q to `value`, [S], until it converges or for `horizon` sweeps.

    Return V and the largest magnitude that each state's value had, both [S]. The tolerance is relative to
    that magnitude, because discounting makes distant states' values far smaller than the largest one.
    `max_work` limits the outcomes processed. `may_diverge` is for γ = 1.
    """
    value, magnitude = value.copy(), abs(value)
    state_count, outcomes_per_state = len(value), operator.weight[..., 0].size
    states: np.ndarray | None = None  # those that can change; None for all
    sweep_count, work = 0, 0
    next_check, previous_change = 2 * state_count + 1000, math.inf
    while sweep_count != horizon:
        selection = slice(None) if states is None else states
        new_value, old_value = operator.compute_q(value, states).max(0), value[selection]
        change = abs(new_value - old_value)
        changed = (change > tolerance * magnitude[selection]).nonzero()[0]
        if not len(changed):
            break
        sweep_count += 1
        work += max(len(change) * outcomes_per_state, _MIN_SWEEP_WORK)
        if work > max_work:
            raise UsageError(
                f"the solver has not converged after {sweep_count:,} sweeps; "
                f"use a lower {'--gamma' if horizon is None else '--max-episode-steps'}"
            )
        is_damped = previous_change < math.inf
        if is_damped:  # the values of a periodic chain oscillate without damping
            new_value = (new_value + old_value) / 2
        if may_diverge and sweep_count == next_check:
            if change.max() > 0.999 * previous_change:
                raise UsageError(
                    "with --gamma 1 the values are unbounded, because rewards accumulate in episodes "
                    "that need not terminate; use a --gamma below 1"
                )
            previous_change, next_check = change.max(), 2 * sweep_count
        new_value = new_value[changed]
        changed = changed if states is None else states[changed]
        value[changed] = new_value
        magnitude[changed] = np.maximum(magnitude[changed], abs(new_value))
        is_sparse = not is_damped and 8 * len(changed) + _MIN_SWEEP_WORK // outcomes_per_state < state_count
        states = operator.find_predecessors(changed) if is_sparse else None
    return value, magnitude
