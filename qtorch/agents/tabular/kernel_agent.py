"""The Agent protocol on top of the kernels of `table` and `model`."""

import sys

import torch
from torch import Tensor

from qtorch.agents.tabular.exploration import create_behavior_policy
from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.agents.tabular.source_values import create_source_values
from qtorch.kernels.primitives import Batch
from qtorch.types import AgentKernel, Rates, Setup, StateDict, StepBuffers, Transition


class TabularAgent:
    """`q_function` holds the result; the behavior policy may act on another table, `behavior_q_function`."""

    kernel: AgentKernel
    td_errors: Tensor

    def __init__(
        self, setup: Setup, q_function: TabularQFunction, behavior_q_function: TabularQFunction
    ) -> None:
        shape = (setup.learners, setup.settings.num_envs)
        self._setup, self.q_function = setup, q_function
        self.policy = create_behavior_policy(setup, behavior_q_function)
        state_count = q_function.table.state_count
        self.source = create_source_values(setup, state_count) if setup.settings.init else None
        self._batch = Batch(0, shape[0], shape[1], 0, setup.device)
        self._lanes = torch.arange(shape[0] * shape[1], device=setup.device).view(shape)

    def _wrap_buffers(self, step: Transition) -> StepBuffers:
        table, lanes = self.q_function.table, self._lanes
        masks = None if step.next_mask is None else step.next_mask.flatten(0, 1).contiguous()
        return StepBuffers(
            step.observation, lanes, step.action, step.observation, step.reward, step.next_observation, lanes,
            step.terminated, step.done, step.done, masks, table.action_count,
            step.discount_sign if isinstance(step.discount_sign, Tensor) else None,
        )  # fmt: skip

    def act(self, observation: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        action = torch.empty_like(self._lanes)
        # `act` reads no outcome, so the action stands in for each.
        step = Transition(observation, action, action, observation, action, action, mask)
        self.kernel.act(self._batch, self._wrap_buffers(step), Rates(epsilon, epsilon))
        return action

    def learn(self, step: Transition, alpha: Tensor, epsilon: Tensor) -> Tensor | None:
        self.kernel.learn(self._batch, self._wrap_buffers(step), Rates(alpha, epsilon))
        self.finish_steps(1, alpha > 0)
        return self.td_errors

    def q_values(self, observation: Tensor) -> Tensor:
        return self.q_function(observation)

    def weights(self) -> StateDict:
        table = self.q_function.table
        return {"q": table.values.view(len(self._lanes), -1, table.action_count)}

    def start_fine_tuning(self) -> None:
        """Call this after loading another run's values."""
        assert self.source is not None
        estimates = self.weights()["q"].unflatten(1, (-1, self.source.table.state_count))
        self.source.load(estimates.mean(1).flatten(0, 1))

    def scale_values(self, factor: Tensor) -> None:
        """factor: [L, 1]."""
        for table in self._list_value_tables():
            table.view(len(factor), -1).mul_(factor)

    def _list_value_tables(self) -> set[Tensor]:
        assert self.source is not None
        return {self.q_function.table.values, self.policy.q_function.table.values, self.source.table.values}

    def get_step_limit(self) -> int:
        return sys.maxsize

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        """Only an agent that buffers transitions has work between kernel calls."""

    def flush(self, learners: Tensor) -> None:
        """Only an agent that buffers transitions has any to flush."""
