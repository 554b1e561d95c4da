"""Introductory experiments."""

from functools import partial

import numpy as np

from qtorch.api.solving import solve
from qtorch.experiments.report import Report, get_episode_curve, train
from qtorch.reporting.plots import Line
from qtorch.sweeps.runner import sweep

GRID: dict = dict(env="grid", episodes=500, alpha=0.1, gamma=0.9, epsilon_start=0.9, epsilon_decay=0.99)
TWO_GOALS: dict = {"env": "grid", "env_args": {"map": "A = 1\nA . S . . . . . G\n. . . . . . . . ."}}
_TRAPS = "S . . T .\n. T . . .\n. . . T .\nT . . . .\n. . T . G"


def run_frozen_lake(seeds: int = 50, seed: int = 0) -> Report:
    """The first tutorial: FrozenLake, deterministic and slippery."""
    train_lake = partial(train, episodes=2000, alpha=0.8, gamma=0.95, epsilon_decay=0.999, keep_episodes=True)
    report = Report("FrozenLake: alpha 0.8, gamma 0.95, 2,000 episodes", 3)
    runs = {
        name: train_lake(env_args={"is_slippery": name == "slippery"}, seeds=seeds, seed=seed)
        for name in ("not slippery", "slippery")
    }
    lines = {name: get_episode_curve(run.episode_returns, 50) for name, run in runs.items()}
    report.plot(lines, "episode", "share of episodes that reach the goal", "while exploring")
    for name, run in runs.items():
        report.draw_policy(run, name, with_path=name != "slippery")
    perfect_count, scores = int((runs["not slippery"].scores == 1).sum()), run.scores
    optimum = run.result["optimal_return"]
    report.values = {"perfect": perfect_count, "slippery": scores.mean(), "optimum": optimum}
    report.add_text(
        f"Not slippery: {perfect_count} of {seeds} learners always reach the goal. Slippery: the same "
        f"settings reach it {scores.mean():.1%} of the time (from {scores.min():.1%} to {scores.max():.1%}), "
        f"where the best policy does {optimum:.1%}. "
        "A step size of 0.8 gives most of the weight to the latest transition."
    )
    return report


def run_q_iteration(seeds: int = 100, seed: int = 0) -> Report:
    """Q-iteration on a counted model, stopped early by a noisy evaluation."""
    # 32 random steps, about four episodes, for each sweep.
    train_model = partial(train, agent="model", gamma=0.9, epsilon_end=1, num_envs=4, plan_every=8, sweeps=1)
    lake = train_model(seeds=seeds, seed=seed, steps=20_000, stop_at=0.81, eval_episodes=20)
    grid = train_model(seeds=seeds, seed=seed, env="grid", env_args={"map": _TRAPS}, steps=40_000, evals=50)
    steps, ceiling = np.array(lake.result["each_learner"]["steps"]), lake.result["ceiling"]
    steps, scores = steps[steps < 20_000], lake.scores.numpy()[steps < 20_000]
    optimal_count = int((grid.scores > grid.result["optimal_return"] - 1e-6).sum())
    report, title = Report("Q-iteration on a counted model", 3), "slippery lake: a dot for each learner"
    axes = report.plot({}, "steps at the stop", "exact return", title, threshold=0.8, ceiling=ceiling)
    axes.scatter(steps, scores, s=12)
    report.plot_runs({"5x5 grid": grid}, optimum=grid.result["optimal_return"])
    report.draw_policy(grid, "5x5 grid: the greedy path", with_path=True)
    report.values = dict(stopped=len(steps), exact=scores.mean(), ceiling=ceiling, grid_optimal=optimal_count)
    report.add_text(
        f"Slippery lake: {len(steps)} of {seeds} learners averaged above 0.8 on 20 test episodes and "
        f"stopped, after a median of {np.median(steps):,.0f} steps. Their exact return is "
        f"{scores.mean():.3f} on average, and no policy can beat {ceiling:.3f}: that test is passed by luck."
    )
    report.add_text(f"5x5 grid with traps: {optimal_count} of {seeds} learners find a shortest path.")
    return report


def run_grid(seeds: int = 50, seed: int = 0) -> Report:
    """Value propagation on a 4x4 grid with a trap."""
    run = train(**GRID, keep_episodes=True, seeds=seeds, seed=seed)
    optimum, returns = run.result["optimal_return"], run.episode_returns
    report = Report("A 4x4 grid: alpha 0.1, gamma 0.9, epsilon from 0.9", 3, 2)
    report.plot_runs({f"mean of {seeds} learners": run}, "exploring/return", optimum=optimum)
    for fraction in (0.02, 0.08, 0.2, 0.5):
        report.draw_policy(run, fraction=fraction)
    report.draw_policy(run, "In the end: the greedy path", with_path=True)
    report.add_text(
        f"An episode earns {returns[:, :20].mean():.2f} in the first twenty and "
        f"{returns[:, -20:].mean():.2f} in the last twenty. {(run.scores > optimum - 1e-6).sum()} of {seeds} "
        f"learners end on a shortest path, which earns {optimum:.3g}."
    )
    return report


def run_two_goals(seeds: int = 20, seed: int = 0) -> Report:
    """Which gamma prefers a far, large reward to a near, small one."""
    gammas = [0.3, 0.4, 0.5, 0.55, 0.6, 0.7, 0.8, 0.9]
    results = sweep({"gamma": gammas}, seeds=seeds, seed=seed, steps=200_000, save=False, jobs=1, **TWO_GOALS)
    report = Report("A: +1, two steps away. G: +10, six steps away", 1, 3)
    report.values = {each.varied["gamma"]: float((each.scores > 5).mean()) for each in results.outcomes}
    shares = [report.values[gamma] for gamma in gammas]
    is_far = [solve(gamma=gamma, **TWO_GOALS)["optimal_return"] > 5 for gamma in gammas]
    report.plot(
        {"learners": Line(gammas, shares), "solver": Line(gammas, is_far)}, "gamma", "share that walks to G"
    )
    for gamma in (gammas[0], gammas[-1]):
        report.draw_policy(
            train(gamma=gamma, seed=seed, steps=2e5, **TWO_GOALS), f"gamma {gamma}", with_path=True
        )
    rows = (
        [gamma, "AG"[far], f"{share:.0%}"] for gamma, far, share in zip(gammas, is_far, shares, strict=True)
    )
    report.add_table(["gamma", "best goal", "learners that walk to G"], rows)
    report.add_text(f"From gamma {min(g for g in gammas if report.values[g] > 0.5)} up, the far goal wins.")
    return report


def run_slippery_grid(seeds: int = 20, seed: int = 0) -> Report:
    """How slipping changes the best route."""
    report, rows = Report("The same grid, more and more slippery", 3), []
    for slip in (0, 0.2, 0.4):
        run = train(env="grid", env_args={"slip": slip}, gamma=0.9, seeds=seeds, seed=seed)
        report.draw_policy(run, f"slip {slip}")
        result = report.values[slip] = run.result
        names = ("exact_return", "optimal_return", "success_rate", "greedy_length")
        rows.append([slip, *(f"{result[name]:.3f}" for name in names)])
    report.add_table(["slip", "learned return", "optimum", "reaches the goal", "steps"], rows)
    report.add_text(
        f"At slip 0.4 the learners still reach the goal {result['success_rate']:.1%} of the time, but take "
        f"{result['greedy_length'] / report.values[0]['greedy_length']:.1f} times as long."
    )
    return report


def run_table_vs_mlp(seeds: int = 8, seed: int = 0) -> Report:
    """A table and a network on the same lake."""
    runs = {
        name: train(agent=name, steps=256_000, seeds=seeds, seed=seed, evals=20) for name in ("table", "mlp")
    }
    report, rows = Report("FrozenLake-v1, with the same budget", 3), []
    report.plot_runs(runs, optimum=(optimum := runs["table"].result["optimal_return"]))
    for name, run in runs.items():
        report.draw_policy(run, name)
        score = report.values[name] = run.result["exact_return"]
        distance = run.curves["exact/q_distance"][-1][1]
        rows.append([name, f"{score:.4f}", f"{distance:.4f}", f"{run.result['train_seconds']:.1f}"])
    report.add_table(["agent", "exact return", "distance to Q*", "seconds"], rows)
    ratio = runs["mlp"].result["train_seconds"] / runs["table"].result["train_seconds"]
    report.add_text(
        f"The optimum is {optimum:.4f}. On 16 states the network takes {ratio:.1f} times as long."
    )
    return report
