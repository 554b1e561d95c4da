"""What the vector environments that call the user's Python code share: buffers, masks and random state.

Some environments use the global generators instead of `self.np_random`, so those are seeded and restored.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.envs.encoded_env import EnvConstructor, seed_global_generators
from qtorch.types import EnvKernel, EnvRequest, StateDict, copy_state, create_step_buffers

# A thread holds this from installing its stream until it has finished calling the environment.
GLOBAL_RANDOM_LOCK = threading.RLock()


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
        generator = torch.default_generator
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


class HostEnv:
    kernel: EnvKernel | None = None

    def __init__(self, constructor: EnvConstructor, request: EnvRequest) -> None:
        self.errors: dict[int, str] = {}
        self._env_count, self._random_stream = request.env_count, GlobalRandomStream()
        self._resources = ExitStack()
        self._resources.callback(self._random_stream.close)
        shape, device = (request.learner_count, request.env_count), request.device
        observations, action_count = constructor.observations, constructor.actions.size
        lanes, masks, self._seen_masks = torch.arange(shape[0] * shape[1]).view(shape), None, None
        if constructor.masked:  # L·N rows for `observation`, and then L·N for `next_observation`
            masks = torch.ones(2 * lanes.numel(), action_count, dtype=torch.bool, device=device)
            if 0 < observations.size * action_count <= limits.TABLE_CELLS:
                self._seen_masks = masks.new_zeros(observations.size, action_count)
        self.buffers = create_step_buffers(shape, observations, action_count, masks, device)
        self.buffers.mask_index.copy_(lanes)
        self.buffers.next_mask_index.copy_(lanes + lanes.numel())

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def get_known_masks(self) -> Tensor | None:
        """An action that a state has never allowed has no learned value there."""
        seen = self._seen_masks
        return None if seen is None else (seen | ~seen.any(1, keepdim=True)).cpu()

    def state_dict(self) -> StateDict:
        return {} if self._seen_masks is None else {"seen": self._seen_masks}

    def load_state_dict(self, state: StateDict) -> None:
        """The caller resets before the next step."""
        copy_state(self.state_dict(), state)

    def close(self) -> None:
        self._resources.close()
