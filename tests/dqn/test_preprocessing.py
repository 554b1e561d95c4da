import numpy as np
import pytest
import torch
from builders import make_agent
from gymnasium import spaces

from qtorch.spaces import Observations
from qtorch.spaces.observations import ImageLayout, detect_images

ACTIVE = torch.tensor([[True]])


def make_preprocessor(space, **settings):
    return make_agent(agent="mlp", space=space, **settings).learner.online.preprocessor


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_inputs_of_any_scale_are_standardized(scale):
    preprocessor = make_preprocessor(spaces.Box(-1e9, 1e9, (2,)))
    observation = (torch.randn(1, 500, 2) + 5) * torch.tensor([scale, 0])
    preprocessor.update_statistics(preprocessor.create_sums(), observation, ACTIVE)
    dense = preprocessor(observation).dense[0]
    assert dense.mean(0).tolist() == pytest.approx([0, 0], abs=1e-3)
    assert dense.std(0).tolist() == pytest.approx([1, 0], abs=1e-2)


def test_mixed_columns_are_standardized_binary_or_one_hot():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-99, 99, (1,)), spaces.Discrete(2)])
    preprocessor = make_preprocessor(space)
    observation = torch.tensor([[[-1.0, 10, 0], [1, 30, 1]]])
    preprocessor.update_statistics(preprocessor.create_sums(), observation, ACTIVE)
    assert preprocessor(observation).dense[0].tolist() == [[-1, 0, 1, 0, 0], [1, 1, 0, 0, 1]]


def test_zeros_that_replace_an_invalid_observation_give_a_valid_index():
    preprocessor = make_preprocessor(spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(99, start=100)]))
    assert -99 <= preprocessor(torch.zeros(1, 1, 2)).indices.item() < 0


def test_pixels_of_a_channel_share_their_statistics():
    preprocessor = make_preprocessor(spaces.Box(0, 255, (5, 5, 2), np.uint8), channels=(4,))
    images = torch.rand(1, 3, 5, 5, 2) * torch.tensor([255, 10])
    preprocessor.update_statistics(preprocessor.create_sums(), images.flatten(2), ACTIVE)
    expected = (images - images.mean((0, 1, 2, 3))) / images.std((0, 1, 2, 3), correction=0)
    torch.testing.assert_close(preprocessor(images.flatten(2)).images[0], expected.flatten(2))


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((10, 8, 4), np.uint8, ImageLayout(10, 8, 4)),
        ((3, 8, 9), np.float32, ImageLayout(8, 9, 3, channels_first=True)),
        ((6, 7), np.int8, ImageLayout(6, 7, 1)),
        ((30, 6), np.float32, None),
        ((3, 3, 2), np.uint8, None),
    ],
)
def test_images_are_detected_by_shape_and_dtype(shape, dtype, expected):
    assert detect_images(Observations.of(spaces.Box(0, 100, shape, dtype))) == [expected] * bool(expected)


def test_a_sparse_boolean_channel_is_standardized_for_the_convolutional_network():
    preprocessor = make_preprocessor(spaces.Box(0, 1, (5, 5, 1), np.bool_), channels=(4,))
    image = torch.tensor([[2**24]])  # the index of the image with only its first pixel set
    preprocessor.update_statistics(preprocessor.create_sums(), image, ACTIVE)
    # The mean is 1/25, and the variance 24/625.
    assert preprocessor(image).images[0][0, 0, :2].tolist() == pytest.approx([24**0.5, -(24**-0.5)])
