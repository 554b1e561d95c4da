"""Exact evaluation of deterministic policies over a finite horizon.

A policy turns the MDP into a Markov chain on its R reachable states. Each method below returns [L, 4]:
the expected return, and the probabilities of success, of other termination, and of a timeout.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.mdp.finite_mdp import FiniteMDP

_CHUNK_SIZE = 2**16  # elements that fit the processor's cache
_STRIDE = 12  # steps between convergence checks; a multiple of the period of most cycles
_NEGLIGIBLE_PROBABILITY = 1e-30


class PolicyOutcome(NamedTuple):
    """The exact episode statistics of L policies. All are [L]."""

    returns: Tensor  # undiscounted
    success: Tensor  # the probability of terminating at a goal
    trapped: Tensor  # the probability of terminating anywhere else
    timed_out: Tensor


class _Chains(NamedTuple):
    next_state: np.ndarray  # [L, R, K]
    weight: np.ndarray  # the probability of a non-terminal outcome, [L, R, K]
    gain: np.ndarray  # of one step: the reward, and the probabilities of both terminations, [L, R, 3]
    start: np.ndarray  # [R]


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
    table, table_rows = _create_chains(mdp, states, np.flatnonzero(is_selected)), is_selected.cumsum() - 1
    totals = []
    for rows in np.array_split(table_rows[pairs], min(policy_count, 1 + policy_count * size // _CHUNK_SIZE)):
        totals.append(evaluate(_Chains._make([*(x.take(rows, 0) for x in table[:3]), table.start]), horizon))
    return PolicyOutcome(*torch.from_numpy(np.concatenate(totals)[inverse].T.copy()))


def _create_chains(mdp: FiniteMDP, states: np.ndarray, pairs: np.ndarray) -> _Chains:
    """pairs: s·A + a, [P]. The result has the leading axis P instead of [L, R]."""
    index = np.divmod(pairs, mdp.actions)
    arrays = (mdp.next_state, mdp.probability, mdp.reward, mdp.terminated)
    next_state, probability, reward, terminated = (array.numpy()[index] for array in arrays)
    probability = probability / probability.sum(-1, keepdims=True)
    at_goal = terminated & (mdp.goals is not None and mdp.goals.numpy()[next_state])
    gain = np.stack([(probability * term).sum(-1) for term in (reward, at_goal, terminated & ~at_goal)], -1)
    reachable_index = np.zeros(mdp.states, np.int64)
    reachable_index[states] = np.arange(len(states))
    start = mdp.start.numpy()[states]
    return _Chains(reachable_index[next_state], probability * ~terminated, gain, start / start.sum())


def _flatten_next_state(chains: _Chains) -> np.ndarray:
    """Index the L chains as one of L·R states: [L·R, K]."""
    policy_count, state_count, outcome_count = chains.next_state.shape
    offsets = state_count * np.arange(policy_count)[:, None, None]
    return (chains.next_state + offsets).reshape(-1, outcome_count)


def _evaluate_by_pointer_doubling(chains: _Chains, horizon: int) -> np.ndarray:
    """For deterministic chains, in O(R · log horizon). Two absorbing states follow the L·R others."""
    policy_count, state_count, _ = chains.next_state.shape
    size, gain = policy_count * state_count, chains.gain.reshape(-1, 3)
    jump = np.where(chains.weight.ravel() > 0, _flatten_next_state(chains)[:, 0], size + (gain[:, 2] > 0))
    jump, reward = np.append(jump, [size, size + 1]), np.append(gain[:, 0], [0, 0])
    starts = np.flatnonzero(chains.start)
    state = starts + state_count * np.arange(policy_count)[:, None]
    returns = np.zeros(state.shape)
    for bit in range(horizon.bit_length()):
        if bit:
            reward, jump = reward + reward.take(jump), jump.take(jump)
        if horizon >> bit & 1:
            returns, state = returns + reward.take(state), jump.take(state)
    return np.stack([returns, state == size, state == size + 1, state < size], 1) @ chains.start[starts]


def _evaluate_by_matrix_squaring(chains: _Chains, horizon: int) -> np.ndarray:
    """For few states, in O(R³ · log horizon). Three more columns accumulate the gains."""
    policy_count, state_count, _ = chains.next_state.shape
    transition = torch.zeros(policy_count, state_count, state_count, dtype=torch.float64)
    transition.scatter_add_(2, torch.from_numpy(chains.next_state), torch.from_numpy(chains.weight))
    gain = torch.from_numpy(chains.gain)
    distribution = torch.from_numpy(chains.start).expand(policy_count, 1, -1)
    totals = torch.zeros(policy_count, 1, 3, dtype=torch.float64)
    for bit in range(horizon.bit_length()):
        if bit:
            gain = gain.baddbmm(transition, gain)
            # Subnormal numbers would slow the next product down.
            transition = torch.threshold_(transition @ transition, _NEGLIGIBLE_PROBABILITY**5, 0)
        if horizon >> bit & 1:
            totals, distribution = totals.baddbmm(distribution, gain), distribution @ transition
    return torch.cat([totals[:, 0], distribution.sum(2)], 1).numpy()


def _evaluate_by_stepping(chains: _Chains, horizon: int) -> np.ndarray:
    """Propagate the start distribution step by step, and count the visits to each state."""
    policy_count = len(chains.next_state)
    next_state = _flatten_next_state(chains)
    weight = chains.weight.reshape(next_state.shape)
    distribution = np.tile(chains.start, policy_count)
    visits, remaining = np.zeros_like(distribution), horizon

    # On a large model, process only the support of the distribution while that is small.
    support = np.flatnonzero(distribution)
    probability = distribution[support]
    while remaining and len(support) and 16 * len(support) + _CHUNK_SIZE < len(visits):
        visits[support] += probability
        flow = (weight[support] * probability[:, None]).ravel()
        support, inverse = np.unique(next_state[support].ravel(), return_inverse=True)
        probability = np.bincount(inverse, flow)
        is_kept = probability > _NEGLIGIBLE_PROBABILITY
        support, probability, remaining = support[is_kept], probability[is_kept], remaining - 1
    distribution[:] = 0
    distribution[support] = probability

    targets, weight = next_state.T.ravel(), np.ascontiguousarray(weight.T)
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
    totals = visits.reshape(policy_count, 1, -1) @ chains.gain
    return np.column_stack([totals[:, 0], distribution.reshape(policy_count, -1).sum(1)])
