"""Comparisons of planning, eligibility traces and exploration."""

from typing import Any

import numpy as np

from qtorch.experiments.findings import Report, draw_policy, get_episode_curve, get_step_curve, train
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import Line, create_figure, plot_lines

_DYNA_MAZE = """
.......#G
..#....#.
S.#....#.
..#......
.....#...
.........
"""
_SHORTEST_PATH = 14
_MAZE_SETTINGS: dict[str, Any] = {
    "env": "grid",
    "env_args": {"map": _DYNA_MAZE, "step_reward": 0, "goal_reward": 1},
    "max_episode_steps": 20_000,
    "gamma": 0.95,
    "alpha": 0.1,
    "epsilon_start": 0.1,
    "epsilon_end": 0.1,
    "episodes": 50,
    "keep_episodes": True,
    "evals": 1,
    "final_episodes": 1,
}


def _compare_on_maze(title: str, variants: dict[str, dict[str, Any]], seeds: int, seed: int) -> Report:
    runs = {
        name: train(**_MAZE_SETTINGS | changes, seeds=seeds, seed=seed) for name, changes in variants.items()
    }
    curves = {name: get_episode_curve(run.episode_lengths) for name, run in runs.items()}
    # The first episode is a random walk whatever the algorithm, so the book omits it too.
    lines = {name: Line(*(values[1:] for values in curve)) for name, curve in curves.items()}
    figure, axes = create_figure(2, title=title)
    plot_lines(axes[0], lines, "episode", "steps per episode", levels={"shortest path": _SHORTEST_PATH})
    last_name, last_run = [*runs.items()][-1]
    draw_policy(axes[1], last_run, last_name, with_path=True)
    episode_counts = {
        name: next((int(x) for x, y in zip(curve.x, curve.y, strict=True) if y < 2 * _SHORTEST_PATH), None)
        for name, curve in curves.items()
    }
    rows = [
        [name, episode_counts[name] or "more than 50", f"{curve.y[-10:].mean():.1f}"]
        for name, curve in curves.items()
    ]
    header = ["algorithm", f"episodes until the mean is below {2 * _SHORTEST_PATH} steps", "steps at the end"]
    return Report([format_table(header, rows)], figure, episode_counts)


def run_dyna_maze(seeds: int, seed: int) -> Report:
    variants: dict[str, dict[str, Any]] = {
        f"{count} planning steps": {"planning_steps": count} for count in (0, 5, 50)
    }
    return _compare_on_maze(f"Figure 8.2: Dyna-Q, {seeds} runs", variants, seeds, seed)


def run_traces(seeds: int, seed: int) -> Report:
    variants: dict[str, dict[str, Any]] = {
        f"{label}({decay:g})": {"rule": rule, "trace_decay": decay}
        for rule, label in (("q", "Q"), ("sarsa", "SARSA"))
        for decay in (0, 0.5, 0.9)
    }
    return _compare_on_maze(
        f"Q(lambda) and SARSA(lambda) on the Dyna maze, {seeds} runs", variants, seeds, seed
    )


def create_deep_sea(size: int) -> FiniteMDP:
    """Osband et al. 2020: only `size` moves to the right in a row pay 1, and each costs 0.01 / size."""
    row, column, action = np.indices((size, size, 2))
    moves_right = action == np.random.default_rng(0).integers(2, size=(size, size, 1))
    next_column, terminated = (column + 2 * moves_right - 1).clip(0), row == size - 1
    next_state = np.where(terminated, 0, (row + 1) * size + next_column.clip(max=size - 1))
    reward = (terminated & (next_column == size)) - 0.01 / size * moves_right
    shape = (size * size, 2, 1)
    return FiniteMDP(next_state.reshape(shape), 1.0, reward.reshape(shape), terminated.reshape(shape))


def run_deep_sea(seeds: int, seed: int) -> Report:
    size, steps = 20, 100_000
    variants: dict[str, dict[str, Any]] = {
        f"table, {name}": {"exploration": name} for name in ("epsilon-greedy", "boltzmann", "count")
    }
    runs = {
        name: train(env=create_deep_sea(size), steps=steps, seeds=seeds, seed=seed, evals=40, **changes)
        for name, changes in (variants | {"model, count": {"agent": "model"}}).items()
    }
    figure, axes = create_figure(title=f"Deep sea of size {size}, {seeds} runs")
    lines = {name: get_step_curve(run) for name, run in runs.items()}
    plot_lines(axes[0], lines, "environment steps", "exact return", levels={"optimum": 0.99})
    solved = {name: int((run.scores > 0.98).sum()) for name, run in runs.items()}
    rows = [[name, f"{count} of {seeds}"] for name, count in solved.items()]
    text = [
        format_table(["agent and exploration", f"optimal after {steps:,} steps"], rows),
        f"A uniformly random episode finds the reward with probability 2^-{size}, about one in a million.",
    ]
    return Report(text, figure, solved)
