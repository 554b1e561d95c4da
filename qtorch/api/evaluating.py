"""`qtorch.evaluate`: scoring a stored run."""

__lazy_modules__ = ["qtorch.offline.environment"]

from dataclasses import replace
from typing import Any

from qtorch.api.loading import load_agent_factory, load_weights
from qtorch.api.stored_settings import load_stored_env
from qtorch.config.schema import parse_settings
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.scoring import describe_optimum, describe_scores, score_q_function
from qtorch.inference.policy import create_policy, create_q_function
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.offline.environment import EnvAdapter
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
    action_names: Any = None,
) -> dict[str, Any]:
    """Run the greedy policy of one learner, or of all, and score it exactly where the model is known."""
    overrides = parse_settings({
        "env": env, "env_args": env_args, "max_episode_steps": max_episode_steps, "agent": agent,
        "network": network, "wrappers": wrappers, "reset_options": reset_options,
        "action_names": action_names,
    })  # fmt: skip
    options, checkpoint = parse_settings({"episodes": episodes, "seed": seed}), Checkpoint(run)
    env_spec, merged = load_stored_env(checkpoint, overrides)
    factory = load_agent_factory(checkpoint, overrides)
    weights = load_weights(checkpoint, factory, learner, best, device)
    failures = FailureLog(factory.settings.seeds, checkpoint.failures) if learner is None else FailureLog(1)
    default_count = factory.settings.final_episodes if learner is None else None
    episode_count, seed = options.get("episodes", default_count or 100), derive_seed(options["seed"], 3)
    settings = replace(
        factory.definition.create_settings(merged), device=device, final_episodes=episode_count
    )
    result = {"env": env_spec.name, "learners": failures.learner_count, "failures": failures.reasons}
    with limit_torch_threads(1):
        if checkpoint.is_from_log:
            policy = create_policy(factory, weights, checkpoint.read_masks())
            adapter = EnvAdapter(env_spec, policy.observations, policy.actions, merged)
            metrics, exact_evaluator, result["unknown_states"] = adapter.evaluate(
                policy, settings, seed, checkpoint.notes["fallback_action"]
            )
        else:
            q_function, wrapper_state = (
                create_q_function(factory, weights),
                checkpoint.read_wrapper_state(learner),
            )
            metrics, exact_evaluator = score_q_function(
                env_spec, settings, q_function, seed, wrapper_state, failures
            )
    result["env_args"] = {key: str(value) for key, value in env_spec.arguments.items()}
    result |= checkpoint.get_warning() | describe_optimum(env_spec, exact_evaluator)
    return result | describe_scores(metrics, episode_count)
