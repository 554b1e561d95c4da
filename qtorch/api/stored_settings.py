"""Settings from a config file or a stored run. A file is only data: code that it names is never imported."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from qtorch.agents.registry import AGENTS, applies_to_agent
from qtorch.config.fields import CodeUse
from qtorch.config.schema import CODE_SETTINGS, EPSILON_SETTINGS, Overrides, Settings, apply_overrides
from qtorch.config.toml_file import read_config
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import load_env
from qtorch.envs.sources import is_map_file, refers_to_code
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import quote_argument
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import MDP, PathLike
from qtorch.storage.tensor_file import TensorFile
from qtorch.training.custom_code import EVALUATION_USES, TRAINING_USES, list_code_flags, require_named_code
from qtorch.types import EnvSpec

_ENVIRONMENT_SETTINGS = (
    "env_args",
    "map",
    "max_episode_steps",
    "wrappers",
    "observation_keys",
    "reset_options",
    "action_names",
    "max_states",
)


def is_same_env_name(name: Any, stored_name: str) -> bool:
    return isinstance(name, str) and Path(name).name.lower() == Path(stored_name).name.lower()


def format_code_flags(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> str:
    """Return the flags that a printed command needs to open a run with these settings."""
    return "".join(f" {quote_argument(word)}" for word in list_code_flags(values, uses))


def _merge(
    stored: dict[str, Any], overrides: Overrides, source: Path, directory: Path, uses: Collection[CodeUse]
) -> dict[str, Any]:
    env = stored.get("env", Settings.env)
    if "env" in overrides:
        is_unrelated = not is_same_env_name(overrides["env"], env) and not refers_to_code(env)
        if is_unrelated:
            stored = {name: value for name, value in stored.items() if name not in _ENVIRONMENT_SETTINGS}
    elif env == "<FiniteMDP>" and (directory / MDP).exists():
        file = TensorFile(directory / MDP)
        with file.report_corruption():
            stored = stored | {"env": FiniteMDP(**file.read_tensors())}
    require_named_code(stored, overrides, source, uses)
    return apply_overrides(stored, overrides)


def merge_config_file(config: PathLike | None, overrides: Overrides) -> dict[str, Any]:
    if config is None:
        return dict(overrides)
    path = Path(config).expanduser()
    stored, directory = read_config(path), path.resolve().parent
    env, agent = stored.get("env", Settings.env), overrides.get("agent")
    if "map" not in stored and is_map_file(env) and (directory / env).exists():
        stored["env"] = str(directory / env)
    superseded = set()
    if "episodes" in overrides and "steps" in stored:  # with the stored N, all episodes would end at once
        superseded |= {"num_envs"}
    if "alpha" in overrides:
        superseded |= {"alpha_visits", "centering"}
    if stored.get("exploration") == "count" and overrides.keys() & {*EPSILON_SETTINGS, "temperature"}:
        superseded |= {"exploration", "alpha_visits", "centering"}
    if agent in AGENTS and agent != stored.get("agent", agent):  # a step size suits only one agent
        superseded |= {
            name for name in stored if name.startswith("alpha") or not applies_to_agent(name, agent)
        }
    remaining = {name: value for name, value in stored.items() if name not in superseded}
    return _merge(remaining, overrides, path, directory, TRAINING_USES)


def load_stored_env(
    checkpoint: Checkpoint, overrides: Overrides, uses: Collection[CodeUse] = EVALUATION_USES
) -> tuple[EnvSpec, dict[str, Any]]:
    """Return the run's environment, or the one in `overrides` if it has the same spaces, and its settings.

    The spaces of a run on a log are the log's, which an `EnvAdapter` matches with the environment's.
    """
    stored, directory = checkpoint.overrides, checkpoint.directory
    if "env" not in stored | dict(overrides):
        raise UsageError(
            f"{directory} was trained on a log, so eval needs --env; `qtorch show` prints its estimate"
        )
    merged = _merge(stored, overrides, directory, directory, uses)
    env_spec = index_seen_states(load_env(merged), stored.get("max_states"))
    for name in () if checkpoint.is_from_log else ("observations", "actions"):
        if getattr(checkpoint, name) != getattr(env_spec, name):
            raise UsageError(
                f"wrong environment: this run was trained on {stored['env']}, and "
                f"{env_spec.name} has other {name}"
            )
    merged.setdefault("max_episode_steps", env_spec.time_limit)
    return env_spec, merged | {name: stored[name] for name in CODE_SETTINGS if name in stored}
