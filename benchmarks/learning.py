"""Whether the defaults of `table` and `model` learn. benchmarks/deep_learning.py covers `mlp`.

    python benchmarks/learning.py [known] [hidden] [others] [held-out] [--only TEXT]

The defaults were tuned on seed 1000; these runs use seed 1 and up, and the final policy is scored.
"""

import argparse
from functools import partial

import finite_problems as problems
import gymnasium
import torch
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from measure import format_median, print_header, print_row

import qtorch
from qtorch.mdp.policy_evaluation import evaluate_policies

TUTORIAL = {
    "env_args": {"is_slippery": False},
    "episodes": 2000,
    "alpha": 0.8,
    "gamma": 0.95,
    "epsilon_decay": 0.999,
}
LARGE_LAKE = {"env_args": {"is_slippery": False, "desc": generate_random_map(16, seed=101)}}
# A label, the settings, the target and the seed count.
KNOWN = [
    ("FrozenLake", {}, 0.7328, 10),
    ("FrozenLake, not slippery, tutorial settings", TUTORIAL, 1, 10),
    ("FrozenLake8x8", {"env": "FrozenLake8x8-v1"}, 0.85, 10),
    ("a random 16×16 lake, not slippery", LARGE_LAKE, 1, 5),
    ("the same, `--initial-q 1`", LARGE_LAKE | {"initial_q": 1}, 1, 5),
    ("Taxi", {"env": "Taxi-v4"}, 7.85, 10),
    ("CliffWalking", {"env": "CliffWalking-v1"}, -13.13, 10),
    ("CliffWalkingSlippery", {"env": "CliffWalkingSlippery-v1"}, -65.36, 10),
    ("`grid`", {"env": "grid"}, 9.5, 5),
    ("Blackjack", {"env": "Blackjack-v1"}, -0.0461, 5),
    ("CartPole", {"env": "CartPole-v1"}, 400, 5),
    ("MountainCar", {"env": "MountainCar-v0"}, -140, 5),
    ("FrozenLake, `model`", {"agent": "model"}, 0.73, 10),
]
# A label, the problem, the target (None: within 2% of the optimum), and the steps of `table` and `model`.
HIDDEN = [
    ("deep sea, size 20", partial(problems.create_deep_sea, 20), 0.99, 300_000, 10_000),
    ("deep sea, size 50", partial(problems.create_deep_sea, 50), 0.99, None, 250_000),
    ("river swim", problems.create_river_swim, 28.92, 300_000, 10_000),
    ("inventory", problems.create_inventory, 370, 300_000, 10_000),
    ("Taxi", partial(problems.load_problem, "Taxi-v4"), 7.85, 300_000, 20_000),
    ("FrozenLake8x8", partial(problems.load_problem, "FrozenLake8x8-v1"), 0.85, 1_000_000, 100_000),
]
OTHERS = [
    ("gambler", problems.create_gambler, None, 300_000, 20_000),
    ("access control", problems.create_access_control, None, 300_000, 20_000),
    ("key and door", problems.create_key_and_door, None, 300_000, 20_000),
]
# Written after the tuning had ended.
HELD_OUT = [
    ("job search", problems.create_job_search, None, 300_000, 20_000),
    ("battery", problems.create_battery, None, 300_000, 20_000),
    ("braking", problems.create_braking, None, 300_000, 20_000),
]
SEED_COUNT = 20


def run_on_gymnasium(policy: qtorch.Policy, name: str, episode_count: int = 200) -> float:
    env, total = gymnasium.make(name), 0.0
    for episode in range(episode_count):
        (observation, _), done = env.reset(seed=episode), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total, done = total + reward, terminated or truncated
    return total / episode_count


def format_passes(scores: list[float], target: float) -> str:
    return f"{sum(score >= target - 1e-9 for score in scores)} of {len(scores)}"


def measure_known(only: str) -> None:
    print_header("environment", "target", "seeds that pass", "score", "steps", "diagnosis")
    for label, settings, target, seed_count in KNOWN:
        if only in label:
            run = qtorch.train(seed=1, seeds=seed_count, save=False, **settings)
            scores = run.scores.tolist()
            if "exact_return" not in run.result:
                scores = [run_on_gymnasium(run.policy(seed), settings["env"]) for seed in range(seed_count)]
            steps, diagnosis = f"{run.result['steps']:,}", ", ".join(run.result["diagnosis"])
            print_row(
                label, target, format_passes(scores, target), format_median(scores, ".4g"), steps, diagnosis
            )


def score_hidden_problem(
    problem: problems.Problem, agent: str, steps: int, scale: float, seed: int
) -> list[float]:
    """Train on the Gymnasium backend, and return each policy's exact return at a reward scale of 1."""
    env = partial(problems.SampledEnv, problem, scale)
    run = qtorch.train(agent=agent, env=env, steps=steps, seeds=SEED_COUNT, seed=seed, evals=1, save=False)
    values = torch.stack([run.policy(learner).q_table() for learner in range(SEED_COUNT)])
    policies = values.masked_fill(~problem.mdp.allowed, -torch.inf).argmax(-1)
    return evaluate_policies(problem.mdp, policies, problem.time_limit).returns.tolist()


def measure_hidden(entries: list, scales: tuple[float, ...], only: str) -> None:
    print_header(
        "problem",
        "optimum",
        "target",
        "agent",
        "steps",
        *(f"rewards × {scale:g}" for scale in scales),
        "score",
    )
    for label, create_problem, target, *budgets in entries:
        problem = create_problem()
        optimum = qtorch.solve(problem.mdp, max_episode_steps=problem.time_limit)["optimal_return"]
        target = optimum - 0.02 * abs(optimum) if target is None else target
        for agent, steps in zip(("table", "model"), budgets, strict=True):
            if steps and only in f"{label} {agent}":
                scores = [
                    score_hidden_problem(problem, agent, steps, x, seed) for seed, x in enumerate(scales, 1)
                ]
                passes = [format_passes(values, target) for values in scores]
                summary = format_median([score for values in scores for score in values], ".4g")
                print_row(label, f"{optimum:.4g}", f"{target:.4g}", agent, f"{steps:,}", *passes, summary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    tables = {
        "known": measure_known,
        "others": partial(measure_hidden, OTHERS, (1,)),
        "hidden": partial(measure_hidden, HIDDEN, (1e-6, 1, 1e6)),
        "held-out": partial(measure_hidden, HELD_OUT, (1,)),
    }
    parser.add_argument("tables", nargs="*", choices=list(tables))
    parser.add_argument("--only", default="", help="the rows whose label contains this text")
    options = parser.parse_args()
    for name in options.tables or tables:
        tables[name](options.only)


if __name__ == "__main__":
    main()
