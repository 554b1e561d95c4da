"""sweep.json: the request that started a sweep, and the identity of each of its configurations."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qtorch.config.parsing import format_object_name, is_object_name, parse_literal
from qtorch.config.schema import FIELDS, parse_settings
from qtorch.config.toml_file import format_toml
from qtorch.envs.fingerprint import compute_fingerprint
from qtorch.errors import UntrustedCodeError, UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.reporting.console import quote_argument
from qtorch.storage.run_directory import CONFIG, SWEEP, write_atomically
from qtorch.sweeps.axes import Axes, VaryArgument, parse_axes
from qtorch.sweeps.grid import Configuration
from qtorch.training.custom_code import find_code_settings, require_named_code

_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    settings: dict[str, str]  # the settings that were given, as Python literals
    vary: dict[str, list[str]]  # likewise
    configurations: list[str]  # each one's complete settings as TOML, or its label if it is invalid
    fingerprints: list[str]  # for each configuration, a hash of its environment, agent class and network


def _format_literal(value: Any) -> str:
    """Return repr(value), or <Name> for a class or a function, which a file cannot hold."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return repr(tuple(format_object_name(item) if callable(item) else item for item in value))
    return repr(format_object_name(value) if callable(value) or isinstance(value, FiniteMDP) else value)


def _compute_configuration_fingerprint(configuration: Configuration) -> str:
    if configuration.plan is None:
        return ""
    code = dict(configuration.plan.code)
    agent, network = code.pop("agent", None), code.pop("network", None)
    return compute_fingerprint(configuration.plan.env_spec.fingerprint, agent, network, *code.values())


def create_manifest(base: Mapping[str, Any], axes: Axes, configurations: Sequence[Configuration]) -> Manifest:
    resolved = next(each.plan.settings for each in configurations if each.plan)
    settings = dict(base)
    if "env" not in axes:
        settings |= {"env": resolved.env} | ({"map": resolved.map} if resolved.map else {})
    if "agent" not in axes:
        settings["agent"] = resolved.agent
    if "env_args" in settings:
        settings["env_args"] = [f"{key}={value!r}" for key, value in settings["env_args"].items()]
    return Manifest(
        {name: _format_literal(value) for name, value in settings.items()},
        {name: list(map(_format_literal, values)) for name, values in axes.items()},
        [format_toml(each.plan.settings) if each.plan else each.label for each in configurations],
        list(map(_compute_configuration_fingerprint, configurations)),
    )


def write_manifest(manifest: Manifest, directory: Path) -> None:
    write_atomically(directory / SWEEP, json.dumps({"version": _VERSION} | asdict(manifest), indent=1))


def read_manifest(directory: Path) -> Manifest:
    path = directory / SWEEP
    try:
        content = dict(json.loads(path.read_bytes()))
        version = content.pop("version")
        if version == _VERSION:
            manifest = Manifest(**content)
            texts = [*manifest.settings.values(), *(text for each in manifest.vary.values() for text in each)]
            if all(isinstance(text, str) for text in texts):
                return manifest
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give the directory of a sweep") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        version = None
    if version == 1:
        raise UsageError(
            f"{directory} was written by an earlier qtorch with other random streams, so its jobs cannot be "
            f"combined with new ones. Its files are unchanged, and `qtorch train --config "
            f"{quote_argument(directory / CONFIG)}` reads a finished sweep's winner. To repeat the sweep, "
            f"run its command (recorded in {path}) with another --out"
        )
    raise UsageError(f"{path} is corrupt, or from a newer qtorch; repeat the sweep with another --out")


def require_same_sweep(stored: Manifest, current: Manifest, directory: Path) -> None:
    if stored.configurations != current.configurations:
        raise UsageError(f"{directory} holds a sweep with other settings; choose another --out")
    if stored.fingerprints != current.fingerprints:
        raise UsageError(
            f"the environment, agent or network has changed since the sweep in {directory} ran, "
            "so its results do not apply; start a new sweep with another --out"
        )


def restore_request(
    directory: Path, overrides: Mapping[str, Any], vary: VaryArgument
) -> tuple[dict[str, Any], Axes]:
    """Return the settings and axes of a resumed sweep. The caller must name any custom code again."""
    manifest = read_manifest(directory)
    stored = parse_settings({name: parse_literal(text) for name, text in manifest.settings.items()})
    require_named_code(stored, overrides, directory)
    if vary:
        return stored | dict(overrides), parse_axes(vary)
    axes = parse_axes({name: map(parse_literal, texts) for name, texts in manifest.vary.items()})
    if code := find_varied_code(axes):
        raise UntrustedCodeError(
            f"{directory} varies custom code ({', '.join(code)}), which qtorch imports only if you name it; "
            "give every --vary again",
            () if any(map(is_object_name, code)) else tuple(format_vary_flags(axes)),
        )
    return stored | dict(overrides), axes


def find_varied_code(axes: Axes) -> list[str]:
    """Return the names of the custom code among the varied values."""
    varied = [{name: value} for name in axes if name in FIELDS for value in axes[name] if value is not None]
    found = (find_code_settings(each) for each in varied)
    return [str(item) for each in found for items in each.values() for item in items]


def format_vary_flags(axes: Axes) -> list[str]:
    """Return command-line words that reproduce `axes`."""
    words = []
    for name, values in axes.items():
        texts = (value if isinstance(value, str) and name in FIELDS else repr(value) for value in values)
        words += ["--vary", f"{name}={','.join(texts)}"]
    return words
