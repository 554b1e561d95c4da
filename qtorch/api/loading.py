"""`qtorch.load` and `qtorch.evaluate`: a stored run's policy, and its score."""

from dataclasses import replace
from typing import Any

from qtorch.api.stored_settings import load_stored_env
from qtorch.config.schema import ENVIRONMENT_SETTINGS, format_flag, parse_settings
from qtorch.errors import UsageError
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.scoring import describe_optimum, describe_scores, score_q_function
from qtorch.inference.policy import Policy, create_q_function
from qtorch.kernels.backends.selection import limit_torch_threads, require_device
from qtorch.kernels.random import derive_seed
from qtorch.offline.environment import EnvAdapter
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike
from qtorch.training.custom_code import load_agent_factory
from qtorch.types import StateDict, select_learner


def load_weights(checkpoint: Checkpoint, learner: int | None, best: bool, device: str = "cpu") -> StateDict:
    """Return one learner's weights, each [1, ...], or with `learner` None those of all."""
    require_device(device)
    if learner is not None:
        FailureLog(checkpoint.overrides.get("seeds", 1), checkpoint.failures).require_learner(learner)
    weights = select_learner(checkpoint.read_weights(best), learner)
    return {name: tensor.to(device, copy=learner is not None) for name, tensor in weights.items()}


def load(
    run: PathLike,
    learner: int = 0,
    best: bool = False,
    agent: Any = None,
    device: str = "cpu",
    network: Any = None,
) -> Policy:
    """Return a learner's final policy, or with best=True its best evaluated one. It needs no environment.

    `agent` and `network` are your own classes, if the run was trained with them.
    """
    checkpoint = Checkpoint(run)
    factory = load_agent_factory(checkpoint, parse_settings({"agent": agent, "network": network}))
    weights = load_weights(checkpoint, learner, best, device)
    return Policy(factory, weights, checkpoint.read_masks(), checkpoint.read_wrapper_state(learner))


def evaluate(
    run: PathLike,
    *,
    learner: int | None = None,
    best: bool = False,
    episodes: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    **flags: Any,
) -> dict[str, Any]:
    """Run the greedy policy of one learner, or of all, and score it exactly where the model is known.

    `flags` describe another environment, or name the run's own agent and network again.
    """
    overrides = parse_settings(flags)
    for name in sorted(overrides.keys() - ENVIRONMENT_SETTINGS - {"agent", "network"}):
        raise UsageError(f"{format_flag(name)} does not apply to eval")
    options, checkpoint = parse_settings({"episodes": episodes, "seed": seed}), Checkpoint(run)
    env_spec, merged = load_stored_env(checkpoint, overrides)
    factory = load_agent_factory(checkpoint, overrides)
    weights = load_weights(checkpoint, learner, best, device)
    failures = FailureLog(factory.settings.seeds, checkpoint.failures) if learner is None else FailureLog(1)
    default_count = factory.settings.final_episodes if learner is None else None
    count, seed = options.get("episodes", default_count or 100), derive_seed(options["seed"], 3)
    settings = replace(factory.definition.create_settings(merged), device=device, final_episodes=count)
    result = {"env": env_spec.name, "learners": failures.learner_count, "failures": failures.reasons}
    with limit_torch_threads(1):
        if checkpoint.is_from_log:
            policy = Policy(factory, weights, checkpoint.read_masks())
            adapter = EnvAdapter(env_spec, policy.observations, policy.actions, merged)
            metrics, exact_evaluator, result["unknown_states"] = adapter.evaluate(
                policy, settings, seed, checkpoint.notes["fallback_action"]
            )
        else:
            q_function, state = create_q_function(factory, weights), checkpoint.read_wrapper_state(learner)
            metrics, exact_evaluator = score_q_function(env_spec, settings, q_function, seed, state, failures)
    result["env_args"] = {key: str(value) for key, value in env_spec.arguments.items()}
    result |= checkpoint.get_warning() | describe_optimum(env_spec, exact_evaluator)
    return result | describe_scores(metrics, count)
