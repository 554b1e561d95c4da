"""`qtorch.load`: a stored run's policy."""

from typing import Any

from qtorch.agents.factory import AgentFactory
from qtorch.agents.registry import get_agent_definition
from qtorch.config.schema import Overrides, parse_settings
from qtorch.evaluation.failures import FailureLog
from qtorch.inference.policy import Policy, create_policy
from qtorch.kernels.backends.selection import require_device
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike
from qtorch.training.custom_code import find_code_settings, load_code, require_named_code
from qtorch.types import StateDict


def load_agent_factory(checkpoint: Checkpoint, overrides: Overrides) -> AgentFactory:
    """`overrides` names the caller's own agent and network again, if the run was trained with them."""
    stored = checkpoint.overrides
    names = find_code_settings(overrides, ["policy"])
    require_named_code(stored, names, checkpoint.directory, ["policy"])
    code = load_code({name: overrides[name] for name in names})
    definition = get_agent_definition(code.get("agent", stored["agent"]))
    return AgentFactory(
        definition, definition.create_settings(stored), checkpoint.observations, checkpoint.actions, code
    )


def load_weights(
    checkpoint: Checkpoint, factory: AgentFactory, learner: int | None, best: bool, device: str
) -> StateDict:
    """Return one learner's weights, each [1, ...], or with `learner` None those of all."""
    require_device(device)
    if learner is not None:
        FailureLog(factory.settings.seeds, checkpoint.failures).require_learner(learner)
    selection = slice(None) if learner is None else slice(learner, learner + 1)
    weights = checkpoint.read_weights(best)
    return {name: tensor[selection].to(device, copy=learner is not None) for name, tensor in weights.items()}


def load(
    run: PathLike,
    learner: int = 0,
    best: bool = False,
    agent: Any = None,
    device: str = "cpu",
    network: Any = None,
) -> Policy:
    """Return a learner's final policy, or with best=True its best evaluated one. It needs no environment.

    `agent` and `network` are your own classes, if the run was trained with them.
    """
    checkpoint = Checkpoint(run)
    factory = load_agent_factory(checkpoint, parse_settings({"agent": agent, "network": network}))
    weights = load_weights(checkpoint, factory, learner, best, device)
    return create_policy(factory, weights, checkpoint.read_masks(), checkpoint.read_wrapper_state(learner))
