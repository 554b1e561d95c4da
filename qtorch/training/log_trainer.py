"""Training on a log, behind the part of `Trainer`'s interface that records a run."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.scoring import describe_optimum, describe_scores
from qtorch.inference.policy import Policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.offline.learning import LogLearner
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.plan import Plan
from qtorch.training.warm_start import start_log_from_source
from qtorch.types import Metrics, StateDict, prefix_keys

_SCORE_TAGS = ("exact/return", "greedy/return", "estimate/policy_value")  # in order of preference


class LogTrainer:
    """One learner, whose steps are updates. It has no state to store until it has finished."""

    def __init__(self, plan: Plan, observers: Sequence[Observer]) -> None:
        assert plan.dataset is not None
        self.plan, self._dataset, self.observers = plan, plan.dataset, [*observers]
        self.step, self.failures, self.finished = plan.settings.steps or 0, FailureLog(1), False
        self.final_metrics: Metrics = {}

    def run(self, should_stop: object = None) -> None:
        """A fit cannot be resumed, so it does not poll `should_stop`."""
        plan, settings, start_time = self.plan, self.plan.settings, time.perf_counter()
        self.fallback_action = int(np.bincount(self._dataset.action).argmax())
        factory = plan.agent_factory
        if plan.source is not None:
            factory = start_log_from_source(Checkpoint(plan.source), factory, self._dataset)
        with limit_torch_threads(settings.threads or 1):
            self.outcome = LogLearner(factory, self._report_progress)
            self.outcome.learn(self._dataset)
            self.seconds = time.perf_counter() - start_time
            self.result = {"data": settings.data} | self.outcome.result
            if plan.adapter is not None:
                arguments = (settings, derive_seed(settings.seed, 1), self.fallback_action)
                self.final_metrics, evaluator, count = plan.adapter.evaluate(self.create_policy(), *arguments)
                self.result |= {"env": settings.env, "unknown_states": count}
                self.result |= describe_optimum(plan.adapter.env_spec, evaluator)
                self.result |= describe_scores(self.final_metrics, settings.final_episodes or 1)
        for step, scalars in self.outcome.list_scalars().items():
            metrics = self.final_metrics if step == self.step else {}
            metrics |= {tag: torch.tensor([value], dtype=torch.float64) for tag, value in scalars.items()}
            progress = step / self.step if step < self.step else 1.0
            for observer in self.observers if metrics else ():
                observer.on_snapshot(Snapshot(step, progress, metrics, self.create_policy))
        self.finished = True

    def _report_progress(self, update_count: int, progress: float) -> None:
        for observer in self.observers:
            observer.on_progress(update_count, progress, False)

    @property
    def scores(self) -> Tensor:
        """The return in the environment if there is one, or else the estimate, or else NaN; [1]."""
        scores = (self.final_metrics[tag] for tag in _SCORE_TAGS if tag in self.final_metrics)
        return next(scores, torch.tensor([torch.nan], dtype=torch.float64))

    def get_masks(self) -> Tensor | None:
        return self.outcome.masks

    def create_policy(self, learner: int = 0, best: bool = False) -> Policy:
        self.failures.require_learner(learner)
        return Policy(self.plan.agent_factory, self.outcome.weights, self.outcome.masks)

    def state_dict(self) -> StateDict:
        weights, final = self.outcome.weights, self.final_metrics | {"score": self.scores}
        rewards = torch.from_numpy(self._dataset.reward).float()
        extremes = {"min_rewards": rewards.min(), "max_rewards": rewards.max()}
        schedule = {"steps": torch.tensor([[self.step]])}
        return prefix_keys(statistics=extremes, weights=weights, best=weights, final=final, schedule=schedule)
