"""The defaults and validation of `mlp`. They depend only on the spaces, the budget and the backend."""

import math
from typing import Any, NamedTuple

from qtorch.agents.deep.dqn import DqnAgent
from qtorch.agents.deep.q_function import build_q_function
from qtorch.agents.deep.replay_buffer import count_transition_bytes
from qtorch.agents.definition import AgentDefinition
from qtorch.config.defaults import MAX_DEFAULT_GYMNASIUM_ENVS, estimate_steps, fit_env_count
from qtorch.config.network_settings import NetworkSettings
from qtorch.config.schema import EPSILON_SETTINGS, Overrides, Settings, StepSizeSettings, format_flag
from qtorch.errors import UsageError
from qtorch.networks.cnn import choose_channels
from qtorch.networks.preprocessing import detect_image
from qtorch.types import EnvSpec

_MIN_REPLAY_SIZE = 25_000
_MAX_REPLAY_SIZE = 500_000
_MAX_REPLAY_BYTES = 2**29  # for each learner
_MAX_TABULATED_STATES = 1024  # up to this many, the learner evaluates each state once for a whole batch
_MAX_TENSOR_ENVS = 512
_MIN_EXPLORATION_UPDATES = 2500  # while ε falls
_MIN_GYMNASIUM_UPDATES = 6000
_LONG_BUDGET = 100_000  # from this many steps, half as many updates for each sample suffice
_MIN_SHORT_RETURN_UPDATES = 5000  # with fewer on a tensor environment, n is 20 instead of 10
_MIN_MANY_UPDATES = 12_500  # for _MANY_UPDATES, above _SMALL_TENSOR_BUDGET
_MAX_SIMPLE_SIZE = 8  # columns × actions; with more, cheap samples do not replace updates
_SMALL_TENSOR_BUDGET = 100_000  # up to this many steps, the samples are scarce even if they are cheap


class _Regime(NamedTuple):
    """The settings that follow from how many updates a run can afford."""

    hidden: tuple[int, ...]
    alpha: float
    n_step_end: int | None
    max_regret: float | None
    replay_fraction: float  # of the budget


# With enough updates to propagate values in short steps, the bias of old policies' data is what limits them.
_MANY_UPDATES = _Regime((128, 128), 0.002, n_step_end=1, max_regret=1.0, replay_fraction=0.5)
_FEW_UPDATES = _Regime((64, 64), 0.003, n_step_end=None, max_regret=None, replay_fraction=1)
_IMAGE_DEFAULTS = {"hidden": (128,), "batch_size": 64, "alpha": 0.002, "epsilon_end": 0.01, "max_regret": 0.5}


def _choose_budget(env_spec: EnvSpec) -> int:
    if env_spec.uses_gymnasium:
        return 100_000 if env_spec.observations.finite else 256_000
    return 256_000 if env_spec.observations.finite else _SMALL_TENSOR_BUDGET


def _choose_sampling(steps: int, env_spec: EnvSpec) -> tuple[int, _Regime]:
    """Return N and the regime. One update follows each vector step, so scarce samples get a small N."""
    if env_spec.uses_gymnasium:
        long_budget = _LONG_BUDGET * (2 if env_spec.observations.finite else 1)  # states share no updates
        max_env_count = MAX_DEFAULT_GYMNASIUM_ENVS // (1 if steps >= long_budget else 2)
        return fit_env_count(steps, _MIN_GYMNASIUM_UPDATES, max_env_count), _MANY_UPDATES
    if state_count := env_spec.observations.size:  # more states take more updates to tell apart
        update_count = max(1000, round(math.sqrt(max(steps, 100_000) * min(state_count / 3, 64))))
        return fit_env_count(steps, min(update_count, steps // 8 + 1), _MAX_TENSOR_ENVS), _FEW_UPDATES
    if steps <= _SMALL_TENSOR_BUDGET:
        return fit_env_count(steps, 1, 8 if steps >= _LONG_BUDGET else 4), _MANY_UPDATES
    update_count = min(steps // 50, 25_000)
    is_simple = len(env_spec.observations.low) * env_spec.actions.size <= _MAX_SIMPLE_SIZE
    if is_simple and update_count < _MIN_MANY_UPDATES:
        return fit_env_count(steps, update_count, _MAX_TENSOR_ENVS), _FEW_UPDATES
    return fit_env_count(steps, max(update_count, _MIN_MANY_UPDATES), _MAX_TENSOR_ENVS), _MANY_UPDATES


def _get_return_defaults(
    overrides: Overrides, env_spec: EnvSpec, regime: _Regime, update_count: int
) -> dict[str, Any]:
    """Over a few states one-step targets propagate quickly, and n-step returns would only bias them."""
    if "n_step" in overrides or 0 < env_spec.observations.size <= _MAX_TABULATED_STATES:
        return {}
    if "episodes" in overrides:  # the budget has no known length in steps
        return {"n_step": 3}
    if regime is _FEW_UPDATES and update_count < _MIN_SHORT_RETURN_UPDATES:
        return {"n_step": 20}  # each update must propagate values further
    is_image = detect_image(env_spec.observations) is not None  # it keeps gaining from long returns
    return {"n_step": 10, "n_step_end": None if is_image else regime.n_step_end}


def _get_network_defaults(overrides: Overrides, env_spec: EnvSpec, regime: _Regime) -> dict[str, Any]:
    image = detect_image(env_spec.observations)
    if "network" in overrides:
        for name in sorted(overrides.keys() & {"hidden", "channels"}):
            raise UsageError(f"{format_flag(name)} describes the built-in network; omit it with --network")
        return {"hidden": None, "alpha": 0.003 if image is None else 0.001}
    if image is not None and ("channels" in overrides or "hidden" not in overrides):
        return {"channels": choose_channels(image)} | _IMAGE_DEFAULTS
    return {"hidden": regime.hidden, "alpha": regime.alpha}


def _get_defaults(overrides: Overrides, env_spec: EnvSpec) -> dict[str, Any]:
    observations = env_spec.observations
    steps = estimate_steps(overrides, _choose_budget(env_spec))
    env_count, regime = _choose_sampling(steps, env_spec)
    is_tabulated = 0 < observations.size <= _MAX_TABULATED_STATES and "network" not in overrides
    # Weight decay would erase a state's own weights between its visits.
    has_state_weights = is_tabulated or (observations.finite and len(observations.low) == 1)
    max_replay_size = _MAX_REPLAY_BYTES // count_transition_bytes(observations, env_spec.actions.size)
    replay_size = min(
        steps, max(round(steps * (1 if is_tabulated else regime.replay_fraction)), _MIN_REPLAY_SIZE)
    )
    defaults = {
        "steps": steps,
        "num_envs": env_count,
        "replay_size": min(
            _MAX_REPLAY_SIZE, max_replay_size, 100_000 if "episodes" in overrides else replay_size
        ),
        "warmup": max(100, min(1000, steps // 10)),
        "batch_size": 1024 if is_tabulated else 128,
        "alpha_end": 0.0,
        "weight_decay": 0.0 if has_state_weights else 0.15,
        "max_regret": regime.max_regret,
        "epsilon_end": 0.03 if regime is _MANY_UPDATES else 0.05,
        "epsilon_fraction": round(min(max(_MIN_EXPLORATION_UPDATES * env_count / steps, 0.15), 0.4), 3),
        "explore_rewards": 0 if overrides.keys() & EPSILON_SETTINGS else 40,
        "evals": 10,
    }
    defaults |= _get_return_defaults(overrides, env_spec, regime, steps // env_count)
    return defaults | _get_network_defaults(overrides, env_spec, regime)


def _validate(settings: Settings, env_spec: EnvSpec) -> None:
    max_steps = settings.steps or (settings.episodes or 0) * settings.horizon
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
    (StepSizeSettings, NetworkSettings),
    DqnAgent,
    build_q_function,
    _get_defaults,
    get_stack_size=lambda settings, env_spec: 8,
    validate=_validate,
)
