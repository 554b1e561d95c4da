"""Does `mlp` learn with its defaults? Each row trains its seeds together, with no setting but the budget.

pip install swig 'gymnasium[box2d]' minatar
pip install --no-deps flappy-bird-gymnasium popgym bsuite dm-env
python benchmarks/deep_learning.py [NAME_PREFIX ...] [--seeds K] [--seed 1] [--set NAME=VALUE ...]

A score is the final greedy policy's: exact where the model is known, otherwise a mean over sampled episodes.
`--set` changes one setting, as the ablations in docs/networks.md do.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from deep_problems import (
    Anonymous,
    Bsuite,
    Corridor,
    Inventory,
    SineTrading,
    create_cartpole_without_velocities,
    create_minatar,
    create_popgym,
    create_umbrella_chain,
)

import qtorch


def get_returns(run: qtorch.Run) -> list[float]:
    return run.scores.tolist()


def compute_inventory_fractions(run: qtorch.Run) -> list[float]:
    policies = [run.policy(learner) for learner in range(run.settings.seeds)]
    return [
        Inventory.compute_fraction_of_optimum([policy(stock) for stock in range(21)]) for policy in policies
    ]


def compute_trading_fractions(reward_scale: float, run: qtorch.Run) -> list[float]:
    return (run.scores / (reward_scale * SineTrading.OPTIMUM)).tolist()


def compute_umbrella_scores(length: int, run: qtorch.Run) -> list[float]:
    """Return the expected returns, from 2,000 first decisions, since no later action has any effect."""
    env = create_umbrella_chain(length)
    observations = [env.reset(seed=seed)[0] for seed in range(2000)]
    policies = [run.policy(learner) for learner in range(run.settings.seeds)]
    return [statistics.mean(2 * int(policy(x) == x[0, 0]) - 1 for x in observations) for policy in policies]


class Case(NamedTuple):
    name: str
    env: Any
    steps: int | None  # None for the default budget
    target: float | None
    seed_count: int = 10
    episode_count: int = 100
    compute_scores: Callable[[qtorch.Run], list[float]] = get_returns
    time_limit: int | None = None
    settings: Mapping[str, Any] = {}


CASES = [
    Case("anonymous CartPole", partial(Anonymous, "CartPole-v1"), 25_000, 475),
    Case("anonymous Acrobot", partial(Anonymous, "Acrobot-v1"), 50_000, -85),
    Case("anonymous MountainCar", partial(Anonymous, "MountainCar-v0"), 60_000, -110),
    Case("anonymous LunarLander", partial(Anonymous, "LunarLander-v3"), 100_000, 200, episode_count=50),
    Case("short LunarLander", partial(Anonymous, "LunarLander-v3"), 50_000, 200, episode_count=50),
]
for scale in (1e-6, 1, 1e6):
    CASES += [
        Case(
            f"Inventory × {scale:g}",
            partial(Inventory, scale),
            50_000,
            0.97,
            10,
            1,
            compute_inventory_fractions,
        ),
        Case(
            f"SineTrading × {scale:g}",
            partial(SineTrading, scale),
            50_000,
            0.97,
            10,
            1,
            partial(compute_trading_fractions, scale),
        ),
    ]
CASES += [
    Case("default FrozenLake", "FrozenLake-v1", None, 0.72),
    Case("default Taxi", "Taxi-v4", None, 7.5, 5),
    Case("default Blackjack", "Blackjack-v1", None, -0.055, 5),
    Case("default CliffWalking", "CliffWalking-v1", None, -13, 5),
    Case("default CartPole", "CartPole-v1", None, 475, 20, 200),
    Case("default MountainCar", "MountainCar-v0", None, -110, 10, 200),
    Case("MountainCar at 60,000", "MountainCar-v0", 60_000, -110, 10, 200),
    Case("MountainCar at 150,000", "MountainCar-v0", 150_000, -110, 10, 200),
    Case("QR-DQN CartPole", "CartPole-v1", None, 475, 5, 200, settings={"loss": "quantile"}),
    Case("QR-DQN Acrobot", "Acrobot-v1", None, -85, 3, 200, settings={"loss": "quantile"}),
    Case("default Acrobot", "Acrobot-v1", None, -85, 5, 200),
    Case("default LunarLander", "LunarLander-v3", None, 200, 5, 50),
    Case("MinAtar Breakout", partial(create_minatar, "breakout"), 250_000, None, 3),
    Case("MinAtar Space Invaders", partial(create_minatar, "space_invaders"), 250_000, None, 3, 50),
    Case(
        "FlappyBird",
        partial(Anonymous, "flappy_bird_gymnasium:FlappyBird-v0", use_lidar=False),
        250_000,
        100,
        3,
        20,
        time_limit=5000,
    ),
]
for name, env, steps, target in (
    ("T-maze 50", partial(Corridor, 50), 100_000, 1),
    ("CartPole without velocities", create_cartpole_without_velocities, 100_000, 475),
    ("CartPole", "CartPole-v1", None, 475),
    ("RepeatPreviousEasy", partial(create_popgym, "RepeatPreviousEasy"), 50_000, 0.99),
    ("RepeatFirstEasy", partial(create_popgym, "RepeatFirstEasy"), 50_000, 0.99),
    ("NoisyPositionOnlyCartPoleEasy", partial(create_popgym, "NoisyPositionOnlyCartPoleEasy"), 200_000, 0.95),
    ("chain 100", partial(Bsuite, "environments.memory_chain.MemoryChain", memory_length=100), 300_000, 0.99),
):
    CASES.append(Case(f"memory {name}", env, steps, target, episode_count=30, settings={"memory": True}))
for size, steps in ((20, 100_000), (30, 400_000)):
    env = partial(Bsuite, "environments.deep_sea.DeepSea", size=size, mapping_seed=size)
    CASES.append(Case(f"sparse deep sea {size}", env, steps, 0.99, episode_count=1))
SWING_UP = "experiments.cartpole_swingup.cartpole_swingup.CartpoleSwingup"
CASES += [
    Case(
        "sparse swing-up",
        partial(Bsuite, SWING_UP, height_threshold=0.25, x_reward_threshold=0.75),
        400_000,
        600,
        10,
        10,
    ),
    Case(
        "umbrella 10",
        partial(create_umbrella_chain, 10),
        100_000,
        0.95,
        10,
        1,
        partial(compute_umbrella_scores, 10),
    ),
    Case(
        "umbrella 30",
        partial(create_umbrella_chain, 30),
        300_000,
        None,
        3,
        1,
        partial(compute_umbrella_scores, 30),
    ),
]


def run_case(case: Case, seed_count: int, seed: int, settings: dict[str, str]) -> list[object]:
    start_time = time.process_time()
    run = qtorch.train(
        agent="mlp",
        env=case.env,
        max_episode_steps=case.time_limit,
        seeds=seed_count,
        seed=seed,
        evals=1,
        final_episodes=case.episode_count,
        save=False,
        **{"steps": case.steps} | dict(case.settings) | settings,
    )
    seconds, scores = time.process_time() - start_time, sorted(case.compute_scores(run))
    if failures := run.result["failures"]:
        raise RuntimeError(f"{case.name}: learners failed: {failures}")
    passed = "" if case.target is None else f"{sum(score >= case.target - 1e-6 for score in scores)} of "
    return [
        case.name,
        f"{run.settings.steps:,}",
        "" if case.target is None else case.target,
        f"{passed}{seed_count}",
        f"{statistics.median(scores):.4g} ({scores[0]:.4g} to {scores[-1]:.4g})",
        f"{seconds / seed_count:.1f}",
    ]


def print_row(cells: list[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="run the cases whose names start with these")
    parser.add_argument("--seeds", type=int, help="learners in each row (default: the row's own count)")
    parser.add_argument("--seed", type=int, default=1, help="the defaults were tuned with seed 1000")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE")
    arguments = parser.parse_args()
    settings = dict(each.split("=") for each in arguments.set)
    print_row(["problem", "steps", "target", "seeds that pass", "median (range)", "CPU seconds per seed"])
    print_row(["---"] * 6)
    for case in (case for name in arguments.names for case in CASES if case.name.startswith(name)):
        print_row(run_case(case, arguments.seeds or case.seed_count, arguments.seed, settings))


if __name__ == "__main__":
    main()
