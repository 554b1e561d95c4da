"""`qtorch.evaluate`: scoring a stored run."""

from dataclasses import replace
from typing import Any

from qtorch.api.loading import load, load_agent_factory, load_weights
from qtorch.api.offline_runs import evaluate_offline_run
from qtorch.api.stored_settings import load_stored_env
from qtorch.config.schema import parse_settings
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.rollouts import SampledEvaluator
from qtorch.inference.policy import create_q_function
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.reporting.results import describe_optimum, describe_scores
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike


def evaluate(
    run: PathLike,
    *,
    learner: int | None = None,
    best: bool = False,
    episodes: int | None = None,
    seed: int = 0,
    agent: Any = None,
    device: str = "cpu",
    env: Any = None,
    env_args: Any = None,
    max_episode_steps: int | None = None,
    network: Any = None,
    wrappers: Any = None,
    reset_options: Any = None,
) -> dict[str, Any]:
    """Run the greedy policy of one learner, or of all, and score it exactly where the model is known."""
    overrides = parse_settings({
        "env": env, "env_args": env_args, "max_episode_steps": max_episode_steps,
        "network": network, "wrappers": wrappers, "reset_options": reset_options,
    })  # fmt: skip
    options, checkpoint = parse_settings({"episodes": episodes, "seed": seed}), Checkpoint(run)
    if "data" in checkpoint.overrides:
        policy = load(run, learner or 0, best, device=device, network=network)
        return evaluate_offline_run(checkpoint, policy, overrides, options)
    env_spec, merged = load_stored_env(checkpoint, overrides)
    factory = load_agent_factory(checkpoint, agent, network)
    weights = load_weights(checkpoint, factory, learner, best, device)
    learner_count = factory.settings.seeds if learner is None else 1
    default_count = factory.settings.final_episodes if learner is None else None
    episode_count = options.get("episodes", default_count or 100)
    settings = replace(
        factory.definition.create_settings(merged), seeds=learner_count, device=device, workers=False,
        eval_episodes=episode_count, final_episodes=episode_count,
    )  # fmt: skip
    wrapper_state = checkpoint.read_wrapper_state(learner)
    failures = FailureLog(learner_count, checkpoint.failures if learner is None else {})
    with limit_torch_threads(1):
        q_function = create_q_function(factory, weights)
        evaluator = SampledEvaluator(env_spec, settings, q_function, learner_count)
        try:
            metrics = evaluator.evaluate(episode_count, derive_seed(options["seed"], 3), wrapper_state)
        finally:
            evaluator.close()
        failures.add(evaluator.errors)
        exact_evaluator = ExactEvaluator(env_spec, [settings], in_training=False)
        metrics = failures.mask_failed_learners(metrics | exact_evaluator.evaluate(q_function))
    result = {
        "env": env_spec.name,
        "learners": learner_count,
        "failures": failures.reasons,
    } | checkpoint.get_warning()
    result["env_args"] = {key: str(value) for key, value in env_spec.arguments.items()}
    return result | describe_optimum(env_spec, exact_evaluator) | describe_scores(metrics, episode_count)
