"""Durability: twenty SIGKILLs each, ten times the length, and oversized requests in 4 GB.

python benchmarks/durability.py
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import QTORCH, measure_training, print_header, print_row
from safetensors.numpy import load_file

KILLED = [
    "--agent table --env Taxi-v4 --steps 2e8",
    "--agent model --steps 2e7 --num-envs 50 --plan-every 20",
    "--agent mlp --env CartPole-v1 --steps 320000 --num-envs 32 --replay-size 20000",
]
OVERSIZED = [
    "--env CartPole-v1 --bins 1000",
    "--env Taxi-v4 --seeds 1e6 --num-envs 1",
    "--agent mlp --replay-size 1e12",
    "--num-envs 1e12",
]
# Saving twenty times a second lets every short process make progress, and some kills interrupt a save.
FREQUENT_CHECKPOINTS = (
    "import qtorch.api.recorder as r, qtorch.cli.main as m; r.CHECKPOINT_SECONDS = 0.05; m.run()"
)


def kill_and_resume(flags: str, directory: Path) -> tuple[int, bool]:
    checkpoint, kills = directory / "killed/checkpoint.safetensors", 0
    for _ in range(20):
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        arguments = (
            ["--resume", checkpoint.parent] if before else [*flags.split(), "--out", checkpoint.parent]
        )
        with subprocess.Popen(
            [sys.executable, "-c", FREQUENT_CHECKPOINTS, "train", *arguments], stdout=subprocess.DEVNULL
        ) as child:
            while child.poll() is None and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == before:
                time.sleep(0.002)
            time.sleep(random.uniform(0, 0.6))
            child.kill()
        kills += child.returncode == -9
    subprocess.run([*QTORCH, "train", "--resume", checkpoint.parent], check=True, stdout=subprocess.DEVNULL)
    measure_training(flags, directory / "uninterrupted")
    one, other = load_file(checkpoint), load_file(directory / "uninterrupted" / checkpoint.name)
    return kills, all(one[name].tobytes() == other[name].tobytes() for name in other.keys() - {"run.clocks"})


def main() -> None:
    print_header("run", "kills", "same bits as a run never stopped")
    for flags in KILLED:
        with tempfile.TemporaryDirectory() as directory:
            print_row(flags, *kill_and_resume(flags, Path(directory)))

    print_header("run", "peak MB", "event files, kB")
    for flags, steps in (("--agent table --num-envs 1000", 5e6), ("--agent mlp --env CartPole-v1", 128_000)):
        for budget in (steps, 10 * steps):
            with tempfile.TemporaryDirectory() as directory:
                megabytes = measure_training(f"{flags} --steps {budget:.0f}", Path(directory))["megabytes"]
                events = sum(path.stat().st_size for path in Path(directory).glob("events*"))
                print_row(f"{flags} --steps {budget:,.0f}", f"{megabytes:.0f}", events // 1000)

    print_header("under a 4 GB cap", "exit status", "seconds")
    resource.setrlimit(resource.RLIMIT_AS, (4 * 2**30, 4 * 2**30))
    for flags in OVERSIZED:
        start_time = time.perf_counter()
        status = subprocess.run([*QTORCH, "train", *flags.split()], capture_output=True).returncode
        print_row(flags, status, f"{time.perf_counter() - start_time:.1f}")


if __name__ == "__main__":
    main()
