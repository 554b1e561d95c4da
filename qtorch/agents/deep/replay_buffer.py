"""A ring buffer of transitions on the device, read as n-step returns. T is its capacity in vector steps."""

import math
from typing import Any

import torch
from torch import Tensor

from qtorch.agents.deep.replay_kernels import ReadStage, Ring, TransitionBatch, WriteStage
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.errors import require_at_most
from qtorch.kernels.random import create_counters, derive_seed
from qtorch.spaces import Observations
from qtorch.types import Setup, StateDict, StepBuffers, Transition, copy_state

_COMPACT_DTYPES = {"bool": torch.uint8, "uint8": torch.uint8, "int8": torch.int8, "int16": torch.int16}
_N_STEP_DECAY_FRACTION = 0.75  # of the budget
_STORED_BYTES = 9  # of a transition in a checkpoint, besides its observation: action, reward and flags


def _choose_integer_dtype(low: float, high: float) -> torch.dtype:
    candidates = (torch.uint8, torch.int16, torch.int32, torch.int64)
    return next(each for each in candidates if torch.iinfo(each).min <= low and high <= torch.iinfo(each).max)


def choose_observation_dtype(observations: Observations) -> torch.dtype:
    """Return the dtype in which a replay buffer holds encoded observations, without loss."""
    if observations.finite:
        return torch.int64
    if all(observations.discrete):
        return _choose_integer_dtype(min(observations.low), max(observations.high))
    return _COMPACT_DTYPES.get(observations.dtype, torch.float32)


def count_transition_bytes(observations: Observations, action_count: int) -> int:
    column_count = 1 if observations.finite else len(observations.low)
    return 2 * column_count * choose_observation_dtype(observations).itemsize + 15 + action_count


def _schedule_n_step(settings: Settings, device: torch.device) -> Tensor:
    """Return the vector step from which returns omit each reward, [n].

    Long returns propagate values quickly, but they evaluate the policies that collected them.
    """
    lookahead = torch.arange(settings.n_step, dtype=torch.float32, device=device)
    if settings.n_step_end is None or settings.steps is None:
        return torch.full_like(lookahead, math.inf)
    fraction = (
        _N_STEP_DECAY_FRACTION * (settings.n_step - lookahead) / max(settings.n_step - settings.n_step_end, 1)
    )
    step_counts = fraction * (settings.steps / settings.num_envs)
    return step_counts.masked_fill(lookahead < settings.n_step_end, math.inf)


class ReplayBuffer:
    """`batch` receives the samples."""

    def __init__(self, setup: Setup) -> None:
        self._setup, settings, observations, device = setup, setup.settings, setup.observations, setup.device
        self.capacity = max(settings.replay_size // settings.num_envs, settings.n_step)
        shape = (setup.learners, settings.num_envs, self.capacity)
        byte_count = math.prod(shape) * count_transition_bytes(observations, setup.actions)
        limit = limits.REPLAY_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        require_at_most("the replay's bytes", byte_count, limit, "lower --replay-size or --seeds")

        columns = [] if observations.finite else [len(observations.low)]
        layouts: dict[str, tuple] = {
            "observation": (choose_observation_dtype(observations), *columns),
            "next_observation": (choose_observation_dtype(observations), *columns),
            "action": (torch.int64,),
            "reward": (torch.float32,),
            "terminated": (torch.bool,),
            "starts_segment": (torch.bool,),
            "is_outdated": (torch.bool,),
        } | ({"next_mask": (torch.bool, setup.actions)} if setup.masked else {})
        fields = {
            name: torch.empty(*shape, *size, dtype=dtype, device=device)
            for name, (dtype, *size) in layouts.items()
        }
        fields["starts_segment"].fill_(True)
        self._fields = {
            name: field.movedim(2, 0) for name, field in fields.items()
        }  # as stored: [T, L, N, ...]
        self._episode_ended = torch.ones(shape[:2], dtype=torch.bool, device=device)
        self.step_count = torch.zeros(setup.learners, 1, dtype=torch.int64, device=device)
        flat_fields: dict[str, Any] = {"next_mask": None} | {name: x.view(-1) for name, x in fields.items()}
        if setup.masked:
            flat_fields["next_mask"] = fields["next_mask"].fill_(True).flatten(0, 2)
        self._ring = Ring(
            **flat_fields, step_count=self.step_count, capacity=self.capacity, env_count=settings.num_envs,
            column_count=math.prod(columns), action_count=setup.actions,
        )  # fmt: skip

        self._last_step_counts = _schedule_n_step(settings, device)
        batch_shape = (setup.learners, settings.batch_size)
        self.counters = create_counters(derive_seed(settings.seed, 9), batch_shape, device)

        def create_buffer(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(*batch_shape, *size, dtype=dtype, device=device)

        observation = create_buffer(torch.int64 if observations.finite else torch.float32, *columns)
        self.batch = TransitionBatch(
            observation, create_buffer(torch.int64), create_buffer(torch.float32),
            create_buffer(torch.float32), observation.clone(),
            create_buffer(torch.bool, setup.actions) if setup.masked else None,
        )  # fmt: skip

    def create_write_stage(self, buffers: StepBuffers, explored: Tensor) -> WriteStage:
        """Return a stage that adds the transition in `buffers`. explored: the non-greedy actions, [L, N]."""
        step = Transition(
            buffers.previous_observation.view(-1), buffers.action, buffers.reward,
            buffers.next_observation.view(-1), buffers.terminated, buffers.done, buffers.masks,
        )  # fmt: skip
        return WriteStage(self._ring, step, buffers.next_mask_index, explored, self._episode_ended)

    def create_read_stage(self, slots: Tensor | None = None) -> ReadStage:
        """Return a stage that fills `batch` with the segments that start at `slots`, [L, B], or at random."""
        settings = self._setup.settings
        result = TransitionBatch._make(None if x is None else x.flatten(1) for x in self.batch)
        return ReadStage(
            self._ring, self.counters, slots, self._setup.gamma, settings.n_step,
            self._last_step_counts, result, torch.zeros_like(self.counters),
            settings.batch_size,
        )  # fmt: skip

    def mark_truncated(self) -> None:
        """The episodes in progress will not continue, so no return may extend past the newest transition."""
        self._episode_ended.fill_(True)

    def count_filled(self) -> int:
        """Return the number of vector steps that the buffer holds."""
        return min(int(self.step_count[0]), self.capacity)

    def select_positions(self, max_bytes: float = math.inf) -> Tensor:
        """Return the positions of all the vector steps, or of the newest that fit in `max_bytes`."""
        step_bytes = self._fields["observation"][0].nbytes + _STORED_BYTES * self._episode_ended.numel()
        if self.count_filled() * step_bytes <= max_bytes:
            return torch.arange(self.count_filled(), device=self._setup.device)
        ages = torch.arange(max(1, int(max_bytes // step_bytes)), 0, -1, device=self._setup.device)
        return (self.step_count[0] - ages) % self.capacity

    def state_dict(self, positions: Tensor) -> StateDict:
        """Return the steps at `positions`. If some are left out, it is a buffer that has seen only these.

        A next observation is stored only where it differs from the following step's observation.
        """
        is_complete = len(positions) == self.count_filled()
        selection = slice(len(positions)) if is_complete else positions  # a slice needs no copy
        state = {name: field[selection] for name, field in self._fields.items()}
        observation, next_observation = state["observation"], state["next_observation"]
        is_stored = torch.ones_like(state["terminated"])
        differs = next_observation[:-1] != observation[1:]
        is_stored[:-1] = differs if self._setup.observations.finite else differs.any(-1)
        state["next_observation"] = next_observation[is_stored]
        state["action"] = state["action"].to(_choose_integer_dtype(0, self._setup.actions - 1))
        if self._setup.observations.finite:
            dtype = _choose_integer_dtype(0, self._setup.observations.size - 1)
            state |= {name: state[name].to(dtype) for name in ("observation", "next_observation")}
        return state | {
            "has_next_observation": is_stored,
            "episode_ended": self._episode_ended,
            "counters": self.counters,
            "step_count": self.step_count[0] if is_complete else self.step_count.new_tensor([len(positions)]),
        }

    def load_state_dict(self, state: StateDict, discarded_step_count: int = 0) -> None:
        """discarded_step_count: the vector steps that `state` leaves out, and the schedule of n counts."""
        schedule = _schedule_n_step(self._setup.settings, self._setup.device)
        self._last_step_counts.copy_(schedule - discarded_step_count)
        self.step_count.copy_(state["step_count"])
        self.counters.copy_(state["counters"])
        self._episode_ended.copy_(state["episode_ended"])
        filled = {name: field[: self.count_filled()] for name, field in self._fields.items()}
        next_observation = filled.pop("next_observation")
        copy_state(filled, state)
        next_observation[:-1] = filled["observation"][1:]
        next_observation[state["has_next_observation"]] = state["next_observation"].to(next_observation.dtype)
