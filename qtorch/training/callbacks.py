"""How a caller watches a training."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.inference.policy import Policy
from qtorch.types import EnvSpec, Metrics, Transition


@dataclass(frozen=True)
class Snapshot:
    """A point on the curves."""

    step: int  # the most environment steps that any learner has taken
    progress: float  # from 0 to 1
    metrics: Metrics  # each [L]; NaN where a learner has nothing to report
    policy: Callable[[int], Policy]  # returns a copy of a learner's policy at the time of the call


class Observer:
    """Watches a training. Override the methods that you need, and do not modify the tensors."""

    @property
    def requires_transitions(self) -> bool:
        return type(self).on_transition is not Observer.on_transition

    def on_start(self, settings: Settings, env_spec: EnvSpec) -> None:
        """Called before the first step, also of a resumed run, with the complete settings."""

    def on_transition(self, transition: Transition, active: Tensor) -> None:
        """Called after every step. active, [L, 1], is False for a frozen learner."""

    def on_snapshot(self, snapshot: Snapshot) -> None:
        """Called at each point of the curves."""

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        """Called several times a second, when the trainer's state is consistent.

        Only the calls at the ends of blocks occur at steps that do not depend on timing.
        """
