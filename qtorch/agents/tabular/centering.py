"""A rank-one correction of Q, for learners that have never seen an episode terminate.

Without termination, an error that all entries share shrinks by only a factor of γ per backup, and faster
for frequent pairs than for rare ones, which distorts the greedy policy. That error equals the mean TD error
divided by 1 − γ, so it can be removed directly. Adding a constant changes no greedy action.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.primitives import Value, get_accumulator_dtype, load, store, to_double
from qtorch.types import Setup, StateDict

_GAIN = 0.2
_MIN_WINDOW_STEPS = 256
_WINDOW_FRACTION = 1 / 32  # of the steps so far
_WARMUP_VISITS = 20  # per pair: until then the TD errors mostly reflect the rewards, not a shared error
_WARMUP_VECTOR_STEPS = 1000  # and a distant terminal state may not have been found


class ErrorWindow(NamedTuple):
    error_sums: Tensor  # [L, N]: since the previous correction
    has_terminated: Tensor  # [L, N]

    def record(self, lane: Value, error: Value, terminated: Value) -> None:
        store(self.error_sums, lane, load(self.error_sums, lane) + to_double(error))
        store(self.has_terminated, lane, load(self.has_terminated, lane) | terminated)


class Centering:
    def __init__(self, setup: Setup, q: Tensor) -> None:
        """q: [L, S, A]."""
        self._q, self._gamma, self._env_count = q, setup.gamma, setup.settings.num_envs
        error_sums = q.new_zeros(setup.learners, self._env_count, dtype=get_accumulator_dtype(q.device))
        self.window = ErrorWindow(error_sums, torch.zeros_like(error_sums, dtype=torch.bool))
        warmup_steps = max(_WARMUP_VISITS * q[0].numel(), _WARMUP_VECTOR_STEPS * self._env_count)
        warmup_steps = min(warmup_steps, (setup.settings.steps or 2**62) // 10)
        # In vector steps: the start of the window, the present, and the end of the window.
        self.clock = torch.tensor([0, 0, max(1, warmup_steps // self._env_count)])
        self._clock = self.clock.numpy()

    def get_step_limit(self) -> int:
        return int(self._clock[2] - self._clock[1])

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        self._clock[1] += step_count
        start, now, end = self._clock.tolist()
        if now < end:
            return
        error_sums, has_terminated = self.window
        is_continuing = (self._gamma < 1) & ~has_terminated.any(1, keepdim=True)
        length = max(1, _MIN_WINDOW_STEPS // self._env_count, int(now * _WINDOW_FRACTION))
        if not is_continuing.any():
            length = 2**62
        elif start > 0:
            shift = _GAIN * error_sums.mean(1, keepdim=True) / (now - start) / (1 - self._gamma)
            self._q.add_(shift.where(is_continuing & active, 0).float()[..., None])
        error_sums.zero_()
        self._clock[:] = now, now, now + length

    def state_dict(self) -> StateDict:
        error_sums, has_terminated = self.window
        return {"error_sums": error_sums, "has_terminated": has_terminated, "clock": self.clock}
