"""The learners that failed. One failure stops that learner only."""

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.types import Metrics, StateDict

_DIVERGENCE_FACTOR = 1e3  # times the largest possible return


class FailureLog:
    def __init__(self, learner_count: int, reasons: dict[int, str] | None = None) -> None:
        self.learner_count, self.reasons = learner_count, dict(reasons or {})

    def add(self, reasons: dict[int, str]) -> bool:
        """Return whether any failure is new. Raise UsageError once every learner has failed."""
        previous_count = len(self.reasons)
        self.reasons |= {
            learner: reason for learner, reason in reasons.items() if learner not in self.reasons
        }
        if len(self.reasons) == self.learner_count:
            raise UsageError(next(iter(self.reasons.values())))
        return len(self.reasons) > previous_count

    def get_mask(self) -> Tensor:
        return torch.isin(
            torch.arange(self.learner_count), torch.tensor(list(self.reasons), dtype=torch.int64)
        )

    def mask_failed_learners(self, metrics: Metrics) -> Metrics:
        if not self.reasons:
            return metrics
        return {tag: values.masked_fill(self.get_mask(), torch.nan) for tag, values in metrics.items()}

    def require_learner(self, learner: int) -> None:
        if not 0 <= learner < self.learner_count:
            raise UsageError(
                f"there is no learner {learner}; this run has learners 0 to {self.learner_count - 1}"
            )
        if learner in self.reasons:
            raise UsageError(f"learner {learner} failed, so choose another: {self.reasons[learner]}")

    @staticmethod
    def find_diverged(mean_errors: Tensor, largest_rewards: Tensor, gamma: Tensor) -> dict[int, str]:
        """mean_errors and largest_rewards: [L]; gamma: [L, 1]."""
        # A new network's outputs are near 1 whatever the rewards are, hence the lower bound.
        largest_returns = largest_rewards.clamp(min=1) / (1 - gamma[:, 0].cpu()).clamp(min=1e-4)
        diverged = ~(mean_errors <= _DIVERGENCE_FACTOR * largest_returns) | mean_errors.isinf()
        return {
            learner: f"the values diverged (TD error {mean_errors[learner]:.3g}); lower --alpha"
            for learner in diverged.nonzero()[:, 0].tolist()
        }

    @staticmethod
    def find_nan_weights(weights: StateDict) -> dict[int, str]:
        flags = [tensor.isnan().reshape(len(tensor), -1).any(1).cpu() for tensor in weights.values()]
        learners = torch.stack(flags).any(0).nonzero()[:, 0].tolist()
        return dict.fromkeys(learners, "the values diverged to NaN; lower --alpha")
