"""Each learner's budget, step size and ε, and the *blocks* of steps between which they are updated.

Blocks follow from the budget alone; the trainer's *chunks* follow the clock and affect no result.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.kernels.primitives import (
    Batch,
    add_to_learner,
    get_accumulator_dtype,
    get_learner,
    iterate_lanes,
    iterate_learners,
    load,
    maximum,
    store,
    to_float,
    to_index,
    where,
)
from qtorch.kernels.updates import compute_step_size
from qtorch.types import Rates, StateDict, copy_state

# With --init, the step size is 0 while the rewards' scale is measured, and then rises while the optimizer's
# statistics form. Both are fractions of the budget.
_OBSERVING_FRACTION, _RAMP_FRACTION = 0.03, 0.05


def expand_setting(learner_configs: Sequence[Settings], name: str) -> Tensor:
    """Return a setting for each learner, [L, 1], NaN where it is None. Each config has `seeds` learners."""
    device = torch.device(learner_configs[0].device)
    values = [getattr(config, name) for config in learner_configs]
    column = torch.tensor(
        [torch.nan if x is None else x for x in values], dtype=get_accumulator_dtype(device)
    )
    return column.repeat_interleave(torch.tensor([each.seeds for each in learner_configs]))[:, None].to(
        device
    )


class EpsilonDecay(NamedTuple):
    start: Tensor
    end: Tensor
    factor: Tensor

    def compute_epsilon(self, learner: int, episodes: Tensor) -> Tensor:
        epsilon = load(self.start, learner) * load(self.factor, learner) ** episodes
        return to_float(maximum(epsilon, load(self.end, learner)))


class ScheduleKernel(NamedTuple):
    """What changes at every step. Except for `done`, each tensor is [L, 1]."""

    done: Tensor
    steps: Tensor
    episodes: Tensor
    active: Tensor
    step_size: Tensor
    rates: Rates
    episode_budget: int
    decay: EpsilonDecay | None

    def advance(self, batch: Batch) -> None:
        for lane in iterate_lanes(batch):
            learner = get_learner(batch, lane)
            add_to_learner(
                self.episodes, learner, to_index(load(self.done, lane) & load(self.active, learner))
            )
        for learner in iterate_learners(batch):
            was_active, episodes = load(self.active, learner), load(self.episodes, learner)
            active = was_active & (episodes < self.episode_budget)
            store(self.steps, learner, load(self.steps, learner) + where(was_active, batch.env_count, 0))
            store(self.active, learner, active)
            store(self.rates.alpha, learner, where(active, load(self.step_size, learner), 0.0))
            if self.decay is not None:
                store(self.rates.epsilon, learner, self.decay.compute_epsilon(learner, episodes))


class Schedule:
    """A learner that is not active has α = 0, which freezes it.

    The rates that follow the fraction of the budget are set between blocks, by `refresh`.
    """

    def __init__(self, learner_configs: Sequence[Settings], done: Tensor) -> None:
        """done: the environment's buffer, [L, N]."""
        self._settings = settings = learner_configs[0]
        expand = partial(expand_setting, learner_configs)
        self._alpha, self._alpha_end = expand("alpha"), expand("alpha_end")
        start, self._epsilon_fraction = expand("epsilon_start"), expand("epsilon_fraction")
        self._epsilon = EpsilonDecay(start, expand("epsilon_end"), expand("epsilon_decay"))
        self.steps, self.episodes = (torch.zeros_like(start, dtype=torch.int64) for _ in range(2))
        self.active, self.stopped = (torch.zeros_like(start, dtype=torch.bool) for _ in range(2))
        self.step_size, *rates = (torch.zeros_like(start, dtype=torch.float32) for _ in range(3))
        self.rates = Rates(*rates)
        decay = None if settings.epsilon_decay is None else self._epsilon
        counters, episode_budget = (self.steps, self.episodes, self.active), settings.episodes or 2**62
        self.kernel = ScheduleKernel(done, *counters, self.step_size, self.rates, episode_budget, decay)
        self.refresh()

    def get_spent_fraction(self) -> Tensor:
        """Return the fraction of each learner's budget that it has used, [L, 1]."""
        spent = self.steps if self._settings.episodes is None else self.episodes
        return spent.to(self._alpha.dtype) / (self._settings.episodes or self._settings.steps or 1)

    def get_progress(self) -> float:
        """Return the spent fraction of the slowest active learner, or 1 if none is active."""
        return min(1.0, float(self.get_spent_fraction().where(self.active, 1).min()))

    def refresh(self) -> None:
        spent = self.get_spent_fraction().clamp(max=1)
        self.step_size.copy_(compute_step_size(self._alpha, self._alpha_end, spent))
        if self._settings.init:
            self.step_size.mul_(((spent - _OBSERVING_FRACTION) / _RAMP_FRACTION).clamp(0, 1))
        if self.kernel.decay is None:
            start, end, _ = self._epsilon
            self.rates.epsilon.copy_(start + (end - start) * (spent / self._epsilon_fraction).clamp(max=1))
        else:
            self.rates.epsilon.copy_(self._epsilon.compute_epsilon(0, self.episodes))
        self._update_active()

    def stop(self, learners: Tensor) -> None:
        """Freeze `learners`, a mask [L], permanently."""
        self.stopped |= learners[:, None].to(self.stopped.device)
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
