"""A step size for each state-action pair, from its visit count and the consistency of its TD errors."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.behavior import BehaviorPolicy, Sample
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    iterate_lanes,
    maximum,
    scatter_add,
    scatter_max,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.updates import PendingUpdates, apply_td_updates, create_pending_updates
from qtorch.types import Rates, Setup, StateDict, StepBuffers

_MIN_HORIZON = 2.0
_MAX_CONSISTENT_STEP_SIZE = 0.8


class MovingAverage(NamedTuple):
    values: Tensor  # [L·S, A]
    updates: PendingUpdates

    def set_sample(self, lane: Value, pair: Value, sample: Value, rate: Value) -> None:
        self.updates.set_update(lane, pair, sample - gather(self.values, pair), rate)


class AdaptiveStepSizes(NamedTuple):
    mean_errors: MovingAverage
    mean_absolute_errors: MovingAverage
    has_terminated: Tensor  # [L·S, A], 0 or 1
    alpha_visits: float

    def get_averaging_rate(self, visit_count: Value, alpha: Value) -> Value:
        """Return max(α, H/(H + n − 1)) for a pair with n visits (Jin et al. 2018), or 0 where α is.

        H follows α, so values propagate quickly at first and are averaged later.
        """
        horizon = _MIN_HORIZON + self.alpha_visits * alpha
        return where(alpha > 0.0, maximum(horizon / (horizon + to_float(visit_count - 1)), alpha), 0.0)

    def get_step_size(self, pair: Value, visit_count: Value, alpha: Value) -> Value:
        """Errors that keep one sign are a bias and not noise, so they raise the step size.

        Pairs that can terminate are exempt: they anchor the other values, and every rise in them propagates
        quickly while a fall decays only by γ per backup, so their noise would cause greedy loops.
        """
        consistency = gather(self.mean_errors.values, pair) / gather(self.mean_absolute_errors.values, pair)
        consistency = where(gather(self.has_terminated, pair) > 0, 0.0, consistency)
        rate = self.get_averaging_rate(visit_count, alpha)
        step_size = maximum(_MAX_CONSISTENT_STEP_SIZE * consistency * consistency, rate)  # 0/0 gives `rate`
        return where(alpha > 0.0, step_size, 0.0)


class StepSizes(NamedTuple):
    visit_counts: Tensor | None  # [L·S, A]
    adaptive: AdaptiveStepSizes | None

    def count_visits(self, batch: Batch, policy: BehaviorPolicy, buffers: StepBuffers, rates: Rates) -> None:
        if self.visit_counts is not None:
            for lane in iterate_lanes(batch):
                sample = policy.read_sample(batch, lane, buffers, rates)
                scatter_add(self.visit_counts, sample.pair, to_index(sample.alpha > 0.0))
                if self.adaptive is not None:
                    terminated = to_index(sample.terminated & (sample.alpha > 0.0))
                    scatter_max(self.adaptive.has_terminated, sample.pair, terminated)

    def get_step_size(self, pair: Value, alpha: Value) -> Value:
        if self.adaptive is not None:
            return self.adaptive.get_step_size(pair, gather(self.visit_counts, pair), alpha)
        return alpha

    def record_error(self, lane: Value, sample: Sample, error: Value) -> None:
        if self.adaptive is not None:
            rate = self.adaptive.get_averaging_rate(gather(self.visit_counts, sample.pair), sample.alpha)
            self.adaptive.mean_errors.set_sample(lane, sample.pair, error, rate)
            self.adaptive.mean_absolute_errors.set_sample(lane, sample.pair, abs(error), rate)

    def apply(self, batch: Batch) -> None:
        if self.adaptive is not None:
            signed, absolute = self.adaptive.mean_errors, self.adaptive.mean_absolute_errors
            apply_td_updates(signed.values, signed.updates, batch, 1)
            apply_td_updates(absolute.values, absolute.updates, batch, 1)

    def state_dict(self) -> StateDict:
        state = {} if self.visit_counts is None else {"visit_counts": self.visit_counts}
        if self.adaptive is not None:
            state["has_terminated"] = self.adaptive.has_terminated
            state["mean_errors"] = self.adaptive.mean_errors.values
            state["mean_absolute_errors"] = self.adaptive.mean_absolute_errors.values
        return state


def create_step_sizes(setup: Setup, state_count: int) -> StepSizes:
    settings, shape = setup.settings, (setup.learners * state_count, setup.actions)

    def create_average() -> MovingAverage:
        values, lanes = torch.zeros(shape, device=setup.device), (setup.learners, settings.num_envs)
        return MovingAverage(values, create_pending_updates(values, lanes, setup.backend.thread_count))

    adaptive = None
    if settings.alpha_visits:
        has_terminated = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        adaptive = AdaptiveStepSizes(
            create_average(), create_average(), has_terminated, settings.alpha_visits
        )
    counts_visits = adaptive is not None or settings.exploration == "count"
    return StepSizes(
        torch.zeros(shape, dtype=torch.int64, device=setup.device) if counts_visits else None, adaptive
    )
