"""Fitted value iteration for a fixed policy (compare Duan et al. 2020), with the delta method's interval.

V(s) is the regression of r + V(s′) on the rows whose action is the policy's. The behavior is the policy
for which that is every row, so one estimator scores both.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.logs.table import factorize
from qtorch.offline.episodes import Sample

type LinearMap = Callable[[Tensor], Tensor]
_RIDGE = 0.03  # in rows
TOLERANCE = 1e-6  # relative to the values
# Of the rewards' variation with a continuous state, this share may pass for an effect of the actions.
_CONFOUNDED_SHARE = 0.03


def create_sparse_map(rows: Any, columns: Any, weights: Any, height: int, width: int) -> LinearMap:
    """Return the product with a sparse matrix. The weights of repeated entries add up."""
    keys, indices = factorize(np.asarray(rows) * width + np.asarray(columns))
    starts, values = np.searchsorted(keys, np.arange(height + 1) * width), np.bincount(indices, weights)
    offsets, positions, entries = map(torch.from_numpy, (starts, keys % width, values))
    with warnings.catch_warnings(action="ignore"):  # torch announces that sparse tensors are in beta
        return torch.sparse_csr_tensor(offsets, positions, entries.double(), (height, width)).mv


class _LinearRegression:
    """Weighted least squares on K features, of which the first is constant. Tensors are float64."""

    def __init__(self, features: Tensor, weights: Tensor) -> None:
        """features: [2, N, K], of the states and of their successors."""
        (self.states, self.successors), self.weights = features, weights
        ridge = weights.new_full(features.shape[2:], _RIDGE)
        ridge[0] = 1e-12  # so that adding a constant to the targets adds it to the fit
        self._inverse = (self.states.T * weights @ self.states + ridge.diag()).inverse()
        self.leverages, self.is_unknown = (self.states @ self._inverse * self.states).sum(1), ridge < 0

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return features @ coefficients

    def sum_features(self, weights: Tensor) -> Tensor:
        return weights @ self.states

    def solve(self, sums: Tensor, transposed: bool = False) -> Tensor:
        return self._inverse @ sums

    def sum_transitions(self, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        """Return the products with Σ weight · discount · φ(s) φ(s′)ᵀ, and with its transpose."""
        matrix = self.states.T * (self.weights * discounts) @ self.successors
        return matrix.mv, matrix.T.mv


class _TableRegression(_LinearRegression):
    """The same on one-hot features, given as indices, [2, N]. A state with no rows gets the mean."""

    def __init__(self, features: Tensor, weights: Tensor) -> None:
        (self.states, self.successors), self.weights, self._size = features, weights, int(features.max()) + 1
        totals = self.sum_features(weights)
        self.leverages, self.is_unknown = (1 / totals)[self.states], totals == 0
        self._inverse, self._total = (1 / totals).where(totals > 0, 0), float(totals.sum()) or 1.0

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return coefficients[features]

    def sum_features(self, weights: Tensor) -> Tensor:
        return self.states.bincount(weights, self._size)

    def solve(self, sums: Tensor, transposed: bool = False) -> Tensor:
        unknown_sums = (sums * self.is_unknown).sum() if transposed else sums.sum() * self.is_unknown
        return sums * self._inverse + unknown_sums / self._total

    def sum_transitions(self, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        is_used, size = (weights := self.weights * discounts) > 0, self._size
        states, successors, weights = self.states[is_used], self.successors[is_used], weights[is_used]
        forward = create_sparse_map(states, successors, weights, size, size)
        return forward, create_sparse_map(successors, states, weights, size, size)


class Evaluation(NamedTuple):
    """Each tensor is [N] and, except the first two, holds the rows' shares of a sum."""

    episodes: Tensor
    td_errors: Tensor  # of every row, whatever its action
    values: Tensor
    influences: Tensor  # of the value's error
    weights: Tensor  # of the expected steps
    unsupported: Tensor  # of the steps for which no row has the policy's action
    hidden_variances: Tensor  # of the variance that the residuals of small samples do not show
    biases: Tensor  # of a bound on the confounding that the features do not remove

    def subtract(self, other: "Evaluation") -> "Evaluation":
        return self._replace(values=self.values - other.values, influences=self.influences - other.influences)

    def compute_margins(self, quantile: float) -> Tensor:
        """Return the distances from the value to the ends of its interval, [2]."""
        influences, weights, td_errors = self.influences, self.weights, self.td_errors
        variance = self.episodes.bincount(influences).square().sum().maximum(influences.square().sum())
        # Rare outcomes may be missing from the policy's rows, so each side allows for one more extreme row.
        extremes = torch.stack(td_errors.aminmax()) * weights.square().sum() / weights.abs().sum()
        deviations = (variance + self.hidden_variances.sum() + extremes.square()).sqrt()
        # A step with no evidence may be off by a typical TD error.
        bias = self.biases.sum() + self.unsupported.sum().abs() * td_errors.square().mean().sqrt()
        return (quantile * deviations + bias).nan_to_num(torch.inf)


def _iterate_powers(apply: LinearMap, term: Tensor, count: int) -> Iterator[Tensor]:
    """Yield x, Mx, ..., M^(count−1)·x. Once they are geometric, M is no longer applied."""
    ratio, is_geometric = 0.0, False
    for remaining in range(count, 0, -1):
        yield term
        previous, term = term, ratio * term if is_geometric else apply(term)
        if not is_geometric:
            norm = float(term.norm(1))
            ratio = norm and norm / float(previous.norm(1))
            is_geometric = float(term.dist(ratio * previous, 1)) <= TOLERANCE * norm / remaining


def evaluate_policy(sample: Sample, horizon: int, features: Tensor, is_match: Tensor | None) -> Evaluation:
    """is_match: where the logged action is the policy's, [N]; None for the behavior."""
    rewards, discounts, start_weights = sample.rewards, sample.discounts, sample.start_weights
    regression_type = _TableRegression if features.dim() == 2 else _LinearRegression

    def create_regression(weights: Tensor) -> tuple[_LinearRegression, Tensor | bool]:
        """Also return where the policy's rows amount to less than one. There, the behavior stands in."""
        if is_match is None:
            return regression_type(features, weights), False
        is_unsupported = regression_type(features, weights * is_match).leverages > 1
        ratios = is_match / sample.propensities.nan_to_num(1)
        return regression_type(features, weights * ratios.where(~is_unsupported, 1)), is_unsupported

    inner, inner_unsupported = final, final_unsupported = create_regression(sample.inner_weights)
    if not sample.final_weights.equal(sample.inner_weights):
        final, final_unsupported = create_regression(sample.final_weights)
    back_up, propagate = inner.sum_transitions(discounts)

    # Backward from the last step. Each row's TD error uses the values of its own step.
    values, td_errors = final.solve(final.sum_features(final.weights * rewards)), rewards.clone()
    mean_rewards, steps = final.predict(final.states, values), sample.steps % max(1, horizon - 1)
    rows_by_step = list(steps.argsort().split(steps.bincount(minlength=horizon - 1).tolist()))
    first_change = inner.solve(inner.sum_features(inner.weights * rewards) + back_up(values)) - values
    for change in _iterate_powers(lambda x: inner.solve(back_up(x)), first_change, horizon - 1):
        if len(index := rows_by_step.pop()):
            next_values = discounts[index] * inner.predict(inner.successors[index], values)
            td_errors[index] += next_values - inner.predict(inner.states[index], values + change)
        values = values + change
    td_errors = td_errors.where((sample.inner_weights > 0) & (horizon > 1), rewards - mean_rewards)
    start_values = start_weights * inner.predict(inner.states, values)
    influences = start_values - start_weights * start_values.sum() / start_weights.sum()

    occupancy = last = torch.zeros_like(values)
    for each in _iterate_powers(
        lambda x: propagate(inner.solve(x, True)), inner.sum_features(start_weights), horizon
    ):
        occupancy, last = occupancy + last, each
    weights, unsupported, hidden_variances = rewards.new_zeros(3, len(rewards))
    for regression, is_unsupported, visits, residuals in (
        (inner, inner_unsupported, occupancy, td_errors),
        (final, final_unsupported, last, rewards - mean_rewards),
    ):
        row_weights = regression.weights * inner.predict(inner.states, regression.solve(visits, True))
        influences, weights = influences + row_weights * residuals, weights + row_weights
        unsupported += row_weights * is_unsupported + visits[regression.is_unknown].sum() / len(weights)
        # The fit absorbs a share of each row's noise, its leverage. The pooled variance replaces that.
        is_used = regression.weights > 0
        leverages = (regression.weights * regression.leverages).where(is_used, 0)
        square_sum = residuals[is_used].square().sum() + td_errors.square().mean()
        hidden_variances += row_weights**2 * leverages * square_sum / (is_used.sum() - leverages.sum() + 1)
    is_confounded = features.dim() > 2 and sample.propensities.isnan().all()
    biases = weights * is_confounded * _CONFOUNDED_SHARE * mean_rewards.std(correction=0)
    return Evaluation(
        sample.episodes, td_errors, start_values, influences, weights, unsupported, hidden_variances, biases
    )
