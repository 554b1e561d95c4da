"""What `--init` and `--demonstrations` gain over starting from nothing.

    python benchmarks/fine_tuning.py [forgetting] [walls] [load] [log] [demonstrations] [--seeds L] [--seed K]

The defaults were tuned on seed 1. Each source run has one learner.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import torch
from finite_problems import create_deep_sea_mdp
from gymnasium.spaces import Box, Discrete
from measure import format_median, print_header, print_row

import qtorch

# The source's map has a wall at X, and the new one at Y, which blocks the source's path.
ROOMS = """
S . . . # . . . . . # . . . .
. . . . # . . . . . # . . . .
. . . . # . . . . . . . . . .
. . . . . . . . . . # . . . .
# # # # # # # # # # # # # . #
. . . . # . . . . . # . . . .
. . . . # . . . . . Y . . . .
. . . . . . . . . . # . . . .
G . . . # . . . . . X . . . .
"""


class Staffing(gymnasium.Env):
    """Roster 0 to 7 workers for 40 shifts. The observation is the backlog and the current arrival rate."""

    observation_space, action_space = Box(0, np.inf, (2,), np.float32), Discrete(8)

    def __init__(self, load=1.0):
        self.load = load

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.backlog, self.rate, self.shift = 0, 5.0, 0
        return np.float32([self.backlog, self.rate]), {}

    def step(self, action):
        jobs = self.backlog + self.np_random.poisson(self.load * self.rate)
        served = min(jobs, 2 * action)
        self.backlog, self.shift = min(jobs - served, 30), self.shift + 1
        self.rate = np.clip(1 + 0.8 * self.rate + self.np_random.normal(), 1, 10)
        reward = 3.0 * served - 4.0 * action - 1.5 * self.backlog
        return np.float32([self.backlog, self.rate]), reward, False, self.shift == 40, {}


def format_scores(scores: torch.Tensor, target: float) -> str:
    return f"{format_median(scores.tolist(), '.4g')}; {int((scores >= target).sum())} of {len(scores)}"


def measure_forgetting(directory: Path, options: dict) -> None:
    """A short run on an unchanged, noisy environment. The target is within 2% of the optimum."""
    print_header("agent", "source", "2,000 steps", "10,000 steps")
    for agent in ("table", "model"):
        source = qtorch.train(agent=agent, env="FrozenLake-v1", evals=1, out=directory / agent)
        runs = [qtorch.train(init=source, steps=steps, evals=1, **options) for steps in (2000, 10_000)]
        target = 0.98 * source.result["optimal_return"]
        print_row(agent, *(format_scores(run.scores, target) for run in (source, *runs)))


def measure_walls(directory: Path, options: dict) -> None:
    """The target is within 2% of the optimum."""
    print_header("agent", "slip", "steps", "from nothing", "with --init")
    for agent, budgets in (("table", (4000, 16_000, 64_000)), ("model", (1000, 4000, 16_000))):
        for slip in (0, 0.2):
            old, new = directory / "old.txt", directory / "new.txt"
            old.write_text(f"slip = {slip}" + ROOMS.replace("X", "#").replace("Y", "."))
            new.write_text(f"slip = {slip}" + ROOMS.replace("X", ".").replace("Y", "#"))
            source = qtorch.train(agent=agent, env=old, evals=1, out=directory / f"{agent}{slip}")
            for steps in budgets:
                settings = {"agent": agent, "env": new, "steps": steps, "evals": 1} | options
                runs = [qtorch.train(init=init, **settings) for init in (None, source)]
                optimum = runs[0].result["optimal_return"]
                print_row(agent, slip, steps, *(format_scores(x.scores, 0.98 * optimum) for x in runs))


def measure_load(directory: Path, options: dict) -> None:
    """The target is 98% of the median that four times the steps reach from nothing."""
    source = qtorch.train(agent="mlp", env=Staffing, steps=20_000, out=directory / "load")
    settings = {"agent": "mlp", "env": Staffing, "env_args": {"load": 1.4}, "final_episodes": 200} | options
    long, short = (qtorch.train(steps=steps, **settings).scores for steps in (20_000, 5000))
    run = qtorch.train(init=source, steps=5000, **settings)
    print_header("from nothing, 20,000 steps", "5,000 steps", "source", "with --init, 5,000 steps")
    target = 0.98 * float(long.median())
    cells = [format_scores(scores, target) for scores in (long, short, run.scores)]
    print_row(*cells[:2], f"{run.result['initial_return']:.4g}", cells[2])


def measure_log(directory: Path, options: dict) -> None:
    """The logged manager never rosters more than three workers, so the best actions are not all known."""
    generator, env, rows = np.random.default_rng(0), Staffing(), []
    for episode in range(100):
        observation, _ = env.reset(seed=episode)
        for _ in range(40):
            action = int(generator.integers(8) if generator.random() < 0.05 else 2 + (observation[0] > 4))
            next_observation, reward, *_ = env.step(action)
            rows.append((episode, observation, action, reward))
            observation = next_observation
    log = dict(
        zip(("episode", "state", "action", "reward"), map(np.array, zip(*rows, strict=True)), strict=True)
    )
    source = qtorch.train(data=log, out=directory / "log")
    evaluations = []

    class Evaluations(qtorch.Observer):
        def on_snapshot(self, snapshot):
            if "greedy/return" in snapshot.metrics:
                evaluations.append(snapshot.metrics["greedy/return"])

    settings = {"env": Staffing, "steps": 5000, "eval_episodes": 20, "final_episodes": 200} | options
    run, behavior = (
        qtorch.train(init=source, observers=[Evaluations()], **settings),
        log["reward"].sum() / 100,
    )
    print_header("behavior", "the log's policy", "lowest evaluation", "after 5,000 steps")
    cells = (format_scores(scores, behavior) for scores in (torch.stack(evaluations).amin(0), run.scores))
    print_row(f"{behavior:.4g}", f"{run.result['initial_return']:.4g}", *cells)


def measure_demonstrations(directory: Path, options: dict) -> None:
    """Deep sea 20, with ten episodes of the optimal policy. The target is 0.99."""
    mdp, rows = create_deep_sea_mdp(20), []
    policy = qtorch.solve(mdp, max_episode_steps=20)["policy"]
    for episode in range(10):
        state = int(mdp.start.argmax())
        for step in range(20):
            outcome = (state, int(policy[state]), 0)
            rows.append((episode, *outcome[:2], float(mdp.reward[outcome]), step == 19))
            state = int(mdp.next_state[outcome])
    log = dict(
        zip(("episode", "state", "action", "reward", "terminated"), zip(*rows, strict=True), strict=True)
    )
    print_header("agent", "without", "with --demonstrations")
    for agent in ("mlp", "table", "model"):
        settings = {"agent": agent, "env": mdp, "steps": 20_000, "epsilon_end": 0.05, "evals": 1} | options
        runs = [qtorch.train(demonstrations=each, max_episode_steps=20, **settings) for each in (None, log)]
        print_row(agent, *(format_scores(run.scores, 0.989) for run in runs))


SUITES = {
    "forgetting": measure_forgetting,
    "walls": measure_walls,
    "load": measure_load,
    "log": measure_log,
    "demonstrations": measure_demonstrations,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=100)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.suites or SUITES:
            SUITES[name](Path(temporary), {"seeds": arguments.seeds, "seed": arguments.seed, "save": False})
