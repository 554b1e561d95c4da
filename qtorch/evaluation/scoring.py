"""Scoring a Q-function outside training, and scores as plain data for result.json and --json."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from qtorch.config.schema import Settings
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.rollouts import SampledEvaluator, compute_interval
from qtorch.types import EnvSpec, Metrics, QFunction, StateDict

_RESULT_KEYS = {
    "greedy/return": "greedy_return",
    "greedy/length": "greedy_length",
    "greedy/success_rate": "success_rate",
    "exact/return": "exact_return",
    "exact/gap": "gap",
    "exact/success_rate": "success_rate",  # replaces the sampled one
}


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


def describe_optimum(env_spec: EnvSpec, evaluator: ExactEvaluator) -> dict[str, Any]:
    result: dict[str, Any] = {"horizon": evaluator.horizon}
    if solution := evaluator.solution:
        gamma = evaluator.learner_configs[0].gamma
        result |= {"gamma": gamma, "optimal_return": solution.optimal_return, "ceiling": solution.ceiling}
    elif evaluator.failure_reason:
        result["unsolved"] = evaluator.failure_reason
    return result | ({} if env_spec.threshold is None else {"threshold": env_spec.threshold})


def describe_scores(metrics: Metrics, episode_count: int) -> dict[str, Any]:
    """Return the means over the learners that did not fail, and each learner's own scores."""
    scores = {key: metrics[tag] for tag, key in _RESULT_KEYS.items() if tag in metrics}
    each_learner = {key: values.tolist() for key, values in scores.items()}
    means: dict[str, Any] = {key: float(values.nanmean()) for key, values in scores.items()}
    interval = compute_interval(metrics, episode_count)
    for tag in filter(lambda tag: tag.startswith("versus_random/"), metrics):
        opponent, side, outcome = tag.split("/")
        means.setdefault(opponent, {}).setdefault(side, {})[outcome] = float(metrics[tag].nanmean())
    return means | {"greedy_interval": interval, "eval_episodes": episode_count, "each_learner": each_learner}
