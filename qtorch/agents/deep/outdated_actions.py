"""Where n-step returns stop because the policy has changed (compare Watkins's Q(λ)).

A return through an old policy's mistakes underestimates the current policy. But a return that stops at every
disagreement is hardly longer than one step, because most differences between action values are noise. So it
stops only where the difference is large for the TD errors. An action is checked whenever it is
sampled, which needs no further forward pass.
"""

from typing import NamedTuple

from torch import Tensor

from qtorch.agents.deep.loss import Outputs
from qtorch.agents.deep.replay_kernels import Ring
from qtorch.kernels.primitives import (
    Batch,
    add_to_learner,
    clear_row,
    gather,
    iterate_learners,
    iterate_row,
    load,
    scatter,
    where,
)
from qtorch.kernels.rows import gather_row, get_action_value
from qtorch.kernels.targets import best_value


class OutdatedActionStage(NamedTuple):
    """Writes `ring.is_outdated` for the first transition of each segment in a batch."""

    ring: Ring
    rows: Tensor  # [L, B]
    online: Outputs
    td_errors: Tensor  # [L, B]
    batch_size: int
    value_scale: Tensor  # [L, 1]
    mean_error: Tensor  # [L, 1], temporary
    max_regret: float

    def run(self, batch: Batch) -> None:
        ring = self.ring
        for learner in iterate_learners(batch):
            clear_row(self.mean_error, learner, 1)
            for lane in iterate_row(learner, self.batch_size):
                add_to_learner(self.mean_error, learner, abs(load(self.td_errors, lane)) / self.batch_size)
            for lane in iterate_row(learner, self.batch_size):
                row, q = load(self.rows, lane), self.online.get_row(learner, lane)
                # At an episode's first step this mask is another state's, but returns stop there anyway.
                previous_row = row - 1 + where(row % ring.capacity == 0, ring.capacity, 0)
                best = best_value(q, gather_row(ring.next_mask, previous_row, ring.action_count))
                regret = load(self.value_scale, learner) * (
                    best - get_action_value(q, gather(ring.action, row))
                )
                scatter(ring.is_outdated, row, regret > self.max_regret * load(self.mean_error, learner))
