"""TD targets, and the next-state values that distinguish the rules (Sutton and Barto, chapter 6).

q: [L, N, A]; mask: the allowed actions, [L, N, A], or None for all.
"""

import math
from typing import Any, NamedTuple

from qtorch.kernels.primitives import Value, where
from qtorch.kernels.rows import Row, map_row, reduce_max

_NEGATIVE_INFINITY = -math.inf


def td_target(reward: Value, next_value: Value, terminated: Value, gamma: Value) -> Value:
    """Return r + γ·V(s′), with V(s′) = 0 after termination. gamma: [L, 1]; the others: [L, N]."""
    return reward + gamma * where(terminated, 0.0, next_value)


def _mask_value(value: Value, allowed: Value) -> Value:
    return where(allowed, value, _NEGATIVE_INFINITY)


def mask_values(q: Row, mask: Row) -> Row:
    """Return q with −∞ for the actions that are not allowed."""
    if mask is None:
        return q
    return map_row(_mask_value, q, mask, ())


def best_value(q: Row, mask: Row = None) -> Value:
    """Return max Q over the allowed actions, [L, N]."""
    return reduce_max(mask_values(q, mask))


class NextState(NamedTuple):
    """Everything from which a rule may compute V(s′)."""

    q: Row  # Q(s′,·), from the estimate that is being updated
    other_q: Row  # from the second estimate of a double table; otherwise the same as q
    mask: Row
    action: Value  # a′, the next action. Only a rule with `samples_next_action` may read it
    exploration: Any  # the behavior policy; see BehaviorPolicy
    epsilon: Value
    uniform: Value  # a random number in [0, 1)
