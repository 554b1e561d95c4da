"""One learner's greedy policy, on Gymnasium's own observations and actions."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from qtorch.agents.definition import AgentFactory
from qtorch.agents.dqn.layers import RMS_EPSILON, Mlp
from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.envs.memory import Memory
from qtorch.envs.wrappers import SeenStates, load_statistics
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.targets import mask_values
from qtorch.logs.cells import CellParser
from qtorch.logs.column_roles import find_columns
from qtorch.logs.labels import LabelIndex, LabelledObservations, convert_to_labels
from qtorch.logs.table import Column, convert_cell, open_table
from qtorch.types import QFunction, Setup, StateDict

_MAX_SUMMARY_SIZE = 2**28  # float32 values


class Policy:
    """A Q-function with the spaces and the masks. Of equally good actions, it selects the first."""

    def __init__(
        self, factory: AgentFactory, weights: StateDict, masks: Tensor | None, wrapper_state: Any = None
    ) -> None:
        """weights and wrapper_state: one learner's tensors, each [1, ...]."""
        self.q_function = create_q_function(factory, weights)
        self.device = next(iter(weights.values())).device
        self.observations, self.actions = factory.observations, factory.actions
        self.raw_space = self.observations.current or self.observations.source or self.observations
        self.masks = None if masks is None else masks.to(self.device)  # [S, A]
        self._columns = factory.settings.columns or {}
        self._cached_actions: dict[int, int] = {}
        network: Any = self.q_function
        is_mlp = isinstance(getattr(network, "body", None), Mlp) and self.device.type == "cpu"
        is_dense = is_mlp and network.preprocessor.is_elementwise and 0 in self.observations.levels
        self._score_actions = _NumpyMlp(network) if is_dense else self._compute_q_values
        self.wrapper_state: StateDict = wrapper_state or {}
        self.seen_states = None if self.observations.source is None else SeenStates(self.observations)
        if self.seen_states is not None:
            self.seen_states.load(self.wrapper_state, frozen=True)
        self.memory = Memory(self.raw_space, self.actions.size) if self.observations.current else None
        self.reset()

    def reset(self) -> None:
        """Start an episode. It matters only after `--memory`."""
        self._summary: Any = np.zeros(len(self.observations.low), np.float32)
        self._action = -1

    def _encode(self, observation: Any, player: int | None = None) -> int | np.ndarray:
        observation = self.observations.add_player(observation, player)
        if self.memory is not None:
            inputs = self._summary, self._action, self.raw_space.encode(observation, strict=False)
            return self.memory.advance(*map(torch.as_tensor, inputs)).numpy()
        if self.seen_states is None:
            return self.observations.encode(observation, strict=False)
        return self.seen_states.get_index(self.raw_space.encode_key(observation, strict=False))

    def has_row(self, observation: Any, player: int | None = None) -> bool:
        """Return False if a table with `max_states` gave `observation` no row of its own in training."""
        return self.seen_states is None or self._encode(observation, player) != 0

    def restore_wrappers(self, env: gymnasium.Env) -> gymnasium.Env:
        """Give the normalizing wrappers of `env` their statistics from training, frozen. Return `env`."""
        load_statistics(env, {name: x[0].numpy() for name, x in self.wrapper_state.items()}, frozen=True)
        return env

    def __call__(self, observation: Any, action_mask: Any = None, player: int | None = None) -> Any:
        """Return the action for `env.step`, among those in `action_mask`. Some games need `player`."""
        if isinstance(observation, dict) and ["action_mask"] not in self.observations.paths:
            action_mask = observation.get("action_mask") if action_mask is None else action_mask  # PettingZoo
        encoded = self._encode(observation, player)
        key = encoded if action_mask is None and isinstance(encoded, int) else None
        if key in self._cached_actions:
            return self.actions.decode(self._cached_actions[key])
        mask = None if action_mask is None else torch.tensor(self.actions.flatten_mask(action_mask))
        if mask is not None and not mask.any():
            raise UsageError("action_mask must allow at least one action")
        scores, is_free = self._score_actions(encoded), mask is None and self.masks is None
        action = scores.argmax() if is_free else self.select_actions(torch.as_tensor(scores), encoded, mask)
        self._summary, self._action = encoded, int(action)
        if key is not None:
            self._cached_actions[key] = self._action
        return self.actions.decode(self._action)

    def select_actions(self, q: Tensor, encoded: Any, mask: Tensor | None) -> Tensor:
        """From q and mask, [..., A], to indices, [...]. The masks from training apply if they leave any."""
        mask = None if mask is None else mask.to(self.device)
        if self.masks is not None:
            known = self.masks[encoded]
            mask = known if mask is None else mask & (known | ~(known & mask).any(-1, keepdim=True))
        return select_greedy_action(q, mask)

    def predict(self, table: Any) -> np.ndarray:
        """Return an action for each row of a DataFrame, a dictionary of arrays or a file."""
        table, names = open_table(table, self.list_state_columns()), defaultdict[str, list](list)
        for name in self.list_state_columns():
            is_vector = name not in getattr(self.raw_space, "names", ())
            if not (found := find_columns(name, table.column_names, is_vector)):
                raise UsageError(f"{table.name} lacks the state's column {name!r}")
            names["state"] += found
        for role in ("allowed_actions", *("episode", "step", "action") * bool(self.memory)):
            for name in ("+".join(self._columns.get(role, [role])), role):
                names[role] = names[role] or find_columns(name, table.column_names, role == "action")
        cells = table.read_columns([name for each in names.values() for name in each])
        columns = {role: [cells[name] for name in each] for role, each in names.items()}
        if not (row_count := len(columns["state"][0].values)):
            raise UsageError(f"{table.name} has no rows")
        parser, masks = CellParser(table, np.arange(row_count)), None
        for column in columns["allowed_actions"]:
            masks = torch.from_numpy(parser.parse_action_masks(column, self.actions))
        encoded = self._encode_states(parser, columns["state"])
        labels = list(map(self.actions.decode, range(self.actions.size)))
        if self.memory is not None:
            encoded = _summarize_table(self.memory, encoded, parser, columns, labels)
        indices = self.select_actions(self.batch_q_values(encoded), encoded, masks).cpu().numpy()
        has_objects = any(isinstance(label, str | tuple) for label in labels)
        return (np.fromiter(labels, object) if has_objects else np.array(labels))[indices]

    def list_state_columns(self) -> list[str]:
        """Return the names of a log's state columns or of a Dict's entries, or else `state`."""
        if isinstance(space := self.raw_space, LabelledObservations):
            return list(dict.fromkeys(re.sub(r"\[\d+\]$", "", name) for name in space.names))
        return list(dict.fromkeys(x[0] if x and isinstance(x[0], str) else "state" for x in space.paths))

    def _encode_states(self, parser: CellParser, columns: list[Column]) -> Tensor:
        """Return [B] or [B, D]."""
        space = self.raw_space
        columns = parser.parse_components(columns, getattr(space, "labels", [None] * len(space.low)))
        if isinstance(space, LabelledObservations):
            encoded, is_known = map(torch.from_numpy, space.encode_columns(columns))
        else:
            values = np.stack([np.where(x.labels is None, x.values, np.nan) for x in columns], 1)
            encoded, is_known = space.encode_batch(torch.from_numpy(values))
            if self.seen_states is not None and is_known.all():
                keys = (values + 0).astype(space.key_dtype)  # −0.0 + 0 is 0.0
                encoded = torch.tensor([self.seen_states.get_index(key.tobytes()) for key in keys])
        if rows := (~is_known).nonzero()[:, 0].tolist():
            state = ", ".join(f"{column.name}={column.get_cell(rows[0])!r}" for column in columns)
            raise UsageError(
                f"{parser.table.locate_row(rows[0])}: unknown state {state:.200}; correct or remove the rows "
                f"whose state, label or missing value did not occur in training ({len(rows):,} in all)"
            )
        return encoded if encoded.is_floating_point() else encoded.long()

    @torch.no_grad()
    def _compute_q_values(self, encoded: Any) -> Tensor:
        return self.q_function(torch.from_numpy(np.asarray(encoded)[None, None]).to(self.device))[0, 0]

    def q_values(self, observation: Any, player: int | None = None) -> Tensor:
        """Return [A]."""
        return self._compute_q_values(self._encode(observation, player))

    @torch.no_grad()
    def quantiles(self, observation: Any, player: int | None = None) -> Tensor:
        """Return the quantiles of each action's discounted return, [A, K], in ascending order."""
        inputs = torch.as_tensor(self._encode(observation, player), device=self.device)[None, None]
        compute = getattr(self.q_function, "quantiles", None)
        if compute is None or (values := compute(inputs)).shape[-1] == 1:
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

    def compute_masked_q_values(self, encoded: Tensor) -> Tensor:
        """Like `batch_q_values`, on the CPU, with −inf for the actions that were masked in training."""
        masks = None if self.masks is None else self.masks[encoded]
        return mask_values(self.batch_q_values(encoded).float(), masks).cpu()


def summarize_episodes(memory: Memory, states: Tensor, actions: Tensor, is_start: np.ndarray) -> Tensor:
    """Return the summary in each of N rows, [N, M]. The rows of an episode are consecutive and in order."""
    shape, is_last = (len(states), len(memory.observations.low)), np.roll(is_start, -1)
    require_at_most(
        "the values of --memory for all rows", math.prod(shape), _MAX_SUMMARY_SIZE, "use fewer rows"
    )
    summaries, rows = torch.zeros(shape), np.flatnonzero(is_start)
    previous_actions = actions.long().roll(1).masked_fill(torch.from_numpy(is_start), -1)
    while len(rows):
        summaries[rows] = memory.advance(summaries[rows - 1], previous_actions[rows], states[rows])
        rows = rows[~is_last[rows]] + 1
    return summaries


def _summarize_table(
    memory: Memory, states: Tensor, parser: CellParser, columns: Any, labels: list
) -> Tensor:
    """`columns` are by role, and `labels` are those of the actions. The result is in the table's order."""
    if not (columns["episode"] and columns["action"]):
        raise UsageError(
            f"a policy with --memory needs an episode and an action column in {parser.table.name}"
        )
    episodes = convert_to_labels(parser.require_values(parser.select_scalars(*columns["episode"])))[0]
    order = np.lexsort((*map(parser.parse_steps, columns["step"]), episodes))
    parts, index = parser.parse_components(columns["action"]), LabelIndex(list(map(convert_cell, labels)))
    cells = zip(*(map(part.get_cell, parser.rows) for part in parts), strict=True)
    actions = np.array([index.find(cell if cell[1:] else cell[0]) for cell in cells], float)
    is_start, inverse = np.diff(episodes[order], prepend=-1) != 0, order.argsort()
    is_unknown = np.isnan(actions) & ~np.roll(is_start, -1)[inverse]
    parser.reject_rows(parts[0], is_unknown, "but must be a known action, except in an episode's last row")
    return summarize_episodes(memory, states[order], torch.from_numpy(actions[order]), is_start)[inverse]


class _NumpyMlp:
    """The built-in MLP on one continuous observation, where NumPy's calls cost far less than torch's."""

    def __init__(self, network: Any) -> None:
        inputs, mlp, head = network.preprocessor, network.body, network.body.head
        self._mean, self._scale, self._limit = (
            x.numpy().ravel() for x in (inputs.mean, inputs.scale, inputs.limits)
        )
        self._layers = [(x.weight[0].numpy(), x.bias[0, 0].numpy()) for x in (mlp.first, *mlp.layers)]
        rows = torch.cat([head.weight[0].T, head.bias[0]])[:, head.shared_count :] * network.value_scale
        self._head, self._is_plain = rows.unflatten(1, (head.shape[0], -1)).mean(2).numpy(), mlp.is_plain

    def __call__(self, observation: Any) -> np.ndarray:
        """Return the advantages, [A], which are in the order of the Q-values."""
        x = np.minimum(np.maximum((observation - self._mean) * self._scale, -self._limit), self._limit)
        for weight, bias in self._layers:
            x = x.dot(weight) + bias
            x = np.maximum(x, 0) * (1 if self._is_plain else (float(x.dot(x)) / len(x) + RMS_EPSILON) ** -0.5)
        return x.dot(self._head[:-1]) + self._head[-1]


@torch.no_grad()
def tabulate_q_function(
    q_function: QFunction, observations: Tensor, learner_count: int, learners: Tensor | None = None
) -> Tensor:
    """Return Q for `observations`, [B] or [B, D], as [L, B, A], or only for the indices in `learners`."""
    learners = (torch.arange(learner_count) if learners is None else learners).to(observations.device)
    if isinstance(q_function, TabularQFunction):  # it can skip the other learners
        return q_function.read_rows(learners[:, None], observations[None])
    batches = observations.split(max(1, 2**16 // learner_count))
    stacks = (batch.expand(learner_count, *batch.shape).contiguous() for batch in batches)
    return torch.cat([q_function(stack)[learners] for stack in stacks], 1)


def create_inference_setup(factory: AgentFactory, learner_count: int, device: Any = "cpu") -> Setup:
    factory = replace(factory, settings=replace(factory.settings, seeds=learner_count, device=str(device)))
    gamma = torch.full((learner_count, 1), factory.settings.gamma, device=device)
    return factory.create_setup(gamma, EagerBackend(gamma.device))


def create_q_function(factory: AgentFactory, weights: StateDict) -> QFunction:
    """weights: each [L, ...], on the device to compute on. They may be kept without a copy."""
    example = next(iter(weights.values()))
    setup = create_inference_setup(factory, len(example), example.device)
    return factory.definition.build_q_function(setup, weights)
