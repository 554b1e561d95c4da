"""Evaluating a policy on labels in an environment, which has its own indices for states and actions."""

from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from qtorch.config.schema import Overrides, Settings
from qtorch.envs.memory import add_memory
from qtorch.errors import UsageError
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.failures import FailureLog
from qtorch.evaluation.scoring import score_q_function
from qtorch.inference.export_csv import decode_states
from qtorch.inference.policy import Policy
from qtorch.logs.labels import LabelIndex
from qtorch.logs.table import Column
from qtorch.types import EnvSpec, Metrics, QFunction

EXCLUDED_VALUE = -3e38  # finite, so that an environment's own masks still take precedence


class EnvAdapter:
    """Matches the log's labels with an environment's observations and actions, by value."""

    def __init__(self, env_spec: EnvSpec, observations: Any, actions: Any, overrides: Overrides) -> None:
        """`observations` and `actions` are the spaces of a run on a log."""
        if has_memory := observations.current is not None:
            env_spec, observations = env_spec.without_memory or env_spec, observations.current
        self.env_spec, self._observations = add_memory(env_spec) if has_memory else env_spec, observations
        self._unknown_states: set[tuple] = set()
        names = [name.lower() for name in overrides.get("action_names") or env_spec.action_names]
        if len(names) not in (0, env_spec.actions.size):
            self._reject(f"it has {env_spec.actions.size} actions, and {len(names)} action names")
        if (count := len(env_spec.observations.low)) != len(observations.names):
            self._reject(f"it observes {count} values, and the log's states have {len(observations.names)}")
        for name, labels in zip(observations.names, observations.labels, strict=True):
            if labels and not LabelIndex(labels).numbers:
                self._reject(f"its observations are numbers, and {name} has labels such as {labels[0]!r}")
        values = env_spec.actions.values.reshape(env_spec.actions.size, -1).tolist()
        index, indices = LabelIndex([tuple(x) if x[1:] else x[0] for x in values]), []
        for label in map(actions.decode, range(actions.size)):
            name = label.lower() if isinstance(label, str) else None
            indices.append(names.index(name) if name in names else index.find(label))
            if indices[-1] is None:
                remedy = "; list the names of its actions in order, with --action-names" * bool(name)
                self._reject(f"it has no action {label!r}{remedy}")
        if len(set(indices)) < actions.size:
            self._reject("two of the log's actions name the same action in it")
        if has_memory and (observations.levels, indices) != (
            env_spec.observations.levels,
            [*range(len(values))],
        ):
            self._reject(
                "with --memory, it needs all the actions in order, and a Box or all the states of a Discrete"
            )
        self.action_indices = torch.tensor(indices)

    def _reject(self, cause: str) -> NoReturn:
        raise UsageError(f"--env {self.env_spec.name} does not match the log: {cause}")

    def create_q_function(self, policy: Policy, fallback_action: int) -> QFunction:
        """Return Q in the environment's indices. A state that the log lacks prefers `fallback_action`."""

        def compute_q_values(observation: Tensor) -> Tensor:
            space, values = self.env_spec.observations, observation[0].cpu().numpy()
            values = decode_states(space, values) if space.finite else values
            states, is_known = self._observations.encode_columns([Column("", x) for x in values.T])
            self._unknown_states.update(map(tuple, values[~is_known].tolist()))
            states[~is_known] = 0
            q = policy.compute_masked_q_values(torch.from_numpy(states)).clamp(min=EXCLUDED_VALUE)
            q[~is_known] = EXCLUDED_VALUE * (torch.arange(policy.actions.size) != fallback_action)
            result = torch.full((len(q), self.env_spec.actions.size), EXCLUDED_VALUE)
            return result.index_copy_(1, self.action_indices, q)[None]

        return compute_q_values

    def evaluate(
        self, policy: Policy, settings: Settings, seed: int, fallback_action: int
    ) -> tuple[Metrics, ExactEvaluator, int]:
        """Also return how many states the evaluation met that the log lacks."""
        q_function = policy.q_function if policy.memory else self.create_q_function(policy, fallback_action)
        # Eagerly: compiling the kernels would take longer than these few episodes.
        settings = replace(settings, device="cpu", backend="eager")
        scores = score_q_function(self.env_spec, settings, q_function, seed, {}, FailureLog(1))
        return *scores, len(self._unknown_states)
