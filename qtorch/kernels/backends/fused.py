"""The fused backend: a kernel compiled for scalars, inside a loop over steps, on the tensors' own memory."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from qtorch.kernels.backends.interface import Backend, Kernel, StepRunner
from qtorch.kernels.backends.kernel_cache import load_kernel
from qtorch.kernels.backends.signature import split_state
from qtorch.kernels.primitives import Batch, maximum, minimum

_TILE_SIZE = 64  # learners that advance together: enough to fill vector units, few enough for the L2 cache
_MIN_LANE_STEPS_PER_THREAD = 2**16


class _Call(NamedTuple):
    step_count: int  # the first four fields are the first four arguments
    first_learner: int
    stop_learner: int
    worker: int
    env_count: int
    tile_size: int
    single_env: bool
    single_learner_tiles: bool
    kernel: Kernel
    state: Any
    active: Tensor | None


def _run_tiles(call: Any) -> None:
    """Take all the steps of one tile of learners before the next, while their tables are in the cache."""
    env_count = 1 if call.single_env else maximum(call.env_count, 2)
    first = call.first_learner
    while first < call.stop_learner:
        stop = first + 1 if call.single_learner_tiles else minimum(first + call.tile_size, call.stop_learner)
        batch = Batch(first, stop, env_count, call.worker, None)
        for _ in range(call.step_count):
            if call.active is not None:
                active_count = 0
                for learner in range(first, stop):
                    active_count += call.active[learner]
                if active_count == 0:
                    break
            call.kernel(call.state, batch)
        first = stop


class _FusedRunner(StepRunner):
    def __init__(self, call: _Call, thread_count: int) -> None:
        self._call = call  # keeps the tensors alive
        signature, arguments = split_state(call)
        self._function = load_kernel(_run_tiles, signature)
        self._tile_count = -(-call.stop_learner // call.tile_size)
        block_count = min(thread_count, self._tile_count)
        self._blocks = [(ctypes.c_int64 * len(arguments))(*arguments) for _ in range(block_count)]
        single_step_block: Any = (ctypes.c_int64 * len(arguments))(*arguments)
        single_step_block.call = call  # `step` may outlive this runner
        super().__init__(partial(self._function, single_step_block))

    def run(self, step_count: int) -> None:
        call = self._call
        work = step_count * call.stop_learner * call.env_count
        blocks = self._blocks[: max(1, work // _MIN_LANE_STEPS_PER_THREAD)]
        for worker, block in enumerate(blocks):
            first, stop = (
                self._tile_count * index // len(blocks) * call.tile_size for index in (worker, worker + 1)
            )
            block[:4] = [step_count, first, min(stop, call.stop_learner), worker]
        if len(blocks) == 1:
            return self._function(blocks[0])
        with ThreadPoolExecutor(len(blocks) - 1) as pool:
            futures = [pool.submit(self._function, block) for block in blocks[1:]]
            self._function(blocks[0])
            for future in futures:
                future.result()


class FusedBackend(Backend):
    name = "fused"

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> StepRunner:
        learner_count, env_count = shape
        # The tiles depend on the shape alone, so the thread count cannot change any state.
        tile_size = 1 if env_count > 1 or learner_count < 16 else min(_TILE_SIZE, learner_count // 16 * 8)
        constants = (env_count == 1, tile_size == 1)
        call = _Call(1, 0, learner_count, 0, env_count, tile_size, *constants, kernel, state, active)
        return _FusedRunner(call, self.thread_count)
