"""What a new run starts from: the values of another run (`--init`), or a log (`--demonstrations`)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.registry import AGENTS, applies_to_agent
from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.config.schema import FIELDS, Overrides, Settings, apply_overrides, find_unmet_requirements
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy, create_q_function, tabulate_q_function
from qtorch.logs.dataset import Dataset
from qtorch.offline.environment import EXCLUDED_VALUE, EnvAdapter
from qtorch.spaces import Observations
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.custom_code import find_code_settings, require_named_code
from qtorch.training.schedules import expand_setting
from qtorch.types import Agent, EnvSpec, KernelAgent, Setup, StateDict, Transition, copy_state

_MIN_SCALE_CHANGE = 4  # below this factor, ordinary updates adapt the values


def inherit_settings(source: Checkpoint, overrides: Overrides) -> dict[str, Any]:
    """Add the source's settings that its values depend on, and its environment if no other is named."""
    stored, agent = source.overrides, overrides.get("agent", source.overrides["agent"])
    names = {name for name in stored if FIELDS[name].inherited and applies_to_agent(name, agent)}
    if not overrides.keys() & {"env", "data"}:
        if "env" not in stored:
            raise UsageError(f"--init {source.directory} was trained on a log; add --env")
        names |= {name for name in stored if FIELDS[name].requires == "env" or name == "max_episode_steps"}
    names -= {
        "final_episodes",
        *find_unmet_requirements(overrides),
        *find_code_settings(stored, ["training"]),
    }
    inherited = {name: stored[name] for name in names}
    require_named_code(inherited, overrides, source.directory)
    return apply_overrides(inherited, overrides)


def _list_columns(space: Observations) -> list[str]:
    """A continuous column's bounds do not matter to the values."""
    space = space.source or space
    columns = zip(space.levels, space.low, space.high, strict=True)
    return [f"{low:g} to {high:g}" if levels else "continuous" for levels, low, high in columns]


def require_same_spaces(source: Checkpoint, env_spec: EnvSpec) -> None:
    sides = [(each.actions.size, _list_columns(each.observations)) for each in (source, env_spec)]
    if sides[0] != sides[1]:
        old, new = (
            f"{count} actions and {len(x)} observed values ({', '.join(x):.120})" for count, x in sides
        )
        raise UsageError(f"--init {source.directory} has {old}, but {env_spec.name} has {new}")


def _describe_weights(values: Overrides, weights: StateDict) -> str:
    names = [name for name, info in FIELDS.items() if info.inherited and name != "gamma" and values.get(name)]
    shapes = ", ".join(f"{name} {list(x.shape[1:])}" for name, x in weights.items())
    return f"{', '.join(f'{name}={values[name]}' for name in names)} (weights: {shapes:.200})"


def load_source(source: Checkpoint, agent: Any, env_spec: EnvSpec, settings: Settings) -> StateDict:
    """Give the source's learners to the agent's in turn, and return their wrappers' state."""
    stored, destination, adapter = source.overrides, agent.weights(), None
    usable = torch.tensor([each for each in range(stored.get("seeds", 1)) if each not in source.failures])
    learners = usable[torch.arange(len(next(iter(destination.values())))) % len(usable)]
    weights = {name: x[learners].to(settings.device) for name, x in source.read_weights().items()}
    if source.is_from_log:
        adapter = EnvAdapter(env_spec, source.observations, source.actions, vars(settings))
    has_seen_states = source.observations.source or env_spec.observations.source
    if hasattr(agent, "load_values") and not has_seen_states and not find_code_settings(stored, ["policy"]):
        agent.load_values(lambda observations: _compute_values(source, weights, adapter, observations))
    else:
        require_same_spaces(source, env_spec)
        if {name: x.shape for name, x in weights.items()} != {
            name: x.shape for name, x in destination.items()
        }:
            raise UsageError(
                f"--init {source.directory} has {_describe_weights(stored, weights)}, but this run has "
                f"{_describe_weights(vars(settings), destination)}; remove the flags that differ"
            )
        copy_state(destination, weights)
    if hasattr(agent, "start_fine_tuning"):
        agent.start_fine_tuning(adapter.action_indices if adapter else None)
    return {name: x if len(x) == 1 else x[learners] for name, x in source.read_wrapper_state(None).items()}


def _list_labels(run: Checkpoint | AgentFactory) -> list[Any]:
    """Return the labels of the actions, then those of each discrete column of a log."""
    columns = filter(None, getattr(run.observations, "labels", ()))
    return [*map(run.actions.decode, range(run.actions.size)), *columns]


def start_log_from_source(source: Checkpoint, factory: AgentFactory, env_spec: EnvSpec) -> AgentFactory:
    """Return `factory` with the weights of the source's first learner."""
    if factory.observations.finite or "hidden" in factory.settings.unused:
        raise UsageError(
            "a log's finite or binned states are solved from its rows alone, so --init would have no effect; "
            "append the new rows to the earlier log"
        )
    require_same_spaces(source, env_spec)
    old, new = (
        (source.overrides["agent"], _list_labels(source)),
        (factory.settings.agent, _list_labels(factory)),
    )
    if old != new:
        raise UsageError(f"--init {source.directory} has the agent and labels {old!s:.200}, not {new!s:.200}")
    learner = min(set(range(source.overrides.get("seeds", 1))) - source.failures.keys())
    weights = {name: x[learner : learner + 1] for name, x in source.read_weights().items()}
    create_q_function(factory, weights)  # refuses the weights of another network
    return replace(factory, initial_weights=weights)


def _compute_values(
    source: Checkpoint, weights: StateDict, adapter: EnvAdapter | None, observations: Tensor
) -> Tensor:
    """Return the source's Q, [L, B, A], for the new run's observations, [B] or [B, D]."""
    definition = AGENTS[source.overrides["agent"]]
    settings = definition.create_settings(source.overrides)
    factory = AgentFactory(definition, settings, source.observations, source.actions)
    if adapter is None:
        learner_count = len(next(iter(weights.values())))
        return tabulate_q_function(create_q_function(factory, weights), observations, learner_count)
    policy = Policy(factory, {name: x[:1] for name, x in weights.items()}, source.read_masks())
    q = adapter.create_q_function(policy, source.notes["fallback_action"])(observations[None])[0]
    return demote_untried_actions(q, q > EXCLUDED_VALUE)[None]


def read_reward_range(source: Checkpoint) -> Tensor:
    """Return the lowest and the highest reward that the source has seen, [2, 1]; NaN if it does not say."""
    statistics = source.read_tensors("run.statistics.")
    low, high = (statistics.get(f"{name}_rewards", torch.tensor(torch.nan)) for name in ("min", "max"))
    return torch.stack([low.min(), high.max()])[:, None]


def estimate_reward_scale(reward_range: Tensor, source_range: Tensor) -> Tensor:
    """From two ranges, [2, L], to the factor between their units, [L], or 1 where it is not evident.

    A rare extreme may not have occurred yet, so the end of the range that changed less decides.
    """
    logarithms = (reward_range / source_range).log().nan_to_num(torch.inf, torch.inf, torch.inf)
    logarithm = logarithms.gather(0, logarithms.abs().argmin(0, keepdim=True))[0]
    return logarithm.exp().where(logarithm.isfinite() & (logarithm.abs() > math.log(_MIN_SCALE_CHANGE)), 1)


def _encode_states(dataset: Dataset, states: np.ndarray, env_spec: EnvSpec) -> Tensor:
    """From the log's encoding, [K] or [K, D], through its labels, to the environment's."""
    logged, space = dataset.observations, env_spec.observations
    codes = np.array(logged.states).T[states] if logged.finite else states
    columns = [
        codes[:, index] if labels is None else np.array(labels, float)[codes[:, index].astype(int)]
        for index, labels in enumerate(logged.labels)
    ]
    values = np.stack(columns, 1)
    is_member = (space.low <= values) & (values <= space.high) & (values % 1 == 0)
    if not (is_valid := np.where(space.levels, is_member, np.isfinite(values)).all(1)).all():
        raise UsageError(
            f"{dataset.name} has the state {values[is_valid.argmin()]}; {env_spec.name} does not"
        )
    if space.finite:
        return torch.from_numpy(np.ravel_multi_index(tuple((values - space.low).astype(int).T), space.levels))
    return torch.from_numpy(values).float()


def convert_log(dataset: Dataset, env_spec: EnvSpec, overrides: Overrides) -> Transition:
    """Return the K transitions with a known outcome, each tensor [K, ...], in the environment's encoding."""
    actions = EnvAdapter(env_spec, dataset.observations, dataset.actions, overrides).action_indices
    has_successor = not dataset.observations.finite or dataset.next_observation < dataset.observations.size
    if not len(rows := np.flatnonzero(dataset.terminated | (dataset.is_transition & has_successor))):
        raise UsageError(
            f"no row of {dataset.name} terminates or leads to a logged state; log whole episodes"
        )
    states, next_states, is_final = (
        dataset.observation[rows],
        dataset.next_observation[rows],
        dataset.terminated[rows],
    )
    next_states[is_final] = states[is_final]
    observation, next_observation = (_encode_states(dataset, x, env_spec) for x in (states, next_states))
    reward, terminated = torch.from_numpy(dataset.reward[rows]).float(), torch.from_numpy(is_final)
    done = terminated | (observation.roll(-1, 0) != next_observation).reshape(len(rows), -1).any(1)
    mask = torch.ones(len(rows), env_spec.actions.size, dtype=torch.bool)
    if dataset.next_allowed_actions is not None:
        mask[:, actions] = torch.from_numpy(dataset.next_allowed_actions[rows])
    return Transition(
        observation, actions[dataset.action[rows]], reward, next_observation, terminated, done, mask
    )


@torch.no_grad()
def replay_log(log: Transition, agent: Agent, setup: Setup, learner_configs: Sequence[Settings]) -> None:
    """Pass the log to `agent.learn`. Each of the N environments reads it cyclically from its own offset."""
    row_count, env_count = len(log.action), setup.settings.num_envs
    # A table has no replay buffer, so a reward reaches the start of its episode only in reverse order.
    is_reversed = isinstance(agent, KernelAgent)
    alpha, epsilon = (expand_setting(learner_configs, name).float() for name in ("alpha", "epsilon_start"))
    offsets = (torch.arange(env_count) * row_count // env_count).expand(setup.learners, -1)
    step_count = -(-(setup.settings.demonstration_steps or row_count) // env_count)
    for index in range(step_count):
        rows = (offsets + (-1 - index if is_reversed else index)) % row_count
        step = Transition(*(x[rows].to(setup.device) for x in log if isinstance(x, Tensor)))
        done = step.done | is_reversed | (index == step_count - 1)
        agent.learn(
            step._replace(done=done, next_mask=step.next_mask if setup.masked else None), alpha, epsilon
        )
