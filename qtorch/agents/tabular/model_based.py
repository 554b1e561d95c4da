"""The `model` agent: it counts transitions in a sparse model, and periodically runs Q-iteration on them:

Q(s,a) ← r̂(s,a) + γ · Σ P̂(s′|s,a) · max Q(s′,·)

It plans two or three tables. The behavior table, and the novelty table of count-based exploration,
are optimistic about rarely tried pairs. The result, Q, uses only the actions that were tried.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtorch.agents.tabular.exploration import NOVELTY_DISCOUNT, BehaviorPolicy, compute_novelty_bonus
from qtorch.agents.tabular.kernel_agent import TabularAgent
from qtorch.agents.tabular.q_table import QTable, create_q_function
from qtorch.agents.tabular.source_values import SourceValues
from qtorch.config import limits
from qtorch.errors import require_at_most, require_indices
from qtorch.kernels.primitives import (
    Batch,
    Static,
    add_to,
    copy_row,
    gather,
    get_accumulator_dtype,
    iterate_lanes,
    load,
    maximum,
    scatter,
    scatter_add,
    store,
    where,
)
from qtorch.kernels.random import advance_counter
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import best_value, td_target
from qtorch.types import Rates, Setup, StateDict, StepBuffers, copy_state, prefix_keys


class CountedModel(NamedTuple):
    """The E distinct outcomes seen so far, sorted by key. Each tensor is [E].

    A key is pair·W + s′, where s′ = S stands for termination, and W = S + 1. In a game W is twice that,
    and S + 1 is added where the other player moves next.
    """

    keys: Tensor
    counts: Tensor
    reward_sums: Tensor

    def add(self, keys: Tensor, rewards: Tensor) -> "CountedModel":
        """keys, rewards: [B]."""
        model, slots = self, torch.searchsorted(self.keys, keys)
        if len(new_keys := keys[pad(self.keys, (0, 1), value=-1)[slots] != keys].unique()):
            all_keys, order = torch.cat([self.keys, new_keys]).sort(stable=True)
            model = CountedModel(all_keys, *(pad(sums, (0, len(new_keys)))[order] for sums in self[1:]))
            slots = torch.searchsorted(all_keys, keys)
        model.counts.scatter_add_(0, slots, model.counts.new_ones(len(slots)))
        model.reward_sums.scatter_add_(0, slots, rewards.to(model.counts.dtype))
        return model


class QIteration(NamedTuple):
    """table(s,a) ← max(lower_bound, reward + Σ weight·max table(s′,·)), on the P visited pairs."""

    table: Tensor  # [L·S, A]
    masks: Tensor  # by row of `table`; each allows an action
    rewards: Tensor  # [P], as are the next three
    lower_bounds: Tensor
    pairs: Tensor
    expectations: Tensor  # scratch, 0 between sweeps
    outcome_weights: Tensor  # [E], as are the next two: the discount times the probability
    outcome_pairs: Tensor  # indices into `pairs`
    outcome_rows: Tensor
    successor_rows: Tensor  # [R]: the distinct `outcome_rows`
    row_values: Tensor  # [L·S], scratch
    pair_count: int
    outcome_count: int
    successor_count: int
    action_count: Static

    def run_sweep(self, batch: Batch) -> None:
        for successor in iterate_lanes(batch, self.successor_count):
            row = gather(self.successor_rows, successor)
            q = gather_row(self.table, row, self.action_count)
            scatter(self.row_values, row, best_value(q, gather_row(self.masks, row, self.action_count)))
        for outcome in iterate_lanes(batch, self.outcome_count):
            value = gather(self.row_values, load(self.outcome_rows, outcome))
            weight = load(self.outcome_weights, outcome)
            scatter_add(self.expectations, load(self.outcome_pairs, outcome), weight * value)
        for pair in iterate_lanes(batch, self.pair_count):
            value = load(self.rewards, pair) + load(self.expectations, pair)
            scatter(self.table, load(self.pairs, pair), maximum(value, load(self.lower_bounds, pair)))
            store(self.expectations, pair, 0.0)


class CollectionKernel(NamedTuple):
    """Acts on fixed tables, and buffers the transitions until the next planning round."""

    policy: BehaviorPolicy
    table: QTable  # Q, for the TD errors in the logs
    gamma: Tensor
    td_errors: Tensor
    keys: Tensor  # [L, N·plan_every]: see CountedModel; −1 for an empty slot
    rewards: Tensor  # [L, N·plan_every]
    positions: Tensor  # [L, N]
    masks: Tensor  # [L·S + 1, A]: each state's latest mask; the last row absorbs terminal steps
    capacity: int
    key_stride: int  # W
    row_count: int
    source: SourceValues | None

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.policy.act(batch, buffers, rates)

    def compute_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        table = self.table
        if self.source is not None:
            self.source.record(batch, self.policy, buffers, rates)
        for lane in iterate_lanes(batch):
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            outcome = sample.next_state + (table.state_count + 1) * (sample.discount_sign < 0.0)
            key = sample.pair * self.key_stride + where(sample.terminated, table.state_count, outcome)
            slot = lane * self.capacity + load(self.positions, lane)
            scatter(self.keys, slot, where(sample.alpha > 0.0, key, -1))
            scatter(self.rewards, slot, where(sample.alpha > 0.0, sample.reward, 0.0))
            add_to(self.positions, lane, 1)
            next_q = table.get_action_values(sample.learner, sample.next_state)
            next_value = best_value(next_q, sample.next_mask) * sample.discount_sign
            target = td_target(sample.reward, next_value, sample.terminated, load(self.gamma, sample.learner))
            store(self.td_errors, lane, target - gather(table.values, sample.pair))
            counter = advance_counter(self.policy.counters, lane)
            self.policy.finish_step(lane, load(buffers.done, lane), counter)

    def apply_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        if buffers.masks is None:
            return
        for lane in iterate_lanes(batch):
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            row = sample.learner * self.table.state_count + sample.next_state
            row = where(sample.terminated, self.row_count, row)
            mask_row = load(buffers.next_mask_index, lane)
            copy_row(self.masks, row, buffers.masks, mask_row, self.table.action_count)


class ModelAgent(TabularAgent):
    kernel: CollectionKernel

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, create_q_function(setup), create_q_function(setup))
        settings, table = setup.settings, self.q_function.table
        shape = (setup.learners, settings.num_envs * settings.plan_every)
        quantity = "the transitions of one planning round"
        advice = "lower --plan-every, --num-envs or --seeds"
        require_at_most(quantity, shape[0] * shape[1], limits.LOGGED_TRANSITIONS, advice)
        self._buffered_step_count = torch.tensor(0)
        sums = table.values.new_zeros(0, dtype=get_accumulator_dtype(setup.device))
        self.model = CountedModel(sums.long(), sums, sums.clone())
        self.kernel = CollectionKernel(
            policy=self.policy,
            table=table,
            gamma=setup.gamma,
            td_errors=self.td_errors,
            keys=torch.full(shape, -1, device=setup.device),
            rewards=table.values.new_zeros(shape),
            positions=torch.zeros_like(self.policy.counters),
            masks=table.values.new_ones(len(table.values) + 1, setup.actions, dtype=torch.bool),
            capacity=settings.plan_every,
            key_stride=(table.state_count + 1) * (1 + setup.is_game),
            row_count=len(table.values),
            source=self.source,
        )

    def start_fine_tuning(self) -> None:
        """The behavior is optimistic in the states that the source never reached, whose actions all tie."""
        super().start_fine_tuning()
        q = self.weights()["q"]
        is_unknown = q.amin(-1, keepdim=True) == q.amax(-1, keepdim=True)
        self.policy.q_function.table.values.copy_(q.amax((1, 2), True).where(is_unknown, q).flatten(0, 1))

    def get_step_limit(self) -> int:
        return self.kernel.capacity - int(self._buffered_step_count)

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        self._buffered_step_count += step_count
        if self.get_step_limit() == 0:
            self.flush(active)

    def flush(self, learners: Tensor) -> None:
        """Count every buffered transition, and plan for `learners`, [L, 1]."""
        kernel, is_filled = self.kernel, self.kernel.keys >= 0
        self.model = model = self.model.add(kernel.keys[is_filled], kernel.rewards[is_filled])
        kernel.keys.fill_(-1)
        for buffer in (kernel.rewards, kernel.positions, self._buffered_step_count):
            buffer.zero_()
        if not learners.all():
            key_count = kernel.table.state_count * kernel.table.action_count * kernel.key_stride
            is_selected = learners[model.keys // key_count, 0]
            model = CountedModel(*(tensor[is_selected] for tensor in model))
        if len(model.keys):
            self._plan(model)

    def _plan(self, model: CountedModel) -> None:
        setup, table, masks, novelty = self._setup, self.kernel.table, self.kernel.masks, self.policy.novelty
        state_count, outcomes = table.state_count, model.keys % self.kernel.key_stride
        pairs, outcome_pairs = (model.keys // self.kernel.key_stride).unique_consecutive(return_inverse=True)
        learners = pairs // (state_count * table.action_count)
        outcome_learners = learners[outcome_pairs]
        outcome_rows = outcome_learners * state_count + outcomes % (state_count + 1) % state_count
        successor_rows = torch.zeros_like(masks[:, 0]).index_fill_(0, outcome_rows, True).nonzero()[:, 0]
        visit_counts = _sum_by_index(model.counts, outcome_pairs, len(pairs))
        rewards = (_sum_by_index(model.reward_sums, outcome_pairs, len(pairs)) / visit_counts).float()
        probabilities = (model.counts / visit_counts[outcome_pairs]).float()
        discounts = setup.gamma[outcome_learners, 0] * (state_count - outcomes).sign()
        rows, zeros = (pairs // table.action_count).unique_consecutive(), torch.zeros_like(rewards)
        tried = torch.ones_like(masks).index_fill_(0, rows, False)  # a state with no data keeps its row
        tried.view(-1)[pairs] = True
        if (source := self.source) is not None:  # its greedy action counts as tried
            q = source.table.values[rows]
            best = best_value(q, masks[rows])[:, None]
            tried[rows] |= masks[rows] & (q == best) & (best > q.amin(1, keepdim=True))
            mean_errors = source.sums.view(-1)[pairs] / visit_counts
            rewards = rewards - source.get_weight(learners, pairs) * mean_errors.float()
        iteration = QIteration(
            table=table.values,
            masks=masks,
            rewards=rewards,
            lower_bounds=zeros - torch.inf,
            pairs=pairs,
            expectations=zeros.clone(),
            outcome_weights=discounts * probabilities,
            outcome_pairs=outcome_pairs,
            outcome_rows=outcome_rows,
            successor_rows=successor_rows,
            row_values=rewards.new_empty(len(table.values)),
            pair_count=len(pairs),
            outcome_count=len(outcomes),
            successor_count=len(successor_rows),
            action_count=table.action_count,
        )

        def iterate(values: Tensor, **fields: Any) -> None:
            kernel = iteration._replace(table=values, **fields)
            setup.backend.bind(QIteration.run_sweep, kernel, (1, 1)).run(setup.settings.sweeps)
            if "masks" in fields:
                values[rows] = demote_untried_actions(values[rows], kernel.masks[rows])

        iterate(table.values, masks=tried)
        behavior_values = self.policy.q_function.table.values
        if novelty is None:  # untried actions keep --initial-q, as in a table
            return iterate(behavior_values)
        bonuses = compute_novelty_bonus(visit_counts)
        weights = NOVELTY_DISCOUNT * probabilities * (outcomes != state_count)  # unsigned in a game too
        iterate(novelty.values, rewards=zeros, lower_bounds=bonuses, outcome_weights=weights)

        targets = model.reward_sums / model.counts + discounts * table.values[outcome_rows].amax(1)
        errors = targets - table.values.view(-1)[pairs[outcome_pairs]]
        square_sums = _sum_by_index(model.counts * errors * errors, outcome_learners, setup.learners)
        noise = (square_sums / _sum_by_index(visit_counts, learners, setup.learners)).sqrt().float()
        tried = masks if setup.settings.init else tried  # the source's values are worth acting on
        iterate(behavior_values, masks=tried, rewards=rewards + noise[learners] * bonuses)

    def state_dict(self) -> StateDict:
        buffers = {
            "behavior_q": self.policy.q_function.table.values,
            "masks": self.kernel.masks,
            "buffered_keys": self.kernel.keys,
            "buffered_rewards": self.kernel.rewards,
            "buffered_step_count": self._buffered_step_count,
            "positions": self.kernel.positions,
        }
        source = {} if self.source is None else self.source.state_dict()
        return self.policy.state_dict() | buffers | prefix_keys(model=self.model._asdict(), source=source)

    def load_state_dict(self, state: StateDict) -> None:
        outcome_count = len(state["model.keys"])
        self.model = CountedModel(*(tensor.new_empty(outcome_count) for tensor in self.model))
        copy_state(self.state_dict(), state)
        kernel, step_count = self.kernel, int(self._buffered_step_count)
        key_count = kernel.table.values.numel() * kernel.key_stride
        require_indices("model.keys", self.model.keys, key_count)
        require_indices("buffered_keys", kernel.keys, key_count, -1)
        require_indices("positions", kernel.positions, min(step_count + 1, kernel.capacity))


def _sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).scatter_add_(0, indices, values)


def demote_untried_actions(q: Tensor, tried: Tensor) -> Tensor:
    """Put each untried action below its state's tried ones, so no greedy policy selects it. Both: [R, A]."""
    lowest = q.where(tried, torch.inf).amin(1, keepdim=True)
    return q.where(tried, lowest - (1e-3 * lowest.abs()).clamp(min=torch.finfo(q.dtype).tiny))
