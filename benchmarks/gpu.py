"""qtorch and its JAX peers on one GPU, as whole commands with logging on. Run it on an idle machine.

    python benchmarks/gpu.py [--peers PYTHON] [--only TEXT] [--repeats 3]

The step rates exclude compilation on both sides: qtorch's is the median of `speed/steps_per_second`.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from measure import format_median, measure_process, measure_training, print_header, print_row

from qtorch.storage.checkpoint import Checkpoint

JAX_PEER = Path(__file__).parent / "peers" / "jax_tables.py"
EPSILON_GREEDY = "--alpha 0.1 --epsilon-end 0.1 --epsilon-fraction 0.5"
# The environment, L, N, and each learner's steps for qtorch and for the peer.
TABLES = [
    ("FrozenLake8x8-v1", 16_384, 1, 400_000, 100_000),
    ("Taxi-v4", 16_384, 1, 400_000, 100_000),
    ("FrozenLake8x8-v1", 1, 2**22, 2**34, 2**28),
    ("Taxi-v4", 1, 2**22, 2**34, 2**28),
]
NETWORKS = ["--env CartPole-v1 --seeds 1024", "--env CartPole-v1"]


def measure_table(flags: str) -> tuple[float, float]:
    """Return millions of steps a second, and the seconds of the whole process."""
    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_training(f"{flags} {EPSILON_GREEDY} --device cuda --compile", Path(directory))[
            "seconds"
        ]
        rates = [mean for _, mean, _ in Checkpoint(directory).curves["speed/steps_per_second"]]
    return statistics.median(rates) / 1e6, seconds


def measure_peer(python: str, flags: str) -> float:
    result = json.loads(measure_process([python, JAX_PEER, *flags.split(), "--device", "cuda"])["output"])
    return result["steps"] / result["train_seconds"] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="a Python with JAX for CUDA")
    parser.add_argument("--only", default="", help="the rows whose flags contain this text")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    seeds = range(1, options.repeats + 1)
    print_header("flags", "million steps/s", "whole process, s", "JAX, million steps/s")
    for env, learner_count, env_count, steps, peer_steps in TABLES:
        shared_flags = f"--env {env} --num-envs {env_count}"
        if options.only in (flags := f"{shared_flags} --seeds {learner_count} --steps {steps}"):
            rates, seconds = zip(*(measure_table(f"{flags} --seed {seed}") for seed in seeds), strict=True)
            peer_flags = f"{shared_flags} --learners {learner_count} --steps {peer_steps}"
            peer_rates = [measure_peer(options.peers, peer_flags) for _ in seeds if options.peers]
            print_row(
                flags,
                format_median(rates, ".4g"),
                format_median(seconds),
                format_median(peer_rates, ".4g") if peer_rates else "",
            )
    print_header("flags", "training, s", "whole process, s", "steps", "reach 475")
    for flags in (f"--agent mlp {flags}" for flags in NETWORKS):
        if options.only in flags:
            runs = [measure_training(f"{flags} --device cuda --seed {seed}") for seed in seeds]
            scores = [score for run in runs for score in run["each_learner"]["greedy_return"]]
            times = [format_median([run[name] for run in runs]) for name in ("train_seconds", "seconds")]
            print_row(
                flags, *times, f"{runs[0]['steps']:,}", f"{sum(x >= 475 for x in scores)} of {len(scores)}"
            )


if __name__ == "__main__":
    main()
