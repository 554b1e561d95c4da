"""Fitted value iteration for a fixed policy (compare Duan et al. 2020), with the delta method's interval.

V(s) is the regression of r + V(s′) on the rows whose action is the policy's. The behavior is the policy
for which that is every row, so one estimator scores both.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

type LinearMap = Callable[[Tensor], Tensor]  # from [K] to [K]
_RIDGE = 0.03  # in rows
_INPUTS_PER_FEATURE, _SLOPE = 3, 2.0  # the slope is for each standard deviation of an input
TOLERANCE = 1e-6  # relative to the values
# Of the rewards' variation with a continuous state, this share may pass for an effect of the actions.
_CONFOUNDED_SHARE = 0.03


class _LinearRegression:
    """Weighted least squares on `features`, [N, K], of which the first is constant. Tensors are float64."""

    def __init__(self, features: Tensor, weights: Tensor, size: int) -> None:
        self.features, self.weights, self.is_unknown = features, weights, torch.zeros(size, dtype=torch.bool)
        ridge = weights.new_full((size,), _RIDGE)
        ridge[0] = 1e-12  # so that adding a constant to the targets adds it to the fit
        self._inverse = (features.T * weights @ features + ridge.diag()).inverse()
        self.leverages = (features @ self._inverse * features).sum(1)

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return features @ coefficients

    def sum_features(self, features: Tensor, weights: Tensor) -> Tensor:
        return weights @ features

    def solve(self, sums: Tensor, transposed: bool = False) -> Tensor:
        return self._inverse @ sums

    def fit(self, targets: Tensor) -> Tensor:
        return self.solve(self.sum_features(self.features, self.weights * targets))

    def fit_transition(self, next_features: Tensor, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        """Return the map from coefficients to the fit of their discounted next values, and its transpose."""
        matrix = self.solve(self.features.T * (self.weights * discounts) @ next_features)
        return matrix.mv, matrix.T.mv


class _TableRegression(_LinearRegression):
    """The same on one-hot features, which are given as indices, [N]. A state with no rows gets the mean."""

    def __init__(self, features: Tensor, weights: Tensor, size: int) -> None:
        self.features, self.weights, self._size = features, weights, size
        totals = self.sum_features(features, weights)
        self.is_unknown, self.leverages = totals == 0, (1 / totals)[features]
        self._inverse, self._total = (1 / totals).where(totals > 0, 0), float(totals.sum()) or 1.0

    def predict(self, features: Tensor, coefficients: Tensor) -> Tensor:
        return coefficients[features]

    def sum_features(self, features: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(self._size).scatter_add_(0, features, weights)

    def solve(self, sums: Tensor, transposed: bool = False) -> Tensor:
        unknown_sums = (sums * self.is_unknown).sum() if transposed else sums.sum() * self.is_unknown
        return sums * self._inverse + unknown_sums / self._total

    def fit_transition(self, next_features: Tensor, discounts: Tensor) -> tuple[LinearMap, LinearMap]:
        weights = self.weights * discounts
        keys, indices = (self.features * self._size + next_features)[weights > 0].unique(return_inverse=True)
        weights = weights.new_zeros(len(keys)).scatter_add_(0, indices, weights[weights > 0])
        states, next_states = keys // self._size, keys % self._size
        return (
            lambda values: self.solve(self.sum_features(states, weights * values[next_states])),
            lambda visits: self.sum_features(next_states, weights * self.solve(visits, True)[states]),
        )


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


class EvaluationRows(NamedTuple):
    """Some episodes. Each tensor is [N], except continuous features."""

    features: Tensor
    next_features: Tensor
    feature_count: int
    steps: Tensor
    rewards: Tensor
    discounts: Tensor
    start_weights: Tensor  # 0 except in the first row of an episode
    inner_weights: Tensor  # of the rows that represent the steps before the last
    final_weights: Tensor  # of those that represent the last step
    propensities: Tensor | None = None


class Evaluation(NamedTuple):
    """Each tensor is [N] and, except `td_errors`, holds the rows' shares of a sum."""

    values: Tensor
    influences: Tensor  # of the value's error
    weights: Tensor  # of the expected steps
    unsupported: Tensor  # of the steps for which no row has the policy's action
    hidden_variances: Tensor  # of the variance that the residuals of small samples do not show
    biases: Tensor  # of a bound on the confounding that the features do not remove
    td_errors: Tensor  # of every row, whatever its action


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


def _create_regression(
    rows: EvaluationRows, weights: Tensor, is_match: Tensor
) -> tuple[_LinearRegression, Tensor]:
    """Also return where the policy's rows amount to less than one. There, the behavior stands in for it."""
    regression_type = _TableRegression if rows.features.dim() == 1 else _LinearRegression
    is_unsupported = ~is_match
    if is_unsupported.any():
        is_unsupported = regression_type(rows.features, weights * is_match, rows.feature_count).leverages > 1
    ratios = is_match if rows.propensities is None else is_match / rows.propensities
    weights = weights.where(is_unsupported, weights * ratios)
    return regression_type(rows.features, weights, rows.feature_count), is_unsupported


def evaluate_policy(rows: EvaluationRows, is_match: Tensor, horizon: int) -> Evaluation:
    """is_match: where the logged action is the policy's, [N]."""
    inner, inner_unsupported = _create_regression(rows, rows.inner_weights, is_match)
    final, final_unsupported = inner, inner_unsupported
    if not rows.final_weights.equal(rows.inner_weights):
        final, final_unsupported = _create_regression(rows, rows.final_weights, is_match)
    back_up, propagate = inner.fit_transition(rows.next_features, rows.discounts)

    # Backward from the last step. Each row's TD error uses the values of its own step.
    values = final.fit(rows.rewards)
    mean_rewards, td_errors = final.predict(rows.features, values), rows.rewards.clone()
    steps = rows.steps % max(1, horizon - 1)
    rows_by_step = list(steps.argsort().split(steps.bincount(minlength=horizon - 1).tolist()))
    for change in _iterate_powers(back_up, inner.fit(rows.rewards) + back_up(values) - values, horizon - 1):
        if len(index := rows_by_step.pop()):
            next_values = rows.discounts[index] * inner.predict(rows.next_features[index], values)
            td_errors[index] += next_values - inner.predict(rows.features[index], values + change)
        values = values + change
    start_values = rows.start_weights * inner.predict(rows.features, values)
    influences = start_values - rows.start_weights * start_values.sum() / rows.start_weights.sum()

    occupancy = last = torch.zeros_like(values)
    for each in _iterate_powers(propagate, inner.sum_features(rows.features, rows.start_weights), horizon):
        occupancy, last = occupancy + last, each
    td_errors = td_errors.where((rows.inner_weights > 0) & (horizon > 1), rows.rewards - mean_rewards)
    weights, unsupported, hidden_variances = (torch.zeros_like(influences) for _ in range(3))
    for regression, is_unsupported, visits, residuals in (
        (inner, inner_unsupported, occupancy, td_errors),
        (final, final_unsupported, last, rows.rewards - mean_rewards),
    ):
        row_weights = regression.weights * regression.predict(rows.features, regression.solve(visits, True))
        influences, weights = influences + row_weights * residuals, weights + row_weights
        unsupported += row_weights * is_unsupported + visits[regression.is_unknown].sum() / len(weights)
        # The fit absorbs a share of each row's noise, its leverage. The pooled variance replaces that.
        is_used = regression.weights > 0
        leverages = (regression.weights * regression.leverages).where(is_used, 0)
        square_sum = residuals[is_used].square().sum() + td_errors.square().mean()
        hidden_variances += row_weights**2 * leverages * square_sum / (is_used.sum() - leverages.sum() + 1)
    is_confounded = rows.features.dim() > 1 and rows.propensities is None and not is_match.all()
    biases = weights * is_confounded * _CONFOUNDED_SHARE * mean_rewards.std(correction=0)
    return Evaluation(start_values, influences, weights, unsupported, hidden_variances, biases, td_errors)


def compute_margins(evaluation: Evaluation, episodes: Tensor, quantile: float) -> Tensor:
    """Return the distances from the value to the ends of its interval, [2]. episodes: each row's, [N]."""
    influences, weights, td_errors = evaluation.influences, evaluation.weights, evaluation.td_errors
    variance = episodes.bincount(influences).square().sum().maximum(influences.square().sum())
    # Rare outcomes may be missing from the policy's rows, so each side allows for one more extreme row.
    extremes = torch.stack(td_errors.aminmax()) * weights.square().sum() / weights.abs().sum()
    deviations = (variance + evaluation.hidden_variances.sum() + extremes.square()).sqrt()
    # A step with no evidence may be off by a typical TD error.
    bias = evaluation.biases.sum() + evaluation.unsupported.sum().abs() * td_errors.square().mean().sqrt()
    return (quantile * deviations + bias).nan_to_num(torch.inf)
