"""Dyna-Q's model: a log of transitions, linked by state-action pair.

Planning draws a visited pair uniformly (Sutton and Barto, section 8.2), and then takes that pair's logged
transitions in turn. Outcomes therefore have their observed frequencies in a stochastic environment.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import BehaviorPolicy
from qtorch.agents.tabular.q_table import QTable, Sample, require_learner_pairs
from qtorch.config import limits
from qtorch.errors import require_at_most, require_indices
from qtorch.kernels.primitives import (
    Batch,
    Static,
    Value,
    allocate_index,
    copy_row,
    gather,
    get_learner,
    iterate_lanes,
    load,
    maximum,
    scatter,
    scatter_max,
    store,
    where,
)
from qtorch.kernels.random import sample_integer
from qtorch.kernels.rows import gather_row
from qtorch.types import Rates, Setup, StateDict, StepBuffers

MAX_LOG_CAPACITY = 2**18
_SLOT_KEYS = ("rewards", "next_states", "terminated", "previous_entries", "discount_signs")
_INDEX_KEYS = ("entry_counts", "newest_entries", "cursors", "visited_pairs", "visited_pair_counts")


class TransitionLog(NamedTuple):
    """A learner's *entries* count up from 0, and entry e is stored in slot e mod capacity.

    The last slot, and the last element of `visited_pairs`, absorb the writes of lanes with nothing to store.
    """

    rewards: Tensor  # [L, capacity + 1], as are the next three
    next_states: Tensor
    terminated: Tensor
    previous_entries: Tensor  # the same pair's previous entry, or −1
    next_masks: Tensor | None  # [L·(capacity + 1), A]
    discount_signs: Tensor | None  # [L, capacity + 1], in a game
    entry_counts: Tensor  # [L, 1]
    newest_entries: Tensor  # [L, S·A], −1 for a pair that was never visited
    cursors: Tensor  # [L, S·A]: the entry that planning uses next
    visited_pairs: Tensor  # [L, S·A + 1]
    visited_pair_counts: Tensor  # [L, 1]
    lane_pairs: Tensor  # [L, N], scratch, as is the next
    lane_entries: Tensor
    capacity: int
    state_count: int
    action_count: Static

    def get_slot(self, learner: Value, entry: Value) -> Value:
        return learner * (self.capacity + 1) + where(entry < 0, self.capacity, entry % self.capacity)

    def append(self, batch: Batch, policy: BehaviorPolicy, buffers: StepBuffers, rates: Rates) -> None:
        """Of the lanes that hit one pair in the same step, only the last is linked, which is unbiased."""
        for lane in iterate_lanes(batch):
            sample = policy.read_sample(batch, lane, buffers, rates)
            active = (sample.alpha > 0.0) & (sample.pair >= 0)  # the second operand broadcasts to [L, N]
            entry = where(active, allocate_index(self.entry_counts, sample.learner, active), -1)
            slot = self.get_slot(sample.learner, entry)
            scatter(self.rewards, slot, sample.reward)
            scatter(self.next_states, slot, sample.next_state)
            scatter(self.terminated, slot, sample.terminated)
            scatter(self.previous_entries, slot, gather(self.newest_entries, sample.pair))
            store(self.lane_pairs, lane, sample.pair)
            store(self.lane_entries, lane, entry)
            if self.discount_signs is not None:
                scatter(self.discount_signs, slot, sample.discount_sign)
            if self.next_masks is not None:
                mask_index = load(buffers.next_mask_index, lane)
                copy_row(self.next_masks, slot, buffers.masks, mask_index, self.action_count)
        for lane in iterate_lanes(batch):
            scatter_max(self.newest_entries, load(self.lane_pairs, lane), load(self.lane_entries, lane))
        pair_count = self.state_count * self.action_count
        for lane in iterate_lanes(batch):
            learner = get_learner(batch, lane)
            pair, entry = load(self.lane_pairs, lane), load(self.lane_entries, lane)
            is_linked = (entry >= 0) & (gather(self.newest_entries, pair) == entry)
            is_first = is_linked & (gather(self.previous_entries, self.get_slot(learner, entry)) < 0)
            position = allocate_index(self.visited_pair_counts, learner, is_first)
            index = learner * (pair_count + 1) + where(is_first, position, pair_count)
            scatter(self.visited_pairs, index, where(is_first, pair, learner * pair_count))

    def sample(self, batch: Batch, lane: Value, rates: Rates, counter: Value) -> Sample:
        learner, pair_count = get_learner(batch, lane), self.state_count * self.action_count
        position = sample_integer(load(self.visited_pair_counts, learner), counter, 4)
        pair = gather(self.visited_pairs, learner * (pair_count + 1) + position)
        oldest = maximum(load(self.entry_counts, learner) - self.capacity, 0)
        cursor = gather(self.cursors, pair)
        entry = where(cursor >= oldest, cursor, gather(self.newest_entries, pair))
        slot = self.get_slot(learner, entry)
        store(self.lane_pairs, lane, pair)
        store(self.lane_entries, lane, where(entry >= oldest, gather(self.previous_entries, slot), -1))
        return Sample(
            learner,
            pair // self.action_count - learner * self.state_count,
            pair % self.action_count,
            pair,
            gather(self.rewards, slot),
            gather(self.next_states, slot),
            gather_row(self.next_masks, slot, self.action_count),
            gather(self.terminated, slot),
            where(entry >= oldest, load(rates.alpha, learner), 0.0),
            1.0 if self.discount_signs is None else gather(self.discount_signs, slot),
        )

    def advance_cursors(self, batch: Batch) -> None:
        for lane in iterate_lanes(batch):
            scatter(self.cursors, load(self.lane_pairs, lane), load(self.lane_entries, lane))

    def state_dict(self, slot_count: int | None = None) -> StateDict:
        """Only the first `slot_count` slots, by default those in use: a resume may enlarge the log."""
        used = slice(min(self.capacity, int(self.entry_counts.max())) if slot_count is None else slot_count)
        state = {name: getattr(self, name) for name in _INDEX_KEYS}
        state |= {name: x[:, used] for name in _SLOT_KEYS if (x := getattr(self, name)) is not None}
        if self.next_masks is not None:
            state["next_masks"] = self.next_masks.view(len(self.rewards), self.capacity + 1, -1)[:, used]
        return state

    def check_indices(self) -> None:
        require_indices("next_states", self.next_states, self.state_count)
        require_learner_pairs("visited_pairs", self.visited_pairs, self.state_count * self.action_count)
        pair_counts = (self.newest_entries >= 0).sum(1, keepdim=True)
        require_indices("visited_pair_counts", self.visited_pair_counts, pair_counts + 1, pair_counts)


def create_transition_log(setup: Setup, table: QTable) -> TransitionLog:
    settings, learner_count, device = setup.settings, setup.learners, setup.device
    max_steps = settings.steps or (settings.episodes or 0) * settings.horizon * settings.num_envs
    capacity = max(settings.num_envs, min(max_steps + settings.num_envs, MAX_LOG_CAPACITY))
    quantity, advice = "the transitions that Dyna-Q stores", "lower --seeds or the budget"
    require_at_most(quantity, learner_count * capacity, limits.LOGGED_TRANSITIONS, advice)

    def create_buffer(column_count: int, value: float = 0) -> Tensor:
        return torch.full((learner_count, column_count), value, device=device)

    pair_count, mask_count = table.state_count * setup.actions, (capacity + 1) * setup.actions
    first_pairs = torch.arange(learner_count, device=device)[:, None] * pair_count
    return TransitionLog(
        rewards=create_buffer(capacity + 1, 0.0),
        next_states=create_buffer(capacity + 1),
        terminated=create_buffer(capacity + 1, False),
        previous_entries=create_buffer(capacity + 1, -1),
        next_masks=create_buffer(mask_count, True).view(-1, setup.actions) if setup.masked else None,
        discount_signs=create_buffer(capacity + 1, 0.0) if setup.is_game else None,
        entry_counts=create_buffer(1),
        newest_entries=create_buffer(pair_count, -1),
        cursors=create_buffer(pair_count, -1),
        visited_pairs=first_pairs.repeat(1, pair_count + 1),
        visited_pair_counts=create_buffer(1),
        lane_pairs=create_buffer(settings.num_envs),
        lane_entries=create_buffer(settings.num_envs),
        capacity=capacity,
        state_count=table.state_count,
        action_count=setup.actions,
    )
