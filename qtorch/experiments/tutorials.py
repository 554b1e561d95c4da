"""Introductory experiments. Most compare a few values of one setting, of which some fail."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qtorch.api.solving import solve
from qtorch.experiments.report import Experiment, Report
from qtorch.mdp.finite_mdp import FiniteMDP

_GRID: dict = dict(env="grid", episodes=500, alpha=0.1, gamma=0.9, epsilon_start=0.9, epsilon_decay=0.99)
_LAKE: dict = dict(episodes=2000, alpha=0.8, gamma=0.95, epsilon_decay=0.999)
_TWO_GOALS: dict = dict(env="grid", env_args={"map": "A = 1\nA.S.....G\n........."}, steps=200_000)
_TRAPS = "S . . T .\n. T . . .\n. . . T .\nT . . . .\n. . T . G"


def _compare_runs(report: Report, changes: dict[str, dict], tag: str = "exact/return", **base: Any) -> None:
    """Train with each of `changes`, and report its curve, its policy, its scores and its diagnosis."""
    runs, rows = {name: report.train(**base | change, evals=20) for name, change in changes.items()}, {}
    report.plot_runs(runs, tag)
    for name, run in runs.items():
        report.draw_policy(run, name)
        result, exploring = run.result, run.curves["exploring/return"][-1][1]
        optimal_count = int(np.isclose(run.scores, result["optimal_return"], rtol=1e-3).sum())
        rows[name] = [result["exact_return"], result["optimal_return"], optimal_count, exploring]
        rows[name] += [result["greedy_length"], result["train_seconds"], " ".join(result["diagnosis"]) or "-"]
    header = ["run", "greedy", "its optimum", "optimal", "exploring", "length", "seconds", "diagnosis"]
    report.add_table(header, rows, "The final returns, the number of optimal learners, and episode lengths:")
    for name, run in runs.items():
        report.paragraphs += [f"{name}: {text.splitlines()[0]}" for text in run.result["diagnosis"].values()]


def _vary(name: str, values: Sequence, tag: str = "exact/return", **base: Any) -> Callable[[Report], None]:
    """Return a comparison of the `values` of a setting, or of the environment's argument env.NAME."""
    key = name.removeprefix("env.")
    changes = {f"{key} {x}": {key: x} if key == name else {"env_args": {key: x}} for x in values}
    return lambda report: _compare_runs(report, changes, tag, **base)


def _run_q_iteration(report: Report) -> None:
    # 32 random steps, about four episodes, for each sweep.
    base: dict = dict(agent="model", gamma=0.9, epsilon_end=1, num_envs=4, plan_every=8, sweeps=1)
    _compare_runs(report, {"5x5 grid": base}, env="grid", env_args={"map": _TRAPS}, steps=40_000)
    lake = report.train(**base, steps=20_000, stop_at=0.81, eval_episodes=20)
    steps, ceiling = np.array(lake.result["each_learner"]["steps"]), lake.result["ceiling"]
    steps, scores = steps[steps < 20_000], lake.scores.numpy()[steps < 20_000]
    axes = report.plot({}, "steps at the stop", "exact return on FrozenLake", threshold=0.8, ceiling=ceiling)
    axes.scatter(steps, scores, s=12)
    header = ["environment", "stopped", "median steps", "their exact return", "best possible"]
    rows = {"lake": [len(steps), f"{np.median(steps):,.0f}", float(scores.mean()), ceiling]}
    report.add_table(header, rows, "A learner stops when 20 test episodes average above 0.8, by luck:")


def _run_grid(report: Report) -> None:
    run = report.train(**_GRID, keep_episodes=True)
    optimum, returns = run.result["optimal_return"], run.episode_returns
    report.plot_runs({"alpha 0.1, gamma 0.9, epsilon from 0.9": run}, "exploring/return", optimum=optimum)
    for fraction in (0.02, 0.08, 0.2, 0.5, 1):
        report.draw_policy(run, fraction=fraction)
    report.paragraphs.append(
        f"An episode earns {returns[:, :20].mean():.2f} in the first twenty and "
        f"{returns[:, -20:].mean():.2f} in the last twenty. {(run.scores > optimum - 1e-6).sum()} of "
        f"{report.seeds} learners end on a shortest path, which earns {optimum:.3g}."
    )


def _run_weak_trap(report: Report) -> None:
    costs, risks = (-10, -0.15), {}
    changes = {f"slip 0.4, trap {cost}": {"env_args": {"slip": 0.4, "trap_reward": cost}} for cost in costs}
    _compare_runs(report, changes, env="grid", gamma=0.9)
    for slip in (0.4, 0):
        solutions = (solve("grid", gamma=0.9, env_args={"slip": slip, "trap_reward": x}) for x in costs)
        risks[slip] = [solution["trap_rate"] for solution in solutions]
    header = ["slip", *(f"trap {cost}" for cost in costs)]
    report.add_table(header, risks, "The probability that the best policy ends in the trap:")


def _run_two_goals(report: Report) -> None:
    _vary("gamma", [0.3, 0.5, 0.55, 0.6, 0.9], **_TWO_GOALS)(report)
    first = next(name for name, row in report.rows.items() if row["greedy"] > 5)
    report.paragraphs.append(f"A pays 1 after two steps, and G 10 after six. From {first} up, G wins.")


def create_deep_sea(size: int) -> FiniteMDP:
    """Osband et al. 2020: only `size` moves to the right in a row pay 1, and each costs 0.01 / size."""
    row, column, action = np.indices((size, size, 2))
    moves_right = action == np.random.default_rng(0).integers(2, size=(size, size, 1))
    next_column, terminated = (column + 2 * moves_right - 1).clip(0), row == size - 1
    next_state = np.where(terminated, 0, (row + 1) * size + next_column.clip(max=size - 1))
    reward = (terminated & (next_column == size)) - 0.01 / size * moves_right
    shape = (size * size, 2, 1)
    return FiniteMDP(next_state.reshape(shape), 1.0, reward.reshape(shape), terminated.reshape(shape))


def _run_deep_sea(report: Report) -> None:
    changes = {f"table, {name}": {"exploration": name} for name in ("epsilon-greedy", "boltzmann", "count")}
    _compare_runs(report, changes | {"model, count": {"agent": "model"}}, env=create_deep_sea(20), steps=1e5)
    report.paragraphs.append("A random episode finds the reward with probability 2^-20, one in a million.")


_run_frozen_lake = _vary("env.is_slippery", [False, True], "exploring/return", **_LAKE)
_run_no_decay = _vary("epsilon_decay", [0.99, 1], "exploring/return", **_GRID)
_run_alpha = _vary("alpha", [0.03, 0.9, 0.0005], steps=2e5, num_envs=16, exploration="epsilon-greedy")
_run_low_gamma = _vary("gamma", [0.9, 0.3], **_TWO_GOALS)
_run_few_episodes = _vary("episodes", [500, 5], **_GRID)
_run_table_vs_mlp = _vary("agent", ["table", "mlp"], steps=256_000)
_run_slippery_grid = _vary("env.slip", [0, 0.2, 0.4], env="grid", gamma=0.9)
EXPERIMENTS = {
    "frozen-lake": Experiment("FrozenLake with alpha 0.8, deterministic and slippery", 50, _run_frozen_lake),
    "q-iteration": Experiment("Q-iteration on a counted model, and a noisy stop", 100, _run_q_iteration),
    "grid": Experiment("Value propagation on a 4x4 grid with a trap", 50, _run_grid),
    "no-decay": Experiment("Failure: epsilon never decays", 50, _run_no_decay),
    "alpha": Experiment("Failure: the step size is too high, or too low", 50, _run_alpha),
    "low-gamma": Experiment("Failure: the discount hides the better goal", 50, _run_low_gamma),
    "too-few-episodes": Experiment("Failure: training stops too soon", 50, _run_few_episodes),
    "weak-trap": Experiment("Failure: a trap that costs too little is worth the risk", 50, _run_weak_trap),
    "two-goals": Experiment("Which gamma prefers the farther, larger reward", 20, _run_two_goals),
    "slippery-grid": Experiment("How slipping changes the best route", 20, _run_slippery_grid),
    "table-vs-mlp": Experiment("A table and a network on FrozenLake", 8, _run_table_vs_mlp),
    "deep-sea": Experiment("A reward that only directed exploration finds", 20, _run_deep_sea),
}
