"""Replacing eligibility traces (Sutton and Barto, sections 12.7 and 12.10).

Each environment keeps its last M pairs in a ring, so a step costs O(M) whatever the table's size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import QTable
from qtorch.config import limits
from qtorch.errors import require_at_most
from qtorch.kernels.primitives import Batch, Value, gather, get_learner, iterate_lanes, load, store, where
from qtorch.kernels.rows import Row, get_action_value
from qtorch.kernels.targets import best_value
from qtorch.kernels.updates import PendingUpdates, create_pending_updates
from qtorch.types import Setup, StateDict, StepBuffers

_NEGLIGIBLE_ELIGIBILITY = 1e-5
_MAX_LENGTH = 1024


class EligibilityTraces(NamedTuple):
    pairs: Tensor  # [L, N·M]
    eligibilities: Tensor  # [L, N·M]
    positions: Tensor  # [L, N]: the newest pair's index in the ring
    continues: Tensor  # [L, N]: whether the latest action extends the trace
    updates: PendingUpdates
    gamma: Tensor
    decay: float  # λ
    length: int  # M
    on_policy: bool

    def check_action(self, lane: Value, q: Row, mask: Row, action: Value) -> None:
        """Watkins's Q(λ) cuts the trace at an action that is not greedy."""
        store(self.continues, lane, (get_action_value(q, action) >= best_value(q, mask)) | self.on_policy)

    def set_samples(self, batch: Batch, step: PendingUpdates, table: QTable, buffers: StepBuffers) -> None:
        """Store error·e(s,a) in `updates` for each pair in the ring. `step` holds each lane's TD error."""
        for lane in iterate_lanes(batch):
            store(self.positions, lane, (load(self.positions, lane) + 1) % self.length)
        for entry in iterate_lanes(batch, self.length):
            lane = entry // self.length
            learner, newest_cell = get_learner(batch, lane), gather(step.cells, lane)
            newest_pair, (weight, error) = table.get_pair(learner, newest_cell), gather(step.samples, lane)
            is_newest = entry - lane * self.length == gather(self.positions, lane)
            pair = where(is_newest, newest_pair, load(self.pairs, entry))
            decayed = load(self.eligibilities, entry) * load(self.gamma, learner) * self.decay
            survives = gather(self.continues, lane) & (pair != newest_pair)
            eligibility = where(is_newest, 1.0, where(survives, decayed, 0.0))
            store(self.pairs, entry, pair)
            kept = where(gather(buffers.done, lane), 0.0, eligibility)
            if buffers.discount_sign is not None:  # the next error is in the next player's terms
                kept = kept * gather(buffers.discount_sign, lane)
            store(self.eligibilities, entry, kept)
            cell = pair + newest_cell - newest_pair  # in the estimate that learns from this step
            sample = (where(eligibility != 0.0, weight, 0.0), error * eligibility)
            self.updates.set_sample(entry, cell, sample)

    def state_dict(self) -> StateDict:
        return {"pairs": self.pairs, "eligibilities": self.eligibilities, "positions": self.positions}


def create_traces(setup: Setup, table: QTable, on_policy: bool) -> EligibilityTraces:
    decay, env_count = setup.settings.trace_decay, setup.settings.num_envs
    length = min(_MAX_LENGTH, setup.settings.max_episode_steps or _MAX_LENGTH)
    if decay < 1:
        length = min(length, 1 + math.ceil(math.log(_NEGLIGIBLE_ELIGIBILITY, decay)))
    shape = (setup.learners, env_count * length)
    advice = "lower --trace-decay, --num-envs or --seeds"
    require_at_most("the trace entries", shape[0] * shape[1], limits.TRACE_ENTRIES, advice)
    first_pairs = torch.arange(shape[0], device=setup.device)[:, None] * table.state_count * setup.actions
    positions = first_pairs.new_zeros(setup.learners, env_count)
    rings = (first_pairs.repeat(1, shape[1]), table.values.new_zeros(shape), positions, positions == 0)
    updates = create_pending_updates(table.values, shape, 2)
    return EligibilityTraces(*rings, updates, setup.gamma, decay, length, on_policy)
