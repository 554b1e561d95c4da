"""The verdict on a policy, by two-fold cross-fitting: what one half of a log chose, the other half scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.random import derive_seed
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import find_similar_labels
from qtorch.offline.episodes import Objective, Sample, compute_return_bounds, index_rows
from qtorch.offline.evaluation import (
    TOLERANCE,
    Evaluation,
    EvaluationRows,
    compute_margins,
    create_random_features,
    evaluate_policy,
)

# From observations to the Q-values of L learners, [L, N, A]. If L > 1, their softmax imitates the behavior
# in the first learner.
type Learners = Callable[[Tensor], Tensor]
_NORMAL_QUANTILE = 1.96  # of a two-sided 95% interval
# Each half scores what the other half chose, so their errors correlate. At worst, the variance doubles.
_CROSS_FIT_QUANTILE = _NORMAL_QUANTILE * 2**0.5
_MAX_FEATURE_COUNT, _ROWS_PER_FEATURE, _MAX_ONE_HOT_WIDTH = 128, 5, 32
_MIN_SUPPORT = 0.8
_MIN_ROW_COUNT = 59  # the fewest that show, with 95% probability, an outcome whose probability is 5%
_ESTIMATE_KEYS = {"policy": "estimated", "behavior": "behavior"}


class Comparison(NamedTuple):
    """Each list has an estimate and the ends of its interval."""

    policy: list[float]
    behavior: list[float]
    improvement: list[float]
    support: float  # the share of the policy's steps for which the held-out rows have its action
    row_count: int  # the effective number of rows in which the policy departs from the behavior


class _Score(NamedTuple):
    episodes: Tensor  # of each row
    policy: Evaluation
    behavior: Evaluation

    @property
    def improvement(self) -> Evaluation:
        policy, behavior = self.policy, self.behavior
        influences = policy.influences - behavior.influences
        return policy._replace(values=policy.values - behavior.values, influences=influences)

    def compute_lower_bound(self) -> float:
        bound = self.improvement.values.sum() - compute_margins(self.improvement, self.episodes, 1)[0]
        return float(bound.nan_to_num(-torch.inf))


def _concatenate_scores(scores: Sequence[_Score]) -> _Score:
    episodes, *sides = zip(*scores, strict=True)
    evaluations = (Evaluation._make(map(torch.cat, zip(*each, strict=True))) for each in sides)
    return _Score(torch.cat(episodes), *evaluations)


@dataclass(frozen=True)
class CrossFit:
    dataset: Dataset
    objective: Objective
    sample: Sample
    seed: int

    def _create_features(self, rows: np.ndarray, learners: Learners) -> tuple[Tensor, int]:
        """Return those of the states and then of the next states, and their count.

        The allowed actions are part of the state, because they change which action is logged.
        """
        dataset = self.dataset
        arrays = [np.concatenate([dataset.observation[rows], dataset.next_observation[rows]])]
        if dataset.allowed_actions is not None and dataset.next_allowed_actions is not None:
            arrays.append(np.concatenate([dataset.allowed_actions[rows], dataset.next_allowed_actions[rows]]))
        if dataset.observations.finite:
            states = index_rows(*arrays) if len(arrays) > 1 else arrays[0]
            return torch.from_numpy(states).long(), int(states.max()) + 1
        observations, *inputs = map(torch.from_numpy, arrays)
        for column, levels in zip(observations.split(1, 1), dataset.observations.levels, strict=True):
            inputs.append(column == torch.arange(levels) if 2 < levels <= _MAX_ONE_HOT_WIDTH else column)
        # The learners have found what the values and the behavior depend on, which random features may miss.
        values, actions = (q := learners(observations)).max(-1)
        probabilities = q[0].softmax(-1)
        mean_actions = probabilities @ torch.arange(q.shape[-1]).float()
        learned = torch.column_stack([values.T, probabilities.gather(1, actions.T), mean_actions])
        size = min(_MAX_FEATURE_COUNT, len(rows) // (_ROWS_PER_FEATURE * dataset.actions.size) + 4)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, 8))
        features = (
            torch.ones(len(observations), 1),
            create_random_features(learned, size // 4, generator),
            create_random_features(torch.cat(inputs, 1), size - size // 4, generator),
        )
        return torch.cat(features, 1), size + 1

    def _score_learners(self, part: Sample, learners: Learners, candidates: Sequence[int]) -> list[_Score]:
        """The values are scaled so that those of all the parts of the sample add up."""
        dataset, objective, rows = self.dataset, self.objective, part.rows
        is_limit = part.steps + 1 == objective.time_limit
        arrays = {
            "rewards": dataset.reward[rows],
            "discounts": objective.discount * ~dataset.terminated[rows],
            "start_weights": part.copy_counts * (part.steps == 0) / self.sample.count_episodes(),
            "inner_weights": part.copy_counts * (dataset.is_transition[rows] & ~is_limit),
            "final_weights": part.copy_counts * (is_limit == (objective.horizon == objective.time_limit)),
        }
        features, size = self._create_features(rows, learners)
        tensors = {name: torch.from_numpy(array).double() for name, array in arrays.items()}
        steps, count = torch.from_numpy(part.steps), len(rows)
        logged = EvaluationRows(features[:count], features[count:], size, steps, **tensors)
        behavior = evaluate_policy(logged, torch.ones(len(rows), dtype=torch.bool), objective.horizon)
        if dataset.propensity is not None:
            logged = logged._replace(propensities=torch.from_numpy(dataset.propensity[rows]))
        is_match = torch.empty(len(candidates), len(rows), dtype=torch.bool)
        for chunk in torch.arange(len(rows)).split(2**22 // dataset.actions.size):
            index, allowed = rows[chunk.numpy()], dataset.allowed_actions
            q = learners(torch.from_numpy(dataset.observation[index]))[list(candidates)]
            actions = select_greedy_action(q, None if allowed is None else torch.from_numpy(allowed[index]))
            is_match[:, chunk] = actions == torch.from_numpy(dataset.action[index])
        episodes = torch.from_numpy(part.episodes)
        return [_Score(episodes, evaluate_policy(logged, x, objective.horizon), behavior) for x in is_match]

    def list_training_rows(self) -> list[np.ndarray]:
        return [self.sample.rows[self.sample.episodes % 2 != half] for half in range(2)]

    def compare(self, fits: Sequence[Learners], candidates: Sequence[int]) -> tuple[int, Comparison]:
        """Select one of the learners in `candidates`, and compare it with the behavior.

        `fits` were trained on each of `list_training_rows()`, and on the whole log. With several candidates,
        each held-out half has two parts, and one part selects the candidate that the other reports.
        """
        sample, part_count = self.sample, 2 if len(candidates) == 1 else 4
        parts = [
            self._score_learners(
                sample.select(sample.episodes % part_count == part), fits[part % 2], candidates
            )
            for part in range(part_count)
        ]
        selections = [np.argmax([score.compute_lower_bound() for score in scores]) for scores in parts]
        held_out = _concatenate_scores([scores[selections[part - 2]] for part, scores in enumerate(parts)])
        lower_bounds = [_concatenate_scores(each).compute_lower_bound() for each in zip(*parts, strict=True)]
        best = candidates[int(np.argmax(lower_bounds))]
        return best, self._summarize(held_out, *self._score_learners(sample, fits[2], [best]))

    def _summarize(self, held_out: _Score, in_sample: _Score) -> Comparison:
        """Half the rows give a worse policy than all of them, and its own rows overrate the final policy.

        So the estimates are those of `held_out`, and their intervals also span those of `in_sample`.
        """
        rounding_error = TOLERANCE * in_sample.behavior.values.sum().abs().nan_to_num()

        def create_estimate(name: str, quantile: float, lowest: float, highest: float) -> list[float]:
            points = []
            for score, each in ((held_out, quantile), (in_sample, _NORMAL_QUANTILE)):
                # A fit that diverged has wide margins, which it keeps when it is moved within the bounds.
                value = getattr(score, name).values.sum().nan_to_num().clamp(lowest, highest)
                below, above = compute_margins(getattr(score, name), score.episodes, each) + rounding_error
                points += torch.stack([value, value - below, value + above]).clamp(lowest, highest).tolist()
            return [points[0], min(points), max(points)]

        lowest, highest = compute_return_bounds(self.dataset, self.objective)
        behavior, policy = create_estimate("behavior", _NORMAL_QUANTILE, lowest, highest), held_out.policy
        excess = (policy.weights - held_out.behavior.weights).clamp(min=0)
        return Comparison(
            create_estimate("policy", _CROSS_FIT_QUANTILE, lowest, highest),
            behavior,
            create_estimate("improvement", _CROSS_FIT_QUANTILE, lowest - behavior[2], highest - behavior[1]),
            support=float((1 - policy.unsupported.sum() / policy.weights.sum()).nan_to_num().clamp(0, 1)),
            row_count=round(float((excess.sum() ** 2 / excess.square().sum()).nan_to_num())),
        )


def _decide_verdict(comparison: Comparison, objective: Objective) -> tuple[str, str]:
    """Return the verdict and its reason."""
    (behavior, *interval), (improvement, low, high) = comparison.behavior, comparison.improvement
    # An error that is small beside the improvement cannot reverse it.
    tolerance = max(3 * objective.logged_error, interval[1] - interval[0]) + 0.1 * abs(improvement)
    if (logged_return := objective.logged_return) is not None and abs(logged_return - behavior) > tolerance:
        return "unclear", (
            f"the estimator does not reproduce the logged return of {logged_return:.5g}; "
            "the state may omit something that the rewards depend on"
        )
    if low <= 0 <= high:
        return "unclear", "the log does not show that the policy differs in return from the behavior"
    if comparison.row_count < _MIN_ROW_COUNT:
        return "unclear", f"under {_MIN_ROW_COUNT} rows are too few to rule out a rare, large outcome"
    if low > 0:
        return "better", "the policy returns more than the logged behavior"
    return "worse", "the policy returns less than the logged behavior"


def create_log_result(
    dataset: Dataset, settings: Settings, objective: Objective, sample: Sample, comparison: Comparison | None
) -> dict[str, Any]:
    starts, other_kind = dataset.is_episode_start, "binned" if settings.bins else "continuous"
    diagnosis: dict[str, str] = {}
    result = {
        "rows": len(dataset.action),
        "row_counts": dataset.row_counts,
        "notes": dataset.notes,
        "copied_rows": int((sample.copy_counts - 1).sum()),
        "episodes": None if starts is None else int(starts.sum()),
        "state_kind": "finite" if dataset.observations.finite else other_kind,
        "actions": dataset.actions.size,
        "diagnosis": diagnosis,
    }
    for labels in (*dataset.observations.labels, dataset.actions.labels):
        if similar := find_similar_labels(labels or ()):
            diagnosis["similar-labels"] = (
                f"The labels {similar[0]!a} and {similar[1]!a} were treated as different. If they mean the "
                "same, correct the log."
            )
    if comparison is None:
        return result | {
            "verdict": "unclear",
            "verdict_reason": "the log has too few transitions to hold any out",
        }
    verdict, reason = _decide_verdict(comparison, objective)
    if comparison.support < _MIN_SUPPORT:
        diagnosis["low-support"] = (
            f"The held-out rows support only {comparison.support:.0%} of the policy's steps, so the "
            "estimate may be wrong by more than its interval. Log more transitions."
        )
    if verdict == "worse":
        diagnosis["below-behavior"] = (
            "The policy's estimate is below the logged behavior's. Check that the state has every column "
            "that the behavior used, or raise --pessimism to stay closer to it."
        )
    return result | {
        "verdict": verdict,
        "verdict_reason": reason,
        "improvement": comparison.improvement[0],
        "improvement_interval": comparison.improvement[1:],
        "improvement_rows": comparison.row_count,
        "uses_propensity": dataset.propensity is not None,
        "estimate_of": objective.description,
        "estimated_value": comparison.policy[0],
        "estimated_interval": comparison.policy[1:],
        "behavior_value": comparison.behavior[0],
        "behavior_interval": comparison.behavior[1:],
        "logged_return": objective.logged_return,
        "held_out_support": comparison.support,
        "coverage": comparison.support,  # finite states replace it with the share of logged pairs
    }


def list_offline_scalars(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the coverage and the estimates by TensorBoard tag."""
    scalars = {f"data/{key}": result[key] for key in ("coverage", "held_out_support") if key in result}
    for name, prefix in _ESTIMATE_KEYS.items():
        if f"{prefix}_value" in result:
            values = (result[f"{prefix}_value"], *result[f"{prefix}_interval"])
            tags = (f"estimate/{name}_value{suffix}" for suffix in ("", "_low", "_high"))
            scalars |= dict(zip(tags, values, strict=True))
    return scalars
