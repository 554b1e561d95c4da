"""A training's outcome, as result.json holds it."""

from collections.abc import Sequence
from typing import Any

from qtorch.config.schema import serialize_settings
from qtorch.envs.wrappers import STATE_KEY
from qtorch.evaluation.baselines import FinalEvaluation, evaluate_baselines
from qtorch.evaluation.diagnostics import Evidence, diagnose
from qtorch.evaluation.scoring import describe_optimum, describe_scores
from qtorch.evaluation.trajectories import RecordingEnv
from qtorch.reporting.history import Frame
from qtorch.training.best_response import evaluate_best_response
from qtorch.training.log_trainer import LogTrainer
from qtorch.training.plan import get_default_settings
from qtorch.training.trainer import Trainer
from qtorch.types import Curves


def create_result(trainer: Trainer | LogTrainer, curves: Curves, frames: Sequence[Frame]) -> dict[str, Any]:
    result = {
        "finished": trainer.finished,
        "agent": trainer.plan.settings.agent,
        "learners": trainer.failures.learner_count,
        "steps": trainer.step,
        "train_seconds": trainer.seconds,
        "failures": trainer.failures.reasons,
    }
    if isinstance(trainer, LogTrainer):
        return result | trainer.result
    return result | _describe_interaction(trainer, curves, frames)


def _describe_interaction(trainer: Trainer, curves: Curves, frames: Sequence[Frame]) -> dict[str, Any]:
    settings, env_spec, schedule = trainer.plan.settings, trainer.plan.env_spec, trainer.collector.schedule
    batching = "in batches" if env_spec.is_batched else "as tensors"
    result: dict[str, Any] = {
        "env": settings.env,
        "stepped": "through Gymnasium" if env_spec.uses_gymnasium else batching,
        "backend": trainer.collector.backend_name,
        "num_envs": settings.num_envs,
        "eval_steps": trainer.evaluator.step_count,
        "episodes": min(int(schedule.episodes.max()), settings.episodes or 2**63),
        "steps_per_second": int(schedule.steps.sum()) / max(trainer.seconds, 1e-9),
    }
    if settings.eval_env_args:
        result["eval_env_args"] = {key: str(value) for key, value in settings.eval_env_args.items()}
    if settings.init:
        result |= {"init": settings.init, "initial_return": float(trainer.initial_scores.nanmean())}
    if not trainer.finished:
        return result
    result |= describe_optimum(trainer.plan.eval_env_spec, trainer.exact_evaluator)
    result |= describe_scores(trainer.final_metrics, trainer.evaluator.episode_counts[1])
    result["each_learner"]["steps"] = schedule.steps[:, 0].tolist()
    if env_spec.is_game:  # the baselines and the diagnosis assume a single agent
        policy = trainer.create_policy(int(trainer.failures.get_mask().byte().argmin()))
        result |= evaluate_best_response(trainer.plan, policy, trainer.step)
    else:
        result |= _describe_baselines(trainer)
        result["diagnosis"] = diagnose(_collect_evidence(trainer, curves, frames, result))
    if settings.max_states:
        result["seen_states"] = trainer.env.get_wrapper_state()[STATE_KEY].shape[1]
        if result["seen_states"] == settings.max_states:
            result["diagnosis"]["table-full"] = (
                f"The table is full: all observations after the first {settings.max_states:,} distinct ones "
                "shared one row. Raise --max-states, or use --agent mlp."
            )
    return result


def _describe_baselines(trainer: Trainer) -> dict[str, Any]:
    plan, evaluator = trainer.plan, trainer.evaluator
    counts = (evaluator.episode_counts[1], trainer.step, evaluator.step_count)
    final = FinalEvaluation(trainer.get_evaluation_seed(True), *counts, trainer.env.get_wrapper_state())
    try:
        return evaluate_baselines(plan.eval_env_spec, plan.settings, plan.code.get("baseline"), final)
    except Exception as error:  # in the user's code; the finished training must still be saved
        return {"baselines": {}, "baseline_error": f"{type(error).__name__}: {error}"}


def _collect_evidence(trainer: Trainer, curves: Curves, frames: Sequence[Frame], result: dict) -> Evidence:
    plan, collector, masks = trainer.plan, trainer.collector, trainer.get_masks()
    counts = None if collector.visits is None else collector.visits.visit_counts.cpu()
    return Evidence(
        env_spec=plan.eval_env_spec,
        settings=plan.settings,
        overrides=plan.overrides or serialize_settings(plan.settings),
        defaults=get_default_settings(plan),
        curves=curves,
        result=result,
        solution=trainer.exact_evaluator.solution,
        reward_range=collector.statistics.get_reward_range().nanmedian(1).values.tolist(),
        q_function=getattr(collector.agent, "q_function", None),
        late_values=[frame.value for frame in frames if 2.2 * frame.step >= frames[-1].step],
        visit_counts=counts if counts is None or masks is None else counts.masked_fill(~masks.cpu(), -1),
        log=trainer.env.get_trajectories() if isinstance(trainer.env, RecordingEnv) else None,
    )
