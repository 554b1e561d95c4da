"""What every backend implements."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtorch.kernels.primitives import Batch

type Kernel = Callable[[Any, Batch], None]  # takes a tree of NamedTuples and tensors; see primitives.py


class StepRunner:
    def __init__(self, step: Callable[[], None]) -> None:
        self.step = step  # one step, with the least overhead

    def run(self, step_count: int) -> None:
        for _ in range(step_count):
            self.step()


class Backend:
    name: str
    thread_count = 1

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> StepRunner:
        """Bind `kernel` to `state` for `shape` = (L, N). Learners not in `active`, [L, 1], may be skipped."""
        raise NotImplementedError

    def bind_lanes(self, kernel: Kernel, state: Any, shape: tuple[int, int]) -> Callable[[], None] | None:
        """Return a step that divides independent lanes among threads, or None if that gains nothing."""

    def capture(self, step: Callable[[], None], generator: torch.Generator) -> StepRunner:
        """Return a runner for a function that always runs the same ops, in place, drawing on `generator`."""
        return StepRunner(step)
