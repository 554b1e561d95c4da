"""What every backend implements."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from qtorch.kernels.primitives import Batch

type Kernel = Callable[[Any, Batch], None]  # takes a tree of NamedTuples and tensors; see primitives.py


class StepRunner(Protocol):
    @property
    def step(self) -> Callable[[], None]:
        """One step, with the least overhead."""

    def run(self, step_count: int) -> None: ...


class KernelStage(Protocol):
    """A NamedTuple whose `run` is a kernel that loops over `iterate_learners`, whatever N is."""

    def run(self, batch: Batch) -> None: ...


type Stage = KernelStage | Callable[[], None]  # a callable runs torch ops for all learners


class Backend(Protocol):
    name: str
    thread_count: int

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> StepRunner:
        """Bind `kernel` to `state` for `shape` = (L, N). Learners not in `active`, [L, 1], may be skipped."""

    def bind_stages(self, stages: Sequence[Stage], learner_count: int, cost: int = 0) -> Callable[[], None]:
        """Return a function that runs `stages` in order. cost: their multiplications for one learner."""

    def capture(self, step: Callable[[], None], generator: torch.Generator) -> StepRunner:
        """Return a runner for a function that always runs the same ops, in place, drawing on `generator`."""
