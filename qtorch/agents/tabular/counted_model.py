"""A sparse empirical model, and Q-iteration on it:

Q(s,a) ← r̂(s,a) + γ · Σ P̂(s′|s,a) · max Q(s′,·)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.primitives import (
    Batch,
    Static,
    gather,
    get_accumulator_dtype,
    iterate_lanes,
    load,
    maximum,
    scatter,
    scatter_add,
    store,
)
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import best_value
from qtorch.types import StateDict


class Dynamics(NamedTuple):
    """The model's P visited pairs, their E outcomes and the R successor rows. Each tensor is [1, count]."""

    pairs: Tensor  # [1, P]: flat indices into an [L·S, A] table
    visit_counts: Tensor  # [1, P]
    mean_rewards: Tensor  # [1, P]
    outcome_pairs: Tensor  # [1, E]: indices into `pairs`
    outcome_successors: Tensor  # [1, E]: indices into `successor_rows`
    outcome_probabilities: Tensor  # [1, E]; 0 for termination, which has no successor value
    successor_rows: Tensor  # [1, R]


class _Sweep(NamedTuple):
    dynamics: Dynamics
    table: Tensor
    masks: Tensor
    rewards: Tensor
    discounts: Tensor
    lower_bounds: Tensor
    successor_values: Tensor  # scratch, as is the next
    expectations: Tensor
    pair_count: int
    outcome_count: int
    successor_count: int
    action_count: Static


def _run_sweep(sweep: _Sweep, batch: Batch) -> None:
    dynamics = sweep.dynamics
    for successor in iterate_lanes(batch, sweep.successor_count):
        row = load(dynamics.successor_rows, successor)
        q = gather_row(sweep.table, row, sweep.action_count)
        mask = gather_row(sweep.masks, row, sweep.action_count)
        store(sweep.successor_values, successor, best_value(q, mask))
    for outcome in iterate_lanes(batch, sweep.outcome_count):
        value = gather(sweep.successor_values, load(dynamics.outcome_successors, outcome))
        probability = load(dynamics.outcome_probabilities, outcome)
        scatter_add(sweep.expectations, load(dynamics.outcome_pairs, outcome), probability * value)
    for pair in iterate_lanes(batch, sweep.pair_count):
        expectation = load(sweep.expectations, pair)
        value = load(sweep.rewards, pair) + load(sweep.discounts, pair) * expectation
        scatter(sweep.table, load(dynamics.pairs, pair), maximum(value, load(sweep.lower_bounds, pair)))
        store(sweep.expectations, pair, expectation - expectation)


def run_sweeps(
    backend: Backend, dynamics: Dynamics, table: Tensor, masks: Tensor, sweep_count: int,
    rewards: Tensor, discounts: Tensor, lower_bounds: Tensor | None = None,
) -> None:  # fmt: skip
    """Iterate table(s,a) ← max(lower_bound, reward + discount·E[max table(s′,·)]) on the visited pairs.

    table, masks: [L·S, A], where every row of `masks` allows an action; the last three: [1, P].
    """
    counts = (dynamics.pairs.numel(), dynamics.outcome_pairs.numel(), dynamics.successor_rows.numel())
    lower_bounds = torch.full_like(rewards, -torch.inf) if lower_bounds is None else lower_bounds
    scratch = (table.new_empty(1, counts[2]), torch.zeros_like(rewards))
    sweep = _Sweep(
        dynamics, table, masks, rewards, discounts, lower_bounds, *scratch, *counts, table.shape[1]
    )
    backend.bind(_run_sweep, sweep, (1, 1)).run(sweep_count)


class CountedModel:
    """The outcomes seen so far, sorted by key. Memory grows only with the distinct outcomes.

    An outcome's key is pair·(S + 1) + s′, where s′ = S stands for termination.
    """

    def __init__(self, state_count: int, action_count: int, device: torch.device) -> None:
        self.state_count, self.action_count = state_count, action_count
        self.keys = torch.empty(0, dtype=torch.int64, device=device)
        self.counts = torch.empty(0, dtype=get_accumulator_dtype(device), device=device)
        self.reward_sums = self.counts.clone()

    def add(self, keys: Tensor, rewards: Tensor) -> None:
        """keys, rewards: [B]."""
        slots = torch.searchsorted(self.keys, keys)
        is_known = self.keys[slots.clamp(max=len(self.keys) - 1)] == keys if len(self.keys) else keys < 0
        if not is_known.all():
            new_keys = keys[~is_known].unique()
            self.keys, order = torch.cat([self.keys, new_keys]).sort(stable=True)
            zeros = self.counts.new_zeros(len(new_keys))
            self.counts = torch.cat([self.counts, zeros])[order]
            self.reward_sums = torch.cat([self.reward_sums, zeros])[order]
            slots = torch.searchsorted(self.keys, keys)
        self.counts.scatter_add_(0, slots, self.counts.new_ones(len(slots)))
        self.reward_sums.scatter_add_(0, slots, rewards.to(self.counts.dtype))

    def estimate_dynamics(self, learners: Tensor | None = None) -> Dynamics:
        """Return the maximum-likelihood dynamics of `learners`, a mask [L], or of all."""
        keys, counts, reward_sums, state_count = self.keys, self.counts, self.reward_sums, self.state_count
        keys_per_learner = state_count * self.action_count * (state_count + 1)
        if learners is not None:
            selected = learners[keys // keys_per_learner]
            keys, counts, reward_sums = keys[selected], counts[selected], reward_sums[selected]
        pairs, outcome_pairs = (keys // (state_count + 1)).unique_consecutive(return_inverse=True)
        next_states = keys % (state_count + 1)
        rows = keys // keys_per_learner * state_count + next_states % state_count
        successor_rows, outcome_successors = rows.unique(return_inverse=True)
        visit_counts = counts.new_zeros(len(pairs)).scatter_add_(0, outcome_pairs, counts)
        reward_sums = counts.new_zeros(len(pairs)).scatter_add_(0, outcome_pairs, reward_sums)
        probabilities = (counts / visit_counts[outcome_pairs]).float() * (next_states < state_count)
        by_pair = (pairs, visit_counts, (reward_sums / visit_counts).float())
        by_outcome = (outcome_pairs, outcome_successors, probabilities)
        return Dynamics._make(tensor[None] for tensor in (*by_pair, *by_outcome, successor_rows))

    def state_dict(self) -> StateDict:
        return {"keys": self.keys, "counts": self.counts, "reward_sums": self.reward_sums}

    def load_state_dict(self, state: StateDict) -> None:
        self.keys = state["keys"].to(self.keys)
        self.counts, self.reward_sums = state["counts"].to(self.counts), state["reward_sums"].to(self.counts)
