"""Time every command and its Python function, on a small input and on one ten times as large.

python benchmarks/wide.py [--functions-only]

A command is timed as a whole process. Its function is timed in this process, after an untimed call that
imports its modules and fills the kernel cache. Each figure is one measurement.
"""

import argparse
import contextlib
import functools
import io
import math
import os
import shutil
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import numpy as np
from measure import QTORCH, measure_process, print_header, print_row

import qtorch
from qtorch.api.exporting import predict
from qtorch.api.trace import trace
from qtorch.cli.parser import parse_arguments
from qtorch.cli.play import play
from qtorch.experiments.registry import run_experiment

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT_FILES = (
    "docs/examples/corridor.py",
    "benchmarks/batched_problems.py",
    "benchmarks/game_problems.py",
)
# A command and its smaller size. {size} is that size, {size:values} a list of that many step sizes, and
# {size:runs} that many runs. mapK.txt has about K cells, and logK.csv has K rows.
CASES = [
    ("train --steps {size} --out lake{size}", 10**6),
    ("train --resume lake1000000 --steps {size}", 2 * 10**6),
    ("train --steps 20000 --seeds {size}", 100),
    ("train --env Taxi-v4 --agent model --steps {size}", 20_000),
    ("train --env CartPole-v1 --agent mlp --steps {size}", 2000),
    ("train --env CartPole-v1 --agent mlp --memory --steps {size}", 1000),
    ("train --env corridor.py:Corridor --max-episode-steps 100 --steps {size}", 20_000),
    ("train --env map{size}.txt --steps 1e6 --out map{size}", 250),
    ("train --env map{size}.txt --steps 1e6 --out map{size}", 10**5),
    ("train --init map{size} --steps 1e5", 10**5),
    ("train --env batched_problems.py:BatchedDepot --steps {size}", 10**6),
    ("train --env game_problems.py:Nim --env-arg heaps=(9,{size}) --steps 2e4 --out nim{size}", 10),
    ("play nim{size} --env game_problems.py:Nim", 10),
    ("train --data log{size}.csv --out fit{size}", 10**5),
    ("predict fit100000 --data log{size}.csv --out actions.csv --overwrite", 10**5),
    ("solve --env map{size}.txt", 10**4),
    ("eval map{size}", 10**5),
    ("show map{size}", 250),
    ("show map{size}", 10**5),
    ("show {size:runs}", 2),
    ("export map{size} --out policy.csv", 10**5),
    ("export map{size} --out policy.onnx", 10**5),
    ("trace --env Taxi-v4 --updates {size}", 100),
    ("sweep --vary alpha=0.1,0.5,0.9 --vary rule=q,sarsa --steps 5e4 --seeds {size}", 10),
    ("sweep --vary alpha={size:values} --steps 5e4 --seeds 4", 5),
    ("tune --vary alpha=0.01..0.9 --steps 5e4 --trials {size}", 4),
    ("experiment cliff --seeds {size}", 20),
]
FUNCTIONS = {
    "eval": qtorch.evaluate,
    "show": lambda runs: qtorch.show(*runs),
    "play": play,
    "predict": predict,
    "trace": lambda **options: list(trace(**options)),
    "experiment": lambda name, **options: run_experiment(name, None, **options),
}


class Size(int):
    def __format__(self, style: str) -> str:
        if style == "values":
            return ",".join(f"{(index + 1) / self:g}" for index in range(self))
        return " ".join(map(copy_run, range(self))) if style == "runs" else str(int(self))


def copy_run(index: int) -> str:
    return str(shutil.copytree("lake10000000", f"copy{index}", dirs_exist_ok=True))


def write_inputs(directory: Path) -> None:
    """Maps with walls on a tenth of their cells, and logs of a random walk on a ring of 1,000 states."""
    generator = np.random.default_rng(0)
    for name in ENVIRONMENT_FILES:
        shutil.copy(ROOT / name, directory)
    for cell_count in (250, 2500, 10**4, 10**5, 10**6):
        side = math.isqrt(cell_count)
        cells = np.where(generator.random((side, side)) < 0.1, "#", ".")
        cells[0], cells[:, -1] = ".", "."  # the goal is always reachable
        cells[0, 0], cells[-1, -1] = "S", "G"
        (directory / f"map{cell_count}.txt").write_text("\n".join(map("".join, cells.tolist())))
    state, action = generator.integers(1000, size=10**6), generator.integers(3, size=10**6)
    next_state = (state + action - 1) % 1000
    lines = [
        f"{s},{a},{int(n == 0)},{n},{int(n == 0)}\n"
        for s, a, n in zip(state.tolist(), action.tolist(), next_state.tolist(), strict=True)
    ]
    for row_count in (10**5, 10**6):
        text = "state,action,reward,next_state,terminated\n" + "".join(lines[:row_count])
        (directory / f"log{row_count}.csv").write_text(text)


def list_moves(size: int) -> str:
    """Return the standard input of `play`: it takes one object from each of Nim's heaps in turn."""
    return f"0\n{size}\n" * size


def time_function(directory: str, template: str, size: int) -> float:
    moves = mock.patch("sys.stdin", io.StringIO(list_moves(size) if template.startswith("play") else ""))
    with contextlib.chdir(directory), moves, contextlib.redirect_stdout(io.StringIO()):
        options = parse_arguments(template.format(size=Size(size)).split())
        name = options.pop("command")
        function, start_time = FUNCTIONS.get(name) or getattr(qtorch, name), time.perf_counter()
        function(**options)
        return time.perf_counter() - start_time


def time_command(template: str, size: int) -> dict:
    with contextlib.chdir("commands"):
        command = [*QTORCH, *template.format(size=Size(size)).split()]
        return measure_process(command, None, list_moves(size) if template.startswith("play") else "")


def print_command_times(with_processes: bool) -> None:
    process_columns = ["process at K, s", "process at 10 K, s", "peak MB at 10 K"] * with_processes
    print_header("qtorch ...", "K", "function at K, s", "function at 10 K, s", *process_columns)
    for template, size in CASES:
        sizes = (size, 10 * size)
        # A command that reads a run can be repeated; one that writes a run needs another directory.
        is_reader = (
            template.split()[0] in ("eval", "show", "export", "predict", "play") or "--init" in template
        )
        if "--resume" not in template:
            time_function("functions" if is_reader else "warm-up", template, size)
        cells = [f"{time_function('functions', template, each):.2f}" for each in sizes]
        if with_processes:
            small, large = (time_command(template, each) for each in sizes)
            cells += [f"{small['seconds']:.1f}", f"{large['seconds']:.1f}", f"{large['megabytes']:.0f}"]
        label = template.replace("{size:values}", "<K values>").replace("{size:runs}", "<K runs>")
        print_row(f"`{label.replace('{size}', '<K>')}`", f"{size:,}", *cells)


def print_policy_times() -> None:
    print_header("policy", "`qtorch.load`, ms", "one call, µs")
    for name, run in (("table, 16 states", "lake10000000"), ("table, 1,000,000 states", "map1000000")):
        start_time = time.perf_counter()
        policy = qtorch.load(Path("functions", run))
        load_seconds = time.perf_counter() - start_time
        call_seconds = timeit.timeit(functools.partial(policy, 3), number=5000) / 5000
        print_row(name, f"{1e3 * load_seconds:.0f}", f"{1e6 * call_seconds:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions-only", action="store_true", help="start no processes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.mkdir("warm-up")
        write_inputs(Path("warm-up"))
        for name in ("functions", "commands"):
            shutil.copytree("warm-up", name)
        print_command_times(not arguments.functions_only)
        print_policy_times()


if __name__ == "__main__":
    main()
