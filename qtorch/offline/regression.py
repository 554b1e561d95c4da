"""Weighted least squares on K features of the state: one-hot for finite states, and random for others.

With features Φ, [N, K], and weights W, the Gram matrix is G = ΦᵀWΦ. Tensors are float64.
"""

from collections.abc import Callable

import torch
from torch import Tensor

type LinearMap = Callable[[Tensor], Tensor]  # from [K] to [K]
_RIDGE = 0.03  # in rows
_INPUTS_PER_FEATURE, _SLOPE = 3, 2.0  # the slope is for each standard deviation of an input


class TableRegression:
    """`features` are state indices, [N]. There are `size` states."""

    def __init__(self, features: Tensor, weights: Tensor, size: int) -> None:
        self.features, self.weights, self._size = features, weights, size
        totals = self.sum_features(features, weights)
        self.is_unknown, self._inverse = totals == 0, 1 / totals.where(totals > 0, torch.inf)
        self._total = float(totals.sum()) or 1.0
        self.leverages = (1 / totals)[features]

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return coefficients[features]

    def sum_features(self, features: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(self._size).scatter_add_(0, features, weights)

    def _solve(self, sums: Tensor) -> Tensor:
        """A state with no rows gets the mean of all rows."""
        return sums * self._inverse + self.is_unknown * sums.sum() / self._total

    def _solve_transposed(self, occupancy: Tensor) -> Tensor:
        return occupancy * self._inverse + (occupancy * self.is_unknown).sum() / self._total

    def fit(self, targets: Tensor) -> Tensor:
        return self._solve(self.sum_features(self.features, self.weights * targets))

    def compute_row_weights(self, occupancy: Tensor) -> Tensor:
        """Return w, [N], such that w · targets = occupancy · fit(targets)."""
        return self.weights * self.predict(self.features, self._solve_transposed(occupancy))

    def fit_transition(self, next_features: Tensor, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        """Return the map from coefficients to the fit of their discounted next values, and its transpose."""
        weights = self.weights * discounts
        keys, indices = (self.features * self._size + next_features)[weights > 0].unique(return_inverse=True)
        weights = weights.new_zeros(len(keys)).scatter_add_(0, indices, weights[weights > 0])
        states, next_states = keys // self._size, keys % self._size
        return (
            lambda values: self._solve(self.sum_features(states, weights * values[next_states])),
            lambda occupancy: self.sum_features(
                next_states, weights * self._solve_transposed(occupancy)[states]
            ),
        )


class LinearRegression:
    """`features` are [N, K], and the first is constant."""

    def __init__(self, features: Tensor, weights: Tensor, size: int) -> None:
        self.features, self.weights = features, weights
        self.is_unknown, self._weighted = torch.zeros(size, dtype=torch.bool), features.T * weights
        ridge = weights.new_full((size,), _RIDGE)
        ridge[0] = 1e-12  # so that adding a constant to the targets adds it to the fit
        self._inverse = (self._weighted @ features + ridge.diag()).inverse()
        self.leverages = (features @ self._inverse * features).sum(1)

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return features @ coefficients

    def sum_features(self, features: Tensor, weights: Tensor) -> Tensor:
        return weights @ features

    def fit(self, targets: Tensor) -> Tensor:
        return self._inverse @ (self._weighted @ targets)

    def compute_row_weights(self, occupancy: Tensor) -> Tensor:
        return occupancy @ self._inverse @ self._weighted

    def fit_transition(self, next_features: Tensor, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        matrix = self._inverse @ (self._weighted * discounts @ next_features)
        return matrix.mv, matrix.T.mv


type Regression = TableRegression | LinearRegression


def create_random_features(inputs: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Return [N, size] for `inputs`, [N, D]: soft thresholds, on sums of one to three inputs."""
    inputs = inputs.double()
    inputs = ((inputs - inputs.mean(0)) / inputs.std(0)).nan_to_num(0, 0, 0)
    columns = torch.randint(inputs.shape[1], (size, _INPUTS_PER_FEATURE), generator=generator)
    columns[:, 0] = torch.arange(size) * max(1, inputs.shape[1] // size) % inputs.shape[1]
    slopes = _SLOPE * torch.randn(columns.shape, generator=generator, dtype=torch.float64)
    slopes *= torch.arange(_INPUTS_PER_FEATURE) <= _INPUTS_PER_FEATURE * torch.arange(size)[:, None] / size
    projections = inputs @ inputs.new_zeros(size, inputs.shape[1]).scatter_add_(1, columns, slopes).T
    # Each threshold passes through a random row, so the features are densest where the rows are.
    thresholds = projections[torch.randint(len(inputs), (size,), generator=generator), torch.arange(size)]
    return (projections - thresholds).tanh_()
