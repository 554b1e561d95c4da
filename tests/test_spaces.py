import json
import pickle
import time
from dataclasses import asdict

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from qtorch.agents.dqn.preprocessing import Preprocessor
from qtorch.errors import UsageError
from qtorch.kernels.discretizer import compute_states, create_discretizer
from qtorch.spaces import Actions, Observations

MIXED = spaces.Dict(level=spaces.Discrete(3), reading=spaces.Box(0, 1, (2,)))
discrete_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.integers(1, 2)),
    st.builds(lambda start: spaces.MultiDiscrete([2, 3], start=[start, 0]), st.integers(-3, 3)),
    st.builds(lambda low: spaces.Box(low, low + 2, (1, 2), np.int64), st.integers(-3, 3)),
)


@given(st.lists(discrete_spaces, min_size=1, max_size=3), st.sampled_from(["dict", "tuple", "single"]))
def test_finite_observations_encode_as_numpy_ravels_them(parts, nesting):
    parts = parts[:1] if nesting == "single" else parts
    space = {"dict": lambda: spaces.Dict(list(enumerate(parts))), "tuple": lambda: spaces.Tuple(parts)}.get(
        nesting, lambda: parts[0]
    )()
    space.seed(0)
    observations = Observations.of(space)
    for sample in [space.sample() for _ in range(12)] * 2:  # the second pass reads the cache
        leaves = [sample] if nesting == "single" else [sample[index] for index in range(len(parts))]
        digits = (np.concatenate(leaves, axis=None) - observations.low).astype(int)
        index = observations.encode(sample)
        assert type(index) is int and index == np.ravel_multi_index(digits, observations.levels)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (4,)),
        spaces.Box(-1, 1, (5, 6), np.float64),
        spaces.Box(0, 1, (10, 10, 4), bool),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
    ],
    ids=str,
)
def test_arrays_keep_their_shape_and_dtype_and_are_copied(space):
    observations, sample = Observations.of(space), space.sample()
    encoded = observations.encode(sample)
    assert (observations.shape, observations.dtype) == (list(space.shape), space.dtype.name)
    assert encoded.dtype == np.float32 and not np.shares_memory(encoded, sample)
    np.testing.assert_array_equal(encoded, sample.astype(np.float32).ravel())
    assert pickle.loads(pickle.dumps(observations)) == observations


@pytest.mark.parametrize(
    ("space", "raw"),
    [
        *[(spaces.Discrete(3), raw) for raw in (3, -1, np.int64(3), 1.5, np.nan, "1", None, [1, 1])],
        (spaces.MultiDiscrete([2, 2]), 1),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0, 2)),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0,)),
        *[
            (spaces.Box(0, 1, (size,)), [value] * size)
            for size in (2, 40)
            for value in (np.nan, 1.1, -1, "a")
        ],
        (spaces.Box(-np.inf, np.inf, (1,)), [1e300]),
        (spaces.Box(0, 100, (40,), np.uint8), np.full(40, 101, np.uint8)),
        (MIXED, {"level": 1.5, "reading": [0, 0]}),
        (MIXED, {"reading": [0, 0]}),
    ],
)
def test_observation_outside_its_space_is_refused(space, raw):
    with pytest.raises(UsageError, match="outside its space"):
        Observations.of(space).encode(raw)


def test_strict_false_relaxes_only_the_continuous_columns_of_a_mixed_space():
    observations = Observations.of(MIXED)
    assert observations.encode({"level": 2, "reading": [-4, 7]}, strict=False).tolist() == [2, -4, 7]
    for raw in ({"level": 3, "reading": [0, 0]}, {"level": 0, "reading": [np.inf, 0]}):
        with pytest.raises(UsageError):
            observations.encode(raw, strict=False)


@pytest.mark.parametrize(
    "space",
    [spaces.Box(0, np.inf, (1,), dtype) for dtype in (np.int64, np.int32, np.int16)]
    + [spaces.Box(0, np.iinfo(dtype).max, (1,), dtype) for dtype in (np.int64, np.uint32)],
)
def test_unbounded_integer_axis_is_reported_as_unbounded(space):
    assert (Observations.of(space).low, Observations.of(space).high) == ([0], [np.inf])


def test_format_1_metadata_equals_the_same_space():
    image = Observations([[]], [0] * 4, [255] * 4, [False] * 4)
    assert image.shape == [4] and image == Observations.of(spaces.Box(0, 255, (2, 2), np.uint8))
    assert image != Observations.of(spaces.Box(0, 254, (2, 2), np.uint8))
    assert Observations([[]], [0], [2.0**63], [False]) == Observations.of(spaces.Box(0, np.inf, (1,), int))
    assert Actions([0], [2], [1]) == Actions.of(spaces.MultiDiscrete([2], dtype=np.int32))
    observations = Observations.of(MIXED)
    assert Observations.from_json(json.loads(json.dumps(asdict(observations)))) == observations


def test_large_boolean_space_is_described_in_linear_time():
    space = spaces.Box(0, 1, (700, 700), bool)
    start_time = time.process_time()
    assert not Observations.of(space).finite
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize(
    "space",
    [spaces.MultiDiscrete([2, 3], start=[-1, 4], dtype=dtype) for dtype in (np.int64, np.int32, np.int8)]
    + [spaces.MultiBinary([2, 1])],
    ids=str,
)
def test_every_action_index_decodes_to_a_distinct_valid_action(space):
    actions = Actions.of(space)
    decoded = [actions.decode(index) for index in range(actions.size)]
    assert all(space.contains(action) and action.dtype == space.dtype for action in decoded)
    assert len({action.tobytes() for action in decoded}) == actions.size


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.Discrete(3, start=2), np.int8([1, 0, 1])),
        (spaces.MultiDiscrete([2, 3]), (np.int8([1, 1]), np.int8([1, 1, 0]))),
        (spaces.MultiDiscrete([2, 2]), (np.int8([0, 1]), np.int8([1, 1]))),
        (
            spaces.MultiDiscrete([[2, 2], [3, 1]]),
            ((np.int8([1, 0]),) * 2, (np.int8([0, 1, 1]), np.int8([1]))),
        ),
        (spaces.MultiBinary(3), np.int8([0, 2, 1])),
    ],
    ids=str,
)
def test_flattened_mask_allows_what_gymnasium_samples(space, mask):
    space.seed(0)
    actions = Actions.of(space)
    allowed = {str(actions.decode(index)) for index in np.flatnonzero(actions.flatten_mask(mask))}
    assert allowed == {str(space.sample(mask)) for _ in range(100)}


@pytest.mark.parametrize("mask", [[1, 0], None, (), ([1, 1], [1, 1]), "abcdef", np.ones((6, 1))], ids=str)
def test_mask_of_the_wrong_size_is_refused(mask):
    with pytest.raises(UsageError, match="needs 6 entries"):
        Actions.of(spaces.MultiDiscrete([2, 3])).flatten_mask(mask)


@given(st.lists(discrete_spaces, min_size=1, max_size=3), st.booleans())
def test_each_finite_observation_has_a_distinct_index_key_and_one_hot_encoding(parts, as_dict):
    space = spaces.Dict({f"k{i}": part for i, part in enumerate(parts)}) if as_dict else spaces.Tuple(parts)
    space.seed(0)
    observations, samples = Observations.of(space), [space.sample() for _ in range(25)]
    preprocess = Preprocessor(observations, 1, [], is_built_in=False)
    indices = [observations.encode(sample) for sample in samples]
    vectors = list(map(tuple, preprocess(torch.tensor([indices])).dense[0].tolist()))
    expected = [spaces.flatten(space, sample).tobytes() for sample in samples]
    assert all(0 <= index < observations.size for index in indices)
    for encoded in (indices, vectors, list(map(observations.encode_key, samples))):
        assert len(set(expected)) == len(set(encoded)) == len(set(zip(expected, encoded, strict=True)))


@given(st.floats(-5, 5, width=32), st.floats(-5, 5, width=32))
def test_bins_equal_numpy_digitize(x, y):
    discretizer = create_discretizer((4, 8), ((-2, 2), (0, 4)))
    x, y = round(x, 2) + 0.003, round(y, 2) + 0.003
    expected = np.digitize(x, [-1, 0, 1]) * 8 + np.digitize(y, np.arange(1, 8) / 2)
    assert compute_states(discretizer, torch.tensor([[[x, y]]])).item() == expected
