"""Results from Sutton and Barto, Reinforcement Learning: An Introduction, second edition."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from qtorch.api.solving import solve
from qtorch.config.schema import parse_settings
from qtorch.envs.grid import MOVES
from qtorch.experiments.report import Experiment, Report, get_episode_curve
from qtorch.kernels.random import derive_seed
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.history import Frame
from qtorch.reporting.layouts import create_map_layout
from qtorch.reporting.plots import Line
from qtorch.reporting.state_images import StateRenderer
from qtorch.training.collector import Collector
from qtorch.training.plan import create_plan
from qtorch.types import EnvRequest

_ALPHAS = tuple(tenths / 10 for tenths in range(1, 11))
_STACK_SIZE = 4096
_CPU = torch.device("cpu")
_BOOK_SETTINGS: dict = {"gamma": 1, "epsilon_start": 0.1, "epsilon_end": 0.1, "evals": 1, "final_episodes": 1}
_DYNA_MAZE = ".......#G\n..#....#.\nS.#....#.\n..#......\n.....#...\n........."
_SHORTEST_PATH = 14


def create_gridworld() -> FiniteMDP:
    """Example 3.5. It never ends, and starts anywhere."""
    cells = np.indices((5, 5)).reshape(2, 25).T[:, None] + np.array(MOVES)  # [S, A, 2]
    next_state, reward = cells.clip(0, 4) @ [5, 1], -1.0 * (cells != cells.clip(0, 4)).any(-1)
    next_state[[1, 3]], reward[[1, 3]] = [[21], [13]], [[10], [5]]  # A leads to A′, and B to B′
    return FiniteMDP(next_state[..., None], 1.0, reward[..., None], start=np.full(25, 1 / 25))


def _run_gridworld_values(report: Report) -> None:
    solved, layout = solve(create_gridworld(), gamma=0.9)["q"], create_map_layout(["....."] * 5, MOVES)
    run = report.train(env=create_gridworld(), gamma=0.9, alpha=0.5, steps=100_000, max_episode_steps=20)
    learned = torch.stack([run.policy(learner).q_table() for learner in range(report.seeds)])
    for name, q in {"value iteration": solved, "Q-learning": learned.mean(0)}.items():
        frame = Frame(0, q.amax(-1), q.argmax(-1), None)
        report.panels.append(StateRenderer(layout, [frame]).render(frame, name))
    rows = solved.amax(-1).view(5, 5).tolist()
    report.paragraphs.append("\n".join("  ".join(f"{value:.1f}" for value in row) for row in rows))
    error = (learned.amax(-1) - solved.amax(-1)).abs().max()
    report.paragraphs.append(f"Q-learning is within {error:.1g} of these values in every cell.")


def _measure_training_return(report: Report, **settings: Any) -> float:
    """Return the learners' mean training return. With no evaluation, this takes half the time of a sweep."""
    plan, total = create_plan(parse_settings(settings)), 0.0
    for first in range(0, report.seeds, _STACK_SIZE):
        count = min(_STACK_SIZE, report.seeds - first)
        stack = replace(plan.settings, seeds=count, seed=derive_seed(report.seed, first))
        env = plan.env_spec.build(EnvRequest(stack.seeds, 1, stack.max_episode_steps, stack.seed, _CPU))
        collector = Collector(replace(plan, settings=stack), [stack], env, [], None)
        while collector.schedule.active.any():
            collector.run(10_000)
        total += float(collector.statistics.return_sums.sum())
    return total / report.seeds / settings["episodes"]


def _run_cliff(report: Report, alphas: Sequence[float] = _ALPHAS) -> None:
    # The book has no time limit; this one is out of reach of nearly every episode.
    common: dict = _BOOK_SETTINGS | {"env": "CliffWalking-v1", "max_episode_steps": 10_000}
    example: dict = {"alpha": 0.5, "episodes": 500, "seeds": min(report.seeds, 1000), "keep_episodes": True}
    runs = {rule: report.train(rule=rule, **common, **example) for rule in ("q", "sarsa", "expected-sarsa")}
    early = {
        (rule, alpha): _measure_training_return(report, rule=rule, alpha=alpha, episodes=100, **common)
        for rule, alpha in product(runs, alphas)
    }
    late = {rule: float(run.episode_returns[:, -100:].mean()) for rule, run in runs.items()}
    greedy = {rule: float(run.scores.median()) for rule, run in runs.items()}
    lines = {rule: get_episode_curve(run.episode_returns, 10) for rule, run in runs.items()}
    report.plot(lines, "episode", "return while exploring, alpha 0.5 (Example 6.6)").set_ylim(-100, 0)
    lines = {rule: Line(alphas, [early[rule, alpha] for alpha in alphas]) for rule in runs}
    report.plot(lines, "alpha", "return of the first 100 episodes (Figure 6.3)")
    report.draw_policy(runs["q"], "Q-learning")
    report.draw_policy(runs["sarsa"], "SARSA")
    header = ["rule", "median greedy return", "exploring, episodes 401 to 500"]
    report.add_table(header, {rule: [greedy[rule], late[rule]] for rule in runs})
    report.add_table(["alpha", *runs], {alpha: [early[rule, alpha] for rule in runs] for alpha in alphas})
    (best_rule, best_alpha), ranking = max(early, key=early.__getitem__), sorted(late, key=late.__getitem__)
    report.paragraphs.append(
        f"The shortest greedy path is learned by {max(greedy, key=greedy.__getitem__)}. While exploring, "
        f"{ranking[0]} earns the least and {ranking[-1]} the most. "
        f"Over the first 100 episodes the best is {best_rule} with alpha {best_alpha}."
    )


def create_biased_choice() -> FiniteMDP:
    """Example 6.7. In A (state 0), left (action 0) leads to B, whose ten actions pay N(−0.1, 1)."""
    state, action, _ = np.indices((2, 10, 1))
    terminated, masks = state + action > 0, np.arange(10) < np.array([[2], [10]])
    return FiniteMDP(np.ones_like(state), 1.0, -0.1 * state, terminated, masks=masks, reward_noise=state)


def _run_maximization_bias(report: Report) -> None:
    settings: dict = _BOOK_SETTINGS | {"env": create_biased_choice(), "episodes": 300, "alpha": 0.1}
    lines = {}
    for rule, name in {"q": "Q-learning", "double": "Double Q-learning"}.items():
        run = report.train(**settings, rule=rule, keep_episodes=True)
        lines[name] = get_episode_curve(100.0 * (run.episode_lengths == 2))  # going right ends the episode
    report.plot(lines, "episode", "% left from A", optimal=5)
    rows = {name: [f"{line.y.max():.1f}%", f"{line.y[-10:].mean():.1f}%"] for name, line in lines.items()}
    caption = "Left loses 0.1 on average, so with epsilon 0.1 the optimal share of left is 5%."
    report.add_table(["algorithm", "at its peak", "by episode 300"], rows, caption)


def _compare_on_maze(changes: dict[str, dict], report: Report) -> None:
    settings: dict = {"env": "grid", "env_args": {"map": _DYNA_MAZE, "step_reward": 0, "goal_reward": 1}}
    settings |= {"gamma": 0.95, "alpha": 0.1, "episodes": 50, "max_episode_steps": 20_000}
    lines, rows = {}, {}
    for name, change in changes.items():
        run = report.train(**_BOOK_SETTINGS | settings | change, keep_episodes=True)
        # The first episode is a random walk whatever the algorithm, so the book omits it too.
        lines[name] = line = Line(*(values[1:] for values in get_episode_curve(run.episode_lengths)))
        episode_count = next(iter(line.x[line.y < 2 * _SHORTEST_PATH].tolist()), "more than 50")
        rows[name] = [episode_count, float(line.y[-10:].mean())]
    report.plot(lines, "episode", "steps per episode", shortest=_SHORTEST_PATH)
    report.draw_policy(run, name)
    header = ["algorithm", f"episodes until the mean is below {2 * _SHORTEST_PATH} steps", "steps at the end"]
    report.add_table(header, rows)


_PLANNING = {f"{count} planning steps": {"planning_steps": count} for count in (0, 5, 50)}
_TRACES = {
    f"{rule.upper()}({decay:g})": {"rule": rule, "trace_decay": decay}
    for rule, decay in product(("q", "sarsa"), (0, 0.5, 0.9))
}
EXPERIMENTS = {
    "gridworld-values": Experiment("Sutton and Barto, Figure 3.5: optimal values", 10, _run_gridworld_values),
    "cliff": Experiment("Example 6.6 and Figure 6.3: SARSA and Q-learning", 100, _run_cliff, 50_000),
    "maximization-bias": Experiment("Figure 6.5: Double Q-learning", 10_000, _run_maximization_bias),
    "dyna-maze": Experiment("Figure 8.2: planning with Dyna-Q", 30, partial(_compare_on_maze, _PLANNING)),
    "traces": Experiment("Q(lambda) and SARSA(lambda) on a maze", 100, partial(_compare_on_maze, _TRACES)),
}
