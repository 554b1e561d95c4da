"""CartPole with default settings: qtorch and its peers as whole processes, in turn, on an idle machine.

python -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/peers/requirements.txt
python benchmarks/deep_speed.py --peers .venv-peers/bin/python [--repeats 3]

qtorch's time includes logging, evaluations and its checkpoint; a peer's excludes its final scoring.
"""

import argparse
import json
import statistics
from pathlib import Path

import measure

THRESHOLD = 475
CONTENDERS = [("qtorch", 1), ("sb3_dqn", 1), ("rejax_pqn", 1), ("qtorch", 32), ("rejax_pqn", 32)]


def run_contender(name: str, seed_count: int, seed: int, peer_python: str) -> tuple[float, int]:
    """Return the seconds, and how many seeds reach the threshold."""
    if name == "qtorch":
        flags = f"--agent mlp --env CartPole-v1 --seeds {seed_count} --seed {seed} --final-episodes 100"
        result = measure.measure_training(flags)
        seconds, scores = result["seconds"], result["each_learner"]["greedy_return"]
    else:
        script = Path(__file__).parent / "peers" / f"{name}.py"
        flags = ["--seed", seed * seed_count] + ["--seeds", seed_count] * (seed_count > 1)
        measured = measure.measure_process([peer_python, script, *flags])
        report = json.loads(measured["output"].splitlines()[-1])
        seconds, scores = measured["seconds"] - report["score_seconds"], report["scores"]
    return seconds, sum(score >= THRESHOLD for score in scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", help="the peers' Python; without it only qtorch runs")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    measure.measure_training("--agent mlp --env CartPole-v1")  # fills the kernel cache
    runs = {contender: [] for contender in CONTENDERS if arguments.peers or contender[0] == "qtorch"}
    for seed in range(1, arguments.repeats + 1):
        for contender, results in runs.items():
            results.append(run_contender(*contender, seed, arguments.peers))
    measure.print_header("program", "seeds", "seconds", "over qtorch's", "solved", "seconds per solved seed")
    for (name, seed_count), results in runs.items():
        seconds, solved_counts = zip(*results, strict=True)
        ratio = statistics.median(seconds) / statistics.median(run[0] for run in runs["qtorch", seed_count])
        solved = f"{sum(solved_counts)} of {seed_count * len(results)}"
        per_solved = f"{sum(seconds) / sum(solved_counts):.2f}" if any(solved_counts) else "none solved"
        measure.print_row(
            name, seed_count, measure.format_median(list(seconds)), f"{ratio:.1f}×", solved, per_solved
        )


if __name__ == "__main__":
    main()
