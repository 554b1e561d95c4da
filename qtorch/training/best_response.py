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
_MAX_TABLE_CELLS = 2**23
_GAME_COUNT = 500  # for each side, if the game has chance


def play_episode(env: gymnasium.Env, strategy: Any, seed: int | None) -> float:
    """Return the sum of the rewards. `strategy` takes an observation and its action mask."""
    (observation, info), total, done = env.reset(seed=seed), 0.0, False
    while not done:
        action = strategy(observation, info.get("action_mask"))
        observation, reward, terminated, truncated, info = env.step(action)
        total, done = total + float(reward), terminated or truncated
    return total


def _choose_settings(plan: Plan, training_steps: int) -> dict[str, Any]:
    settings, env_spec = plan.settings, plan.env_spec
    steps = max(_MIN_STEPS, min(training_steps, _SMALL_GAME_STEPS), training_steps // 10)
    overrides = {name: getattr(settings, name) for name in ("seed", "gamma")} | {"agent": "model"}
    overrides |= {"max_episode_steps": settings.horizon, "evals": 1, "eval_episodes": 1, "final_episodes": 1}
    if not env_spec.has_chance:  # the replies are fixed, so a table only has to find one winning sequence
        steps = min(steps, _MAX_DETERMINISTIC_STEPS)
        overrides["max_states"] = min(steps, _MAX_TABLE_CELLS // env_spec.actions.size)
    elif "bins" in settings.unused:
        overrides["agent"] = "mlp"
    return overrides | {"steps": steps}


def _play_best_response(plan: Plan, policy: Policy, side: int, overrides: dict[str, Any]) -> list[float]:
    """Return the returns of `policy`, on `side`, against an agent that was trained to beat it."""
    env_spec = add_opponent(plan.eval_env_spec, 1 - side, policy)
    with Trainer(create_plan(overrides, env_spec)) as trainer:
        trainer.run()
        response = trainer.create_policy()
    create_env, count = get_constructor(env_spec).factory, _GAME_COUNT if env_spec.has_chance else 1
    with isolate_global_generators(0), closing(create_env(plan.settings.horizon)) as env:
        return [-play_episode(env, response, derive_seed(plan.settings.seed, 11, x)) for x in range(count)]


def evaluate_best_response(plan: Plan, policy: Policy, training_steps: int) -> dict[str, Any]:
    """Return the entries of result.json."""
    overrides = _choose_settings(plan, training_steps)
    try:
        returns = {
            name: _play_best_response(plan, policy, side, overrides) for side, name in enumerate(SIDES)
        }
    except Exception as error:  # in the user's code; the finished training must still be saved
        return {"diagnosis": {"best-response": f"Training a best response failed: {error!r}"}}
    # Against any opponent, an optimal policy's two mean returns sum to at least 0.
    loss = 0 - fmean(map(fmean, returns.values()))
    standard_error = sum(pvariance(each) / len(each) for each in returns.values()) ** 0.5 / 2
    text = (
        f"Against a best response, the mean return over both sides is {-loss:.3g}; an optimal policy's is 0."
    )
    text += f" Raise {'--episodes' if plan.settings.episodes else '--steps'}."
    return {
        "versus_best_response": {
            side: {name: float(fraction) for name, fraction in count_outcomes(torch.tensor(each)).items()}
            for side, each in returns.items()
        },
        "best_response_steps": overrides["steps"],
        "exploitability": loss,
        "diagnosis": {"exploitable": text} if loss > 3 * standard_error else {},
    }
