"""Fitting a table or a network to a fixed set of transitions, with the agents' own update rules."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.dqn.learner import DqnLearner
from qtorch.agents.dqn.loss import get_built_in_loss
from qtorch.agents.dqn.networks import QNetwork
from qtorch.agents.factory import AgentFactory
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.config.schema import Settings
from qtorch.inference.policy import create_inference_setup
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.updates import compute_step_size
from qtorch.logs.dataset import Dataset
from qtorch.offline.pessimism import PessimisticModel
from qtorch.spaces import Observations
from qtorch.types import NetworkFunction, Setup, Transition, TransitionBatch

type UpdateCallback = Callable[[Tensor], None]  # receives the TD errors of each update, [L, B]
_CQL_WEIGHT = 0.3
_TABLE_SAMPLES_PER_PAIR, _MIN_TABLE_BATCH_SIZE, _MAX_TABLE_BATCH_SIZE = 4, 256, 2**16


class Transitions(NamedTuple):
    """N transitions. Each tensor is [N], except continuous observations and the mask."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    next_mask: Tensor | None = None  # [R, A]
    next_mask_index: Tensor | None = None  # each transition's row of `next_mask`
    cumulative_weights: Tensor | None = None  # for sampling, [L, N]; None for uniform

    def sample(self, setup: Setup, batch_size: int) -> Transition:
        """Return [L, B] transitions, on the device of `setup`."""
        shape, generator = (setup.learners, batch_size), setup.dice.generator
        uniform = torch.rand(shape, generator=generator, device=setup.device, dtype=torch.float64).cpu()
        if (weights := self.cumulative_weights) is None:
            rows = (uniform * len(self.action)).long()
        else:
            rows = torch.searchsorted(weights, uniform * weights[:, -1:])
        tensors = (self.observation, self.action, self.reward, self.next_observation, self.terminated)
        observation, action, reward, next_observation, terminated = (
            x[rows].to(setup.device) for x in tensors
        )
        mask = None
        if self.next_mask is not None and self.next_mask_index is not None:
            mask = self.next_mask[self.next_mask_index[rows]].to(setup.device)
        return Transition(observation, action, reward, next_observation, terminated, terminated, mask)


def select_transitions(dataset: Dataset, rows: np.ndarray) -> Transitions:
    """rows: a mask or indices."""
    arrays = (
        dataset.observation,
        dataset.action,
        dataset.reward,
        dataset.next_observation,
        dataset.terminated,
    )
    observation, action, reward, next_observation, terminated = (torch.from_numpy(x[rows]) for x in arrays)
    return Transitions(observation, action.long(), reward.float(), next_observation, terminated)


def list_model_transitions(model: PessimisticModel, gamma: float) -> Transitions:
    """Return the penalized outcomes, weighted so that every allowed pair is sampled equally often."""
    counts, action_count = model.counts, model.masks.shape[1]
    pairs = counts.pairs[counts.outcome_pairs]
    is_unknown = ~counts.terminated & ~counts.table.any(1)[counts.next_states]
    rewards = counts.mean_rewards - model.penalties[counts.outcome_pairs]
    rewards += is_unknown * gamma * model.unknown_value
    terminated = counts.terminated | is_unknown
    next_states = torch.from_numpy(np.where(terminated, 0, counts.next_states)).long()
    weights = counts.outcome_counts / counts.table.ravel()[pairs] * model.masks.ravel()[pairs]
    return Transitions(
        torch.from_numpy(pairs // action_count), torch.from_numpy(pairs % action_count),
        torch.from_numpy(rewards).float(), next_states, torch.from_numpy(terminated),
        torch.from_numpy(model.masks), next_states, torch.from_numpy(weights.cumsum())[None],
    )  # fmt: skip


def _list_step_sizes(setup: Setup) -> Tensor:
    """Return [steps, L, 1]."""
    settings, count = setup.settings, setup.settings.steps or 0
    progress = torch.arange(count, device=setup.device)[:, None, None].expand(-1, setup.learners, 1) / count
    alpha_end = torch.nan if settings.alpha_end is None else settings.alpha_end
    return compute_step_size(progress.new_tensor(settings.alpha), progress.new_tensor(alpha_end), progress)


def _create_setup(factory: AgentFactory, learner_count: int = 1) -> Setup:
    return create_inference_setup(factory, learner_count, torch.device(factory.settings.device))


def fit_table(factory: AgentFactory, model: PessimisticModel, on_update: UpdateCallback) -> Tensor:
    """Return Q, [S, A], from the TD updates of the `table` agent."""
    state_count, transitions = len(model.masks) - 1, list_model_transitions(model, factory.settings.gamma)
    batch_size = _TABLE_SAMPLES_PER_PAIR * len(model.counts.pairs)
    settings: Settings = replace(
        factory.settings,
        num_envs=min(max(batch_size, _MIN_TABLE_BATCH_SIZE), _MAX_TABLE_BATCH_SIZE),
        centering=True,
    )
    states = Observations([[]], [0], [state_count - 1], [True])
    setup = _create_setup(replace(factory, settings=settings, observations=states))
    agent, epsilon = TableAgent(setup), torch.zeros(1, 1)
    for alpha in _list_step_sizes(setup):
        agent.learn(transitions.sample(setup, settings.num_envs), alpha, epsilon)
        on_update(agent.td_errors)
    return agent.q_values(torch.arange(state_count)[None])[0]


def fit_network(
    factory: AgentFactory, transitions: Transitions, on_update: UpdateCallback, pessimism: float = 0.0
) -> QNetwork:
    """Run Double DQN updates, with one learner for each row of `transitions.cumulative_weights`.

    With `pessimism`, this is discrete CQL (Kumar et al. 2020), whose loss pushes down the actions that the
    log does not take: logsumexp Q(s,·) − Q(s,a). Q is measured in the rewards' standard deviations.
    """
    weights, rewards = transitions.cumulative_weights, transitions.reward.double()
    setup = _create_setup(factory, 1 if weights is None else len(weights))
    setup = replace(setup, backend=create_backend(setup.settings))
    reward_unit = (
        float(rewards.std(correction=0) if rewards.min() < rewards.max() else rewards[0].abs()) or 1.0
    )

    td_loss = setup.loss or get_built_in_loss(setup.settings)

    def compute_conservative_loss(
        batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction
    ) -> Tensor:
        log_policy = (online(batch.observation) / reward_unit).log_softmax(-1)
        penalty = -2 * pessimism * _CQL_WEIGHT * reward_unit**2 * get_action_value(log_policy, batch.action)
        return td_loss(batch, online, target) + penalty

    learner = DqnLearner(setup, compute_conservative_loss if pessimism else None)
    for step_size in _list_step_sizes(setup):
        step = transitions.sample(setup, setup.settings.batch_size)
        discount = setup.gamma * ~step.terminated
        batch = TransitionBatch(*step[:3], discount, step.next_observation, step.next_mask)
        on_update(learner.update(batch, step_size, needs_errors=True))  # type: ignore[arg-type]
    return learner.online
