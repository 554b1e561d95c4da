"""What a new run starts from: the values of another run (`--init`), or a log (`--demonstrations`)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from qtorch.agents.definition import AgentFactory
from qtorch.agents.registry import applies_to_agent
from qtorch.agents.tabular.model_based import demote_untried_actions
from qtorch.agents.tabular.q_table import list_table_states
from qtorch.config import schema
from qtorch.config.command_line import format_command
from qtorch.config.schema import FIELDS, Overrides, Settings
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy, create_q_function, tabulate_q_function
from qtorch.logs.dataset import Dataset
from qtorch.offline.environment import EXCLUDED_VALUE, EnvAdapter
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.custom_code import (
    find_code_settings,
    list_code_flags,
    load_agent_factory,
    name_objects,
    require_named_code,
)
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
        environment = {name: x for name, x in stored.items() if name in schema.ENVIRONMENT_SETTINGS}
        if "--env" in list_code_flags(environment):  # --env alone would drop the other settings
            command = format_command("train", schema.apply_overrides(environment, name_objects(overrides)))
            problem = f"{source.directory} names custom code, which qtorch imports only if you name it"
            raise UsageError(f"{problem}. For the same environment, run:\n{command}")
        names |= environment.keys()
    names -= {*schema.find_unmet_requirements(overrides), *find_code_settings(stored, ["training"])}
    inherited = {name: stored[name] for name in names}
    require_named_code(inherited, overrides, source.directory)
    return schema.apply_overrides(inherited, overrides)


def _require_equal(source: Checkpoint, old: str, new: str, remedy: str) -> None:
    if old != new:
        raise UsageError(f"--init {source.directory} has {old:.300}, but this run has {new:.300}; {remedy}")


def _describe_spaces(run: Checkpoint | EnvSpec | AgentFactory) -> str:
    """A continuous column's bounds do not matter to the values."""
    space = run.observations.source or run.observations
    bounds = zip(space.levels, space.low, space.high, strict=True)
    columns = [f"{low:g} to {high:g}" if levels else "continuous" for levels, low, high in bounds]
    labels = [x for x in getattr(space.current or space, "labels", ()) if x and x != list(range(len(x)))]
    details = ", ".join(map(str, columns + labels))
    return f"{run.actions.size} actions and {len(columns)} observed values ({details})"


def require_same_spaces(source: Checkpoint, run: EnvSpec | AgentFactory) -> None:
    _require_equal(source, _describe_spaces(source), _describe_spaces(run), "choose another source")


def _describe_weights(weights: StateDict) -> str:
    return "the weights " + ", ".join(f"{name} {list(x.shape[1:])}" for name, x in sorted(weights.items()))


def _read_weights(source: Checkpoint, count: int, device: str) -> tuple[StateDict, Tensor]:
    """Return the weights of `count` learners, and their indices: the source's usable ones, in turn."""
    usable = torch.tensor([x for x in range(source.overrides.get("seeds", 1)) if x not in source.failures])
    learners = usable[torch.arange(count) % len(usable)]
    return {name: x[learners].to(device) for name, x in source.read_weights().items()}, learners


def _map_actions(source: Checkpoint, weights: StateDict, indices: list[int], action_count: int) -> StateDict:
    """Return the weights with which the source's action i is `indices[i]` of `action_count`."""
    if indices == list(range(action_count)):
        return weights
    if "hidden" not in source.overrides or find_code_settings(source.overrides, ["policy"]):
        remedy = "only a built-in network or a table can be given other actions"
        _require_equal(source, f"the actions {indices}", f"0 to {action_count - 1}", remedy)
    network: Any = create_q_function(load_agent_factory(source, {}), weights)
    network.body.head.map_actions(torch.tensor(indices), action_count)
    return weights | {"network": torch.cat([x.flatten(1) for x in network.body.parameters()], 1)}


def load_source(source: Checkpoint, agent: Any, env_spec: EnvSpec, settings: Settings) -> StateDict:
    """Give the source's learners to the agent's in turn, and return their wrappers' state."""
    destination, adapter = agent.weights(), None
    weights, learners = _read_weights(source, len(next(iter(destination.values()))), settings.device)
    if source.is_from_log:
        adapter = EnvAdapter(env_spec, source.observations, source.actions, vars(settings))
    has_seen_states = source.observations.source or env_spec.observations.source
    is_built_in = not find_code_settings(source.overrides, ["policy"])
    if isinstance(agent, KernelAgent) and is_built_in and not has_seen_states:
        factory, states = load_agent_factory(source, {}), list_table_states(env_spec.observations, settings)
        if adapter is None:
            q_function = create_q_function(factory, weights)
            q = tabulate_q_function(q_function, states.to(settings.device), len(learners))
        else:
            policy = Policy(factory, {name: x[:1] for name, x in weights.items()}, source.read_masks())
            q = adapter.create_q_function(policy, source.notes["fallback_action"])(states[None])[0]
            q = demote_untried_actions(q, q > EXCLUDED_VALUE)[None]
        destination["q"].unflatten(1, (-1, len(states))).copy_(q.unsqueeze(1))  # to each estimate
    else:
        if adapter:
            require_same_spaces(source, replace(env_spec, actions=source.actions))
            weights = _map_actions(source, weights, adapter.action_indices.tolist(), env_spec.actions.size)
        network = {name: x for name, x in source.overrides.items() if FIELDS[name].inherited}
        remedy = f"use its settings, {network}"
        _require_equal(source, _describe_weights(weights), _describe_weights(destination), remedy)
        copy_state(destination, weights)
    if hasattr(agent, "start_fine_tuning"):
        agent.start_fine_tuning()
    return {name: x if len(x) == 1 else x[learners] for name, x in source.read_wrapper_state(None).items()}


def start_log_from_source(source: Checkpoint, factory: AgentFactory, log: Dataset) -> AgentFactory:
    """Return `factory` with the source's first learner. `log` has the spaces that `extend_spaces` gave it."""
    weights, space = _read_weights(source, 1, "cpu")[0], factory.observations
    is_finite = space.finite and source.observations.finite and not source.observations.source
    if not is_finite:
        require_same_spaces(source, replace(factory, actions=source.actions))
    if not is_finite and "hidden" not in factory.settings.unused:
        weights = _map_actions(source, weights, list(range(source.actions.size)), log.actions.size)
        create_q_function(factory, weights)  # refuses the weights of another network
        return replace(factory, initial_weights=weights)
    q_function = create_q_function(load_agent_factory(source, factory.code), weights)
    states = list_table_states(source.observations if is_finite else space, factory.settings)
    q = tabulate_q_function(q_function, states, 1)[0]
    # The log's own actions and finite states follow the source's.
    masks, padding = source.read_masks(), (0, log.actions.size - q.shape[1], 0, max(0, space.size - len(q)))
    masks = pad(torch.ones_like(q, dtype=torch.bool) if masks is None else masks, padding)
    q = demote_untried_actions(pad(q, padding), masks | ~masks.any(1, keepdim=True))
    rewards = torch.from_numpy(log.reward).float()
    factor = estimate_reward_scale(torch.stack(rewards.aminmax())[:, None], read_reward_range(source))
    return replace(factory, source_q=factor * q)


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
    encoded, is_valid = space.encode_batch(values := torch.from_numpy(np.stack(columns, 1)).double())
    for row in values[~is_valid][:1].tolist():
        raise UsageError(f"{dataset.name} has the state {row}; {env_spec.name} does not")
    return encoded


def convert_log(dataset: Dataset, env_spec: EnvSpec, overrides: Overrides) -> Transition:
    """Return the K transitions with a known outcome, each tensor [K, ...], in the environment's encoding."""
    actions = EnvAdapter(env_spec, dataset.observations, dataset.actions, overrides).action_indices
    has_successor = not dataset.observations.finite or dataset.next_observation < dataset.observations.size
    if not len(rows := np.flatnonzero(dataset.terminated | (dataset.is_transition & has_successor))):
        raise UsageError(f"no row of {dataset.name} terminates or has a successor; log whole episodes")
    states, next_states = dataset.observation[rows], dataset.next_observation[rows]
    is_final = dataset.terminated[rows]
    next_states[is_final] = states[is_final]
    observation, next_observation = (_encode_states(dataset, x, env_spec) for x in (states, next_states))
    reward, terminated = torch.from_numpy(dataset.reward[rows]).float(), torch.from_numpy(is_final)
    done = terminated | (observation.roll(-1, 0) != next_observation).reshape(len(rows), -1).any(1)
    mask = torch.ones(len(rows), env_spec.actions.size, dtype=torch.bool)
    if dataset.next_allowed_actions is not None:
        mask[:, actions] = torch.from_numpy(dataset.next_allowed_actions[rows])
    action = actions[dataset.action[rows]]
    return Transition(observation, action, reward, next_observation, terminated, done, mask)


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
        mask = step.next_mask if setup.masked else None
        agent.learn(step._replace(done=done, next_mask=mask), alpha, epsilon)
