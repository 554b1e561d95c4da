"""The verdict on a policy, by two-fold cross-fitting: what one half of a log chose, the other half scores."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.kernels.exploration import select_greedy_action
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import MAX_CATEGORY_COUNT, find_similar_labels
from qtorch.offline.episodes import Objective, Sample, compute_return_bounds, index_rows
from qtorch.offline.evaluation import TOLERANCE, Evaluation, evaluate_policy

# From a fit's index and N observations to the Q-values of its L learners, [L, N, A]. If L > 1, their softmax
# imitates the behavior in the first learner.
type Learners = Callable[[int, Tensor], Tensor]
_NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval
# Each half scores what the other half chose, so their errors correlate. At worst, the variance doubles.
_CROSS_FIT_QUANTILE = _NORMAL_QUANTILE * 2**0.5
_SELECTION_ERROR_COUNT = 3  # the standard errors that selecting an action can add to a state's value
_MAX_FEATURE_COUNT, _ROWS_PER_FEATURE, _MAX_ONE_HOT_WIDTH = 128, 5, 32
_INPUTS_PER_FEATURE, _SLOPE = 3, 2.0  # the slope is for each standard deviation of an input
_MIN_SUPPORT = 0.8
# Fewer rows miss an outcome whose probability is 5% in over 5% of the logs. Its size is relative to the gain.
_MIN_ROW_COUNT, _UNSEEN_PROBABILITY, _UNSEEN_SIZE = 59, 0.05, 100


def _create_random_features(inputs: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Return [N, size] for `inputs`, [N, D]: soft thresholds, on sums of one to three inputs."""
    inputs = ((inputs.double() - inputs.mean(0)) / inputs.std(0)).nan_to_num(0, 0, 0)
    columns = torch.randint(inputs.shape[1], (size, _INPUTS_PER_FEATURE), generator=generator)
    columns[:, 0] = torch.arange(size) * max(1, inputs.shape[1] // size) % inputs.shape[1]
    slopes = _SLOPE * torch.randn(columns.shape, generator=generator, dtype=torch.float64)
    slopes *= torch.arange(_INPUTS_PER_FEATURE) <= _INPUTS_PER_FEATURE * torch.arange(size)[:, None] / size
    projections = inputs @ inputs.new_zeros(size, inputs.shape[1]).scatter_add_(1, columns, slopes).T
    # Each threshold passes through a random row, so the features are densest where the rows are.
    thresholds = projections[torch.randint(len(inputs), (size,), generator=generator), torch.arange(size)]
    return (projections - thresholds).tanh_()


def _create_features(dataset: Dataset, rows: np.ndarray, learners: Learners, fit: int) -> Tensor:
    """Return those of the states and of their successors: [2, N, K], or [2, N] for finite states.

    The allowed actions are part of the state, because they change which action is logged.
    """
    arrays = [np.concatenate([dataset.observation[rows], dataset.next_observation[rows]])]
    if dataset.allowed_actions is not None and dataset.next_allowed_actions is not None:
        arrays.append(np.concatenate([dataset.allowed_actions[rows], dataset.next_allowed_actions[rows]]))
    if dataset.observations.finite:
        return torch.from_numpy(index_rows(*arrays) if arrays[1:] else arrays[0]).long().view(2, -1)
    observations, *inputs = map(torch.from_numpy, arrays)
    for column, levels in zip(observations.split(1, 1), dataset.observations.levels, strict=True):
        inputs.append(column == torch.arange(levels) if 2 < levels <= _MAX_ONE_HOT_WIDTH else column)
    # The learners have found what the values and the behavior depend on, which random features may miss.
    values, actions = (q := learners(fit, observations)).max(-1)
    probabilities, generator = q[0].softmax(-1), torch.Generator().manual_seed(int(rows.sum()))
    mean_actions = probabilities @ torch.arange(q.shape[-1]).float()
    learned = torch.column_stack([values.T, probabilities.gather(1, actions.T), mean_actions])
    size = min(_MAX_FEATURE_COUNT, len(rows) // (_ROWS_PER_FEATURE * dataset.actions.size) + 4)
    features = [torch.ones(len(observations), 1), _create_random_features(learned, size // 4, generator)]
    features.append(_create_random_features(torch.cat(inputs, 1).float(), size - size // 4, generator))
    return torch.cat(features, 1).unflatten(0, (2, -1))


class _Score(NamedTuple):
    """The fields are named like the keys of result.json."""

    estimated: Evaluation
    behavior: Evaluation
    improvement: Evaluation


def _concatenate_scores(scores: Sequence[_Score]) -> _Score:
    fields = zip(*scores, strict=True)
    return _Score._make(Evaluation._make(map(torch.cat, zip(*each, strict=True))) for each in fields)


def _select_score(scores: Sequence[_Score]) -> int:
    """Return the index of the highest lower bound on the improvement."""
    bounds = [score.improvement.values.sum() - score.improvement.compute_margins(1)[0] for score in scores]
    return int(torch.stack(bounds).nan_to_num(-torch.inf).argmax())


def compare_with_behavior(
    dataset: Dataset, objective: Objective, sample: Sample, learners: Learners, candidates: list[int]
) -> tuple[int, dict[str, Any]]:
    """Return the best of the learners in `candidates`, and the entries of result.json that judge it.

    With several, each held-out half has two parts, and one part selects the candidate that the other reports.
    """

    def score_learners(part: Sample, fit: int, indices: list[int]) -> list[_Score]:
        allowed, horizon, matches = dataset.allowed_actions, objective.horizon + objective.extra_steps, []
        for rows in map(Tensor.numpy, part.rows.split(2**22 // dataset.actions.size)):
            q = learners(fit, torch.from_numpy(dataset.observation[rows]))[indices]
            actions = select_greedy_action(q, None if allowed is None else torch.from_numpy(allowed[rows]))
            matches.append(actions == torch.from_numpy(dataset.action[rows]))
        features = _create_features(dataset, part.rows.numpy(), learners, fit)
        behavior = evaluate_policy(part, horizon, features, None)
        policies = (evaluate_policy(part, horizon, features, x) for x in torch.cat(matches, 1))
        return [_Score(policy, behavior, policy.subtract(behavior)) for policy in policies]

    count = 2 if len(candidates) == 1 else 4
    parts = [
        score_learners(sample.select(sample.episodes % count == i), i % 2, candidates) for i in range(count)
    ]
    held_out = _concatenate_scores([scores[_select_score(parts[i - 2])] for i, scores in enumerate(parts)])
    best = candidates[_select_score(list(map(_concatenate_scores, zip(*parts, strict=True))))]
    result = _summarize_scores(dataset, objective, held_out, *score_learners(sample, 2, [best]))
    return best, result | _decide_verdict(result, objective)


def _summarize_scores(dataset: Dataset, objective: Objective, held_out: _Score, in_sample: _Score) -> dict:
    """Half the rows give a worse policy than all of them, and its own rows overrate the final policy.

    So the estimates are those of `held_out`, and their intervals also span those of `in_sample`.
    """
    policy, (lowest, highest) = held_out.estimated, compute_return_bounds(dataset, objective)
    excess = (policy.weights - held_out.behavior.weights).clamp(min=0)
    row_count = round(float((excess.sum() ** 2 / excess.square().sum()).nan_to_num()))
    support = float((1 - policy.unsupported.sum() / policy.weights.sum()).nan_to_num().clamp(0, 1))
    rounding_error = TOLERANCE * in_sample.behavior.values.sum().abs().nan_to_num()
    # On a sparse log with little noise, halving the rows costs more than selecting the actions can add.
    selection_bias = _SELECTION_ERROR_COUNT * in_sample.estimated.hidden_variances.sqrt().sum()
    gap = in_sample.improvement.values.sum() - selection_bias - held_out.improvement.values.sum()
    shift = float(gap) if dataset.observations.finite and gap > rounding_error else 0.0

    def estimate_value(name: str, *bounds: float) -> list[float]:
        """Return the estimate and the ends of its interval."""
        is_selected, ends = name != "behavior", []
        for score in (in_sample, held_out):
            quantile = _CROSS_FIT_QUANTILE if is_selected and score is held_out else _NORMAL_QUANTILE
            # A fit that diverged has wide margins, which it keeps when it is moved within the bounds.
            value = getattr(score, name).values.sum().nan_to_num().clamp(*bounds)
            below, above = getattr(score, name).compute_margins(quantile) + rounding_error
            ends += [value - below, value + above]
        points = torch.stack([value + shift * is_selected, *ends]).clamp(*bounds).tolist()
        return [points[0], min(points), max(points)]

    behavior, *interval = estimate_value("behavior", lowest, highest)
    gain, low, high = estimate_value("improvement", lowest - interval[1], highest - interval[0])
    value, bottom, top = estimate_value("estimated", lowest, highest)
    # A gain that few rows show clearly may hide a rare outcome, unless the rewards take only a few values.
    may_miss = row_count < _MIN_ROW_COUNT and len(np.unique(dataset.reward)) > MAX_CATEGORY_COUNT
    unseen = (may_miss and low * high > 0) * _UNSEEN_PROBABILITY * _UNSEEN_SIZE * abs(gain)
    return {
        "estimate_of": objective.description,
        "behavior_value": behavior,
        "behavior_interval": interval,
        "logged_return": objective.logged_return,
        "estimated_value": value,
        "estimated_interval": [bottom - unseen, top + unseen],
        "estimate_is_held_out": not shift,
        "improvement": gain,
        "improvement_interval": [low - unseen, high + unseen],
        "improvement_rows": row_count,
        "uses_propensity": dataset.propensity is not None,
        "held_out_support": support,
    }


def _decide_verdict(result: dict[str, Any], objective: Objective) -> dict[str, Any]:
    (low, high), logged_return, diagnosis = result["improvement_interval"], objective.logged_return, {}
    # An error that is small beside the improvement cannot reverse it.
    tolerance = max(3 * objective.logged_error, np.ptp(result["behavior_interval"]))
    tolerance, verdict = tolerance + 0.1 * abs(result["improvement"]), "unclear"
    if logged_return is not None and abs(logged_return - result["behavior_value"]) > tolerance:
        reason = f"the estimator does not reproduce the logged return of {logged_return:.5g}; "
        reason += "the state may omit something that the rewards depend on"
    elif 0 < result["improvement_rows"] < _MIN_ROW_COUNT:
        reason = f"under {_MIN_ROW_COUNT} rows are too few to rule out a rare, large outcome"
    elif low <= 0 <= high or not result["improvement_rows"]:
        reason = "the log does not show that the policy differs in return from the behavior"
    elif low > 0:
        verdict, reason = "better", "the policy returns more than the logged behavior"
    else:
        verdict, reason = "worse", "the policy returns less than the logged behavior"
        diagnosis["below-behavior"] = (
            "The policy's estimate is below the logged behavior's. Check that the state has every column "
            "that the behavior used, or raise --pessimism to stay closer to it."
        )
    if (support := result["held_out_support"]) < _MIN_SUPPORT:
        diagnosis["low-support"] = (
            f"The held-out rows support only {support:.0%} of the policy's steps, so the "
            "estimate may be wrong by more than its interval. Log more transitions."
        )
    return {"verdict": verdict, "verdict_reason": reason, "diagnosis": diagnosis}


def describe_log(dataset: Dataset, settings: Settings, sample: Sample) -> dict[str, Any]:
    """Return the entries of result.json for a log that is too small for a comparison."""
    starts, diagnosis = dataset.is_episode_start, {}
    kind = "finite" if dataset.observations.finite else "binned" if settings.bins else "continuous"
    for labels in (*dataset.observations.labels, dataset.actions.labels):
        if similar := find_similar_labels(labels or ()):
            diagnosis["similar-labels"] = (
                f"The labels {similar[0]!a} and {similar[1]!a} were treated as different. If they mean the "
                "same, correct the log."
            )
    return {
        "rows": len(dataset.action),
        "row_counts": dataset.row_counts,
        "notes": dataset.notes,
        "copied_rows": int((sample.copy_counts - 1).sum()),
        "episodes": None if starts is None else int(starts.sum()),
        "state_kind": "summarized" if settings.memory else kind,
        "actions": dataset.actions.size,
        "diagnosis": diagnosis,
        "verdict": "unclear",
        "verdict_reason": "the log has too few transitions to hold any out",
    }
