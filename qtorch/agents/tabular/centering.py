"""A rank-one correction of Q, for learners that have never seen an episode terminate.

Without termination, an error that all entries share shrinks by only a factor of γ per backup, and faster
for frequent pairs than for rare ones, which distorts the greedy policy. That error equals the mean TD error
divided by 1 − γ, so it can be removed directly. Adding a constant changes no greedy action.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.kernels.primitives import Value, add_to, get_accumulator_dtype, load, store

_GAIN = 0.2
_MIN_WINDOW_STEPS = 256
_WINDOW_FRACTION = 1 / 32  # of the steps so far
_WARMUP_VISITS = 20  # per pair: until then the TD errors mostly reflect the rewards, not a shared error
_WARMUP_VECTOR_STEPS = 1000  # and a distant terminal state may not have been found


class Centering(NamedTuple):
    error_sums: Tensor  # [L, N]: since the previous correction
    has_terminated: Tensor  # [L, N]
    clock: Tensor  # in vector steps, on the CPU: the start of the window, the present, and its end

    def record(self, lane: Value, error: Value, terminated: Value) -> None:
        add_to(self.error_sums, lane, error)
        store(self.has_terminated, lane, load(self.has_terminated, lane) | terminated)

    def get_step_limit(self) -> int:
        _, now, end = self.clock.tolist()
        return end - now

    def finish_steps(self, step_count: int, q: Tensor, gamma: Tensor, active: Tensor) -> None:
        """q: [L, S, A]; gamma and active: [L, 1]."""
        self.clock.numpy()[1] += step_count
        start, now, end = self.clock.tolist()
        if now < end:
            return
        is_continuing = (gamma < 1) & ~self.has_terminated.any(1, keepdim=True)
        length = max(1, _MIN_WINDOW_STEPS // self.error_sums.shape[1], int(now * _WINDOW_FRACTION))
        if not is_continuing.any():
            length = 2**62
        elif start > 0:
            shift = _GAIN * self.error_sums.mean(1, keepdim=True) / (now - start) / (1 - gamma)
            q.add_(shift.where(is_continuing & active, 0).float()[..., None])
        self.error_sums.zero_()
        self.clock.numpy()[:] = now, now, now + length


def create_centering(settings: Settings, q: Tensor) -> Centering:
    """q: [L, S, A]."""
    error_sums = q.new_zeros(len(q), settings.num_envs, dtype=get_accumulator_dtype(q.device))
    warmup_steps = max(_WARMUP_VISITS * q[0].numel(), _WARMUP_VECTOR_STEPS * settings.num_envs)
    warmup_steps = min(warmup_steps, (settings.steps or 2**62) // 10)
    clock = torch.tensor([0, 0, max(1, warmup_steps // settings.num_envs)])
    return Centering(error_sums, error_sums.bool(), clock)
