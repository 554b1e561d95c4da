"""A finite Markov decision process, stored sparsely: K possible outcomes for each state and action."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.mdp.graph import compute_distances

_PROBABILITY_TOLERANCE = 1e-5


def _convert_array(name: str, values: Any, dtype: torch.dtype, shape: Sequence[int] | None = None) -> Tensor:
    """Return a copy, which the caller cannot change after it is checked. A single value fills `shape`."""
    try:
        array = torch.as_tensor(values if isinstance(values, Tensor) else np.array(values)).detach().cpu()
    except (ValueError, TypeError):
        raise UsageError(f"{name} is not a rectangular array of numbers") from None
    if shape is not None and array.ndim and array.shape != tuple(shape):
        raise UsageError(f"{name} has shape {list(array.shape)}, but needs {list(shape)}")
    stored_part = array[tuple(slice(None if stride else 1) for stride in array.stride())]  # once, if expanded
    converted = stored_part.to(dtype, copy=isinstance(values, Tensor))
    if array.is_floating_point() and not dtype.is_floating_point and (inexact := array != converted).any():
        expected = "true or false" if dtype == torch.bool else "integers"
        raise UsageError(f"{name} must contain {expected}, not {array[inexact][0].item():g}")
    return converted.expand(shape or array.shape)


def _require_all(condition: Tensor, message: str) -> None:
    """condition: [S], [S, A] or [S, A, K]."""
    if not condition.numpy().all():
        location = zip(("state", "action"), (~condition).nonzero()[0].tolist(), strict=False)
        raise UsageError(f"{message} ({', '.join(f'{name} {index}' for name, index in location)})")


class FiniteMDP:
    """Outcome k of action a in state s has `probability[s, a, k]`, and so on.

    next_state, probability, reward, terminated: [S, A, K]; a single value stands for all.
    start: a state, or the probability of each, [S].
    masks: the actions allowed, [S, A]. A masked action needs no valid outcomes.
    reward_noise: the standard deviation of normal noise on each reward, [S, A, K].
    goals: the states in which termination counts as success, [S].
    observations: the observation of each state, [S], if several states share one.
    """

    def __init__(
        self,
        next_state: Any,
        probability: Any,
        reward: Any,
        terminated: Any = False,
        start: Any = 0,
        *,
        masks: Any = None,
        reward_noise: Any = None,
        goals: Any = None,
        observations: Any = None,
    ) -> None:
        self.next_state = _convert_array("next_state", next_state, torch.int64)
        shape = self.next_state.shape
        if len(shape) != 3 or 0 in shape:
            raise UsageError(f"next_state has shape {list(shape)}, but needs [states, actions, outcomes]")
        self.states, self.actions, self.outcomes = shape
        self.probability = _convert_array("probability", probability, torch.float64, shape)
        self.reward = _convert_array("reward", reward, torch.float64, shape)
        self.terminated = _convert_array("terminated", terminated, torch.bool, shape)
        states = torch.arange(self.states)
        if np.ndim(start) == 0:
            start = states == _convert_array("start", start, torch.int64)
        self.start = _convert_array("the start distribution", start, torch.float64, shape[:1])

        def convert_optional(name: str, values: Any, dtype: torch.dtype, axis_count: int) -> Tensor | None:
            return None if values is None else _convert_array(name, values, dtype, shape[:axis_count])

        self.masks = convert_optional("masks", masks, torch.bool, 2)
        self.reward_noise = convert_optional("reward_noise", reward_noise, torch.float64, 3)
        self.goals = convert_optional("goals", goals, torch.bool, 1)
        self.observations = convert_optional("observations", observations, torch.int64, 1)
        self.allowed = torch.ones(shape[:2], dtype=torch.bool) if self.masks is None else self.masks
        self.state_observations = states if self.observations is None else self.observations
        if self.masks is not None:
            self._replace_undefined_outcomes(self.masks)
        for message, condition in self._check_outcomes().items():
            _require_all(condition, message)
        if not ((self.start >= 0).all() and abs(self.start.sum() - 1) <= _PROBABILITY_TOLERANCE):
            raise UsageError("start must be a state, or probabilities that add up to 1")
        if self.reward_noise is not None:
            is_valid = (self.reward_noise >= 0) & (self.reward_noise < torch.inf)
            _require_all(is_valid, "reward_noise is negative, NaN or infinite")
        _require_all(self.state_observations >= 0, "an observation is negative")
        if self.masks is not None:
            _require_all(self.masks.any(-1) | ~self.reachable, "no action is allowed in a non-terminal state")

    def _check_outcomes(self) -> dict[str, Tensor]:
        """Return each condition, [S, A] or [S, A, K], by the message for its violation."""
        is_state = (self.next_state >= 0) & (self.next_state < self.states)
        total = torch.from_numpy(np.einsum("sak->sa", self.probability.numpy()))
        return {
            f"a next state is not one of the {self.states} states": is_state,
            "a reward is NaN or infinite": torch.from_numpy(np.isfinite(self.reward.numpy())),
            "a probability is negative or NaN": self.probability >= 0,
            "the probabilities do not add up to 1": total.sub_(1).abs_() < _PROBABILITY_TOLERANCE,
        }

    def _replace_undefined_outcomes(self, masks: Tensor) -> None:
        """A masked action without valid outcomes becomes a self-loop, so that every row can be sampled."""
        checks = [check.reshape(*masks.shape, -1) for check in self._check_outcomes().values()]
        keep = masks[..., None] | torch.cat(checks, -1).all(-1, keepdim=True)
        if not keep.all():
            self.next_state = self.next_state.where(keep, torch.arange(self.states)[:, None, None])
            self.probability = self.probability.where(keep, 1 / self.outcomes)
            self.reward = self.reward.where(keep, 0)

    @classmethod
    def from_dense(
        cls, transitions: Any, rewards: Any, start: Any = 0, terminal: Any = False, **options: Any
    ) -> "FiniteMDP":
        """transitions: [S, A, S]; rewards: [S, A] or [S, A, S]; terminal: the terminal states, [S]."""
        probability = _convert_array("transitions", transitions, torch.float64)
        if probability.ndim != 3 or probability.shape[0] != probability.shape[2] or 0 in probability.shape:
            raise UsageError(f"transitions has shape {list(probability.shape)}, but needs [S, A, S]")
        is_terminal = _convert_array("terminal", terminal, torch.bool, probability.shape[:1])
        # The rows of terminal states and masked actions are never sampled, so they may be empty.
        masks = True if options.get("masks") is None else options["masks"]
        is_unused = is_terminal[:, None] | ~_convert_array("masks", masks, torch.bool, probability.shape[:2])
        probability = torch.where(is_unused[..., None], torch.eye(len(is_terminal))[:, None], probability)
        next_state = probability.abs().topk(max(1, int((probability != 0).sum(-1).max()))).indices
        reward_shape = probability.shape[: max(2, np.ndim(rewards))]
        reward = _convert_array("rewards", rewards, torch.float64, reward_shape)
        reward = torch.atleast_3d(reward).expand_as(probability)
        outcomes = (probability.gather(2, next_state), reward.gather(2, next_state), is_terminal[next_state])
        return cls(next_state, *outcomes, start, **options)

    @classmethod
    def from_table(cls, table: Mapping[int, Any], start: Any = 0, **options: Any) -> "FiniteMDP":
        """From Gymnasium's form: table[s][a] lists (probability, next state, reward, terminated)."""
        try:
            rows = [
                table[state][action] or [(0, state, 0, False)]
                for state in range(len(table))
                for action in range(len(table[0]))
            ]
            width = max(map(len, rows))
            padded = [[*row, *[(0, *row[-1][1:])] * (width - len(row))] for row in rows]
            outcomes = np.array(padded, float).reshape(len(table), len(table[0]), width, 4)
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                "table[state][action] must be a list of (probability, next_state, reward, terminated) "
                "for every state and action, both indexed from 0"
            ) from None
        probability, next_state, reward, terminated = torch.from_numpy(outcomes).unbind(-1)
        return cls(next_state, probability, reward, terminated, start, **options)

    def get_arrays(self) -> dict[str, Tensor]:
        """Return the constructor arguments that reproduce this MDP."""
        names = ["next_state", "probability", "reward", "terminated", "start"]
        names += ["masks", "reward_noise", "goals", "observations"]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @cached_property
    def observed_masks(self) -> Tensor | None:
        """The masks by observation, for a policy that cannot distinguish aliased states.

        An observation allows the actions that all of its reachable states allow. If there is no such
        action, it allows those that any of them allows; with no reachable state, it allows all.
        """
        if self.masks is None or self.observations is None:
            return self.masks
        observations, masks = self.observations[self.reachable], self.masks[self.reachable]
        zeros = torch.zeros(int(self.observations.max()) + 1, self.actions, dtype=torch.int64)
        allowed_by_all = zeros.index_add(0, observations, (~masks).long()) == 0
        allowed_by_any = zeros.index_add(0, observations, masks.long()) > 0
        return allowed_by_all.where(allowed_by_all.any(1, keepdim=True), allowed_by_any)

    @cached_property
    def reachable(self) -> Tensor:
        """The states in which an agent can have to act, [S]."""
        continues = (self.probability > 0) & ~self.terminated & self.allowed[..., None]
        successors = self.next_state.where(continues, torch.arange(self.states)[:, None, None])
        distances = compute_distances(successors.flatten(1).numpy(), np.flatnonzero(self.start.numpy()))
        return torch.from_numpy(distances >= 0)
