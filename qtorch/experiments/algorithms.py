"""Comparisons of planning, eligibility traces and exploration."""

import numpy as np

from qtorch.experiments.report import Report, get_episode_curve, train
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.plots import Line

_DYNA_MAZE = ".......#G\n..#....#.\nS.#....#.\n..#......\n.....#...\n........."
_SHORTEST_PATH = 14


def _compare_on_maze(title: str, variants: dict[str, dict], seeds: int, seed: int) -> Report:
    settings: dict = {"env": "grid", "env_args": {"map": _DYNA_MAZE, "step_reward": 0, "goal_reward": 1}}
    settings |= {"gamma": 0.95, "alpha": 0.1, "epsilon_start": 0.1, "epsilon_end": 0.1, "episodes": 50}
    settings |= {"max_episode_steps": 20_000, "keep_episodes": True, "evals": 1, "final_episodes": 1}
    report, lines, rows = Report(f"{title}, {seeds} runs", 2), {}, []
    for name, changes in variants.items():
        run = train(**settings | changes, seeds=seeds, seed=seed)
        curve = get_episode_curve(run.episode_lengths)
        # The first episode is a random walk whatever the algorithm, so the book omits it too.
        lines[name] = Line(*(values[1:] for values in curve))
        report.values[name] = next(iter(curve.x[curve.y < 2 * _SHORTEST_PATH].tolist()), None)
        rows.append([name, report.values[name] or "more than 50", f"{curve.y[-10:].mean():.1f}"])
    report.plot(lines, "episode", "steps per episode", shortest=_SHORTEST_PATH)
    report.draw_policy(run, name, with_path=True)
    header = ["algorithm", f"episodes until the mean is below {2 * _SHORTEST_PATH} steps", "steps at the end"]
    report.add_table(header, rows)
    return report


def run_dyna_maze(seeds: int = 30, seed: int = 0) -> Report:
    """Sutton and Barto, Figure 8.2: planning with Dyna-Q."""
    variants = {f"{count} planning steps": {"planning_steps": count} for count in (0, 5, 50)}
    return _compare_on_maze("Figure 8.2: Dyna-Q", variants, seeds, seed)


def run_traces(seeds: int = 100, seed: int = 0) -> Report:
    """Q(lambda) and SARSA(lambda) for several values of lambda."""
    variants = {
        f"{rule.upper()}({decay:g})": {"rule": rule, "trace_decay": decay}
        for rule in ("q", "sarsa")
        for decay in (0, 0.5, 0.9)
    }
    return _compare_on_maze("Q(lambda) and SARSA(lambda) on the Dyna maze", variants, seeds, seed)


def create_deep_sea(size: int) -> FiniteMDP:
    """Osband et al. 2020: only `size` moves to the right in a row pay 1, and each costs 0.01 / size."""
    row, column, action = np.indices((size, size, 2))
    moves_right = action == np.random.default_rng(0).integers(2, size=(size, size, 1))
    next_column, terminated = (column + 2 * moves_right - 1).clip(0), row == size - 1
    next_state = np.where(terminated, 0, (row + 1) * size + next_column.clip(max=size - 1))
    reward = (terminated & (next_column == size)) - 0.01 / size * moves_right
    shape = (size * size, 2, 1)
    return FiniteMDP(next_state.reshape(shape), 1.0, reward.reshape(shape), terminated.reshape(shape))


def run_deep_sea(seeds: int = 20, seed: int = 0) -> Report:
    """A reward that only directed exploration finds."""
    variants: dict = {
        f"table, {name}": {"exploration": name} for name in ("epsilon-greedy", "boltzmann", "count")
    }
    runs = {
        name: train(env=create_deep_sea(20), steps=100_000, seeds=seeds, seed=seed, evals=40, **changes)
        for name, changes in (variants | {"model, count": {"agent": "model"}}).items()
    }
    report = Report(f"Deep sea of size 20, {seeds} runs", 1)
    report.plot_runs(runs, optimum=0.99)
    report.values = {name: int((run.scores > 0.98).sum()) for name, run in runs.items()}
    report.add_table(
        ["agent and exploration", f"of {seeds}, optimal after 100,000 steps"], report.values.items()
    )
    report.add_text("A random episode finds the reward with probability 2^-20, about one in a million.")
    return report
