"""Where the first learner has been, for the pictures, the coverage and the diagnosis."""

from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.kernels.discretizer import Discretizer, StateIndexer
from qtorch.kernels.primitives import Batch, gather, iterate_first_learner, scatter_add, to_index
from qtorch.types import EnvSpec, StateDict, StepBuffers


class VisitCounter(NamedTuple):
    indexer: StateIndexer | Discretizer
    active: Tensor
    visit_counts: Tensor  # [S, A]
    termination_counts: Tensor | None  # [S]: by final observation, where no model tells the terminal states

    def record(self, batch: Batch, buffers: StepBuffers) -> None:
        for lane in iterate_first_learner(batch):
            active, state = (
                gather(self.active, 0),
                self.indexer.get_state(gather(buffers.previous_observation, lane)),
            )
            scatter_add(
                self.visit_counts,
                state * buffers.action_count + gather(buffers.action, lane),
                to_index(active),
            )
            if self.termination_counts is not None:
                next_state = self.indexer.get_state(gather(buffers.next_observation, lane))
                scatter_add(
                    self.termination_counts, next_state, to_index(gather(buffers.terminated, lane) & active)
                )

    def state_dict(self) -> StateDict:
        terminations = (
            {} if self.termination_counts is None else {"termination_counts": self.termination_counts}
        )
        return {"visit_counts": self.visit_counts} | terminations


def create_visit_counter(
    indexer: StateIndexer | Discretizer, env_spec: EnvSpec, active: Tensor
) -> VisitCounter:
    visit_counts = active.new_zeros(indexer.state_count, env_spec.actions.size, dtype=torch.int64)
    counts_terminations = env_spec.uses_gymnasium and env_spec.observations.finite
    return VisitCounter(
        indexer,
        active,
        visit_counts,
        visit_counts.new_zeros(len(visit_counts)) if counts_terminations else None,
    )
