"""The commands and their output. Imports dominate a short run, so what `train` does not need is lazy."""

__lazy_modules__ = [
    *(f"qtorch.api.{name}" for name in ("exporting", "solving", "trace")),
    *("qtorch.experiments.registry", "qtorch.sweeps.outputs", "qtorch.cli.play"),
]

import os
from pathlib import Path
from typing import Any

import qtorch
from qtorch.api.exporting import predict
from qtorch.api.solving import load_and_solve
from qtorch.api.stored_settings import format_code_flags
from qtorch.api.trace import trace
from qtorch.cli.play import play
from qtorch.config.schema import Settings, serialize_settings
from qtorch.errors import UsageError, quote_argument
from qtorch.experiments.registry import EXPERIMENTS, run_experiment
from qtorch.reporting import console
from qtorch.reporting.console import format_scores, print_lines
from qtorch.reporting.layouts import create_layout
from qtorch.reporting.offline_summary import format_labelled_policy, format_offline_summary
from qtorch.reporting.progress import ProgressObserver, show_progress
from qtorch.reporting.tables import format_policy
from qtorch.storage.run_directory import format_json
from qtorch.sweeps.outputs import BEST, get_portable_settings
from qtorch.training.custom_code import EVALUATION_USES


def _format_show_command(run: Path, settings: Settings, command: str = "show") -> str:
    flags = format_code_flags(serialize_settings(settings), EVALUATION_USES)
    return f"  qtorch {command} {quote_argument(run)}{flags}"


def run_train_command(**flags: Any) -> None:
    with show_progress("training") as update:
        run = qtorch.train(observers=[ProgressObserver(update)], **flags)
    result, directory = run.result, Path(run)
    print_lines(*(format_offline_summary if "data" in result else console.format_summary)(result))
    if result.get("state_kind") == "finite":
        print_lines("", format_labelled_policy(run.policy(), row_count=24))
    if run.layout and run.frames and run.env_spec.observations.finite:
        learner_note, frame = " of learner 0" * (result["learners"] > 1), run.frames[-1]
        print_lines("", f"Greedy policy{learner_note} ({run.layout.legend}):")
        print_lines(format_policy(run.layout, frame.action, frame.visits))
    if result["diagnosis"]:
        print_lines("", "What went wrong:", *console.format_diagnosis(result))
    logdir = directory.parent if directory.parent.name == "runs" else directory
    print_lines("", f"Saved in {directory}", f"  tensorboard --logdir {quote_argument(logdir)}")
    print_lines(_format_show_command(directory, run.settings, "play" if run.env_spec.is_game else "show"))


def run_eval_command(run: str, json: bool = False, **flags: Any) -> None:
    result = qtorch.evaluate(run, **flags)
    lines = [format_json(result).rstrip()] if json else [f"{run} on {result['env']}", *format_scores(result)]
    print_lines(*lines)


def run_play_command(**flags: Any) -> None:
    play(**flags)


def run_export_command(run: str, out: str, **flags: Any) -> None:
    print_lines(f"Saved in {qtorch.export(run, out, **flags)}")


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
    print_lines(qtorch.show(*runs, **flags))


def run_trace_command(**flags: Any) -> None:
    for line in trace(**flags):
        print_lines(line)


def run_tune_command(**flags: Any) -> None:
    run_sweep_command(True, **flags)


def run_sweep_command(tunes: bool = False, **flags: Any) -> None:
    with show_progress("tuning" if tunes else "sweeping") as update:
        result = (qtorch.tune if tunes else qtorch.sweep)(
            progress=lambda fraction: update(fraction, ""), **flags
        )
    assert result.path is not None
    best_config = get_portable_settings(result.outcomes[0].configuration.get_plan().settings)
    code_flags = format_code_flags(serialize_settings(best_config))
    print_lines(
        result,
        "",
        f"Saved in {result.path}: results.csv, curves.csv, curves.pdf, curves.png"
        + (", result.json" if tunes else ", sensitivity.png"),
        f"  tensorboard --logdir {quote_argument(result.path)}",
        f"  qtorch train --config {quote_argument(result.path / 'config.toml')}{code_flags}",
        f"Training the best configuration again for {result.path / BEST} failed: {result.best_failure_reason}"
        if result.best_failure_reason
        else _format_show_command(result.path / BEST, best_config),
    )


def run_experiment_command(name: str | None, **flags: Any) -> None:
    if flags.get("seeds") == 1:
        raise UsageError("--seeds must be at least 2, because an experiment reports intervals")
    header, *rows = ((key, experiment.summary) for key, experiment in EXPERIMENTS.items())
    print_lines(console.format_table(header, rows, left=2) if name is None else run_experiment(name, **flags))
