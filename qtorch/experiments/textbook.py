"""Results from Sutton and Barto, Reinforcement Learning: An Introduction, second edition."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.api.solving import solve
from qtorch.config.schema import parse_settings
from qtorch.envs.maps import MOVES
from qtorch.experiments.findings import Report, draw_policy, get_episode_curve, train
from qtorch.kernels.random import derive_seed
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import format_table
from qtorch.reporting.plots import Line, create_figure, plot_lines
from qtorch.training.callbacks import Observer
from qtorch.training.collector import Collector
from qtorch.training.plan import create_plan
from qtorch.types import EnvRequest, Transition

_ALPHAS = tuple(tenths / 10 for tenths in range(1, 11))
_STACK_SIZE = 4096
_CPU = torch.device("cpu")
_CLIFF_RULES = ("q", "sarsa", "expected-sarsa")


def create_gridworld() -> FiniteMDP:
    """Example 3.5. It never ends, and starts anywhere."""
    next_state, reward = np.zeros((2, 25, 4, 1))
    for row, column, action in np.ndindex(5, 5, 4):
        target = (row + MOVES[action][0], column + MOVES[action][1])
        default = (target, 0) if min(target) >= 0 and max(target) < 5 else ((row, column), -1)
        target, value = {(0, 1): ((4, 1), 10), (0, 3): ((2, 3), 5)}.get((row, column), default)
        next_state[5 * row + column, action], reward[5 * row + column, action] = (
            5 * target[0] + target[1],
            value,
        )
    return FiniteMDP(next_state, 1.0, reward, start=np.full(25, 1 / 25))


def run_gridworld_values(seeds: int, seed: int) -> Report:
    solved = solve(create_gridworld(), gamma=0.9)["q"].amax(-1).view(5, 5)
    run = train(
        env=create_gridworld(),
        gamma=0.9,
        alpha=0.5,
        steps=100_000,
        max_episode_steps=20,
        seeds=seeds,
        seed=seed,
    )
    learned = torch.stack([run.policy(learner).q_table().amax(-1).view(5, 5) for learner in range(seeds)])
    error = float((learned - solved).abs().max())
    figure, axes = create_figure(2, title="Figure 3.5: the optimal values")
    for panel, (name, values) in zip(
        axes, {"value iteration": solved, "Q-learning": learned.mean(0)}.items(), strict=True
    ):
        panel.imshow(values.numpy(), cmap="viridis")
        panel.set(title=name, xlabel="column", ylabel="row")
        for (row, column), value in np.ndenumerate(values.numpy()):
            text_color = "black" if value > (values.min() + values.max()) / 2 else "white"
            panel.text(column, row, f"{value:.1f}", ha="center", va="center", color=text_color)
    text = [
        "\n".join("  ".join(f"{value:.1f}" for value in row) for row in solved.tolist()),
        f"Q-learning, on {seeds} seeds, is within {error:.1g} of these values in every cell.",
    ]
    return Report(text, figure, {"values": solved, "error": error})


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


def run_cliff(seeds: int, seed: int, alphas: Sequence[float] = _ALPHAS) -> Report:
    # The book has no time limit; this one is out of reach of nearly every episode.
    common: dict[str, Any] = {
        "env": "CliffWalking-v1",
        "gamma": 1,
        "epsilon_start": 0.1,
        "epsilon_end": 0.1,
        "seed": seed,
    }
    common |= {"max_episode_steps": 10_000, "evals": 1, "final_episodes": 1}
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

    figure, axes = create_figure(2, 2, title="The cliff: gamma 1, epsilon 0.1")
    lines = {rule: get_episode_curve(run.episode_returns, 10) for rule, run in runs.items()}
    plot_lines(axes[0], lines, "episode", "return while exploring", "Example 6.6: alpha 0.5")
    axes[0].set_ylim(-100, 0)
    lines = {rule: Line(alphas, [early[rule, alpha] for alpha in alphas]) for rule in _CLIFF_RULES}
    plot_lines(
        axes[1], lines, "alpha", "mean return of the first 100 episodes", f"Figure 6.3: {seeds:,} runs"
    )
    draw_policy(axes[2], runs["q"], "Q-learning", with_path=True)
    draw_policy(axes[3], runs["sarsa"], "SARSA", with_path=True)
    rows = [[rule, f"{greedy[rule]:g}", f"{late[rule]:.1f}"] for rule in _CLIFF_RULES]
    text = [
        format_table(["rule", "median greedy return", "exploring, episodes 401 to 500"], rows),
        "",
        format_table(
            ["alpha", *_CLIFF_RULES],
            [[a, *(f"{early[rule, a]:.1f}" for rule in _CLIFF_RULES)] for a in alphas],
        ),
        "",
        f"The shortest greedy path is learned by {max(greedy, key=greedy.__getitem__)}. "
        f"While exploring, {min(late, key=late.__getitem__)} earns the least "
        f"and {max(late, key=late.__getitem__)} the most. "
        "Over the first 100 episodes the best is {} with alpha {}.".format(
            *max(early, key=early.__getitem__)
        ),
    ]
    return Report(text, figure, {"greedy": greedy, "late": late, "early": early})


def create_biased_choice() -> FiniteMDP:
    """Example 6.7. In A (state 0), left (action 0) leads to B, whose ten actions pay N(−0.1, 1)."""
    in_b = np.zeros((2, 10, 1))
    in_b[1] = 1
    terminated = np.ones((2, 10, 1))
    terminated[0, 0] = 0
    masks = np.arange(10) < np.array([[2], [10]])
    return FiniteMDP(np.ones((2, 10, 1)), 1.0, -0.1 * in_b, terminated, masks=masks, reward_noise=in_b)


class _LeftActionCounter(Observer):
    def __init__(self, seeds: int, episodes: int) -> None:
        self.episode = torch.zeros(seeds, dtype=torch.int64)
        self.left_counts = torch.zeros(episodes + 1)

    def on_transition(self, transition: Transition, active: Tensor) -> None:
        left = (transition.observation == 0) & (transition.action == 0) & active
        self.left_counts.index_add_(0, self.episode, left[:, 0].float())
        self.episode += (transition.done & active)[:, 0]


def run_maximization_bias(seeds: int, seed: int) -> Report:
    shares = {}
    for rule in ("q", "double"):
        counter = _LeftActionCounter(seeds, 300)
        train(
            env=create_biased_choice(), rule=rule, episodes=300, alpha=0.1, gamma=1,
            epsilon_start=0.1, epsilon_end=0.1, seeds=seeds, seed=seed, observers=[counter],
        )  # fmt: skip
        shares[rule] = counter.left_counts[:300].numpy() / seeds
    figure, axes = create_figure(title=f"Figure 6.5: maximization bias, {seeds:,} runs")
    names = {"q": "Q-learning", "double": "Double Q-learning"}
    lines = {names[rule]: Line(np.arange(1, 301), 100 * share) for rule, share in shares.items()}
    plot_lines(axes[0], lines, "episode", "% left from A", levels={"optimal": 5})
    values = {
        rule: {"peak": float(share.max()), "end": float(share[-10:].mean())} for rule, share in shares.items()
    }
    text = [
        f"{names[rule]} goes left {entry['peak']:.0%} of the time at its peak, "
        f"and {entry['end']:.1%} by episode 300."
        for rule, entry in values.items()
    ]
    return Report(
        [*text, "Left loses 0.1 on average, so with epsilon 0.1 the optimal share is 5%."], figure, values
    )
