"""The agents: the built-in ones by name, and the definition of a user's class."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from qtorch.agents.definition import AgentDefinition, estimate_steps, fit_env_count
from qtorch.agents.dqn.defaults import MLP
from qtorch.agents.tabular.definitions import MODEL, TABLE
from qtorch.config.parsing import format_object_name
from qtorch.config.schema import AGENT_GROUPS, Overrides
from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.types import Agent, EnvSpec, QFunction, Setup, StateDict, copy_state

_METHODS = ("q_values", "act", "learn", "weights", "state_dict", "load_state_dict")
AGENTS: dict[str, AgentDefinition] = {definition.name: definition for definition in (TABLE, MLP, MODEL)}


def _build_agent(agent_class: Callable[..., Agent], setup: Setup) -> Agent:
    """Check the contract before training. torch.nn layers draw their initial weights from the run's seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(setup.settings.seed, 4))
        agent = agent_class(setup, **setup.settings.agent_args or {})
    name = type(agent).__name__
    if missing := [method for method in _METHODS if not hasattr(agent, method)]:
        raise UsageError(f"{name} is not an Agent: it lacks {', '.join(missing)}")
    weights = agent.weights()
    if not all(torch.is_tensor(value) for value in (*weights.values(), *agent.state_dict().values())):
        raise UsageError(f"{name}: weights() and state_dict() must be flat dictionaries of tensors")
    if not weights or any(tensor.shape[:1] != (setup.learners,) for tensor in weights.values()):
        raise UsageError(f"{name}: the first axis of each tensor in weights() must be L; add it with x[None]")
    return agent


def _build_q_function(agent_class: Callable[..., Agent], setup: Setup, weights: StateDict) -> QFunction:
    """Only the class knows how its weights give Q-values, so this builds one, with minimal buffers."""
    settings = replace(setup.settings, num_envs=1, replay_size=1, batch_size=1)
    agent = _build_agent(agent_class, replace(setup, settings=settings))
    expected = agent.weights()
    if {name: x.shape for name, x in expected.items()} != {name: x.shape for name, x in weights.items()}:
        raise UsageError("the stored weights do not match this agent class; pass the run's own class")
    copy_state(expected, weights)
    return agent.q_values


def _get_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    steps = estimate_steps(overrides, 300_000 if env_spec.uses_gymnasium else 1_000_000)
    max_env_count = env_spec.max_default_env_count or 16_384
    return {
        "steps": steps,
        "num_envs": fit_env_count(steps, 2000, max_env_count),
        "alpha": 0.001,  # the usual learning rate of an optimizer; a table needs its own --alpha
        "epsilon_end": 0.1,
        "epsilon_fraction": 0.8,
    }


def register_agent(definition: AgentDefinition) -> None:
    AGENTS[definition.name] = definition


def get_agent_definition(agent: Any) -> AgentDefinition:
    """`agent` is a registered name, or a class that implements the Agent protocol."""
    if callable(agent):
        builders = partial(_build_agent, agent), partial(_build_q_function, agent)
        return AgentDefinition(format_object_name(agent), AGENT_GROUPS, *builders, _get_defaults)
    if agent not in AGENTS:
        raise UsageError(f"--agent must be one of {', '.join(AGENTS)}, or file.py:Class, not {agent[:80]!r}")
    return AGENTS[agent]


def applies_to_agent(name: str, agent: Any) -> bool:
    """A custom class may read any setting."""
    return agent not in AGENTS or name in AGENTS[agent].setting_names
