"""Statistics of the training episodes, accumulated by kernels and read between blocks."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.errors import require_indices
from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.primitives import (
    Batch,
    Value,
    allocate_index,
    gather,
    get_accumulator_dtype,
    get_learner,
    iterate_first_learner,
    iterate_lanes,
    load,
    maximum,
    minimum,
    scatter,
    scatter_add,
    store,
    to_double,
    to_float,
    to_index,
    where,
)
from qtorch.types import EnvSpec, StateDict, StepBuffers, copy_state

_INFINITY = torch.inf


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
        scatter(self.returns, index, where(finished, to_float(episode_return), 0.0))
        scatter(self.lengths, index, where(finished, to_float(length), 0.0))


class StatisticsKernel(NamedTuple):
    """Except for `active`, each tensor is [L, N]."""

    reward: Tensor
    done: Tensor
    episode_end: Tensor
    active: Tensor
    td_errors: Tensor | None
    current_returns: Tensor  # of the episodes in progress
    current_lengths: Tensor
    return_sums: Tensor  # of the episodes that have ended
    length_sums: Tensor
    error_sums: Tensor
    min_rewards: Tensor
    max_rewards: Tensor
    episode_log: EpisodeLog | None

    def record(self, batch: Batch) -> None:
        for lane in iterate_lanes(batch):
            learner, reward, done = get_learner(batch, lane), load(self.reward, lane), load(self.done, lane)
            active = load(self.active, learner)
            is_counted = active & load(self.episode_end, lane)
            episode_return = load(self.current_returns, lane) + to_double(reward)
            length = load(self.current_lengths, lane) + 1
            store(self.current_returns, lane, where(done, 0.0, episode_return))
            store(self.current_lengths, lane, where(done, 0, length))
            counted_return = where(is_counted, episode_return, 0.0)
            store(self.return_sums, lane, load(self.return_sums, lane) + counted_return)
            store(self.length_sums, lane, load(self.length_sums, lane) + where(is_counted, length, 0))
            low, high = where(active, reward, _INFINITY), where(active, reward, -_INFINITY)
            store(self.min_rewards, lane, minimum(low, load(self.min_rewards, lane)))
            store(self.max_rewards, lane, maximum(high, load(self.max_rewards, lane)))
            if self.td_errors is not None:
                error = where(active, abs(load(self.td_errors, lane)), 0.0)
                store(self.error_sums, lane, load(self.error_sums, lane) + to_double(error))
            if self.episode_log is not None:
                self.episode_log.append(learner, is_counted, episode_return, length)


class EpisodeStatistics:
    def __init__(
        self, buffers: StepBuffers, active: Tensor, td_errors: Tensor | None, log_capacity: int
    ) -> None:
        """With `td_errors` None, the caller calls `record_errors` after an update."""
        reward, dtype = buffers.reward, get_accumulator_dtype(active.device)
        log = None
        if log_capacity:
            returns, lengths = (reward.new_empty(len(reward), log_capacity + 1) for _ in range(2))
            log = EpisodeLog(returns, lengths, torch.zeros_like(active, dtype=torch.int64), log_capacity)
        self.kernel = StatisticsKernel(
            reward, buffers.done, buffers.episode_end, active, td_errors,
            current_returns=torch.zeros_like(reward, dtype=dtype),
            current_lengths=torch.zeros_like(buffers.action),
            return_sums=torch.zeros_like(reward, dtype=dtype),
            length_sums=torch.zeros_like(buffers.action),
            error_sums=torch.zeros_like(reward, dtype=dtype),
            min_rewards=torch.full_like(reward, torch.inf),
            max_rewards=torch.full_like(reward, -torch.inf),
            episode_log=log,
        )  # fmt: skip
        self._update_sums = torch.zeros(2, len(reward), dtype=dtype, device=reward.device)  # error and count

    def record_errors(self, errors: Tensor, active: Tensor) -> None:
        """Accumulate the mean absolute TD error of one update. errors: [L, any]; active: [L, 1]."""
        mean_error = errors.detach().reshape(len(active), -1).abs().mean(1, dtype=self._update_sums.dtype)
        self._update_sums[0] += mean_error.where(active[:, 0], 0)
        self._update_sums[1] += active[:, 0]

    def get_totals(self, steps: Tensor, episodes: Tensor) -> Tensor:
        """Return the cumulative episodes, returns, lengths, absolute TD errors and their count, [5, L].

        steps and episodes are the schedule's counters, [L, 1].
        """
        kernel = self.kernel
        errors = self._update_sums if kernel.td_errors is None else (kernel.error_sums.sum(1), steps[:, 0])
        totals = (episodes[:, 0], kernel.return_sums.sum(1), kernel.length_sums.sum(1), *errors)
        return torch.stack([total.cpu().double() for total in totals])

    def get_reward_range(self) -> Tensor:
        """Return the lowest and highest reward that each learner has received, [2, L]."""
        return torch.stack([self.kernel.min_rewards.amin(1), self.kernel.max_rewards.amax(1)]).cpu()

    def get_episodes(self) -> Tensor:
        """Return every episode's return and length, [2, L, episodes], padded with NaN."""
        log = self.kernel.episode_log
        assert log is not None
        width = int(log.counts.max())
        is_padding = torch.arange(width, device=log.counts.device) >= log.counts
        episodes = torch.stack([log.returns[:, :width], log.lengths[:, :width]])
        return episodes.masked_fill_(is_padding, torch.nan).cpu()

    def discard_current_episodes(self) -> None:
        self.kernel.current_returns.zero_()
        self.kernel.current_lengths.zero_()

    def _get_fixed_size_state(self) -> StateDict:
        fields = self.kernel._asdict()
        accumulators = {
            name: x for name, x in fields.items() if name.endswith(("returns", "lengths", "sums", "rewards"))
        }
        return accumulators | {"update_sums": self._update_sums}

    def state_dict(self) -> StateDict:
        log = self.kernel.episode_log
        episodes = {} if log is None else {"episodes": self.get_episodes(), "episode_counts": log.counts}
        return self._get_fixed_size_state() | episodes

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self._get_fixed_size_state(), state)
        if (log := self.kernel.episode_log) is not None:
            require_indices("episode_counts", state["episode_counts"], log.capacity + 1)
            width = int(state["episode_counts"].max())
            log.returns[:, :width], log.lengths[:, :width] = state["episodes"][..., :width]
            log.counts.copy_(state["episode_counts"])


class VisitCounter(NamedTuple):
    """Where the first learner has been, for the pictures, the coverage and the diagnosis."""

    indexer: StateIndexer | Discretizer
    active: Tensor
    visit_counts: Tensor  # [S, A]
    termination_counts: Tensor | None  # [S]: by final observation, where no model tells the terminal states

    def record(self, batch: Batch, buffers: StepBuffers) -> None:
        for lane in iterate_first_learner(batch):
            active = gather(self.active, 0)
            state = self.indexer.get_state(gather(buffers.previous_observation, lane))
            pair = state * buffers.action_count + gather(buffers.action, lane)
            scatter_add(self.visit_counts, pair, to_index(active))
            if self.termination_counts is not None:
                next_state = self.indexer.get_state(gather(buffers.next_observation, lane))
                scatter_add(
                    self.termination_counts, next_state, to_index(gather(buffers.terminated, lane) & active)
                )

    def state_dict(self) -> StateDict:
        counts = {"visit_counts": self.visit_counts, "termination_counts": self.termination_counts}
        return {name: tensor for name, tensor in counts.items() if tensor is not None}


def create_visit_counter(
    indexer: StateIndexer | Discretizer, env_spec: EnvSpec, active: Tensor
) -> VisitCounter:
    visit_counts = active.new_zeros(indexer.state_count, env_spec.actions.size, dtype=torch.int64)
    counts_terminations = env_spec.uses_gymnasium and env_spec.observations.finite
    termination_counts = visit_counts.new_zeros(len(visit_counts)) if counts_terminations else None
    return VisitCounter(indexer, active, visit_counts, termination_counts)
