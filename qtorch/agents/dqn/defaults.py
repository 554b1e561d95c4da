"""The defaults and validation of `mlp`. They vary continuously with the budget and the size of the spaces."""

import math
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from qtorch.agents.definition import AgentDefinition, estimate_steps
from qtorch.agents.dqn.agent import DqnAgent
from qtorch.agents.dqn.layers import choose_channels
from qtorch.agents.dqn.networks import build_q_function
from qtorch.agents.dqn.replay import count_observation_bytes
from qtorch.config import limits
from qtorch.config.schema import EPSILON_SETTINGS, Overrides, Settings, format_flag
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.exploration import select_greedy_action
from qtorch.spaces.observations import detect_images
from qtorch.types import EnvRequest, EnvSpec

_MIN_REPLAY_SIZE, _MAX_REPLAY_SIZE = 25_000, 500_000
_MAX_REPLAY_BYTES = 2**30  # for each learner
# Up to the first size, a batch can cover all states, and the network evaluates each of them only once.
_TABLE_LIKE_SIZES = (1024, 8192)
_MAX_TENSOR_ENVS = 512
_MAX_UPDATE_FACTOR = 3000
_ROUND_COLUMNS = 2048  # of observations, summed over the updates of a round
_EXPLORATION_UPDATES = 2500  # while ε falls
_FINE_TUNING_ALPHA_FRACTION = 0.1  # larger steps fit the noise of a short run's few samples
_RANDOM_MOVES_PER_GAME = 4.5
_MAX_STATES_PER_STEP = 10  # a game reaches only a small part of its observation space
_ARCHITECTURE_SETTINGS = {"hidden", "channels", "kernel_sizes", "quantiles", "architecture"}
_EXPLORATION_SETTINGS = {*EPSILON_SETTINGS, "exploration", "hold", "explore_rewards"}
_COUNT_DEFAULTS = {"exploration": "count", "epsilon_end": 0.2, "epsilon_fraction": 0.6, "explore_rewards": 0}
_IMAGE_DEFAULTS = {"hidden": (128,), "batch_size": 64, "alpha": 0.002, "epsilon_end": 0.01, "max_regret": 0.5}


def _choose_env_count(steps: int, env_spec: EnvSpec) -> int:
    """One update follows each vector step. Their number is √(k·steps), for a k that grows with the spaces."""
    observations, gap_count = env_spec.observations, max(env_spec.actions.size - 1, 1)
    size = min(observations.size / 3, 64) or 10 * len(observations.low) * gap_count**3
    if env_spec.uses_gymnasium:  # samples are costly, so updates replace them
        update_count = math.sqrt(min(size + 2000, _MAX_UPDATE_FACTOR) * steps)
    else:  # a small budget keeps the updates of a medium one
        update_count = math.sqrt(min(size * max(steps, 160_000), _MAX_UPDATE_FACTOR * steps))
    count = max(1, min(round(steps / update_count), env_spec.max_default_env_count or _MAX_TENSOR_ENVS))
    return next((each for each in range(count, count * 4 // 5, -1) if steps % each == 0), count)


def _interpolate(update_count: float, *values: float) -> float:
    """`values` apply at 3,000 updates or fewer, at 6,000, and at 10,000 or more."""
    return float(np.interp(update_count, (3000, 6000, 10_000), values))


def _get_table_likeness(overrides: Overrides, env_spec: EnvSpec) -> float:
    """Return 1 for a space so small that the network can act as a table, and 0 where it must generalize."""
    size = (env_spec.observations.size if "network" not in overrides else 0) or math.inf
    return float(np.interp(np.log(size), np.log(_TABLE_LIKE_SIZES), (1, 0)))


@lru_cache(maxsize=1)  # a sweep plans every configuration
def _is_reward_sparse(env_spec: EnvSpec, time_limit: int | None, step_count: int) -> bool:
    """Return whether random actions find steps that cost and steps that are free, but none that pays.

    The greedy policy then learns to do nothing, and the costs end the random play of `--explore-rewards`.
    """
    generator, has_cost, has_free_step = torch.Generator().manual_seed(0), False, False
    with closing(env_spec.build(EnvRequest(1, 1, time_limit, 0, torch.device("cpu")))) as env:
        buffers = env.buffers
        for preferences in torch.rand(step_count, 1, 1, buffers.action_count, generator=generator):
            buffers.action.copy_(select_greedy_action(preferences, buffers.get_mask(None)))
            env.step_on_host()
            if (reward := buffers.reward.item()) > 0 or env.errors:
                return False
            has_free_step |= reward == 0 and not buffers.done.item()
            has_cost |= reward < 0
    return has_cost and has_free_step


def _needs_count_exploration(overrides: Overrides, env_spec: EnvSpec, step_count: int) -> bool:
    """A built-in environment is not sampled, and a source or a log already shows where the rewards are."""
    if overrides.keys() & {*_EXPLORATION_SETTINGS, "init", "demonstrations", "data"}:
        return overrides.get("exploration") == "count"
    is_sampled = (env_spec.uses_gymnasium or env_spec.is_batched) and not env_spec.is_game
    time_limit = overrides.get("max_episode_steps", env_spec.time_limit)
    return is_sampled and _is_reward_sparse(env_spec.without_memory or env_spec, time_limit, step_count)


def _get_network_defaults(overrides: Overrides, env_spec: EnvSpec, update_count: float) -> dict[str, Any]:
    images = detect_images(env_spec.observations)
    if "network" in overrides:
        for name in sorted(overrides.keys() & {*_ARCHITECTURE_SETTINGS, "input_decay"}):
            raise UsageError(f"{format_flag(name)} describes the built-in network; omit it with --network")
        return {"hidden": None, "input_decay": None, "alpha": 0.001 if images else 0.003}
    defaults = {"quantiles": 32} if overrides.get("loss") == "quantile" else {}
    if images and ("channels" in overrides or "hidden" not in overrides):
        channels = min(map(choose_channels, images), key=len)
        return defaults | _IMAGE_DEFAULTS | {"channels": channels, "input_decay": None}
    width = 16 * round(_interpolate(update_count, 64, 64, 128) / 16)
    alpha = round(_interpolate(update_count, 0.003, 0.003, 0.002), 4)
    return defaults | {"hidden": (width, width), "alpha": alpha}


def _get_return_defaults(overrides: Overrides, env_spec: EnvSpec, update_count: float) -> dict[str, Any]:
    """With few updates, each must propagate values further. With many, old policies' data limits them."""
    if "n_step" in overrides or "init" in overrides:  # a source's values have already propagated
        return {}
    if env_spec.is_game:
        return {"n_step": min(max(round(env_spec.game_length / 7), 1), 10)}
    exponent = 1 - _get_table_likeness(overrides, env_spec)  # a table's values propagate fast enough
    if "episodes" in overrides:  # the budget has no known length in steps
        return {"n_step": round(3**exponent)}
    n_step = round(min(_interpolate(update_count, 20, 20, 10), max(update_count / 2, 10)) ** exponent)
    if n_step == 1 or detect_images(env_spec.observations):  # which keep gaining from long returns
        return {"n_step": n_step}
    steady_n_step = 1 if "n_step_end" in overrides else round(_interpolate(update_count, 20, 10, 4))
    return {"n_step": n_step, "n_step_end": 1, "steady_n_step": steady_n_step}


def _get_game_defaults(defaults: dict[str, Any], game_length: float) -> dict[str, Any]:
    """An opponent seeks out the worst value, so a game needs more exploration and less noisy updates."""
    changes = {
        "next_value": "double",  # a cap is pessimistic for one player, and so optimistic for the other
        "epsilon_end": round(min(_RANDOM_MOVES_PER_GAME / game_length, 0.6), 3),
        "hold": 1,
        "input_decay": None,
        "batch_size": max(defaults["batch_size"], 256),
    }
    if channels := defaults.get("channels"):
        changes |= {"channels": (32, *channels[1:]), "updates_per_step": 0.5}
    return changes | ({"alpha": 0.004} if defaults["hidden"] else {})


def _get_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    observations = env_spec.observations
    steps = estimate_steps(overrides, 100_000 if env_spec.uses_gymnasium and observations.finite else 256_000)
    env_count = overrides.get(
        "num_envs", 1 if "episodes" in overrides else _choose_env_count(steps, env_spec)
    )
    update_count = steps / env_count * overrides.get("updates_per_step", 1)
    # A table needs neither a wide network nor a short replay, and a cap would only bias its values.
    table_likeness = _get_table_likeness(overrides, env_spec)
    # Either decay would erase a state's own weights between its visits.
    decay = 0 if observations.finite and len(observations.low) == 1 else 1 - table_likeness
    # Many inputs give many ways to memorize noise. Of a few, most are useful, and competition only hurts.
    input_decay = decay * float(np.interp(len(observations.low), (10, 20), (0, 0.05)))
    replay_fraction = max(_interpolate(update_count, 1, 1, 0.5), table_likeness)
    replay_size = max(round(steps * replay_fraction), min(steps, _MIN_REPLAY_SIZE))
    max_replay_size = min(_MAX_REPLAY_SIZE, _MAX_REPLAY_BYTES // count_observation_bytes(observations))
    # A round shares the overhead of sampling, which matters only for small batches on the CPU.
    is_graphed = overrides.get("device", "cpu") != "cpu"
    round_size = 1 if is_graphed else min(max(_ROUND_COLUMNS // len(observations.low), 1), 8)
    defaults: dict[str, Any] = {
        "steps": steps,
        "num_envs": env_count,
        "replay_size": min(max_replay_size, 100_000 if "episodes" in overrides else replay_size),
        "warmup": max(100, min(1000, steps // 10)),
        "batch_size": round(128 * 8**table_likeness),
        "next_value": "double" if table_likeness > 0.5 else "capped",
        "alpha_end": 0.0,
        "weight_decay": round(0.15 * decay, 3),
        "input_decay": None if overrides.get("architecture") == "plain" else round(input_decay, 3),
        "max_regret": round(_interpolate(update_count, 10, 1, 1), 2),
        "epsilon_end": round(_interpolate(update_count, 0.05, 0.05, 0.03), 3),
        "epsilon_fraction": round(min(max(_EXPLORATION_UPDATES / update_count, 0.15), 0.4), 3),
        "explore_rewards": 0 if overrides.keys() & EPSILON_SETTINGS else 40,
        "round_size": round_size,
        "evals": 10,
    }
    defaults |= _get_return_defaults(overrides, env_spec, update_count)
    defaults |= _get_network_defaults(overrides, env_spec, update_count * (1 - table_likeness))
    if _needs_count_exploration(overrides, env_spec, defaults["warmup"]):
        defaults |= _COUNT_DEFAULTS
    if env_spec.is_game:
        defaults |= _get_game_defaults(defaults, env_spec.game_length)
        is_coverable = 0 < observations.size <= _MAX_STATES_PER_STEP * steps
        default = "epsilon-greedy" if overrides.keys() & _EXPLORATION_SETTINGS else "count"
        if is_coverable and overrides.get("exploration", default) == "count":
            defaults |= _COUNT_DEFAULTS | {"epsilon_end": 0.9}  # try every move, as `model` does
        defaults |= {} if "episodes" in overrides else {"replay_size": min(steps, max_replay_size)}
    if "init" in overrides:
        alpha = _FINE_TUNING_ALPHA_FRACTION * defaults["alpha"]
        defaults |= {"alpha": alpha, "explore_rewards": 0, "warmup": max(100, steps * 3 // 100)}
        defaults["input_decay"] = None  # a short run's few samples would erase what the source learned
    if row_count := overrides.get("demonstration_rows"):
        # A few rows are repeated, so that they remain a large part of the replay while ε falls.
        count = overrides.get("demonstration_steps", max(row_count, steps // 5))
        replay_size = min(defaults["replay_size"] + count, max_replay_size)
        defaults |= {"demonstration_steps": count, "replay_size": replay_size}
    return defaults


def _validate(settings: Settings, env_spec: EnvSpec) -> None:
    max_steps = settings.steps or (settings.episodes or 0) * settings.horizon
    width = len(env_spec.observations.low) + sum(settings.hidden or ()) + 4 * settings.n_step
    width += (settings.quantiles or 1) * (env_spec.actions.size + (settings.quantiles or 0))
    value_count = settings.seeds * max(settings.batch_size, settings.num_envs) * width
    advice = "lower --batch-size, --num-envs, --hidden or --seeds"
    require_at_most("the numbers in one update", value_count, limits.NETWORK_ACTIVATIONS, advice)
    if settings.exploration == "boltzmann":
        raise UsageError("--exploration boltzmann is for --agent table or model; use count or epsilon-greedy")
    if settings.quantiles and settings.loss in ("squared", "huber"):
        raise UsageError(f"--loss {settings.loss} learns only the mean; for --quantiles, use quantile")
    if settings.kernel_sizes and len(settings.kernel_sizes) != len(settings.channels or ()):
        raise UsageError("--kernel-sizes needs one size for each entry of --channels")
    if max_steps <= settings.warmup:
        raise UsageError(
            f"the budget ends within the warm-up of {settings.warmup} steps, "
            "so the network would never be updated; raise the budget or lower --warmup"
        )
    if settings.n_step_end is not None and (settings.n_step_end > settings.n_step or settings.steps is None):
        raise UsageError(
            f"--n-step-end needs a budget in --steps, and must be at most --n-step ({settings.n_step})"
        )
    if (vector_step_count := -(-max_steps // settings.num_envs)) < settings.n_step:
        raise UsageError(
            f"each environment would take fewer steps ({vector_step_count}) than --n-step, so nothing "
            "would be learned; raise the budget, or lower --num-envs or --n-step"
        )


MLP = AgentDefinition(
    "mlp",
    ("step size", "mlp"),
    DqnAgent,
    build_q_function,
    _get_defaults,
    get_stack_size=lambda settings, env_spec: 8,
    validate=_validate,
)
