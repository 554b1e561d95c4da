"""Scoring a Q-function outside training."""

from contextlib import closing
from dataclasses import replace

from qtorch.config.schema import Settings
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.rollouts import SampledEvaluator
from qtorch.types import EnvSpec, Metrics, QFunction, StateDict


def score_q_function(
    env_spec: EnvSpec,
    settings: Settings,
    q_function: QFunction,
    seed: int,
    wrapper_state: StateDict,
    failures: FailureLog,
) -> tuple[Metrics, ExactEvaluator]:
    """Run `settings.final_episodes` for each learner, and score it exactly where the model is known."""
    episode_count, learner_count = settings.final_episodes or 1, failures.learner_count
    settings = replace(settings, seeds=learner_count, workers=False, eval_episodes=episode_count)
    with closing(SampledEvaluator(env_spec, settings, q_function, learner_count)) as evaluator:
        metrics = evaluator.evaluate(episode_count, seed, wrapper_state)
    failures.add(evaluator.errors)
    exact_evaluator = ExactEvaluator(env_spec, [settings], in_training=False)
    return failures.mask_failed_learners(metrics | exact_evaluator.evaluate(q_function)), exact_evaluator
