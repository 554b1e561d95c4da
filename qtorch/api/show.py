"""`qtorch.show`: a stored run as text, images and tables, or several runs on one plot."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.error import DependencyNotInstalled
from PIL.Image import Image

from qtorch.api.loading import load, load_weights
from qtorch.api.stored_settings import load_stored_env
from qtorch.config.schema import Settings, parse_settings
from qtorch.envs.gymnasium_env import isolate_global_generators
from qtorch.envs.loading import create_renderable_env
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.reporting import animations, plots
from qtorch.reporting.console import BASELINE_LABELS, format_scores, format_table
from qtorch.reporting.history import Frame, ValueHistory, compute_greedy_values
from qtorch.reporting.offline_summary import show_offline_run
from qtorch.reporting.state_images import StateRenderer
from qtorch.reporting.tables import format_policy, write_q_table
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike, create_directory, create_subdirectory
from qtorch.training.custom_code import load_agent_factory
from qtorch.types import Curves

_FRAME_MILLISECONDS, _CONTINUOUS_FRAME_MILLISECONDS = 300, 80


def show(*runs: PathLike, out: PathLike | None = None, **options: Any) -> str:
    """Write a run's images and tables, or compare several runs, and return what `qtorch show` prints.

    `options`: learner, best, env, env_args, wrappers and reset_options; agent and network for your classes.
    """
    if not runs:
        raise UsageError("show needs at least one run")
    checkpoints, directory = list(map(Checkpoint, runs)), None if out is None else Path(out).expanduser()
    if len(runs) > 1:
        return "\n".join(_compare_runs(checkpoints, directory))
    with limit_torch_threads(1):
        if (checkpoint := checkpoints[0]).is_from_log:
            policy = load(runs[0], options.get("learner", 0), network=options.get("network"))
            directory = _create_output_directory(checkpoint, directory)
            return "\n".join(show_offline_run(checkpoint.notes["result"], policy, directory))
        return "\n".join(_show_run(checkpoint, directory, **options))


def _create_output_directory(checkpoint: Checkpoint, out: Path | None) -> Path:
    """These files are all derived from the checkpoint, so overwriting them loses nothing."""
    return create_directory(out, "") if out else create_subdirectory(checkpoint.directory, "pictures")


def _show_run(
    checkpoint: Checkpoint, out: Path | None, learner: int = 0, best: bool = False, **options: Any
) -> Iterator[str]:
    overrides = parse_settings(options)
    env_spec, merged = load_stored_env(checkpoint, overrides)
    factory, weights = load_agent_factory(checkpoint, overrides), load_weights(checkpoint, learner, best)
    policy = Policy(factory, weights, checkpoint.read_masks(), checkpoint.read_wrapper_state(learner))
    settings = replace(factory.definition.create_settings(merged), device="cpu", workers=False)
    history = ValueHistory(env_spec, settings)
    with checkpoint.report_corruption():
        history.load_state_dict(checkpoint.read_tensors("history."))
    layout, frames, directory = history.layout, history.frames, _create_output_directory(checkpoint, out)
    yield f"{settings.agent} on {env_spec.name}, learner {learner}"
    yield from format_scores(checkpoint.get_warning())
    yield from write_q_table(env_spec, settings, policy, directory)

    episode: Iterable[Image] = []
    if not env_spec.mdp and "rgb_array" in env_spec.render_modes:  # the layout of a finite MDP shows more
        env_overrides = merged | overrides | {"env_args": env_spec.arguments, "map": env_spec.map}
        episode = _render_with_gymnasium(env_overrides, settings, policy)
    figure, (axes,) = plots.create_figure()
    _plot_curves(axes, checkpoint, settings.seeds)
    panels: list[Any] = [figure]
    if layout:
        visits = frames[-1].visits if frames else None
        frame = Frame(0, *compute_greedy_values(layout, env_spec, policy, settings.initial_q), visits)
        renderer = StateRenderer(layout, [frame])
        panels.append(renderer.render(frame, "Value and greedy action"))
        if env_spec.observations.finite:
            yield f"\nGreedy policy ({layout.legend}):\n{format_policy(layout, frame.action, visits)}"
        for name in ("values", "visits") if frames else ():
            images = map(StateRenderer(layout, frames, of_visits=name == "visits").render, frames)
            animations.save_animation(images, directory / f"{name}.gif", _FRAME_MILLISECONDS)
        if not episode and layout.kind != "ranking":
            observations = animations.record_greedy_path(env_spec, settings, policy)
            *path, last = layout.get_indices(observations)
            path = [*path[:: 1 + len(path) // animations.MAX_FRAMES], last]
            episode = (renderer.render(frame, "One greedy episode", [index]) for index in path)
    plots.save_panels(panels, 2, f"{settings.agent} on {settings.env}", directory / "curve.png")
    if episode:
        duration = _FRAME_MILLISECONDS if env_spec.observations.finite else _CONTINUOUS_FRAME_MILLISECONDS
        animations.save_animation(episode, directory / "play.gif", duration)
    yield f"\nIn {directory}: {', '.join(sorted(path.name for path in directory.iterdir()))}"
    if not episode and not env_spec.is_game:
        yield "play.gif needs the render mode rgb_array (for Gymnasium's environments, install pygame-ce)"


def _render_with_gymnasium(env_overrides: dict[str, Any], settings: Settings, policy: Policy) -> list[Image]:
    """Return no images if the environment cannot render."""
    render_errors = (DependencyNotInstalled, ImportError, NotImplementedError)
    with suppress(*render_errors), isolate_global_generators(settings.seed):
        if (env := create_renderable_env(env_overrides)) is not None:
            with closing(env):
                return animations.render_episode(policy.restore_wrappers(env), settings, policy)
    return []


def _get_line(curves: Curves, *tags: str) -> plots.Line:
    """Return the curve of the first of `tags` that the run has."""
    return plots.Line.from_points(next((curves[tag] for tag in tags if tag in curves), []))


def _plot_curves(axes: plots.Axes, checkpoint: Checkpoint, learner_count: int) -> None:
    curves, greedy = checkpoint.curves, _get_line(checkpoint.curves, "exact/return", "greedy/return")
    label = "greedy, exact" if "exact/return" in curves else "greedy, sampled"
    lines = {label: greedy, "exploring": _get_line(curves, "exploring/return")}
    lines = {name: line for name, line in lines.items() if len(line.x)}  # a game has no exploring return
    levels: dict[str, float | None] = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError):  # unfinished, or edited
        result = checkpoint.read_result()
        if (optimum := result.get("optimal_return")) is None:
            levels["solved"] = result.get("threshold")
        else:
            levels[f"optimum for gamma {result['gamma']:g}"] = float(optimum)
            if not math.isclose(optimum, result["ceiling"], rel_tol=0.05):
                levels["best possible return"] = float(result["ceiling"])
        levels |= {BASELINE_LABELS[name]: float(value) for name, value in result["baselines"].items()}
    title = f"mean and standard deviation of {learner_count:,} learners" * (learner_count > 1)
    plots.plot_lines(axes, lines, "environment steps", "return", title, levels)
    plots.select_step_scale([axes], [greedy])


def _compare_runs(checkpoints: Sequence[Checkpoint], directory: Path | None) -> Iterator[str]:
    """Only the stored curves are read, so no environment is needed."""
    names = {each.directory: each.directory.resolve().name for each in checkpoints}
    greedy, exploring, rows, optima = {}, {}, [], []
    for checkpoint in checkpoints:
        path, curves, stored = checkpoint.directory, checkpoint.curves, checkpoint.overrides
        if checkpoint.is_from_log:
            raise UsageError(f"{path} was trained on a log, and has no curve to compare; show it alone")
        name = names[path] if len(set(names.values())) == len(names) else str(path)
        greedy[name] = line = _get_line(curves, "exact/return", "greedy/return")
        exploring[name] = _get_line(curves, "exploring/return")
        last_point = [f"{line.x[-1]:,.0f}", f"{line.y[-1]:.5g}"] if len(line.x) else ["-", "-"]
        rows.append([name, stored["agent"], stored["env"], *last_point])
        if "exact/gap" in curves:  # the optimum minus the return
            optima.append(curves["exact/return"][-1][1] + curves["exact/gap"][-1][1])
    levels = {"optimum": optima[0]} if optima and math.isclose(min(optima), max(optima), rel_tol=1e-5) else {}
    figure, axes = plots.create_figure(2)
    plots.plot_lines(axes[0], greedy, "environment steps", "return", "greedy", levels)
    plots.plot_lines(axes[1], exploring, "environment steps", "return", "while exploring", levels)
    plots.select_step_scale(axes, greedy.values())
    yield format_table(["run", "agent", "env", "steps", "greedy return"], rows, left=3)
    directory = create_directory(directory, "comparison")
    yield f"\nFigure: {plots.save_figure(figure, directory / 'comparison.png')}"
