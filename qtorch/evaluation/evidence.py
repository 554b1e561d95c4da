"""What the diagnosis knows about a finished run, and the measures that it derives."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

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
    result: dict[str, Any]  # the scores and the baselines, as in result.json
    late_values: list[Tensor]  # the first learner's state values, from about half of the run onward
    solution: Solution | None
    reward_range: tuple[float, float]  # the lowest and highest reward that a typical learner received
    stopped_early: bool
    visit_counts: Tensor | None  # the first learner's, [S, A]
    termination_counts: Tensor | None  # [S]
    masks: Tensor | None  # [S, A]
    episode_counts: list[int]  # of the last two evaluations

    def __post_init__(self) -> None:
        self.step_count = self.curves["greedy/return"][-1][0]
        self.budget_flag = "--episodes" if self.settings.episodes else "--steps"
        self.score = self.get_last("exact/return" if self.solution else "greedy/return")
        # The first 5% of training are close to random play.
        first_returns = self.get_means("exploring/return", 0, 0.05) or self.get_means("exploring/return")[:1]
        self.initial_return = fmean(first_returns or [self.score])
        self.late_training_return = fmean(self.get_means("exploring/return", 0.9) or [math.nan])
        # Two standard errors of the last two evaluations.
        deviation = fmean(self.get_means("greedy/return_std", 1) or [0])
        errors = [2 * deviation / math.sqrt(max(1, n) * self.settings.seeds) for n in self.episode_counts]
        self.noise = sum(errors)
        # A difference in return that is too small to report. It is proportional to the rewards.
        self.tolerance = 0.2 * max(abs(self.score), abs(self.score - self.initial_return)) + errors[1]
        if self.solution and self.env_spec.mdp:
            rewards, optimum = self.env_spec.mdp.reward, abs(self.solution.optimal_return)
            self.tolerance = max(
                0.05 * optimum, 0.02 * float(rewards.max()), 1e-9 * float(rewards.abs().max())
            )

    def get_means(self, tag: str, start: float = 0, stop: float = 1) -> list[float]:
        """Return a curve's means within a range of fractions of the run."""
        return [mean for step, mean, _ in self.curves.get(tag, []) if start <= step / self.step_count <= stop]

    def get_last(self, tag: str) -> float:
        return (self.get_means(tag) or [math.nan])[-1]

    def uses(self, setting: str) -> bool:
        return setting not in self.settings.unused

    def compute_drift_ratio(self) -> float:
        """Return the late values' net change over their total change: 1 if they move one way; or NaN."""
        if len(self.late_values) < 4:
            return math.nan
        changes = torch.stack(self.late_values).nan_to_num().diff(dim=0)
        return float(changes.sum(0).abs().sum() / changes.abs().sum())
