"""The driver loop of `train` and `sweep`: blocks of steps, then checks, evaluations and logs."""

__lazy_modules__ = ["qtorch.training.warm_start"]

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.evaluation.exact import ExactEvaluator, compute_coverage
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.rollouts import SampledEvaluator
from qtorch.evaluation.scoring import score_q_function
from qtorch.evaluation.trajectories import RecordingEnv
from qtorch.inference.policy import Policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.random import derive_seed
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.collector import Collector
from qtorch.training.plan import Plan
from qtorch.training.schedules import get_block_end, is_evaluation_due, is_log_due
from qtorch.training.warm_start import estimate_reward_scale, load_source, read_reward_range, replay_log
from qtorch.types import (
    EnvRequest,
    KernelAgent,
    Metrics,
    StateDict,
    prefix_keys,
    select_learner,
    select_prefix,
)

# Calls into a backend are about this long, so that signals and the progress display are served promptly.
_CHUNK_SECONDS = 0.1


class Trainer:
    """A context manager: it holds the environments and torch's thread count while it is open."""

    def __init__(
        self,
        plan: Plan,
        observers: Sequence[Observer] = (),
        learner_configs: Sequence[Settings] = (),
        visit_indexer: StateIndexer | Discretizer | None = None,
    ) -> None:
        """Each of `learner_configs` adds `seeds` learners; they may differ only in PER_LEARNER settings."""
        self.plan, self.observers = plan, [*observers]
        self._settings = settings = plan.settings
        learner_configs = learner_configs or [settings]
        self.learner_count = sum(config.seeds for config in learner_configs)
        seed, device = derive_seed(settings.seed, 6), torch.device(settings.device)
        shape = (self.learner_count, settings.num_envs)
        request = EnvRequest(*shape, settings.max_episode_steps, seed, device, settings.workers)
        with ExitStack() as resources:
            resources.enter_context(limit_torch_threads(settings.threads or 1))
            self.env: Any = plan.env_spec.build(request)
            resources.callback(self.env.close)
            if plan.env_spec.uses_gymnasium and device.type == "cpu":
                self.env = RecordingEnv(self.env)
            self.collector = Collector(plan, learner_configs, self.env, observers, visit_indexer)
            agent = self.collector.agent
            self._q_function = agent.q_function if isinstance(agent, KernelAgent) else agent.q_values
            self.evaluator = SampledEvaluator(
                plan.eval_env_spec, settings, self._q_function, self.learner_count
            )
            resources.callback(self.evaluator.close)
            self.initial_scores = torch.full((self.learner_count,), torch.nan, dtype=torch.float64)
            self._source_reward_range = torch.full((2, self.learner_count), torch.nan)
            if plan.source is not None:
                self._load_source(Checkpoint(plan.source))
            if plan.demonstrations is not None:
                replay_log(plan.demonstrations, agent, self.collector.setup, learner_configs)
            self._resources = resources.pop_all()
        self.exact_evaluator = ExactEvaluator(plan.eval_env_spec, learner_configs)
        self.failures = FailureLog(self.learner_count)
        self._best_scores = torch.full((self.learner_count,), -torch.inf, dtype=torch.float64)
        self._best_weights: StateDict = {}
        self.final_metrics: Metrics = {}
        self.seconds = self._start_time = 0.0
        self._block_progress, self._block_end = 0.0, get_block_end(0, settings)
        self._logged_totals, self._logged_step_count, self._logged_seconds = self._get_totals(), 0.0, 0.0

    def _load_source(self, source: Checkpoint) -> None:
        """Start from the values of another run, and score them before anything is learned."""
        settings, env_spec, env = self._settings, self.plan.eval_env_spec, self.env
        if wrapper_state := load_source(source, self.collector.agent, env_spec, settings):
            wrappers = env.get_wrapper_state() | wrapper_state
            env.load_state_dict(env.state_dict() | prefix_keys(wrappers=wrappers))
            env.reset(derive_seed(settings.seed, 6))
        seed, failures = derive_seed(settings.seed, 1), FailureLog(self.learner_count)
        metrics = score_q_function(env_spec, settings, self._q_function, seed, wrapper_state, failures)[0]
        self.initial_scores = metrics.get("exact/return", metrics["greedy/return"])
        self._source_reward_range[:] = low, high = read_reward_range(source)
        if (
            source.notes.get("fingerprint") == self.plan.env_spec.fingerprint
        ):  # its rare rewards occur here too
            statistics = self.collector.statistics
            statistics.min_rewards.fill_(low.nan_to_num(torch.inf).item())
            statistics.max_rewards.fill_(high.nan_to_num(-torch.inf).item())

    def _rescale_source_values(self) -> None:
        """Convert each learner's values to this environment's unit of reward, before its first update."""
        collector = self.collector
        is_due = (collector.schedule.step_size[:, 0].cpu() > 0) & self._source_reward_range[0].isfinite()
        if is_due.any() and hasattr(collector.agent, "scale_values"):
            factor = estimate_reward_scale(collector.statistics.get_reward_range(), self._source_reward_range)
            collector.agent.scale_values(factor.where(is_due, 1)[:, None].to(collector.setup.device))
            self._source_reward_range[:, is_due] = torch.nan

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @property
    def finished(self) -> bool:
        return bool(self.final_metrics)

    @property
    def step(self) -> int:
        """The most environment steps that any learner has taken."""
        return int(self.collector.schedule.steps.max())

    @property
    def scores(self) -> Tensor:
        """Each learner's final greedy return, [L]: exact where the model is known."""
        return self.final_metrics.get("exact/return", self.final_metrics["greedy/return"])

    def run(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Train until the budget is spent, or until `should_stop`, which is polled several times a second."""
        chunk_size, collector = 1, self.collector
        for observer in self.observers:
            observer.on_start(self._settings, self.plan.env_spec)
        while not self.finished and not should_stop():
            self._start_time, previous_seconds = time.perf_counter() - self.seconds, self.seconds
            step_count = min(chunk_size, self._block_end - collector.vector_step_count)
            collector.run(step_count)
            step = self.step  # waits for a GPU
            elapsed = max(self._read_clock() - previous_seconds, 1e-9)
            affordable_count = int(step_count * _CHUNK_SECONDS / elapsed)
            chunk_size = max(1, min(affordable_count, max(chunk_size, 8 * step_count)))
            if is_block_end := collector.vector_step_count == self._block_end:
                self._finish_block()
            progress = self._block_progress if is_block_end else collector.schedule.get_progress()
            for observer in self.observers:
                observer.on_progress(step, progress, is_block_end)
            self._read_clock()

    def _read_clock(self) -> float:
        """Update `seconds`, which counts everything up to the final evaluation."""
        if not self.finished:
            self.seconds = time.perf_counter() - self._start_time
        return self.seconds

    def _finish_block(self) -> None:
        settings, schedule, totals = self._settings, self.collector.schedule, self._get_totals()
        schedule.refresh()
        self._check_learners(totals)
        if settings.init:
            self._rescale_source_values()
        previous_progress, progress, metrics = self._block_progress, schedule.get_progress(), {}
        if progress < 1 and is_evaluation_due(previous_progress, progress, settings.evals):
            metrics = self._evaluate(progress)
            progress = schedule.get_progress()  # the evaluation may have stopped learners
        self._block_progress = progress
        self._block_end = get_block_end(self.collector.vector_step_count, settings)
        self._read_clock()
        if progress == 1:
            self.collector.flush()
            self.final_metrics = metrics = self._evaluate(progress)
        if metrics or is_log_due(previous_progress, progress, settings.logs):
            metrics = self._collect_metrics(totals) | metrics
            snapshot = Snapshot(self.step, progress, metrics, self.create_policy)
            for observer in self.observers:
                observer.on_snapshot(snapshot)

    def _get_totals(self) -> Tensor:
        schedule = self.collector.schedule
        totals = self.collector.statistics.get_totals(schedule.steps, schedule.episodes)
        if self.plan.env_spec.is_game:  # a sum of both players' rewards says nothing
            totals[1] = torch.nan
        return totals

    def _check_learners(self, totals: Tensor) -> None:
        collector, (error_sum, error_count) = self.collector, (totals - self._logged_totals)[3:]
        reward_range = collector.statistics.get_reward_range().abs()
        reward_range += self._source_reward_range.abs().nan_to_num()  # the values may be in its unit
        largest_reward = reward_range.amax(0) + abs(self._settings.initial_q)
        mean_error = error_sum / error_count.clamp(min=1)
        diverged = self.failures.find_diverged(mean_error, largest_reward, collector.setup.gamma)
        self._add_failures(diverged | self.env.errors)

    def _add_failures(self, reasons: dict[int, str]) -> None:
        if self.failures.add(reasons):
            self.collector.schedule.stop(self.failures.get_mask())

    def get_evaluation_seed(self, is_final: bool) -> int:
        return derive_seed(self._settings.seed, 1, self.collector.vector_step_count, is_final)

    def _evaluate(self, progress: float) -> Metrics:
        collector, settings, is_final = self.collector, self._settings, progress == 1
        seed, wrapper_state = self.get_evaluation_seed(is_final), self.env.get_wrapper_state()
        metrics = self.evaluator.evaluate_in_training(seed, wrapper_state, self.step, progress)
        if not metrics:
            return {}
        self._add_failures(self.evaluator.errors)
        if is_final:
            self._add_failures(self.failures.find_nan_weights(collector.agent.weights()))
        metrics |= self.exact_evaluator.evaluate(self._q_function, is_final)
        metrics = self.failures.mask_failed_learners(metrics)
        if collector.visits is not None:
            coverage = compute_coverage(collector.visits.visit_counts, self.plan.env_spec.mdp)
            metrics["learning/coverage"] = torch.full_like(metrics["greedy/return"], coverage)
        self._keep_best_weights(metrics["greedy/return"])
        if settings.stop_at is not None and not is_final:
            collector.schedule.stop(metrics["greedy/return"] >= settings.stop_at)
        return metrics

    def _keep_best_weights(self, scores: Tensor) -> None:
        """scores: [L]; a tie goes to the later weights."""
        improved = scores >= self._best_scores
        self._best_scores = scores.where(improved, self._best_scores)
        for name, tensor in self.collector.agent.weights().items():
            if name not in self._best_weights:
                self._best_weights[name] = tensor.detach().clone()
            best, condition = self._best_weights[name], improved.view(-1, *[1] * (tensor.ndim - 1))
            torch.where(condition.to(tensor.device), tensor.detach(), best, out=best)

    def _collect_metrics(self, totals: Tensor) -> Metrics:
        """Return the training metrics since the previous snapshot, and those of an agent's `get_metrics`."""
        schedule = self.collector.schedule
        episode_count, return_sum, length_sum, error_sum, error_count = totals - self._logged_totals
        step_count = float(schedule.steps.sum())
        speed = (step_count - self._logged_step_count) / max(self.seconds - self._logged_seconds, 1e-9)
        self._logged_totals, self._logged_step_count, self._logged_seconds = totals, step_count, self.seconds
        metrics = {
            "exploring/return": return_sum / episode_count,
            "exploring/length": length_sum / episode_count,
            "exploring/epsilon": schedule.rates.epsilon[:, 0].cpu().double(),
            "learning/alpha": schedule.step_size[:, 0].cpu().double(),
            "learning/td_error": error_sum / error_count,
            "speed/steps_per_second": torch.full_like(return_sum, speed),
        }
        for name, value in getattr(self.collector.agent, "get_metrics", dict)().items():
            values = torch.as_tensor(value).detach().cpu().double().flatten()
            if len(values) not in (1, self.learner_count):
                raise UsageError(
                    f"get_metrics() must give {name!r} as a number or [L], not {len(values)} values"
                )
            metrics[f"agent/{name}"] = values.expand(self.learner_count).clone()
        return self.failures.mask_failed_learners(metrics)

    def get_mean_training_returns(self) -> Tensor:
        """Return each learner's mean return over all its training episodes, [L]."""
        episode_count, return_sum, *_ = self._get_totals()
        return return_sum / episode_count

    def get_masks(self) -> Tensor | None:
        return self.env.get_known_masks()

    def create_policy(self, learner: int = 0, best: bool = False) -> Policy:
        self.failures.require_learner(learner)
        weights = self._best_weights if best and self._best_weights else self.collector.agent.weights()
        learner_weights = {name: x.detach().clone() for name, x in select_learner(weights, learner).items()}
        wrapper_state = select_learner(self.env.get_wrapper_state(), learner)
        return Policy(self.plan.agent_factory, learner_weights, self.get_masks(), wrapper_state)

    def state_dict(self) -> StateDict:
        block = [self._block_end, self._block_progress, self._logged_step_count]
        state = {
            "budget": torch.tensor(self._settings.steps or self._settings.episodes),
            "clocks": torch.tensor([self.seconds, self._logged_seconds], dtype=torch.float64),
            "block": torch.tensor(block, dtype=torch.float64),
            "logged_totals": self._logged_totals,
            "best_score": self._best_scores,
            "initial_score": self.initial_scores,
            "source_reward_range": self._source_reward_range,
        }
        parts = prefix_keys(
            best=self._best_weights,
            final=self.final_metrics,
            evaluator=self.evaluator.state_dict(),
            wrappers=self.env.get_wrapper_state(),
        )
        return state | self.collector.state_dict() | parts

    def load_state_dict(self, state: StateDict, failures: dict[int, str]) -> None:
        """Whatever `state` lacks keeps its present value."""
        collector, initial_state = self.collector, self.state_dict()
        state = initial_state | state
        collector.load_state_dict(state)
        self.evaluator.load_state_dict(select_prefix(state, "evaluator"))
        self.failures.reasons = dict(failures)
        self.seconds, self._logged_seconds = state["clocks"].tolist()
        block_end, self._block_progress, self._logged_step_count = state["block"].tolist()
        self._block_end = int(block_end)
        self._logged_totals, self._best_scores = state["logged_totals"], state["best_score"]
        self.initial_scores, self._source_reward_range = state["initial_score"], state["source_reward_range"]
        best_weights = select_prefix(state, "best").items()
        self._best_weights = {name: x.to(self._settings.device, copy=True) for name, x in best_weights}
        if state["budget"] != initial_state["budget"]:
            collector.schedule.refresh()
            self._block_progress = collector.schedule.get_progress()
            self._block_end = get_block_end(collector.vector_step_count, self._settings)
        if self._block_progress == 1:
            self.final_metrics, self._block_end = select_prefix(state, "final"), collector.vector_step_count
