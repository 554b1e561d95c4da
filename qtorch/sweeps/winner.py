"""The winning configuration, as a config file and as the run `best/`."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtorch.api.training import train
from qtorch.config.schema import CODE_SETTINGS, Overrides, Settings
from qtorch.config.toml_file import format_toml
from qtorch.reporting.tensorboard import EVENT_FILE_PATTERN
from qtorch.storage.run_directory import CONFIG, MDP, report_write_errors, write_atomically
from qtorch.storage.tensor_file import write_tensors
from qtorch.sweeps.grid import Configuration, format_error
from qtorch.sweeps.jobs import ProgressCallback, ProgressReporter
from qtorch.training.plan import Plan, create_plan

BEST = "best"


def _resolve_file(name: Any) -> Any:
    """Make the path of `file.py:Name` absolute. A wrapper's arguments may follow the name."""
    if not isinstance(name, str) or ".py:" not in name:
        return name
    file, _, attribute = name.partition(".py:")
    return f"{Path(f'{file}.py').expanduser().absolute()}:{attribute}"


def _resolve_files(values: Overrides) -> dict[str, Any]:
    resolved = {name: _resolve_file(values[name]) for name in CODE_SETTINGS if values.get(name)}
    if values.get("wrappers"):
        resolved["wrappers"] = tuple(map(_resolve_file, values["wrappers"]))
    return resolved


def get_portable_settings(settings: Settings) -> Settings:
    """Return settings whose files can be found from any working directory."""
    return replace(settings, **_resolve_files(vars(settings)))


def write_config(directory: Path, plan: Plan) -> None:
    """Write what `train --config` needs: the settings, and the arrays of a FiniteMDP."""
    write_atomically(directory / CONFIG, format_toml(get_portable_settings(plan.settings)))
    if plan.env_spec.mdp is not None and plan.env_spec.family == "mdp":
        write_tensors(directory / MDP, plan.env_spec.mdp.get_arrays(), {})


def write_winner(directory: Path, winner: Configuration, report_progress: ProgressCallback) -> str:
    """Train one new learner with the winner's settings into best/. Return its failure reason, if any.

    A new learner costs one seed of the sweep, and its score has no selection bias.
    """
    settings = winner.get_plan().settings
    overrides: dict[str, Any] = winner.overrides | {"seeds": 1, "num_envs": settings.num_envs}
    if settings.map:
        overrides["map"] = settings.map
    plan = create_plan(overrides, winner.get_plan().env_spec)
    best, partial, config = directory / BEST, directory / f"{BEST}.partial", directory / CONFIG
    with report_write_errors(best):
        if best.exists():
            if (
                config.exists()
                and config.read_bytes() == format_toml(get_portable_settings(plan.settings)).encode()
            ):
                return ""
            # Another configuration has won since. The user may have extended the earlier run, so it stays.
            names = (directory / f"{BEST}.previous{number}" for number in itertools.count(1))
            best.rename(next(name for name in names if not name.exists()))
        write_config(directory, plan)
        shutil.rmtree(partial, ignore_errors=True)
    try:
        train(
            out=partial,
            observers=[ProgressReporter(report_progress)],
            **overrides | _resolve_files(overrides),
        )
        with report_write_errors(best):
            for path in list(partial.glob(EVENT_FILE_PATTERN)):  # TensorBoard has this configuration already
                path.unlink()
            partial.rename(best)
    except Exception as error:  # the sweep's results stand without this run
        return format_error(error)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return ""
