"""Writing transitions to the replay's ring buffer, and reading n-step returns from it, as stages."""

from typing import NamedTuple

from torch import Tensor

from qtorch.kernels.primitives import (
    Batch,
    Value,
    copy_row,
    gather,
    iterate_learners,
    iterate_row,
    load,
    minimum,
    scatter,
    store,
    where,
)
from qtorch.kernels.random import advance_counter, sample_integer
from qtorch.types import Transition


class TransitionBatch(NamedTuple):
    """B segments of k ≤ n steps for each learner. Shapes are [L, B], except where stated."""

    observation: Tensor  # [L, B] or [L, B, D]
    action: Tensor
    reward: Tensor  # r₁ + γ·r₂ + ... + γ^(k−1)·r_k
    discount: Tensor  # γ^k, or 0 if the segment ends in a terminal state
    next_observation: Tensor  # [L, B] or [L, B, D]
    next_mask: Tensor | None = None  # [L, B, A]
    weight: Tensor | None = None  # of each segment in the loss


class Ring(NamedTuple):
    """Each field has a row for each of [L, N, T], and all but the mask are flat. T is `capacity`."""

    observation: Tensor
    next_observation: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    # Whether the previous transition's return stops before this one: after the end of an episode,
    # at an action that was not greedy, and at the write position.
    starts_segment: Tensor
    is_outdated: Tensor  # it also stops there while the learner rates this action clearly worse than the best
    next_mask: Tensor | None
    step_count: Tensor  # [L, 1]
    capacity: int
    env_count: int
    column_count: int  # of an observation
    action_count: int


class WriteStage(NamedTuple):
    ring: Ring
    step: Transition  # the observations are flat, and `next_mask` is a table, [R, A]
    next_mask_index: Tensor  # this and the following are [L, N]
    explored: Tensor
    episode_ended: Tensor

    def run(self, batch: Batch) -> None:
        ring, step = self.ring, self.step
        for learner in iterate_learners(batch):
            step_count = load(ring.step_count, learner)
            for lane in iterate_row(learner, ring.env_count):
                row = lane * ring.capacity + step_count % ring.capacity
                copy_row(ring.observation, row, step.observation, lane, ring.column_count)
                copy_row(ring.next_observation, row, step.next_observation, lane, ring.column_count)
                if ring.next_mask is not None and step.next_mask is not None:
                    copy_row(
                        ring.next_mask,
                        row,
                        step.next_mask,
                        load(self.next_mask_index, lane),
                        ring.action_count,
                    )
                scatter(ring.action, row, load(step.action, lane))
                scatter(ring.is_outdated, row, lane < 0)
                scatter(ring.reward, row, load(step.reward, lane))
                scatter(ring.terminated, row, load(step.terminated, lane))
                scatter(ring.starts_segment, row, load(self.explored, lane) | load(self.episode_ended, lane))
                scatter(
                    ring.starts_segment, lane * ring.capacity + (step_count + 1) % ring.capacity, lane >= 0
                )
                store(self.episode_ended, lane, load(step.done, lane))
            store(ring.step_count, learner, step_count + 1)


class ReadStage(NamedTuple):
    """A slot, t·N + n, identifies a transition within one learner's data."""

    ring: Ring
    counters: Tensor  # [L, B]
    slots: Tensor | None  # [L, B]; None to sample uniformly
    gamma: Tensor  # [L, 1]
    n_step: int
    last_step_counts: Tensor  # [n]: the vector step from which returns omit each reward
    result: TransitionBatch  # the observations and the mask are flat
    rows: Tensor  # [L, B]: where each segment of `result` starts
    batch_size: int

    def select_slot(self, lane: Value, step_count: Value) -> Value:
        if self.slots is None:
            slot_count = minimum(step_count, self.ring.capacity) * self.ring.env_count
            return sample_integer(slot_count, advance_counter(self.counters, lane), 0)
        return load(self.slots, lane)

    def run(self, batch: Batch) -> None:
        ring, result = self.ring, self.result
        for learner in iterate_learners(batch):
            step_count, gamma = load(ring.step_count, learner), load(self.gamma, learner)
            for lane in iterate_row(learner, self.batch_size):
                slot = self.select_slot(lane, step_count)
                start = (learner * ring.env_count + slot % ring.env_count) * ring.capacity
                first = last = start + slot // ring.env_count
                reward, discount, included = gather(ring.reward, first), gamma, lane >= 0
                for lookahead in range(1, self.n_step):
                    row = (
                        first + lookahead - where(first + lookahead < start + ring.capacity, 0, ring.capacity)
                    )
                    is_scheduled = step_count < gather(self.last_step_counts, lookahead)
                    included = (
                        included
                        & is_scheduled
                        & ~(gather(ring.starts_segment, row) | gather(ring.is_outdated, row))
                    )
                    reward = reward + where(included, discount * gather(ring.reward, row), 0.0)
                    discount, last = where(included, discount * gamma, discount), where(included, row, last)
                store(self.rows, lane, first)
                store(result.action, lane, gather(ring.action, first))
                store(result.reward, lane, reward)
                store(result.discount, lane, where(gather(ring.terminated, last), 0.0, discount))
                copy_row(result.observation, lane, ring.observation, first, ring.column_count)
                copy_row(result.next_observation, lane, ring.next_observation, last, ring.column_count)
                if result.next_mask is not None and ring.next_mask is not None:
                    copy_row(result.next_mask, lane, ring.next_mask, last, ring.action_count)
