"""The named experiments. Listing them imports nothing."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from qtorch.config.parsing import require_known


class Experiment(NamedTuple):
    module: str
    seeds: int  # by default
    summary: str
    book_seeds: int | None = None  # with --full


EXPERIMENTS = {
    "frozen-lake": Experiment("tutorials", 50, "the first tutorial: FrozenLake, deterministic and slippery"),
    "q-iteration": Experiment(
        "tutorials", 100, "Q-iteration on a counted model, stopped early by a noisy evaluation"
    ),
    "grid": Experiment("tutorials", 50, "value propagation on a 4x4 grid with a trap"),
    "no-decay": Experiment("failures", 50, "failure: epsilon never decays"),
    "alpha": Experiment("failures", 50, "failure: the step size is too high, or too low"),
    "low-gamma": Experiment("failures", 50, "failure: the discount hides the better goal"),
    "too-few-episodes": Experiment("failures", 50, "failure: training stops too soon"),
    "weak-trap": Experiment("failures", 50, "failure: a trap that costs too little is worth the risk"),
    "two-goals": Experiment("tutorials", 20, "which gamma prefers a far, large reward to a near, small one"),
    "slippery-grid": Experiment("tutorials", 20, "how slipping changes the best route"),
    "table-vs-mlp": Experiment("tutorials", 8, "a table and a network on the same lake"),
    "gridworld-values": Experiment(
        "textbook", 10, "Sutton and Barto, Figure 3.5: optimal values, solved and learned"
    ),
    "cliff": Experiment(
        "textbook", 100, "Sutton and Barto, Example 6.6 and Figure 6.3: SARSA and Q-learning", 50_000
    ),
    "maximization-bias": Experiment(
        "textbook", 10_000, "Sutton and Barto, Figure 6.5: Double Q-learning", 10_000
    ),
    "dyna-maze": Experiment("algorithms", 30, "Sutton and Barto, Figure 8.2: planning with Dyna-Q"),
    "traces": Experiment("algorithms", 100, "Q(lambda) and SARSA(lambda) for several values of lambda"),
    "deep-sea": Experiment("algorithms", 20, "a reward that only directed exploration finds"),
}


def load_experiment(name: str) -> Any:
    """Return the function, which takes `seeds` and `seed` and returns a Report."""
    require_known(name, EXPERIMENTS, "experiment")
    return getattr(
        import_module(f"qtorch.experiments.{EXPERIMENTS[name].module}"), "run_" + name.replace("-", "_")
    )


def run_experiment(
    name: str, out: Path | None, full: bool = False, seeds: int | None = None, seed: int = 0
) -> tuple[list[str], Path]:
    """Return the finding and the path of its figure."""
    run, entry = load_experiment(name), EXPERIMENTS[name]
    from qtorch.reporting.plots import save_figure
    from qtorch.storage.run_directory import create_directory, require_empty_directory, write_atomically

    if out is not None:
        require_empty_directory(out)
    report = run(seeds or (entry.book_seeds if full else None) or entry.seeds, seed)
    directory = create_directory(out, name)
    write_atomically(directory / "finding.txt", "\n".join(report.lines) + "\n")
    return report.lines, save_figure(report.figure, directory / f"{name}.png")
