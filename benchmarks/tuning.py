"""Measure `qtorch tune` with no --vary: python benchmarks/tuning.py memory|late-reward|noise [--steps K]"""

import argparse
import time

from diagnosis_problems import Cue, Deposit, Problem
from gymnasium import spaces

import qtorch


class Noise(Problem):
    """The rewards do not depend on the actions, so no setting matters."""

    observation_space, horizon = spaces.Discrete(4), 5

    def start(self):
        pass

    def advance(self, action):
        return self.np_random.normal(), False

    def observe(self):
        return self.sample_index(4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["memory", "late-reward", "noise"])
    for flag in ("--steps", "--trials", "--jobs"):
        parser.add_argument(flag, type=int)
    options = vars(parser.parse_args())
    if (problem := options.pop("problem")) == "noise":
        verdicts = [qtorch.tune(env=Noise, seed=seed, save=False, **options).verdict for seed in range(20)]
        return print(f"A gain was claimed in {verdicts.count('better')} of {len(verdicts)} searches.")
    env, arguments = (Cue, {"length": 5}) if problem == "memory" else (Deposit, {"delay": 300})
    start_time = time.perf_counter()
    result = qtorch.tune(env=env, env_args=arguments, **options)
    score = qtorch.evaluate(result.path / "best", env=env)["greedy_return"]
    print(f"{result}\nbest/ returns {score:g}, after {time.perf_counter() - start_time:.0f} s.")


if __name__ == "__main__":
    main()
