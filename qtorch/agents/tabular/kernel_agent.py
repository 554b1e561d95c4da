"""The Agent protocol on top of the kernels of `table` and `model`."""

from collections.abc import Callable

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
    finish_steps: Callable[[int, Tensor], None]

    def __init__(
        self, setup: Setup, q_function: TabularQFunction, behavior_q_function: TabularQFunction
    ) -> None:
        shape, state_count = (setup.learners, setup.settings.num_envs), q_function.table.state_count
        self._setup, self.q_function = setup, q_function
        self.policy = create_behavior_policy(setup, behavior_q_function)
        self.source = create_source_values(setup, state_count) if setup.settings.init else None
        self.td_errors = torch.zeros(shape, device=setup.device)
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
        for stage in (self.kernel.compute_updates, self.kernel.apply_updates):
            stage(self._batch, self._wrap_buffers(step), Rates(alpha, epsilon))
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
        assert self.source is not None
        for values in {
            self.q_function.table.values,
            self.policy.q_function.table.values,
            self.source.table.values,
        }:
            values.view(len(factor), -1).mul_(factor)
