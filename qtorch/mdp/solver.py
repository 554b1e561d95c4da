"""The exact solver for finite MDPs. It only evaluates: no learner sees its results.

It is value iteration (Sutton and Barto, section 4.4) in float64, which skips the states that have converged.
States are the last axis of every array here, so that each operation runs along contiguous rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.mdp.graph import sort_unique
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies

_MIN_SWEEP_WORK = 20_000  # the fixed cost of a sweep, in outcomes
_TIE_TOLERANCE = 1e-9  # relative to the magnitude of the state's value
_UNDERFLOW = 1e-200  # relative to the largest reward


@dataclass(frozen=True)
class Solution:
    q: Tensor  # Q*, [S, A]: 0 in unreachable states, −inf for masked actions
    optimal: Tensor  # the actions that tie for the maximum, [S, A]
    policy: Tensor  # one γ-optimal policy, [S]
    outcome: PolicyOutcome  # of that policy, under the time limit
    ceiling: float  # the best return under the time limit, for a policy that may depend on the time

    @property
    def optimal_return(self) -> float:
        return float(self.outcome.returns)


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


class _Solver:
    """An MDP's arrays as [K, A, S], with rewards divided by `scale`. Unreachable states have no outcomes."""

    def __init__(self, mdp: FiniteMDP, reward: Tensor, max_work: int) -> None:
        def transpose(array: Tensor) -> np.ndarray:
            return np.ascontiguousarray(array.numpy().T)

        self.max_work, self.reachable = max_work, mdp.reachable.numpy()
        self.allowed = transpose(mdp.allowed) | ~self.reachable
        self.next_state, self.terminated = transpose(mdp.next_state), transpose(mdp.terminated)
        probability = transpose(mdp.probability)
        self.probability = probability / probability.sum(0) * (self.allowed & self.reachable)
        self.continuation = self.probability * ~self.terminated
        self.reward = transpose(reward) * (self.probability > 0)
        self.scale = 2.0 ** int(np.frexp(abs(self.reward).max())[1])  # a power of two divides exactly
        self.reward /= self.scale
        self.zeros = np.zeros(mdp.states)

    def create_operator(self, reward: np.ndarray, weight: np.ndarray, allowed: np.ndarray) -> BellmanOperator:
        """reward, weight: [K, A, S]; allowed: [A, S]."""
        expected_reward = np.where(allowed, (self.probability * reward).sum(0), -np.inf)
        return BellmanOperator(expected_reward, weight, self.next_state)

    def solve_discounted(self, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return Q* and the optimal actions, both [A, S], and a policy, [S]."""
        # Far from the goal, values differ from that of an endless episode by less than float64 resolves.
        # Subtracting that baseline keeps the differences, and leaves most states converged from the start.
        step_reward, step_rewards = 0.0, self.reward[self.continuation > 0]
        if len(step_rewards) and gamma ** len(self.zeros) < 1e-6:
            step_reward = np.partition(step_rewards, len(step_rewards) // 2)[len(step_rewards) // 2]
        baseline = step_reward / (1 - gamma)
        reward = self.reward - np.where(self.terminated, baseline, step_reward)
        operator = self.create_operator(reward, gamma * self.continuation, self.allowed)
        value, magnitude = iterate_values(operator, self.zeros, self.max_work)
        # What remains of a transient that decays to zero could outweigh a distant reward.
        if (is_residue := abs(value) < _TIE_TOLERANCE * magnitude).any():
            value, _ = iterate_values(operator, np.where(is_residue, 0, value), self.max_work)
        q = operator.compute_q(value)
        optimal, policy = _find_ties(q, abs(value)), q.argmax(0)
        if (is_underflow := abs(value) < _UNDERFLOW).any() and value[is_underflow].any():
            is_target = ~is_underflow[self.next_state] & (value[self.next_state] > 0) & ~self.terminated
            policy = np.where(is_underflow, self._minimize_time_to(is_target, 1.0, optimal), policy)
        return q + baseline * self.reachable, optimal, policy

    def solve_undiscounted(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `solve_discounted`, for γ = 1. An idle action begins an episode's remainder with no reward."""
        operator = self.create_operator(self.reward, self.continuation, self.allowed)
        value, magnitude = iterate_values(operator, self.zeros, self.max_work, may_diverge=True)
        is_idle = self._find_idle_actions(operator)
        can_idle = is_idle.any(0)
        if self.reward.min() < 0 and (value[can_idle] > 0).any():
            # Iterating from zero overestimates if a policy can idle, and collect a reward just before the
            # last sweep without its later cost. Iterating from a lower bound does not.
            lower_bound = np.where(can_idle, 0, value - value.max())
            value, magnitude = iterate_values(operator, lower_bound, self.max_work, may_diverge=True)
        q = operator.compute_q(value)
        optimal = _find_ties(q, magnitude)
        # Waiting ties with progress, so prefer termination, or idling if no reward is left to collect.
        is_final = is_idle & (abs(value) <= _TIE_TOLERANCE * magnitude)
        preference = np.where(self.terminated, 1.0, 1e-3)
        return q, optimal, self._minimize_time_to(self.terminated | is_final, preference, optimal)

    def _find_idle_actions(self, operator: BellmanOperator) -> np.ndarray:
        """Return the actions after which a policy can keep every expected reward at zero, [A, S]."""
        is_zero = operator.reward == 0
        risk = BellmanOperator(is_zero - 1.0, self.continuation * is_zero, self.next_state)
        return risk.compute_q(iterate_values(risk, self.zeros, self.max_work, tolerance=0.5)[0]) == 0

    def _minimize_time_to(
        self, is_target: np.ndarray, preference: np.ndarray | float, allowed: np.ndarray
    ) -> np.ndarray:
        """Return a policy, [S], of `allowed` actions that reaches a target outcome, [K, A, S], soonest."""
        gamma = max(0.99, 1 - 400 / len(self.zeros))  # gamma^S must not underflow
        weight = gamma * self.continuation * ~is_target
        operator = self.create_operator(is_target * preference, weight, allowed)
        return operator.compute_q(iterate_values(operator, self.zeros, self.max_work)[0]).argmax(0)

    def compute_ceiling(self, start: np.ndarray, horizon: int) -> float:
        """Backward induction over `horizon` steps. start: [S]."""
        operator = self.create_operator(self.reward, self.continuation, self.allowed)
        max_step_reward = self.reward.max(where=self.continuation > 0, initial=-1.0)
        if len(self.next_state) == 1 and max_step_reward < 0:
            # A shortest-path problem: if timeouts are excluded, each sweep changes only a few states.
            timeout_value = np.full_like(self.zeros, -1 / _UNDERFLOW)
            value, _ = iterate_values(operator, timeout_value, self.max_work, horizon=horizon, tolerance=0)
            if value[start > 0].min() >= horizon * max_step_reward:
                return float(start @ value) * self.scale
        value, _ = iterate_values(operator, self.zeros, self.max_work, horizon=horizon)
        return float(start @ value) * self.scale

    def solve(self, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
        q, optimal, policy = self.solve_discounted(gamma) if gamma < 1 else self.solve_undiscounted()
        return torch.from_numpy(q.T * self.scale), torch.from_numpy(optimal.T), torch.from_numpy(policy)


def _find_ties(q: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
    """q and the result: [A, S]; magnitude: [S]."""
    return q >= q.max(0) - _TIE_TOLERANCE * (magnitude + _UNDERFLOW)


def compute_optimal_policy(
    mdp: FiniteMDP, gamma: float, reward: Tensor | None = None, work: int = limits.SOLVER_WORK
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Q* and the optimal actions, both [S, A], and one optimal policy, [S].

    `reward`, [S, A, K], replaces the MDP's own. `work` limits the outcomes processed.
    """
    return _Solver(mdp, mdp.reward if reward is None else reward, work).solve(gamma)


def solve_mdp(mdp: FiniteMDP, gamma: float, horizon: int, work: int = limits.SOLVER_WORK) -> Solution:
    solver = _Solver(mdp, mdp.reward, work)
    q, optimal, policy = solver.solve(gamma)
    outcome = evaluate_policies(mdp, policy[None], horizon)
    ceiling = solver.compute_ceiling((mdp.start / mdp.start.sum()).numpy(), horizon)
    # The two sums round differently, and the ceiling must not be below a return that a policy achieves.
    return Solution(q, optimal, policy, outcome, max(ceiling, float(outcome.returns)))
