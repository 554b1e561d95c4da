"""From a user's overrides to a validated plan: an environment, complete settings and an agent."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from qtorch.agents.definition import AgentDefinition
from qtorch.agents.factory import AgentFactory
from qtorch.agents.registry import AGENTS, get_agent_definition
from qtorch.config import limits
from qtorch.config.defaults import get_environment_metadata
from qtorch.config.parsing import format_object_name, is_object_name, is_serializable
from qtorch.config.schema import EPISODE_CAP, Overrides, Settings, format_flag
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import load_env
from qtorch.envs.sources import import_object
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.backends.selection import require_device
from qtorch.types import EnvSpec


@dataclass(frozen=True)
class Plan:
    env_spec: EnvSpec
    settings: Settings
    definition: AgentDefinition
    network: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "env_spec", index_seen_states(self.env_spec, self.settings.max_states))

    @property
    def agent_factory(self) -> AgentFactory:
        env_spec = self.env_spec
        return AgentFactory(
            self.definition, self.settings, env_spec.observations, env_spec.actions, self.network
        )


def load_network(network: Any) -> Any:
    """`network` is what the caller passed: None, a class, or the text that names one."""
    if is_object_name(network):
        raise UsageError(f"the network {network} cannot be loaded by name; pass its class as network=")
    return import_object(network, "--network") if isinstance(network, str) else network


def name_objects(overrides: Overrides) -> dict[str, Any]:
    """Replace the agent, network and wrapper objects by their names."""

    def get_name(value: Any) -> Any:
        return format_object_name(value) if callable(value) else value

    result = {
        name: get_name(value) if name in ("agent", "network") else value for name, value in overrides.items()
    }
    return result | ({"wrappers": tuple(map(get_name, result["wrappers"]))} if "wrappers" in result else {})


def describe_env(env_spec: EnvSpec) -> dict[str, Any]:
    """Return the settings that load this environment again."""
    arguments = {key: value for key, value in env_spec.arguments.items() if is_serializable(value)}
    # If an argument cannot be stored, the name alone would load another environment.
    name = env_spec.name if len(arguments) == len(env_spec.arguments) else f"<{env_spec.name.strip('<>')}>"
    return {"env": name, "env_args": arguments, "map": env_spec.map}


def create_plan(overrides: Overrides, env_spec: EnvSpec | None = None) -> Plan:
    """`env_spec`, if given, is the environment that `overrides` names, already loaded."""
    definition = get_agent_definition(overrides.get("agent", Settings.agent))
    _check_combination(overrides, definition)
    require_device(overrides.get("device", Settings.device))
    env_spec = env_spec or load_env(overrides)
    identity = {"agent": definition.name} | describe_env(env_spec)
    settings = definition.create_settings(
        _add_defaults(name_objects(overrides), definition, env_spec) | identity
    )
    plan = Plan(env_spec, settings, definition, load_network(overrides.get("network")))
    validate_plan(plan)
    return plan


def _check_combination(overrides: Overrides, definition: AgentDefinition) -> None:
    """Refuse settings that contradict each other or would be ignored."""
    if "data" in overrides:
        raise UsageError("--data works only with train; to compare settings on a log, train once for each")
    for name in sorted(overrides.keys() & {"columns", "pessimism"}):
        raise UsageError(f"{format_flag(name)} needs --data")
    for name in sorted(overrides.keys() - definition.setting_names):
        owners = " or ".join(each.name for each in AGENTS.values() if name in each.setting_names)
        raise UsageError(
            f"{format_flag(name)} does not apply to --agent {definition.name}; it is for --agent {owners}"
        )
    for first, second in (("steps", "episodes"), ("epsilon_decay", "epsilon_fraction")):
        if first in overrides and second in overrides:
            raise UsageError(f"give {format_flag(first)} or {format_flag(second)}, not both")
    if overrides.get("epsilon_end", 0) > overrides.get("epsilon_start", 1):
        raise UsageError("--epsilon-end is above --epsilon-start; epsilon can only decrease")
    for budget in ("steps", "episodes"):
        if overrides.get("num_envs", 1) > overrides.get(budget, 10**15):
            raise UsageError(
                f"--num-envs is more than {format_flag(budget)}, which counts all environments together"
            )


def _add_defaults(overrides: Overrides, definition: AgentDefinition, env_spec: EnvSpec) -> dict[str, Any]:
    metadata = _select(get_environment_metadata(env_spec.family, definition.name), definition.setting_names)
    if env_spec.uses_gymnasium or "episodes" in overrides:  # the listed budgets assume cheap steps
        metadata.pop("steps", None)
    if env_spec.distance > 100:  # the discount must reach the goal
        metadata["gamma"] = round(1 - 1 / env_spec.distance, 7)
    metadata["max_episode_steps"] = env_spec.time_limit or (EPISODE_CAP if "episodes" in overrides else None)
    values = (
        _get_evaluation_defaults(overrides, env_spec)
        | definition.get_defaults(metadata | dict(overrides), env_spec)
        | metadata
    )
    if "episodes" in overrides:
        values |= {"steps": None, "num_envs": 1}
    if "alpha" in overrides:
        values["alpha_end"] = None
    if "stop_at" in overrides:
        values |= {
            "evals": 20 if env_spec.uses_gymnasium else 100,
            "eval_episodes": 100 if env_spec.mdp else 20,
        }
    epsilon_start = overrides.get("epsilon_start", values.get("epsilon_start", Settings.epsilon_start))
    epsilon_end = 0.01 if "epsilon_decay" in overrides else values.get("epsilon_end", Settings.epsilon_end)
    values["epsilon_end"] = min(epsilon_end, epsilon_start)
    values["epsilon_start"] = max(epsilon_start, overrides.get("epsilon_end", 0.0))
    return values | dict(overrides)


def _select(values: Overrides, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _get_evaluation_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    """Keep evaluation a small part of the work for any L. The Gymnasium backend has a step budget."""
    if env_spec.uses_gymnasium:
        return {}
    episodes_per_learner = (2048 if env_spec.mdp else 512) / overrides.get("seeds", 1)
    return {
        "eval_episodes": int(max(1, min(100 if env_spec.mdp else 20, episodes_per_learner))),
        "final_episodes": int(max(1 if env_spec.mdp else 10, min(100, 20 * episodes_per_learner))),
    }


def validate_plan(plan: Plan) -> None:
    settings, env_spec = plan.settings, plan.env_spec
    lane_count, advice = settings.seeds * settings.num_envs, "lower --seeds or --num-envs"
    limit = limits.GYMNASIUM_ENVIRONMENTS if env_spec.uses_gymnasium else limits.ENVIRONMENTS
    require_at_most("the environments (--seeds × --num-envs)", lane_count, limit, advice)
    require_at_most(
        "the action values of one step", lane_count * env_spec.actions.size, limits.ACTION_VALUES, advice
    )
    if settings.workers:
        if not env_spec.uses_gymnasium:
            raise UsageError(f"--workers is for the Gymnasium backend; {env_spec.name} runs as tensors")
        require_at_most("the worker processes", lane_count, limits.WORKER_PROCESSES, advice)
    if settings.backend == "fused" and torch.device(settings.device).type != "cpu":
        raise UsageError(
            f"--backend fused runs on the CPU, not on --device {settings.device}; use --backend auto"
        )
    if settings.keep_episodes:
        episode_count = settings.seeds * (settings.episodes or settings.steps or 0)
        require_at_most(
            "the episodes to keep", episode_count, limits.KEPT_EPISODES, "lower the budget or --seeds"
        )
    plan.definition.validate(settings, env_spec)


def get_default_settings(plan: Plan) -> Settings:
    """Return what the agent would use for this environment and behavior policy, given no other flag."""
    overrides = _select({"exploration": plan.settings.exploration}, plan.definition.setting_names)
    return replace(plan.settings, **_add_defaults(overrides, plan.definition, plan.env_spec))
