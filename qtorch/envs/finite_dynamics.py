"""Sampling from a FiniteMDP."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qtorch.envs.tensor_env import TensorEnv
from qtorch.kernels.primitives import Static, Value, gather, to_index
from qtorch.kernels.random import SAMPLE_RANGE, sample_bits, sample_categorical, sample_normal
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvRequest, EnvSpec


class FiniteDynamics(NamedTuple):
    """Outcome k of action a in state s is at the flat index (s·A + a)·K + k."""

    successors: Tensor  # 2·next_state + terminated, so that one read gives both
    rewards: Tensor
    reward_noise: Tensor | None
    outcome_cdf: Tensor
    outcome_count: Static
    outcome_search_depth: Static
    action_count: Static
    starts: Tensor
    start_cdf: Tensor
    start_count: int
    has_single_start: bool
    start_search_depth: Static
    observations: Tensor | None

    def sample_start(self, counter: Value) -> Value:
        bits = counter & 0 if self.has_single_start else sample_bits(counter, 0)
        index = sample_categorical(self.start_cdf, 0, self.start_count, self.start_search_depth, bits)
        return to_index(gather(self.starts, index))

    def step(self, state: Value, action: Value, counter: Value) -> tuple[Value, Value, Value]:
        first = (state * self.action_count + action) * self.outcome_count
        bits = sample_bits(counter, 1)
        outcome = first + sample_categorical(
            self.outcome_cdf, first, self.outcome_count, self.outcome_search_depth, bits
        )
        reward, successor = gather(self.rewards, outcome), to_index(gather(self.successors, outcome))
        if self.reward_noise is not None:
            reward = reward + gather(self.reward_noise, outcome) * sample_normal(counter, 2)
        return successor >> 1, reward, (successor & 1) == 1

    def observe(self, state: Value) -> Value:
        if self.observations is not None:
            return gather(self.observations, state)
        return state


def _compute_cdf(probabilities: Tensor, relevant: Tensor) -> tuple[Tensor, int]:
    """Return the CDF along the last axis and its search depth; 0 if the `relevant` rows are all uniform."""
    count = probabilities.shape[-1]
    if bool(((probabilities[relevant] * count - 1).abs() < 1e-9).all()):
        return torch.zeros(0), 0
    totals = probabilities.cumsum(-1)
    return (totals / totals[..., -1:] * SAMPLE_RANGE).round(), (count - 1).bit_length()


def create_finite_dynamics(mdp: FiniteMDP, device: torch.device) -> FiniteDynamics:
    def flatten(array: Tensor, dtype: torch.dtype) -> Tensor:
        return array.to(dtype).contiguous().view(-1).to(device)

    stochastic = torch.zeros(mdp.states, mdp.actions, dtype=torch.bool)
    for array in (mdp.next_state, mdp.reward, mdp.terminated, mdp.reward_noise):
        if array is not None:
            stochastic |= (array != array[..., :1]).any(-1)
    outcome_cdf, outcome_search_depth = _compute_cdf(mdp.probability, stochastic)
    starts = mdp.start.nonzero()[:, 0]
    start_cdf, start_search_depth = _compute_cdf(mdp.start[starts], torch.tensor(True))
    return FiniteDynamics(
        flatten(2 * mdp.next_state + mdp.terminated, torch.int32),
        flatten(mdp.reward, torch.float32),
        None if mdp.reward_noise is None else flatten(mdp.reward_noise, torch.float32),
        flatten(outcome_cdf, torch.int32),
        mdp.outcomes,
        outcome_search_depth,
        mdp.actions,
        flatten(starts, torch.int32),
        flatten(start_cdf, torch.int32),
        len(starts),
        len(starts) == 1,
        start_search_depth,
        None if mdp.observations is None else flatten(mdp.observations, torch.int64),
    )


def create_finite_spec(mdp: FiniteMDP, **metadata: Any) -> EnvSpec:
    """`metadata` has fields of EnvSpec; the spaces default to plain indices."""
    dynamics: dict[torch.device, FiniteDynamics] = {}

    def build(request: EnvRequest) -> TensorEnv:
        if request.device not in dynamics:
            dynamics[request.device] = create_finite_dynamics(mdp, request.device)
        return TensorEnv(dynamics[request.device], fields["observations"], mdp.actions, request, mdp)

    observation_count = int(mdp.state_observations.max()) + 1
    fields: dict[str, Any] = {
        "name": "FiniteMDP",
        "family": "mdp",
        "time_limit": None,
        "observations": Observations([[]], [0], [observation_count - 1], [True]),
        "actions": Actions([0], [mdp.actions], []),
    } | metadata
    goals = None
    if mdp.goals is not None:
        goals = torch.isin(torch.arange(observation_count), mdp.state_observations[mdp.goals])
    return EnvSpec(build=build, mdp=mdp, goals=goals, **fields)
