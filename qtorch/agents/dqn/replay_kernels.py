"""The replay's indexing: writing a transition, and reading an n-step return."""

from typing import NamedTuple

from torch import Tensor

from qtorch.kernels.primitives import (
    Batch,
    Static,
    Value,
    accumulate_min,
    accumulate_sum,
    add_to_learner,
    copy_row,
    gather,
    iterate_columns,
    iterate_learners,
    iterate_row,
    load,
    maximum,
    minimum,
    scatter,
    store,
    to_double,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.rows import gather_row, get_action_value
from qtorch.kernels.targets import best_value
from qtorch.types import Transition, TransitionBatch


class Ring(NamedTuple):
    """Each environment has a ring of T transitions, and a stream of frames, of which it keeps R.

    An observation is K consecutive frames, and its position is that of the last. K is 1, except for a frame
    stack. A transition's next observation has the next position, where the next transition shares it.
    """

    observation: Tensor  # [L, N·R·D]
    newest_position: Tensor  # [L, N]: in the stream
    position: Tensor  # this and the next five are [L, N·T]
    action: Tensor
    reward: Tensor
    terminated: Tensor
    starts_segment: Tensor  # an earlier return stops here: at a new episode, or an action that was not greedy
    is_outdated: Tensor  # it also stops while the learner rates this action clearly worse than the best
    next_mask: Tensor | None  # [L·N·T, A]
    episode_ended: Tensor  # [L, N]
    step_count: Tensor  # [L, 1]: the transitions that each environment has added
    filled_count: Tensor  # [L, 1]: those that the ring holds
    reward_sum: Tensor  # this and the next are [L, 1], over all that were added
    reward_square_sum: Tensor
    capacity: int  # T
    observation_capacity: int  # R
    env_count: int
    frame_count: Static  # K
    column_count: int  # D, of one frame
    action_count: int
    player: Tensor | None = None  # this and the next are [L, N·T], in a game; only their changes matter
    next_player: Tensor | None = None

    def get_sign(self, first: Value, players: Value, row: Value) -> Value:
        """Return 1 if `players` has at `row` the player who moved at the row `first`, and otherwise −1."""
        if self.player is None:
            return 1.0
        return where(gather(self.player, first) == gather(players, row), 1.0, -1.0)

    def find_observation(self, lane: Value, position: Value) -> Value:
        return lane * self.observation_capacity + position % self.observation_capacity

    def find_frame(self, lane: Value, position: Value, frame: int) -> Value:
        return self.find_observation(lane, position + frame + 1 - self.frame_count)

    def copy_observation(self, destination: Tensor, sample: Value, lane: Value, position: Value) -> None:
        for frame in range(self.frame_count):
            row, source = sample * self.frame_count + frame, self.find_frame(lane, position, frame)
            copy_row(destination, row, self.observation, source, self.column_count)

    def find_row(self, lane: Value, index: Value) -> Value:
        """index: below 2T."""
        return lane * self.capacity + where(index < self.capacity, index, index - self.capacity)


class Writer(NamedTuple):
    ring: Ring
    step: Transition  # the observations are [L, N·K·D], and the mask [L·N, A]
    explored: Tensor  # [L, N]

    def write(self, batch: Batch) -> None:
        ring, step = self.ring, self.step
        frame_count, width = ring.frame_count, ring.column_count
        for learner in iterate_learners(batch):
            step_count = load(ring.step_count, learner)
            for lane in iterate_row(learner, ring.env_count):
                row = lane * ring.capacity + step_count % ring.capacity
                newest, change_count = load(ring.newest_position, lane), lane & 0
                for frame in range(frame_count):
                    start = ring.find_frame(lane, newest, frame) * width
                    for column in iterate_columns(lane, width, width):
                        value = gather(step.observation, (lane * frame_count + frame) * width + column)
                        differs = value != gather(ring.observation, start + column)
                        change_count = accumulate_sum(change_count, to_index(differs))
                is_first = load(ring.episode_ended, lane) | (change_count > 0)
                position = newest + frame_count * to_index(is_first)
                for frame in range(frame_count):
                    target = ring.find_frame(lane, position, frame)
                    copy_row(ring.observation, target, step.observation, lane * frame_count + frame, width)
                target = ring.find_observation(lane, position + 1)
                copy_row(ring.observation, target, step.next_observation, (lane + 1) * frame_count - 1, width)
                if ring.next_mask is not None and step.next_mask is not None:
                    copy_row(ring.next_mask, row, step.next_mask, lane, ring.action_count)
                scatter(ring.position, row, position)
                scatter(ring.action, row, load(step.action, lane))
                scatter(ring.reward, row, load(step.reward, lane))
                scatter(ring.terminated, row, load(step.terminated, lane))
                scatter(ring.starts_segment, row, is_first | load(self.explored, lane))
                scatter(ring.is_outdated, row, lane < 0)
                if ring.player is not None:
                    player = gather(ring.next_player, lane * ring.capacity + (step_count - 1) % ring.capacity)
                    scatter(ring.player, row, player)
                    scatter(ring.next_player, row, player ^ (load(step.discount_sign, lane) < 0.0))
                reward = to_double(load(step.reward, lane))
                add_to_learner(ring.reward_sum, learner, reward)
                add_to_learner(ring.reward_square_sum, learner, reward * reward)
                store(ring.newest_position, lane, position + 1)
                store(ring.episode_ended, lane, load(step.done, lane))
            store(ring.step_count, learner, step_count + 1)
            store(ring.filled_count, learner, minimum(load(ring.filled_count, learner) + 1, ring.capacity))


class Reader(NamedTuple):
    ring: Ring
    offsets: Tensor  # [L, B]: age·N + n, modulo the number of transitions; age 0 is the newest
    discounts: Tensor  # [L, n + 1]: the powers of γ
    n_step: int
    n_step_end: float
    n_step_decay: float  # the fraction of its fall in each vector step
    steady_n_step: float
    result: TransitionBatch  # the observations are [L, B·K·D], and the mask [L·B, A]
    rows: Tensor  # [L, B]: where each return of `result` starts
    q: Tensor  # [L·B, A]: the values at `result.observation`, for `mark_outdated`
    max_regret: Tensor  # [L, 1]
    batch_size: int

    def compute_max_length(self, learner: Value) -> Value:
        """Long returns propagate values quickly, but they add the noise of rewards and of old policies."""
        step_count, total = load(self.ring.step_count, learner), load(self.ring.reward_sum, learner)
        square_total = load(self.ring.reward_square_sum, learner) * step_count * self.ring.env_count
        steadiness = to_float(total * total / square_total)  # 1 if all rewards are equal; NaN if all are 0
        final_length = maximum(self.steady_n_step * steadiness * steadiness, self.n_step_end)
        remaining = maximum(1.0 - self.n_step_decay * to_float(step_count), 0.0)
        return minimum(to_index(final_length + (self.n_step - final_length) * remaining + 0.99), self.n_step)

    def read(self, batch: Batch) -> None:
        ring, result = self.ring, self.result
        for learner in iterate_learners(batch):
            step_count, transition_count = (
                load(ring.step_count, learner),
                load(ring.filled_count, learner) * ring.env_count,
            )
            newest = (step_count - 1) % ring.capacity + ring.capacity
            max_length = self.compute_max_length(learner)
            for sample in iterate_row(learner, self.batch_size):
                offset = load(self.offsets, sample) % transition_count
                lane, age = learner * ring.env_count + offset % ring.env_count, offset // ring.env_count
                # Very short episodes overflow the frames' ring, but a transition adds at most K + 1 frames.
                oldest = gather(ring.position, ring.find_row(lane, newest - age)) - ring.frame_count
                is_kept = gather(ring.newest_position, lane) - oldest <= ring.observation_capacity
                age = where(is_kept, age, age // (ring.frame_count + 1))
                first = ring.find_row(lane, newest - age)
                start, length = first - lane * ring.capacity, minimum(age + 1, max_length)
                for column in iterate_columns(sample, self.n_step - 1, length - 1):
                    row = ring.find_row(lane, start + column + 1)
                    stops = gather(ring.starts_segment, row) | gather(ring.is_outdated, row)
                    length = accumulate_min(length, where(stops, column + 1, self.n_step))
                reward, powers = to_float(length & 0), learner * (self.n_step + 1)
                for column in iterate_columns(sample, self.n_step, length):
                    row = ring.find_row(lane, start + column)
                    weight = gather(self.discounts, powers + column) * ring.get_sign(first, ring.player, row)
                    term = weight * gather(ring.reward, row)
                    reward = accumulate_sum(reward, where(column < length, term, 0.0))
                last = ring.find_row(lane, start + length - 1)
                discount = where(gather(ring.terminated, last), 0.0, gather(self.discounts, powers + length))
                store(self.rows, sample, first)
                store(result.action, sample, gather(ring.action, first))
                store(result.reward, sample, reward)
                store(result.discount, sample, discount * ring.get_sign(first, ring.next_player, last))
                ring.copy_observation(result.observation, sample, lane, gather(ring.position, first))
                ring.copy_observation(result.next_observation, sample, lane, gather(ring.position, last) + 1)
                if result.next_mask is not None and ring.next_mask is not None:
                    copy_row(result.next_mask, sample, ring.next_mask, last, ring.action_count)

    def mark_outdated(self, batch: Batch) -> None:
        """Stop later returns before each sampled action that is now clearly worse (compare Watkins's Q(λ)).

        A return through an old policy's mistakes underestimates the current policy. But one that stops at
        every disagreement is hardly longer than one step, because most differences between values are noise.
        """
        ring = self.ring
        for learner in iterate_learners(batch):
            for sample in iterate_row(learner, self.batch_size):
                row, q = load(self.rows, sample), gather_row(self.q, sample, ring.action_count)
                # At an episode's first step this mask is another state's, but returns stop there anyway.
                previous_row = row - 1 + where(row % ring.capacity == 0, ring.capacity, 0)
                best = best_value(q, gather_row(ring.next_mask, previous_row, ring.action_count))
                regret = best - get_action_value(q, to_index(gather(ring.action, row)))
                scatter(ring.is_outdated, row, regret > load(self.max_regret, learner))
