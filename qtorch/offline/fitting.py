"""Fitting a table or a network to a fixed set of transitions, with the agents' own update rules."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.dqn.learner import DqnLearner
from qtorch.agents.dqn.loss import get_built_in_loss
from qtorch.agents.dqn.networks import QNetwork
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.config.schema import Settings
from qtorch.errors import TrainingError
from qtorch.inference.policy import create_inference_setup
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.updates import compute_step_size
from qtorch.logs.dataset import Dataset
from qtorch.offline.pessimism import PessimisticModel
from qtorch.spaces import Observations
from qtorch.types import NetworkFunction, Setup, Transition, TransitionBatch

_CQL_WEIGHT = 0.3
_TABLE_SAMPLES_PER_PAIR, _MIN_TABLE_BATCH_SIZE, _MAX_TABLE_BATCH_SIZE = 4, 256, 2**16


class UpdateLoop:
    """Runs the updates of `fit_count` fits. It reports their progress, and keeps the last one's errors."""

    def __init__(self, fit_count: int, on_progress: Callable[[int, float], None]) -> None:
        self._fit_count, self._on_progress, self._total_count = fit_count, on_progress, 0
        self.td_errors: list[tuple[int, list[float]]] = []  # update counts, with each learner's mean

    def run(self, setup: Setup, update: Callable[[Tensor, bool], Tensor | None]) -> None:
        """`update` takes the step sizes, [L, 1], and whether it must return its TD errors."""
        settings, step_count = setup.settings, setup.settings.steps or 0
        progress = torch.arange(step_count, device=setup.device)[:, None, None] / step_count
        alpha_end = torch.nan if settings.alpha_end is None else settings.alpha_end
        step_sizes = compute_step_size(
            progress.new_tensor(settings.alpha), progress.new_tensor(alpha_end), progress
        )
        self.td_errors = []
        for count, step_size in enumerate(step_sizes.repeat(1, setup.learners, 1), 1):
            is_logged = count % max(1, step_count // settings.logs) == 0 or count == step_count
            td_errors = update(step_size, is_logged)
            self._total_count += 1
            if is_logged and td_errors is not None:
                self._on_progress(self._total_count, self._total_count / (self._fit_count * step_count))
                if not td_errors.isfinite().all():
                    raise TrainingError(f"the values diverged at update {count:,}; lower --alpha")
                self.td_errors.append((count, td_errors.abs().mean(1).tolist()))


class Transitions(NamedTuple):
    """N transitions. Each tensor is [N], except continuous observations and the mask."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor
    terminated: Tensor
    next_mask: Tensor | None  # [R, A]
    next_mask_index: Tensor  # each transition's row of `next_mask`
    sample_rows: Callable[[Tensor], Tensor]  # from uniform random numbers to indices, both [L, B]

    def compute_reward_unit(self) -> float:
        rewards = self.reward.double()
        return float(rewards.std(correction=0) if rewards.min() < rewards.max() else rewards[0].abs()) or 1.0

    def sample(self, setup: Setup, batch_size: int) -> Transition:
        """Return [L, B] transitions, on the device of `setup`."""
        shape, generator = (setup.learners, batch_size), setup.dice.generator
        uniform = torch.rand(shape, generator=generator, device=setup.device, dtype=torch.float64)
        rows = self.sample_rows(uniform.cpu())
        tensors = (self.observation, self.action, self.reward, self.next_observation, self.terminated)
        observation, action, reward, next_observation, terminated = (
            x[rows].to(setup.device) for x in tensors
        )
        mask = None if self.next_mask is None else self.next_mask[self.next_mask_index[rows]].to(setup.device)
        return Transition(observation, action, reward, next_observation, terminated, terminated, mask)


def select_transitions(
    dataset: Dataset, row_sets: Sequence[np.ndarray | slice], learner_count: int
) -> Transitions:
    """`learner_count` consecutive learners sample from each of `row_sets`."""
    indices = torch.arange(len(dataset.action))
    sets = [indices[rows][dataset.is_transition[rows]] for rows in row_sets]
    rows, sizes = torch.cat(sets), torch.tensor(list(map(len, sets)))
    starts, sizes = (x.repeat_interleave(learner_count)[:, None] for x in (sizes.cumsum(0) - sizes, sizes))
    arrays = dataset.observation, dataset.action.astype(np.int64), dataset.reward.astype(np.float32)
    tensors = map(torch.from_numpy, (*arrays, dataset.next_observation, dataset.terminated))
    mask = None if (allowed := dataset.next_allowed_actions) is None else torch.from_numpy(allowed)
    return Transitions._make(
        [*tensors, mask, indices, lambda uniform: rows[starts + (uniform * sizes).long()]]
    )


def list_model_transitions(model: PessimisticModel, gamma: float) -> Transitions:
    """Return the penalized outcomes, weighted so that every allowed pair is sampled equally often."""
    counts, action_count = model.counts, model.masks.shape[1]
    pairs, is_unknown = counts.pairs[counts.outcome_pairs], counts.find_unknown_successors()
    rewards = counts.mean_rewards - model.penalties[counts.outcome_pairs]
    rewards += is_unknown * gamma * model.unknown_value
    terminated = counts.terminated | is_unknown
    next_states = np.where(terminated, 0, counts.next_states).astype(np.int64)
    weights = counts.outcome_counts / counts.table.ravel()[pairs] * model.masks.ravel()[pairs]
    totals = torch.from_numpy(weights.cumsum())
    arrays = *np.divmod(pairs, action_count), rewards.astype(np.float32), next_states, terminated
    tensors = map(torch.from_numpy, (*arrays, model.masks, next_states))
    return Transitions._make([*tensors, lambda uniform: torch.searchsorted(totals, uniform * totals[-1])])


def fit_table(factory: AgentFactory, model: PessimisticModel, loop: UpdateLoop) -> Tensor:
    """Return Q, [S, A], from the TD updates of the `table` agent."""
    state_count, transitions = len(model.masks) - 1, list_model_transitions(model, factory.settings.gamma)
    batch_size = _TABLE_SAMPLES_PER_PAIR * len(model.counts.pairs)
    settings: Settings = replace(
        factory.settings,
        num_envs=min(max(batch_size, _MIN_TABLE_BATCH_SIZE), _MAX_TABLE_BATCH_SIZE),
        centering=True,
    )
    states = Observations([[]], [0], [state_count - 1], [True])
    setup = create_inference_setup(
        replace(factory, settings=settings, observations=states), 1, torch.device("cpu")
    )
    agent, epsilon = TableAgent(setup), torch.zeros(1, 1)

    def update(alpha: Tensor, needs_errors: bool) -> Tensor:
        agent.learn(transitions.sample(setup, settings.num_envs), alpha, epsilon)
        return agent.td_errors

    loop.run(setup, update)
    return agent.q_values(torch.arange(state_count)[None])[0]


def fit_network(
    factory: AgentFactory, transitions: Transitions, loop: UpdateLoop, pessimism: Sequence[float] = (0.0,)
) -> QNetwork:
    """Run discrete CQL (Kumar et al. 2020), with one learner for each level of `pessimism`.

    Its loss pushes down the actions that the log does not take: logsumexp Q(s,·) − Q(s,a), with Q measured
    in the rewards' standard deviations.
    """
    setup = create_inference_setup(factory, len(pessimism), torch.device(factory.settings.device))
    setup, reward_unit = (
        replace(setup, backend=create_backend(setup.settings)),
        transitions.compute_reward_unit(),
    )
    weights = 2 * _CQL_WEIGHT * reward_unit**2 * setup.gamma.new_tensor(pessimism)[:, None]
    compute_td_loss = setup.loss or get_built_in_loss(setup.settings)

    def compute_conservative_loss(
        batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction
    ) -> Tensor:
        log_policy = (online(batch.observation) / reward_unit).log_softmax(-1)
        return compute_td_loss(batch, online, target) - weights * get_action_value(log_policy, batch.action)

    def update(alpha: Tensor, needs_errors: bool) -> Tensor | None:
        step = transitions.sample(setup, setup.settings.batch_size)
        batch = TransitionBatch(
            *step[:3], setup.gamma * ~step.terminated, step.next_observation, step.next_mask
        )
        return learner.update(batch, alpha, needs_errors)

    learner = DqnLearner(setup, compute_conservative_loss if any(pessimism) else None)
    loop.run(setup, update)
    return learner.online
