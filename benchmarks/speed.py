"""The speed of tables: qtorch and its peers, in turn, on the same work. Run it on an idle machine.

    python -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/peers/requirements.txt
    python benchmarks/speed.py --peers .venv-peers/bin/python [--only TEXT] [--repeats 3]

Without --peers, the only peer is the NumPy loop. Each figure is a median, with its range.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from finite_problems import create_random_problem
from measure import QTORCH, format_median, measure_process, measure_training, print_header, print_row
from safetensors.torch import save_file

DIRECTORY = Path(__file__).parent
EPSILON_GREEDY = "--alpha 0.1 --epsilon-end 0.1 --epsilon-fraction 0.5"  # what the peers do
CORRIDOR = "--env benchmarks.registered_envs:Corridor-v0"


class Comparison(NamedTuple):
    label: str
    flags: str
    peers: dict[str, str]  # flags, by program


def save_random_problem(directory: Path) -> tuple[str, str, str]:
    """Return the flags that select it in qtorch, in the array peers and in the NumPy loop."""
    mdp, time_limit = create_random_problem()
    arrays = {name: array.contiguous() for name, array in mdp.get_arrays().items()}
    save_file(arrays, directory / "mdp.safetensors", {"format": "qtorch", "version": "1", "notes": "{}"})
    (directory / "config.toml").write_text(f'env = "<FiniteMDP>"\nmax_episode_steps = {time_limit}')
    np.savez(directory / "mdp.npz", time_limit=time_limit, **arrays)
    gymnasium_id = "benchmarks.registered_envs:Random-v0"
    return f"--config {directory / 'config.toml'}", f"--env {directory / 'mdp.npz'}", f"--env {gymnasium_id}"


def list_comparisons(directory: Path) -> Iterator[Comparison]:
    problems = {name: (f"--env {name}",) * 3 for name in ("FrozenLake8x8-v1", "Taxi-v4")}
    for name, (ours, arrays, loop) in (problems | {"random MDP": save_random_problem(directory)}).items():
        peers = {"numpy_loop": f"{loop} --steps 100000"}
        yield Comparison(f"{name}, L = N = 1", f"{ours} --num-envs 1 --steps 1e8", peers)
        for count, steps in ((1024, 300_000), (16_384, 20_000)):
            if name != "random MDP" or count == 1024:  # 16,384 such tables exceed the limit on cells
                flags = f"{arrays} --learners {count} --steps"
                peers = {"numba_tables": f"{flags} {steps}", "jax_tables": f"{flags} {steps // 5}"}
                yield Comparison(
                    f"{name}, L = {count:,}", f"{ours} --seeds {count} --num-envs 1 --steps {steps}", peers
                )
        peers = {"jax_tables": f"{arrays} --num-envs 65536 --steps 100000000"}
        yield Comparison(f"{name}, N = 65,536", f"{ours} --num-envs 65536 --steps 2e8", peers)
    for count in (1, 8):
        peers = {"numpy_loop": f"{CORRIDOR} --steps 300000"}
        yield Comparison(
            f"a Gymnasium class, N = {count}", f"{CORRIDOR} --num-envs {count} --steps 1e6", peers
        )


def run_peer(program: str, flags: str, python: str | None) -> dict:
    python = sys.executable if program == "numpy_loop" else python
    measured = measure_process([python, DIRECTORY / "peers" / f"{program}.py", *flags.split()])
    return json.loads(measured["output"].splitlines()[-1]) | measured


def measure_throughput(comparison: Comparison, options: argparse.Namespace) -> None:
    rates: dict[str, list[float]] = {"qtorch": []}
    for seed in range(1, options.repeats + 1):
        result = measure_training(f"{comparison.flags} {EPSILON_GREEDY} --seed {seed}")
        rates["qtorch"].append(result["steps_per_second"] / 1e6)
        for program, flags in comparison.peers.items():
            if options.peers or program == "numpy_loop":
                peer = run_peer(program, f"{flags} --seed {seed}", options.peers)
                rates.setdefault(program, []).append(peer["steps"] / peer["train_seconds"] / 1e6)
    ours = rates.pop("qtorch")
    for program, values in rates.items():
        ratio = statistics.median(ours) / statistics.median(values)
        print_row(
            comparison.label,
            format_median(ours),
            program,
            format_median(values),
            f"{ratio:.3g}×",
            f"{result['megabytes']:.0f}",
        )


def measure_first_run() -> dict:
    with tempfile.TemporaryDirectory() as cache:
        return measure_process(
            ["env", f"XDG_CACHE_HOME={cache}", *QTORCH, "train", "--out", Path(cache, "run")]
        )


def measure_numpy_seeds() -> dict:
    """Scaled from 10 seeds' steps, because 1,000 would take minutes."""
    result = run_peer("numpy_loop", "--env FrozenLake-v1 --steps 200000", None)
    return result | {"seconds": result["seconds"] + 99 * result["train_seconds"]}


def measure_whole_processes(repeat_count: int) -> None:
    commands = {
        "`import torch`": lambda: measure_process([sys.executable, "-c", "import torch"]),
        "`train --agent table`": lambda: measure_training("--agent table"),
        "the same, with an empty kernel cache": measure_first_run,
        "`train --help`": lambda: measure_process([*QTORCH, "train", "--help"]),
        "1,000 FrozenLake seeds of 20,000 steps": lambda: measure_training(
            f"--seeds 1000 --num-envs 1 --steps 2e4 {EPSILON_GREEDY}"
        ),
        "the same in the NumPy loop": measure_numpy_seeds,
    }
    rounds = [{label: command() for label, command in commands.items()} for _ in range(repeat_count)]
    print_header("whole process", "seconds", "peak MB")
    for label in commands:
        print_row(
            label,
            format_median([each[label]["seconds"] for each in rounds]),
            f"{rounds[-1][label]['megabytes']:.0f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument(
        "--only", default="", help="the rows whose label contains this text, or: whole, cliff"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = str(DIRECTORY.parent)  # for registered_envs
    with tempfile.TemporaryDirectory() as directory:
        print_header("work", "million steps/s", "peer", "its million steps/s", "ratio", "peak MB")
        for comparison in list_comparisons(Path(directory)):
            if options.only in comparison.label:
                measure_throughput(comparison, options)
        if options.only in ("", "whole"):
            measure_whole_processes(options.repeats)
        if options.only in ("", "cliff"):
            result = measure_process(
                [*QTORCH, "experiment", "cliff", "--full", "--out", Path(directory, "cliff")]
            )
            print_row("`experiment cliff --full`", f"{result['seconds']:.3g}", f"{result['megabytes']:.0f}")


if __name__ == "__main__":
    main()
