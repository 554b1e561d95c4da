"""Independent Q-learners as a Numba loop, one environment each: the yardstick for what a CPU can do."""

import argparse
import json
import time

import numba
import numpy as np
from table_model import Model, load_model, score_tables

ALPHA, GAMMA, FINAL_EPSILON = 0.1, 0.99, 0.1


@numba.njit(inline="always")
def two_uniforms(counter: np.uint64) -> tuple[np.uint64, float, float]:
    """One step of SplitMix64, cut into two draws from [0, 1).

    Faster than Numba's own generator, and a learner's stream does not depend on the thread that runs it.
    """
    counter += np.uint64(0x9E3779B97F4A7C15)
    bits = (counter ^ (counter >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return counter, np.uint32(bits >> np.uint64(32)) * 2.0**-32, np.uint32(bits) * 2.0**-32


@numba.njit(inline="always")
def best_value(table: np.ndarray, state: int) -> float:
    best = table[state, 0]
    for action in range(1, table.shape[1]):
        best = max(best, table[state, action])
    return best


@numba.njit(inline="always")
def greedy_action(table: np.ndarray, state: int, draw: float) -> int:
    """One of the best actions, each as likely as the others."""
    best = best_value(table, state)
    ties = 0
    for action in range(table.shape[1]):
        ties += table[state, action] == best
    rank = int(draw * ties)
    # Counting, not searching: a branch on the table's contents would be mispredicted.
    seen = chosen = 0
    for action in range(table.shape[1]):
        seen += table[state, action] == best
        chosen += seen <= rank
    return chosen


@numba.njit(fastmath=True)
def learn(table: np.ndarray, model: Model, steps: int, counter: np.uint64) -> None:
    """Train one table, [S, A], in place."""
    cumulative, next_states, rewards, terminals, starts, limit = model
    decay = (1 - FINAL_EPSILON) / max(steps / 2, 1)
    counter, start_draw, _ = two_uniforms(counter)
    state, age = starts[int(start_draw * len(starts))], 0
    for step in range(steps):
        counter, explore_draw, action_draw = two_uniforms(counter)
        counter, outcome_draw, start_draw = two_uniforms(counter)
        if explore_draw < max(FINAL_EPSILON, 1 - decay * step):
            action = int(action_draw * table.shape[1])
        else:
            action = greedy_action(table, state, action_draw)

        outcome = 0
        for k in range(cumulative.shape[2] - 1):
            outcome += outcome_draw >= cumulative[state, action, k]
        next_state, terminated = next_states[state, action, outcome], terminals[state, action, outcome]

        next_value = np.float32(0) if terminated else best_value(table, next_state)
        target = rewards[state, action, outcome] + np.float32(GAMMA) * next_value
        table[state, action] += np.float32(ALPHA) * (target - table[state, action])

        state, age = next_state, age + 1
        if terminated or age == limit:
            state, age = starts[int(start_draw * len(starts))], 0


@numba.njit(parallel=True)
def train(model: Model, steps: int, seeds: np.ndarray) -> np.ndarray:
    """seeds: [L]; the result: [L, S, A]."""
    num_states, num_actions, _ = model.reward.shape
    tables = np.zeros((len(seeds), num_states, num_actions), np.float32)
    for learner in numba.prange(len(seeds)):
        learn(tables[learner], model, steps, seeds[learner])
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="FrozenLake8x8-v1")
    parser.add_argument("--learners", type=int, default=1024, help="independent tables")
    parser.add_argument("--steps", type=int, default=100_000, help="environment steps of each learner")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    model = load_model(args.env)
    seeds = np.random.SeedSequence(args.seed).generate_state(args.learners, np.uint64)
    start = time.perf_counter()
    train(model, 0, seeds[:1])
    compiled = time.perf_counter()
    tables = train(model, args.steps, seeds)
    report = {
        "steps": args.learners * args.steps,
        "train_seconds": time.perf_counter() - compiled,
        "compile_seconds": compiled - start,
    }
    print(json.dumps(report | score_tables(model, tables)))


if __name__ == "__main__":
    main()
