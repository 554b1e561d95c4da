"""Third-party environments, each trained from one command with no file of glue code.

pip install minigrid gym-simplegrid icu-sepsis
python benchmarks/third_party.py [NAME_PART ...] [--agent AGENT] [--seeds 0 1 2]
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium
import measure
import numpy as np

import qtorch

SEPSIS = "icu_sepsis:Sepsis/ICU-Sepsis-v2"
EMPTY = "--env minigrid:MiniGrid-Empty-5x5-v0 --observation-key image"
DOOR_KEY = "--env minigrid:MiniGrid-DoorKey-5x5-v0 --observation-key image"
# DoorKey is partially observable, and with the default settings a table's greedy policy often loops.
ALIASED_STATE_FLAGS = "--gamma 0.9 --alpha-visits 0"
SIMPLEGRID = "--env gym_simplegrid:SimpleGrid-8x8-v0 --reset-option start_loc=0 --reset-option goal_loc=63"
# The name, the flags, the agents, and the return to reach or, in brackets, the optimum.
CASES = [
    ("MiniGrid Empty-5x5", f"{EMPTY} --steps 300000", ("table",), "0.9"),
    ("MiniGrid Empty-5x5", f"{EMPTY} --steps 50000", ("mlp",), "0.9"),
    ("MiniGrid DoorKey-5x5", f"{DOOR_KEY} --steps 300000 {ALIASED_STATE_FLAGS}", ("table",), "0.9"),
    ("MiniGrid DoorKey-5x5", f"{DOOR_KEY} --steps 100000", ("mlp",), "0.9"),
    ("SimpleGrid 8x8", SIMPLEGRID, ("table",), "(-0.3)"),  # 13 steps of -0.1, and 1 at the goal
    ("ICU-Sepsis", f"--env {SEPSIS}", ("table", "model"), "(0.875)"),
]


def compute_sepsis_return(run_directory: Path) -> float:
    """Return the policy's exact survival probability, from the simulator's own transition matrix."""
    policy, env = qtorch.load(run_directory), gymnasium.make(SEPSIS)
    dynamics, states = env.unwrapped.dynamics, np.arange(env.observation_space.n)
    actions = [policy(state) for state in states]
    transitions = dynamics["tx_mat"][states, actions]
    rewards = (transitions * dynamics["r_mat"][states, actions]).sum(1)
    is_active = np.array([not env.unwrapped._is_terminal_state(state) for state in states])
    values = np.linalg.solve(np.eye(len(states)) - transitions * is_active, rewards)
    return float(dynamics["d_0"] @ values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=[""], help="run the cases whose names contain one of these"
    )
    parser.add_argument("--agent", help="run only this agent")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    measure.print_header(
        "environment", "agent", "seed", "steps", "greedy return", "target", "seconds", "peak MB"
    )
    for name, flags, agents, target in CASES:
        if not any(part.lower() in name.lower() for part in arguments.names):
            continue
        for agent, seed in ((agent, seed) for agent in agents for seed in arguments.seeds):
            if arguments.agent not in (None, agent):
                continue
            with tempfile.TemporaryDirectory() as directory:
                run_directory = Path(directory, "run")
                result = measure.measure_training(f"{flags} --agent {agent} --seed {seed}", run_directory)
                score = compute_sepsis_return(run_directory) if SEPSIS in flags else result["greedy_return"]
            cells = (f"{result['steps']:,}", f"{score:.3f}", target, f"{result['seconds']:.0f}")
            measure.print_row(name, agent, seed, *cells, f"{result['megabytes']:.0f}")


if __name__ == "__main__":
    main()
