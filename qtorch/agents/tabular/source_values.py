"""With `--init`, the source's Q₀ is kept for each pair until the new transitions contradict it.

A transition's TD error under Q₀ is δ₀ = r + γ·max Q₀(s′,·) − Q₀(s,a). If the pair has not changed, δ₀ is
noise, and the target r − δ₀ + γ·max Q(s′,·) only passes on the changes of later states. So the reward is
reduced by w·δ₀, where w falls from 1 to 0 as the pair's mean δ₀ becomes significant. A change of all pairs,
such as of γ, may not be evident in each, so w also falls with the share of samples that contradict Q₀.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import BehaviorPolicy
from qtorch.agents.tabular.q_table import QTable, Sample, create_table
from qtorch.kernels.primitives import (
    Batch,
    Value,
    add_to_learner,
    gather,
    get_accumulator_dtype,
    iterate_lanes,
    load,
    maximum,
    minimum,
    scatter_add,
    to_double,
    to_float,
    where,
)
from qtorch.kernels.targets import best_value, td_target
from qtorch.types import Rates, Setup, StateDict, StepBuffers

_SQUARED_Z_SCORE = 16.0  # w is 1 while the mean δ₀ is within 4 standard errors of 0
_POOLED_SAMPLE_COUNT = 2.0  # the weight of the pooled variance in each pair's own


def find_known_states(q: Tensor) -> Tensor:
    """From [S, A] to [S]. In a state that the source never reached, all actions tie, up to demotion."""
    return q.amax(1) - q.amin(1) > torch.finfo(torch.float32).tiny


def compute_source_weight(count: Value, total: Value, square_sum: Value, pooled_variance: Value) -> Value:
    """Return w, from the number, the sum and the sum of squares of a pair's δ₀."""
    deviation_sum = maximum(square_sum - total * total / count, 0.0)
    variance = (deviation_sum + _POOLED_SAMPLE_COUNT * pooled_variance) / (count - 1.0 + _POOLED_SAMPLE_COUNT)
    ratio = minimum(_SQUARED_Z_SCORE * variance * count / (total * total), 1.0)
    return to_float(ratio * ratio * ratio * ratio)


class SourceValues(NamedTuple):
    table: QTable  # Q₀
    gamma: Tensor  # [L, 1]
    is_known: Tensor  # [L·S, 1]
    counts: Tensor  # of each pair's δ₀, [L·S, A], as are the next two
    sums: Tensor
    square_sums: Tensor
    pooled_counts: Tensor  # of each δ₀'s deviation from its pair's earlier mean, [L, 1], as is the next
    pooled_square_sums: Tensor
    contradiction_counts: Tensor  # the sum of 1 − w over the samples, [L, 1]

    def is_comparable(self, sample: Sample) -> Value:
        """Return whether the sample is learned from, and Q₀ has values for both of its states."""
        first_row = sample.learner * self.table.state_count
        is_next_known = sample.terminated | gather(self.is_known, first_row + sample.next_state)
        return (sample.alpha > 0.0) & is_next_known & gather(self.is_known, first_row + sample.state)

    def compute_error(self, sample: Sample) -> Value:
        """Return δ₀, or 0 if the sample is not comparable."""
        next_q = self.table.get_action_values(sample.learner, sample.next_state)
        gamma = load(self.gamma, sample.learner) * sample.discount_sign
        target = td_target(sample.reward, best_value(next_q, sample.next_mask), sample.terminated, gamma)
        return where(self.is_comparable(sample), target - gather(self.table.values, sample.pair), 0.0)

    def get_pair_weight(self, learner: Value, pair: Value) -> Value:
        variance = gather(self.pooled_square_sums, learner) / maximum(
            gather(self.pooled_counts, learner), 1.0
        )
        return compute_source_weight(
            gather(self.counts, pair), gather(self.sums, pair), gather(self.square_sums, pair), variance
        )

    def get_weight(self, learner: Value, pair: Value) -> Value:
        share = gather(self.contradiction_counts, learner) / maximum(gather(self.pooled_counts, learner), 1.0)
        agreement = to_float(maximum(1.0 - share, 0.0))
        return self.get_pair_weight(learner, pair) * agreement * agreement

    def record(self, batch: Batch, policy: BehaviorPolicy, buffers: StepBuffers, rates: Rates) -> None:
        for lane in iterate_lanes(batch):
            sample = policy.read_sample(batch, lane, buffers, rates)
            count = where(self.is_comparable(sample), gather(self.counts, sample.pair), 0.0)
            deviation = to_double(self.compute_error(sample)) - gather(self.sums, sample.pair) / count
            square = where(count > 0.0, deviation * deviation * count / (count + 1.0), 0.0)
            add_to_learner(self.pooled_counts, sample.learner, minimum(count, 1.0))
            add_to_learner(self.pooled_square_sums, sample.learner, square)
        for lane in iterate_lanes(batch):
            sample = policy.read_sample(batch, lane, buffers, rates)
            error = to_double(self.compute_error(sample))
            scatter_add(self.counts, sample.pair, to_double(self.is_comparable(sample)))
            scatter_add(self.sums, sample.pair, error)
            scatter_add(self.square_sums, sample.pair, error * error)
        for lane in iterate_lanes(batch):
            sample = policy.read_sample(batch, lane, buffers, rates)
            weight = self.get_pair_weight(sample.learner, sample.pair)
            share = where(self.is_comparable(sample), 1.0 - weight, 0.0)
            add_to_learner(self.contradiction_counts, sample.learner, to_double(share))

    def load(self, q: Tensor) -> None:
        """q: [L·S, A]."""
        self.table.values.copy_(q)
        self.is_known.copy_(find_known_states(q)[:, None])

    def state_dict(self) -> StateDict:
        return {"q": self.table.values} | dict(zip(self._fields[2:], self[2:], strict=True))


def create_source_values(setup: Setup, state_count: int) -> SourceValues:
    table, dtype = create_table(setup, state_count, 0.0), get_accumulator_dtype(setup.device)
    by_pair = [torch.zeros_like(table.values, dtype=dtype) for _ in range(3)]
    by_learner = [torch.zeros_like(setup.gamma, dtype=dtype) for _ in range(3)]
    is_known = torch.zeros_like(table.values[:, :1], dtype=torch.bool)
    return SourceValues(table, setup.gamma, is_known, *by_pair, *by_learner)
