"""One learner's greedy policy, on Gymnasium's own observations and actions."""

from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.envs.seen_states import SeenStates
from qtorch.envs.wrappers import load_statistics
from qtorch.errors import UsageError
from qtorch.inference.prediction import read_states
from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.exploration import select_greedy_action
from qtorch.spaces import Actions, Observations
from qtorch.spaces.memory import Memory
from qtorch.types import QFunction, Setup, StateDict


class Policy:
    """A Q-function with the spaces and the masks. Of equally good actions, it selects the first."""

    def __init__(
        self,
        q_function: QFunction,
        observations: Observations,
        actions: Actions,
        masks: Tensor | None,
        device: torch.device,
        wrapper_state: StateDict | None = None,
    ) -> None:
        self.q_function, self.device = q_function, device
        self.observations, self.actions = observations, actions
        self.masks = None if masks is None else masks.to(device)  # [S, A]
        self._cached_actions: dict[int, int] = {}
        self.wrapper_state = wrapper_state or {}  # each [1, ...]
        self.seen_states = None if observations.source is None else SeenStates(observations)
        if self.seen_states is not None:
            self.seen_states.load(self.wrapper_state, frozen=True)
        self.memory = None if observations.current is None else Memory(observations.current, actions.size)
        self.reset()

    def reset(self) -> None:
        """Start an episode. It matters only after `--memory`."""
        self._summary, self._action = torch.zeros(len(self.observations.low)), -1

    def _encode(self, observation: Any) -> int | np.ndarray:
        if self.memory is not None and (space := self.observations.current):
            encoded = torch.as_tensor(space.encode(observation, strict=False))
            return self.memory.advance(self._summary, torch.tensor(self._action), encoded).numpy()
        if self.seen_states is None:
            return self.observations.encode(observation, strict=False)
        return self.seen_states.get_index(self.seen_states.source.encode_key(observation, strict=False))

    def has_row(self, observation: Any) -> bool:
        """Return False if a table with `max_states` gave `observation` no row of its own in training."""
        return self.seen_states is None or self._encode(observation) != 0

    def restore_wrappers(self, env: gymnasium.Env) -> gymnasium.Env:
        """Give the normalizing wrappers of `env` their statistics from training, frozen. Return `env`."""
        load_statistics(env, {name: x[0].numpy() for name, x in self.wrapper_state.items()}, frozen=True)
        return env

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the action for `env.step`, among those in `action_mask`."""
        encoded = self._encode(observation)
        if action_mask is not None or not isinstance(encoded, int):
            self._action = self._select_action(encoded, action_mask)
            self._summary = torch.as_tensor(encoded)
            return self.actions.decode(self._action)
        if encoded not in self._cached_actions:
            self._cached_actions[encoded] = self._select_action(encoded, None)
        return self.actions.decode(self._cached_actions[encoded])

    def _select_action(self, encoded: int | np.ndarray, action_mask: Any) -> int:
        mask = None if action_mask is None else torch.tensor(self.actions.flatten_mask(action_mask))
        if mask is not None and not mask.any():
            raise UsageError("action_mask must allow at least one action")
        return int(self.select_actions(self._compute_q_values(encoded), encoded, mask))

    def select_actions(self, q: Tensor, encoded: Any, mask: Tensor | None) -> Tensor:
        """From q and mask, [..., A], to indices, [...]. The masks from training apply if they leave any."""
        mask = None if mask is None else mask.to(self.device)
        if self.masks is None:
            return select_greedy_action(q, mask)
        known = self.masks[encoded]
        allowed = known if mask is None else mask & (known | ~(known & mask).any(-1, keepdim=True))
        return select_greedy_action(q, allowed)

    def predict(self, table: Any) -> np.ndarray:
        """Return an action for each row of a DataFrame, a dictionary of arrays or a file."""
        if self.memory is not None:
            raise UsageError("a policy with --memory needs whole episodes; call it on each observation")
        encoded, masks = read_states(table, self.observations, self.actions, self.seen_states)
        indices = self.select_actions(self.batch_q_values(encoded), encoded, masks).cpu().numpy()
        labels = list(map(self.actions.decode, range(self.actions.size)))
        has_objects = any(isinstance(label, str | tuple) for label in labels)
        return (np.fromiter(labels, object) if has_objects else np.array(labels))[indices]

    def _compute_q_values(self, encoded: int | np.ndarray) -> Tensor:
        with torch.no_grad():
            return self.q_function(torch.from_numpy(np.asarray(encoded)[None, None]).to(self.device))[0, 0]

    def q_values(self, observation: Any) -> Tensor:
        """Return [A]."""
        return self._compute_q_values(self._encode(observation))

    @torch.no_grad()
    def quantiles(self, observation: Any) -> Tensor:
        """Return the quantiles of each action's discounted return, [A, K], in ascending order."""
        inputs = torch.as_tensor(self._encode(observation), device=self.device)[None, None]
        if (
            not hasattr(self.q_function, "quantiles")
            or (values := self.q_function.quantiles(inputs)).shape[-1] == 1
        ):
            raise UsageError("quantiles() needs a network that was trained with --loss quantile")
        return values[0, 0].sort().values

    def q_table(self) -> Tensor:
        """Return [S, A], for a finite observation space and any agent."""
        if not self.observations.finite:
            raise UsageError("q_table() needs a finite observation space; use q_values(observation)")
        return self.batch_q_values(torch.arange(self.observations.size))

    def batch_q_values(self, encoded: Tensor) -> Tensor:
        """Map encoded observations, [B] or [B, D], to [B, A]."""
        return tabulate_q_function(self.q_function, encoded.to(self.device), 1)[0]


@torch.no_grad()
def tabulate_q_function(
    q_function: QFunction, observations: Tensor, learner_count: int, learners: Tensor | None = None
) -> Tensor:
    """Return Q for `observations`, [B] or [B, D], as [L, B, A], or only for the indices in `learners`."""
    learners = (torch.arange(learner_count) if learners is None else learners).to(observations.device)
    if isinstance(q_function, TabularQFunction):  # it can skip the other learners
        return q_function.read_rows(learners[:, None], observations[None])
    batches = observations.split(max(1, 2**16 // learner_count))
    return torch.cat(
        [q_function(batch.expand(learner_count, *batch.shape).contiguous())[learners] for batch in batches], 1
    )


def create_inference_setup(factory: AgentFactory, learner_count: int, device: torch.device) -> Setup:
    factory = replace(factory, settings=replace(factory.settings, seeds=learner_count, device=str(device)))
    return factory.create_setup(
        torch.full((learner_count, 1), factory.settings.gamma, device=device), EagerBackend(device)
    )


def create_q_function(factory: AgentFactory, weights: StateDict) -> QFunction:
    """weights: each [L, ...], on the device to compute on. They may be kept without a copy."""
    example = next(iter(weights.values()))
    return factory.definition.build_q_function(
        create_inference_setup(factory, len(example), example.device), weights
    )


def create_policy(
    factory: AgentFactory, weights: StateDict, masks: Tensor | None, wrapper_state: StateDict | None = None
) -> Policy:
    """weights and wrapper_state: one learner's, each [1, ...]."""
    device = next(iter(weights.values())).device
    q_function = create_q_function(factory, weights)
    return Policy(q_function, factory.observations, factory.actions, masks, device, wrapper_state)
