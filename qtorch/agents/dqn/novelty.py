"""`--exploration count` for a network: the table's novelty function, over a hash of the observation."""

import torch
from torch import Tensor

from qtorch.agents.dqn.exploration import PersistentEpsilonGreedy
from qtorch.agents.tabular.exploration import compute_novelty_target, resample_episode_uniform
from qtorch.kernels.exploration import epsilon_greedy
from qtorch.kernels.random import create_counters
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.targets import best_value
from qtorch.types import Setup, StateDict, Transition

_MAX_CELLS = 2**18  # for each learner; colliding hashes share a row
_BIN_COUNT = 20_000  # over all continuous columns together
_MAX_HOLD = 16
_EXPLOITING_EPSILON = 0.03


class CountExploration(PersistentEpsilonGreedy):
    """A fraction ε of the episodes is greedy in the novelty table U, and the rest are nearly greedy in Q.

    A directed action is repeated until the hash changes, because one step rarely leaves a coarse bin.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        space, device, shape = setup.observations, setup.device, self.explored.shape
        self._row_count = min(space.size or _MAX_CELLS, _MAX_CELLS // setup.actions)
        bin_count = min(max(round(_BIN_COUNT ** (1 / max(space.levels.count(0), 1))), 2), 40)
        self._bin_counts = torch.tensor([levels or bin_count for levels in space.levels], device=device)
        self._multipliers = create_counters(1, (1, len(space.low)), device)[0] | 1
        self._first_rows = torch.arange(shape[0], device=device)[:, None] * self._row_count
        self._exploiting_epsilon = torch.full_like(setup.gamma, _EXPLOITING_EPSILON)
        self._state = {
            "novelty": torch.ones(shape[0] * self._row_count, setup.actions, device=device),
            "visit_counts": torch.zeros(shape[0] * self._row_count * setup.actions, device=device),
            "low": torch.full((shape[0], 1, len(space.low)), torch.inf, device=device),
            "high": torch.full((shape[0], 1, len(space.low)), -torch.inf, device=device),
            "episode_uniforms": torch.zeros(shape, device=device),
            "hold_counts": torch.zeros(shape, dtype=torch.int64, device=device),  # 0 selects a new action
            "actions": torch.zeros(shape, dtype=torch.int64, device=device),
        }

    def _find_rows(self, observation: Tensor) -> Tensor:
        """A column's bins follow the range that it has covered, in powers of two, so they rarely change."""
        if observation.is_floating_point():
            low, high = self._state["low"], self._state["high"]
            torch.minimum(low, observation.amin(1, keepdim=True), out=low)
            torch.maximum(high, observation.amax(1, keepdim=True), out=high)
            width = ((high - low) / self._bin_counts).log2_().round_().exp2_()
            edges = (observation / width).floor_().mul_(width).where(width > 0, observation)
            observation = (edges.add_(0).view(torch.int32) * self._multipliers).sum(-1)  # −0.0 + 0 is 0.0
            observation = observation ^ (observation >> 23) ^ (observation >> 41)
        return observation % self._row_count + self._first_rows

    def select_actions(self, observation: Tensor, q: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        state, self._rows = self._state, self._find_rows(observation)
        self._uniforms = torch.rand(2, *self._rows.shape, generator=self._generator, device=q.device)
        directed = epsilon_greedy(state["novelty"][self._rows], mask, 0.0, self._uniforms[0])
        is_held = state["hold_counts"] > 0
        is_held = is_held if mask is None else is_held & get_action_value(mask, state["actions"])
        exploiting = super().select_actions(observation, q, mask, self._exploiting_epsilon)
        action = state["actions"].where(is_held, directed)
        action = action.where(state["episode_uniforms"] < epsilon, exploiting)
        torch.lt(get_action_value(q, action), best_value(q, mask), out=self.explored)
        return state["actions"].copy_(action).clone()

    def observe(self, step: Transition) -> None:
        super().observe(step)
        state, next_rows = self._state, self._find_rows(step.next_observation)
        novelty, cells = state["novelty"], self._rows * self._state["novelty"].shape[1] + step.action
        counts = state["visit_counts"].index_put_((cells,), torch.ones_like(step.reward), accumulate=True)
        hold_counts = (state["hold_counts"] + 1) % _MAX_HOLD * ((next_rows == self._rows) & ~step.done)
        target = compute_novelty_target(novelty[next_rows], step.next_mask, step.terminated, counts[cells])
        novelty.view(-1).scatter_reduce_(0, cells.view(-1), target.view(-1), "amax", include_self=False)
        state["hold_counts"].copy_(hold_counts)
        uniforms = state["episode_uniforms"]
        uniforms.copy_(resample_episode_uniform(uniforms, step.done, self._uniforms[1]))

    def state_dict(self) -> StateDict:
        return super().state_dict() | self._state
