"""Each learner's budget, step size and ε, and the *blocks* of steps between which they are updated.

Blocks follow from the budget alone; the trainer's *chunks* follow the clock and affect no result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.kernels.primitives import (
    Batch,
    add_to,
    add_to_learner,
    get_accumulator_dtype,
    get_learner,
    iterate_lanes,
    iterate_learners,
    load,
    maximum,
    store,
    to_float,
)
from qtorch.kernels.updates import compute_step_size
from qtorch.types import Rates, StateDict, copy_state

# With --init, the step size is 0 while the rewards' scale is measured, and then rises while the optimizer's
# statistics form. Both are fractions of the budget.
_OBSERVING_FRACTION, _RAMP_FRACTION = 0.03, 0.05


def expand_setting(learner_configs: Sequence[Settings], name: str) -> Tensor:
    """Return a setting for each learner, [L, 1], NaN where it is None. Each config has `seeds` learners."""
    device = torch.device(learner_configs[0].device)
    values = np.array([getattr(config, name) for config in learner_configs], float)
    column = values.repeat([config.seeds for config in learner_configs]).reshape(-1, 1)
    return torch.tensor(column, dtype=get_accumulator_dtype(device), device=device)


class Schedule(NamedTuple):
    """Each tensor is [L, 1]. A learner that is not active has α = 0, which freezes it.

    `advance` is a kernel. The rates that follow the fraction of the budget are set between blocks.
    """

    rates: Rates
    step_size: Tensor  # α, as if the learner were active
    steps: Tensor
    episodes: Tensor
    active: Tensor
    stopped: Tensor
    alpha: Tensor  # this and the following fields are settings
    alpha_end: Tensor
    epsilon_start: Tensor
    epsilon_end: Tensor
    epsilon_fraction: Tensor
    epsilon_decay: Tensor | None
    step_budget: int
    episode_budget: int
    ramp_fraction: float

    def advance(self, batch: Batch, episode_end: Tensor) -> None:
        for lane in iterate_lanes(batch):
            learner = get_learner(batch, lane)
            add_to_learner(self.episodes, learner, load(episode_end, lane) & load(self.active, learner))
        for learner in iterate_learners(batch):
            was_active, episodes = load(self.active, learner), load(self.episodes, learner)
            active = was_active & (episodes < self.episode_budget)
            add_to(self.steps, learner, was_active * batch.env_count)
            store(self.active, learner, active)
            store(self.rates.alpha, learner, load(self.step_size, learner) * active)
            if self.epsilon_decay is not None:
                epsilon = load(self.epsilon_start, learner) * load(self.epsilon_decay, learner) ** episodes
                epsilon = maximum(epsilon, load(self.epsilon_end, learner))
                store(self.rates.epsilon, learner, to_float(epsilon))

    def get_spent_fraction(self) -> Tensor:
        """Return the fraction of each learner's budget that it has used, [L, 1]."""
        if self.step_budget:
            return self.steps.to(self.alpha.dtype) / self.step_budget
        return self.episodes.to(self.alpha.dtype) / self.episode_budget

    def get_progress(self) -> float:
        """Return the spent fraction of the slowest active learner, or 1 if none is active."""
        return min(1.0, float(self.get_spent_fraction().where(self.active, 1).min()))

    def refresh(self) -> None:
        spent, start, end = self.get_spent_fraction().clamp(max=1), self.epsilon_start, self.epsilon_end
        self.step_size.copy_(compute_step_size(self.alpha, self.alpha_end, spent))
        if self.ramp_fraction:
            self.step_size.mul_(((spent - _OBSERVING_FRACTION) / self.ramp_fraction).clamp(0, 1))
        if self.epsilon_decay is None:
            self.rates.epsilon.copy_(start + (end - start) * (spent / self.epsilon_fraction).clamp(max=1))
        else:
            self.rates.epsilon.copy_(maximum(start * self.epsilon_decay**self.episodes, end))
        self._update_active()

    def stop(self, learners: Tensor) -> None:
        """Freeze `learners`, a mask [L], permanently."""
        self.stopped.logical_or_(learners[:, None].to(self.stopped.device))
        self._update_active()

    def _update_active(self) -> None:
        self.active.copy_((self.get_spent_fraction() < 1) & ~self.stopped)
        self.rates.alpha.copy_(self.step_size * self.active)

    def state_dict(self) -> StateDict:
        counters = {"steps": self.steps, "episodes": self.episodes, "stopped": self.stopped}
        return counters | {"step_size": self.step_size, "epsilon": self.rates.epsilon}

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self.state_dict(), state)
        self._update_active()


def create_schedule(learner_configs: Sequence[Settings]) -> Schedule:
    settings = learner_configs[0]
    names = ("alpha", "alpha_end", "epsilon_start", "epsilon_end", "epsilon_fraction", "epsilon_decay")
    values: dict[str, Any] = {name: expand_setting(learner_configs, name) for name in names}
    values |= {} if settings.epsilon_decay else {"epsilon_decay": None}
    values |= {"step_budget": settings.steps or 0, "episode_budget": settings.episodes or 2**62}
    values["ramp_fraction"] = _RAMP_FRACTION if settings.init else 0.0
    dtypes = [torch.float32] * 3 + [torch.int64] * 2 + [torch.bool] * 2
    state: Any = [torch.zeros_like(values["alpha"], dtype=dtype) for dtype in dtypes]
    schedule = Schedule(Rates(*state[:2]), *state[2:], **values)
    schedule.refresh()
    return schedule


def get_block_end(vector_step_count: int, settings: Settings) -> int:
    """Return the end of the block that starts here. A block is about 1% of the run, and shorter at first."""
    if settings.steps is None:
        length = max(4, (settings.episodes or 0) // settings.num_envs // 50, vector_step_count // 32)
    else:
        total = -(-settings.steps // settings.num_envs)
        length = min(max(1, total // 100), max(0, total - vector_step_count))
    return vector_step_count + min(length, max(1, vector_step_count // 2))


def is_log_due(previous_progress: float, progress: float, log_count: int) -> bool:
    return int(progress * log_count + 1e-9) > int(previous_progress * log_count + 1e-9)


def is_evaluation_due(previous_progress: float, progress: float, evaluation_count: int) -> bool:
    """Evaluation i of K is at (i/K)³ of the budget, because most of the learning happens early."""
    return is_log_due(previous_progress ** (1 / 3), progress ** (1 / 3), evaluation_count)
