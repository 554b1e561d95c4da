"""Introductory experiments."""

from functools import partial
from typing import Any

import numpy as np

from qtorch.api.solving import solve
from qtorch.experiments.findings import Report, draw_policy, get_episode_curve, get_step_curve, train
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import Line, create_figure, draw_image, plot_lines
from qtorch.reporting.state_images import compute_value_range, render_values
from qtorch.sweeps.runner import sweep

TWO_GOALS = "A = 1\nA . S . . . . . G\n. . . . . . . . ."
TRAPS = "S . . T .\n. T . . .\n. . . T .\nT . . . .\n. . T . G"


def run_frozen_lake(seeds: int, seed: int) -> Report:
    train_tutorial = partial(
        train,
        episodes=2000,
        alpha=0.8,
        gamma=0.95,
        epsilon_decay=0.999,
        final_episodes=100,
        keep_episodes=True,
    )
    deterministic, stochastic = (
        train_tutorial(env_args={"is_slippery": is_slippery}, seeds=seeds, seed=seed)
        for is_slippery in (False, True)
    )
    perfect = sum(score == 1 for score in deterministic.result["each_learner"]["greedy_return"])
    figure, axes = create_figure(3, title="FrozenLake: alpha 0.8, gamma 0.95, 2,000 episodes")
    lines = {
        "not slippery": get_episode_curve(deterministic.episode_returns, 50),
        "slippery": get_episode_curve(stochastic.episode_returns, 50),
    }
    plot_lines(axes[0], lines, "episode", "share of episodes that reach the goal", "while exploring")
    draw_policy(axes[1], deterministic, "Not slippery: the greedy path", with_path=True)
    draw_policy(axes[2], stochastic, "Slippery")
    values = {
        "perfect": perfect,
        "slippery": stochastic.result["exact_return"],
        "optimum": stochastic.result["optimal_return"],
    }
    text = [
        f"Not slippery: {perfect} of {seeds} learners reach the goal in all of 100 greedy episodes.",
        f"Slippery: the same settings reach it {values['slippery']:.1%} of the time "
        f"(from {stochastic.scores.min():.1%} to {stochastic.scores.max():.1%}), where the best policy does "
        f"{values['optimum']:.1%}. A step size of 0.8 gives most of the weight to the latest transition.",
    ]
    return Report(text, figure, values)


def run_q_iteration(seeds: int, seed: int) -> Report:
    # 32 random steps, about four episodes, for each sweep.
    train_model = partial(
        train, agent="model", gamma=0.9, epsilon_end=1, num_envs=4, plan_every=8, sweeps=1, seed=seed
    )
    lake = train_model(seeds=seeds, steps=20_000, stop_at=0.81, eval_episodes=20)
    traps = train_model(seeds=seeds, env="grid", env_args={"map": TRAPS}, steps=40_000, evals=50)
    steps, scores = np.array(lake.result["each_learner"]["steps"]), lake.scores.numpy()
    stopped = steps < 20_000
    values = {
        "stopped": int(stopped.sum()),
        "exact": float(scores[stopped].mean()),
        "ceiling": lake.result["ceiling"],
        "grid_optimal": int((traps.scores > traps.result["optimal_return"] - 1e-6).sum()),
    }
    figure, axes = create_figure(3, title="Q-iteration on a counted model")
    axes[0].scatter(steps[stopped], scores[stopped], s=12)
    levels = {"the test that each passed": 0.8, "the best possible": values["ceiling"]}
    plot_lines(
        axes[0], {}, "steps at the stop", "exact return", "slippery lake: a dot for each learner", levels
    )
    optimum = {"optimum": traps.result["optimal_return"]}
    plot_lines(
        axes[1], {"greedy": get_step_curve(traps)}, "environment steps", "exact return", "5x5 grid", optimum
    )
    draw_policy(axes[2], traps, "5x5 grid: the greedy path", with_path=True)
    text = [
        f"Slippery lake: {values['stopped']} of {seeds} learners averaged above 0.8 on 20 test episodes and "
        f"stopped, after a median of {np.median(steps[stopped]):,.0f} steps. Their exact return is "
        f"{values['exact']:.3f} on average, and no policy can beat {values['ceiling']:.3f}, "
        "so that test is passed by luck.",
        f"5x5 grid with traps: {values['grid_optimal']} of {seeds} learners find a shortest path.",
    ]
    return Report(text, figure, values)


def run_grid(seeds: int, seed: int) -> Report:
    run = train(
        env="grid", episodes=500, alpha=0.1, gamma=0.9, epsilon_start=0.9, epsilon_decay=0.99,
        keep_episodes=True, seeds=seeds, seed=seed,
    )  # fmt: skip
    best, returns = run.result["optimal_return"], run.episode_returns
    figure, axes = create_figure(3, 2, title="A 4x4 grid: alpha 0.1, gamma 0.9, epsilon from 0.9")
    plot_lines(
        axes[0],
        {"exploring": get_episode_curve(run.episode_returns, 5)},
        "episode",
        "reward in the episode",
        levels={"optimum": best},
    )
    assert run.layout is not None
    value_range = compute_value_range(run.layout, run.frames)
    for panel, share in zip(axes[1:5], (0.02, 0.08, 0.2, 0.5), strict=True):
        frame = next(frame for frame in run.frames if frame.step >= share * run.frames[-1].step)
        draw_image(panel, render_values(run.layout, frame, value_range))
    draw_policy(axes[5], run, "In the end: the greedy path", with_path=True)
    values = {
        "first": float(returns[:, :20].mean()),
        "last": float(returns[:, -20:].mean()),
        "optimal": int((run.scores > best - 1e-6).sum()),
    }
    text = [
        f"An episode earns {values['first']:.2f} in the first twenty and {values['last']:.2f} in the last "
        f"twenty. {values['optimal']} of {seeds} learners end on a shortest path, which earns {best:.3g}."
    ]
    return Report(text, figure, values)


def run_two_goals(seeds: int, seed: int) -> Report:
    gammas = [0.3, 0.4, 0.5, 0.55, 0.6, 0.7, 0.8, 0.9]
    problem: dict[str, Any] = {"env": "grid", "env_args": {"map": TWO_GOALS}}
    results = sweep({"gamma": gammas}, seeds=seeds, seed=seed, steps=200_000, save=False, jobs=1, **problem)
    far = {each.varied["gamma"]: float((each.scores > 5).mean()) for each in results.outcomes}
    expected = {gamma: solve(gamma=gamma, **problem)["optimal_return"] > 5 for gamma in gammas}
    figure, axes = create_figure(1, 3, title="A: +1, two steps away. G: +10, six steps away")
    lines = {
        "learners": Line(gammas, [far[g] for g in gammas]),
        "solver": Line(gammas, list(expected.values())),
    }
    plot_lines(axes[0], lines, "gamma", "share that walks to G")
    for panel, gamma in zip(axes[1:], (gammas[0], gammas[-1]), strict=True):
        draw_policy(
            panel, train(gamma=gamma, seed=seed, steps=200_000, **problem), f"gamma {gamma}", with_path=True
        )
    rows = [[gamma, "G" if expected[gamma] else "A", f"{far[gamma]:.0%}"] for gamma in gammas]
    threshold = min(gamma for gamma in gammas if far[gamma] > 0.5)
    text = [
        format_table(["gamma", "best goal", "learners that walk to G"], rows),
        f"From gamma {threshold} up, the far goal wins.",
    ]
    return Report(text, figure, {"far": far, "should": expected})


def run_slippery_grid(seeds: int, seed: int) -> Report:
    figure, axes = create_figure(3, title="The same grid, more and more slippery")
    rows, values = [], {}
    for panel, slip in zip(axes, (0, 0.2, 0.4), strict=True):
        run = train(env="grid", env_args={"slip": slip}, gamma=0.9, seeds=seeds, seed=seed)
        draw_policy(panel, run, f"slip {slip}")
        result = values[f"slip {slip}"] = run.result
        rows.append(
            [slip, *(f"{result[name]:.3f}" for name in ("exact_return", "optimal_return", "success_rate"))]
        )
        rows[-1].append(f"{result['greedy_length']:.1f}")
    deterministic, stochastic = values["slip 0"], values["slip 0.4"]
    text = [
        format_table(["slip", "learned return", "optimum", "reaches the goal", "steps"], rows),
        "At slip 0.4 the learners still reach the goal "
        f"{stochastic['success_rate']:.1%} of the time, but take "
        f"{stochastic['greedy_length'] / deterministic['greedy_length']:.1f} times as long.",
    ]
    return Report(text, figure, values)


def run_table_vs_mlp(seeds: int, seed: int) -> Report:
    runs = {
        agent: train(agent=agent, steps=256_000, seeds=seeds, seed=seed, evals=20)
        for agent in ("table", "mlp")
    }
    figure, axes = create_figure(3, title="FrozenLake-v1, with the same budget")
    optimum = {"optimum": runs["table"].result["optimal_return"]}
    plot_lines(
        axes[0],
        {agent: get_step_curve(run) for agent, run in runs.items()},
        "environment steps",
        "exact return",
        "",
        optimum,
    )
    rows = []
    for panel, (agent, run) in zip(axes[1:], runs.items(), strict=True):
        draw_policy(panel, run, agent)
        distance = run.curves["exact/q_distance"][-1][1]
        rows.append(
            [agent, f"{run.scores.mean():.4f}", f"{distance:.4f}", f"{run.result['train_seconds']:.1f}"]
        )
    ratio = runs["mlp"].result["train_seconds"] / runs["table"].result["train_seconds"]
    text = [
        format_table(["agent", "exact return", "distance to Q*", "seconds"], rows),
        f"The optimum is {optimum['optimum']:.4f}. On 16 states the network takes {ratio:.1f} times as long.",
    ]
    return Report(text, figure, {agent: float(run.scores.mean()) for agent, run in runs.items()})
