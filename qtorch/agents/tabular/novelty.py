"""How a TD agent learns the novelty table of count-based exploration."""

from typing import NamedTuple

from torch import Tensor

from qtorch.agents.tabular.behavior import Sample
from qtorch.agents.tabular.exploration import NOVELTY_DISCOUNT, CountExploration, compute_novelty_bonus
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    maximum,
    to_float,
    where,
)
from qtorch.kernels.targets import best_value
from qtorch.kernels.updates import PendingUpdates, apply_td_updates


class NoveltyLearner(NamedTuple):
    """TD learning of the table U of CountExploration, with a step size of 1: U must be current, not exact."""

    exploration: CountExploration
    visit_counts: Tensor
    updates: PendingUpdates

    def compute_update(self, lane: Value, sample: Sample) -> None:
        novelty, visit_count = self.exploration.novelty, gather(self.visit_counts, sample.pair)
        next_novelty = best_value(
            novelty.get_action_values(sample.learner, sample.next_state), sample.next_mask
        )
        target = maximum(
            where(sample.terminated, 0.0, NOVELTY_DISCOUNT * next_novelty), compute_novelty_bonus(visit_count)
        )
        step_size = to_float(sample.alpha > 0.0)
        self.updates.set_update(lane, sample.pair, target - gather(novelty.values, sample.pair), step_size)

    def apply(self, batch: Batch) -> None:
        apply_td_updates(self.exploration.novelty.values, self.updates, batch, 1)
