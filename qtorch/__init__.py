"""Q-learning as tensor programs. The names below are the public API; see docs/api.md.

They are imported on first use, so that `--help` and flag errors do not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from qtorch.agents.dqn.networks import QNetwork as QNetwork
    from qtorch.agents.dqn.replay import ReplayBuffer as ReplayBuffer
    from qtorch.agents.tabular.rules import register_rule as register_rule
    from qtorch.api.exporting import export as export
    from qtorch.api.loading import evaluate as evaluate
    from qtorch.api.loading import load as load
    from qtorch.api.show import show as show
    from qtorch.api.solving import solve as solve
    from qtorch.api.training import Run as Run
    from qtorch.api.training import train as train
    from qtorch.api.vector_env import make_vector_env as make_vector_env
    from qtorch.errors import UsageError as UsageError
    from qtorch.inference.policy import Policy as Policy
    from qtorch.kernels.exploration import epsilon_greedy as epsilon_greedy
    from qtorch.kernels.exploration import select_greedy_action as select_greedy_action
    from qtorch.kernels.rows import get_action_value as get_action_value
    from qtorch.kernels.targets import best_value as best_value
    from qtorch.kernels.targets import td_target as td_target
    from qtorch.mdp.finite_mdp import FiniteMDP as FiniteMDP
    from qtorch.sweeps.runner import sweep as sweep
    from qtorch.training.callbacks import Observer as Observer
    from qtorch.training.callbacks import Snapshot as Snapshot
    from qtorch.types import Agent as Agent
    from qtorch.types import Setup as Setup
    from qtorch.types import Transition as Transition

_PUBLIC = {
    "agents.tabular.rules": ["register_rule"],
    "kernels.exploration": ["epsilon_greedy", "select_greedy_action"],
    "kernels.rows": ["get_action_value"],
    "agents.dqn.networks": ["QNetwork"],
    "agents.dqn.replay": ["ReplayBuffer"],
    "api.vector_env": ["make_vector_env"],
    "kernels.targets": ["best_value", "td_target"],
    "types": ["Agent", "Setup", "Transition"],
    "errors": ["UsageError"],
    "api.exporting": ["export"],
    "api.loading": ["evaluate", "load"],
    "api.solving": ["solve"],
    "mdp.finite_mdp": ["FiniteMDP"],
    "inference.policy": ["Policy"],
    "api.training": ["Run", "train"],
    "api.show": ["show"],
    "sweeps.runner": ["sweep"],
    "training.callbacks": ["Observer", "Snapshot"],
}
__all__ = [name for names in _PUBLIC.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(import_module(f"qtorch.{module}"), name)
    raise AttributeError(f"module 'qtorch' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


gymnasium.register("qtorch/Grid-v0", entry_point="qtorch.envs.grid:GridEnv")
