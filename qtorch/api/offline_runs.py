"""`eval` and `show` for a run that was trained on a log."""

from typing import Any

from qtorch.api.stored_settings import merge_stored_settings
from qtorch.config.schema import Overrides, Settings
from qtorch.envs.loading import load_env
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.offline.environment import EnvAdapter
from qtorch.reporting.results import describe_optimum, describe_scores
from qtorch.storage.checkpoint import Checkpoint
from qtorch.types import Metrics


def evaluate_in_env(
    adapter: EnvAdapter,
    policy: Policy,
    settings: Settings,
    episode_count: int,
    seed: int,
    fallback_action: int,
) -> tuple[Metrics, dict[str, Any]]:
    """Return the metrics by tag, and the entries of a result."""
    metrics, exact_evaluator, unknown_count = adapter.evaluate(
        policy, settings, episode_count, seed, fallback_action
    )
    result = {"env": adapter.env_spec.name, "unknown_states": unknown_count}
    return metrics, result | describe_optimum(adapter.env_spec, exact_evaluator) | describe_scores(
        metrics, episode_count
    )


def evaluate_offline_run(
    checkpoint: Checkpoint, policy: Any, overrides: Overrides, options: Overrides
) -> dict[str, Any]:
    """options: `seed`, and optionally `episodes`."""
    if "env" not in overrides and "env" not in checkpoint.overrides:
        raise UsageError(
            f"{checkpoint.directory} was trained on a log, so eval needs --env; "
            "`qtorch show` prints its estimate"
        )
    merged = merge_stored_settings(checkpoint, overrides)
    adapter = EnvAdapter(load_env(merged), policy.observations, policy.actions)
    time_limit = merged.get("max_episode_steps", adapter.env_spec.time_limit)
    settings = Settings(gamma=merged["gamma"], max_episode_steps=time_limit)
    episode_count, seed = (
        options.get("episodes", merged.get("final_episodes", 100)),
        derive_seed(options["seed"], 3),
    )
    with limit_torch_threads(1):
        fallback_action = checkpoint.notes["fallback_action"]
        result = evaluate_in_env(adapter, policy, settings, episode_count, seed, fallback_action)[1]
    return {"learners": 1, "failures": {}} | result
