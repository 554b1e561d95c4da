"""The eager backend: a kernel called as the tensor program that it is."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend, Kernel, StepRunner
from qtorch.kernels.primitives import Batch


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
