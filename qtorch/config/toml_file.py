"""Settings to and from TOML: a run's config.toml, and environments.toml."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from qtorch.config.parsing import read_text
from qtorch.config.schema import KEYWORD_SETTINGS, Settings, parse_settings, serialize_settings
from qtorch.errors import UsageError

_METADATA = tomllib.loads(Path(__file__).with_name("environments.toml").read_text(encoding="utf-8"))


def _fits_toml(value: Any) -> bool:
    if type(value) is list:
        return all(map(_fits_toml, value))
    return type(value) in (bool, int, float, str)


def format_toml(settings: Settings) -> str:
    table = serialize_settings(settings)
    for name in table.keys() & KEYWORD_SETTINGS:
        if not all(map(_fits_toml, table[name].values())):  # TOML has no None and no tuple
            table[name] = [f"{key}={value!r}" for key, value in table[name].items()]
    return tomli_w.dumps(table, multiline_strings=True)


def parse_toml(text: str, source: object) -> dict[str, Any]:
    try:
        return parse_settings(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{source} is not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None


def read_config(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, "config file"), path)


def get_environment_metadata(family: str, agent: str) -> dict[str, Any]:
    """Return the settings that environments.toml has for this environment and agent."""
    metadata = _METADATA.get(family, {})
    return parse_settings(metadata | {"steps": metadata.get("steps", {}).get(agent)})
