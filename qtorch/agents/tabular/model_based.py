"""The `model` agent: it counts transitions in a sparse model, and periodically runs Q-iteration on them:

Q(s,a) ← r̂(s,a) + γ · Σ P̂(s′|s,a) · max Q(s′,·)

It plans two or three tables. The behavior table, and the novelty table of count-based exploration,
are optimistic about rarely tried pairs. The result, Q, uses only the actions that were tried.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import NOVELTY_DISCOUNT, BehaviorPolicy, compute_novelty_bonus
from qtorch.agents.tabular.kernel_agent import TabularAgent
from qtorch.agents.tabular.q_table import QTable, TabularQFunction, create_indexer, create_table
from qtorch.agents.tabular.source_values import SourceValues
from qtorch.config import limits
from qtorch.errors import require_at_most, require_indices
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.primitives import (
    Batch,
    Static,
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
from qtorch.kernels.random import advance_counter, sample_uniform
from qtorch.kernels.rows import gather_row
from qtorch.kernels.targets import best_value, td_target
from qtorch.types import Rates, Setup, StateDict, StepBuffers, copy_state, prefix_keys, select_prefix


class Dynamics(NamedTuple):
    """The model's P visited pairs, their E outcomes and the R successor rows. Each tensor is [1, count]."""

    pairs: Tensor  # [1, P]: flat indices into an [L·S, A] table
    visit_counts: Tensor  # [1, P]
    mean_rewards: Tensor  # [1, P]
    outcome_pairs: Tensor  # [1, E]: indices into `pairs`
    outcome_successors: Tensor  # [1, E]: indices into `successor_rows`
    outcome_probabilities: Tensor  # [1, E]; 0 for termination, which has no successor value
    successor_rows: Tensor  # [1, R]
    outcome_signs: Tensor | None = None  # [1, E]: the mean of `discount_sign`, in a game


class _Sweep(NamedTuple):
    dynamics: Dynamics
    table: Tensor
    masks: Tensor
    rewards: Tensor
    discounts: Tensor
    lower_bounds: Tensor
    successor_values: Tensor  # scratch, as is the next
    expectations: Tensor
    pair_count: int
    outcome_count: int
    successor_count: int
    action_count: Static


def _run_sweep(sweep: _Sweep, batch: Batch) -> None:
    dynamics = sweep.dynamics
    for successor in iterate_lanes(batch, sweep.successor_count):
        row = load(dynamics.successor_rows, successor)
        q = gather_row(sweep.table, row, sweep.action_count)
        mask = gather_row(sweep.masks, row, sweep.action_count)
        store(sweep.successor_values, successor, best_value(q, mask))
    for outcome in iterate_lanes(batch, sweep.outcome_count):
        value = gather(sweep.successor_values, load(dynamics.outcome_successors, outcome))
        probability = load(dynamics.outcome_probabilities, outcome)
        if dynamics.outcome_signs is not None:
            value = value * load(dynamics.outcome_signs, outcome)
        scatter_add(sweep.expectations, load(dynamics.outcome_pairs, outcome), probability * value)
    for pair in iterate_lanes(batch, sweep.pair_count):
        expectation = load(sweep.expectations, pair)
        value = load(sweep.rewards, pair) + load(sweep.discounts, pair) * expectation
        scatter(sweep.table, load(dynamics.pairs, pair), maximum(value, load(sweep.lower_bounds, pair)))
        store(sweep.expectations, pair, expectation - expectation)


def run_sweeps(
    backend: Backend, dynamics: Dynamics, table: Tensor, masks: Tensor, sweep_count: int,
    rewards: Tensor, discounts: Tensor, lower_bounds: Tensor | None = None,
) -> None:  # fmt: skip
    """Iterate table(s,a) ← max(lower_bound, reward + discount·E[max table(s′,·)]) on the visited pairs.

    table, masks: [L·S, A], where every row of `masks` allows an action; the last three: [1, P].
    """
    counts = (dynamics.pairs.numel(), dynamics.outcome_pairs.numel(), dynamics.successor_rows.numel())
    lower_bounds = torch.full_like(rewards, -torch.inf) if lower_bounds is None else lower_bounds
    scratch = (table.new_empty(1, counts[2]), torch.zeros_like(rewards))
    sweep = _Sweep(
        dynamics, table, masks, rewards, discounts, lower_bounds, *scratch, *counts, table.shape[1]
    )
    backend.bind(_run_sweep, sweep, (1, 1)).run(sweep_count)


class CountedModel:
    """The outcomes seen so far, sorted by key. Memory grows only with the distinct outcomes.

    An outcome's key is pair·(S + 1) + s′, where s′ = S stands for termination.
    """

    def __init__(
        self, state_count: int, action_count: int, device: torch.device, is_game: bool = False
    ) -> None:
        self.state_count, self.action_count = state_count, action_count
        self.keys = torch.empty(0, dtype=torch.int64, device=device)
        self.counts = torch.empty(0, dtype=get_accumulator_dtype(device), device=device)
        self.reward_sums = self.counts.clone()
        self.sign_sums = self.counts.clone() if is_game else None

    def add(self, keys: Tensor, rewards: Tensor, signs: Tensor | None = None) -> None:
        """keys, rewards and, in a game, the discount's signs: [B]."""
        slots = torch.searchsorted(self.keys, keys)
        is_known = self.keys[slots.clamp(max=len(self.keys) - 1)] == keys if len(self.keys) else keys < 0
        if not is_known.all():
            new_keys = keys[~is_known].unique()
            self.keys, order = torch.cat([self.keys, new_keys]).sort(stable=True)
            zeros = self.counts.new_zeros(len(new_keys))
            self.counts = torch.cat([self.counts, zeros])[order]
            self.reward_sums = torch.cat([self.reward_sums, zeros])[order]
            self.sign_sums = None if self.sign_sums is None else torch.cat([self.sign_sums, zeros])[order]
            slots = torch.searchsorted(self.keys, keys)
        self.counts.scatter_add_(0, slots, self.counts.new_ones(len(slots)))
        self.reward_sums.scatter_add_(0, slots, rewards.to(self.counts.dtype))
        if self.sign_sums is not None and signs is not None:
            self.sign_sums.scatter_add_(0, slots, signs.to(self.counts.dtype))

    def estimate_dynamics(self, learners: Tensor | None = None) -> Dynamics:
        """Return the maximum-likelihood dynamics of `learners`, a mask [L], or of all."""
        keys, counts, reward_sums, state_count = self.keys, self.counts, self.reward_sums, self.state_count
        keys_per_learner = state_count * self.action_count * (state_count + 1)
        signs = None if self.sign_sums is None else (self.sign_sums / counts).float()[None]
        if learners is not None:
            selected = learners[keys // keys_per_learner]
            signs = None if signs is None else signs[:, selected]
            keys, counts, reward_sums = keys[selected], counts[selected], reward_sums[selected]
        pairs, outcome_pairs = (keys // (state_count + 1)).unique_consecutive(return_inverse=True)
        next_states = keys % (state_count + 1)
        rows = keys // keys_per_learner * state_count + next_states % state_count
        successor_rows, outcome_successors = rows.unique(return_inverse=True)
        visit_counts = counts.new_zeros(len(pairs)).scatter_add_(0, outcome_pairs, counts)
        reward_sums = counts.new_zeros(len(pairs)).scatter_add_(0, outcome_pairs, reward_sums)
        probabilities = (counts / visit_counts[outcome_pairs]).float() * (next_states < state_count)
        by_pair = (pairs, visit_counts, (reward_sums / visit_counts).float())
        by_outcome = (outcome_pairs, outcome_successors, probabilities)
        return Dynamics._make([*(tensor[None] for tensor in (*by_pair, *by_outcome, successor_rows)), signs])

    def state_dict(self) -> StateDict:
        state = {"keys": self.keys, "counts": self.counts, "reward_sums": self.reward_sums}
        return state if self.sign_sums is None else state | {"sign_sums": self.sign_sums}

    def load_state_dict(self, state: StateDict) -> None:
        self.keys = state["keys"].to(self.keys)
        self.counts, self.reward_sums = state["counts"].to(self.counts), state["reward_sums"].to(self.counts)
        self.sign_sums = None if self.sign_sums is None else state["sign_sums"].to(self.counts)


class CollectionKernel(NamedTuple):
    """Acts on fixed tables, and buffers the transitions until the next planning round."""

    policy: BehaviorPolicy
    table: QTable  # Q, for the TD errors in the logs
    gamma: Tensor
    td_errors: Tensor
    keys: Tensor  # [L, N·plan_every]: see CountedModel; −1 for an empty slot
    rewards: Tensor  # [L, N·plan_every]
    signs: Tensor | None  # [L, N·plan_every], in a game
    positions: Tensor  # [L, N]
    capacity: int
    masks: Tensor | None  # [L·S + 1, A]: each state's latest mask; the last row absorbs terminal steps
    row_count: int
    source: SourceValues | None

    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        self.policy.act(batch, buffers, rates)

    def learn(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        table = self.table
        if self.source is not None:
            self.source.record(batch, self.policy, buffers, rates)
        for lane in iterate_lanes(batch):
            sample = self.policy.read_sample(batch, lane, buffers, rates)
            outcome = where(sample.terminated, table.state_count, sample.next_state)
            slot, active = lane * self.capacity + load(self.positions, lane), sample.alpha > 0.0
            scatter(self.keys, slot, where(active, sample.pair * (table.state_count + 1) + outcome, -1))
            scatter(self.rewards, slot, where(active, sample.reward, 0.0))
            if self.signs is not None:
                scatter(self.signs, slot, sample.discount_sign)
            store(self.positions, lane, load(self.positions, lane) + 1)
            next_q = table.get_action_values(sample.learner, sample.next_state)
            next_value = best_value(next_q, sample.next_mask) * sample.discount_sign
            target = td_target(sample.reward, next_value, sample.terminated, load(self.gamma, sample.learner))
            store(self.td_errors, lane, target - gather(table.values, sample.pair))
            if self.policy.novelty is not None:
                uniform = sample_uniform(advance_counter(self.policy.counters, lane), 0)
                self.policy.novelty.finish_step(lane, load(buffers.done, lane), uniform)
            if self.masks is not None:
                row = where(sample.terminated, self.row_count, sample.learner * table.state_count + outcome)
                mask_index = load(buffers.next_mask_index, lane)
                copy_row(self.masks, row, buffers.masks, mask_index, table.action_count)


class ModelAgent(TabularAgent):
    def __init__(self, setup: Setup) -> None:
        settings, indexer = setup.settings, create_indexer(setup)
        table, behavior_table = (
            create_table(setup, indexer.state_count, settings.initial_q) for _ in range(2)
        )
        super().__init__(setup, TabularQFunction(indexer, table), TabularQFunction(indexer, behavior_table))
        slot_count = settings.num_envs * settings.plan_every
        quantity = "the transitions of one planning round"
        advice = "lower --plan-every, --num-envs or --seeds"
        require_at_most(quantity, setup.learners * slot_count, limits.LOGGED_TRANSITIONS, advice)
        self._buffered_step_count = 0
        self.model = CountedModel(indexer.state_count, setup.actions, setup.device, setup.is_game)
        self._masks = torch.ones(len(table.values) + 1, setup.actions, dtype=torch.bool, device=setup.device)
        self.td_errors = table.values.new_zeros(setup.learners, settings.num_envs)
        self.kernel = self._kernel = CollectionKernel(
            policy=self.policy,
            table=table,
            gamma=setup.gamma,
            td_errors=self.td_errors,
            keys=torch.full((setup.learners, slot_count), -1, device=setup.device),
            rewards=table.values.new_zeros(setup.learners, slot_count),
            signs=table.values.new_zeros(setup.learners, slot_count) if setup.is_game else None,
            positions=torch.zeros_like(self.policy.counters),
            capacity=settings.plan_every,
            masks=self._masks if setup.masked else None,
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
        return self._kernel.capacity - self._buffered_step_count

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        self._buffered_step_count += step_count
        if self.get_step_limit() == 0:
            self.flush(active)

    def flush(self, learners: Tensor) -> None:
        """Count every buffered transition, and plan for `learners`, [L, 1]."""
        kernel, filled = self._kernel, self._kernel.keys >= 0
        signs = None if kernel.signs is None else kernel.signs[filled]
        self.model.add(kernel.keys[filled], kernel.rewards[filled], signs)
        for buffer, value in ((kernel.keys, -1), (kernel.rewards, 0), (kernel.positions, 0)):
            buffer.fill_(value)
        self._buffered_step_count = 0
        dynamics = self.model.estimate_dynamics(None if learners.all() else learners[:, 0])
        if dynamics.pairs.numel():
            self._plan(dynamics)

    def _plan(self, dynamics: Dynamics) -> None:
        setup, table, novelty = self._setup, self._kernel.table, self.policy.novelty
        learner = dynamics.pairs // (table.state_count * table.action_count)
        discounts, rewards = setup.gamma.view(-1)[learner], dynamics.mean_rewards

        def iterate(values: Tensor, masks: Tensor, *terms: Tensor) -> None:
            run_sweeps(setup.backend, dynamics, values, masks, setup.settings.sweeps, *terms)

        rows = (dynamics.pairs[0] // table.action_count).unique_consecutive()
        tried = torch.ones_like(self._masks).index_fill_(0, rows, False)  # a state with no data keeps its row
        tried.view(-1)[dynamics.pairs[0]] = True
        if (source := self.source) is not None:  # its greedy action counts as tried
            q = source.table.values[rows].where(self._masks[rows], -torch.inf)
            tried[rows] |= (q == q.amax(1, keepdim=True)) & (
                q > source.table.values[rows].amin(1, keepdim=True)
            )
            mean_errors = source.sums.view(-1)[dynamics.pairs] / dynamics.visit_counts
            rewards = rewards - source.get_weight(learner, dynamics.pairs) * mean_errors.float()

        def iterate_on_tried_actions(values: Tensor, rewards: Tensor, tried: Tensor) -> None:
            iterate(values, tried, rewards, discounts)
            values[rows] = demote_untried_actions(values[rows], tried[rows])

        iterate_on_tried_actions(table.values, rewards, tried)
        behavior_values = self.policy.q_function.table.values
        if novelty is None:  # untried actions keep --initial-q, as in a table
            iterate(behavior_values, self._masks, rewards, discounts)
            return
        bonuses, zeros = compute_novelty_bonus(dynamics.visit_counts), torch.zeros_like(rewards)
        unsigned = dynamics._replace(outcome_signs=None)  # both players of a game seek novelty
        terms = (zeros, zeros + NOVELTY_DISCOUNT, bonuses)
        run_sweeps(setup.backend, unsigned, novelty.table.values, self._masks, setup.settings.sweeps, *terms)
        tried = self._masks if setup.settings.init else tried  # the source's values are worth acting on
        iterate_on_tried_actions(behavior_values, rewards + self._estimate_noise()[learner] * bonuses, tried)

    def _estimate_noise(self) -> Tensor:
        """Return each learner's root mean square of the one-step TD errors on the model, [L]."""
        model, table, gamma = self.model, self._kernel.table, self._setup.gamma[:, 0]
        pairs, next_states = model.keys // (table.state_count + 1), model.keys % (table.state_count + 1)
        learner = pairs // (table.state_count * table.action_count)
        next_values = table.values[learner * table.state_count + next_states % table.state_count].amax(1)
        next_values = next_values if model.sign_sums is None else next_values * model.sign_sums / model.counts
        rewards, terminated = model.reward_sums / model.counts, next_states == table.state_count
        errors = td_target(rewards, next_values, terminated, gamma[learner]) - table.values.view(-1)[pairs]
        square_sums, counts = (
            model.counts.new_zeros(len(gamma)).scatter_add_(0, learner, values)
            for values in (model.counts * errors * errors, model.counts)
        )
        return (square_sums / counts).sqrt().float()

    def _get_fixed_size_state(self) -> StateDict:
        kernel = self._kernel
        return self.policy.state_dict() | {
            **({} if self.source is None else prefix_keys(source=self.source.state_dict())),
            "behavior_q": self.policy.q_function.table.values,
            "masks": self._masks,
            "buffered_keys": kernel.keys,
            "buffered_rewards": kernel.rewards,
            "positions": kernel.positions,
            **({} if kernel.signs is None else {"buffered_signs": kernel.signs}),
        }

    def state_dict(self) -> StateDict:
        step_count = {"buffered_step_count": torch.tensor(self._buffered_step_count)}
        return self._get_fixed_size_state() | step_count | prefix_keys(model=self.model.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self._get_fixed_size_state(), state)
        self._buffered_step_count = int(state["buffered_step_count"])
        self.model.load_state_dict(select_prefix(state, "model"))
        kernel, step_count = self._kernel, self._buffered_step_count
        key_count = kernel.table.values.numel() * (kernel.table.state_count + 1)
        require_indices("model.keys", self.model.keys, key_count)
        require_indices("buffered_keys", kernel.keys, key_count, -1)
        require_indices("positions", kernel.positions, min(step_count + 1, kernel.capacity))


def demote_untried_actions(q: Tensor, tried: Tensor) -> Tensor:
    """Put each untried action below its state's tried ones, so no greedy policy selects it. Both: [R, A]."""
    lowest = q.where(tried, torch.inf).amin(1, keepdim=True)
    return q.where(tried, lowest - (1e-3 * lowest.abs()).clamp(min=torch.finfo(q.dtype).tiny))
