"""What `table` tracks for each state-action pair besides Q: its visits, its step size and its novelty."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import compute_novelty_bonus, compute_successor_novelty
from qtorch.agents.tabular.q_table import QTable, Sample
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    iterate_lanes,
    load,
    maximum,
    minimum,
    scatter_add,
    scatter_max,
    to_double,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.updates import PendingUpdates, create_pending_updates
from qtorch.types import Setup, StateDict

_MIN_HORIZON = 2.0
_MAX_CONSISTENT_STEP_SIZE = 0.8


class PairStatistics(NamedTuple):
    """Each tensor is [L·S, A]. The last three exist only with `alpha_visits`."""

    updates: PendingUpdates  # of 1, the TD error, its magnitude and the successor's novelty
    novelty: QTable | None
    alpha_visits: float
    visit_counts: Tensor
    has_terminated: Tensor | None  # 0 or 1
    mean_errors: Tensor | None  # a moving average, as is the next
    mean_absolute_errors: Tensor | None

    def get_averaging_rate(self, pair: Value, alpha: Value) -> Value:
        """Return max(α, H/(H + n − 1)) for a pair with n visits (Jin et al. 2018).

        H follows α, so values propagate quickly at first and are averaged later.
        """
        horizon = _MIN_HORIZON + self.alpha_visits * alpha
        return maximum(horizon / (horizon + to_float(gather(self.visit_counts, pair) - 1)), alpha)

    def get_step_size(self, pair: Value, alpha: Value) -> Value:
        """Errors that keep one sign are a bias and not noise, so they raise the step size.

        Pairs that can terminate are exempt: they anchor the other values, and every rise in them propagates
        quickly while a fall decays only by γ per backup, so their noise would cause greedy lo
        """
        if self.mean_errors is None:
            return alpha
        # In float64, because the averages decay to subnormal float32 values, on which arithmetic is slow.
        consistency = to_double(gather(self.mean_errors, pair)) / gather(self.mean_absolute_errors, pair)
        step_size = to_float(consistency * consistency) * _MAX_CONSISTENT_STEP_SIZE
        step_size = where(gather(self.has_terminated, pair) > 0, 0.0, step_size)
        step_size = maximum(step_size, self.get_averaging_rate(pair, alpha))  # which replaces 0/0
        return minimum(step_size, 1.0)  # rounding can make `consistency` infinite

    def set_sample(self, lane: Value, sample: Sample, weight: Value, error: Value) -> None:
        """`weight` is 1, or 0 for a disabled sample, whose `error` is then 0."""
        novelty = weight
        if self.novelty is not None:
            next_u = self.novelty.get_action_values(sample.learner, sample.next_state)
            novelty = weight * compute_successor_novelty(next_u, sample.next_mask, sample.terminated)
        self.updates.set_sample(lane, sample.pair, (weight, error, abs(error), novelty))

    def count_visits(self, batch: Batch, terminated: Tensor) -> None:
        for lane in iterate_lanes(batch):
            pair, count = load(self.updates.cells, lane), to_index(load(self.updates.samples, lane)[0])
            scatter_add(self.visit_counts, pair, count)
            if self.has_terminated is not None:
                scatter_max(self.has_terminated, pair, count * load(terminated, lane))

    def update_mean(self, means: Value, pair: Value, rate: Value, total: Value, count: Value) -> None:
        error_sum = total - count * gather(means, pair)
        scatter_add(means, pair, self.updates.compute_change(rate, error_sum, count))

    def apply_updates(self, learner: Value, alpha: Value) -> None:
        updates = self.updates
        for slot in updates.merge(learner):
            pair = load(updates.slot_cells, slot)
            count, error_sum, magnitude_sum, novelty_sum = load(updates.sums, slot)
            if self.mean_errors is not None:
                rate = self.get_averaging_rate(pair, alpha)
                self.update_mean(self.mean_errors, pair, rate, error_sum, count)
                self.update_mean(self.mean_absolute_errors, pair, rate, magnitude_sum, count)
            if self.novelty is not None:  # the step size is 1, because U must be current, not exact
                bonus = compute_novelty_bonus(gather(self.visit_counts, pair))
                change = maximum(to_float(novelty_sum / count), bonus) - gather(self.novelty.values, pair)
                scatter_add(self.novelty.values, pair, where(count > 0.0, change, 0.0))

    def state_dict(self) -> StateDict:
        return {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}


def create_pair_statistics(setup: Setup, state_count: int, novelty: QTable | None) -> PairStatistics | None:
    """Return None if neither the step size nor the exploration depends on visits."""
    settings, shape = setup.settings, (setup.learners * state_count, setup.actions)
    if not settings.alpha_visits and novelty is None:
        return None
    visit_counts = torch.zeros(shape, dtype=torch.int64, device=setup.device)
    updates = create_pending_updates(visit_counts, (setup.learners, settings.num_envs), 4)
    adaptive = (
        torch.zeros_like(visit_counts, dtype=dtype) if settings.alpha_visits else None
        for dtype in (torch.int32, torch.float32, torch.float32)
    )
    return PairStatistics(updates, novelty, float(settings.alpha_visits or 0), visit_counts, *adaptive)
