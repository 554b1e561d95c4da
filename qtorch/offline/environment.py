"""Evaluating a policy on labels in an environment, which has its own indices for states and actions."""

from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Overrides, Settings
from qtorch.errors import UsageError
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.scoring import score_q_function
from qtorch.inference.policy import Policy
from qtorch.kernels.targets import mask_values
from qtorch.logs.labels import LabelIndex, LabelledActions, LabelledObservations
from qtorch.spaces import Actions, Observations
from qtorch.types import EnvSpec, Metrics, QFunction

EXCLUDED_VALUE = -3e38  # finite, so that an environment's own masks still take precedence


class EnvAdapter:
    """Matches the log's labels with an environment's observations and actions, by value."""

    def __init__(
        self,
        env_spec: EnvSpec,
        observations: Observations,
        actions: Actions,
        overrides: Overrides,
    ) -> None:
        assert isinstance(observations, LabelledObservations) and isinstance(actions, LabelledActions)
        self.env_spec, self._observations = env_spec, observations
        self._unknown_states: set[tuple] = set()
        self._action_names = overrides.get("action_names") or env_spec.action_names
        if len(self._action_names) not in (0, env_spec.actions.size):
            self._reject(
                f"it has {env_spec.actions.size} actions, and {len(self._action_names)} action names"
            )
        column_count = len(env_spec.observations.low)
        if column_count != len(observations.names):
            self._reject(
                f"its observations have {column_count} values, and the log's have {len(observations.names)}"
            )
        for name, labels in zip(observations.names, observations.labels, strict=True):
            if labels and not LabelIndex(labels).has_numbers():
                self._reject(f"its observations are numbers, and {name} has labels such as {labels[0]!r}")
        self.action_indices = torch.tensor([self._find_action(label) for label in actions.labels])
        if len(self.action_indices.unique()) < actions.size:
            self._reject("two of the log's actions name the same action in it")

    def _reject(self, cause: str) -> NoReturn:
        raise UsageError(f"--env {self.env_spec.name} does not match the log: {cause}")

    def _find_action(self, label: Any) -> int:
        actions, names = self.env_spec.actions, [name.lower() for name in self._action_names]
        if isinstance(label, str) and label.lower() in names:
            return names.index(label.lower())
        try:
            digits = np.array(label, float).ravel() - actions.starts
            if not (digits % 1).any():
                return int(np.ravel_multi_index(tuple(digits.astype(int)), actions.levels))
        except ValueError:
            pass
        remedy = "; list the names of its actions in order, with --action-names" * isinstance(label, str)
        self._reject(f"it has no action {label!r}{remedy}")

    def _decode_observations(self, observation: Tensor) -> np.ndarray:
        """From [B] or [B, D] to the environment's own values, [B, D]."""
        space, array = self.env_spec.observations, observation.cpu().numpy()
        return (
            np.stack(np.unravel_index(array, space.levels), 1) + np.array(space.low, int)
            if space.finite
            else array
        )

    def create_q_function(self, policy: Policy, fallback_action: int) -> QFunction:
        """Return Q in the environment's indices. A state that the log lacks prefers `fallback_action`."""

        def compute_q_values(observation: Tensor) -> Tensor:
            rows = self._decode_observations(observation[0]).tolist()
            encoded = list(map(self._observations.find_state, rows))
            known = [index for index, state in enumerate(encoded) if state is not None]
            self._unknown_states.update(
                tuple(row) for row, state in zip(rows, encoded, strict=True) if state is None
            )
            q = torch.full((len(rows), policy.actions.size), EXCLUDED_VALUE)
            q[:, fallback_action] = 0
            if known:
                states = torch.from_numpy(np.array([encoded[index] for index in known]))
                masks = None if policy.masks is None else policy.masks[states]
                q[known] = mask_values(policy.batch_q_values(states), masks).clamp(min=EXCLUDED_VALUE).cpu()
            result = torch.full((len(rows), self.env_spec.actions.size), EXCLUDED_VALUE)
            return result.index_copy_(1, self.action_indices, q)[None]

        return compute_q_values

    def evaluate(
        self, policy: Policy, settings: Settings, seed: int, fallback_action: int
    ) -> tuple[Metrics, ExactEvaluator, int]:
        """Also return how many states the evaluation met that the log lacks."""
        q_function = self.create_q_function(policy, fallback_action)
        # Eagerly: compiling the kernels would take longer than these few episodes.
        settings = replace(settings, device="cpu", backend="eager")
        metrics, exact_evaluator = score_q_function(
            self.env_spec, settings, q_function, seed, {}, FailureLog(1)
        )
        return metrics, exact_evaluator, len(self._unknown_states)
