"""A sweep's directory: the request in sweep.json, and each job's results or traceback in jobs/."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from qtorch.config.parsing import format_object_name, is_object_name, parse_literal
from qtorch.config.schema import FIELDS, Overrides, parse_settings
from qtorch.config.toml_file import format_toml
from qtorch.envs.fingerprint import compute_fingerprint, is_same_fingerprint
from qtorch.errors import UntrustedCodeError, UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.storage.run_directory import (
    SWEEP,
    create_run_directory,
    create_subdirectory,
    format_json,
    lock_directory,
    report_write_errors,
    write_atomically,
)
from qtorch.sweeps.axes import Axes, VaryArgument, parse_axes
from qtorch.sweeps.dispatch import ExecutorLostError
from qtorch.sweeps.grid import Configuration, Job, get_custom_rules
from qtorch.sweeps.jobs import COLUMNS, ShardResult
from qtorch.training.custom_code import find_code_settings, require_named_code

_VERSION = 2
JOBS = "jobs"


class Manifest(TypedDict):
    version: int
    settings: dict[str, str]  # the settings that were given, as Python literals
    vary: dict[str, list[str]]  # likewise
    configurations: list[str]  # each one's complete settings as TOML, or its label if it is invalid
    fingerprints: list[str]  # for each valid configuration, of its environment and of the user's other code


def _format_literal(value: Any) -> str:
    """Return repr(value), or <Name> for a class or a function, which a file cannot hold."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return repr(tuple(format_object_name(item) if callable(item) else item for item in value))
    return repr(format_object_name(value) if callable(value) or isinstance(value, FiniteMDP) else value)


def create_manifest(base: Overrides, axes: Axes, configurations: Sequence[Configuration]) -> Manifest:
    plans = [each.plan for each in configurations if each.plan]
    resolved, settings = plans[0].settings, dict(base)
    if "env" not in axes:
        settings |= {"env": resolved.env} | ({"map": resolved.map} if resolved.map else {})
    if "env_args" in settings:  # as text, so that an argument that is not a literal leaves the others intact
        settings["env_args"] = [f"{key}={value!r}" for key, value in settings["env_args"].items()]
    return Manifest(
        version=_VERSION,
        settings={name: _format_literal(value) for name, value in settings.items()},
        vary={name: list(map(_format_literal, values)) for name, values in axes.items()},
        configurations=[
            format_toml(each.plan.settings) if each.plan else each.label for each in configurations
        ],
        fingerprints=[
            f"{plan.env_spec.fingerprint}:{compute_fingerprint(plan.code, get_custom_rules(plan))}"
            for plan in plans
        ],
    )


def read_manifest(directory: Path) -> Manifest:
    path, remedy = directory / SWEEP, "repeat the sweep with another --out"
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["version"] == 1:
            raise UsageError(f"{path} is from an earlier qtorch, with other random streams; {remedy}")
        lists = [manifest["settings"].values(), manifest["configurations"], manifest["fingerprints"]]
        texts = [text for each in (*lists, *manifest["vary"].values()) for text in each]
        if manifest["version"] == _VERSION and all(isinstance(text, str) for text in texts):
            return manifest
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give the directory of a sweep") from None
    except (json.JSONDecodeError, UnicodeError, TypeError, KeyError, AttributeError):
        pass
    raise UsageError(f"{path} is corrupt, or from a newer qtorch; {remedy}")


def require_same_sweep(stored: Manifest, current: Manifest, directory: Path) -> None:
    if stored["configurations"] != current["configurations"]:
        raise UsageError(f"{directory} holds a sweep with other settings; choose another --out")
    if not all(map(is_same_fingerprint, stored["fingerprints"], current["fingerprints"])):
        raise UsageError(
            f"the environment or other custom code has changed since the sweep in {directory} ran, "
            "so its results do not apply; start a new sweep with another --out"
        )


def restore_request(directory: Path, overrides: Overrides, vary: VaryArgument) -> tuple[dict[str, Any], Axes]:
    """Return the settings and axes of a resumed sweep. The caller must name any custom code again."""
    manifest = read_manifest(directory)
    stored = parse_settings({name: parse_literal(text) for name, text in manifest["settings"].items()})
    require_named_code(stored, overrides, directory)
    axes = parse_axes(vary or {name: map(parse_literal, texts) for name, texts in manifest["vary"].items()})
    if not vary and (code := _find_varied_code(axes)):
        raise UntrustedCodeError(
            f"{directory} varies custom code ({', '.join(code)}), which qtorch imports only if you name it; "
            "give every --vary again",
            () if any(map(is_object_name, code)) else tuple(list_vary_flags(axes)),
        )
    return stored | dict(overrides), axes


def _find_varied_code(axes: Axes) -> list[str]:
    found = (find_code_settings({name: value}) for name, values in axes.items() for value in values)
    return [item for each in found for items in each.values() for item in items]


def list_vary_flags(axes: Axes) -> list[str]:
    """Return the command-line words that a resume needs: all of `axes` if they name code, or else none."""
    words = []
    for name, values in axes.items() if _find_varied_code(axes) else ():
        texts = (value if isinstance(value, str) and name in FIELDS else repr(value) for value in values)
        words += ["--vary", f"{name}={','.join(texts)}"]
    return words


@contextmanager
def open_sweep_directory(out: Path | None, manifest: Manifest) -> Iterator[Path]:
    """Create or reopen the sweep's directory, and lock it. A refused sweep leaves nothing behind."""
    if out is not None and (out / SWEEP).exists():
        with lock_directory(out):
            stored = read_manifest(out)
            # A sweep without results has nothing to protect, and must not block the corrected command.
            if any(out.glob(f"{JOBS}/*.json")) or (out / "results.csv").exists():
                require_same_sweep(stored, manifest, out)
            write_atomically(out / SWEEP, format_json(manifest))
            yield out
        return
    new_parents = [path for path in (out or Path("runs", "sweep")).parents if not path.exists()]
    try:
        with create_run_directory(out, "sweep_" + "_".join(manifest["vary"])) as directory:
            write_atomically(directory / SWEEP, format_json(manifest))
            try:
                yield directory
            except UsageError as error:
                if not isinstance(error, ExecutorLostError) and not (directory / JOBS).exists():
                    (directory / SWEEP).unlink()
                raise
    finally:
        with suppress(OSError):  # they are not empty
            for path in new_parents:
                path.rmdir()


def write_job_results(directory: Path, job_index: int, results: Sequence[ShardResult]) -> None:
    """A job that crashed, or whose learners all failed, gets no results file, so a resume runs it again."""
    if tracebacks := "\n".join(result.traceback for result in results if result.traceback):
        write_atomically(create_subdirectory(directory, JOBS) / f"{job_index}.error.txt", tracebacks)
    elif not all(all(result.failures) for result in results):
        shards = [{"values": x.values.tolist(), "failures": x.failures, "curves": x.curves} for x in results]
        path = create_subdirectory(directory, JOBS) / f"{job_index}.json"
        write_atomically(path, json.dumps({"columns": COLUMNS, "shards": shards}))
        with report_write_errors(path):
            path.with_suffix(".error.txt").unlink(missing_ok=True)


def read_job_results(directory: Path, job_index: int, job: Job) -> list[ShardResult] | None:
    """Return None if the job has not finished."""
    path = directory / JOBS / f"{job_index}.json"
    try:
        shards = json.loads(path.read_bytes())["shards"]
        return [
            ShardResult(
                np.array(stored["values"], dtype=float).reshape(shard.seeds, len(COLUMNS)),
                list(stored["failures"]),
                {tag: list(map(tuple, points)) for tag, points in stored["curves"].items()},
            )
            for shard, stored in zip(job.shards.values(), shards, strict=True)
        ]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(f"cannot read {path}; delete it, and --resume runs that job again") from None
