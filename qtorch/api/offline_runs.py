"""`eval` and `show` for a run that was trained on a log."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from qtorch.api.stored_settings import merge_stored_settings
from qtorch.config.schema import Overrides, Settings
from qtorch.envs.loading import load_env
from qtorch.errors import UsageError
from qtorch.inference.export_csv import list_policy_rows, write_policy_csv
from qtorch.inference.policy import Policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.kernels.random import derive_seed
from qtorch.offline.environment import EnvAdapter
from qtorch.reporting.console import format_table
from qtorch.reporting.offline_summary import format_offline_summary
from qtorch.reporting.results import describe_optimum, describe_scores
from qtorch.storage.checkpoint import Checkpoint
from qtorch.types import Metrics

_PRINTED_ROW_COUNT, _PRINTED_ACTION_COUNT = 64, 12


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


def format_labelled_policy(policy: Policy, row_count: int = _PRINTED_ROW_COUNT) -> str:
    """Return the first states of a finite policy, with their actions and, if they fit, their Q-values."""
    header, *rows = islice(list_policy_rows(policy), row_count + 1)
    label_count = len(header) - policy.actions.size
    width = len(header) if policy.actions.size <= _PRINTED_ACTION_COUNT else label_count
    cells = [
        [
            *row[:label_count],
            *("-" if value == -float("inf") else f"{value:.4g}" for value in row[label_count:width]),
        ]
        for row in rows
    ]
    omitted_count = policy.observations.size - len(rows)
    note = f"\n... and {omitted_count:,} more states" * bool(omitted_count)
    return format_table(header[:width], cells, left=label_count) + note


def show_offline_run(checkpoint: Checkpoint, policy: Policy, directory: Path) -> Iterator[str]:
    from qtorch.reporting.plots import (
        create_figure,
        escape_label,
        save_figure,
    )  # matplotlib is slow to import

    with checkpoint.report_corruption():
        result = checkpoint.notes["result"]
        yield from format_offline_summary(result)
    if policy.observations.finite:
        write_policy_csv(policy, directory / "policy.csv")
        yield "\n" + format_labelled_policy(policy)
    if "estimated_value" in result:
        figure, (axes,) = create_figure(title=f"{result['agent']} on {result['data']}")
        for position, prefix in enumerate(("behavior", "estimated")):
            axes.plot(
                result[f"{prefix}_interval"],
                [position] * 2,
                "C0|-",
                result[f"{prefix}_value"],
                position,
                "C0o",
            )
        axes.set_yticks([0, 1], ["logged behavior", "this policy"])
        axes.set(ylim=(-1, 2), xlabel=escape_label(f"estimated {result['estimate_of']}, with 95% intervals"))
        save_figure(figure, directory / "estimate.png")
    if names := sorted(path.name for path in directory.iterdir()):
        yield f"\nIn {directory}: {', '.join(names)}"
