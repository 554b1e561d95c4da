"""Settings from a config file or a stored run. A file is only data: code that it names is never imported."""

from pathlib import Path
from typing import Any

from qtorch.agents.registry import AGENTS, applies_to_agent
from qtorch.config.parsing import is_object_name
from qtorch.config.schema import EPSILON_SETTINGS, Overrides, Settings, apply_overrides, format_flag
from qtorch.config.toml_file import read_config
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import load_env
from qtorch.envs.sources import is_map_file, refers_to_code
from qtorch.errors import UntrustedCodeError, UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import quote_argument
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import MDP, PathLike
from qtorch.storage.tensor_file import TensorFile
from qtorch.types import EnvSpec

_ENVIRONMENT_SETTINGS = (
    "env_args",
    "map",
    "max_episode_steps",
    "wrappers",
    "observation_keys",
    "reset_options",
    "max_states",
)


def is_same_env_name(given: Any, stored: str) -> bool:
    return isinstance(given, str) and Path(given).name.lower() == Path(stored).name.lower()


def find_code_settings(values: Overrides) -> dict[str, tuple[str, ...]]:
    """Return the stored settings that name code, each with its values."""
    env, network = values.get("env"), values.get("network")
    found = {
        "env": (env,) if isinstance(env, str) and refers_to_code(env) and not values.get("map") else (),
        "wrappers": tuple(values.get("wrappers") or ()),
        "network": (network,) if network else (),
    }
    return {name: items for name, items in found.items() if items}


def _list_flags(code_settings: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    pairs = [(format_flag(name), item) for name, items in code_settings.items() for item in items]
    return tuple(word for flag, item in pairs if not is_object_name(item) for word in (flag, item))


def format_code_flags(values: Overrides) -> str:
    """Return the flags that a printed command needs to open a run with these settings."""
    return "".join(f" {quote_argument(word)}" for word in _list_flags(find_code_settings(values)))


def require_named_code(stored: Overrides, overrides: Overrides, source: object) -> None:
    if missing := {
        name: items for name, items in find_code_settings(stored).items() if name not in overrides
    }:
        names = ", ".join(str(item) for items in missing.values() for item in items)
        flags = " and ".join(map(format_flag, missing))
        has_objects = any(is_object_name(item) for items in missing.values() for item in items)
        keywords = f" (in Python, {' and '.join(f'{name}=' for name in missing)})" * has_objects
        raise UntrustedCodeError(
            f"{source} names custom code ({names}), which qtorch imports only "
            f"if you name it; give {flags} again{keywords}",
            () if has_objects else _list_flags(missing),
        )


def _merge(stored: dict[str, Any], overrides: Overrides, source: Path, directory: Path) -> dict[str, Any]:
    env = stored.get("env", Settings.env)
    if "env" in overrides:
        if not is_same_env_name(overrides["env"], env) and not refers_to_code(
            env
        ):  # an unrelated environment
            stored = {name: value for name, value in stored.items() if name not in _ENVIRONMENT_SETTINGS}
    elif env == "<FiniteMDP>" and (directory / MDP).exists():
        file = TensorFile(directory / MDP)
        with file.report_corruption():
            stored = stored | {"env": FiniteMDP(**file.read_tensors())}
    require_named_code(stored, overrides, source)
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
    return _merge(
        {name: value for name, value in stored.items() if name not in superseded}, overrides, path, directory
    )


def merge_stored_settings(checkpoint: Checkpoint, overrides: Overrides) -> dict[str, Any]:
    return _merge(checkpoint.overrides, overrides, checkpoint.directory, checkpoint.directory)


def load_stored_env(checkpoint: Checkpoint, overrides: Overrides) -> tuple[EnvSpec, dict[str, Any]]:
    """Return the run's environment, or the one in `overrides` if it has the same spaces, and its settings."""
    stored = checkpoint.overrides
    merged = merge_stored_settings(checkpoint, overrides)
    env_spec = index_seen_states(load_env(merged), stored.get("max_states"))
    for name, stored_space, space in (
        ("observations", checkpoint.observations, env_spec.observations),
        ("actions", checkpoint.actions, env_spec.actions),
    ):
        if stored_space != space:
            raise UsageError(
                f"wrong environment: this run was trained on {stored['env']}, and "
                f"{env_spec.name} has other {name}"
            )
    merged.setdefault("max_episode_steps", env_spec.time_limit)
    return env_spec, merged | {
        name: stored[name] for name in ("env", "agent", "network", "wrappers") if name in stored
    }
