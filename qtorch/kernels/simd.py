"""SIMD vectors for fused kernels whose inner loops LLVM does not keep in registers, such as a matrix product.

A vector is VECTOR_WIDTH consecutive float32 values of a flat buffer. It supports +, − and *, also with a
scalar on the right. These tensor forms define the results; backends/simd_intrinsics.py compiles them.
"""

from typing import Any

import torch
from torch import Tensor

from qtorch.kernels.primitives import Value, scalar_form, sqrt

type Vector = Any
VECTOR_WIDTH = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 16  # two registers


def load_vector(buffer: Tensor, index: int) -> Vector:
    return buffer.view(-1)[index : index + VECTOR_WIDTH].clone()


def store_vector(buffer: Tensor, index: int, vector: Vector) -> None:
    buffer.view(-1)[index : index + VECTOR_WIDTH] = vector


def fill_vector(value: float) -> Vector:
    return torch.full((VECTOR_WIDTH,), value)


def sum_vector(vector: Vector) -> Any:
    return vector.sum()


def select_positive(condition: Vector, vector: Vector) -> Vector:
    """Return `vector`, with 0 where `condition` is at most 0. A NaN condition keeps the value."""
    return vector.masked_fill(condition <= 0, 0)


def compute_row_norm(buffer: Tensor, learner: Value, width: int) -> Value:
    """Return the Euclidean norm of `learner`'s row of `buffer`, [L, width]."""
    return torch.linalg.vector_norm(buffer, dim=1, keepdim=True)


@scalar_form(compute_row_norm)
def _(buffer: Any, learner: Value, width: int) -> Value:
    squares, stop = fill_vector(0.0), (learner + 1) * width
    remainder_start = stop - width % VECTOR_WIDTH
    for index in range(learner * width, remainder_start, VECTOR_WIDTH):
        squares = squares + load_vector(buffer, index) * load_vector(buffer, index)
    total = sum_vector(squares)
    for index in range(remainder_start, stop):
        total += buffer[index] * buffer[index]
    return sqrt(total)
