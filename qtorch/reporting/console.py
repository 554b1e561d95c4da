"""Text for the terminal. Nothing here is parsed as markup, so users' text stays text."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

BASELINE_LABELS = {"random": "random policy", "constant": "best constant", "custom": "your rule"}
_OPPONENT_LABELS = {"random": "vs random", "best_response": "vs response"}


def escape_control_characters(text: object) -> str:
    """Replace control characters, except newlines, with escapes that a terminal does not interpret."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def print_lines(*lines: object) -> None:
    print(*map(escape_control_characters, lines), sep="\n", flush=True)


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Align the first `left` columns to the left and the others to the right. Lines are never wrapped."""
    cells = [[escape_control_characters(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def _format_interval(interval: Sequence[float] | None) -> str:
    return "; 95% interval {:.5g} to {:.5g}".format(*interval) if interval else ""


def format_scores(result: Mapping[str, Any]) -> list[str]:
    """Return a line for each score that `result` holds. `train`, `eval` and `solve` all print these."""

    def format_mean(name: str) -> str:
        values = [value for value in result.get("each_learner", {}).get(name, []) if value == value]
        spread = f", from {min(values):.5g} to {max(values):.5g}" if len(values) > 1 else ""
        return f"{result[name]:.5g}" + (f" (mean of {len(values):,} learners{spread})" if spread else "")

    rows = []
    if "unfinished" in result:
        rows.append(("unfinished", result["unfinished"]))
    for name, label in (("env_args", "arguments"), ("eval_env_args", "scored with")):
        if arguments := [f"{key}={value}"[:60] for key, value in result.get(name, {}).items()]:
            rows.append((label, ", ".join(arguments)))
    if "initial_return" in result:
        rows.append(("initial return", f"{result['initial_return']:.5g}, by the policy of {result['init']}"))
    if "exact_return" in result:
        rows.append(("exact return", format_mean("exact_return")))
    if "optimal_return" in result:
        note = f" for gamma {result['gamma']:g}; no policy beats {result['ceiling']:.5g}"
        rows.append(("optimum", f"{result['optimal_return']:.5g}{note} within {result['horizon']:,} steps"))
    if "greedy_return" in result:
        note = f" over {result['eval_episodes']:,} episodes"
        if "versus_random" in result:
            note += " against a random player"
        elif "optimal_return" not in result:
            note += f" of at most {result['horizon']:,} steps"
        note += _format_interval(result.get("greedy_interval"))
        rows.append(("greedy return", format_mean("greedy_return") + note))
    for opponent in ("random", "best_response"):
        for index, (side, outcomes) in enumerate(result.get(f"versus_{opponent}", {}).items()):
            text = ", ".join(f"{outcomes[name]:6.1%} {name}" for name in ("wins", "draws", "losses"))
            rows.append(("" if index else _OPPONENT_LABELS[opponent], f"moving {side + ':':<7} {text}"))
    for name, value in result.get("baselines", {}).items():
        note = f", always action {result['constant_action']}" if name == "constant" else ""
        interval = _format_interval(result.get("baseline_intervals", {}).get(name))
        rows.append((BASELINE_LABELS[name], f"{value:.5g}{note}{interval}"))
    if "baseline_error" in result:
        rows.append(("baselines", f"failed: {result['baseline_error']}"))
    if "threshold" in result and "optimal_return" not in result:
        rows.append(("solved at", f"{result['threshold']:g}, by Gymnasium's threshold"))
    if "success_rate" in result:
        rows.append(("success rate", f"{result['success_rate']:.1%}"))
    if count := result.get("unknown_states"):
        rows.append(("not in the log", f"{count:,} of the states met; each got the most logged action"))
    if "unsolved" in result:
        rows.append(("optimum", result["unsolved"]))
    failures = list(result.get("failures", {}).items())
    rows += [(f"learner {learner}", f"failed: {reason}") for learner, reason in failures[:3]]
    rows += [("", f"and {len(failures) - 3:,} more failed")] * (len(failures) > 3)
    return [f"  {name:<15}{text}" for name, text in rows]


def format_summary(result: Mapping[str, Any]) -> list[str]:
    """Return the lines that describe a finished training, from the contents of result.json."""
    learners = f" for each of {result['learners']:,} learners" if result["learners"] > 1 else ""
    kind = {"through Gymnasium": "Gymnasium", "in batches": "batched"}.get(result["stepped"], "tensor")
    environments = f"{kind} environment"
    environments += "s" * (result["num_envs"] > 1) + " for each learner" * bool(learners)
    return [
        f"{result['agent']} on {result['env']}: {result['steps']:,} steps{learners} "
        f"in {result['train_seconds']:.2f} s ({result['steps_per_second']:,.0f} steps/s)",
        f"  {'backend':<15}{result['backend']}, {result['num_envs']:,} {environments}",
        f"  {'eval steps':<15}{result['eval_steps']:,}",
        *format_scores(result),
    ]


def format_diagnosis(result: Mapping[str, Any]) -> list[str]:
    """Return a list item for each finding. Its second line is a command, which is not wrapped."""
    lines, wrapper = [], textwrap.TextWrapper(100, "  - ", "    ", break_on_hyphens=False)
    for text, *commands in map(str.splitlines, result["diagnosis"].values()):
        lines += wrapper.wrap(text)
        lines += [f"      {command}" for command in commands]
    return lines
