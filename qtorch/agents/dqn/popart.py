"""PopArt (van Hasselt et al. 2016): the network learns standardized targets, whatever the reward's unit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qtorch.agents.dqn.networks import QNetwork
from qtorch.kernels.primitives import get_accumulator_dtype
from qtorch.types import StateDict

_RATE = 0.0025  # of the moving averages, in each update
_MIN_RELATIVE_VARIANCE = 1e-4  # of the targets' mean square, for when they are almost constant
# A rare reward barely changes the variance, and the outputs could not reach it at that scale.
_MAX_NORMALIZED_REWARD = 5.0


def invert_scale(scale: Tensor) -> Tensor:
    """Return 1 / scale, or 0 where the scale is 0, as it is until a target differs from 0."""
    return scale.reciprocal().nan_to_num(posinf=0)


class PopArt:
    def __init__(self, networks: Sequence[QNetwork]) -> None:
        """All of `networks` get the same statistics."""
        self._networks, scale = networks, networks[0].value_scale
        # Moving averages of 1, the target and its square. The first corrects the initial bias.
        self._moments = scale.new_zeros(3, *scale.shape, dtype=get_accumulator_dtype(scale.device))
        self._max_reward = torch.zeros_like(scale)  # in magnitude

    def observe_rewards(self, reward: Tensor) -> None:
        torch.maximum(self._max_reward, reward.abs().amax(1, keepdim=True), out=self._max_reward)

    def update(self, td_target: Tensor, active: Tensor, update_count: int) -> None:
        """Follow the targets, [L, B], as `update_count` updates would, and keep Q the same.

        active: the learners that are not frozen, [L, 1].
        """
        values = td_target.to(self._moments.dtype)
        moments = torch.stack([torch.ones_like(values), values, values.square()]).mean(-1, keepdim=True)
        self._moments.copy_(
            self._moments.lerp(moments, 1 - (1 - _RATE) ** update_count).where(active, self._moments)
        )
        mean, mean_square = self._moments[1:] / self._moments[0]
        deviation = (mean_square - mean * mean).maximum(mean_square * _MIN_RELATIVE_VARIANCE).sqrt().float()
        old_offset, old_scale = self._networks[0].value_offset, self._networks[0].value_scale
        offset = mean.float().where(active, old_offset)
        scale = deviation.maximum(self._max_reward / _MAX_NORMALIZED_REWARD).where(active, old_scale)
        factor = (old_scale * invert_scale(scale)).where(active, 1)
        shift = (old_offset - offset) * invert_scale(scale)
        for network in self._networks:
            network.body.rescale(factor.unsqueeze(-1), shift.unsqueeze(-1))
            network.value_offset.copy_(offset)
            network.value_scale.copy_(scale)

    def state_dict(self) -> StateDict:
        return {"value_moments": self._moments, "max_reward": self._max_reward}
