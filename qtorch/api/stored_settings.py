"""Settings from a config file or a stored run, and what `--resume` may change.

A file is only data: code that it names is never imported.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtorch.agents.registry import AGENTS, applies_to_agent, get_agent_definition
from qtorch.config.parsing import CodeUse, is_serializable
from qtorch.config.schema import (
    CODE_SETTINGS,
    EPSILON_SETTINGS,
    FIELDS,
    Overrides,
    Settings,
    apply_overrides,
    format_flag,
)
from qtorch.config.toml_file import read_config
from qtorch.envs.fingerprint import is_same_fingerprint
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import is_map_file, load_env, refers_to_code
from qtorch.envs.memory import add_memory
from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import require_device
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import quote_argument
from qtorch.storage.checkpoint import Checkpoint, RunWriter, TensorFile
from qtorch.storage.run_directory import CONFIG, EXTENSION, MDP, RESULT, PathLike
from qtorch.training.custom_code import (
    EVALUATION_USES,
    TRAINING_USES,
    find_code_settings,
    list_code_flags,
    load_code,
    require_named_code,
)
from qtorch.training.plan import Plan, validate_plan
from qtorch.types import EnvSpec

ENVIRONMENT_SETTINGS = {name for name, info in FIELDS.items() if info.requires == "env"} - {"final_episodes"}
ENVIRONMENT_SETTINGS |= {"max_episode_steps"}
_CHANGEABLE = {"steps", "episodes", "device", "backend", "compile", "threads", "workers"}
_CHANGEABLE |= {"logs", "evals", "eval_episodes", "final_episodes", "baseline"}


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
            stored = {
                name: value
                for name, value in stored.items()
                if name not in {*ENVIRONMENT_SETTINGS, "max_states"}
            }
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
    env_spec = add_memory(env_spec) if stored.get("memory") else env_spec
    for name in () if checkpoint.is_from_log else ("observations", "actions"):
        if getattr(checkpoint, name) != getattr(env_spec, name):
            raise UsageError(
                f"wrong environment: this run was trained on {stored['env']}, and "
                f"{env_spec.name} has other {name}"
            )
    merged.setdefault("max_episode_steps", env_spec.time_limit)
    return env_spec, merged | {name: stored[name] for name in CODE_SETTINGS if name in stored}


def _get_budget_name(checkpoint: Checkpoint) -> str:
    return "steps" if "steps" in checkpoint.overrides else "episodes"


def _get_spent_budget(checkpoint: Checkpoint) -> int:
    """A run may exceed its budget by less than one vector step."""
    name = _get_budget_name(checkpoint)
    return min(checkpoint.overrides[name], int(checkpoint.read_tensor(f"run.schedule.{name}").max()))


def _read_config_edits(checkpoint: Checkpoint, overrides: Overrides) -> dict[str, Any]:
    """Return the settings in config.toml that differ from the checkpoint's. A resume treats them as flags."""
    path, stored = checkpoint.directory / CONFIG, checkpoint.overrides
    values = read_config(path) if path.exists() else {}
    edits = {name: value for name, value in values.items() if repr(value) != repr(stored.get(name))}
    for name in sorted(edits.keys() - _CHANGEABLE):
        raise UsageError(
            f"{name} was edited in {path}, but --resume cannot change {format_flag(name)}; "
            f"undo the edit, or start a new run with --config {path}"
        )
    require_named_code(edits, overrides, path)
    return edits


def _select_checkpoint(main: Checkpoint, overrides: Overrides) -> Checkpoint:
    """Continue an unfinished extension, unless the requested budget is below what it has spent."""
    if not (main.finished and (main.directory / EXTENSION).is_file()):
        return main
    extension, name = Checkpoint(main.directory, EXTENSION), _get_budget_name(main)
    is_usable = name not in overrides or overrides[name] >= max(
        _get_spent_budget(extension), main.overrides[name] + 1
    )
    return extension if is_usable else main


def _check_changes(checkpoint: Checkpoint, overrides: Overrides, replaceable: set[str]) -> None:
    stored, budget_name = checkpoint.overrides, _get_budget_name(checkpoint)
    for name, value in overrides.items():
        previous = stored.get(name)
        if name == "env" and is_same_env_name(value, stored["env"]):
            continue
        if name == "env_args":  # arguments that a file cannot hold must be given again
            previous = previous or {}
            value = previous | {
                key: item for key, item in value.items() if key in previous or is_serializable(item)
            }
        if name in ("steps", "episodes") and (name != budget_name or value < _get_spent_budget(checkpoint)):
            raise UsageError(
                f"this run has taken {_get_spent_budget(checkpoint):,} {budget_name}; "
                f"--resume can only raise that, with {format_flag(budget_name)}"
            )
        if name not in replaceable and value != previous:
            raise UsageError(
                f"--resume cannot change {format_flag(name)} (it is "
                f"{previous}); start a new run with --config"
            )


def _has_crashed(directory: Path) -> bool:
    with suppress(OSError, ValueError):
        return "error" in json.loads((directory / RESULT).read_bytes())
    return False


def open_resumed_run(directory: Path, overrides: Overrides) -> tuple[Plan, Checkpoint, RunWriter]:
    """The caller holds the directory's lock."""
    main = Checkpoint(directory)
    if main.is_from_log or "data" in overrides:
        raise UsageError("--resume does not apply to learning from --data; start a new run")
    overrides = _read_config_edits(main, overrides) | dict(overrides)
    checkpoint = _select_checkpoint(main, overrides)
    plan = _create_resumed_plan(checkpoint, overrides)
    if checkpoint is not main:
        main.close()
    return plan, checkpoint, RunWriter(directory, plan.settings, plan.env_spec, is_extension=main.finished)


def _create_resumed_plan(checkpoint: Checkpoint, overrides: Overrides) -> Plan:
    stored = checkpoint.overrides
    # Custom code is named again, possibly by another path. A built-in name would be a change.
    renamed = find_code_settings(stored).keys() & {"env", *find_code_settings(overrides)}
    _check_changes(checkpoint, overrides, _CHANGEABLE | renamed)
    changes = {name: value for name, value in overrides.items() if name in _CHANGEABLE | renamed}
    changes["env_args"] = overrides.get("env_args", {})
    env_spec, merged = load_stored_env(checkpoint, changes, TRAINING_USES)
    if env_spec.family != checkpoint.notes.get("family"):
        raise UsageError(f"wrong environment: this run was trained on {stored['env']}, not {env_spec.name}")
    # After an exception in the environment, editing it is how the run can continue at all.
    is_same = is_same_fingerprint(str(checkpoint.notes.get("fingerprint", "")), env_spec.fingerprint)
    if not is_same and not _has_crashed(checkpoint.directory):
        raise UsageError(
            f"the environment {env_spec.name} has changed since this run was trained; "
            f"restore it, or start a new run with --config {checkpoint.directory / CONFIG}"
        )
    code = load_code(changes)
    definition = get_agent_definition(code.get("agent", stored["agent"]))
    settings = replace(definition.create_settings(merged), env_args=stored.get("env_args"))
    require_device(settings.device)
    plan = Plan(env_spec, settings, definition, code)
    validate_plan(plan)
    return plan
