"""Q-learning as tensor programs. The names below are the public API; see docs/api.md.

They are imported on first use, so that `--help` and flag errors do not wait for torch.
"""

__lazy_modules__ = [
    *(f"qtorch.agents.{name}" for name in ("dqn.networks", "dqn.replay", "tabular.rules")),
    *(f"qtorch.api.{name}" for name in ("exporting", "loading", "show", "solving", "training", "vector_env")),
    *(f"qtorch.kernels.{name}" for name in ("exploration", "rows", "targets")),
    *("qtorch.inference.policy", "qtorch.mdp.finite_mdp", "qtorch.training.callbacks", "qtorch.types"),
    *("qtorch.sweeps.runner", "qtorch.sweeps.tuning"),
]

import gymnasium

from qtorch.agents.dqn.networks import QNetwork
from qtorch.agents.dqn.replay import ReplayBuffer
from qtorch.agents.tabular.rules import register_rule
from qtorch.api.exporting import export
from qtorch.api.loading import evaluate, load
from qtorch.api.show import show
from qtorch.api.solving import solve
from qtorch.api.training import Run, train
from qtorch.api.vector_env import make_vector_env
from qtorch.errors import UsageError
from qtorch.inference.policy import Policy
from qtorch.kernels.exploration import epsilon_greedy, select_greedy_action
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.targets import best_value, td_target
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.sweeps.runner import sweep
from qtorch.sweeps.tuning import tune
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.types import Agent, Setup, Transition

__all__ = ["Policy", "Run", "UsageError", "evaluate", "export", "load", "show", "solve", "sweep", "train"]
__all__ += ["tune"]
# For a user's own environment, agent or training loop:
__all__ += ["Agent", "FiniteMDP", "Observer", "QNetwork", "ReplayBuffer", "Setup", "Snapshot", "Transition"]
__all__ += ["make_vector_env", "register_rule"]
__all__ += ["best_value", "epsilon_greedy", "get_action_value", "select_greedy_action", "td_target"]

gymnasium.register("qtorch/Grid-v0", entry_point="qtorch.envs.grid:GridEnv")
