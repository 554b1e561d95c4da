"""Scoring greedy policies by sampling whole episodes, within a step budget on the Gymnasium backend."""

import sys

import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.envs.gymnasium_env import add_opponent
from qtorch.evaluation.episode_runner import EpisodeRunner
from qtorch.kernels.random import derive_seed
from qtorch.types import EnvSpec, Metrics, QFunction, StateDict

# On the Gymnasium backend by default: the evaluation steps, as fractions of the training steps.
TOTAL_STEP_FRACTION, _INTERMEDIATE_STEP_FRACTION, BASELINE_STEP_FRACTION = 0.3, 0.15, 0.05
_MAX_INTERMEDIATE_EPISODES, _MAX_FINAL_EPISODES = 10, 100
_STUDENT_T_SERIES = (1.96, 2.3723, 2.8225, 2.5558, 2.996)  # the 97.5th percentile, in powers of 1 / df
SIDES, _GAME_EPISODE_FACTOR = ("first", "second"), 10


def count_outcomes(returns: Tensor) -> Metrics:
    """Return the fraction of the games with each outcome, along the first axis of `returns`."""
    outcomes = {"wins": returns > 0, "draws": returns == 0, "losses": returns < 0}
    return {name: flags.double().mean(0) for name, flags in outcomes.items()}


def compute_t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's distribution."""
    return sum(term / degrees**power for power, term in enumerate(_STUDENT_T_SERIES))


def compute_interval(metrics: Metrics, episode_count: int) -> list[float] | None:
    """Return Student's 95% interval of the mean return: over the learners, or over one learner's episodes."""
    returns = metrics["greedy/return"][metrics["greedy/return"].isfinite()]
    if len(returns) > 1:
        degrees, deviation = len(returns) - 1, returns.std(correction=0)
    elif episode_count > 1 and "greedy/return_std" in metrics:  # formats 1 and 2 lack it
        degrees, deviation = episode_count - 1, metrics["greedy/return_std"].nanmean()
    else:
        return None
    margin = compute_t_quantile(degrees) * deviation / degrees**0.5
    return [float(returns.mean() - margin), float(returns.mean() + margin)]


class SampledEvaluator:
    def __init__(
        self, env_spec: EnvSpec, settings: Settings, q_function: QFunction, learner_count: int
    ) -> None:
        self._env_spec, self._settings = env_spec, settings
        self._q_function, self._learner_count = q_function, learner_count
        self._runners: dict[tuple[int, int], EpisodeRunner] = {}  # by N and side
        # In a game, the policy meets a random player, and moves first in every other episode.
        self._sides = [add_opponent(env_spec, side) for side in (0, 1)] if env_spec.is_game else [env_spec]
        self.step_count = 0  # the most environment steps that any learner has spent on evaluation
        self.episode_counts = [0, 0]  # of the previous evaluation and the latest
        self._longest_episode = 0
        for episode_count in (settings.eval_episodes, settings.final_episodes):
            self._get_runner(episode_count or 1)  # compile before the clock starts

    @property
    def errors(self) -> dict[int, str]:
        return dict(error for runner in self._runners.values() for error in runner.env.errors.items())

    def _get_runner(self, episode_count: int, side: int = 0) -> EpisodeRunner:
        # A Gymnasium instance may be expensive, so all evaluations share one for each learner.
        limit = 1 if self._env_spec.uses_gymnasium else 128
        env_count = min(episode_count, limit, max(1, limits.ENVIRONMENTS // self._learner_count))
        if self._env_spec.is_batched:  # only a lane's first episode is never cut or delayed
            env_count = episode_count
        if (key := (env_count, side)) not in self._runners:
            shape = (self._learner_count, env_count)
            self._runners[key] = EpisodeRunner(self._sides[side], self._settings, self._q_function, shape)
        return self._runners[key]

    def evaluate_in_training(
        self, seed: int, wrapper_state: StateDict, step: int, progress: float
    ) -> Metrics:
        """Return no metrics if the step budget does not allow an intermediate evaluation now."""
        settings, is_final = self._settings, progress == 1
        if episode_count := settings.final_episodes if is_final else settings.eval_episodes:
            return self.evaluate(episode_count, seed, wrapper_state)
        factor = _GAME_EPISODE_FACTOR if self._env_spec.is_game else 1
        if is_final:
            limit = int((TOTAL_STEP_FRACTION - BASELINE_STEP_FRACTION) * step)
            return self.evaluate(factor * _MAX_FINAL_EPISODES, seed, wrapper_state, limit, is_required=True)
        limit = int(_INTERMEDIATE_STEP_FRACTION * (settings.steps or step))
        fraction = progress ** (1 / 3) if settings.steps else 1  # an equal share for each evaluation
        return self.evaluate(factor * _MAX_INTERMEDIATE_EPISODES, seed, wrapper_state, limit, fraction)

    def evaluate(
        self,
        episode_count: int,
        seed: int,
        wrapper_state: StateDict,
        step_limit: int = sys.maxsize,
        fraction: float = 1,
        is_required: bool = False,
    ) -> Metrics:
        """On the Gymnasium backend, each episode has its own seed, and `step_count` is limited.

        An episode starts only if the longest so far fits in `fraction` of `step_limit`, and is aborted at
        `step_limit`. With `is_required`, the first one always finishes. If none does, the result is empty.
        """
        sums, side_count = [], len(self._sides)
        batch_size = 1 if self._env_spec.uses_gymnasium else episode_count
        for index in range(episode_count // batch_size):
            max_steps = sys.maxsize if is_required and not index else step_limit - self.step_count
            if max(1, self._longest_episode) > max_steps - (1 - fraction) * step_limit:
                break
            runner = self._get_runner(episode_count, index % side_count)
            runner.reset(
                derive_seed(seed, index) if index else seed, wrapper_state if index < side_count else {}
            )
            result = runner.run(batch_size, max_steps)
            length = max_steps if result is None else int(result[2].max())
            self.step_count += length
            self._longest_episode = max(self._longest_episode, length // batch_size)
            if result is not None:
                sums.append(result)
        metrics = self._summarize(torch.stack(sums).sum(0), len(sums) * batch_size) if sums else {}
        for index, side in enumerate(SIDES[: len(sums)] if self._env_spec.is_game else ()):
            outcomes = count_outcomes(torch.stack(sums[index::2])[:, 0])
            metrics |= {f"versus_random/{side}/{name}": fraction for name, fraction in outcomes.items()}
        return metrics

    def _summarize(self, sums: Tensor, episode_count: int) -> Metrics:
        mean_return, mean_square, mean_length, success_rate = sums / episode_count
        self.episode_counts = [self.episode_counts[1], episode_count]
        deviation = (mean_square - mean_return**2).clamp(min=0).sqrt()
        metrics = {"greedy/return": mean_return, "greedy/return_std": deviation, "greedy/length": mean_length}
        return metrics if self._env_spec.goals is None else metrics | {"greedy/success_rate": success_rate}

    def state_dict(self) -> StateDict:
        return {"counts": torch.tensor([self.step_count, self._longest_episode, *self.episode_counts])}

    def load_state_dict(self, state: StateDict) -> None:
        self.step_count, self._longest_episode, *self.episode_counts = state["counts"].tolist()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.env.close()
