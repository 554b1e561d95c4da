"""Seeding and restoring the global generators, which some environments use instead of `self.np_random`."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, ClassVar

import numpy as np

# A thread holds this from installing its stream until it has finished calling the environment.
GLOBAL_RANDOM_LOCK = threading.RLock()


def seed_global_generators(seed: int) -> None:
    """`seed` is below 2^32. NumPy's seed differs, because it has the same algorithm as `random`."""
    random.seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)
    if torch := sys.modules.get("torch"):  # a worker process has it only if the environment imports it
        torch.default_generator.manual_seed(seed)


class GlobalRandomStream:
    """One vector environment's state of the global generators.

    Swapping the state costs more than a typical step, so a stream stays installed until another is.
    The caller's stream is installed again when the last other one closes.
    """

    installed: ClassVar["GlobalRandomStream"]
    _open_streams: ClassVar[list["GlobalRandomStream"]] = []
    _state: Any = None

    def install(self, seed: int | None = None) -> None:
        """The caller holds GLOBAL_RANDOM_LOCK. The first call needs `seed`."""
        generator = sys.modules["torch"].default_generator
        GlobalRandomStream.installed._state = random.getstate(), np.random.get_state(), generator.get_state()
        GlobalRandomStream.installed = self
        if self not in self._open_streams:
            self._open_streams.append(self)
        if seed is not None:
            seed_global_generators(seed)
        else:
            random.setstate(self._state[0])
            np.random.set_state(self._state[1])
            generator.set_state(self._state[2])

    @contextmanager
    def use(self, seed: int | None = None) -> Iterator[None]:
        with GLOBAL_RANDOM_LOCK:
            if seed is not None or GlobalRandomStream.installed is not self:
                self.install(seed)
            yield

    def close(self) -> None:
        with GLOBAL_RANDOM_LOCK:
            self._open_streams[:] = [stream for stream in self._open_streams if stream is not self]
            if GlobalRandomStream.installed is self:
                (self._open_streams or [_CALLER_STREAM])[-1].install()


GlobalRandomStream.installed = _CALLER_STREAM = GlobalRandomStream()


@contextmanager
def isolate_global_generators(seed: int) -> Iterator[None]:
    with closing(GlobalRandomStream()) as stream, stream.use(seed):
        yield
