"""The result of learning from a log, as text and as TensorBoard scalars."""

from collections.abc import Mapping
from typing import Any

from qtorch.reporting.console import format_scores


def _format_interval(result: Mapping[str, Any], prefix: str) -> str:
    low, high = result[f"{prefix}_interval"]
    return f"{result[f'{prefix}_value']:.5g} (95% interval {low:.5g} to {high:.5g})"


def format_offline_summary(result: Mapping[str, Any]) -> list[str]:
    """Return the lines that describe a run with `data`, from the contents of result.json."""
    episodes = f" in {result['episodes']:,} episodes" if result["episodes"] else ""
    states = (
        f"{result['states']:,} {result['state_kind']} states" if "states" in result else "continuous states"
    )
    rows = [("log", f"{result['rows']:,} rows{episodes}; {states}, {result['actions']:,} actions")]
    if "logged_pairs" in result:
        rare = f"; {result['rare_pairs']:,} too rarely to be selected" * bool(result["rare_pairs"])
        rows.append(("coverage", f"{result['coverage']:.1%} of the state-action pairs are logged{rare}"))
        if count := result["unknown_successors"]:
            rows.append(("", f"{count:,} transitions lead to a state with no logged transition"))
    elif "coverage" in result:
        rows.append(
            ("coverage", f"the policy's action is logged near {result['coverage']:.1%} of held-out states")
        )
    if "estimated_value" in result:
        rows.append(("estimate of", f"the {result['estimate_of']}"))
        rows.append(
            ("  this policy", f"{_format_interval(result, 'estimated')}, estimated from held-out rows")
        )
        rows.append(("  the behavior", _format_interval(result, "behavior")))
    else:
        rows.append(("estimate", "none: the log has too few transitions to hold any out"))
    lines = [f"{result['agent']} on {result['data']} in {result['train_seconds']:.2f} s"]
    lines += [f"  {name:<15}{text}" for name, text in rows]
    return lines + ([f"Evaluated on {result['env']}:", *format_scores(result)] if "env" in result else [])
