"""The backends that call a kernel as the tensor program that it is: eagerly, or from a CUDA graph."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend, Kernel, StepRunner
from qtorch.kernels.primitives import Batch

_WARMUP_STEP_COUNT = 3  # compilation and lazy initialization cannot happen during a capture
_UNROLLED_STEP_COUNT = 16  # launching a graph takes as long as a small step


def _compile_step(step: Callable[[], None]) -> Callable[[], None]:
    from torch._dynamo.exc import ShortenTraceback  # the base of the errors of a missing toolchain

    # Indices come from the kernels themselves, so they need no bounds checks.
    compiled = torch.compile(step, fullgraph=True, dynamic=False, options={"assert_indirect_indexing": False})

    def run_compiled_step() -> None:
        try:
            with torch._dynamo.config.patch(recompile_limit=2**16, accumulated_recompile_limit=2**16):
                compiled()
        except ShortenTraceback as error:
            cause = str(error).strip().splitlines()[0]
            toolchain = "a C++ compiler on the CPU, and Triton on a GPU"
            raise UsageError(f"--compile failed ({cause}); it needs {toolchain}") from None

    return run_compiled_step


class EagerBackend(Backend):
    name = "eager"

    def __init__(self, device: torch.device, compile: bool = False) -> None:
        self.device, self._compile = device, compile

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> StepRunner:
        step = partial(kernel, state, Batch(0, shape[0], shape[1], 0, self.device))
        # Without autograd's bookkeeping, a small op takes a third less time.
        return StepRunner(_compile_step(step) if self._compile else torch.inference_mode()(step))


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
