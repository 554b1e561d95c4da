"""The returns of the random policy, the best constant action and the user's rule, to compare a score with."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.envs.gymnasium_env import record_observations
from qtorch.errors import UsageError
from qtorch.evaluation import rollouts
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.random import derive_seed
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.mdp.policy_evaluation import evaluate_policies
from qtorch.types import EnvSpec, Metrics, StateDict

type Rule = Callable[[Any], Any]  # from Gymnasium's observation to its action

_UNLIMITED = 2**60
_SELECTION_EPISODES = 32  # for each of the best constant actions
_MAX_EXACT_WORK = 10**8  # outcomes × the time limit


class FinalEvaluation(NamedTuple):
    """What the baselines share with the learner's final evaluation."""

    seed: int
    episode_count: int
    training_steps: int
    eval_steps: int  # so far
    wrapper_state: StateDict


def _apply_rule(rule: Rule, env_spec: EnvSpec, encoded: Tensor, recorded: list[Any]) -> list[int]:
    """Return the action index for each encoded observation, [B] or [B, D], or for the one in `recorded`."""
    space, actions = env_spec.observations, env_spec.actions
    observations = recorded or list(encoded.numpy().copy())
    if space.finite and not recorded:
        offsets = np.stack(np.unravel_index(encoded.numpy(), space.levels), 1)
        rows = (offsets + np.array(space.low, int)).tolist()
        observations = [tuple(row) if len(row) > 1 else row[0] for row in rows]
    try:
        digits = np.array([np.ravel(rule(observation)) for observation in observations]) - actions.starts
        return np.ravel_multi_index(tuple(digits.T), actions.levels).tolist()
    except Exception as error:
        raise UsageError(
            f"--baseline must map an observation, such as {repr(observations[0])[:200]}, to one of the "
            f"{actions.size} actions; got {error!r}"
        ) from error


def _evaluate_exactly(env_spec: EnvSpec, mdp: FiniteMDP, horizon: int, rule: Rule | None) -> dict[str, Any]:
    allowed = mdp.allowed | ~mdp.allowed.any(1, keepdim=True)
    one_hot, baselines = torch.eye(mdp.actions), {}
    if rule:
        states = mdp.reachable.nonzero()[:, 0]
        q = torch.zeros(1, mdp.states, mdp.actions)
        q[0, states] = one_hot[_apply_rule(rule, env_spec, mdp.state_observations[states], [])]
        baselines["custom"] = float(evaluate_policies(mdp, select_greedy_action(q, allowed), horizon).returns)
    if mdp.next_state.numel() * horizon > _MAX_EXACT_WORK:
        return {"baselines": baselines}
    policies = torch.where(allowed.T, torch.arange(mdp.actions)[:, None], allowed.byte().argmax(1))
    constant_return, action = evaluate_policies(mdp, policies, horizon).returns.max(0)
    # The random policy is the only policy of an MDP whose one action has the outcomes of all actions.
    probability = mdp.probability * (allowed.double() / allowed.sum(1, keepdim=True))[..., None]
    arrays = [x.reshape(mdp.states, 1, -1) for x in (mdp.next_state, probability, mdp.reward, mdp.terminated)]
    random_return = evaluate_policies(FiniteMDP(*[*arrays, mdp.start]), policies[:1] * 0, horizon).returns
    baselines = {"random": float(random_return), "constant": float(constant_return)} | baselines
    return {"baselines": baselines, "constant_action": env_spec.action_labels[int(action)]}


class _Sampler:
    """Plays one learner's episodes by "random", "custom" or a constant action's index."""

    def __init__(self, env_spec: EnvSpec, settings: Settings, rule: Any, seed: int) -> None:
        self._env_spec, self._rule, self._one_hot = env_spec, rule, torch.eye(env_spec.actions.size)
        self._generator, self._recorded = np.random.default_rng(seed), deque[Any](maxlen=1)
        env_spec = record_observations(env_spec, self._recorded.append) if rule else env_spec
        self.evaluator = rollouts.SampledEvaluator(env_spec, settings, self._compute_q_values, 1)

    def _compute_q_values(self, observation: Tensor) -> Tensor:
        if self._policy == "random":
            return torch.from_numpy(self._generator.random((*observation.shape[:2], len(self._one_hot))))
        if isinstance(self._policy, int):
            return self._one_hot[self._policy]
        return self._one_hot[_apply_rule(self._rule, self._env_spec, observation[0], [*self._recorded])]

    def play(self, policy: str | int, count: int, seed: int, step_limit: int, state: StateDict) -> Metrics:
        self._policy = policy
        return self.evaluator.evaluate(count, seed, state, step_limit, is_required=policy == "custom")

    def select_action(self, batch_size: int, seed: int, step_limit: int) -> int | None:
        """Return the best constant action by successive halving, or None if one round exceeds the limit."""
        totals, best_action = dict.fromkeys(range(len(self._one_hot)), 0.0), None
        for number in range(1, 1 + max(1, _SELECTION_EPISODES // batch_size)):
            for action in totals:
                metrics = self.play(action, batch_size, derive_seed(seed, 0, number), step_limit, {})
                if not metrics:
                    return best_action
                totals[action] += float(metrics["greedy/return"])
            best_action, *_ = ranking = sorted(totals, key=lambda action: -totals[action])
            if number.bit_count() == 1:
                totals = {action: totals[action] for action in ranking[: max(3, len(ranking) // 2)]}
        return best_action


def evaluate_baselines(
    env_spec: EnvSpec, settings: Settings, rule: Rule | None, final: FinalEvaluation
) -> dict[str, Any]:
    """Return the entries of result.json. A masked action is replaced by the first allowed one."""
    env_spec = env_spec.without_memory or env_spec
    if env_spec.mdp:
        return _evaluate_exactly(env_spec, env_spec.mdp, settings.horizon, rule)
    seed, count, training_steps, eval_steps, wrapper_state = final
    # On the Gymnasium backend, the user's rule may take half of the remaining steps.
    remaining = int(rollouts.TOTAL_STEP_FRACTION * training_steps) - eval_steps
    remaining = _UNLIMITED if settings.final_episodes else remaining
    workers = settings.workers and not rule  # a rule reads the raw observations, in this process
    settings = replace(settings, device="cpu", workers=workers, eval_episodes=count, final_episodes=count)
    sampler, result = _Sampler(env_spec, settings, rule, seed), defaultdict[str, Any](dict)

    def add_baseline(name: str, policy: str | int, step_limit: int) -> None:
        if metrics := sampler.play(policy, count, seed, step_limit, wrapper_state if rule else {}):
            result["baselines"][name] = float(metrics["greedy/return"])
            result["baseline_intervals"][name] = rollouts.compute_interval(
                metrics, evaluator.episode_counts[1]
            )

    with closing(sampler.evaluator) as evaluator:
        if rule:
            add_baseline("custom", "custom", remaining // 2)
        start = evaluator.step_count
        enough_steps = 2 * (env_spec.actions.size + 2) * settings.horizon  # for an episode of each policy
        share = int(rollouts.BASELINE_STEP_FRACTION * training_steps)
        budget = min(remaining - start, max(enough_steps, share))
        budget, batch_size = (budget, 1) if env_spec.uses_gymnasium else (_UNLIMITED, count)
        add_baseline("random", "random", start + budget // 4)
        if (action := sampler.select_action(batch_size, seed, start + budget * 3 // 4)) is not None:
            result["constant_action"] = env_spec.action_labels[action]
            add_baseline("constant", action, start + budget)
        if errors := evaluator.errors:
            raise UsageError(errors[0])
    return {"baselines": {}, **result, "eval_steps": eval_steps + evaluator.step_count}


def check_rule(env_spec: EnvSpec, settings: Settings, rule: Rule | None) -> None:
    """Play one episode, so that a faulty rule is refused before training."""
    if rule:
        evaluate_baselines(env_spec, settings, rule, FinalEvaluation(settings.seed, 1, 0, 0, {}))
