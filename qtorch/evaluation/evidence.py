"""What the diagnosis knows about a finished run, and the measures that it derives."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.mdp.solver import Solution
from qtorch.types import Curves, EnvSpec


@dataclass
class Evidence:
    env_spec: EnvSpec
    settings: Settings
    default_settings: Settings
    curves: Curves
    value_frames: list[tuple[int, Tensor]]  # a step, and the first learner's state values
    solution: Solution | None
    reward_range: tuple[float, float]  # the lowest and highest reward that a typical learner received
    stopped_early: bool
    visit_counts: Tensor | None  # the first learner's, [S, A]
    termination_counts: Tensor | None  # [S]
    masks: Tensor | None  # [S, A]
    episode_counts: list[int]  # of the last two evaluations
    return_deviation: float  # between the final evaluation's episodes

    def get_means(self, tag: str, start: float = 0, stop: float = 1) -> list[float]:
        """Return a curve's means within a range of fractions of the run."""
        last_step = self.curves["greedy/return"][-1][0]
        return [
            mean
            for step, mean, _ in self.curves.get(tag, [])
            if start * last_step <= step <= stop * last_step
        ]

    def get_last(self, tag: str) -> float:
        return (self.get_means(tag) or [math.nan])[-1]

    @property
    def budget_flag(self) -> str:
        return "--episodes" if self.settings.episodes else "--steps"

    @cached_property
    def score(self) -> float:
        return self.get_last("exact/return" if self.solution else "greedy/return")

    @cached_property
    def initial_return(self) -> float:
        """The mean return in the first 5% of training, which is close to that of random play."""
        return fmean(
            self.get_means("exploring/return", 0, 0.05)
            or self.get_means("exploring/return")[:1]
            or [self.score]
        )

    @cached_property
    def late_training_return(self) -> float:
        return fmean(self.get_means("exploring/return", 0.9) or [math.nan])

    @cached_property
    def sampling_error(self) -> float:
        """Two standard errors of the final score."""
        return (
            0.0
            if self.solution
            else 2 * self.return_deviation / math.sqrt(self.episode_counts[1] * self.settings.seeds)
        )

    @cached_property
    def tolerance(self) -> float:
        """A difference in return that is too small to report. It is proportional to the rewards."""
        if self.solution is None or self.env_spec.mdp is None:
            magnitude = max(abs(self.score), abs(self.score - self.initial_return))
            return 0.2 * magnitude + self.sampling_error
        rewards = self.env_spec.mdp.reward
        return max(
            0.05 * abs(self.solution.optimal_return),
            0.02 * float(rewards.max()),
            1e-9 * float(rewards.abs().max()),
        )

    @cached_property
    def late_drift_ratio(self) -> float | None:
        """The values' net change over their total change in the second half: 1 if they move one way."""
        frames = self.value_frames
        late = [values.nan_to_num() for step, values in frames if 2.2 * step >= frames[-1][0]]
        if len(late) < 4 or (total_change := float(torch.stack(late).diff(dim=0).abs().sum())) == 0:
            return None
        return float((late[-1] - late[0]).abs().sum()) / total_change
