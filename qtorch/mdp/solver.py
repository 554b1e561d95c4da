"""The exact solver for finite MDPs. It only evaluates: no learner sees its results.

It is value iteration (Sutton and Barto, section 4.4) in float64, which skips the states that have converged.
States are the last axis of every array here, so that each operation runs along contiguous rows.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qtorch.config import limits
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.mdp.graph import sort_unique
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies

_MIN_SWEEP_WORK = 20_000  # the fixed cost of a sweep, in outcomes
_TIE_TOLERANCE = 1e-9  # relative to the magnitude of the state's value
_UNDERFLOW = 1e-200  # relative to the largest reward


class Solution(NamedTuple):
    q: Tensor  # Q*, [S, A]: 0 in unreachable states, −inf for masked actions
    optimal: Tensor  # the actions that tie for the maximum, [S, A]
    policy: Tensor  # one γ-optimal policy, [S]
    outcome: PolicyOutcome  # of that policy, under the time limit
    ceiling: float  # the best return under the time limit, for a policy that may depend on the time

    @property
    def optimal_return(self) -> float:
        return float(self.outcome.returns)


class _Solver:
    """An MDP's arrays as [K, A, S], with rewards divided by `scale`. Unreachable states have no outcomes."""

    def __init__(self, mdp: FiniteMDP, reward: Tensor, max_work: int) -> None:
        """`max_work` limits the outcomes that one value iteration processes."""
        arrays = (mdp.allowed, mdp.next_state, mdp.terminated, mdp.probability, reward)
        allowed, self.next_state, self.terminated, probability, rewards = (x.numpy().T.copy() for x in arrays)
        self.max_work, self.state_count, self.reachable = max_work, mdp.states, mdp.reachable.numpy()
        self.allowed = allowed | ~self.reachable
        self.probability = probability / probability.sum(0) * (allowed & self.reachable)
        self.continuation = self.probability * ~self.terminated
        self.reward = rewards * (self.probability > 0)
        self.scale = 2.0 ** int(np.frexp(abs(self.reward).max())[1])  # a power of two divides exactly
        self.reward /= self.scale

    def compute_expected_reward(self, reward: NDArray, allowed: NDArray) -> NDArray:
        """reward: [K, A, S]; allowed and the result: [A, S], with −inf for an action that is not allowed."""
        return np.where(allowed, (self.probability * reward).sum(0), -np.inf)

    @cached_property
    def _reverse_edges(self) -> tuple[NDArray, NDArray]:
        """The predecessors of state s are sources[offsets[s] : offsets[s + 1]]."""
        edges = self.next_state * self.state_count + np.arange(self.state_count)
        targets, sources = np.divmod(sort_unique(edges[self.continuation > 0]), self.state_count)
        return np.append(0, np.bincount(targets, minlength=self.state_count).cumsum()), sources

    def find_predecessors(self, states: NDArray) -> NDArray:
        offsets, sources = self._reverse_edges
        ends = offsets[states + 1]
        counts = ends - offsets[states]
        return sort_unique(sources[np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())])

    def iterate_values(
        self,
        reward: NDArray,
        weight: NDArray,
        initial_value: NDArray | float = 0.0,
        horizon: float = math.inf,
        tolerance: float = 1e-13,
        may_diverge: bool = False,
    ) -> tuple[NDArray, NDArray]:
        """Apply Q(s,a) = reward(s,a) + Σₖ weight(s,a,k) · max Q(s′,·) until it converges, or `horizon` times.

        reward: [A, S]; weight: [K, A, S]. Return Q, [A, S], and the largest magnitude that each state's value
        had, [S]. The tolerance is relative to that magnitude, because discounting makes distant states'
        values far smaller than the largest one. `may_diverge` is for γ = 1.
        """
        value, arrays = np.full(self.state_count, initial_value), (reward, weight, self.next_state)
        magnitude, outcomes_per_state = abs(value), weight[..., 0].size
        states: NDArray | None = None  # those that can change; None for all
        sweep_count, work = 1, 0
        next_check, previous_change = 2 * self.state_count + 1000, math.inf
        while sweep_count < horizon:
            selection = slice(None) if states is None else states
            q = _compute_q(value, *(arrays if states is None else [x.take(states, -1) for x in arrays]))
            new_value, old_value = q.max(0), value[selection]
            change = abs(new_value - old_value)
            changed = (change > tolerance * magnitude[selection]).nonzero()[0]
            if not len(changed):
                break
            sweep_count += 1
            work += max(len(change) * outcomes_per_state, _MIN_SWEEP_WORK)
            if work > self.max_work:
                remedy = f"use a lower {'--gamma' if horizon == math.inf else '--max-episode-steps'}"
                raise UsageError(f"the solver has not converged after {sweep_count:,} sweeps; {remedy}")
            if is_damped := previous_change < math.inf:  # or the values of a periodic chain oscillate
                new_value = (new_value + old_value) / 2
            if may_diverge and sweep_count == next_check:
                if change.max() > 0.999 * previous_change:
                    raise UsageError(
                        "with --gamma 1 the values are unbounded, because rewards accumulate in episodes "
                        "that need not terminate; use a --gamma below 1"
                    )
                previous_change, next_check = change.max(), 2 * sweep_count
            new_value, changed = new_value[changed], changed if states is None else states[changed]
            value[changed], magnitude[changed] = new_value, np.maximum(magnitude[changed], abs(new_value))
            is_sparse = 8 * len(changed) + _MIN_SWEEP_WORK // outcomes_per_state < self.state_count
            states = self.find_predecessors(changed) if is_sparse and not is_damped else None
        return _compute_q(value, *arrays), magnitude

    def solve_discounted(self, gamma: float) -> tuple[NDArray, NDArray, NDArray]:
        """Return Q* and the optimal actions, both [A, S], and a policy, [S]."""
        # Far from the goal, values differ from that of an endless episode by less than float64 resolves.
        # Subtracting that baseline keeps the differences, and leaves most states converged from the start.
        step_reward, step_rewards = 0.0, self.reward[self.continuation > 0]
        if len(step_rewards) and gamma**self.state_count < 1e-6:
            step_reward = np.partition(step_rewards, len(step_rewards) // 2)[len(step_rewards) // 2]
        baseline, weight = step_reward / (1 - gamma), gamma * self.continuation
        reward = self.reward - np.where(self.terminated, baseline, step_reward)
        reward = self.compute_expected_reward(reward, self.allowed)
        q, magnitude = self.iterate_values(reward, weight)
        # What remains of a transient that decays to zero could outweigh a distant reward.
        if (is_residue := abs(q.max(0)) < _TIE_TOLERANCE * magnitude).any():
            q, _ = self.iterate_values(reward, weight, np.where(is_residue, 0, q.max(0)))
        value, policy = q.max(0), q.argmax(0)
        optimal = _find_ties(q, abs(value))
        if (is_underflow := abs(value) < _UNDERFLOW).any() and value[is_underflow].any():
            is_target = ~is_underflow[self.next_state] & (value[self.next_state] > 0) & ~self.terminated
            policy = np.where(is_underflow, self.minimize_time_to(is_target, 1.0, optimal), policy)
        return q + baseline * self.reachable, optimal, policy

    def solve_undiscounted(self) -> tuple[NDArray, NDArray, NDArray]:
        """As `solve_discounted`, for γ = 1."""
        reward = self.compute_expected_reward(self.reward, self.allowed)
        q, magnitude = self.iterate_values(reward, self.continuation, may_diverge=True)
        # An action is idle if a policy can keep every expected reward at zero, from that action on.
        is_zero = reward == 0
        is_idle = self.iterate_values(is_zero - 1.0, self.continuation * is_zero, tolerance=0.5)[0] == 0
        value, can_idle = q.max(0), is_idle.any(0)
        if self.reward.min() < 0 and (value[can_idle] > 0).any():
            # Iterating from zero overestimates if a policy can idle, and collect a reward just before the
            # last sweep without its later cost. Iterating from a lower bound does not.
            lower_bound = np.where(can_idle, 0, value - value.max())
            q, magnitude = self.iterate_values(reward, self.continuation, lower_bound, may_diverge=True)
        optimal = _find_ties(q, magnitude)
        # Waiting ties with progress, so prefer termination, or idling if no reward is left to collect.
        is_final = is_idle & (abs(q.max(0)) <= _TIE_TOLERANCE * magnitude)
        preference = np.where(self.terminated, 1.0, 1e-3)
        return q, optimal, self.minimize_time_to(self.terminated | is_final, preference, optimal)

    def minimize_time_to(self, is_target: NDArray, preference: NDArray | float, allowed: NDArray) -> NDArray:
        """Return a policy, [S], of `allowed` actions that reaches a target outcome, [K, A, S], soonest."""
        gamma = max(0.99, 1 - 400 / self.state_count)  # gamma^S must not underflow
        reward = self.compute_expected_reward(is_target * preference, allowed)
        return self.iterate_values(reward, gamma * self.continuation * ~is_target)[0].argmax(0)

    def compute_ceiling(self, start: NDArray, horizon: int) -> float:
        """Backward induction over `horizon` steps. start: [S]."""
        reward = self.compute_expected_reward(self.reward, self.allowed)
        max_step_reward = self.reward.max(where=self.continuation > 0, initial=-1.0)
        if len(self.next_state) == 1 and max_step_reward < 0:
            # A shortest-path problem: if timeouts are excluded, each sweep changes only a few states.
            value = self.iterate_values(reward, self.continuation, -1 / _UNDERFLOW, horizon, 0)[0].max(0)
            if value[start > 0].min() >= horizon * max_step_reward:
                return float(start @ value) * self.scale
        value = self.iterate_values(reward, self.continuation, horizon=horizon)[0].max(0)
        return float(start @ value) * self.scale

    def solve(self, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
        q, optimal, policy = self.solve_discounted(gamma) if gamma < 1 else self.solve_undiscounted()
        return torch.from_numpy(q.T * self.scale), torch.from_numpy(optimal.T), torch.from_numpy(policy)


def _compute_q(value: NDArray, reward: NDArray, weight: NDArray, next_state: NDArray) -> NDArray:
    """value: [S]; weight and next_state: [K, A, any]; reward and the result: [A, any]."""
    next_value = value.take(next_state, mode="clip")  # the indices are valid, and "clip" skips the check
    next_value *= weight
    return reward + (next_value[0] if len(weight) == 1 else next_value.sum(0))


def _find_ties(q: NDArray, magnitude: NDArray) -> NDArray:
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
