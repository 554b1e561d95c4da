"""DQN (Mnih et al. 2015): an exploration policy and a replay buffer around the learner."""

import math
from typing import Any

import torch
from torch import Tensor

from qtorch.agents.dqn.exploration import PersistentEpsilonGreedy
from qtorch.agents.dqn.learner import DqnLearner
from qtorch.agents.dqn.novelty import CountExploration
from qtorch.agents.dqn.popart import invert_scale
from qtorch.agents.dqn.priorities import PrioritizedReplayBuffer
from qtorch.agents.dqn.replay import ReplayBuffer
from qtorch.types import Setup, StateDict, Transition, copy_state, prefix_keys, select_prefix

MAX_FINAL_REPLAY_BYTES = 2**27  # for all learners together
_N_STEP_DECAY_FRACTION = 0.75  # of the budget


def _create_replay(setup: Setup) -> ReplayBuffer:
    settings = setup.settings
    # A budget in episodes has no known length in steps.
    vector_step_count = (settings.steps or settings.replay_size) / settings.num_envs
    arguments = (setup.observations, setup.actions, settings.replay_size)
    options: dict[str, Any] = {
        "num_envs": settings.num_envs,
        "learners": setup.learners,
        "gamma": setup.gamma,
        "n_step": settings.n_step,
        "n_step_end": settings.n_step_end or settings.n_step,
        "n_step_decay": 1 / (_N_STEP_DECAY_FRACTION * vector_step_count),
        "steady_n_step": settings.steady_n_step,
        "masked": setup.masked,
        "is_game": setup.is_game,
        "device": setup.device,
        "generator": setup.dice.generator,
        "backend": setup.backend,
    }
    if settings.prioritized_replay:
        return PrioritizedReplayBuffer(*arguments, annealing_step_count=vector_step_count, **options)
    return ReplayBuffer(*arguments, **options)


class DqnAgent:
    def __init__(self, setup: Setup) -> None:
        self.setup, self._settings = setup, (settings := setup.settings)
        self.learner, self.replay = DqnLearner(setup), _create_replay(setup)
        exploration_class = CountExploration if settings.exploration == "count" else PersistentEpsilonGreedy
        self._exploration = exploration_class(setup)
        self._warmup_step_count = max(-(-settings.warmup // settings.num_envs), settings.n_step)
        self._step_count = 0  # a CUDA graph advances only `replay.step_count`
        self._max_regret = torch.full_like(setup.gamma, math.inf)

    def q_values(self, observation: Tensor) -> Tensor:
        return self.learner.online(observation)

    def act(self, observation: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        return self._exploration.select_actions(observation, self.q_values(observation), mask, epsilon)

    def learn(self, step: Transition, alpha: Tensor, epsilon: Tensor) -> Tensor | None:
        self.replay.add(step, self._exploration.explored)
        self._exploration.observe(step)
        self._step_count += 1
        td_errors = None
        for _ in range(self._count_due_rounds()):
            samples = self.replay.sample(self._settings.round_size * self._settings.batch_size)
            errors = self.learner.update(samples, alpha, needs_errors=self._settings.prioritized_replay)
            self._update_replay(errors)
            td_errors = td_errors if errors is None else errors
        return td_errors

    def _count_due_rounds(self) -> int:
        elapsed = self._step_count - self._warmup_step_count
        rate = self._settings.updates_per_step / self._settings.round_size
        # Rounding up makes the first round follow the warm-up at once, at any rate.
        return 0 if elapsed < 0 else math.ceil((elapsed + 1) * rate) - math.ceil(elapsed * rate)

    def _update_replay(self, td_errors: Tensor | None) -> None:
        """Tell the replay what the latest update found out about its batch."""
        if isinstance(self.replay, PrioritizedReplayBuffer) and td_errors is not None:
            self.replay.update_priorities(td_errors * invert_scale(self.learner.online.value_scale))
        if self._settings.max_regret is not None and self._settings.n_step > 1:
            if td_errors is not None:
                self._max_regret.copy_(self._settings.max_regret * td_errors.abs().mean(1, keepdim=True))
            self.replay.mark_outdated(self.learner.q, self._max_regret)

    def can_capture(self) -> bool:
        """A user's code may read the host, and with a fractional rate the steps differ in their ops."""
        is_built_in = self.setup.network is None and self.setup.loss is None
        is_periodic = self._settings.updates_per_step % self._settings.round_size == 0
        return is_built_in and is_periodic and self._step_count >= self._warmup_step_count

    def start_fine_tuning(self) -> None:
        self.learner.start_fine_tuning()

    def scale_values(self, factor: Tensor) -> None:
        self.learner.scale_values(factor)

    def weights(self) -> StateDict:
        return self.learner.online.get_weights()

    def state_dict(self) -> StateDict:
        """An exact resume needs the whole replay. A finished run keeps a bounded part, for an extension."""
        step_count = int(self.replay.step_count[0]) * self._settings.num_envs
        step_count -= self._settings.demonstration_steps or 0
        is_finished = step_count >= (self._settings.steps or math.inf)
        return {"max_regret": self._max_regret} | prefix_keys(
            exploration=self._exploration.state_dict(),
            learner=self.learner.state_dict(),
            replay=self.replay.state_dict(MAX_FINAL_REPLAY_BYTES if is_finished else math.inf),
        )

    def load_state_dict(self, state: StateDict) -> None:
        copy_state({"max_regret": self._max_regret}, state)
        copy_state(self._exploration.state_dict(), select_prefix(state, "exploration"))
        self.learner.load_state_dict(select_prefix(state, "learner"))
        self.replay.load_state_dict(select_prefix(state, "replay"))
        self._step_count = int(self.replay.step_count[0])
