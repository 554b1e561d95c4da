"""DQN (Mnih et al. 2015): an exploration policy and a replay buffer around the learner."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from qtorch.agents.deep.exploration import ActionStage, OutcomeStage, create_exploration
from qtorch.agents.deep.learner import DqnLearner
from qtorch.agents.deep.loss import Outputs
from qtorch.agents.deep.normalization import invert_scale
from qtorch.agents.deep.outdated_actions import OutdatedActionStage
from qtorch.agents.deep.priorities import PrioritySampler
from qtorch.agents.deep.replay_buffer import ReplayBuffer
from qtorch.kernels.backends.interface import Stage
from qtorch.types import (
    BoundSteps,
    Rates,
    Setup,
    StateDict,
    StepBuffers,
    Transition,
    copy_state,
    create_step_buffers,
    prefix_keys,
    select_prefix,
)

MAX_FINAL_REPLAY_BYTES = 2**27  # for all learners together


def _copy_mask(buffers: StepBuffers, mask: Tensor | None) -> None:
    """mask: [L, N, A], or None for all actions."""
    assert buffers.masks is not None
    buffers.masks[:] = True if mask is None else mask.flatten(0, 1)


class DqnAgent:
    def __init__(self, setup: Setup) -> None:
        self.setup, self._settings = setup, setup.settings
        self.learner, self.replay = DqnLearner(setup), ReplayBuffer(setup)
        self._exploration = create_exploration(setup)
        self._priorities = (
            PrioritySampler(setup, self.replay.capacity) if self._settings.prioritized_replay else None
        )
        self.td_errors = torch.zeros_like(self.replay.batch.reward)
        self._warmup_step_count = max(
            -(-self._settings.warmup // self._settings.num_envs), self._settings.n_step
        )
        self._step_count = 0  # on the host; a CUDA graph advances only `replay.step_count`
        self._discarded_step_count = 0  # left out of a checkpoint, and so of `replay.step_count`

    def q_values(self, observation: Tensor) -> Tensor:
        return self.learner.compute_q_values(observation)

    def bind_steps(self, buffers: StepBuffers, rates: Rates) -> BoundSteps:
        backend, learner_count, learner = self.setup.backend, self.setup.learners, self.learner
        explored = torch.zeros_like(buffers.done)
        outputs, forward_stages = learner.create_forward_stages(buffers.observation)
        select_actions = ActionStage(
            self._exploration, outputs, buffers.masks, buffers.mask_index, rates.epsilon,
            learner.q_function.value_scale, buffers.action, explored,
        )  # fmt: skip
        act = backend.bind_stages(
            [*forward_stages, select_actions], learner_count, outputs.row_count * learner.sample_cost
        )
        recording: list[Stage] = [
            self.replay.create_write_stage(buffers, explored),
            OutcomeStage(self._exploration, buffers.reward, buffers.done),
        ]
        if (priorities := self._priorities) is not None:
            recording.insert(0, lambda: priorities.add(self.replay.step_count % self.replay.capacity))
        record, update = backend.bind_stages(recording, learner_count), self._bind_update(rates.alpha)

        def learn() -> bool:
            self._step_count += 1
            record()
            update_count = self._count_due_updates()
            for _ in range(update_count):
                update()
            return update_count > 0

        return BoundSteps(act, learn)

    def _bind_update(self, alpha: Tensor) -> Callable[[], None]:
        replay, priorities = self.replay, self._priorities
        slots, weight = torch.zeros_like(replay.batch.action), torch.ones_like(self.td_errors)
        read, scale = (
            replay.create_read_stage(None if priorities is None else slots),
            self.learner.q_function.value_scale,
        )

        def create_feedback(outputs: Outputs) -> list[Stage]:
            if (max_regret := self._settings.max_regret) is None or self._settings.n_step == 1:
                return []
            inputs = (read.ring, read.rows, outputs, self.td_errors, read.batch_size, scale)
            return [OutdatedActionStage(*inputs, torch.zeros_like(scale), float(max_regret))]

        batch = replay.batch._replace(weight=weight)
        update = self.learner.bind_update(batch, alpha, self.td_errors, [read], create_feedback)
        if priorities is None:
            return update

        def update_with_priorities() -> None:
            sampled_slots, sampled_weight = priorities.sample(replay.step_count + self._discarded_step_count)
            slots.copy_(sampled_slots)
            weight.copy_(sampled_weight)
            update()
            priorities.update(slots, self.td_errors * invert_scale(scale))

        return update_with_priorities

    def _count_due_updates(self) -> int:
        elapsed, rate = self._step_count - self._warmup_step_count, self._settings.updates_per_step
        # Rounding up makes the first update follow the warm-up at once, at any rate.
        return 0 if elapsed < 0 else math.ceil((elapsed + 1) * rate) - math.ceil(elapsed * rate)

    @cached_property
    def _protocol_steps(self) -> tuple[StepBuffers, Rates, BoundSteps]:
        """The buffers through which `act` and `learn` pass their arguments."""
        setup, shape = self.setup, (self.setup.learners, self._settings.num_envs)
        masks = torch.ones(math.prod(shape), setup.actions, dtype=torch.bool, device=setup.device)
        buffers = create_step_buffers(shape, setup.observations, setup.actions, masks, setup.device)
        for index in (buffers.mask_index, buffers.next_mask_index):
            index.view(-1).copy_(torch.arange(len(masks)))
        rates = Rates(torch.zeros_like(setup.gamma), torch.zeros_like(setup.gamma))
        return buffers, rates, self.bind_steps(buffers, rates)

    @torch.no_grad()
    def act(self, observation: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        buffers, rates, steps = self._protocol_steps
        buffers.observation.copy_(observation)
        _copy_mask(buffers, mask)
        rates.epsilon.copy_(epsilon)
        steps.act()
        return buffers.action.clone()

    def learn(self, step: Transition, alpha: Tensor, epsilon: Tensor) -> Tensor | None:
        buffers, rates, steps = self._protocol_steps
        fields = (buffers.previous_observation, buffers.action, buffers.reward, buffers.next_observation)
        for buffer, values in zip((*fields, buffers.terminated, buffers.done), step[:6], strict=True):
            buffer.copy_(values)
        _copy_mask(buffers, step.next_mask)
        rates.alpha.copy_(alpha)
        return self.td_errors.clone() if steps.learn() else None

    def can_capture(self) -> bool:
        """A user's module may read the host, and with a fractional rate the steps differ in their ops."""
        is_static = self._settings.network is None and self._settings.updates_per_step % 1 == 0
        return is_static and self._step_count >= self._warmup_step_count

    def mark_truncated(self) -> None:
        self.replay.mark_truncated()

    def weights(self) -> StateDict:
        return self.learner.q_function.get_weights()

    def state_dict(self) -> StateDict:
        """An exact resume needs the whole replay. A finished run keeps a bounded part, for an extension."""
        step_count = int(self.replay.step_count[0]) + self._discarded_step_count
        is_finished = step_count * self._settings.num_envs >= (self._settings.steps or math.inf)
        positions = self.replay.select_positions(MAX_FINAL_REPLAY_BYTES if is_finished else math.inf)
        return {"step_count": torch.tensor(step_count)} | prefix_keys(
            exploration=self._exploration.state_dict(),
            learner=self.learner.state_dict(),
            replay=self.replay.state_dict(positions),
            priorities={} if self._priorities is None else self._priorities.state_dict(positions),
        )

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self._exploration.state_dict(), select_prefix(state, "exploration"))
        self.learner.load_state_dict(select_prefix(state, "learner"))
        self._step_count = int(state["step_count"])
        self._discarded_step_count = self._step_count - int(state["replay.step_count"])
        self.replay.load_state_dict(select_prefix(state, "replay"), self._discarded_step_count)
        if self._priorities is not None:
            self._priorities.load_state_dict(select_prefix(state, "priorities"))
