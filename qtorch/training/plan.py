"""From a user's overrides to a validated plan: an environment or a log, complete settings and an agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from qtorch.agents.definition import AgentDefinition, AgentFactory
from qtorch.agents.registry import AGENTS, applies_to_agent, get_agent_definition
from qtorch.config import limits
from qtorch.config.parsing import is_serializable
from qtorch.config.schema import EPISODE_CAP, Overrides, Settings, find_unmet_requirements, format_flag
from qtorch.config.toml_file import get_environment_metadata
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import load_env
from qtorch.envs.memory import add_memory
from qtorch.envs.user_code import get_signature
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.backends.selection import require_device
from qtorch.logs.dataset import Dataset, load_dataset
from qtorch.offline.defaults import choose_agent, get_log_defaults
from qtorch.offline.environment import EnvAdapter
from qtorch.offline.source_run import extend_spaces
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.custom_code import load_code, name_objects
from qtorch.training.warm_start import convert_log, inherit_settings, require_same_spaces
from qtorch.types import EnvSpec, Transition

# With --init: of random actions, and of directed episodes, which must find what a change has opened.
_FINE_TUNING_EPSILON, _FINE_TUNING_DIRECTED_FRACTION = 0.2, 0.5


@dataclass(frozen=True)
class Plan:
    env_spec: EnvSpec  # for a log, only its name and its spaces
    settings: Settings
    definition: AgentDefinition
    code: Mapping[str, Any] = field(default_factory=dict)  # the caller's classes and functions, by setting
    source: Path | None = None  # the run to start from; None, like the next, when resuming
    demonstrations: Transition | None = None
    dataset: Dataset | None = None  # the log to learn from, instead of stepping `env_spec`
    adapter: EnvAdapter | None = None  # to the environment that evaluates the log's policy
    overrides: Overrides = field(default_factory=dict)  # the settings that were given; none when resuming

    def __post_init__(self) -> None:
        object.__setattr__(self, "env_spec", index_seen_states(self.env_spec, self.settings.max_states))

    @property
    def eval_env_spec(self) -> EnvSpec:
        if (held_out := self.env_spec.held_out) is None:
            return self.env_spec
        held_out = add_memory(held_out) if self.settings.memory else held_out
        return index_seen_states(held_out, self.settings.max_states)

    @property
    def agent_factory(self) -> AgentFactory:
        spaces = (self.env_spec.observations, self.env_spec.actions)
        return AgentFactory(self.definition, self.settings, *spaces, self.code)


def _describe_env(env_spec: EnvSpec) -> dict[str, Any]:
    """Return the settings that load this environment again."""
    arguments = {key: value for key, value in env_spec.arguments.items() if is_serializable(value)}
    # If an argument cannot be stored, the name alone would load another environment.
    name = env_spec.name if len(arguments) == len(env_spec.arguments) else f"<{env_spec.name.strip('<>')}>"
    return {"env": name, "env_args": arguments, "map": env_spec.map}


def create_plan(overrides: Overrides, env_spec: EnvSpec | None = None) -> Plan:
    """`env_spec`, if given, is the environment that a sweep has already loaded for `overrides`."""
    _check_combination(overrides)
    if source := Checkpoint(overrides["init"]) if "init" in overrides else None:
        env_spec = env_spec if overrides.keys() & {"env", "data"} else None  # the source's is loaded instead
        overrides = inherit_settings(source, overrides)
    require_device(overrides.get("device", Settings.device))
    code, source_path = load_code(overrides), source.directory if source else None
    if "data" in overrides:
        if env_spec is not None:
            raise UsageError("--data works only with train; to compare settings, train once for each")
        return replace(_create_log_plan(overrides, code, source), source=source_path)
    definition = _select_agent(overrides, code)
    env_spec = env_spec or load_env(overrides)
    _check_game(overrides, env_spec)
    env_spec = add_memory(env_spec) if overrides.get("memory") else env_spec
    values, demonstrations = name_objects(overrides), None
    if source and not source.is_from_log:
        require_same_spaces(source, env_spec)
    if (log := overrides.get("demonstrations")) is not None:
        dataset = load_dataset(log, overrides.get("columns"), env_spec.observations.finite)
        demonstrations = convert_log(dataset, env_spec, overrides)
        values |= {"demonstrations": dataset.name, "demonstration_rows": len(demonstrations.action)}
    values = _add_defaults(values, definition, env_spec) | _describe_env(env_spec)
    plan = Plan(env_spec, definition.create_settings(values), definition, code, source_path, demonstrations)
    validate_plan(plan)
    settings = replace(plan.settings, **definition.measure_defaults(plan.settings, env_spec))
    return replace(plan, env_spec=env_spec, settings=settings, overrides=name_objects(overrides))


def _create_log_plan(overrides: Overrides, code: Mapping[str, Any], source: Checkpoint | None) -> Plan:
    is_tabular = "agent" in overrides and "bins" in _select_agent(overrides, code).setting_names
    prefer_finite = is_tabular and not overrides.keys() & {"bins", "bounds"}
    source_space = source and (source.observations.current or source.observations)
    prefer_finite = source_space.finite if source_space else prefer_finite
    log, adapter = load_dataset(overrides["data"], overrides.get("columns"), prefer_finite), None
    env_spec = load_env(overrides) if "env" in overrides else None
    if source and source_space:
        spec = EnvSpec(f"of {source.directory}", "", source_space, source.actions, None, NotImplemented)
        names = {"action_names": env_spec and env_spec.action_names}
        log = extend_spaces(log, spec, names | source.overrides | dict(overrides))
    values = {"agent": choose_agent(overrides, log)} | name_objects(overrides) | {"data": log.name}
    definition, time_limit = _select_agent(values, code), env_spec.time_limit if env_spec else None
    spec = EnvSpec(log.name, "data", log.observations, log.actions, time_limit, NotImplemented, True)
    spec = add_memory(spec) if overrides.get("memory") else spec
    if env_spec:
        _check_game(overrides, env_spec)
        adapter = EnvAdapter(env_spec.held_out or env_spec, spec.observations, log.actions, overrides)
        values |= _describe_env(env_spec)
    defaults = get_log_defaults(values, log, _add_defaults(values, definition, spec))
    defaults |= {"final_episodes": 100} | ({"alpha_end": None} if "alpha" in overrides else {})
    settings = definition.create_settings(defaults | values)
    return Plan(spec, settings, definition, code, dataset=log, adapter=adapter)


def _select_agent(overrides: Overrides, code: Mapping[str, Any]) -> AgentDefinition:
    """Refuse the settings and arguments that the agent would ignore."""
    definition = get_agent_definition(code.get("agent") or overrides.get("agent", Settings.agent))
    for name in sorted(overrides.keys() - definition.setting_names):
        owners = " or ".join(agent for agent in AGENTS if applies_to_agent(name, agent)) or "file.py:Class"
        problem = f"{format_flag(name)} does not apply to --agent {definition.name}"
        raise UsageError(f"{problem}; it is for --agent {owners}")
    if "agent" in code:
        arguments = overrides.get("agent_args", {})
        if not is_serializable(arguments):
            raise UsageError(
                "each --agent-arg must be a number, text, or a list, tuple or dict of those, so that the run "
                "can store it; bind other objects with functools.partial"
            )
        try:
            get_signature(code["agent"]).bind(None, **arguments)
        except TypeError as error:
            raise UsageError(f"{definition.name}(setup, ...): {error}; check --agent-arg") from None
    return definition


def _check_game(overrides: Overrides, env_spec: EnvSpec) -> None:
    for name in filter(overrides.get, ("memory", "baseline")) if env_spec.is_game else ():
        raise UsageError(f"{format_flag(name)} does not apply to a two-player game, such as {env_spec.name}")
    if env_spec.is_game and overrides.keys() & {"data", "demonstrations"}:
        raise UsageError(f"a log does not record the player, so it cannot serve the game {env_spec.name}")


def _check_combination(overrides: Overrides) -> None:
    """Refuse settings that contradict each other or would be ignored."""
    for name, reason in find_unmet_requirements(overrides).items():
        if name in overrides:
            raise UsageError(f"{format_flag(name)} {reason}")
    if overrides.get("memory") and "demonstrations" in overrides:
        raise UsageError("--demonstrations does not support --memory; train with --data, and then use --init")
    if "demonstration_steps" in overrides and "demonstrations" not in overrides:
        raise UsageError("--demonstration-steps needs --demonstrations")
    for first, second in (("steps", "episodes"), ("epsilon_decay", "epsilon_fraction")):
        if first in overrides and second in overrides:
            raise UsageError(f"give {format_flag(first)} or {format_flag(second)}, not both")
    if overrides.get("epsilon_end", 0) > overrides.get("epsilon_start", 1):
        raise UsageError("--epsilon-end is above --epsilon-start; epsilon can only decrease")
    for budget in ("steps", "episodes"):
        if overrides.get("num_envs", 1) > overrides.get(budget, 10**15):
            raise UsageError(f"--num-envs is more than --{budget}, which counts all environments together")


def _add_defaults(overrides: Overrides, definition: AgentDefinition, env_spec: EnvSpec) -> dict[str, Any]:
    metadata = get_environment_metadata(env_spec.family, definition.name)
    if env_spec.uses_gymnasium or "episodes" in overrides:  # the listed budgets assume cheap steps
        metadata.pop("steps", None)
    if env_spec.distance > 100:  # the discount must reach the goal
        metadata["gamma"] = round(1 - 1 / env_spec.distance, 7)
    metadata["max_episode_steps"] = env_spec.time_limit or (EPISODE_CAP if "episodes" in overrides else None)
    agent_defaults = definition.get_defaults(metadata | dict(overrides), env_spec)
    values = agent_defaults | _get_evaluation_defaults(overrides, env_spec) | metadata
    if "episodes" in overrides:
        values |= {"steps": None, "num_envs": 1}
    if "alpha" in overrides:
        values["alpha_end"] = None
    if "init" in overrides:
        is_directed = overrides.get("exploration", values.get("exploration")) == "count"
        values["epsilon_start"] = _FINE_TUNING_DIRECTED_FRACTION if is_directed else _FINE_TUNING_EPSILON
    epsilon_start = overrides.get("epsilon_start", values.get("epsilon_start", Settings.epsilon_start))
    epsilon_end = 0.01 if "epsilon_decay" in overrides else values.get("epsilon_end", Settings.epsilon_end)
    values["epsilon_end"] = min(epsilon_end, epsilon_start)
    values["epsilon_start"] = max(epsilon_start, overrides.get("epsilon_end", 0.0))
    return values | dict(overrides)


def _get_evaluation_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    """Keep evaluation a small part of the work for any L. The Gymnasium backend has a step budget."""
    defaults = {}
    if not env_spec.uses_gymnasium:
        episodes_per_learner = (2048 if env_spec.mdp else 512) / overrides.get("seeds", 1)
        defaults["eval_episodes"] = int(max(1, min(100 if env_spec.mdp else 20, episodes_per_learner)))
        defaults["final_episodes"] = int(max(1 if env_spec.mdp else 10, min(100, 20 * episodes_per_learner)))
    elif "init" in overrides:  # a short budget would allow single episodes, whose noise looks like forgetting
        defaults = {"evals": 5, "eval_episodes": 5, "final_episodes": 20}
    if "stop_at" in overrides:
        defaults["evals"] = 20 if env_spec.uses_gymnasium else 100
        defaults["eval_episodes"] = 100 if env_spec.mdp else 20
    return defaults


def validate_plan(plan: Plan) -> Plan:
    settings, env_spec = plan.settings, plan.env_spec
    require_device(settings.device)
    lane_count, advice = settings.seeds * settings.num_envs, "lower --seeds or --num-envs"
    limit = limits.GYMNASIUM_ENVIRONMENTS if env_spec.uses_gymnasium else limits.ENVIRONMENTS
    require_at_most("the environments (--seeds × --num-envs)", lane_count, limit, advice)
    value_count = lane_count * env_spec.actions.size
    require_at_most("the action values of one step", value_count, limits.ACTION_VALUES, advice)
    if settings.workers:
        if not env_spec.uses_gymnasium:
            raise UsageError(f"--workers is for the Gymnasium backend; {env_spec.name} runs as tensors")
        require_at_most("the worker processes", lane_count, limits.WORKER_PROCESSES, advice)
    if settings.backend == "fused" and torch.device(settings.device).type != "cpu":
        raise UsageError(f"--backend fused needs the CPU, not --device {settings.device}; use --backend auto")
    if settings.demonstrations and settings.max_states:
        raise UsageError("--demonstrations needs a table over all states or --agent mlp, not --max-states")
    if settings.keep_episodes:
        count = settings.seeds * (settings.episodes or settings.steps or 0)
        require_at_most("the episodes to keep", count, limits.KEPT_EPISODES, "lower the budget or --seeds")
    plan.definition.validate(settings, env_spec)
    return plan


def get_default_settings(plan: Plan) -> Settings:
    """Return what the agent would use for this environment and behavior policy, given no other flag."""
    settings = plan.settings
    overrides = {} if "exploration" in settings.unused else {"exploration": settings.exploration}
    return replace(settings, **_add_defaults(overrides, plan.definition, plan.env_spec))
