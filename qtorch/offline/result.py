"""What a run on a log reports: the entries of result.json, with the verdict, and TensorBoard's scalars."""

from collections.abc import Mapping
from typing import Any

from qtorch.config.schema import Settings
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import find_similar_labels
from qtorch.offline.comparison import Comparison
from qtorch.offline.episodes import Objective
from qtorch.offline.sampling import Sample

_MIN_SUPPORT = 0.8
_MIN_ROW_COUNT = 59  # the fewest that show, with 95% probability, an outcome whose probability is 5%
_ESTIMATE_KEYS = {"policy": "estimated", "behavior": "behavior"}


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
