"""The step loop: act, step the environment, learn, record. It knows no agent's or environment's name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend, StepRunner
from qtorch.kernels.backends.selection import create_backend, create_training_backend
from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.primitives import Batch
from qtorch.kernels.random import derive_seed
from qtorch.training.callbacks import Observer
from qtorch.training.episode_statistics import EpisodeStatistics, VisitCounter, create_statistics
from qtorch.training.plan import Plan
from qtorch.training.schedules import Schedule, create_schedule, expand_setting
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

type StepLoop = Callable[[int], None]  # takes the number of steps


class _Kernels(NamedTuple):
    agent: AgentKernel | None  # None for an agent that is called through the Agent protocol
    env: EnvKernel | None  # None if the environment is stepped on the host
    buffers: StepBuffers
    statistics: EpisodeStatistics
    visits: VisitCounter | None
    schedule: Schedule
    # The stages that `run` includes. A bool is compiled as a constant; 0 and 1 share one compilation.
    acts: int = True
    steps_lanes: int = True
    updates_learners: int = True
    acts_again: int = False

    def run(self, batch: Batch) -> None:
        buffers, rates = self.buffers, self.schedule.rates
        if self.acts and self.agent is not None:
            self.agent.act(batch, buffers, rates)
        if self.steps_lanes:
            if self.env is not None:
                self.env.step(batch, buffers)
            if self.agent is not None:
                self.agent.compute_updates(batch, buffers, rates)
            self.statistics.record(batch, buffers)
        if self.updates_learners:
            if self.agent is not None:
                self.agent.apply_updates(batch, buffers, rates)
            if self.visits is not None:
                self.visits.record(batch, buffers)
            self.schedule.advance(batch, buffers.episode_end)
        if self.acts_again and self.agent is not None:
            self.agent.act(batch, buffers, rates)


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
        self._env, settings, env_spec, buffers = env, plan.settings, plan.env_spec, env.buffers
        self._observers = [observer for observer in observers if observer.requires_transitions]
        self.vector_step_count, self.schedule = 0, create_schedule(learner_configs)
        gamma, active = expand_setting(learner_configs, "gamma").float(), self.schedule.active
        self._stores_episodes = not (env_spec.uses_gymnasium or env_spec.is_batched)
        self.setup = plan.agent_factory.create_setup(
            gamma, create_backend(settings), buffers.masks is not None, env_spec.is_game
        )
        self.agent = plan.definition.build(self.setup)
        self._kernel_agent = agent = self.agent if isinstance(self.agent, KernelAgent) else None
        backend = create_training_backend(settings)
        self.backend_name = backend.name if agent or isinstance(self.agent, CapturableAgent) else "eager"
        if settings.backend == "fused" and self.backend_name != "fused":
            raise UsageError(f"--backend fused does not support --agent {settings.agent}; use --backend auto")

        self.statistics = create_statistics(settings, active, agent.td_errors if agent else None)
        self.visits = None
        if visit_indexer is not None:
            visit_counts = buffers.action.new_zeros(visit_indexer.state_count, buffers.action_count)
            self.visits = VisitCounter(visit_indexer, active, visit_counts)
        recorders = (self.statistics, self.visits, self.schedule)
        kernels = _Kernels(agent.kernel if agent else None, env.kernel, buffers, *recorders)
        bind = self._bind_agent if not agent else self._bind_kernels if env.kernel else self._bind_host_env
        self._run_steps = bind(backend, kernels, (len(gamma), settings.num_envs))

    def _bind_kernels(self, backend: Backend, kernels: _Kernels, shape: tuple[int, int]) -> StepLoop:
        first = kernels._replace(updates_learners=False)
        second = kernels._replace(acts=False, steps_lanes=False)
        shares_state = self.setup.settings.keep_episodes or self.setup.settings.init  # between lanes
        if shares_state or (step_lanes := backend.bind_lanes(_Kernels.run, first, shape)) is None:
            return backend.bind(_Kernels.run, kernels, shape, self.schedule.active).run
        update_learners = backend.bind(_Kernels.run, second, shape).step

        def take_step() -> None:
            step_lanes()
            update_learners()

        return StepRunner(take_step).run

    def _bind_host_env(self, backend: Backend, kernels: _Kernels, shape: tuple[int, int]) -> StepLoop:
        step_on_host = self._env.step_on_host
        act, complete_step_and_act, complete_step = (
            backend.bind(_Kernels.run, _Kernels(*kernels[:-4], False, *stages), shape).step
            for stages in ((0, 0, 1), (1, 1, 1), (1, 1, 0))
        )

        def run_steps(step_count: int) -> None:
            act()
            for _ in range(step_count - 1):
                step_on_host()
                complete_step_and_act()
            step_on_host()
            complete_step()

        return run_steps

    def _bind_agent(self, backend: Backend, kernels: _Kernels, shape: tuple[int, int]) -> StepLoop:
        """For an agent that is called through the Agent protocol; the rest of the step is still a kernel."""
        agent, env, buffers = self.agent, self._env, kernels.buffers
        schedule, statistics = self.schedule, self.statistics
        complete_step = self.setup.backend.bind(_Kernels.run, kernels, shape).step
        can_capture = agent.can_capture if isinstance(agent, CapturableAgent) else None
        # The kernel changes the buffers, and a user's agent may keep what it receives.
        copy = (lambda tensor: tensor) if can_capture else Tensor.clone

        def take_step() -> None:
            alpha, epsilon, active = map(copy, (*schedule.rates, schedule.active))
            mask = None if buffers.masks is None else buffers.get_mask(None)
            action = agent.act(copy(buffers.observation), mask, epsilon)
            if can_capture:
                buffers.action.copy_(action)
            else:
                buffers.set_action(action, f"{type(agent).__name__}.act returned")
            env.step_on_host()
            complete_step()
            if (errors := agent.learn(buffers.copy_transition(copy), alpha, epsilon)) is not None:
                statistics.record_errors(errors, active)

        replay_step = backend.capture(take_step, self.setup.dice.generator).step
        if not (can_capture and kernels.env):
            return StepRunner(take_step).run
        return StepRunner(lambda: replay_step() if can_capture() else take_step()).run

    @torch.no_grad()
    def run(self, step_count: int) -> None:
        """Take `step_count` steps of every environment."""
        agent, active = self._kernel_agent, self.schedule.active
        while step_count:
            count = 1 if self._observers else min(step_count, agent.get_step_limit() if agent else step_count)
            was_active = active.clone()
            self._run_steps(count)
            if agent is not None:
                agent.finish_steps(count, active)
            for observer in self._observers:
                observer.on_transition(self._env.buffers.copy_transition(), was_active)
            self.vector_step_count, step_count = self.vector_step_count + count, step_count - count

    def flush(self) -> None:
        if self._kernel_agent is not None:
            self._kernel_agent.flush(~self.schedule.stopped)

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
            visits={} if self.visits is None else {"visit_counts": self.visits.visit_counts},
        )

    def load_state_dict(self, state: StateDict) -> None:
        self.vector_step_count, generator = int(state["vector_step_count"]), self.setup.dice.generator
        seed = derive_seed(self.setup.settings.seed, 2, self.vector_step_count)
        if state["generator"].shape == generator.get_state().shape:
            generator.set_state(state["generator"].cpu())
        else:  # another device type, with another kind of generator
            generator.manual_seed(seed)
        copy_state(self.agent.weights(), select_prefix(state, "weights"))
        agent_state, wrapper_state = select_prefix(state, "agent"), select_prefix(state, "wrappers")
        self.agent.load_state_dict({name: x.to(self.setup.device) for name, x in agent_state.items()})
        self._env.load_state_dict(select_prefix(state, "env") | prefix_keys(wrappers=wrapper_state))
        self.schedule.load_state_dict(select_prefix(state, "schedule"))
        self.statistics.load_state_dict(select_prefix(state, "statistics"))
        if self.visits is not None:
            copy_state({"visits.visit_counts": self.visits.visit_counts}, state)
        if not self._stores_episodes and self.schedule.active.any():
            self._env.reset(seed)
            self.statistics.current_returns.zero_()
            self.statistics.current_lengths.zero_()
            if isinstance(self.agent, EpisodicAgent):
                self.agent.mark_truncated()
