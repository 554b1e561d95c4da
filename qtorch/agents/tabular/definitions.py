"""The defaults and validation of `table` and `model`."""

from dataclasses import replace
from typing import Any

import torch

from qtorch.agents.definition import AgentDefinition, estimate_steps, fit_env_count
from qtorch.agents.observed_bounds import fit_bounds, sample_observations
from qtorch.agents.tabular.dyna import MAX_LOG_CAPACITY
from qtorch.agents.tabular.model_based import ModelAgent
from qtorch.agents.tabular.q_table import build_tabular_q_function, choose_max_states, count_states
from qtorch.agents.tabular.rules import get_rule
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.config.schema import EPISODE_CAP, EPSILON_SETTINGS, Overrides, Settings
from qtorch.errors import UsageError
from qtorch.types import EnvRequest, EnvSpec

_MAX_DEFAULT_CPU_ENVS = 16
_MAX_DEFAULT_EAGER_ENVS = 1024
_MAX_FINE_TUNING_PLANNING_STEPS = 32
_MAX_MEASURED_AXES = 32  # more cannot have two bins each


def _choose_exploration(overrides: Overrides) -> str:
    if "exploration" in overrides:
        return overrides["exploration"]
    if "temperature" in overrides:
        return "boltzmann"
    on_policy = get_rule(overrides.get("rule", Settings.rule)).on_policy
    return "epsilon-greedy" if on_policy or overrides.keys() & EPSILON_SETTINGS else "count"


def _scale_budget(env_spec: EnvSpec, gymnasium_rule: tuple, tensor_rule: tuple) -> int:
    steps_per_pair, min_steps, max_steps = gymnasium_rule if env_spec.uses_gymnasium else tensor_rule
    state_count = (env_spec.observations.source or env_spec.observations).size or 1000
    return min(max(min_steps, steps_per_pair * state_count * env_spec.actions.size), max_steps)


def _get_shared_defaults(
    overrides: Overrides, env_spec: EnvSpec, steps: int, step_count: int
) -> dict[str, Any]:
    """The default N leaves each environment `step_count` steps: a small N learns more from each."""
    max_env_count = _MAX_DEFAULT_CPU_ENVS if overrides.get("device", "cpu") == "cpu" else 16_384
    if is_eager := overrides.get("backend") == "eager":  # a vector step costs the same for any small N
        step_count, max_env_count = step_count // 4, max(max_env_count, _MAX_DEFAULT_EAGER_ENVS)
    # Values propagate one state per vector step, so a longer path needs more sequential steps.
    step_count = max(step_count, 100 * env_spec.distance)
    env_count = fit_env_count(steps, step_count, env_spec.max_default_env_count or max_env_count)
    defaults = {
        "steps": steps,
        "num_envs": overrides.get("num_envs", env_count),
        "exploration": _choose_exploration(overrides),
    }
    if env_spec.uses_gymnasium and not overrides.keys() & {"bins", "bounds"}:
        space = env_spec.observations.source or env_spec.observations
        defaults["max_states"] = choose_max_states(space, env_spec.actions.size)
    if is_eager:  # an evaluation may take `horizon` vector steps
        horizon = overrides.get("max_episode_steps") or EPISODE_CAP
        defaults["evals"] = min(max(1, steps // defaults["num_envs"] // (2 * horizon)), Settings.evals)
    return defaults


def _get_table_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    default_steps = _scale_budget(env_spec, (100, 300_000, 1_000_000), (2000, 1_000_000, 50_000_000))
    steps = estimate_steps(overrides, default_steps)
    defaults = _get_shared_defaults(overrides, env_spec, steps, 10_000) | {"epsilon_fraction": 0.8}
    if "init" in overrides:  # a change must reach every state that leads to it, within a short budget too
        defaults["planning_steps"] = min(default_steps // steps, _MAX_FINE_TUNING_PLANNING_STEPS)
    if defaults["exploration"] == "count":
        defaults |= {"alpha": 0.1, "alpha_end": float(f"{min(0.0003, 300 / steps):.2g}"), "epsilon_end": 0.2}
        adaptive = {"alpha_visits": 200.0, "centering": not env_spec.is_game}
        return defaults if "alpha" in overrides else defaults | adaptive
    # A shorter run needs a larger final step size.
    alpha_end = float(f"{min(max(1000 / steps, 0.0002), 0.05):.2g}")
    return defaults | {"alpha": 0.5, "alpha_end": alpha_end, "epsilon_end": 0.1}


def _get_model_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    default_steps = _scale_budget(env_spec, (100, 50_000, 200_000), (500, 200_000, 10_000_000))
    defaults = _get_shared_defaults(overrides, env_spec, estimate_steps(overrides, default_steps), 25_000)
    vector_step_count = defaults["steps"] // defaults["num_envs"]
    return defaults | {
        # An opponent can choose any move, so in a game no pair is safe to leave untried.
        "epsilon_end": 1.0 if env_spec.is_game and defaults["exploration"] == "count" else 0.2,
        "epsilon_fraction": 0.6,
        "plan_every": max(1, min(vector_step_count // 20, max(20, vector_step_count // 500))),
        "sweeps": 20,
    }


def _measure_bounds(settings: Settings, env_spec: EnvSpec) -> dict[str, Any]:
    """The declared bounds of the built-in tensor environments are tight already."""
    space = env_spec.observations
    axes = [axis for axis, level_count in enumerate(space.levels) if not level_count]
    is_built_in = not (env_spec.uses_gymnasium or env_spec.is_batched)
    if settings.bounds or settings.max_states or is_built_in or not 0 < len(axes) <= _MAX_MEASURED_AXES:
        return {}
    step_count = min(max(128, (settings.steps or 10**6) // 20), 2048)
    env_count, device = min(settings.num_envs, 8), torch.device("cpu")
    request = EnvRequest(1, env_count, settings.max_episode_steps, 0, device, settings.workers)
    samples = sample_observations(env_spec, request, step_count)
    return {"bounds": tuple(fit_bounds(samples[:, i], space.low[i], space.high[i]) for i in axes)}


def _validate(settings: Settings, env_spec: EnvSpec) -> None:
    if settings.max_states and (settings.bins or settings.bounds):
        raise UsageError("--max-states gives each observation its own row; drop --bins and --bounds")
    if (settings.bins or settings.bounds) and all(env_spec.observations.discrete):
        raise UsageError(f"--bins and --bounds are for continuous observations, and {env_spec.name} has none")
    if settings.centering and env_spec.is_game:
        raise UsageError("--centering would shift the values of both players of a game; use --no-centering")
    if settings.temperature is not None and settings.exploration != "boltzmann":
        raise UsageError(f"--temperature is for --exploration boltzmann, not {settings.exploration}")


def _validate_model(settings: Settings, env_spec: EnvSpec) -> None:
    _validate(settings, env_spec)
    steps = settings.steps or (settings.episodes or 0) * settings.horizon
    vector_step_count = -(-steps // settings.num_envs)
    if vector_step_count < settings.plan_every:
        raise UsageError(
            f"each environment would take fewer steps ({vector_step_count}) than --plan-every, so nothing "
            "would be learned before the end; raise the budget, or lower --num-envs or --plan-every"
        )


def _get_stack_size(settings: Settings, env_spec: EnvSpec) -> int:
    cell_count = count_states(env_spec.observations, settings) * env_spec.actions.size
    cell_count += MAX_LOG_CAPACITY * (settings.planning_steps > 0)
    return max(1, min(2**14 // settings.num_envs, 2**24 // cell_count))


TABLE = AgentDefinition(
    "table",
    ("step size", "table and model", "table"),
    TableAgent,
    build_tabular_q_function,
    _get_table_defaults,
    _get_stack_size,
    _validate,
    _measure_bounds,
)
MODEL = replace(
    TABLE,
    name="model",
    setting_groups=("table and model", "model"),
    build=ModelAgent,
    get_defaults=_get_model_defaults,
    validate=_validate_model,
)
