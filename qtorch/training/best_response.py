"""How exploitable a game's policy is: another agent learns to beat it, from each side."""

from contextlib import closing
from statistics import fmean, pvariance
from typing import Any

import gymnasium
import torch

from qtorch.envs.gymnasium_env import add_opponent, get_constructor, isolate_global_generators
from qtorch.evaluation.rollouts import SIDES, count_outcomes
from qtorch.inference.policy import Policy
from qtorch.kernels.random import derive_seed
from qtorch.training.plan import Plan, create_plan
from qtorch.training.trainer import Trainer

_MIN_STEPS, _SMALL_GAME_STEPS, _MAX_DETERMINISTIC_STEPS = 200, 5000, 20_000  # for each side
_GAME_COUNT = 500  # for each side, if the game has chance


def play_episode(env: gymnasium.Env, strategy: Any, seed: int | None) -> float:
    """Return the sum of the rewards. `strategy` takes an observation and its action mask."""
    (observation, info), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        observation, reward, terminated, truncated, info = env.step(
            strategy(observation, info.get("action_mask"))
        )
        total, done = total + float(reward), terminated or truncated
    return total


def _play_best_response(plan: Plan, policy: Policy, side: int, overrides: dict[str, Any]) -> list[float]:
    """Return the returns of `policy`, on `side`, against an agent that was trained to beat it."""
    env_spec = add_opponent(plan.env_spec, 1 - side, policy)
    with Trainer(create_plan(overrides, env_spec)) as trainer:
        trainer.run()
        response = trainer.create_policy()
    with (
        isolate_global_generators(0),
        closing(get_constructor(env_spec).factory(plan.settings.horizon)) as env,
    ):
        seeds = [derive_seed(plan.settings.seed, 11, index) for index in range(_GAME_COUNT)]
        return [-play_episode(env, response, seed) for seed in seeds[: None if env_spec.has_chance else 1]]


def evaluate_best_response(plan: Plan, policy: Policy, training_steps: int) -> dict[str, Any]:
    """Return the entries of result.json."""
    settings, has_chance = plan.settings, plan.env_spec.has_chance
    steps = max(_MIN_STEPS, min(training_steps, _SMALL_GAME_STEPS), training_steps // 10)
    overrides: dict[str, Any] = {"agent": "model", "steps": steps, "seed": settings.seed, "final_episodes": 1}
    overrides |= {
        "gamma": settings.gamma,
        "max_episode_steps": settings.horizon,
        "evals": 1,
        "eval_episodes": 1,
    }
    if not has_chance:  # the replies are fixed, so one winning sequence is enough, and a table finds it
        overrides |= dict.fromkeys(("steps", "max_states"), min(steps, _MAX_DETERMINISTIC_STEPS))
    elif "bins" in settings.unused:
        overrides["agent"] = "mlp"
    returns = [_play_best_response(plan, policy, side, overrides) for side in (0, 1)]
    # Against any opponent, an optimal policy's two mean returns sum to at least 0.
    loss = 0 - fmean(map(fmean, returns))
    standard_error = sum(pvariance(each) / len(each) for each in returns) ** 0.5 / 2
    text = (
        f"Against a best response, the mean return over both sides is {-loss:.3g}, and an optimal "
        f"policy's is 0. Raise {'--episodes' if settings.episodes else '--steps'}."
    )
    outcomes = [count_outcomes(torch.tensor(each)) for each in returns]
    return {
        "versus_best_response": {
            side: {name: float(fraction) for name, fraction in each.items()}
            for side, each in zip(SIDES, outcomes, strict=True)
        },
        "best_response_steps": overrides["steps"],
        "exploitability": loss,
        "diagnosis": {"exploitable": text} if loss > 3 * standard_error else {},
    }
