"""Proportional prioritized replay (Schaul et al. 2016), with separate priorities for each learner."""

import math
from typing import Any

import torch
from torch import Tensor

from qtorch.agents.dqn.replay import ReplayBuffer
from qtorch.kernels.primitives import get_accumulator_dtype
from qtorch.types import StateDict, Transition, TransitionBatch

_PRIORITY_EXPONENT = 0.6
_MIN_ERROR = 0.01  # in standard deviations of the targets, so the reward's unit does not matter
_INITIAL_CORRECTION = 0.4  # the importance-sampling exponent, which rises to 1
_BLOCK_SIZE = 32


class PrioritizedReplayBuffer(ReplayBuffer):
    """A sum tree with two levels, blocks and rows, so that a batch takes a constant number of ops."""

    def __init__(self, *arguments: Any, annealing_step_count: float, **options: Any) -> None:
        """annealing_step_count: the vector steps over which the importance-sampling exponent rises."""
        super().__init__(*arguments, **options)
        learner_count, env_count = self._shape
        row_count = env_count * self.capacity
        self._blocks = self._discounts.new_zeros(
            learner_count, math.ceil(row_count / _BLOCK_SIZE), _BLOCK_SIZE
        )
        self._priorities, self._block_sums = self._blocks.flatten(1), self._blocks.sum(-1)
        self._fields["priority"] = self._priorities[:, :row_count].unflatten(1, (env_count, -1))
        self._max_priority = self._discounts.new_ones(learner_count, 1)
        self._annealing_step_count = annealing_step_count

    def add(self, step: Transition, explored: Tensor | None = None) -> None:
        """New transitions get the highest priority so far."""
        starts = torch.arange(self._shape[1], device=self.step_count.device) * self.capacity
        self._write_priorities(
            starts + self.step_count % self.capacity, self._max_priority.expand(self._shape)
        )
        super().add(step, explored)

    def sample(self, batch_size: int) -> TransitionBatch:
        reader, device = self._get_reader(batch_size), self.step_count.device
        # Each uniform number is in (0, 1], so the search never returns an entry whose priority is 0.
        uniforms = 1 - torch.rand(2, *reader.offsets.shape, generator=self._generator, device=device)
        cdf = self._block_sums.cumsum(1, dtype=get_accumulator_dtype(device))
        block = torch.searchsorted(cdf, cdf[:, -1:] * uniforms[0])
        cdf = self._gather_blocks(block).cumsum(-1, dtype=cdf.dtype)
        rows = block * _BLOCK_SIZE + torch.searchsorted(cdf, cdf[..., -1:] * uniforms[1, ..., None])[..., 0]
        age = (self.step_count - 1 - rows) % self.capacity
        reader.offsets.copy_(age * self._shape[1] + rows // self.capacity)
        batch, row_count = self._read_batch(), self._shape[1] * self.capacity
        self._rows = rows = reader.rows % row_count  # the reader replaces a transition that it has lost
        progress = (self.step_count / self._annealing_step_count).clamp_(max=1)
        weight = self._priorities.gather(1, rows) ** -(
            _INITIAL_CORRECTION + (1 - _INITIAL_CORRECTION) * progress
        )
        return batch._replace(weight=weight / weight.mean(1, keepdim=True))

    def update_priorities(self, normalized_errors: Tensor) -> None:
        """normalized_errors: those of the latest batch, [L, B]."""
        priority = normalized_errors.abs().nan_to_num_(0, 0).add_(_MIN_ERROR).pow_(_PRIORITY_EXPONENT)
        self._write_priorities(self._rows, priority)
        torch.maximum(self._max_priority, priority.amax(1, keepdim=True), out=self._max_priority)

    def _write_priorities(self, rows: Tensor, priority: Tensor) -> None:
        self._priorities.scatter_(1, rows, priority)
        block = rows // _BLOCK_SIZE
        self._block_sums.scatter_(1, block, self._gather_blocks(block).sum(-1))

    def _gather_blocks(self, block: Tensor) -> Tensor:
        """From [L, B] to [L, B, block size]."""
        return self._blocks.gather(1, block.unsqueeze(-1).expand(-1, -1, _BLOCK_SIZE))

    def state_dict(self, max_bytes: float = math.inf) -> StateDict:
        return super().state_dict(max_bytes) | {"max_priority": self._max_priority}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._max_priority.copy_(state["max_priority"])
        self._block_sums.copy_(self._blocks.sum(-1))
