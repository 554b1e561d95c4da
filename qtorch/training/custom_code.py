"""Settings that name code. A file is only data: code is imported only if the caller has named it."""

from collections.abc import Collection
from typing import Any

from qtorch.config.parsing import CodeUse, format_object_name, is_code, is_object_name, parse_list
from qtorch.config.schema import CODE_SETTINGS, Overrides, format_flag
from qtorch.envs.loading import refers_to_code
from qtorch.envs.user_code import import_object
from qtorch.errors import UsageError

TRAINING_USES: tuple[CodeUse, ...] = ("policy", "environment", "training")
EVALUATION_USES: tuple[CodeUse, ...] = ("policy", "environment")


def name_objects(overrides: Overrides) -> dict[str, Any]:
    """Replace each class or function by its placeholder, as a file stores it."""

    def get_name(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(get_name, value))
        return format_object_name(value) if callable(value) else value

    return {name: get_name(value) if name in CODE_SETTINGS else value for name, value in overrides.items()}


def find_code_settings(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> dict[str, list[str]]:
    """Return the settings that name code for one of `uses`, each with its values."""
    values = name_objects(values)
    found = {
        name: list(filter(is_code, parse_list(values.get(name))))
        for name, use in CODE_SETTINGS.items()
        if use in uses
    }
    if found.get("env") and (values.get("map") or not refers_to_code(values["env"])):
        del found["env"]  # a map's path can contain a colon
    return {name: items for name, items in found.items() if items}


def list_code_flags(values: Overrides, uses: Collection[CodeUse] = TRAINING_USES) -> tuple[str, ...]:
    """Return the command-line words that name this code again. No word can name a Python object."""
    pairs = [(name, item) for name, items in find_code_settings(values, uses).items() for item in items]
    return tuple(
        word for name, item in pairs if not is_object_name(item) for word in (format_flag(name), item)
    )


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


def load_code(overrides: Overrides) -> dict[str, Any]:
    """Return the classes and functions that the caller named, by setting. `load_env` loads its own."""
    code = {}
    for name in find_code_settings(overrides, ("policy", "training")):
        if is_object_name(value := overrides[name]):
            raise UsageError(f"{format_flag(name)} {value} cannot be loaded by name; pass it as {name}=")
        code[name] = value if callable(value) else import_object(value, format_flag(name))
    return code
