"""Settings from a config file or a stored run, and what `--resume` may change."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtorch.agents.registry import AGENTS, applies_to_agent, get_agent_definition
from qtorch.config import schema
from qtorch.config.parsing import CodeUse, is_serializable
from qtorch.config.schema import ENVIRONMENT_SETTINGS, Overrides, Settings, format_flag
from qtorch.config.toml_file import read_config
from qtorch.envs.fingerprint import is_same_fingerprint
from qtorch.envs.gymnasium_env import index_seen_states
from qtorch.envs.loading import is_map_file, load_env, refers_to_code
from qtorch.envs.memory import add_memory
from qtorch.errors import UsageError, quote_argument
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.storage.checkpoint import Checkpoint, TensorFile
from qtorch.storage.run_directory import CONFIG, EXTENSION, MDP, PathLike
from qtorch.training import custom_code
from qtorch.training.custom_code import EVALUATION_USES, TRAINING_USES, find_code_settings, require_named_code
from qtorch.training.plan import Plan, validate_plan
from qtorch.types import EnvSpec

_CHANGEABLE = {"steps", "episodes", "device", "backend", "compile", "threads", "workers"}
_CHANGEABLE |= {"logs", "evals", "eval_episodes", "final_episodes", "baseline"}


def _is_same_env_name(name: Any, stored_name: str) -> bool:
    return isinstance(name, str) and Path(name).name.lower() == Path(stored_name).name.lower()


def format_code_flags(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> str:
    """Return the flags that a printed command needs to open a run with these settings."""
    return "".join(f" {quote_argument(word)}" for word in custom_code.list_code_flags(values, uses))


def _merge(
    stored: Overrides, overrides: Overrides, source: Path, uses: Collection[CodeUse]
) -> dict[str, Any]:
    """Apply `overrides` to the settings from `source`, a config file or a run's directory."""
    env, mdp_path = (
        stored.get("env", Settings.env),
        (source if source.is_dir() else source.resolve().parent) / MDP,
    )
    if "env" in overrides and not _is_same_env_name(overrides["env"], env) and not refers_to_code(env):
        stored = {name: x for name, x in stored.items() if name not in {*ENVIRONMENT_SETTINGS, "max_states"}}
    if "env" not in overrides and env == "<FiniteMDP>" and mdp_path.exists():
        with (file := TensorFile(mdp_path)).report_corruption():
            stored = {**stored, "env": FiniteMDP(**file.read_tensors())}
    require_named_code(stored, overrides, source, uses)
    return schema.apply_overrides(stored, overrides)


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
    if stored.get("exploration") == "count" and overrides.keys() & {*schema.EPSILON_SETTINGS, "temperature"}:
        superseded |= {"exploration", "alpha_visits", "centering"}
    if agent in AGENTS and agent != stored.get("agent", agent):  # a step size suits only one agent
        superseded |= {x for x in stored if x.startswith("alpha") or not applies_to_agent(x, agent)}
    remaining = {name: value for name, value in stored.items() if name not in superseded}
    return _merge(remaining, overrides, path, TRAINING_USES)


def load_stored_env(
    checkpoint: Checkpoint, overrides: Overrides, uses: Collection[CodeUse] = EVALUATION_USES
) -> tuple[EnvSpec, dict[str, Any]]:
    """Return the run's environment, or the one in `overrides` if it has the same spaces, and its settings.

    The spaces of a run on a log are the log's, which an `EnvAdapter` matches with the environment's.
    """
    stored, directory = checkpoint.overrides, checkpoint.directory
    if "env" not in stored | dict(overrides):
        raise UsageError(f"{directory} was trained on a log, so eval needs --env; show prints its estimate")
    merged = _merge(stored, overrides, directory, uses)
    if uses == EVALUATION_USES and (held_out := merged.pop("eval_env_args", None)):
        merged["env_args"] = merged.get("env_args", {}) | held_out | overrides.get("env_args", {})
    env_spec = index_seen_states(load_env(merged), stored.get("max_states"))
    env_spec = add_memory(env_spec) if stored.get("memory") else env_spec
    for name in () if checkpoint.is_from_log else ("observations", "actions"):
        if getattr(checkpoint, name) != getattr(env_spec, name):
            problem = f"this run was trained on {stored['env']}, and {env_spec.name} has other {name}"
            raise UsageError(f"wrong environment: {problem}")
    merged.setdefault("max_episode_steps", env_spec.time_limit)
    return env_spec, merged | {name: stored[name] for name in schema.CODE_SETTINGS if name in stored}


def _select_checkpoint(checkpoint: Checkpoint, overrides: Overrides) -> Checkpoint:
    """Continue an unfinished extension, unless the requested budget is below what it has spent."""
    name = "steps" if "steps" in checkpoint.overrides else "episodes"
    budget = overrides.get(name, math.inf)

    def get_spent_budget(run: Checkpoint) -> int:  # a run may exceed its budget within one vector step
        return min(run.overrides[name], int(run.read_tensor(f"run.schedule.{name}").max()))

    if budget < (spent := get_spent_budget(checkpoint)) or overrides.keys() & {"steps", "episodes"} - {name}:
        raise UsageError(f"this run has taken {spent:,} {name}; --resume can only raise that, with --{name}")
    if checkpoint.finished and (checkpoint.directory / EXTENSION).is_file():
        extension = Checkpoint(checkpoint.directory, EXTENSION)
        if budget > checkpoint.overrides[name] and budget >= get_spent_budget(extension):
            return extension
    return checkpoint


def _read_changes(checkpoint: Checkpoint, overrides: Overrides) -> dict[str, Any]:
    """Return what the flags and the edits to config.toml change. Refuse what a resume cannot change."""
    path, stored = checkpoint.directory / CONFIG, checkpoint.overrides
    values = read_config(path) if path.exists() else {}
    edits = {name: value for name, value in values.items() if repr(value) != repr(stored.get(name))}
    require_named_code(edits, overrides, path)
    # Custom code is named again, possibly by another path. A built-in name would be a change.
    changeable = _CHANGEABLE | find_code_settings(stored).keys() & {"env", *find_code_settings(overrides)}
    requested = edits | dict(overrides)
    for name, value in requested.items():
        previous: Any = stored.get(name, {} if name == "env_args" else None)
        if name == "env_args":  # arguments that a file cannot hold must be given again
            value = previous | {key: x for key, x in value.items() if key in previous or is_serializable(x)}
        is_same = value == previous or (name == "env" and _is_same_env_name(value, previous))
        if not is_same and name not in changeable:
            cause = "" if name in overrides else f"{name} was edited in {path}, but "
            problem = f"--resume cannot change {format_flag(name)} (it is {previous})"
            raise UsageError(f"{cause}{problem}; undo that, or start a new run with --config or --init")
    return {name: value for name, value in requested.items() if name in {*changeable, "env_args"}}


def open_resumed_run(directory: Path, overrides: Overrides) -> tuple[Plan, Checkpoint]:
    """The caller holds the directory's lock."""
    if (checkpoint := Checkpoint(directory)).is_from_log or "data" in overrides:
        raise UsageError("--resume does not apply to learning from --data; start a new run with --init")
    changes = _read_changes(checkpoint, overrides)
    checkpoint = _select_checkpoint(checkpoint, changes)
    stored, notes = checkpoint.overrides, checkpoint.notes
    env_spec, merged = load_stored_env(checkpoint, changes, TRAINING_USES)
    if env_spec.family != notes.get("family"):
        raise UsageError(f"wrong environment: this run was trained on {stored['env']}, not {env_spec.name}")
    is_same = is_same_fingerprint(str(notes.get("fingerprint", "")), env_spec.fingerprint)
    if not is_same and "error" not in checkpoint.read_result():  # after an exception, it needs an edit
        raise UsageError(
            f"the environment {env_spec.name} has changed since this run was trained; "
            f"restore it, or start a new run with --init {directory}"
        )
    code = custom_code.load_code(changes)
    definition = get_agent_definition(code.get("agent", stored["agent"]))
    settings = replace(definition.create_settings(merged), env_args=stored.get("env_args"))
    return validate_plan(Plan(env_spec, settings, definition, code)), checkpoint
