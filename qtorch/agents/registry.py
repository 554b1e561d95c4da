"""The agents, by name."""

from typing import Any

from qtorch.agents.definition import AgentDefinition
from qtorch.agents.dqn.defaults import MLP
from qtorch.agents.tabular.definitions import MODEL, TABLE
from qtorch.agents.user_agent import define_user_agent
from qtorch.errors import UsageError

AGENTS: dict[str, AgentDefinition] = {definition.name: definition for definition in (TABLE, MLP, MODEL)}


def register_agent(definition: AgentDefinition) -> None:
    AGENTS[definition.name] = definition


def get_agent_definition(agent: Any) -> AgentDefinition:
    """`agent` is a registered name, or a class that implements the Agent protocol."""
    if callable(agent):
        return define_user_agent(agent)
    if agent not in AGENTS:
        raise UsageError(f"--agent must be one of {', '.join(AGENTS)}, or file.py:Class, not {agent[:80]!r}")
    return AGENTS[agent]


def applies_to_agent(name: str, agent: Any) -> bool:
    """A custom class may read any setting."""
    return agent not in AGENTS or name in AGENTS[agent].setting_names
