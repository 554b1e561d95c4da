"""Measure the diagnosis on runs with known causes: python benchmarks/diagnosis.py [PART] [PATTERN] [--seed K]

The rules were developed on the first part. The held-out part was written afterwards.
"""

import argparse
import re
import shlex
from pathlib import Path
from statistics import fmean

import diagnosis_problems
from measure import print_header, print_row

import qtorch
from qtorch.cli.parser import parse_arguments

# Each line has the known cause, or "good"; the class and its arguments; and the flags.
CORPUS = {
    "development": """
        not-markov | Cue length=4 | --steps 3000
        not-markov | Cue length=8 | --steps 3000 --agent model
        not-markov | Echo lag=1 | --steps 2000 --agent mlp
        not-markov | Echo lag=3 | --steps 2000
        not-markov | Puck shows_velocity=False | --steps 2000 --agent mlp
        no-reward | Lock length=16 | --steps 5000 --exploration epsilon-greedy
        no-reward | Lock length=14 | --steps 2000 --agent mlp --exploration epsilon-greedy
        coverage | Lock length=16 consolation=0.1 | --steps 5000 --exploration epsilon-greedy
        gamma-low | Deposit delay=20 | --steps 5000 --gamma 0.9
        gamma-low | Deposit delay=100 | --steps 40000 --agent model
        gamma-low | Factory | --steps 10000 --gamma 0.5
        gamma-low | Deposit delay=8 | --steps 2000 --agent mlp --gamma 0.8
        table-size | Sorter size=5 | --steps 2000
        table-size | Sorter size=3 is_discrete=False | --steps 2000
        table-size | Room size=41 | --steps 10000
        alpha-high | Shop | --steps 20000 --alpha 1
        alpha-high | Puck | --steps 4000 --agent mlp --alpha 0.5
        alpha-low | Room size=9 | --steps 20000 --alpha 0.0001
        budget | Room size=15 slip=0.2 | --steps 1500
        budget | Room size=9 | --steps 300 --agent mlp
        good | Cue length=4 is_visible=True | --steps 3000
        good | Cue length=12 is_visible=True | --steps 3000 --agent model
        good | Cue length=3 | --steps 2000 --agent mlp --memory
        good | Echo lag=0 | --steps 2000
        good | Echo lag=0 | --steps 1000 --agent mlp
        good | Puck | --steps 4000 --agent mlp
        good | Puck | --steps 50000
        good | Lock length=16 | --steps 10000
        good | Lock length=4 | --steps 3000 --exploration epsilon-greedy
        good | Lock length=12 consolation=0.1 | --steps 5000 --agent model
        good | Deposit delay=20 | --steps 5000
        good | Deposit delay=100 | --steps 40000 --agent model --gamma 0.999
        good | Factory | --steps 20000
        good | Factory | --steps 10000 --agent model --gamma 0.9
        good | Sorter size=2 | --steps 20000 --gamma 0.5
        good | Sorter size=4 is_discrete=False | --steps 2000 --agent mlp --gamma 0.5
        good | Shop | --steps 50000
        good | Shop | --steps 10000 --agent model
        good | Room size=9 | --steps 20000
        good | Room size=9 slip=0.3 | --steps 20000 --agent model
        not-markov | KeyDoor | --steps 3000
        not-markov | Valve delay=2 | --steps 2000 --agent mlp
        no-reward | Trench size=14 | --steps 8000 --exploration epsilon-greedy
        no-reward | Trench size=12 | --steps 4000 --agent mlp --exploration epsilon-greedy
        gamma-low | Fishery | --steps 20000 --gamma 0.5
        gamma-low | Road distance=15 | --steps 10000 --gamma 0.8 --agent model
        table-size | Advert | --steps 3000
        alpha-high | Queues | --steps 20000 --alpha 1
        alpha-low | Queues | --steps 10000 --alpha 0.0001
        budget | Fishery | --steps 600
        good | KeyDoor shows_key=True | --steps 5000
        good | KeyDoor shows_key=True | --steps 3000 --agent model
        good | Valve delay=0 | --steps 2000 --agent mlp
        good | Valve delay=0 | --steps 30000
        good | Trench size=10 | --steps 10000
        good | Fishery | --steps 20000 --agent model
        good | Road distance=15 | --steps 20000
        good | Road distance=8 | --steps 5000 --agent model
        good | Advert | --steps 5000 --agent mlp --gamma 0.5
        good | Queues | --steps 60000
        good | Queues | --steps 10000 --agent model
    """,
    "held-out": """
        not-markov | Vote | --steps 3000
        not-markov | Trend | --steps 2000 --agent mlp
        not-markov | Cannon | --steps 2000 --agent model
        no-reward | Ladder height=9 | --steps 10000 --exploration epsilon-greedy
        no-reward | Ladder height=8 | --steps 2000 --agent mlp --exploration epsilon-greedy
        coverage | Ladder height=8 ground_reward=0.05 | --steps 10000 --exploration epsilon-greedy
        gamma-low | Cellar | --steps 20000 --gamma 0.8
        gamma-low | Pump | --steps 20000 --gamma 0.4
        gamma-low | Pump | --steps 10000 --gamma 0.5 --agent model
        table-size | Dispatch | --steps 3000
        table-size | Chase | --steps 3000
        alpha-high | Dice | --steps 20000 --alpha 1
        alpha-high | Chase | --steps 2000 --agent mlp --alpha 0.8
        alpha-low | Pump | --steps 10000 --alpha 0.0001
        budget | Pump | --steps 200
        budget | Dice | --steps 200
        good | Vote shows_sum=True | --steps 5000
        good | Vote shows_sum=True | --steps 2000 --agent mlp
        good | Trend shows_drift=True | --steps 2000 --agent mlp --gamma 0.5
        good | Trend shows_drift=True | --steps 50000 --gamma 0.5
        good | Cannon shows_heat=True | --steps 5000
        good | Cannon | --steps 2000 --agent mlp --memory
        good | Ladder height=6 | --steps 10000
        good | Ladder height=6 ground_reward=0.05 | --steps 10000 --agent model
        good | Cellar | --steps 30000
        good | Pump | --steps 50000
        good | Pump | --steps 10000 --agent model
        good | Dispatch level_count=3 | --steps 30000 --gamma 0.5
        good | Dispatch | --steps 3000 --agent mlp --gamma 0.5
        good | Chase | --steps 5000 --agent mlp --gamma 0.8
        good | Dice | --steps 100000
        good | Dice | --steps 30000 --agent model
    """,
}
_EPISODES = 100


def measure_return(env, select_action):
    """Return the mean over the same episodes for every policy. `select_action` takes the observation."""
    returns = []
    for seed in range(_EPISODES):
        (observation, _), total, done = env.reset(seed=10**6 + seed), 0, False
        while not done:
            observation, reward, *flags, _ = env.step(select_action(observation))
            total, done = total + reward, any(flags)
        returns.append(total)
    return fmean(returns)


def run_command(words, env, low, high):
    """Return the diagnosis, and the score on a scale from the random policy, 0, to the reference, 1."""
    flags = parse_arguments(words)
    if flags.pop("command") == "tune":
        outcome = qtorch.tune(save=False, **flags).outcomes[0]
        return {}, (outcome.mean - low) / (high - low)
    run = qtorch.train(save=False, **flags)
    policy = run.policy()

    def select_action(observation):
        if not env.time:
            policy.reset()
        return policy(observation)

    return run.result["diagnosis"], (measure_return(env, select_action) - low) / (high - low)


def measure_case(problem, flags, follows_advice):
    """Return the diagnosis, the score, and the score of the first printed command."""
    name, *arguments = problem.split()
    words = ["train", "--env", f"{Path(diagnosis_problems.__file__)}:{name}", *flags.split()]
    words += [word for argument in arguments for word in ("--env-arg", argument)]
    env = getattr(diagnosis_problems, name)(**parse_arguments(words).get("env_args", {}))
    low = measure_return(env, lambda _: env.sample_index(env.action_space.n))
    high = measure_return(env, lambda _: env.select_action())
    diagnosis, score = run_command(words, env, low, high)
    commands = [line for text in diagnosis.values() for line in text.splitlines()[1:] if follows_advice]
    return (
        diagnosis,
        score,
        run_command(shlex.split(commands[0])[1:], env, low, high)[1] if commands else score,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(CORPUS), default="held-out")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects lines")
    parser.add_argument("--seed", default=0)
    parser.add_argument("--skip-advice", action="store_true", help="do not run the printed commands")
    options, failing, good = parser.parse_args(), [], []
    print_header("known cause", "problem", "flags", "score", "diagnosis", "score after the advice")
    for line in CORPUS[options.part].strip().splitlines():
        if re.search(options.pattern, line):
            cause, problem, flags = map(str.strip, line.split("|"))
            diagnosis, score, new_score = measure_case(
                problem, f"{flags} --seed {options.seed}", cause != "good" and not options.skip_advice
            )
            print_row(cause, problem, flags, f"{score:.2f}", ", ".join(diagnosis), f"{new_score:.2f}")
            # A run counts only if its score confirms its label.
            if cause == "good" and score >= 0.9:
                good.append(bool(diagnosis))
            elif cause != "good" and score < 0.8:
                failing.append((bool(diagnosis), cause in diagnosis, new_score >= (1 + score) / 2))
    flagged, named, improved = (sum(row[index] for row in failing) for index in range(3))
    print(f"\n{flagged} of {len(failing)} failing runs were flagged, {named} with the known cause.")
    print(f"The printed command closed half of the gap in {improved} of those {flagged}.")
    print(f"{sum(good)} of {len(good)} good runs were flagged.")


if __name__ == "__main__":
    main()
