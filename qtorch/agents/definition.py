"""What an agent registers, so that no other module needs to know its name, and its binding to one run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from qtorch.config.schema import AGENT_GROUPS, FIELDS, Overrides, Settings, find_unmet_requirements
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.random import RandomStream, derive_seed
from qtorch.spaces import Actions, Observations
from qtorch.types import Agent, EnvSpec, QFunction, Setup, StateDict

_ASSUMED_EPISODE_LENGTH = 20  # only to size buffers and schedules for a budget in episodes


@dataclass(frozen=True)
class AgentDefinition:
    name: str
    setting_groups: tuple[str, ...]  # those of AGENT_GROUPS that it reads, besides the common settings
    build: Callable[[Setup], Agent]
    # From `Agent.weights()`, which it may keep without copying. It allocates nothing for training.
    build_q_function: Callable[[Setup, StateDict], QFunction]
    # Takes the user's overrides on top of the environment's metadata. It must return `steps` and `num_envs`.
    # Defaults never depend on the number of learners.
    get_defaults: Callable[[Overrides, EnvSpec], dict[str, Any]]
    # The learners in one job of a sweep on the CPU, and on a tensor environment.
    get_stack_size: Callable[[Settings, EnvSpec], int] = lambda settings, _: max(1, 4096 // settings.num_envs)
    # Raises UsageError for settings with which it cannot learn.
    validate: Callable[[Settings, EnvSpec], None] = lambda settings, env_spec: None
    # Takes the complete settings, and returns further defaults, for which it may step the environment.
    measure_defaults: Callable[[Settings, EnvSpec], dict[str, Any]] = lambda settings, env_spec: {}

    @cached_property
    def setting_names(self) -> frozenset[str]:
        excluded = {*AGENT_GROUPS} - {*self.setting_groups}
        return frozenset(name for name, info in FIELDS.items() if not excluded & {name, info.section})

    def create_settings(self, values: Overrides) -> Settings:
        """Keep the values that apply to this agent and to the run's source of transitions."""
        names = self.setting_names - find_unmet_requirements(values).keys()
        applicable = {name: value for name, value in values.items() if name in names}
        return Settings(**applicable, unused=frozenset(FIELDS.keys() - names))


@dataclass(frozen=True)
class AgentFactory:
    """Everything that an agent or a Q-function is built from. It needs no environment."""

    definition: AgentDefinition
    settings: Settings  # as stored: a user's objects appear only by name
    observations: Observations
    actions: Actions
    code: Mapping[str, Any] = field(default_factory=dict)  # those objects, by setting
    # With --init on a log: the network that a fit starts from, or the values of its states or bins, [S, A].
    initial_weights: StateDict | None = None
    source_q: Tensor | None = None

    def create_setup(
        self, gamma: Tensor, backend: Backend, masked: bool = False, is_game: bool = False
    ) -> Setup:
        """gamma: [L, 1], on the agent's device."""
        random_stream = RandomStream(derive_seed(self.settings.seed), gamma.device)
        arguments = (
            self.settings,
            self.observations,
            self.actions.size,
            gamma,
            random_stream,
            backend,
            masked,
        )
        return Setup(
            *arguments, self.code.get("network"), self.code.get("loss"), self.initial_weights, is_game
        )


def estimate_steps(overrides: Overrides, default_steps: int) -> int:
    """Return the budget in steps, or an estimate of it for a budget in episodes."""
    return overrides.get("steps", overrides.get("episodes", 0) * _ASSUMED_EPISODE_LENGTH or default_steps)


def fit_env_count(steps: int, vector_step_count: int, max_env_count: int) -> int:
    """Return the largest N that leaves `vector_step_count` steps, preferring a divisor of `steps`."""
    count = max(1, min(steps // vector_step_count, max_env_count))
    return next((divisor for divisor in range(count, count // 2, -1) if steps % divisor == 0), count)
