"""Exact evaluation of deterministic policies over a finite horizon.

A policy turns the MDP into a Markov chain on its R reachable states. Each method below takes the start
distribution, [R], and three arrays of L chains: the next states and their probabilities if they are not
terminal, [L, R, K], and one step's gain, [L, R, 3]. It returns PolicyOutcome's fields, [L, 4]; a gain is the
first three.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qtorch.mdp.finite_mdp import FiniteMDP

_CHUNK_SIZE = 2**16  # elements that fit the processor's cache
_STRIDE = 12  # steps between convergence checks; a multiple of the period of most cycles


class PolicyOutcome(NamedTuple):
    """The exact episode statistics of L policies. All are [L]."""

    returns: Tensor  # undiscounted
    success: Tensor  # the probability of terminating at a goal
    trapped: Tensor  # the probability of terminating anywhere else
    timed_out: Tensor


def evaluate_policies(mdp: FiniteMDP, policies: Tensor, horizon: int) -> PolicyOutcome:
    """Evaluate deterministic policies, [L, S], over episodes of at most `horizon` steps."""
    states = np.flatnonzero(mdp.reachable.numpy())
    actions = policies.cpu().numpy().take(states, 1).astype(np.min_scalar_type(mdp.actions))
    keys = actions.view(f"V{actions[0].nbytes}")[:, 0]
    _, unique_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    actions = actions[unique_rows]

    policy_count, state_count = actions.shape
    # Estimated nanoseconds for each policy.
    squaring_cost = horizon.bit_length() * ((state_count + 4) ** 3 / 15 + 20_000 / policy_count)
    stepping_cost = horizon * (4 * state_count * mdp.outcomes + 5000 / policy_count)
    if mdp.outcomes == 1:
        evaluate, size = _evaluate_by_pointer_doubling, state_count
    elif squaring_cost < stepping_cost and state_count <= 2048:
        evaluate, size = _evaluate_by_matrix_squaring, (state_count + 4) ** 2
    else:
        evaluate, size = _evaluate_by_stepping, state_count * mdp.outcomes

    # Each state-action pair that any policy selects is computed once.
    pairs, is_selected = states * mdp.actions + actions, np.zeros(mdp.states * mdp.actions, bool)
    is_selected[pairs] = True
    tables, table_rows = _tabulate_pairs(mdp, np.flatnonzero(is_selected)), is_selected.cumsum() - 1
    start = (mdp.start / mdp.start.sum()).numpy()[states]
    chunks = np.array_split(table_rows[pairs], min(policy_count, 1 + policy_count * size // _CHUNK_SIZE))
    totals = [evaluate([table.take(rows, 0) for table in tables], start, horizon) for rows in chunks]
    return PolicyOutcome(*torch.from_numpy(np.concatenate(totals)[inverse].T.copy()))


def _tabulate_pairs(mdp: FiniteMDP, pairs: NDArray) -> list[NDArray]:
    """pairs: s·A + a, [P]. Return the arrays of a chain, with the axis P instead of [L, R]."""
    index = np.divmod(pairs, mdp.actions)
    arrays = (mdp.next_state, mdp.probability, mdp.reward, mdp.terminated)
    next_state, probability, reward, terminated = (array.numpy()[index] for array in arrays)
    probability = probability / probability.sum(-1, keepdims=True)
    at_goal = terminated & (mdp.goals is not None and mdp.goals.numpy()[next_state])
    gain = np.stack([(probability * term).sum(-1) for term in (reward, at_goal, terminated & ~at_goal)], -1)
    reachable_index = (mdp.reachable.numpy().cumsum() - 1).clip(0)  # other successors have weight 0
    return [reachable_index[next_state], probability * ~terminated, gain]


def _evaluate_by_pointer_doubling(chains: list[NDArray], start: NDArray, horizon: int) -> NDArray:
    """For deterministic chains, in O(R · log horizon). Two absorbing states follow the L·R others."""
    next_state, weight, gain = chains
    size, starts = weight.size, np.flatnonzero(start)
    offsets = np.arange(0, size, len(start))[:, None]
    jump = np.where(weight[..., 0] > 0, next_state[..., 0] + offsets, size + (gain[..., 2] > 0))
    jump, reward = np.append(jump, [size, size + 1]), np.append(gain[..., 0], [0, 0])
    state, returns = starts + offsets, np.zeros((len(offsets), len(starts)))
    for bit in range(horizon.bit_length()):
        if bit:
            reward, jump = reward + reward.take(jump), jump.take(jump)
        if horizon >> bit & 1:
            returns, state = returns + reward.take(state), jump.take(state)
    return np.stack([returns, state == size, state == size + 1, state < size], 1) @ start[starts]


def _evaluate_by_matrix_squaring(chains: list[NDArray], start: NDArray, horizon: int) -> NDArray:
    """For few states, in O(R³ · log horizon)."""
    next_state, weight, gain = map(torch.from_numpy, chains)
    transition = gain.new_zeros(len(gain), len(start), len(start)).scatter_add_(2, next_state, weight)
    distribution, totals = torch.from_numpy(start).expand(len(gain), 1, -1), gain.new_zeros(len(gain), 1, 3)
    for bit in range(horizon.bit_length()):
        if bit:
            gain = gain.baddbmm(transition, gain)
            transition = torch.threshold_(transition @ transition, 1e-150, 0)  # subnormal products are slow
        if horizon >> bit & 1:
            totals, distribution = totals.baddbmm(distribution, gain), distribution @ transition
    return torch.cat([totals[:, 0], distribution.sum(2)], 1).numpy()


def _evaluate_by_stepping(chains: list[NDArray], start: NDArray, horizon: int) -> NDArray:
    """Propagate the start distribution step by step, and count the visits to each of the L·R states."""
    next_state, weight, gain = chains
    distribution, remaining = np.tile(start, len(gain)), horizon
    visits, offsets = np.zeros_like(distribution), np.arange(0, len(distribution), len(start))[:, None]
    targets = (next_state.transpose(2, 0, 1) + offsets).ravel()
    weight = weight.reshape(len(visits), -1).T.copy()
    while remaining:
        previous, stride_visits = distribution, np.zeros_like(distribution)
        for _ in range(min(_STRIDE, remaining)):
            stride_visits += distribution
            distribution = np.bincount(targets, (weight * distribution).ravel(), len(visits))
            remaining -= 1
        # Once the distribution is periodic, each remaining stride repeats this one.
        repeat_count = remaining // _STRIDE if abs(distribution - previous).max() < 1e-16 else 0
        visits += stride_visits * (1 + repeat_count)
        remaining -= repeat_count * _STRIDE
    totals = visits.reshape(len(gain), 1, -1) @ gain
    return np.column_stack([totals[:, 0], distribution.reshape(len(gain), -1).sum(1)])
