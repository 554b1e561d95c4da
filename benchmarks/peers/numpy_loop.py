"""The tutorial's Q-learning: one NumPy table, one Gymnasium environment, one Python loop."""

import argparse
import json
import time

import gymnasium as gym
import numpy as np

ALPHA, GAMMA, FINAL_EPSILON = 0.1, 0.99, 0.1


def count_from_zero(env: gym.Env) -> gym.Env:
    """Shift Discrete spaces to start at 0. Those that already do get no wrapper, and so pay nothing."""
    states, actions = env.observation_space, env.action_space
    if states.start:
        env = gym.wrappers.TransformObservation(
            env, lambda s: s - states.start, gym.spaces.Discrete(states.n)
        )
    if actions.start:
        env = gym.wrappers.TransformAction(env, lambda a: a + actions.start, gym.spaces.Discrete(actions.n))
    return env


def train(env: gym.Env, steps: int, seed: int) -> np.ndarray:
    """Return the table, [S, A]. Row 0 and column 0 stand for each space's `start`."""
    env = count_from_zero(env)
    rng = np.random.default_rng(seed)
    num_actions = int(env.action_space.n)
    table = np.zeros((env.observation_space.n, num_actions))
    decay = (1 - FINAL_EPSILON) / max(steps / 2, 1)

    # Gymnasium seeds the same generator as ours: an equal seed would tie the slips to the exploration.
    state, _ = env.reset(seed=int(rng.integers(2**31)))
    for step in range(steps):
        epsilon = max(FINAL_EPSILON, 1 - decay * step)
        action = int(rng.integers(num_actions) if rng.random() < epsilon else table[state].argmax())
        next_state, reward, terminated, truncated, _ = env.step(action)
        target = reward if terminated else reward + GAMMA * table[next_state].max()
        table[state, action] += ALPHA * (target - table[state, action])
        state = env.reset()[0] if terminated or truncated else next_state
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="FrozenLake8x8-v1", help="Gymnasium id, with Discrete spaces")
    parser.add_argument("--steps", type=int, default=200_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env = gym.make(args.env)
    start = time.perf_counter()
    train(env, args.steps, args.seed)
    seconds = time.perf_counter() - start
    print(json.dumps({"steps": args.steps, "train_seconds": seconds, "compile_seconds": 0}))


if __name__ == "__main__":
    main()
