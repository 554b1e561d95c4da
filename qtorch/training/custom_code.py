"""Settings that name code. A file is only data: code is imported only if the caller has named it."""

from collections.abc import Collection
from typing import Any

from qtorch.agents.definition import AgentFactory
from qtorch.agents.registry import get_agent_definition
from qtorch.config.parsing import CodeUse, format_object_name, is_code, is_object_name, parse_list
from qtorch.config.schema import CODE_SETTINGS, Overrides, format_flag
from qtorch.envs.loading import refers_to_code
from qtorch.envs.user_code import import_object
from qtorch.errors import UsageError
from qtorch.storage.checkpoint import Checkpoint

TRAINING_USES: tuple[CodeUse, ...] = ("policy", "environment", "training")
EVALUATION_USES: tuple[CodeUse, ...] = ("policy", "environment")


def _name_object(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_name_object, value))
    return format_object_name(value) if callable(value) else value


def name_objects(overrides: Overrides) -> dict[str, Any]:
    """Replace each class or function by its placeholder, as a file stores it."""
    return {name: _name_object(x) if name in CODE_SETTINGS else x for name, x in overrides.items()}


def find_code_settings(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> dict[str, list[str]]:
    """Return the settings that name code for one of `uses`, each with its values."""
    values, names = name_objects(values), [name for name, use in CODE_SETTINGS.items() if use in uses]
    found = {name: list(filter(is_code, parse_list(values.get(name)))) for name in names}
    if found.get("env") and (values.get("map") or not refers_to_code(values["env"])):
        del found["env"]  # a map's path can contain a colon
    return {name: items for name, items in found.items() if items}


def list_code_flags(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> tuple[str, ...]:
    """Return the command-line words that name this code again. No word can name a Python object."""
    pairs = [(format_flag(key), x) for key, items in find_code_settings(values, uses).items() for x in items]
    return tuple(word for pair in pairs if not is_object_name(pair[1]) for word in pair)


def require_named_code(
    stored: Overrides, overrides: Overrides, source: object, uses: Collection[CodeUse] = TRAINING_USES
) -> None:
    """Refuse `stored` if it names code for one of `uses` in a setting that `overrides` does not replace."""
    remaining = {name: value for name, value in stored.items() if name not in overrides}
    if missing := find_code_settings(remaining, uses):
        names = [item for items in missing.values() for item in items]
        has_objects = any(map(is_object_name, names))
        keywords = f" (in Python, {' and '.join(f'{name}=' for name in missing)})" * has_objects
        raise UsageError(
            f"{source} names custom code ({', '.join(names)}), which qtorch imports only "
            f"if you name it; give {' and '.join(map(format_flag, missing))} again{keywords}",
            () if has_objects else list_code_flags(remaining, uses),
        )


def load_code(overrides: Overrides, uses: Collection[CodeUse] = ("policy", "training")) -> dict[str, Any]:
    """Return the classes and functions that the caller named, by setting. `load_env` loads its own."""
    code = {}
    for name in find_code_settings(overrides, uses):
        if is_object_name(value := overrides[name]):
            raise UsageError(f"{format_flag(name)} {value} cannot be loaded by name; pass it as {name}=")
        code[name] = value if callable(value) else import_object(value, format_flag(name))
    return code


def load_agent_factory(checkpoint: Checkpoint, overrides: Overrides) -> AgentFactory:
    """`overrides` names the caller's own agent and network again, if the run was trained with them."""
    stored, code = checkpoint.overrides, load_code(overrides, ["policy"])
    require_named_code(stored, code, checkpoint.directory, ["policy"])
    agent = get_agent_definition(code.get("agent", stored["agent"]))
    return AgentFactory(
        agent, agent.create_settings(stored), checkpoint.observations, checkpoint.actions, code
    )
