"""The CUDA backend: the eager step, optionally compiled, replayed from a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qtorch.kernels.backends.eager import EagerBackend
from qtorch.kernels.backends.interface import Kernel, StepRunner

_WARMUP_STEP_COUNT = 3  # compilation and lazy initialization cannot happen during a capture
_UNROLLED_STEP_COUNT = 16  # launching a graph takes as long as a small step


class _GraphRunner(StepRunner):
    def __init__(
        self, step: Callable[[], None], device: torch.device, generator: torch.Generator | None
    ) -> None:
        self._step, self._device, self._generator = step, device, generator
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by step count
        self._remaining_warmup_count = _WARMUP_STEP_COUNT

    def step(self) -> None:  # a method, because a closure over `self` would be a reference cycle
        self.run(1)

    def run(self, step_count: int) -> None:
        with torch.cuda.device(self._device):
            while step_count and self._remaining_warmup_count:
                self._step()
                step_count, self._remaining_warmup_count = step_count - 1, self._remaining_warmup_count - 1
            while step_count:
                count = _UNROLLED_STEP_COUNT if step_count >= _UNROLLED_STEP_COUNT else 1
                if count not in self._graphs:
                    self._graphs[count] = self._capture_graph(count)
                self._graphs[count].replay()
                step_count -= count

    def _capture_graph(self, step_count: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if self._generator is not None and torch.__version__ < "2.16":  # it is automatic since then
            graph.register_generator_state(self._generator)
        was_collecting = gc.isenabled()
        gc.disable()  # freeing another graph during a capture would invalidate it
        try:
            # The default stream for captures belongs to the device that was captured first.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                for _ in range(step_count):
                    self._step()
        finally:
            if was_collecting:
                gc.enable()
        return graph


class CudaBackend(EagerBackend):
    name = "cuda"

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> StepRunner:
        return _GraphRunner(super().bind(kernel, state, shape).step, self.device, None)

    def capture(self, step: Callable[[], None], generator: torch.Generator) -> StepRunner:
        return _GraphRunner(step, self.device, generator)
