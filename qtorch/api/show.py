"""`qtorch.show`: a stored run as text, images and tables, or several runs on one plot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium
import torch
from PIL.Image import Image

from qtorch.api.loading import load, load_agent_factory, load_weights
from qtorch.api.stored_settings import load_stored_env
from qtorch.config.schema import Settings, parse_settings
from qtorch.envs.global_random import isolate_global_generators
from qtorch.envs.loading import create_renderable_env
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy, create_policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.reporting.animations import record_greedy_path, render_episode, render_path
from qtorch.reporting.console import format_scores, format_table
from qtorch.reporting.history import Frame, ValueHistory, compute_greedy_values
from qtorch.reporting.layouts import StateLayout
from qtorch.reporting.offline_show import show_offline_run
from qtorch.reporting.plots import (
    Line,
    append_image,
    create_figure,
    plot_lines,
    save_animation,
    save_figure,
    select_step_scale,
)
from qtorch.reporting.policy_text import format_policy
from qtorch.reporting.q_tables import create_q_table, format_q_table, write_q_table
from qtorch.reporting.state_images import compute_value_range, render_values, render_visits
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike, create_directory, create_subdirectory
from qtorch.types import Curves, EnvSpec

_HISTORY_FRAME_MILLISECONDS = 350
_FINITE_STEP_MILLISECONDS, _CONTINUOUS_STEP_MILLISECONDS = 300, 80


def show(*runs: PathLike, out: PathLike | None = None, **options: Any) -> str:
    """Write a run's images and tables, or compare several runs, and return what `qtorch show` prints.

    `options`: learner, best, env, env_args, wrappers and reset_options; agent and network for your classes.
    """
    if not runs:
        raise UsageError("show needs at least one run")
    paths, directory = (
        [Path(run).expanduser() for run in runs],
        None if out is None else Path(out).expanduser(),
    )
    if len(paths) > 1:
        return "\n".join(_compare_runs(paths, directory))
    with limit_torch_threads(1):
        if (checkpoint := Checkpoint(paths[0])).is_from_log:
            policy = load(paths[0], options.get("learner", 0), network=options.get("network"))
            return "\n".join(
                show_offline_run(
                    checkpoint.notes["result"],
                    policy,
                    _create_output_directory(checkpoint.directory, directory),
                )
            )
        run = _load_run(checkpoint, **options)
        return "\n".join(_show_run(run, _create_output_directory(run.directory, directory)))


def _create_output_directory(run_directory: Path, out: Path | None) -> Path:
    """These files are all derived from the checkpoint, so overwriting them loses nothing."""
    return create_directory(out, "") if out else create_subdirectory(run_directory, "pictures")


@dataclass(frozen=True)
class _StoredRun:
    """One learner of a run."""

    directory: Path
    heading: list[str]
    env_spec: EnvSpec
    env_overrides: dict[str, Any]  # with the caller's own objects
    settings: Settings
    policy: Policy
    curves: Curves
    history: ValueHistory  # of learner 0


def _load_run(checkpoint: Checkpoint, learner: int = 0, best: bool = False, **options: Any) -> _StoredRun:
    overrides = parse_settings(options)
    env_spec, merged = load_stored_env(checkpoint, overrides)
    factory = load_agent_factory(checkpoint, overrides)
    weights = load_weights(checkpoint, factory, learner, best, "cpu")
    policy = create_policy(factory, weights, checkpoint.read_masks(), checkpoint.read_wrapper_state(learner))
    settings = replace(factory.definition.create_settings(merged), device="cpu", workers=False)
    history = ValueHistory(env_spec, settings)
    with checkpoint.report_corruption():
        history.load_state_dict(checkpoint.read_history())
    return _StoredRun(
        checkpoint.directory,
        [f"{settings.agent} on {env_spec.name}, learner {learner}", *format_scores(checkpoint.get_warning())],
        env_spec,
        merged | overrides | {"env_args": env_spec.arguments, "map": env_spec.map},
        settings,
        policy,
        checkpoint.curves,
        history,
    )


def _show_run(run: _StoredRun, directory: Path) -> Iterator[str]:
    env_spec, settings, layout, frames = run.env_spec, run.settings, run.history.layout, run.history.frames
    yield from run.heading
    if table := create_q_table(env_spec, settings, run.policy):
        write_q_table(table, directory)
        yield "\n" + format_q_table(table, env_spec, settings.initial_q)

    episode: Iterable[Image] = _render_with_gymnasium(run)
    values_image = None
    if layout:
        visits = frames[-1].visits if frames else torch.empty(0)
        frame = Frame(0, *compute_greedy_values(layout, env_spec, run.policy, settings.initial_q), visits)
        values_image = render_values(layout, frame, title="Value and greedy action")
        if env_spec.observations.finite:
            yield f"\nGreedy policy ({layout.text_legend}):\n{format_policy(layout, frame.action, visits)}"
        if frames:
            _write_history(layout, frames, directory)
        if not episode and layout.kind != "ranking":
            path = record_greedy_path(env_spec, settings, run.policy, layout, run.policy.wrapper_state)
            episode = render_path(layout, frame, path)
    if episode:
        duration = (
            _FINITE_STEP_MILLISECONDS if env_spec.observations.finite else _CONTINUOUS_STEP_MILLISECONDS
        )
        save_animation(episode, directory / "play.gif", duration)
    _write_curve(run, values_image, directory / "curve.png")
    yield f"\nIn {directory}: {', '.join(sorted(path.name for path in directory.iterdir()))}"
    if not episode:
        yield "play.gif needs the render mode rgb_array (for Gymnasium's environments, install pygame-ce)"


def _render_with_gymnasium(run: _StoredRun) -> list[Image]:
    """Return no images for a finite MDP, whose layout shows more, or if the environment cannot render."""
    if run.env_spec.mdp or "rgb_array" not in run.env_spec.render_modes:
        return []
    try:
        with isolate_global_generators(run.settings.seed):
            if (env := create_renderable_env(run.env_overrides)) is None:
                return []
            with closing(env):
                return render_episode(run.policy.restore_wrappers(env), run.settings, run.policy)
    except (gymnasium.error.DependencyNotInstalled, ImportError, NotImplementedError):
        return []


def _write_history(layout: StateLayout, frames: Sequence[Frame], directory: Path) -> None:
    value_range = compute_value_range(layout, frames)
    value_images = (render_values(layout, frame, value_range) for frame in frames)
    save_animation(value_images, directory / "values.gif", _HISTORY_FRAME_MILLISECONDS)
    visit_images = (render_visits(layout, frame) for frame in frames)
    save_animation(visit_images, directory / "visits.gif", _HISTORY_FRAME_MILLISECONDS)


def _get_greedy_line(curves: Curves) -> tuple[str, Line]:
    if "exact/return" in curves:
        return "greedy, exact", Line.from_points(curves["exact/return"])
    return "greedy, sampled", Line.from_points(curves.get("greedy/return", []))


def _get_optimum(curves: Curves) -> float | None:
    """The gap is the optimum minus the return, so the environment need not be solved again."""
    return curves["exact/return"][-1][1] + curves["exact/gap"][-1][1] if "exact/gap" in curves else None


def _write_curve(run: _StoredRun, values_image: Image | None, path: Path) -> None:
    settings, optimum = run.settings, _get_optimum(run.curves)
    figure, axes = create_figure(title=f"{settings.agent} on {settings.env}")
    label, level = ("solved", run.env_spec.threshold) if optimum is None else ("optimum", optimum)
    greedy_label, greedy = _get_greedy_line(run.curves)
    lines = {greedy_label: greedy, "exploring": Line.from_points(run.curves.get("exploring/return", []))}
    title = f"mean and standard deviation of {settings.seeds:,} learners" if settings.seeds > 1 else ""
    plot_lines(axes[0], lines, "environment steps", "return", title, {} if level is None else {label: level})
    select_step_scale(axes, [greedy])
    if values_image:
        append_image(figure, values_image)
    save_figure(figure, path)


def _compare_runs(paths: Sequence[Path], directory: Path | None) -> Iterator[str]:
    """Only the stored curves are read, so no environment is needed."""
    has_unique_names = len({path.resolve().name for path in paths}) == len(set(paths))
    checkpoints = {path.resolve().name if has_unique_names else str(path): Checkpoint(path) for path in paths}
    for checkpoint in checkpoints.values():
        if checkpoint.is_from_log:
            raise UsageError(
                f"{checkpoint.directory} was trained on a log, and has no curve to compare; show it alone"
            )
    curves = {name: checkpoint.curves for name, checkpoint in checkpoints.items()}
    greedy = {name: _get_greedy_line(each)[1] for name, each in curves.items()}
    exploring = {name: Line.from_points(each.get("exploring/return", [])) for name, each in curves.items()}
    optima = [optimum for each in curves.values() if (optimum := _get_optimum(each)) is not None]
    is_shared = bool(optima) and math.isclose(min(optima), max(optima), rel_tol=1e-5)
    levels = {"optimum": optima[0]} if is_shared else {}
    figure, axes = create_figure(2)
    plot_lines(axes[0], greedy, "environment steps", "return", "greedy", levels)
    plot_lines(axes[1], exploring, "environment steps", "return", "while exploring", levels)
    select_step_scale(axes, greedy.values())
    rows = []
    for name, line in greedy.items():
        last_point = [f"{line.x[-1]:,.0f}", f"{line.y[-1]:.5g}"] if len(line.x) else ["-", "-"]
        rows.append(
            [name, checkpoints[name].overrides["agent"], checkpoints[name].overrides["env"], *last_point]
        )
    yield format_table(["run", "agent", "env", "steps", "greedy return"], rows, left=3)
    yield f"\nFigure: {save_figure(figure, create_directory(directory, 'comparison') / 'comparison.png')}"
