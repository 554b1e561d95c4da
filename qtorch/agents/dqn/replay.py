"""A ring buffer of transitions on the device, read as n-step returns."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtorch.agents.dqn.replay_kernels import Reader, Ring, Writer
from qtorch.config import limits
from qtorch.config.schema import Settings, parse_settings
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.backends.selection import create_backend
from qtorch.kernels.primitives import get_accumulator_dtype
from qtorch.spaces import Observations
from qtorch.types import StateDict, Transition, TransitionBatch

_COMPACT_DTYPES = {"bool": torch.uint8, "uint8": torch.uint8, "int8": torch.int8, "int16": torch.int16}
_TRANSITION_BYTES = 17  # besides its observation and its mask
_FINAL_OBSERVATION_BYTES = 2**26  # the last observations of episodes get at least this much space


def _choose_observation_dtype(observations: Observations) -> torch.dtype:
    """Return a dtype that holds encoded observations without loss."""
    if observations.finite:
        return torch.int64
    if all(observations.discrete) and min(observations.low) >= 0 and max(observations.high) <= 255:
        return torch.uint8
    return _COMPACT_DTYPES.get(observations.dtype, torch.float32)


def _count_frames(observations: Observations) -> int:
    """Return the frames in the stack that `--memory` makes of an image, and 1 for other observations."""
    frame = observations.current
    return len(observations.low) // len(frame.low) if frame and len(observations.shape) == 3 else 1


def count_observation_bytes(observations: Observations) -> int:
    """Return the bytes that one transition adds to the stored observations."""
    column_count = observations.finite or len(observations.low) // _count_frames(observations)
    return _choose_observation_dtype(observations).itemsize * column_count


class ReplayBuffer:
    """For each of L learners, the latest `size` transitions of its N environments.

    The arguments have the names of the flags. n falls to its final value in 1 / `n_step_decay` vector steps.
    """

    def __init__(
        self,
        observation_space: Any,
        action_count: int,
        size: int,
        *,
        num_envs: int = 1,
        learners: int = 1,
        gamma: float | Tensor = 0.99,
        n_step: int = 1,
        n_step_end: int = 1,
        n_step_decay: float = 0.0,
        steady_n_step: int = 1,
        masked: bool = False,
        is_game: bool = False,
        device: torch.device | str = "cpu",
        generator: torch.Generator | None = None,
        backend: Backend | None = None,
    ) -> None:
        sizes = {"replay_size": size, "num_envs": num_envs, "seeds": learners, "n_step": n_step}
        size, num_envs, learners, n_step = parse_settings(sizes).values()  # the kernels index with them
        parse_settings({"gamma": None if isinstance(gamma, Tensor) else gamma, "n_step_end": n_step_end})
        observations, self._generator = Observations.of(observation_space), generator
        self._backend = backend or create_backend(Settings(device=str(device)))
        self._shape = shape = (learners, num_envs)
        self._columns = () if observations.finite else (len(observations.low),)
        self._n_step = (n_step, float(n_step_end), float(n_step_decay), float(steady_n_step))
        self._row_bytes = math.prod(shape) * count_observation_bytes(observations)
        self.capacity = capacity = max(size // num_envs, n_step)  # in vector steps
        self._frame_count = frame_count = _count_frames(observations)
        self._channel_count = observations.shape[-1] // frame_count
        spare_count = max(frame_count * capacity // 16, _FINAL_OBSERVATION_BYTES // self._row_bytes)
        spare_count = min(frame_count * capacity, spare_count) + 2 * frame_count
        byte_count = (capacity + spare_count) * self._row_bytes
        byte_count += math.prod(shape) * capacity * (_TRANSITION_BYTES + masked * action_count)
        limit = limits.REPLAY_BYTES["cpu" if torch.device(device).type == "cpu" else "accelerator"]
        require_at_most("the replay's bytes", byte_count, limit, "lower --replay-size or --seeds")

        def create_zeros(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(*shape, *size, dtype=dtype, device=device)

        dtype = _choose_observation_dtype(observations)
        # Pages that are never written take no memory.
        row_count, frame_shape = capacity + spare_count, [each // frame_count for each in self._columns]
        self._observations = torch.empty(*shape, row_count, *frame_shape, dtype=dtype, device=device)
        self._fields = {
            "position": create_zeros(torch.int64, capacity),
            "action": create_zeros(torch.int16, capacity),
            "reward": create_zeros(torch.float32, capacity),
            "terminated": create_zeros(torch.bool, capacity),
            "starts_segment": create_zeros(torch.bool, capacity),
            "is_outdated": create_zeros(torch.bool, capacity),
        }
        if is_game:
            self._fields |= {name: create_zeros(torch.bool, capacity) for name in ("player", "next_player")}
        flat_fields = {name: field.flatten(1) for name, field in self._fields.items()}
        if masked:
            self._fields["next_mask"] = ~create_zeros(torch.bool, capacity, action_count)
        self.step_count = torch.zeros(learners, 1, dtype=torch.int64, device=device)
        self._reward_sums = self.step_count.repeat(2, 1, 1).to(get_accumulator_dtype(self.step_count.device))
        self._ring = Ring(
            observation=self._observations.flatten(1),
            newest_position=create_zeros(torch.int64) - 1,
            next_mask=self._fields["next_mask"].flatten(0, 2) if masked else None,
            episode_ended=~create_zeros(torch.bool),
            step_count=self.step_count,
            filled_count=torch.zeros_like(self.step_count),
            reward_sum=self._reward_sums[0],
            reward_square_sum=self._reward_sums[1],
            capacity=capacity,
            observation_capacity=row_count,
            env_count=num_envs,
            frame_count=frame_count,
            column_count=math.prod(frame_shape),
            action_count=action_count,
            **flat_fields,
        )
        self._incoming = Transition(
            observation=create_zeros(dtype, *self._columns),
            action=create_zeros(torch.int64),
            reward=create_zeros(torch.float32),
            next_observation=create_zeros(dtype, *self._columns),
            terminated=create_zeros(torch.bool),
            done=create_zeros(torch.bool),
            next_mask=~create_zeros(torch.bool, action_count) if masked else None,
            discount_sign=create_zeros(torch.float32) if is_game else None,
        )
        self._writer = Writer(self._ring, _flatten(self._incoming), create_zeros(torch.bool))
        self._write = self._bind(Writer.write, self._writer)
        powers = torch.arange(n_step + 1, device=device)
        self._discounts = torch.as_tensor(gamma, device=device).float().expand(learners, 1) ** powers
        self._reader: Reader | None = None
        self._mark_outdated: Callable[[], None] | None = None
        self._is_empty = True

    def _bind(self, kernel: Any, state: Any) -> Callable[[], None]:
        return self._backend.bind(kernel, state, (self._shape[0], 1)).step

    def add(self, step: Transition, explored: Tensor | None = None) -> None:
        """Add one transition of each environment. No return extends over an action in `explored`, [L, N]."""
        incoming = self._incoming
        if step.observation.shape != incoming.observation.shape:
            raise UsageError(
                f"the observations have shape {list(step.observation.shape)}, but this ReplayBuffer's "
                f"learners, num_envs and observation_space give {list(incoming.observation.shape)}"
            )
        for buffer, values in zip(
            incoming[:6], self._swap_frames(step, -1, self._frame_count)[:6], strict=True
        ):
            buffer.copy_(values)
        if step.next_mask is not None:
            if incoming.next_mask is None:
                raise UsageError("this transition has a mask; create the ReplayBuffer with masked=True")
            # A terminal state may allow no action, and a loss must not get −∞ from it.
            torch.logical_or(step.next_mask, step.terminated.unsqueeze(-1), out=incoming.next_mask)
        if incoming.discount_sign is not None:
            incoming.discount_sign[:] = step.discount_sign
        elif isinstance(step.discount_sign, Tensor):
            raise UsageError("this transition is from a game; create the ReplayBuffer with is_game=True")
        self._writer.explored[:] = False if explored is None else explored
        self._write()
        self._is_empty = False

    def sample(self, batch_size: int) -> TransitionBatch:
        """Return B returns for each learner, which start at uniformly sampled transitions."""
        reader = self._get_reader(batch_size)
        reader.offsets.random_(generator=self._generator)
        return self._read_batch()

    def _get_reader(self, batch_size: int) -> Reader:
        if self._is_empty:
            raise UsageError("the replay buffer is empty; call add() before sample()")
        if self._reader is None or self._reader.batch_size != batch_size:
            offsets = self.step_count.new_zeros(self._shape[0], batch_size)
            q = self._discounts.new_zeros(*offsets.shape, self._ring.action_count)
            observation = q.new_zeros(*offsets.shape, *self._columns) if self._columns else offsets.clone()
            mask = None if self._ring.next_mask is None else q.bool()
            self._batch = TransitionBatch(
                observation, offsets.clone(), offsets.float(), offsets.float(), observation.clone(), mask
            )
            self._reader = Reader(
                self._ring,
                offsets,
                self._discounts,
                *self._n_step,
                result=_flatten(self._batch),
                rows=offsets.clone(),
                q=q.flatten(0, 1),
                max_regret=self.step_count.float(),
                batch_size=batch_size,
            )
            self._read, self._mark_outdated = self._bind(Reader.read, self._reader), None
        return self._reader

    def _read_batch(self) -> TransitionBatch:
        self._read()
        batch = self._swap_frames(self._batch, self._frame_count, -1)
        return TransitionBatch._make(None if x is None else x.clone() for x in batch)

    def _swap_frames(self, step: Any, *sizes: int) -> Any:
        """Swap the axes of pixels and frames, which have `sizes`, since the ring stores whole frames."""
        if self._frame_count == 1:
            return step
        observation, next_observation = (
            each.unflatten(-1, (*sizes, self._channel_count)).transpose(-3, -2).flatten(-3)
            for each in (step.observation, step.next_observation)
        )
        return step._replace(observation=observation, next_observation=next_observation)

    def mark_outdated(self, q: Tensor, max_regret: Tensor) -> None:
        """q: the values at the latest batch's observations, [L, B, A]; max_regret: [L, 1]."""
        assert self._reader is not None
        self._reader.q.copy_(q.flatten(0, 1))
        self._reader.max_regret.copy_(max_regret)
        self._mark_outdated = self._mark_outdated or self._bind(Reader.mark_outdated, self._reader)
        self._mark_outdated()

    def _list_rows(self, count: int) -> Tensor:
        """Return the rings' indices of the newest `count` vector steps, oldest first."""
        return (self.step_count[0] + torch.arange(-count, 0, device=self.step_count.device)) % self.capacity

    def state_dict(self, max_bytes: float = math.inf) -> StateDict:
        """Return the newest transitions that fit in about `max_bytes`, oldest first, each [L, N, K, ...]."""
        ring = self._ring
        step_bytes = self._row_bytes + _TRANSITION_BYTES * math.prod(self._shape)
        rows = self._list_rows(int(min(int(ring.filled_count[0]), max(1, max_bytes / step_bytes))))
        state = {name: field[:, :, rows] for name, field in self._fields.items()}
        distance = ring.newest_position.unsqueeze(-1) - state["position"]
        count = min(int(distance.max()) + ring.frame_count, ring.observation_capacity) if len(rows) else 0
        positions = ring.newest_position.view(-1, 1) + torch.arange(1 - count, 1, device=rows.device)
        lanes = torch.arange(len(positions), device=rows.device)[:, None]
        observation = self._observations.flatten(0, 2)[ring.find_observation(lanes, positions.clamp(min=0))]
        return state | {
            "position": (count - 1 - distance).int(),
            "observation": observation.unflatten(0, self._shape),
            "episode_ended": ring.episode_ended,
            "step_count": self.step_count[0],
            "reward_sums": self._reward_sums,
        }

    def load_state_dict(self, state: StateDict) -> None:
        ring, observation, count = self._ring, state["observation"], state["position"].shape[2]
        if not count:
            return
        self.step_count.copy_(state["step_count"])
        self._reward_sums.copy_(state["reward_sums"])
        ring.filled_count.fill_(min(count, self.capacity))
        ring.episode_ended.copy_(state["episode_ended"])
        for name, field in self._fields.items():
            field[:, :, self._list_rows(count)] = state[name].to(field.dtype)
        ring.action.clamp_(0, ring.action_count - 1)  # a kernel indexes with it
        positions = torch.arange(observation.shape[2])[-ring.observation_capacity :]
        kept = observation[:, :, positions].to(self._observations.dtype)
        self._observations[:, :, positions % ring.observation_capacity] = kept
        ring.newest_position.fill_(observation.shape[2] - 1)
        self._is_empty = False


def _flatten(step: Any) -> Any:
    """View a Transition or a TransitionBatch in the shapes that the kernels take."""
    return step._replace(
        observation=step.observation.flatten(1),
        next_observation=step.next_observation.flatten(1),
        next_mask=None if step.next_mask is None else step.next_mask.flatten(0, 1),
    )
