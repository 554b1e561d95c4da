"""Fitted Q evaluation (Le et al. 2019) on held-out rows, with a bootstrap ensemble for the interval."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.factory import AgentFactory
from qtorch.inference.policy import tabulate_q_function
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.random import derive_seed
from qtorch.logs.dataset import Dataset
from qtorch.offline.defaults import compute_effective_horizon
from qtorch.offline.estimates import Estimate, Interval, find_episodes
from qtorch.offline.fitting import Transitions, UpdateCallback, fit_network, select_transitions
from qtorch.types import QFunction

_REPLICATE_COUNT = 4  # for each of the two policies
_PREDICTION_QUANTILE = 3.18  # Student's t at 97.5%, with 3 degrees of freedom
_NEIGHBOR_COUNT = 20


def count_updates(gamma: float) -> int:
    """The target network follows every update, so each one propagates the values by at most one step."""
    return min(max(round(20 * compute_effective_horizon(gamma)), 500), 5000)


def _find_neighbor_actions(transitions: Transitions, queries: Tensor) -> Tensor:
    """Return the actions of the logged states nearest to `queries`, nearest first: [B, neighbors]."""
    mean, deviation = transitions.observation.mean(0), transitions.observation.std(0)
    scale = deviation.where(deviation > 0, 1)
    states, count = (transitions.observation - mean) / scale, min(_NEIGHBOR_COUNT, len(transitions.action))
    neighbors = [
        torch.cdist((chunk - mean) / scale, states).topk(count, largest=False).indices
        for chunk in queries.split(256)
    ]
    return transitions.action[torch.cat(neighbors)]


def estimate_by_fitting(
    factory: AgentFactory, dataset: Dataset, rows: np.ndarray, groups: np.ndarray, q_function: QFunction,
    on_update: UpdateCallback,
) -> Estimate:  # fmt: skip
    """rows: the indices of held-out transitions; groups: the units that the bootstrap resamples, [N]."""
    settings, transitions = factory.settings, select_transitions(dataset, rows)

    def compute_q_values(function: QFunction, observations: Tensor, learner_count: int = 1) -> Tensor:
        return tabulate_q_function(function, observations.to(settings.device), learner_count).cpu()

    starts: Tensor | slice = slice(None)
    if is_episodic := find_episodes(dataset) is not None and dataset.is_episode_start is not None:
        starts = torch.from_numpy(dataset.is_episode_start[rows])
    start_states = transitions.observation[starts]
    # The logged behavior acts as the nearest logged state does, which is normally the successor's own row.
    neighbor_actions = _find_neighbor_actions(transitions, transitions.next_observation)
    next_actions = select_greedy_action(compute_q_values(q_function, transitions.next_observation)[0])
    start_actions = select_greedy_action(compute_q_values(q_function, start_states)[0])

    # Fitting converges slowly toward the level that all values share, so the networks learn only the
    # difference from the constant Q whose mean TD error is 0.
    decay = 1 - settings.gamma * ~transitions.terminated
    level = float(transitions.reward.mean() / decay.mean().clamp(min=1 / compute_effective_horizon(1)))
    transitions = transitions._replace(reward=transitions.reward - level * decay)

    # A Bayesian bootstrap. The first replicates read the first copy of the rows, which has the policy's a′.
    group_indices = np.unique(groups[rows], return_inverse=True)[1]
    generator = np.random.default_rng(derive_seed(settings.seed, 8))
    weights = generator.exponential(size=(_REPLICATE_COUNT, group_indices.max() + 1))[:, group_indices]
    both = Transitions._make(x if x is None else torch.cat([x, x]) for x in transitions)._replace(
        next_mask=torch.eye(factory.actions.size, dtype=torch.bool),
        next_mask_index=torch.cat([next_actions, neighbor_actions[:, 0]]),
        cumulative_weights=torch.block_diag(*[torch.from_numpy(weights)] * 2).cumsum(1),
    )
    settings = replace(settings, steps=count_updates(settings.gamma), batch_size=64, target_every=1)
    ensemble = fit_network(replace(factory, settings=settings), both, on_update)

    q = level + compute_q_values(ensemble, start_states, 2 * _REPLICATE_COUNT).double()
    start_weights, intervals = torch.from_numpy(weights)[:, starts], []
    for replicates, actions in zip(q.chunk(2), (start_actions, transitions.action[starts]), strict=True):
        values = (replicates[:, torch.arange(len(actions)), actions] * start_weights).sum(
            1
        ) / start_weights.sum(1)
        intervals.append(
            Interval.from_variance(float(values.mean()), float(values.var()), _PREDICTION_QUANTILE)
        )
    origin = "an episode's first state" if is_episodic else "the logged states"
    support = float((neighbor_actions == next_actions[:, None]).any(1).float().mean())
    quantity = f"discounted return (gamma {settings.gamma:g}) from {origin}"
    return Estimate(quantity, intervals[0], intervals[1], support)
