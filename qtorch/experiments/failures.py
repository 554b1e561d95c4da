"""One bad setting beside a healthy run, with the diagnosis of each."""

from typing import Any

from qtorch.api.solving import solve
from qtorch.experiments.findings import Report, draw_policy, get_step_curve, train
from qtorch.experiments.tutorials import TWO_GOALS
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import create_figure, plot_lines

_GRID = {
    "env": "grid",
    "episodes": 500,
    "alpha": 0.1,
    "gamma": 0.9,
    "epsilon_start": 0.9,
    "epsilon_decay": 0.99,
}


def _compare_runs(
    title: str, base: dict[str, Any], changes: dict[str, dict[str, Any]], tag: str = "exact/return"
) -> Report:
    """The first of `changes` is the healthy one."""
    runs = {name: train(**base | change, evals=20) for name, change in changes.items()}
    figure, axes = create_figure(1 + len(runs), title=title)
    label = "greedy return, exact" if tag == "exact/return" else "return while exploring"
    plot_lines(
        axes[0], {name: get_step_curve(run, tag) for name, run in runs.items()}, "environment steps", label
    )
    rows, notes, values = [], [], {}
    for panel, (name, run) in zip(axes[1:], runs.items(), strict=True):
        draw_policy(panel, run, name)
        exploring = run.curves["exploring/return"][-1][1]
        values[name] = run.result | {"exploring": exploring}
        figures = [run.result["exact_return"], run.result["optimal_return"], exploring]
        rows.append([name, *(f"{figure:.3f}" for figure in figures), f"{run.result['success_rate']:.1%}"])
        notes += [f"{name}: {text}" for text in run.result["diagnosis"].values() or ["no problem found."]]
    header = ["run", "greedy return", "its optimum", "exploring, at the end", "reaches a goal"]
    return Report([format_table(header, rows), "", *notes], figure, values)


def run_no_decay(seeds: int, seed: int) -> Report:
    changes = {"epsilon falls": {}, "epsilon stays 0.9": {"epsilon_decay": 1}}
    return _compare_runs(
        "Constant epsilon", _GRID | {"seeds": seeds, "seed": seed}, changes, "exploring/return"
    )


def run_alpha(seeds: int, seed: int) -> Report:
    base = {"steps": 200_000, "num_envs": 16, "exploration": "epsilon-greedy", "seeds": seeds, "seed": seed}
    changes = {f"alpha {alpha:g}": {"alpha": alpha} for alpha in (0.03, 0.9, 0.0005)}
    return _compare_runs("Constant step sizes on the slippery lake", base, changes)


def run_low_gamma(seeds: int, seed: int) -> Report:
    base = {"env": "grid", "env_args": {"map": TWO_GOALS}, "steps": 200_000, "seeds": seeds, "seed": seed}
    return _compare_runs(
        "A pays 1 and G pays 10", base, {f"gamma {gamma}": {"gamma": gamma} for gamma in (0.9, 0.3)}
    )


def run_too_few_episodes(seeds: int, seed: int) -> Report:
    changes = {f"{count} episodes": {"episodes": count} for count in (500, 5)}
    return _compare_runs("Stopping too soon", _GRID | {"seeds": seeds, "seed": seed}, changes)


def run_weak_trap(seeds: int, seed: int) -> Report:
    base = {"env": "grid", "gamma": 0.9, "seeds": seeds, "seed": seed}
    changes = {f"trap {cost}": {"env_args": {"slip": 0.4, "trap_reward": cost}} for cost in (-10, -0.15)}
    report = _compare_runs("Slip 0.4, and a step costs 0.1", base, changes)
    risks = {
        (slip, cost): solve("grid", gamma=0.9, env_args={"slip": slip, "trap_reward": cost})["trap_rate"]
        for slip in (0.4, 0)
        for cost in (-10, -0.15)
    }
    rows = [[slip, cost, f"{risk:.1%}"] for (slip, cost), risk in risks.items()]
    lines = [
        *report.lines,
        "",
        format_table(["slip", "trap reward", "the best policy ends in the trap"], rows),
    ]
    return Report(lines, report.figure, report.values | {"risks": risks})
