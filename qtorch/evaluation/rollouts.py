"""Scoring greedy policies by sampling whole episodes, within a step budget on the Gymnasium backend."""

import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.evaluation.episode_runner import EpisodeRunner
from qtorch.types import EnvSpec, Metrics, QFunction, StateDict

# On the Gymnasium backend by default: the evaluation steps, as fractions of the training steps.
_TOTAL_STEP_FRACTION = 0.3
_INTERMEDIATE_STEP_FRACTION = 0.15
_MAX_INTERMEDIATE_EPISODES = 10
_MAX_FINAL_EPISODES = 100


class SampledEvaluator:
    def __init__(
        self, env_spec: EnvSpec, settings: Settings, q_function: QFunction, learner_count: int
    ) -> None:
        self._env_spec, self._settings = env_spec, settings
        self._q_function, self._learner_count = q_function, learner_count
        self._runners: dict[int, EpisodeRunner] = {}  # by N
        self.step_count = 0  # the most environment steps that any learner has spent on evaluation
        self.episode_counts = [0, 0]  # of the previous evaluation and the latest
        self.return_deviation = 0.0  # over the latest evaluation's episodes, averaged over learners
        self._longest_episode = 0
        for episode_count in (
            settings.eval_episodes,
            settings.final_episodes,
        ):  # compile before the clock starts
            self._get_runner(episode_count or 1)

    @property
    def errors(self) -> dict[int, str]:
        return {
            learner: error
            for runner in self._runners.values()
            for learner, error in runner.env.errors.items()
        }

    def _get_runner(self, episode_count: int) -> EpisodeRunner:
        if (
            self._env_spec.uses_gymnasium
        ):  # an instance may be expensive, so all evaluations share the same ones
            env_count = 1
        else:
            is_fused = isinstance(self._q_function, TabularQFunction) and self._settings.device == "cpu"
            env_count = min(
                episode_count, 32 if is_fused else 128, max(1, limits.ENVIRONMENTS // self._learner_count)
            )
        if env_count not in self._runners:
            shape = (self._learner_count, env_count)
            self._runners[env_count] = EpisodeRunner(self._env_spec, self._settings, self._q_function, shape)
        return self._runners[env_count]

    def evaluate(self, episode_count: int, seed: int, wrapper_state: StateDict) -> Metrics:
        runner = self._get_runner(episode_count)
        runner.reset(seed, wrapper_state)
        sums = runner.run(episode_count)
        assert sums is not None
        self.step_count += int(sums[2].max())
        return self._summarize(sums, episode_count)

    def evaluate_in_training(
        self, seed: int, wrapper_state: StateDict, step: int, progress: float
    ) -> Metrics:
        """Return no metrics if the step budget does not allow an intermediate evaluation now."""
        settings, is_final = self._settings, progress == 1
        if episode_count := settings.final_episodes if is_final else settings.eval_episodes:
            return self.evaluate(episode_count, seed, wrapper_state)
        if is_final:
            limit = int(_TOTAL_STEP_FRACTION * step)
            return self._evaluate_within(
                limit, limit, _MAX_FINAL_EPISODES, seed, wrapper_state, required=True
            )
        budget = _INTERMEDIATE_STEP_FRACTION * (settings.steps or step)
        allowance = budget * (
            progress ** (1 / 3) if settings.steps else 1
        )  # an equal share for each evaluation
        return self._evaluate_within(
            int(allowance), int(budget), _MAX_INTERMEDIATE_EPISODES, seed, wrapper_state
        )

    def _evaluate_within(
        self,
        soft_limit: int,
        hard_limit: int,
        max_episodes: int,
        seed: int,
        wrapper_state: StateDict,
        required: bool = False,
    ) -> Metrics:
        """Start an episode only if the longest so far fits in `soft_limit`; abort it at `hard_limit`."""
        runner, total, episode_count = (
            self._get_runner(1),
            torch.zeros(4, self._learner_count, dtype=torch.float64),
            0,
        )
        while episode_count < max_episodes:
            is_required = required and episode_count == 0
            if not is_required and self.step_count + max(1, self._longest_episode) > soft_limit:
                break
            if episode_count == 0:
                runner.reset(seed, wrapper_state)
            max_steps = self._settings.horizon if is_required else hard_limit - self.step_count
            sums = runner.run(1, max_steps)
            length = max_steps if sums is None else int(sums[2].max())
            self.step_count, self._longest_episode = (
                self.step_count + length,
                max(self._longest_episode, length),
            )
            if sums is None:
                break
            total, episode_count = total + sums, episode_count + 1
        return self._summarize(total, episode_count) if episode_count else {}

    def _summarize(self, sums: Tensor, episode_count: int) -> Metrics:
        mean_return, mean_square, mean_length, success_rate = sums / episode_count
        self.episode_counts = [self.episode_counts[1], episode_count]
        self.return_deviation = float((mean_square - mean_return**2).clamp(min=0).sqrt().nanmean())
        metrics = {"greedy/return": mean_return, "greedy/length": mean_length}
        return metrics if self._env_spec.goals is None else metrics | {"greedy/success_rate": success_rate}

    def state_dict(self) -> StateDict:
        counts = torch.tensor([self.step_count, self._longest_episode, *self.episode_counts])
        return {
            "counts": counts,
            "return_deviation": torch.tensor(self.return_deviation, dtype=torch.float64),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self.step_count, self._longest_episode, *self.episode_counts = state["counts"].tolist()
        self.return_deviation = float(state["return_deviation"])

    def close(self) -> None:
        for runner in self._runners.values():
            runner.env.close()
