"""The result of learning from a log, as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qtorch.reporting.console import format_scores


def _format_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.5g} (95% interval {interval[0]:.5g} to {interval[1]:.5g})"


def _describe_log(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    episodes = f" in {result['episodes']:,} episodes" if result["episodes"] else ""
    states = (f"{result['states']:,} " if "states" in result else "") + f"{result['state_kind']} states"
    yield "log", f"{result['rows']:,} rows{episodes}; {states}, {result['actions']:,} actions"
    if len(row_counts := result.get("row_counts", {})) > 2:  # more than "read" and "used"
        yield "", ", ".join(f"{count:,} {phrase}" for phrase, count in row_counts.items())
    if count := result.get("copied_rows"):
        yield "", f"{count:,} rows look like copies of others, and do not count as further evidence"
    yield from (("", note) for note in result.get("notes", ()))
    if "logged_pairs" in result:
        rare = f"; {result['rare_pairs']:,} too rarely to be selected" * bool(result["rare_pairs"])
        yield "coverage", f"{result['coverage']:.1%} of the state-action pairs are logged{rare}"
        if count := result["unknown_successors"]:
            yield "", f"{count:,} transitions lead to a state with no logged transition"
    elif "coverage" in result:
        yield "coverage", f"the policy's action is logged near {result['coverage']:.1%} of held-out states"
    if "pessimism" in result:
        yield (
            "pessimism",
            f"{result['pessimism']:g}" + ", selected on held-out rows" * ("improvement" in result),
        )


def _describe_estimates(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if "estimated_value" in result:
        yield "estimate of", f"the {result['estimate_of']}"
        policy = _format_interval(result["estimated_value"], result["estimated_interval"])
        source = "held-out rows" if result.get("estimate_is_held_out", True) else "all rows, less a margin"
        yield "  this policy", f"{policy}, estimated from {source}"
        logged = "" if result.get("logged_return") is None else f"; {result['logged_return']:.5g} as logged"
        behavior = _format_interval(result["behavior_value"], result["behavior_interval"])
        yield "  the behavior", behavior + logged
    if "improvement" in result:
        improvement = _format_interval(result["improvement"], result["improvement_interval"])
        yield "  improvement", f"{improvement}, which rests on about {result['improvement_rows']:,} rows"
    if "verdict" in result:  # runs of earlier versions have none
        yield "verdict", f"{result['verdict']}: {result['verdict_reason']}"
    if result.get("uses_propensity"):
        yield "", "This assumes that the propensities are right, and that the state predicts what follows."
    elif "improvement" in result:
        yield "", "This assumes that the state holds everything that drove the logged actions."


def format_offline_summary(result: Mapping[str, Any]) -> list[str]:
    """Return the lines that describe a run with `data`, from the contents of result.json."""
    lines = [f"{result['agent']} on {result['data']} in {result['train_seconds']:.2f} s"]
    lines += [f"  {name:<15}{text}" for name, text in (*_describe_log(result), *_describe_estimates(result))]
    return lines + ([f"Evaluated on {result['env']}:", *format_scores(result)] if "env" in result else [])
