"""The images among an observation's arrays."""

import math
from typing import NamedTuple

from torch import Tensor

from qtorch.spaces.observations import Observations

_MIN_IMAGE_SIZE = 5


class ImageLayout(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool = False
    start: int = 0  # its first column in the observation

    @property
    def columns(self) -> range:
        return range(self.start, self.start + math.prod(self[:3]))

    def unflatten(self, columns: Tensor) -> Tensor:
        """View [..., D] as [..., H, W, C]."""
        if self.channels_first:
            return columns.unflatten(-1, (self.channels, self.height, self.width)).movedim(-3, -1)
        return columns.unflatten(-1, self[:3])


def detect_images(observations: Observations) -> list[ImageLayout]:
    """An image has three axes, with the channels on the smaller outer one, or two axes of integers."""
    images, start = [], 0
    for shape, dtype in observations.list_arrays():
        if len(shape) == 3 and shape[0] < min(shape[1:]):
            images.append(ImageLayout(shape[1], shape[2], shape[0], True, start))
        elif len(shape) == 3 or (len(shape) == 2 and not dtype.startswith("float")):
            images.append(ImageLayout(shape[0], shape[1], math.prod(shape[2:]), False, start))
        start += math.prod(shape)
    return [image for image in images if min(image[:2]) >= _MIN_IMAGE_SIZE]
