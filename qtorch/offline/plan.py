"""From a user's overrides to a loaded log, complete settings and an optional environment."""

from dataclasses import dataclass
from typing import Any

from qtorch.agents.factory import AgentFactory
from qtorch.agents.registry import get_agent_definition
from qtorch.config.schema import FIELDS, Overrides, Settings, format_flag
from qtorch.envs.loading import load_env
from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import require_device
from qtorch.logs.dataset import Dataset, load_dataset
from qtorch.offline.defaults import compute_effective_horizon
from qtorch.offline.environment import EnvAdapter
from qtorch.training.plan import describe_env, load_network, name_objects
from qtorch.types import EnvSpec

_COMMON_SETTINGS = {"agent", "data", "columns", "pessimism", "gamma", "seed", "seeds", "device", "threads"}
_COMMON_SETTINGS |= {"max_episode_steps"}
_ENV_SETTINGS = {"env", "env_args", "map", "wrappers", "observation_keys", "reset_options", "final_episodes"}
_UPDATE_SETTINGS = {"steps", "alpha", "alpha_end", "logs"}
_NETWORK_SETTINGS = {"network", "hidden", "channels", "batch_size", "target_every", "value_scale"}
_AGENT_SETTINGS = {
    "model": {"bins", "bounds"},
    "table": {"bins", "bounds", "rule"} | _UPDATE_SETTINGS,
    "mlp": {"max_grad_norm"} | _NETWORK_SETTINGS | _UPDATE_SETTINGS,
}
_ROWS_PER_BINNED_PAIR = 10


@dataclass(frozen=True)
class OfflinePlan:
    dataset: Dataset
    factory: AgentFactory
    adapter: EnvAdapter | None  # of the environment that evaluates the policy

    @property
    def settings(self) -> Settings:
        return self.factory.settings


def create_offline_plan(overrides: Overrides) -> OfflinePlan:
    agent = overrides.get("agent")
    if agent is not None and get_agent_definition(agent).name not in _AGENT_SETTINGS:
        raise UsageError(f"--data works with --agent {', '.join(_AGENT_SETTINGS)}, not with a custom agent")
    _check_settings(overrides, agent)
    require_device(overrides.get("device", Settings.device))
    has_bins = bool(overrides.keys() & {"bins", "bounds"})
    dataset = load_dataset(
        overrides["data"], overrides.get("columns"), agent in ("model", "table") and not has_bins
    )
    is_finite = dataset.observations.finite
    agent = agent or ("model" if is_finite or has_bins else "mlp")
    _check_settings(overrides, agent)
    if has_bins and is_finite:
        raise UsageError(
            f"--bins and --bounds are for continuous states, and those of {dataset.name} are finite"
        )

    values = _get_defaults(overrides, dataset, agent) | name_objects(overrides)
    values |= {"agent": agent, "data": dataset.name}
    adapter, names = None, _COMMON_SETTINGS | _AGENT_SETTINGS[agent]
    if "env" in overrides:
        adapter = EnvAdapter(load_env(overrides), dataset.observations, dataset.actions)
        values = {"max_episode_steps": adapter.env_spec.time_limit} | values | describe_env(adapter.env_spec)
        names |= _ENV_SETTINGS
    settings = Settings(
        **{name: value for name, value in values.items() if name in names},
        unused=frozenset(FIELDS.keys() - names),
    )
    network = load_network(overrides.get("network"))
    factory = AgentFactory(
        get_agent_definition(agent), settings, dataset.observations, dataset.actions, network
    )
    return OfflinePlan(dataset, factory, adapter)


def _check_settings(overrides: Overrides, agent: str | None) -> None:
    """Refuse settings that would be ignored. `agent` is None until the log has selected it."""
    for name in sorted(overrides.keys() - _COMMON_SETTINGS):
        owners = [each for each, names in _AGENT_SETTINGS.items() if name in names]
        if name in _ENV_SETTINGS:
            if "env" not in overrides:
                raise UsageError(f"with --data, {format_flag(name)} needs --env")
        elif not owners:
            raise UsageError(f"{format_flag(name)} does not apply to learning from --data; remove it")
        elif agent not in (None, *owners):
            raise UsageError(
                f"with --data, {format_flag(name)} is for --agent {' or '.join(owners)}, not {agent}"
            )
    if overrides.get("seeds", 1) > 1:
        raise UsageError("--data trains one learner; instead of --seeds, repeat the run with another --seed")
    if overrides.get("rule", "q") not in ("q", "double"):
        raise UsageError(f"--rule {overrides['rule']} does not apply to --data; use q or double")
    if agent not in (None, "mlp") and overrides.get("device", "cpu") != "cpu":
        raise UsageError(f"with --data, --agent {agent} runs on the CPU; remove --device")


def _get_defaults(overrides: Overrides, dataset: Dataset, agent: str) -> dict[str, Any]:
    """`steps` counts updates. Values need a multiple of the effective horizon to propagate."""
    space, horizon = dataset.observations, compute_effective_horizon(overrides.get("gamma", Settings.gamma))
    values: dict[str, Any] = {"pessimism": 1.0, "final_episodes": 100}
    if agent == "mlp":
        spaces: Any = EnvSpec(dataset.name, "data", space, dataset.actions, None, NotImplemented, True)
        values |= get_agent_definition(agent).get_defaults(overrides, spaces)
        values |= {
            "steps": 5000,
            "alpha": 0.0015 if values["hidden"] and not values.get("channels") else 0.001,
            "batch_size": max(values["batch_size"], 64 if values.get("channels") else 256),
        }
    else:
        values |= {"steps": max(1000, round(20 * horizon)), "alpha": 0.5, "alpha_end": 0.001}
        if not space.finite:
            bin_count = len(dataset.action) / _ROWS_PER_BINNED_PAIR / dataset.actions.size
            values["bins"] = (min(40, max(2, round(bin_count ** (1 / space.levels.count(0))))),)
    return values | ({"alpha_end": None} if "alpha" in overrides else {})
