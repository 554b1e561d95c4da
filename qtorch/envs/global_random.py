"""Seeding and restoring the global generators, which some environments use instead of `self.np_random`."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

GlobalRandomState = tuple[Any, Any, Any]


def get_global_state() -> GlobalRandomState:
    torch = sys.modules.get("torch")  # a worker process has it only if the environment imports it
    return random.getstate(), np.random.get_state(), torch and torch.default_generator.get_state()


def set_global_state(state: GlobalRandomState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        sys.modules["torch"].default_generator.set_state(state[2])


def seed_global_generators(seed: int) -> None:
    """`seed` is below 2^32. NumPy's seed differs, because it has the same algorithm as `random`."""
    random.seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class GlobalRandomStream:
    """One vector environment's state of the global generators.

    Swapping the state costs more than a typical step, so a stream stays installed until another is.
    Closing the installed stream reinstalls the one that it was created under, ultimately the caller's.
    """

    installed: ClassVar["GlobalRandomStream"]

    def __init__(self, is_root: bool = False) -> None:
        self._state: GlobalRandomState | None = None
        self._parent = self if is_root else GlobalRandomStream.installed
        self._closed = False

    def install(self) -> None:
        GlobalRandomStream.installed._state = get_global_state()
        if self._state is not None:
            set_global_state(self._state)
        GlobalRandomStream.installed = self

    def seed(self, seed: int) -> None:
        self.install()
        seed_global_generators(seed)

    def close(self) -> None:
        self._closed, stream = True, self
        if GlobalRandomStream.installed is self:
            while stream._closed:
                stream = stream._parent
            stream.install()


GlobalRandomStream.installed = GlobalRandomStream(is_root=True)


@contextmanager
def isolate_global_generators(seed: int) -> Iterator[None]:
    caller_state = get_global_state()
    seed_global_generators(seed)
    try:
        yield
    finally:
        set_global_state(caller_state)
