"""The commands and their output. Imports dominate a short run, so what `train` does not need is lazy."""

__lazy_modules__ = [
    *(f"qtorch.api.{name}" for name in ("loading", "exporting", "predicting", "show", "solving", "trace")),
    *("qtorch.experiments.registry", "qtorch.sweeps.runner", "qtorch.sweeps.outputs"),
]

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtorch.api.exporting import export
from qtorch.api.loading import evaluate
from qtorch.api.predicting import predict
from qtorch.api.show import show
from qtorch.api.solving import load_and_solve
from qtorch.api.stored_settings import format_code_flags
from qtorch.api.trace import trace
from qtorch.api.training import train
from qtorch.config.schema import Settings, serialize_settings
from qtorch.experiments.registry import EXPERIMENTS, run_experiment
from qtorch.reporting.console import (
    format_diagnosis,
    format_scores,
    format_summary,
    format_table,
    print_lines,
    quote_argument,
)
from qtorch.reporting.layouts import create_layout
from qtorch.reporting.offline_show import format_labelled_policy
from qtorch.reporting.offline_summary import format_offline_summary
from qtorch.reporting.progress import ProgressObserver, show_progress
from qtorch.reporting.tables import format_policy
from qtorch.storage.run_directory import format_json
from qtorch.sweeps.outputs import BEST, get_portable_settings
from qtorch.sweeps.runner import sweep
from qtorch.training.custom_code import EVALUATION_USES


def run_train_command(**flags: Any) -> None:
    with show_progress("training") as update:
        run = train(observers=[ProgressObserver(update)], **flags)
    result, directory = run.result, Path(run)
    print_lines(*(format_offline_summary if "data" in result else format_summary)(result))
    if result.get("state_kind") == "finite":
        print_lines("", format_labelled_policy(run.policy(), row_count=24))
    if run.layout and run.frames and run.env_spec.observations.finite:
        learner_note = " of learner 0" if result["learners"] > 1 else ""
        print_lines(
            "",
            f"Greedy policy{learner_note} ({run.layout.legend}):",
            format_policy(run.layout, run.frames[-1].action, run.frames[-1].visits),
        )
    if result["diagnosis"]:
        print_lines("", "What went wrong:", *format_diagnosis(result))
    code_flags = format_code_flags(serialize_settings(run.settings), EVALUATION_USES)
    logdir = directory.parent if directory.parent.name == "runs" else directory
    print_lines(
        "",
        f"Saved in {directory}",
        f"  tensorboard --logdir {quote_argument(logdir)}",
        f"  qtorch show {quote_argument(directory)}{code_flags}",
    )


def run_eval_command(run: str, json: bool = False, **flags: Any) -> None:
    result = evaluate(run, **flags)
    lines = [format_json(result).rstrip()] if json else [f"{run} on {result['env']}", *format_scores(result)]
    print_lines(*lines)


def run_export_command(run: str, out: str, **flags: Any) -> None:
    print_lines(f"Saved in {export(run, out, **flags)}")


def run_predict_command(**flags: Any) -> None:
    print_lines(f"Saved in {predict(**flags)}")


def run_solve_command(env: str = "FrozenLake-v1", json: bool = False, **flags: Any) -> None:
    env_spec, result = load_and_solve(env, **flags)
    q, policy = result.pop("q"), result.pop("policy")
    if json:
        return print_lines(format_json(result).rstrip())
    print_lines(f"{env_spec.name}: {result['states']:,} states, {result['actions']} actions")
    start_value = f"{result['start_value']:.5g}: the optimum with the reward of step t discounted by gamma^t"
    print_lines(*format_scores(result), f"  {'start value':<15}{start_value}")
    if layout := create_layout(env_spec, Settings()):
        actions = policy.masked_fill(~q.any(-1), -1)
        print_lines("", f"An optimal policy ({layout.legend}):", format_policy(layout, actions))


def run_show_command(runs: list[str], **flags: Any) -> None:
    # Rendering needs no display or audio device, and pygame prints errors if it finds none.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    print_lines(show(*runs, **flags))


def run_trace_command(**flags: Any) -> None:
    for line in trace(**flags):
        print_lines(line)


def run_sweep_command(**flags: Any) -> None:
    with show_progress("sweeping") as update:
        result = sweep(progress=lambda fraction: update(fraction, ""), **flags)
    assert result.path is not None
    best_config = get_portable_settings(result.outcomes[0].configuration.get_plan().settings)
    code_flags = format_code_flags(serialize_settings(best_config))
    show_flags = format_code_flags(serialize_settings(best_config), EVALUATION_USES)
    print_lines(
        result,
        "",
        f"Saved in {result.path}: results.csv, curves.csv, curves.pdf, curves.png, sensitivity.png",
        f"  tensorboard --logdir {quote_argument(result.path)}",
        f"  qtorch train --config {quote_argument(result.path / 'config.toml')}{code_flags}",
        f"Training the best configuration again for {result.path / BEST} failed: {result.best_failure_reason}"
        if result.best_failure_reason
        else f"  qtorch show {quote_argument(result.path / BEST)}{show_flags}",
    )


def run_experiment_command(name: str | None, **flags: Any) -> None:
    header, *rows = ((key, function.__doc__ or "") for key, function in EXPERIMENTS.items())
    print_lines(format_table(header, rows, left=2) if name is None else run_experiment(name, **flags))


COMMANDS: dict[str, Callable[..., None]] = {
    "train": run_train_command,
    "eval": run_eval_command,
    "export": run_export_command,
    "predict": run_predict_command,
    "solve": run_solve_command,
    "show": run_show_command,
    "trace": run_trace_command,
    "sweep": run_sweep_command,
    "experiment": run_experiment_command,
}
