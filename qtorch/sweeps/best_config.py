"""The best configuration of a sweep, as a config file and as the run `best/`."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from qtorch.api.training import train
from qtorch.config.schema import CODE_SETTINGS, Overrides, Settings
from qtorch.config.toml_file import format_toml
from qtorch.reporting.tensorboard import EVENT_FILE_PATTERN
from qtorch.storage.run_directory import CONFIG, report_write_errors
from qtorch.storage.run_writer import write_config
from qtorch.sweeps.grid import Configuration, format_error
from qtorch.sweeps.jobs import ProgressCallback, ProgressReporter
from qtorch.training.plan import create_plan

BEST = "best"


def _resolve_files(values: Overrides) -> dict[str, Any]:
    """Return the settings that can name code, with the path in each `file.py:Name` made absolute."""

    def resolve(value: Any) -> Any:
        if isinstance(value, str) and ".py:" in value:
            stem, _, attribute = value.partition(".py:")
            return f"{Path(f'{stem}.py').expanduser().absolute()}:{attribute}"
        return tuple(map(resolve, value)) if isinstance(value, tuple) else value

    return {name: resolve(values[name]) for name in CODE_SETTINGS if name in values}


def get_portable_settings(settings: Settings) -> Settings:
    """Return settings whose files can be found from any working directory."""
    return replace(settings, **_resolve_files(vars(settings)))


def train_best_config(directory: Path, best_config: Configuration, report_progress: ProgressCallback) -> str:
    """Train one new learner into best/, whose score has no selection bias. Return any failure reason."""
    plan = best_config.get_plan()
    overrides = best_config.overrides | {"seeds": 1, "num_envs": plan.settings.num_envs}
    overrides |= {"map": plan.settings.map} if plan.settings.map else {}
    settings = get_portable_settings(create_plan(overrides, plan.env_spec).settings)
    best, partial, config = directory / BEST, directory / f"{BEST}.partial", directory / CONFIG
    with report_write_errors(best):
        if best.exists():
            if config.exists() and config.read_bytes() == format_toml(settings).encode():
                return ""
            # Another configuration is best now. The user may have extended the earlier run, so it stays.
            names = (directory / f"{BEST}.previous{number}" for number in itertools.count(1))
            best.rename(next(name for name in names if not name.exists()))
        write_config(directory, settings, plan.env_spec)
        shutil.rmtree(partial, ignore_errors=True)
    try:
        overrides |= _resolve_files(overrides)
        train(out=partial, observers=[ProgressReporter(report_progress)], **overrides)
        for path in list(partial.glob(EVENT_FILE_PATTERN)):  # TensorBoard has this configuration already
            path.unlink()
        partial.rename(best)
    except Exception as error:  # the sweep's results stand without this run
        return format_error(error)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return ""
