"""The step loop: act, step the environment, learn, record. It knows no agent's or environment's name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.backends.selection import create_backend, create_training_backend
from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.primitives import Batch
from qtorch.kernels.random import derive_seed
from qtorch.training.callbacks import Observer
from qtorch.training.episode_statistics import (
    EpisodeStatistics,
    StatisticsKernel,
    VisitCounter,
    create_visit_counter,
)
from qtorch.training.plan import Plan
from qtorch.training.schedules import Schedule, ScheduleKernel, expand_setting
from qtorch.types import (
    AgentKernel,
    CapturableAgent,
    EnvKernel,
    EpisodicAgent,
    KernelAgent,
    StateDict,
    StepBuffers,
    VectorEnv,
    copy_state,
    prefix_keys,
    select_prefix,
)


class _Kernels(NamedTuple):
    agent: AgentKernel | None  # None for an agent that is called through the Agent protocol
    env: EnvKernel | None  # None on the Gymnasium backend
    buffers: StepBuffers
    statistics: StatisticsKernel
    visits: VisitCounter | None
    schedule: ScheduleKernel


def _act(kernels: _Kernels, batch: Batch) -> None:
    if kernels.agent is not None:
        kernels.agent.act(batch, kernels.buffers, kernels.schedule.rates)


def _complete_step(kernels: _Kernels, batch: Batch) -> None:
    if kernels.env is not None:
        kernels.env.step(batch, kernels.buffers)
    if kernels.agent is not None:
        kernels.agent.learn(batch, kernels.buffers, kernels.schedule.rates)
    kernels.statistics.record(batch)
    if kernels.visits is not None:
        kernels.visits.record(batch, kernels.buffers)
    kernels.schedule.advance(batch)


def _take_step(kernels: _Kernels, batch: Batch) -> None:
    _act(kernels, batch)
    _complete_step(kernels, batch)


class Collector:
    """Owns the agent, the schedule and the statistics. How steps are split into `run` calls has no effect."""

    def __init__(
        self,
        plan: Plan,
        learner_configs: Sequence[Settings],
        env: VectorEnv,
        observers: Sequence[Observer],
        visit_indexer: StateIndexer | Discretizer | None,
    ) -> None:
        self._settings = settings = plan.settings
        self._env, self._stores_episodes = env, not (plan.env_spec.uses_gymnasium or plan.env_spec.is_batched)
        self._observers = [observer for observer in observers if observer.requires_transitions]
        self.vector_step_count = 0
        buffers, gamma = env.buffers, expand_setting(learner_configs, "gamma").float()
        self._shape = (len(gamma), settings.num_envs)
        self.setup = plan.agent_factory.create_setup(
            gamma, create_backend(settings), buffers.masks is not None, plan.env_spec.is_game
        )
        self.agent = agent = plan.definition.build(self.setup)
        self._kernel_agent = agent if isinstance(agent, KernelAgent) and not self._observers else None
        is_capturable = isinstance(agent, CapturableAgent)
        if settings.backend == "fused" and not (self._kernel_agent or is_capturable):
            reason = "an observer with on_transition" if self._observers else f"--agent {settings.agent}"
            raise UsageError(f"--backend fused does not support {reason}; use --backend auto")

        self.schedule = Schedule(learner_configs, buffers.episode_end)
        active, kernel_agent = self.schedule.active, self._kernel_agent
        log_capacity = settings.keep_episodes * (
            (settings.episodes or settings.steps or 0) + settings.num_envs
        )
        td_errors = None if kernel_agent is None else kernel_agent.td_errors
        self.statistics = EpisodeStatistics(buffers, active, td_errors, log_capacity)
        self.visits = (
            None if visit_indexer is None else create_visit_counter(visit_indexer, plan.env_spec, active)
        )
        agent_kernel = None if kernel_agent is None else kernel_agent.kernel
        kernels = _Kernels(
            agent_kernel, env.kernel, buffers, self.statistics.kernel, self.visits, self.schedule.kernel
        )
        backend = create_training_backend(settings, len(gamma))
        self.backend_name = backend.name if kernel_agent or is_capturable else "eager"
        self._run_steps = (self._bind_kernel_agent if kernel_agent else self._bind_agent)(backend, kernels)

    def _bind_kernel_agent(self, backend: Backend, kernels: _Kernels) -> Callable[[int], None]:
        if kernels.env is not None:
            return backend.bind(_take_step, kernels, self._shape, self.schedule.active).run
        act, complete_step = (
            backend.bind(kernel, kernels, self._shape).step for kernel in (_act, _complete_step)
        )
        step_on_host = self._env.step_on_host

        def run_steps(step_count: int) -> None:
            for _ in range(step_count):
                act()
                step_on_host()
                complete_step()

        return run_steps

    def _bind_agent(self, backend: Backend, kernels: _Kernels) -> Callable[[int], None]:
        """For an agent that is called through the Agent protocol; the rest of the step is still a kernel."""
        agent, env, buffers, schedule = self.agent, self._env, kernels.buffers, self.schedule
        observers, statistics = self._observers, self.statistics
        complete_step = self.setup.backend.bind(_complete_step, kernels, self._shape).step
        can_capture = agent.can_capture if isinstance(agent, CapturableAgent) else None

        copy = (lambda tensor: tensor) if can_capture and not observers else Tensor.clone

        def take_step() -> None:
            # The kernel may change these, and a user's agent may keep what it receives.
            alpha, epsilon, active = map(copy, (*schedule.rates, schedule.active))
            mask = None if buffers.masks is None else buffers.get_mask(None)
            action = agent.act(copy(buffers.observation), mask, epsilon)
            if can_capture:
                buffers.action.copy_(action)
            else:
                buffers.set_action(action, f"{type(agent).__name__}.act returned")
            env.step_on_host()
            complete_step()
            transition = buffers.copy_transition(copy)
            for observer in observers:
                observer.on_transition(transition, active)
            if (errors := agent.learn(transition, alpha, epsilon)) is not None:
                statistics.record_errors(errors, active)

        replay_step = backend.capture(take_step, self.setup.dice.generator).step
        is_on_device = kernels.env is not None and not observers

        def run_steps(step_count: int) -> None:
            for _ in range(step_count):
                (replay_step if is_on_device and can_capture and can_capture() else take_step)()

        return run_steps

    @torch.no_grad()
    def run(self, step_count: int) -> None:
        """Take `step_count` steps of every environment."""
        agent = self._kernel_agent
        while step_count:
            count = step_count if agent is None else min(step_count, agent.get_step_limit())
            self._run_steps(count)
            if agent is not None:
                agent.finish_steps(count, self.schedule.active)
            self.vector_step_count, step_count = self.vector_step_count + count, step_count - count

    def flush(self) -> None:
        if isinstance(self.agent, KernelAgent):
            self.agent.flush(~self.schedule.stopped)

    def state_dict(self) -> StateDict:
        counters = {
            "vector_step_count": torch.tensor(self.vector_step_count),
            "generator": self.setup.dice.generator.get_state(),
        }
        return counters | prefix_keys(
            weights=self.agent.weights(),
            agent=self.agent.state_dict(),
            env=self._env.state_dict(),
            schedule=self.schedule.state_dict(),
            statistics=self.statistics.state_dict(),
            visits={} if self.visits is None else self.visits.state_dict(),
        )

    def load_state_dict(self, state: StateDict) -> None:
        self.vector_step_count, generator = int(state["vector_step_count"]), self.setup.dice.generator
        seed = derive_seed(self._settings.seed, 2, self.vector_step_count)
        if state["generator"].shape == generator.get_state().shape:
            generator.set_state(state["generator"].cpu())
        else:  # another device type, with another kind of generator
            generator.manual_seed(seed)
        copy_state(self.agent.weights(), select_prefix(state, "weights"))
        self.agent.load_state_dict(
            {name: x.to(self.setup.device) for name, x in select_prefix(state, "agent").items()}
        )
        self._env.load_state_dict(
            select_prefix(state, "env") | prefix_keys(wrappers=select_prefix(state, "wrappers"))
        )
        self.schedule.load_state_dict(select_prefix(state, "schedule"))
        self.statistics.load_state_dict(select_prefix(state, "statistics"))
        if self.visits is not None:
            copy_state(self.visits.state_dict(), select_prefix(state, "visits"))
        if not self._stores_episodes and self.schedule.active.any():
            self._env.reset(seed)
            self.statistics.discard_current_episodes()
            if isinstance(self.agent, EpisodicAgent):
                self.agent.mark_truncated()
