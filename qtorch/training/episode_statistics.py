"""Statistics of the training episodes, accumulated by kernels and read between blocks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import require_indices
from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.primitives import (
    Batch,
    Value,
    add_to,
    allocate_index,
    gather,
    get_accumulator_dtype,
    get_learner,
    iterate_first_learner,
    iterate_lanes,
    load,
    minimum,
    scatter,
    scatter_add,
    store,
    to_float,
    where,
)
from qtorch.types import StateDict, StepBuffers, copy_state


class EpisodeLog(NamedTuple):
    """Every episode's return and length, [L, capacity + 1]. The last column absorbs unused writes."""

    returns: Tensor
    lengths: Tensor
    counts: Tensor  # [L, 1]
    capacity: int

    def append(self, learner: Value, finished: Value, episode_return: Value, length: Value) -> None:
        position = where(finished, allocate_index(self.counts, learner, finished), self.capacity)
        position = minimum(position, self.capacity)  # the counts may come from a file
        index = learner * (self.capacity + 1) + position
        scatter(self.returns, index, to_float(episode_return))
        scatter(self.lengths, index, to_float(length))


class EpisodeStatistics(NamedTuple):
    """`record` is a kernel. Unless stated, each tensor is [L, N]."""

    current_returns: Tensor  # of the episodes in progress
    return_sums: Tensor  # of the episodes that have ended
    error_sums: Tensor
    current_lengths: Tensor
    length_sums: Tensor
    min_rewards: Tensor
    max_rewards: Tensor
    update_sums: Tensor  # [2, L]: the mean errors and the count of the updates that `record_errors` received
    active: Tensor  # [L, 1]
    td_errors: Tensor | None  # None if the caller calls `record_errors`
    episode_log: EpisodeLog | None

    def record(self, batch: Batch, buffers: StepBuffers) -> None:
        for lane in iterate_lanes(batch):
            learner, reward = get_learner(batch, lane), load(buffers.reward, lane)
            active, done = load(self.active, learner), load(buffers.done, lane)
            is_counted = active & load(buffers.episode_end, lane)
            episode_return = load(self.current_returns, lane) + reward
            length = load(self.current_lengths, lane) + 1
            store(self.current_returns, lane, where(done, 0.0, episode_return))
            store(self.current_lengths, lane, length * ~done)
            add_to(self.return_sums, lane, where(is_counted, episode_return, 0.0))
            add_to(self.length_sums, lane, length * is_counted)
            low, high = load(self.min_rewards, lane), load(self.max_rewards, lane)
            store(self.min_rewards, lane, where(active & (reward < low), reward, low))
            store(self.max_rewards, lane, where(active & (reward > high), reward, high))
            if self.td_errors is not None:
                add_to(self.error_sums, lane, where(active, abs(load(self.td_errors, lane)), 0.0))
            if self.episode_log is not None:
                self.episode_log.append(learner, is_counted, episode_return, length)

    def record_errors(self, errors: Tensor, active: Tensor) -> None:
        """Accumulate the mean absolute TD error of one update. errors: [L, any]; active: [L, 1]."""
        mean_error = errors.detach().reshape(len(active), -1).abs().mean(1, dtype=self.update_sums.dtype)
        self.update_sums[0] += mean_error.where(active[:, 0], 0)
        self.update_sums[1] += active[:, 0]

    def get_totals(self, steps: Tensor, episodes: Tensor) -> Tensor:
        """Return the cumulative episodes, returns, lengths, absolute TD errors and their count, [5, L].

        steps and episodes are the schedule's counters, [L, 1].
        """
        errors = self.update_sums if self.td_errors is None else (self.error_sums.sum(1), steps[:, 0])
        totals = (episodes[:, 0], self.return_sums.sum(1), self.length_sums.sum(1), *errors)
        return torch.stack([total.cpu().double() for total in totals])

    def get_reward_range(self) -> Tensor:
        """Return the lowest and highest reward that each learner has received, [2, L]."""
        return torch.stack([self.min_rewards.amin(1), self.max_rewards.amax(1)]).cpu()

    def get_episodes(self) -> Tensor:
        """Return every episode's return and length, [2, L, episodes], padded with NaN."""
        log = self.episode_log
        assert log is not None
        width = int(log.counts.max())
        is_padding = torch.arange(width, device=log.counts.device) >= log.counts
        episodes = torch.stack([log.returns[:, :width], log.lengths[:, :width]])
        return episodes.masked_fill_(is_padding, torch.nan).cpu()

    def state_dict(self) -> StateDict:
        state: dict[str, Any] = dict(zip(self._fields[: self._fields.index("active")], self, strict=False))
        if self.episode_log is not None:
            state |= {"episodes": self.get_episodes(), "episode_counts": self.episode_log.counts}
        return state

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self._replace(episode_log=None).state_dict(), state)
        if (log := self.episode_log) is not None:
            require_indices("episode_counts", state["episode_counts"], log.capacity + 1)
            width = int(state["episode_counts"].max())
            log.returns[:, :width], log.lengths[:, :width] = state["episodes"][..., :width]
            log.counts.copy_(state["episode_counts"])


def create_statistics(settings: Settings, active: Tensor, td_errors: Tensor | None) -> EpisodeStatistics:
    zeros = active.new_zeros(len(active), settings.num_envs, dtype=get_accumulator_dtype(active.device))
    sums = (zeros, zeros.clone(), zeros.clone(), zeros.long(), zeros.long())
    reward_range = (zeros.float() + torch.inf, zeros.float() - torch.inf)
    log, capacity = None, (settings.episodes or settings.steps or 0) + settings.num_envs
    if settings.keep_episodes:
        returns, lengths = (torch.empty(len(active), capacity + 1, device=active.device) for _ in range(2))
        log = EpisodeLog(returns, lengths, torch.zeros_like(active, dtype=torch.int64), capacity)
    return EpisodeStatistics(*sums, *reward_range, zeros.new_zeros(2, len(active)), active, td_errors, log)


class VisitCounter(NamedTuple):
    """Where the first learner has been, for the pictures, the coverage and the diagnosis."""

    indexer: StateIndexer | Discretizer
    active: Tensor
    visit_counts: Tensor  # [S, A]

    def record(self, batch: Batch, buffers: StepBuffers) -> None:
        for lane in iterate_first_learner(batch):
            state = self.indexer.get_state(gather(buffers.previous_observation, lane))
            pair = state * buffers.action_count + gather(buffers.action, lane)
            scatter_add(self.visit_counts, pair, gather(self.active, 0))
