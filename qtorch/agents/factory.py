"""An agent definition, bound to one run's settings and spaces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qtorch.agents.definition import AgentDefinition
from qtorch.config.schema import Settings
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.random import RandomStream, derive_seed
from qtorch.spaces import Actions, Observations
from qtorch.types import Setup, StateDict


@dataclass(frozen=True)
class AgentFactory:
    """Everything that an agent or a Q-function is built from. It needs no environment."""

    definition: AgentDefinition
    settings: Settings  # as stored: a user's objects appear only by name
    observations: Observations
    actions: Actions
    code: Mapping[str, Any] = field(default_factory=dict)  # those objects, by setting
    initial_weights: StateDict | None = None

    def create_setup(self, gamma: Tensor, backend: Backend, masked: bool = False) -> Setup:
        """gamma: [L, 1], on the agent's device."""
        random_stream = RandomStream(derive_seed(self.settings.seed), gamma.device)
        return Setup(
            self.settings,
            self.observations,
            self.actions.size,
            gamma,
            random_stream,
            backend,
            masked,
            self.code.get("network"),
            self.code.get("loss"),
            self.initial_weights,
        )
