"""The fused backend: a kernel compiled for scalars, inside a loop over steps, on the tensors' own memory."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from qtorch.kernels.backends.interface import Backend, Kernel, StepRunner
from qtorch.kernels.backends.kernel_cache import load_kernel
from qtorch.kernels.backends.signature import split_state
from qtorch.kernels.primitives import Batch

_TILE_SIZE = 64  # learners that advance together: enough to fill vector units, few enough for the L2 cache
_MIN_LANE_STEPS_PER_THREAD = 2**14


class _Call(NamedTuple):
    step_count: int  # the first five fields are the first five arguments
    first_learner: int
    stop_learner: int
    env_count: int
    lane_offset: int
    tile_size: int
    single_env: bool
    single_learner_tiles: bool
    kernel: Kernel
    state: Any
    active: Tensor | None


def _run_tiles(call: Any) -> None:
    """Take all the steps of one tile of learners before the next, while their tables are in the cache."""
    env_count = 1 if call.single_env else max(call.env_count, 2)
    lane_offset = 0 if call.single_env else call.lane_offset
    first = call.first_learner
    while first < call.stop_learner:
        stop = first + 1 if call.single_learner_tiles else min(first + call.tile_size, call.stop_learner)
        batch = Batch(first, stop, env_count, lane_offset, None)
        for _ in range(call.step_count):
            if call.active is not None:
                active_count = 0
                for learner in range(first, stop):
                    active_count += call.active[learner]
                if active_count == 0:
                    break
            call.kernel(call.state, batch)
        first = stop


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Threads start on demand. A forked process has none, hence `process_id`."""
    return ThreadPoolExecutor(1024)


class _FusedRunner(StepRunner):
    def __init__(self, call: _Call, thread_count: int) -> None:
        self._call, self._thread_count = call, thread_count
        signature, arguments = split_state(call)
        self._function = load_kernel(_run_tiles, signature)
        array_type: Any = ctypes.c_int64 * len(arguments)
        self._arguments = array_type(*arguments)
        self._arguments.call = call  # keeps the tensors alive, since `step` may outlive this runner
        super().__init__(partial(self._function, self._arguments))

    def run(self, step_count: int, divides_lanes: bool = False) -> None:
        call = self._call
        part_count = call.env_count if divides_lanes else -(-call.stop_learner // call.tile_size)
        work = step_count * call.stop_learner * call.env_count
        thread_count = max(1, min(self._thread_count, part_count, work // _MIN_LANE_STEPS_PER_THREAD))
        blocks = []
        for first, stop in pairwise(part_count * index // thread_count for index in range(thread_count + 1)):
            blocks.append(block := type(self._arguments).from_buffer_copy(self._arguments))
            if divides_lanes:
                block[:5] = [step_count, 0, 1, stop - first, first]
            else:
                block[:3] = [
                    step_count,
                    first * call.tile_size,
                    min(stop * call.tile_size, call.stop_learner),
                ]
        futures = [_get_thread_pool(os.getpid()).submit(self._function, block) for block in blocks[1:]]
        try:
            self._function(blocks[0])
        finally:  # the tensors must outlive every thread's call
            for future, block in zip(futures, blocks[1:], strict=True):
                if future.cancel():  # on a busy machine, its thread may not have started
                    self._function(block)
                else:
                    future.result()


class FusedBackend(Backend):
    name = "fused"

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count

    def bind(
        self, kernel: Kernel, state: Any, shape: tuple[int, int], active: Tensor | None = None
    ) -> _FusedRunner:
        learner_count, env_count = shape
        # The tiles depend on the shape alone, so the thread count cannot change any state.
        tile_size = 1 if env_count > 1 or learner_count < 16 else min(_TILE_SIZE, learner_count // 16 * 8)
        constants = (env_count == 1, tile_size == 1)
        call = _Call(1, 0, learner_count, env_count, 0, tile_size, *constants, kernel, state, active)
        return _FusedRunner(call, self.thread_count)

    def bind_lanes(self, kernel: Kernel, state: Any, shape: tuple[int, int]) -> Callable[[], None] | None:
        if shape[0] > 1 or min(self.thread_count, shape[1] // _MIN_LANE_STEPS_PER_THREAD) < 2:
            return None
        return partial(self.bind(kernel, state, shape).run, 1, True)
