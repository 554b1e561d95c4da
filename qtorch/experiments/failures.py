"""One bad setting beside a healthy run, with the diagnosis of each."""

from typing import Any

from qtorch.api.solving import solve
from qtorch.experiments.report import Report, train
from qtorch.experiments.tutorials import GRID, TWO_GOALS


def _compare_runs(title: str, changes: dict[str, dict], tag: str = "exact/return", **base: Any) -> Report:
    """The first of `changes` is the healthy one."""
    runs = {name: train(**base | change, evals=20) for name, change in changes.items()}
    report, rows = Report(title, 1 + len(runs)), []
    report.plot_runs(runs, tag)
    for name, run in runs.items():
        report.draw_policy(run, name)
        result = report.values[name] = run.result
        returns = [result["exact_return"], result["optimal_return"], run.curves["exploring/return"][-1][1]]
        rows.append([name, *(f"{value:.3f}" for value in returns), f"{result['success_rate']:.1%}"])
        report.add_text(f"{name}: {' '.join(result['diagnosis'].values()) or 'no problem found.'}")
    report.add_table(["run", "greedy return", "its optimum", "exploring, at the end", "reaches a goal"], rows)
    return report


def run_no_decay(seeds: int = 50, seed: int = 0) -> Report:
    """Failure: epsilon never decays."""
    changes = {"epsilon falls": {}, "epsilon stays 0.9": {"epsilon_decay": 1}}
    return _compare_runs("Constant epsilon", changes, "exploring/return", **GRID, seeds=seeds, seed=seed)


def run_alpha(seeds: int = 50, seed: int = 0) -> Report:
    """Failure: the step size is too high, or too low."""
    base: dict = {"steps": 200_000, "num_envs": 16, "exploration": "epsilon-greedy"}
    changes = {f"alpha {alpha:g}": {"alpha": alpha} for alpha in (0.03, 0.9, 0.0005)}
    return _compare_runs("Constant step sizes on the slippery lake", changes, **base, seeds=seeds, seed=seed)


def run_low_gamma(seeds: int = 50, seed: int = 0) -> Report:
    """Failure: the discount hides the better goal."""
    changes = {f"gamma {gamma}": {"gamma": gamma} for gamma in (0.9, 0.3)}
    return _compare_runs("A pays 1 and G pays 10", changes, **TWO_GOALS, steps=2e5, seeds=seeds, seed=seed)


def run_too_few_episodes(seeds: int = 50, seed: int = 0) -> Report:
    """Failure: training stops too soon."""
    changes = {f"{count} episodes": {"episodes": count} for count in (500, 5)}
    return _compare_runs("Stopping too soon", changes, **GRID, seeds=seeds, seed=seed)


def run_weak_trap(seeds: int = 50, seed: int = 0) -> Report:
    """Failure: a trap that costs too little is worth the risk."""
    changes = {f"trap {cost}": {"env_args": {"slip": 0.4, "trap_reward": cost}} for cost in (-10, -0.15)}
    report = _compare_runs(
        "Slip 0.4; a step costs 0.1", changes, env="grid", gamma=0.9, seeds=seeds, seed=seed
    )
    report.values["risks"] = risks = {
        (slip, cost): solve("grid", gamma=0.9, env_args={"slip": slip, "trap_reward": cost})["trap_rate"]
        for slip in (0.4, 0)
        for cost in (-10, -0.15)
    }
    header = ["slip", "trap reward", "the best policy ends in the trap"]
    report.add_table(header, ([*key, f"{risk:.1%}"] for key, risk in risks.items()))
    return report
