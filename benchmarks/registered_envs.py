"""Gymnasium ids through which qtorch and the NumPy loop open the same Python environments."""

import gymnasium


def create_random_env() -> gymnasium.Env:
    from benchmarks.finite_problems import SampledEnv, create_random_problem

    return SampledEnv(create_random_problem())


gymnasium.register("Corridor-v0", "docs.examples.corridor:Corridor", max_episode_steps=100)
gymnasium.register("Random-v0", create_random_env)
