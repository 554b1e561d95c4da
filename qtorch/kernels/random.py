"""Random numbers: counter-based ones for kernels, and a private torch generator for other agents."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from qtorch.kernels.primitives import Value, cos, gather, load, log, minimum, sqrt, store, to_float, where

# SplitMix64's constants (Steele, Lea and Flood 2014), as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_STREAM_OFFSETS = tuple((index * _INCREMENT + 2**63) % 2**64 - 2**63 for index in range(5))
SAMPLE_RANGE = 2**24
LARGEST_UNIFORM = 1 - 2**-24
_GLOBAL_GENERATOR_LOCK = RLock()


def derive_seed(*keys: int) -> int:
    """Return an independent 32-bit seed for each tuple of keys, such as a run's seed and a step."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def _mix_bits(bits: Value) -> Value:
    """The masks turn the arithmetic shifts into logical ones."""
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND_MULTIPLIER
    return bits ^ ((bits >> 31) & (2**33 - 1))


def _hash_counter(counter: Value, stream: int) -> Value:
    """Streams 2k and 2k + 1 share a hash."""
    return _mix_bits(counter + _STREAM_OFFSETS[stream >> 1])


def create_counters(seed: int, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return the first counter of each lane, [L, N]. It depends only on (seed, learner, environment)."""
    learners = _mix_bits((torch.arange(shape[0])[:, None] + (seed << 24)) * _INCREMENT)
    return _mix_bits(learners + torch.arange(shape[1]) * _INCREMENT).to(device)


def advance_counter(counters: Tensor, lane: Value) -> Value:
    """Return the lane's next counter, which is good for streams 0 to 7."""
    counter = load(counters, lane) + _STREAM_OFFSETS[4]
    store(counters, lane, counter)
    return counter


def sample_bits(counter: Value, stream: int) -> Value:
    """Return an integer in [0, 2^24)."""
    return (_hash_counter(counter, stream) >> (40 - 24 * (stream & 1))) & (SAMPLE_RANGE - 1)


def sample_uniform(counter: Value, stream: int) -> Value:
    """Return a float32 in [0, 1)."""
    return to_float(sample_bits(counter, stream)) * 2.0**-24


def sample_normal(counter: Value, stream: int) -> Value:
    """Return a standard normal value by the Box-Muller transform, from `stream` and `stream + 1`."""
    radius = sqrt(-2.0 * log(1.0 - sample_uniform(counter, stream)))
    return radius * cos(6.2831853 * sample_uniform(counter, stream + 1))


def sample_integer(count: Value, counter: Value, stream: int) -> Value:
    """Return an integer in [0, count), for count < 2^31, from the same hash as `stream` and `stream + 1`."""
    return ((_hash_counter(counter, stream) & (2**32 - 1)) * count) >> 32


def sample_categorical(cdf: Tensor, offset: Value, count: int, search_depth: int, bits: Value) -> Value:
    """Sample by binary search in the `count` cumulative probabilities at `cdf[offset:]`, times SAMPLE_RANGE.

    search_depth is ⌈log2(count)⌉, or 0 if the categories are equally likely, which needs no `cdf`.
    """
    if search_depth == 0:
        return (bits * count) >> 24
    index = bits & 0
    if search_depth <= 2:  # counting has neither dependent reads nor branches
        for category in range(count - 1):
            index = index + (gather(cdf, offset + category) <= bits)
        return index
    for level in range(search_depth):
        candidate = minimum(index + (1 << (search_depth - 1 - level)), count - 1)
        index = where(gather(cdf, offset + candidate - 1) <= bits, candidate, index)
    return index


class RandomStream:
    """A torch generator that leaves the global one unchanged. A checkpoint stores its state."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self.generator = torch.Generator(device).manual_seed(seed)

    def roll(self, *shape: int) -> Tensor:
        """Return uniform numbers in [0, 1)."""
        return torch.rand(shape, generator=self.generator, device=self.device)


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """torch.nn layers use torch's global generators, whose state belongs to the caller and its threads."""
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with _GLOBAL_GENERATOR_LOCK, torch.random.fork_rng(devices, device_type=device_type):
        torch.default_generator.manual_seed(seed)
        if devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
