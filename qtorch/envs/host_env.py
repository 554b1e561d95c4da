"""What the vector environments that call the user's Python code have in common."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.envs.encoded_env import EnvConstructor
from qtorch.envs.global_random import GlobalRandomStream
from qtorch.types import EnvKernel, EnvRequest, StateDict, copy_state, create_step_buffers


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
        if (
            constructor.masked
        ):  # the first L·N rows are for `observation`, and the rest for `next_observation`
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
