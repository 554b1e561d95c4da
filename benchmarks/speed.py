"""qtorch and its peers, in turn, on the same work. Run it on an idle machine.

    python -m venv .venv-peers && .venv-peers/bin/pip install jax numba gymnasium stable-baselines3
    python benchmarks/speed.py --peers .venv-peers/bin/python [SECTION ...] [--only TEXT]

Without --peers, the only peer is the NumPy loop. Each figure is a median, with its range.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from batched_problems import BatchedDepot
from finite_problems import Problem, create_random_problem, load_problem
from measure import QTORCH, format_median, measure_process, measure_training, print_header, print_row
from safetensors.torch import save_file

import qtorch

DIRECTORY = Path(__file__).resolve().parent
EPSILON_GREEDY = "--alpha 0.1 --epsilon-end 0.1 --epsilon-fraction 0.5"  # what the peers do
CORRIDOR = "--env benchmarks.registered_envs:Corridor-v0"
DEPOT, BATCHED_DEPOT = (f"--env {DIRECTORY}/batched_problems.py:{x}" for x in ("Depot", "BatchedDepot"))
BATCH_SIZE = 4096


def save_problem(problem: Problem, directory: Path) -> tuple[str, str]:
    """Save it without masks, which no peer applies. Return its flags for qtorch and for the array peers."""
    directory.mkdir()
    arrays = {name: x.contiguous() for name, x in problem.mdp.get_arrays().items() if name != "masks"}
    save_file(arrays, directory / "mdp.safetensors", {"format": "qtorch", "version": "1", "notes": "{}"})
    (directory / "config.toml").write_text(f'env = "<FiniteMDP>"\nmax_episode_steps = {problem.time_limit}')
    np.savez(directory / "mdp.npz", time_limit=problem.time_limit, **arrays)
    return f"--config {directory / 'config.toml'}", f"--env {directory / 'mdp.npz'}"


def list_comparisons(directory: Path) -> Iterator[tuple[str, str, str, str]]:
    """Yield a label, qtorch's flags, the peer's program and its flags."""
    random_id = "--env benchmarks.registered_envs:Random-v0"
    # The flags of qtorch, of the array peers and of the NumPy loop, and the relative number of steps.
    problems = {
        "FrozenLake8x8": (*["--env FrozenLake8x8-v1"] * 3, 4),
        "Taxi": (*save_problem(load_problem("Taxi-v4"), directory / "taxi"), "--env Taxi-v4", 3),
        "random MDP": (*save_problem(create_random_problem(), directory / "random"), random_id, 1),
    }
    for name, (ours, arrays, loop, scale) in problems.items():
        flags = f"{ours} --num-envs 1 --steps {20_000_000 * scale}"
        yield f"{name}, L = N = 1", flags, "numpy_loop", f"{loop} --steps 100000"
        for count in (1024, 16_384) if name != "random MDP" else (1024,):  # more exceed the limit on cells
            steps = 75_000_000 * scale // count
            flags = f"{ours} --seeds {count} --num-envs 1 --steps {steps}"
            yield (
                f"{name}, L = {count:,}",
                flags,
                "numba_tables",
                f"{arrays} --learners {count} --steps {steps // 4}",
            )
        flags = f"{ours} --num-envs 65536 --steps {50_000_000 * scale}"
        yield (
            f"{name}, N = 65,536",
            flags,
            "jax_tables",
            f"{arrays} --num-envs 65536 --steps {10_000_000 * scale}",
        )
    flags = f"{CORRIDOR} --num-envs 1 --steps 600000"
    yield "a Gymnasium class, N = 1", flags, "numpy_loop", f"{CORRIDOR} --steps 300000"


def train(flags: str, seed: int, checkout: Path = DIRECTORY.parent) -> dict:
    """`python -m qtorch` imports the package in its working directory."""
    return measure_training(f"{flags} --seed {seed}", cwd=checkout)


def run_peer(program: str, flags: str, python: str | None) -> dict:
    python = sys.executable if program == "numpy_loop" else python
    measured = measure_process([python, DIRECTORY / "peers" / f"{program}.py", *flags.split()])
    return json.loads(measured["output"].splitlines()[-1]) | measured


def format_ratio(numerators: list[float], denominators: list[float]) -> str:
    return f"{statistics.median(numerators) / statistics.median(denominators):.3g}×" if denominators else ""


def measure_tables(options: argparse.Namespace) -> None:
    print_header("work", "million steps/s", "peer", "its million steps/s", "ratio", "peak MB", "--compare")
    with tempfile.TemporaryDirectory() as directory:
        for label, flags, program, peer_flags in list_comparisons(Path(directory)):
            if options.only not in label:
                continue
            rates, peer_rates, flags = [], [], f"{flags} {EPSILON_GREEDY}"
            for seed in options.seeds:
                rates.append((result := train(flags, seed))["steps_per_second"] / 1e6)
                if options.peers or program == "numpy_loop":
                    peer = run_peer(program, f"{peer_flags} --seed {seed}", options.peers)
                    peer_rates.append(peer["steps"] / peer["train_seconds"] / 1e6)
            print_row(
                label,
                format_median(rates),
                program,
                format_median(peer_rates) if peer_rates else "",
                format_ratio(rates, peer_rates),
                f"{result['megabytes']:.0f}",
                f"{train(flags, 1, options.compare)['steps_per_second'] / 1e6:.3g}"
                if options.compare
                else "",
            )


def measure_bare_rate(env_class: type, step_count: int = 5000) -> float:
    """Return the million steps a second of the environment alone, on random actions drawn in advance."""
    env = env_class(BATCH_SIZE)
    env.reset(seed=0)
    actions, start_time = (
        np.random.default_rng(0).integers(env.single_action_space.n, size=(16, BATCH_SIZE)),
        time.perf_counter(),
    )
    for step in range(step_count):
        env.step(actions[step % len(actions)])
    return step_count * BATCH_SIZE / (time.perf_counter() - start_time) / 1e6


def measure_batched_table(options: argparse.Namespace) -> None:
    print_header("batched environment", "million steps/s", "the bare environment", "ratio")
    for label, flags in (("`table`", ""), ("`table`, ε-greedy", EPSILON_GREEDY)):
        rates, bare_rates = [], []
        for seed in options.seeds:
            result = train(f"{BATCHED_DEPOT} --num-envs {BATCH_SIZE} --steps 5e7 {flags}", seed)
            rates.append(result["steps_per_second"] / 1e6)
            bare_rates.append(measure_bare_rate(BatchedDepot))
        print_row(label, format_median(rates), format_median(bare_rates), format_ratio(rates, bare_rates))


def measure_batched_network(options: argparse.Namespace) -> None:
    print_header("`mlp`", "steps", "N", "training, s", "return")
    for label, flags in (("one environment", DEPOT), ("batched", BATCHED_DEPOT)):
        runs = [train(f"{flags} --agent mlp --steps 100000 --final-episodes 1000", x) for x in options.seeds]
        medians = (format_median([run[name] for run in runs]) for name in ("train_seconds", "greedy_return"))
        print_row(label, f"{runs[0]['steps']:,}", runs[0]["num_envs"], *medians)


def measure_eager_backend(options: argparse.Namespace) -> None:
    print_header("`--backend eager`", "whole process, s", "training, s", "exact return")
    for flags in ("--env FrozenLake-v1", "--env CliffWalkingSlippery-v1 --steps 1500"):
        runs = [train(f"{flags} --backend eager", seed) for seed in options.seeds]
        names = ("seconds", "train_seconds", "exact_return")
        print_row(f"`{flags}`", *(format_median([run[name] for run in runs]) for name in names))


def measure_policy_call(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = qtorch.train(env="CartPole-v1", agent="mlp", steps=2000, hidden=[64, 64], out=directory)
        policy, observation = qtorch.load(run), np.zeros(4, np.float32)
    times = [each / 5e-3 for each in timeit.repeat(lambda: policy(observation), number=5000, repeat=3)]
    peer_times = run_peer("sb3_predict", "", options.peers)["microseconds"] if options.peers else []
    print_header("one call of a loaded `mlp` policy, µs", "Stable-Baselines3, µs", "ratio")
    print_row(
        format_median(times),
        *([format_median(peer_times), format_ratio(peer_times, times)] if peer_times else []),
    )


def measure_first_run(checkout: Path) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        command = ["env", f"XDG_CACHE_HOME={cache}", *QTORCH, "train", "--out", Path(cache, "run")]
        return measure_process(command, checkout)


def measure_start_up(options: argparse.Namespace) -> None:
    commands = {
        "`import torch`": lambda checkout: measure_process([sys.executable, "-c", "import torch"]),
        "`train`": lambda checkout: train("", 0, checkout),
        "the same, with an empty kernel cache": measure_first_run,
        "`train --help`": lambda checkout: measure_process([*QTORCH, "train", "--help"], checkout),
    }
    checkouts = [DIRECTORY.parent, *filter(None, [options.compare])]
    print_header("whole process", "seconds", "peak MB", "--compare, seconds")
    for label, command in commands.items():
        runs, *others = zip(
            *([command(checkout) for checkout in checkouts] for _ in options.seeds), strict=True
        )
        seconds = [format_median([run["seconds"] for run in each]) for each in (runs, *others)]
        print_row(label, seconds[0], f"{runs[-1]['megabytes']:.0f}", *seconds[1:])


SECTIONS = {
    "start-up": measure_start_up,
    "batched-table": measure_batched_table,
    "batched-network": measure_batched_network,
    "eager": measure_eager_backend,
    "policy": measure_policy_call,
    "tables": measure_tables,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS))
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--only", default="", help="the rows of `tables` whose label contains this text")
    parser.add_argument(
        "--compare", type=Path, help="another checkout, for start-up and one run of each table"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.seeds = range(1, options.repeats + 1)
    os.environ["PYTHONPATH"] = str(DIRECTORY.parent)  # for registered_envs
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
