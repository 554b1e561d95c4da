"""What the agents' default rules share. Defaults never depend on the number of learners."""

import tomllib
from pathlib import Path
from typing import Any

from qtorch.config.schema import Overrides, parse_settings

_ASSUMED_EPISODE_LENGTH = 20  # only to size buffers and schedules for a budget in episodes
_METADATA = tomllib.loads(Path(__file__).with_name("environments.toml").read_text(encoding="utf-8"))


def get_environment_metadata(family: str, agent: str) -> dict[str, Any]:
    """Return the settings that environments.toml has for this environment and agent."""
    metadata = _METADATA.get(family, {})
    return parse_settings(metadata | {"steps": metadata.get("steps", {}).get(agent)})


def estimate_steps(overrides: Overrides, default_steps: int) -> int:
    """Return the budget in steps, or an estimate of it for a budget in episodes."""
    return overrides.get("steps", overrides.get("episodes", 0) * _ASSUMED_EPISODE_LENGTH or default_steps)


def fit_env_count(steps: int, vector_step_count: int, max_env_count: int) -> int:
    """Return the largest N that leaves `vector_step_count` steps, preferring a divisor of `steps`."""
    count = max(1, min(steps // vector_step_count, max_env_count))
    return next((divisor for divisor in range(count, count // 2, -1) if steps % divisor == 0), count)
