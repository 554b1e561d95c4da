"""`--exploration count` for a network: the table's novelty function, over a hash of the observation."""

import torch
from torch import Tensor

from qtorch.agents.dqn.exploration import PersistentEpsilonGreedy
from qtorch.agents.tabular.exploration import compute_novelty_target, resample_episode_uniform
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.rows import get_action_value
from qtorch.types import Setup, StateDict, Transition

_MAX_CELLS = 2**18  # for each learner; colliding hashes share a row
_BIN_COUNT = 20_000  # over all continuous columns together
_MAX_HOLD = 16
_EXPLOITING_EPSILON = 0.03
_TIE_BREAKING_NOISE = 1e-4  # relative to U


class CountExploration(PersistentEpsilonGreedy):
    """A fraction ε of the episodes is greedy in the novelty table U, and the rest are nearly greedy in Q.

    A directed action is repeated until the hash changes, because one step rarely leaves a coarse bin.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        space, device, shape = setup.observations, setup.device, self.explored.shape
        self._row_count = min(space.size or _MAX_CELLS, (_MAX_CELLS // setup.actions) | 1)
        levels = torch.tensor(space.levels, dtype=torch.float32, device=device).repeat(shape[0], 1, 1)
        bin_count = min(max(round(_BIN_COUNT ** (1 / max(space.levels.count(0), 1))), 2), 40)
        self._bin_counts = levels.where(levels > 0, bin_count)
        # Distinct multipliers keep one-hot observations apart.
        multipliers = torch.randperm(_MAX_CELLS + len(space.low), generator=torch.Generator().manual_seed(0))
        self._multipliers = multipliers[: len(space.low)].to(device)
        self._first_rows = torch.arange(shape[0], device=device)[:, None] * self._row_count
        self._exploiting_epsilon = torch.full_like(setup.gamma, _EXPLOITING_EPSILON)
        self._state = {
            "novelty": torch.ones(shape[0] * self._row_count, setup.actions, device=device),
            "visit_counts": torch.zeros(shape[0] * self._row_count * setup.actions, device=device),
            "low": levels + torch.inf,
            "high": levels - torch.inf,
            "bin_widths": torch.zeros_like(levels),
            "episode_uniforms": torch.zeros(shape, device=device),
            "hold_counts": torch.zeros(shape, dtype=torch.int64, device=device),  # 0 selects a new action
        }

    def _fit_bins(self, observation: Tensor) -> None:
        """A column's bins follow the range that it has covered, in powers of two, so they rarely change."""
        low = self._state["low"].clamp_(max=observation.amin(1, keepdim=True))
        high = self._state["high"].clamp_(min=observation.amax(1, keepdim=True))
        torch.div(high - low, self._bin_counts, out=self._state["bin_widths"]).log2_().round_().exp2_()

    def _find_rows(self, observation: Tensor) -> Tensor:
        """The hash is of the bins' edges, so that after a change of bins no row moves to other values."""
        if observation.is_floating_point():
            widths = self._state["bin_widths"]
            # A column that has not varied gives NaN, and −0.0 + 0 is 0.0.
            edges = (observation / widths).floor_().mul_(widths).nan_to_num_(0).add_(0)
            observation = (edges.view(torch.int32) * self._multipliers).sum(-1)
        return observation % self._row_count + self._first_rows

    def select_actions(self, observation: Tensor, q: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        state, rows = self._state, self._find_rows(observation)
        noise = torch.empty_like(q).uniform_(1, 1 + _TIE_BREAKING_NOISE, generator=self._generator)
        directed = select_greedy_action(noise.mul_(state["novelty"][rows]), mask)
        directed = self._kernel.action.where(state["hold_counts"] > 0, directed)
        self._kernel.directed_action.copy_(directed.where(state["episode_uniforms"] < epsilon, -1))
        return super().select_actions(observation, q, mask, self._exploiting_epsilon)

    def observe(self, step: Transition) -> None:
        super().observe(step)
        if step.next_observation.is_floating_point():
            self._fit_bins(step.next_observation)
        state = self._state
        rows, next_rows = self._find_rows(torch.stack([step.observation, step.next_observation]))
        novelty, cells = state["novelty"], step.action.add(rows, alpha=self._kernel.action_count)
        counts = state["visit_counts"].put_(cells, torch.ones_like(step.reward), accumulate=True).take(cells)
        target = compute_novelty_target(novelty[next_rows], step.next_mask, step.terminated, counts)
        novelty.view(-1).scatter_reduce_(0, cells.view(-1), target.view(-1), "amax", include_self=False)
        is_held = (next_rows == rows) & ~step.done
        if step.next_mask is not None:
            is_held &= get_action_value(step.next_mask, step.action)
        state["hold_counts"].add_(1).remainder_(_MAX_HOLD).mul_(is_held)
        uniforms = state["episode_uniforms"]
        uniforms.copy_(resample_episode_uniform(uniforms, step.done, self._kernel.duration_uniforms))

    def state_dict(self) -> StateDict:
        return super().state_dict() | self._state | {"actions": self._kernel.action}
