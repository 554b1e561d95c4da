"""Results from Sutton and Barto, Reinforcement Learning: An Introduction, second edition."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.api.solving import solve
from qtorch.config.schema import parse_settings
from qtorch.envs.grid import MOVES
from qtorch.experiments.report import Report, get_episode_curve, train
from qtorch.kernels.random import derive_seed
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.plots import Line
from qtorch.training.callbacks import Observer
from qtorch.training.collector import Collector
from qtorch.training.plan import create_plan
from qtorch.types import EnvRequest, Transition

_ALPHAS = tuple(tenths / 10 for tenths in range(1, 11))
_STACK_SIZE = 4096
_CPU = torch.device("cpu")
_BOOK_SETTINGS: dict = {"gamma": 1, "epsilon_start": 0.1, "epsilon_end": 0.1, "evals": 1, "final_episodes": 1}
_CLIFF_RULES = ("q", "sarsa", "expected-sarsa")


def create_gridworld() -> FiniteMDP:
    """Example 3.5. It never ends, and starts anywhere."""
    cells = np.indices((5, 5)).reshape(2, 25).T[:, None] + np.array(MOVES)  # [S, A, 2]
    next_state, reward = cells.clip(0, 4) @ [5, 1], -1.0 * (cells != cells.clip(0, 4)).any(-1)
    next_state[[1, 3]], reward[[1, 3]] = [[21], [13]], [[10], [5]]  # A leads to A′, and B to B′
    return FiniteMDP(next_state[..., None], 1.0, reward[..., None], start=np.full(25, 1 / 25))


def run_gridworld_values(seeds: int = 10, seed: int = 0) -> Report:
    """Sutton and Barto, Figure 3.5: optimal values, solved and learned."""
    mdp, report = create_gridworld(), Report("Figure 3.5: the optimal values", 2)
    solved = solve(mdp, gamma=0.9)["q"].amax(-1).view(5, 5)
    run = train(env=mdp, gamma=0.9, alpha=0.5, steps=100_000, max_episode_steps=20, seeds=seeds, seed=seed)
    learned = torch.stack([run.policy(learner).q_table().amax(-1).view(5, 5) for learner in range(seeds)])
    for name, values in {"value iteration": solved.numpy(), "Q-learning": learned.mean(0).numpy()}.items():
        (axes := report.add_axes()).imshow(values)
        axes.set(title=name, xlabel="column", ylabel="row")
        for (row, column), value in np.ndenumerate(values):
            text_color = "black" if value > (values.min() + values.max()) / 2 else "white"
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=text_color)
    report.values = {"values": solved, "error": (error := float((learned - solved).abs().max()))}
    report.add_text("\n".join("  ".join(f"{value:.1f}" for value in row) for row in solved.tolist()))
    report.add_text(f"Q-learning, on {seeds} seeds, is within {error:.1g} of these values in every cell.")
    return report


def _measure_training_return(seeds: int, seed: int, **settings: Any) -> float:
    """Return the mean training return of `seeds` learners with constant rates. Nothing is evaluated."""
    plan, total = create_plan(parse_settings(settings)), 0.0
    for first in range(0, seeds, _STACK_SIZE):
        stack = replace(plan.settings, seeds=min(_STACK_SIZE, seeds - first), seed=derive_seed(seed, first))
        env = plan.env_spec.build(EnvRequest(stack.seeds, 1, stack.max_episode_steps, stack.seed, _CPU))
        collector = Collector(replace(plan, settings=stack), [stack], env, [], None)
        while collector.schedule.active.any():
            collector.run(10_000)
        total += float(collector.statistics.kernel.return_sums.sum())
    return total / seeds / settings["episodes"]


def run_cliff(seeds: int = 100, seed: int = 0, alphas: Sequence[float] = _ALPHAS) -> Report:
    """Sutton and Barto, Example 6.6 and Figure 6.3: SARSA and Q-learning."""
    # The book has no time limit; this one is out of reach of nearly every episode.
    common: dict = _BOOK_SETTINGS | {"env": "CliffWalking-v1", "max_episode_steps": 10_000, "seed": seed}
    runs = {
        rule: train(rule=rule, alpha=0.5, episodes=500, seeds=min(seeds, 1000), keep_episodes=True, **common)
        for rule in _CLIFF_RULES
    }
    early = {
        (rule, alpha): _measure_training_return(seeds, rule=rule, alpha=alpha, episodes=100, **common)
        for rule in _CLIFF_RULES
        for alpha in alphas
    }
    late = {rule: float(run.episode_returns[:, -100:].mean()) for rule, run in runs.items()}
    greedy = {rule: float(run.scores.median()) for rule, run in runs.items()}
    report = Report("The cliff: gamma 1, epsilon 0.1", 2, 2)
    report.values = {"greedy": greedy, "late": late, "early": early}
    lines = {rule: get_episode_curve(run.episode_returns, 10) for rule, run in runs.items()}
    report.plot(lines, "episode", "return while exploring", "Example 6.6: alpha 0.5").set_ylim(-100, 0)
    lines = {rule: Line(alphas, [early[rule, alpha] for alpha in alphas]) for rule in runs}
    report.plot(lines, "alpha", "mean return of the first 100 episodes", f"Figure 6.3: {seeds:,} runs")
    report.draw_policy(runs["q"], "Q-learning", with_path=True)
    report.draw_policy(runs["sarsa"], "SARSA", with_path=True)
    header = ["rule", "median greedy return", "exploring, episodes 401 to 500"]
    report.add_table(header, ([rule, f"{greedy[rule]:g}", f"{late[rule]:.1f}"] for rule in runs))
    report.add_table(["alpha", *runs], ([a, *(f"{early[rule, a]:.1f}" for rule in runs)] for a in alphas))
    (best_rule, best_alpha), ranking = max(early, key=early.__getitem__), sorted(late, key=late.__getitem__)
    report.add_text(
        f"The shortest greedy path is learned by {max(greedy, key=greedy.__getitem__)}. While exploring, "
        f"{ranking[0]} earns the least and {ranking[-1]} the most. "
        f"Over the first 100 episodes the best is {best_rule} with alpha {best_alpha}."
    )
    return report


def create_biased_choice() -> FiniteMDP:
    """Example 6.7. In A (state 0), left (action 0) leads to B, whose ten actions pay N(−0.1, 1)."""
    state, action, _ = np.indices((2, 10, 1))
    terminated, masks = state + action > 0, np.arange(10) < np.array([[2], [10]])
    return FiniteMDP(np.ones_like(state), 1.0, -0.1 * state, terminated, masks=masks, reward_noise=state)


class _LeftActionCounter(Observer):
    def __init__(self, seeds: int, episodes: int) -> None:
        self.episode = torch.zeros(seeds, dtype=torch.int64)
        self.left_counts = torch.zeros(episodes + 1)

    def on_transition(self, transition: Transition, active: Tensor) -> None:
        left = (transition.observation == 0) & (transition.action == 0) & active
        self.left_counts.index_add_(0, self.episode, left[:, 0].float())
        self.episode += (transition.done & active)[:, 0]


def run_maximization_bias(seeds: int = 10_000, seed: int = 0) -> Report:
    """Sutton and Barto, Figure 6.5: Double Q-learning."""
    report, lines = Report(f"Figure 6.5: maximization bias, {seeds:,} runs", 1), {}
    settings: dict = _BOOK_SETTINGS | {"env": create_biased_choice(), "episodes": 300, "alpha": 0.1}
    for rule, name in {"q": "Q-learning", "double": "Double Q-learning"}.items():
        counter = _LeftActionCounter(seeds, 300)
        train(**settings, rule=rule, seeds=seeds, seed=seed, observers=[counter])
        shares = counter.left_counts[:300].numpy() / seeds
        lines[name], peak, end = Line(np.arange(1, 301), 100 * shares), shares.max(), shares[-10:].mean()
        report.values[rule] = {"peak": peak, "end": end}
        report.add_text(f"{name} goes left {peak:.0%} of the time at its peak, and {end:.1%} by episode 300.")
    report.plot(lines, "episode", "% left from A", optimal=5)
    report.add_text("Left loses 0.1 on average, so with epsilon 0.1 the optimal share is 5%.")
    return report
