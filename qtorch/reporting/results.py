"""Scores as plain data, for result.json and --json."""

from typing import Any

from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.rollouts import compute_interval
from qtorch.types import EnvSpec, Metrics

_RESULT_KEYS = {
    "greedy/return": "greedy_return",
    "greedy/length": "greedy_length",
    "greedy/success_rate": "success_rate",
    "exact/return": "exact_return",
    "exact/gap": "gap",
    "exact/success_rate": "success_rate",  # replaces the sampled one
}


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
    means = {key: float(values.nanmean()) for key, values in scores.items()}
    interval = compute_interval(metrics, episode_count)
    return means | {"greedy_interval": interval, "eval_episodes": episode_count, "each_learner": each_learner}
