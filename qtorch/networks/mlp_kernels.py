"""The forward and backward passes of mlp.py as loops for the fused backend, one learner at a time.

A torch op costs microseconds at any size, which is more than the arithmetic of these layers. Every hidden
width is a multiple of VECTOR_WIDTH. Each tensor is a flat buffer; the comments give its logical shape.
"""

from typing import Any, NamedTuple

from qtorch.kernels.primitives import Batch, clear_row, iterate_learners, minimum, sqrt, to_float
from qtorch.kernels.simd import (
    VECTOR_WIDTH,
    Vector,
    fill_vector,
    load_vector,
    select_positive,
    store_vector,
    sum_vector,
)
from qtorch.networks.mlp import ADVANTAGE_WEIGHT, VARIANCE_EPSILON

type Buffer = Any  # a tensor, whose elements are plain numbers inside the kernel
# The backward pass's temporary matrices: the gradients of a layer's output and of its linear part, and Wᵀ.
_UPSTREAM, _LINEAR, _TRANSPOSED, SCRATCH_MATRIX_COUNT = range(4)


class _Matrix(NamedTuple):
    """A row-major view of a buffer."""

    buffer: Buffer
    offset: int
    width: int

    def load_columns(self, row: int, column: int) -> Vector:
        return load_vector(self.buffer, self.offset + row * self.width + column)

    def store_columns(self, row: int, column: int, vector: Vector) -> None:
        store_vector(self.buffer, self.offset + row * self.width + column, vector)

    def add_to_columns(self, row: int, column: int, vector: Vector) -> None:
        self.store_columns(row, column, self.load_columns(row, column) + vector)


def _multiply(
    result: _Matrix, left: _Matrix, right: _Matrix, row_count: int, inner_count: int, transpose_left: bool
) -> None:
    """Write left·right, or leftᵀ·right, accumulating four rows of `result` in registers."""
    row_stride, inner_stride = (1, left.width) if transpose_left else (left.width, 1)
    for column in range(0, right.width, VECTOR_WIDTH):
        for row0 in range(0, row_count, 4):
            last = row_count - 1  # an incomplete tile repeats the last row
            row1, row2, row3 = minimum(row0 + 1, last), minimum(row0 + 2, last), minimum(row0 + 3, last)
            sum0 = sum1 = sum2 = sum3 = fill_vector(0.0)
            for inner in range(inner_count):
                vector, start = right.load_columns(inner, column), left.offset + inner * inner_stride
                sum0 = sum0 + vector * left.buffer[start + row0 * row_stride]
                sum1 = sum1 + vector * left.buffer[start + row1 * row_stride]
                sum2 = sum2 + vector * left.buffer[start + row2 * row_stride]
                sum3 = sum3 + vector * left.buffer[start + row3 * row_stride]
            result.store_columns(row0, column, sum0)
            result.store_columns(row1, column, sum1)
            result.store_columns(row2, column, sum2)
            result.store_columns(row3, column, sum3)


def _multiply_rows(left: _Matrix, left_row: int, right: _Matrix, right_row: int) -> Any:
    """Return the dot product of two rows."""
    total = fill_vector(0.0)
    for column in range(0, left.width, VECTOR_WIDTH):
        total = total + left.load_columns(left_row, column) * right.load_columns(right_row, column)
    return sum_vector(total)


class ForwardPass(NamedTuple):
    """K is the number of hidden layers, and H the largest of their widths."""

    parameters: Buffer  # [L, P]
    parameter_count: int
    widths: Buffer  # [K + 2]: of the input, of each hidden layer, and 1 + A
    offsets: Buffer  # [K + 1]: of each layer's weights among the P parameters
    layer_count: int  # K
    max_width: int  # H
    batch_size: int
    dense: Buffer  # [L, B, D]
    dense_width: int  # D
    indices: Buffer  # [L, B, C]
    index_count: int  # C
    # The activations have a slot for each learner if a backward pass follows, and otherwise for each thread.
    normalized: Buffer  # [slots, K, B·H]: the hidden layers before the ReLU
    rectified: Buffer  # [slots, K, B·H]
    inverse_norms: Buffer  # [slots, K, B]
    keeps_activations: int
    outputs: Buffer  # [L, B, A]

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            slot = learner if self.keeps_activations else batch.worker
            for layer in range(self.layer_count):
                self.apply_hidden_layer(learner, slot, layer)
            self.apply_head(learner, slot)

    def get_weights(self, buffer: Buffer, learner: int, layer: int) -> _Matrix:
        """View in `buffer` a hidden layer's [inputs + 1, outputs] matrix, or the head's [1 + A, inputs]."""
        offset = learner * self.parameter_count + self.offsets[layer]
        return _Matrix(buffer, offset, self.widths[minimum(layer + 1, self.layer_count)])

    def get_activations(self, buffer: Buffer, slot: int, layer: int) -> _Matrix:
        offset = (slot * self.layer_count + layer) * self.batch_size * self.max_width
        return _Matrix(buffer, offset, self.widths[layer + 1])

    def get_inputs(self, learner: int, slot: int, layer: int) -> _Matrix:
        if layer == 0:
            return _Matrix(self.dense, learner * self.batch_size * self.dense_width, self.dense_width)
        return self.get_activations(self.rectified, slot, layer - 1)

    def apply_hidden_layer(self, learner: int, slot: int, layer: int) -> None:
        inputs, weights = (
            self.get_inputs(learner, slot, layer),
            self.get_weights(self.parameters, learner, layer),
        )
        x = self.get_activations(self.normalized, slot, layer)
        rectified = self.get_activations(self.rectified, slot, layer)
        _multiply(x, inputs, weights, self.batch_size, inputs.width, False)
        bias_row, index_count = self.widths[layer], self.index_count if layer == 0 else 0
        first_norm = (slot * self.layer_count + layer) * self.batch_size
        for row in range(self.batch_size):
            squares, first_index = fill_vector(0.0), (learner * self.batch_size + row) * index_count
            for column in range(0, x.width, VECTOR_WIDTH):
                vector = x.load_columns(row, column) + weights.load_columns(bias_row, column)
                for group in range(index_count):
                    vector = vector + weights.load_columns(self.indices[first_index + group], column)
                x.store_columns(row, column, vector)
                squares = squares + vector * vector
            self.inverse_norms[first_norm + row] = sum_vector(squares) / to_float(x.width)
        for index in range(first_norm, first_norm + self.batch_size):  # a separate loop vectorizes
            self.inverse_norms[index] = 1.0 / sqrt(self.inverse_norms[index] + VARIANCE_EPSILON)
        for row in range(self.batch_size):
            for column in range(0, x.width, VECTOR_WIDTH):
                vector = x.load_columns(row, column) * self.inverse_norms[first_norm + row]
                x.store_columns(row, column, vector)
                rectified.store_columns(row, column, select_positive(vector, vector))

    def apply_head(self, learner: int, slot: int) -> None:
        features = self.get_inputs(learner, slot, self.layer_count)
        action_count = self.widths[self.layer_count + 1] - 1
        weights = self.get_weights(self.parameters, learner, self.layer_count)
        bias = weights.offset + (1 + action_count) * weights.width
        for row in range(self.batch_size):
            value = _multiply_rows(features, row, weights, 0) + self.parameters[bias]
            for action in range(action_count):
                advantage = (
                    _multiply_rows(features, row, weights, 1 + action) + self.parameters[bias + 1 + action]
                )
                index = (learner * self.batch_size + row) * action_count + action
                self.outputs[index] = value + ADVANTAGE_WEIGHT * advantage


class BackwardPass(NamedTuple):
    forward: ForwardPass
    output_gradient: Buffer  # [L, B, A]
    gradient: Buffer  # [L, P]
    # For each thread, the matrices that serve one layer at a time, `scratch_size` values apart.
    scratch: Buffer
    scratch_size: int

    def run(self, batch: Batch) -> None:
        for learner in iterate_learners(batch):
            clear_row(self.gradient, learner, self.forward.parameter_count)
            self.backpropagate_head(learner, batch.worker)
            for layer in range(self.forward.layer_count - 1, -1, -1):
                self.backpropagate_hidden_layer(learner, batch.worker, layer)

    def get_scratch(self, worker: int, index: int, width: int) -> _Matrix:
        return _Matrix(self.scratch, (worker * SCRATCH_MATRIX_COUNT + index) * self.scratch_size, width)

    def backpropagate_head(self, learner: int, worker: int) -> None:
        forward, layer = self.forward, self.forward.layer_count
        features, width = forward.get_inputs(learner, learner, layer), forward.widths[layer + 1]
        gradient = forward.get_weights(self.gradient, learner, layer)
        bias, head = gradient.offset + width * gradient.width, self.get_scratch(worker, _LINEAR, width)
        for row in range(forward.batch_size):
            total = 0.0
            for action in range(width - 1):
                value = self.output_gradient[(learner * forward.batch_size + row) * (width - 1) + action]
                self.scratch[head.offset + row * width + 1 + action] = ADVANTAGE_WEIGHT * value
                self.gradient[bias + 1 + action] += ADVANTAGE_WEIGHT * value
                total += value
            self.scratch[head.offset + row * width] = total
            self.gradient[bias] += total
        weights = forward.get_weights(forward.parameters, learner, layer)
        _multiply(gradient, head, features, width, forward.batch_size, True)
        _multiply(
            self.get_scratch(worker, _UPSTREAM, features.width),
            head,
            weights,
            forward.batch_size,
            width,
            False,
        )

    def backpropagate_hidden_layer(self, learner: int, worker: int, layer: int) -> None:
        forward = self.forward
        inputs = forward.get_inputs(learner, learner, layer)
        x = forward.get_activations(forward.normalized, learner, layer)
        rectified = forward.get_activations(forward.rectified, learner, layer)
        gradient = forward.get_weights(self.gradient, learner, layer)
        upstream, linear = (
            self.get_scratch(worker, _UPSTREAM, x.width),
            self.get_scratch(worker, _LINEAR, x.width),
        )
        bias_row, index_count = forward.widths[layer], forward.index_count if layer == 0 else 0
        first_norm = (learner * forward.layer_count + layer) * forward.batch_size
        for row in range(forward.batch_size):
            projection = _multiply_rows(upstream, row, rectified, row) / to_float(x.width)
            inverse_norm = forward.inverse_norms[first_norm + row]
            first_index = (learner * forward.batch_size + row) * index_count
            for column in range(0, x.width, VECTOR_WIDTH):
                normalized = x.load_columns(row, column)
                vector = select_positive(normalized, upstream.load_columns(row, column))
                vector = (vector - normalized * projection) * inverse_norm
                linear.store_columns(row, column, vector)
                gradient.add_to_columns(bias_row, column, vector)
                for group in range(index_count):
                    gradient.add_to_columns(forward.indices[first_index + group], column, vector)
        _multiply(gradient, inputs, linear, inputs.width, forward.batch_size, True)
        if layer > 0:
            weights = forward.get_weights(forward.parameters, learner, layer)
            transposed = self.get_scratch(worker, _TRANSPOSED, inputs.width)
            for start in range(
                0, inputs.width, 8
            ):  # more rows at a time would compete for the same cache sets
                for column in range(x.width):
                    for row in range(start, start + 8):
                        weight = forward.parameters[weights.offset + row * x.width + column]
                        self.scratch[transposed.offset + column * inputs.width + row] = weight
            result = self.get_scratch(worker, _UPSTREAM, inputs.width)
            _multiply(result, linear, transposed, forward.batch_size, x.width, False)
