"""What a run on a log reports: the entries of result.json, with the diagnosis, and TensorBoard's scalars."""

from collections.abc import Mapping
from typing import Any

from qtorch.config.schema import Settings
from qtorch.logs.dataset import Dataset
from qtorch.logs.labels import find_similar_labels
from qtorch.offline.estimates import Estimate

_MIN_SUPPORT = 0.8
_ESTIMATE_KEYS = {"policy": "estimated", "behavior": "behavior"}


def create_log_result(
    dataset: Dataset, settings: Settings, coverage: Mapping[str, Any], estimate: Estimate | None
) -> dict[str, Any]:
    starts = dataset.is_episode_start
    diagnosis: dict[str, str] = {}
    result = {
        "rows": len(dataset.action),
        "episodes": None if starts is None else int(starts.sum()),
        "state_kind": "finite"
        if dataset.observations.finite
        else "binned"
        if settings.bins
        else "continuous",
        "actions": dataset.actions.size,
        "diagnosis": diagnosis,
    } | dict(coverage)
    for labels in (*dataset.observations.labels, dataset.actions.labels):
        if similar := find_similar_labels(labels or ()):
            diagnosis["similar-labels"] = (
                f"The labels {similar[0]!a} and {similar[1]!a} were treated as different. If they mean the "
                "same, correct the log."
            )
    if estimate is None:
        return result
    if estimate.support < _MIN_SUPPORT:
        diagnosis["low-support"] = (
            f"The held-out rows support only {estimate.support:.0%} of the policy's steps, so the "
            "estimate may be wrong by more than its interval. Log more transitions."
        )
    if estimate.policy.high < estimate.behavior.low:
        diagnosis["below-behavior"] = (
            "The policy's estimate is below the logged behavior's. Check that the state has every column "
            "that the behavior used, or raise --pessimism to stay closer to it."
        )
    return result | {
        "estimate_of": estimate.quantity,
        "estimated_value": estimate.policy.value,
        "estimated_interval": [estimate.policy.low, estimate.policy.high],
        "behavior_value": estimate.behavior.value,
        "behavior_interval": [estimate.behavior.low, estimate.behavior.high],
        "held_out_support": estimate.support,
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
