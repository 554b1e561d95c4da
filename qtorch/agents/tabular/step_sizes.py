"""A step size for each state-action pair, from its visit count and the consistency of its TD errors."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import BehaviorPolicy
from qtorch.agents.tabular.q_table import Sample
from qtorch.kernels.primitives import (
    Batch,
    Value,
    gather,
    iterate_lanes,
    maximum,
    minimum,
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


class AdaptiveStepSizes(NamedTuple):
    mean_errors: PendingUpdates  # of a moving average, [L·S, A], as is the next
    mean_absolute_errors: PendingUpdates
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
        consistency = gather(self.mean_errors.table, pair) / gather(self.mean_absolute_errors.table, pair)
        consistency = where(gather(self.has_terminated, pair) > 0, 0.0, consistency)
        rate = self.get_averaging_rate(visit_count, alpha)
        step_size = maximum(_MAX_CONSISTENT_STEP_SIZE * consistency * consistency, rate)  # 0/0 gives `rate`
        return where(alpha > 0.0, minimum(step_size, 1.0), 0.0)  # rounding can make `consistency` infinite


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
            self.adaptive.mean_errors.set_target(lane, sample.pair, error, rate)
            self.adaptive.mean_absolute_errors.set_target(lane, sample.pair, abs(error), rate)

    def apply(self, batch: Batch) -> None:
        if self.adaptive is not None:
            apply_td_updates(self.adaptive.mean_errors, batch)
            apply_td_updates(self.adaptive.mean_absolute_errors, batch)

    def state_dict(self) -> StateDict:
        state = {} if self.visit_counts is None else {"visit_counts": self.visit_counts}
        if self.adaptive is not None:
            state["has_terminated"] = self.adaptive.has_terminated
            state["mean_errors"] = self.adaptive.mean_errors.table
            state["mean_absolute_errors"] = self.adaptive.mean_absolute_errors.table
        return state


def create_step_sizes(setup: Setup, state_count: int) -> StepSizes:
    settings, shape = setup.settings, (setup.learners * state_count, setup.actions)
    lanes, adaptive = (setup.learners, settings.num_envs), None
    if settings.alpha_visits:
        signed, absolute = (
            create_pending_updates(torch.zeros(shape, device=setup.device), lanes, setup.backend.thread_count)
            for _ in range(2)
        )
        has_terminated = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        adaptive = AdaptiveStepSizes(signed, absolute, has_terminated, settings.alpha_visits)
    counts_visits = adaptive is not None or settings.exploration == "count"
    visit_counts = torch.zeros(shape, dtype=torch.int64, device=setup.device) if counts_visits else None
    return StepSizes(visit_counts, adaptive)
