"""Proportional prioritized replay (Schaul et al. 2016), with separate priorities for each learner."""

import math

import torch
from torch import Tensor

from qtorch.kernels.primitives import get_accumulator_dtype
from qtorch.types import Setup, StateDict

_PRIORITY_EXPONENT = 0.6
_MIN_ERROR = 0.01  # in standard deviations of the targets, so the reward's unit does not matter
_INITIAL_CORRECTION = 0.4  # the importance-sampling exponent, which rises to 1 over the budget
_BLOCK_SIZE = 32


class PrioritySampler:
    """A sum tree with two levels, blocks and slots, so that a batch takes a constant number of ops."""

    def __init__(self, setup: Setup, capacity: int) -> None:
        """capacity: the replay buffer's, in vector steps."""
        settings, self._random_stream = setup.settings, setup.dice
        self._env_count, self._batch_size = settings.num_envs, settings.batch_size
        block_count = math.ceil(capacity * settings.num_envs / _BLOCK_SIZE)
        self._blocks = torch.zeros(setup.learners, block_count, _BLOCK_SIZE, device=setup.device)
        self._priorities, self._block_sums = self._blocks.flatten(1), self._blocks.sum(-1)
        self._cdf_dtype = get_accumulator_dtype(setup.device)
        self._max_priority = torch.ones(setup.learners, 1, device=setup.device)
        self._env_offsets = torch.arange(settings.num_envs, device=setup.device).expand(setup.learners, -1)
        self._block_offsets = torch.arange(setup.learners, device=setup.device)[:, None] * block_count
        # A budget in episodes has no known length in steps, so the exponent then rises as the buffer fills.
        self._annealing_step_count = settings.steps / settings.num_envs if settings.steps else capacity

    def add(self, position: Tensor) -> None:
        """Give the vector step at `position`, [L, 1], the highest priority so far."""
        slots = self._env_offsets + position * self._env_count
        self._write(slots, self._max_priority.expand_as(slots))

    def update(self, slots: Tensor, normalized_error: Tensor) -> None:
        """Both are [L, B]."""
        priority = normalized_error.abs().nan_to_num_(0, 0).add_(_MIN_ERROR).pow_(_PRIORITY_EXPONENT)
        self._write(slots, priority)
        torch.maximum(self._max_priority, priority.amax(1, keepdim=True), out=self._max_priority)

    def _write(self, slots: Tensor, priority: Tensor) -> None:
        self._priorities.scatter_(1, slots, priority)
        block = slots // _BLOCK_SIZE
        self._block_sums.scatter_(1, block, self._gather_blocks(block).sum(-1))

    def _gather_blocks(self, block: Tensor) -> Tensor:
        """From [L, B] to [L, B, block size]."""
        return torch.embedding(self._blocks.flatten(0, 1), block + self._block_offsets)

    def sample(self, step_count: Tensor) -> tuple[Tensor, Tensor]:
        """Return slots and their importance weights, both [L, B]. step_count: vector steps so far, [L, 1]."""
        # Each uniform number is in (0, 1], so the search never returns an entry whose priority is 0.
        block_uniform, slot_uniform = 1 - self._random_stream.roll(2, self._batch_size)
        cdf = self._block_sums.cumsum(1, dtype=self._cdf_dtype)
        block = torch.searchsorted(cdf, cdf[:, -1:] * block_uniform)
        cdf = self._gather_blocks(block).cumsum(-1, dtype=self._cdf_dtype)
        slots = block * _BLOCK_SIZE + torch.searchsorted(cdf, cdf[..., -1:] * slot_uniform[:, None]).squeeze(
            -1
        )
        progress = (step_count / self._annealing_step_count).clamp_(max=1)
        weight = self._priorities.gather(1, slots) ** -(
            _INITIAL_CORRECTION + (1 - _INITIAL_CORRECTION) * progress
        )
        return slots, weight / weight.mean(1, keepdim=True)

    def state_dict(self, positions: Tensor) -> StateDict:
        """positions: the vector steps that the replay buffer stores."""
        slots = self._env_offsets[:1] + positions[:, None] * self._env_count
        return {"values": self._priorities[:, slots.flatten()], "maximum": self._max_priority}

    def load_state_dict(self, state: StateDict) -> None:
        self._priorities[:, : state["values"].shape[1]] = state["values"]
        self._max_priority.copy_(state["maximum"])
        self._block_sums.copy_(self._blocks.sum(-1))
