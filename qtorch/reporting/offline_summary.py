"""A run on a log as the user sees it: its summary, its policy as a table, and its estimate as a figure."""

__lazy_modules__ = ["qtorch.reporting.plots"]

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from qtorch.inference.export_csv import list_policy_rows
from qtorch.inference.policy import Policy
from qtorch.reporting.console import format_scores, format_table
from qtorch.reporting.plots import create_figure, escape_label, save_figure
from qtorch.storage.run_directory import write_csv

_PRINTED_ROW_COUNT, _PRINTED_ACTION_COUNT = 64, 12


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
        selection = ", selected on held-out rows" * ("improvement" in result)
        yield "pessimism", f"{result['pessimism']:g}{selection}"


def _describe_estimates(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def format_estimate(key: str) -> str:
        values = result[key], *result[key.removesuffix("_value") + "_interval"]
        return "{:.5g} (95% interval {:.5g} to {:.5g})".format(*values)

    if "estimated_value" in result:
        yield "estimate of", f"the {result['estimate_of']}"
        source = "held-out rows" if result.get("estimate_is_held_out", True) else "all rows, less a margin"
        yield "  this policy", f"{format_estimate('estimated_value')}, estimated from {source}"
        logged = "" if result.get("logged_return") is None else f"; {result['logged_return']:.5g} as logged"
        yield "  the behavior", format_estimate("behavior_value") + logged
    if "improvement" in result:
        basis = f"which rests on about {result['improvement_rows']:,} rows"
        yield "  improvement", f"{format_estimate('improvement')}, {basis}"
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


def format_labelled_policy(policy: Policy, row_count: int = _PRINTED_ROW_COUNT) -> str:
    """Return the first states of a finite policy, with their actions and, if they fit, their Q-values."""
    header, *rows = islice(list_policy_rows(policy), row_count + 1)
    label_count = len(header) - policy.actions.size
    width = len(header) if policy.actions.size <= _PRINTED_ACTION_COUNT else label_count
    for row in rows:
        row[:label_count] = ["(missing)" if label is None else label for label in row[:label_count]]
        row[label_count:] = ["-" if q == -float("inf") else f"{q:.4g}" for q in row[label_count:width]]
    omitted_count = policy.observations.size - len(rows)
    note = f"\n... and {omitted_count:,} more states" * bool(omitted_count)
    return format_table(header[:width], rows, left=label_count) + note


def show_offline_run(result: Mapping[str, Any], policy: Policy, directory: Path) -> Iterator[str]:
    yield from format_offline_summary(result)
    if policy.observations.finite:
        write_csv(directory / "policy.csv", list_policy_rows(policy))
        yield "\n" + format_labelled_policy(policy)
    if "estimated_value" in result:
        figure, (axes,) = create_figure(title=f"{result['agent']} on {result['data']}")
        for position, prefix in enumerate(("behavior", "estimated")):
            axes.plot(result[f"{prefix}_interval"], [position] * 2, "C0|-")
            axes.plot(result[f"{prefix}_value"], position, "C0o")
        axes.set_yticks([0, 1], ["logged behavior", "this policy"])
        axes.set(ylim=(-1, 2), xlabel=escape_label(f"estimated {result['estimate_of']}, with 95% intervals"))
        save_figure(figure, directory / "estimate.png")
    if names := sorted(path.name for path in directory.iterdir()):
        yield f"\nIn {directory}: {', '.join(names)}"
