"""The default settings of learning from a log, where they differ from the agent's own."""

from typing import Any

from qtorch.config.schema import Overrides, Settings
from qtorch.errors import UsageError
from qtorch.logs.dataset import Dataset

_MAX_EFFECTIVE_HORIZON = 1000
_ROWS_PER_BINNED_PAIR = 10


def compute_effective_horizon(gamma: float) -> float:
    """Return 1 / (1 − γ), limited so that γ = 1 has one too."""
    return 1 / max(1 - gamma, 1 / _MAX_EFFECTIVE_HORIZON)


def choose_agent(overrides: Overrides, dataset: Dataset) -> str:
    has_table = dataset.observations.finite or overrides.keys() & {"bins", "bounds"}
    return "model" if has_table and not overrides.get("memory") else "mlp"


def _check_settings(overrides: Overrides, dataset: Dataset) -> None:
    agent = overrides["agent"]
    if agent not in ("model", "table", "mlp"):
        raise UsageError("--data works with --agent model, table or mlp, not with a custom agent")
    if overrides.keys() & {"bins", "bounds"} and dataset.observations.finite:
        raise UsageError(f"--bins and --bounds are for continuous states; those of {dataset.name} are finite")
    if overrides.get("memory") and (dataset.is_episode_start is None or dataset.is_episode_start.all()):
        raise UsageError(f"--memory needs episodes of several rows; give {dataset.name} an episode column")
    if overrides.get("seeds", 1) > 1:
        raise UsageError("--data trains one learner; instead of --seeds, repeat the run with another --seed")
    if overrides.get("rule", "q") not in ("q", "double"):
        raise UsageError(f"--rule {overrides['rule']} does not apply to --data; use q or double")
    if agent == "model" and "steps" in overrides:
        raise UsageError("with --data, --steps is for --agent table or mlp, not model")
    if agent != "mlp" and overrides.get("device", "cpu") != "cpu":
        raise UsageError(f"with --data, --agent {agent} runs on the CPU; remove --device")


def get_log_defaults(overrides: Overrides, dataset: Dataset, agent_defaults: Overrides) -> dict[str, Any]:
    """`steps` counts updates. Values need a multiple of the effective horizon to propagate."""
    _check_settings(overrides, dataset)
    space, horizon = dataset.observations, compute_effective_horizon(overrides.get("gamma", Settings.gamma))
    values = dict(agent_defaults) | {"pessimism": 1.0}
    if overrides["agent"] == "mlp":
        is_perceptron = values["hidden"] and not values.get("channels")
        if space.finite and not overrides.get("memory"):
            return values | {"steps": 5000, "alpha": 0.0015, "batch_size": max(values["batch_size"], 256)}
        # More updates than the values and the rows need would only fit the rewards' noise.
        horizon = min(horizon, len(dataset.action) / max(1, dataset.terminated.sum()))
        update_count = 100 * round(min(8 + 0.12 * horizon + len(dataset.action) / 10_000, 100))
        values |= (
            {"hidden": (64, 64), "alpha": 0.003, "batch_size": 128} if is_perceptron else {"alpha": 0.001}
        )
        return values | {"steps": update_count, "pessimism": None}
    if not space.finite:
        bin_count = len(dataset.action) / _ROWS_PER_BINNED_PAIR / dataset.actions.size
        values["bins"] = (min(40, max(2, round(bin_count ** (1 / space.levels.count(0))))),)
    step_count = max(1000, round(20 * horizon)) if overrides["agent"] == "table" else None
    return values | {"steps": step_count, "alpha": 0.5, "alpha_end": 0.001}
