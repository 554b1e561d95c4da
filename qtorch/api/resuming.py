"""What `--resume` continues from, and what it may change."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtorch.agents.registry import get_agent_definition
from qtorch.api.stored_settings import is_same_env_name, load_stored_env
from qtorch.config.parsing import is_serializable
from qtorch.config.schema import Overrides, format_flag
from qtorch.config.toml_file import read_config
from qtorch.envs.fingerprint import is_same_fingerprint
from qtorch.errors import UsageError
from qtorch.kernels.backends.selection import require_device
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import CONFIG, EXTENSION, RESULT
from qtorch.storage.run_writer import RunWriter
from qtorch.training.custom_code import TRAINING_USES, find_code_settings, load_code
from qtorch.training.plan import Plan, validate_plan

_CHANGEABLE = {"steps", "episodes", "device", "backend", "compile", "threads", "workers"}
_CHANGEABLE |= {"logs", "evals", "eval_episodes", "final_episodes", "baseline"}


def _get_budget_name(checkpoint: Checkpoint) -> str:
    return "steps" if "steps" in checkpoint.overrides else "episodes"


def _get_spent_budget(checkpoint: Checkpoint) -> int:
    """A run may exceed its budget by less than one vector step."""
    name = _get_budget_name(checkpoint)
    return min(checkpoint.overrides[name], int(checkpoint.read_tensor(f"run.schedule.{name}").max()))


def _read_config_edits(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings in config.toml that differ from the checkpoint's. A resume treats them as flags."""
    path, stored = checkpoint.directory / CONFIG, checkpoint.overrides
    values = read_config(path) if path.exists() else {}
    edits = {name: value for name, value in values.items() if repr(value) != repr(stored.get(name))}
    for name in sorted(edits.keys() - _CHANGEABLE):
        raise UsageError(
            f"{name} was edited in {path}, but --resume cannot change {format_flag(name)}; "
            f"undo the edit, or start a new run with --config {path}"
        )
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
    overrides = _read_config_edits(main) | dict(overrides)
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
