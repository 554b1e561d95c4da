"""The files that a sweep resumes from: its request in sweep.json, and each job's results in jobs/."""

import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from qtorch.config.parsing import format_object_name, is_object_name, parse_literal
from qtorch.config.schema import FIELDS, Overrides, parse_settings
from qtorch.config.toml_file import format_toml
from qtorch.envs.fingerprint import compute_fingerprint, is_same_fingerprint
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.storage import run_directory
from qtorch.storage.run_directory import SWEEP, create_subdirectory, format_json, write_atomically
from qtorch.sweeps.grid import Axes, Configuration, Job, VaryArgument, parse_axes
from qtorch.sweeps.jobs import COLUMNS, ShardResult, get_custom_rules
from qtorch.training.custom_code import find_code_settings, require_named_code

_VERSION = 2
JOBS = "jobs"
type Manifest = dict[str, Any]  # the content of sweep.json


def _format_literal(value: Any) -> str:
    """Return repr(value), or <Name> for a class or a function, which a file cannot hold."""
    if isinstance(value, tuple) and any(map(callable, value)):
        return repr(tuple(format_object_name(item) if callable(item) else item for item in value))
    return repr(format_object_name(value) if callable(value) or isinstance(value, FiniteMDP) else value)


def create_manifest(base: Overrides, axes: Axes, configurations: Sequence[Configuration]) -> Manifest:
    plans = [each.plan for each in configurations if each.plan]
    resolved, settings = plans[0].settings, dict(base)
    if "env" not in axes and ("env" in base or "init" not in base):  # otherwise it is inherited
        settings |= {"env": resolved.env} | ({"map": resolved.map} if resolved.map else {})
    if "env_args" in settings:  # as text, so that an argument that is not a literal leaves the others intact
        settings["env_args"] = [f"{key}={value!r}" for key, value in settings["env_args"].items()]
    return {
        "version": _VERSION,
        # The settings that were given, and the varied values, as Python literals.
        "settings": {name: _format_literal(value) for name, value in settings.items()},
        "vary": {name: list(map(_format_literal, values)) for name, values in axes.items()},
        "configurations": [format_toml(x.plan.settings) if x.plan else x.label for x in configurations],
        "fingerprints": [  # of each valid configuration's environment, and of the user's other code
            f"{x.env_spec.fingerprint}:{compute_fingerprint(x.code, get_custom_rules(x))}" for x in plans
        ],
    }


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


def restore_request(directory: Path, overrides: Overrides, vary: VaryArgument) -> tuple[dict, Axes]:
    """Return the settings and axes of a resumed sweep. The caller must name any custom code again."""
    manifest = read_manifest(directory)
    stored = parse_settings({name: parse_literal(text) for name, text in manifest["settings"].items()})
    require_named_code(stored, overrides, directory)
    stored_vary = {name: map(parse_literal, texts) for name, texts in manifest["vary"].items()}
    axes = parse_axes(vary or stored_vary, "trials" in manifest)
    if not vary and (code := _find_varied_code(axes)):
        raise UsageError(
            f"{directory} varies custom code ({', '.join(code)}), which qtorch imports only if you name it; "
            "give every --vary again",
            () if any(map(is_object_name, code)) else tuple(list_vary_flags(axes)),
        )
    return stored | dict(overrides), axes


def _find_varied_code(axes: Axes) -> list[str]:
    found = (find_code_settings({name: value}) for name, values in axes.items() for value in values)
    return [item for each in found for items in each.values() for item in items]


def list_vary_flags(axes: Axes) -> Iterator[str]:
    """Yield the command-line words that a resume needs: all of `axes` if they name code, or else none."""
    for name, values in axes.items() if _find_varied_code(axes) else ():
        texts = (value if isinstance(value, str) and name in FIELDS else repr(value) for value in values)
        yield from ("--vary", f"{name}={','.join(texts)}")


@contextmanager
def open_sweep_directory(out: Path | None, name: str, manifest: Manifest) -> Iterator[Path]:
    """Create or reopen the directory, and lock it. A sweep without results does not block another."""
    if out is not None and (out / SWEEP).exists():
        with run_directory.lock_directory(out):
            stored = read_manifest(out)
            if any(out.glob(f"{JOBS}/*.json")) or (out / "results.csv").exists():
                if stored["configurations"] != manifest["configurations"]:
                    raise UsageError(f"{out} holds a sweep with other settings; choose another --out")
                if not all(map(is_same_fingerprint, stored["fingerprints"], manifest["fingerprints"])):
                    raise UsageError(
                        f"the environment or other custom code has changed since the sweep in {out} ran, "
                        "so its results do not apply; start a new sweep with another --out"
                    )
            write_atomically(out / SWEEP, format_json(manifest))
            yield out
        return
    new_parents = [path for path in (out or Path("runs", name)).parents if not path.exists()]
    try:
        with run_directory.create_run_directory(out, name) as directory:
            write_atomically(directory / SWEEP, format_json(manifest))
            yield directory
    finally:
        with suppress(OSError):  # they are not empty
            for path in new_parents:
                path.rmdir()


def _hash_job(job: Job) -> int:
    return zlib.crc32(ascii(job.shards).encode())


def write_job_results(directory: Path, index: int, job: Job, results: Sequence[ShardResult]) -> None:
    """A job that crashed, or whose learners all failed, gets no results file, so a resume runs it again."""
    if tracebacks := "\n".join(result.traceback for result in results if result.traceback):
        write_atomically(create_subdirectory(directory, JOBS) / f"{index}.error.txt", tracebacks)
    elif not all(all(result.failures) for result in results):
        shards = [{"values": x.values.tolist(), "failures": x.failures, "curves": x.curves} for x in results]
        path = create_subdirectory(directory, JOBS) / f"{index}.json"
        write_atomically(path, json.dumps({"columns": COLUMNS, "job": _hash_job(job), "shards": shards}))
        with run_directory.report_write_errors(path):
            path.with_suffix(".error.txt").unlink(missing_ok=True)


def read_job_results(directory: Path, index: int, job: Job) -> list[ShardResult]:
    """Return no results if they are missing, or are another job's, as after a change of --trials."""
    try:
        path = directory / JOBS / f"{index}.json"
        if not path.exists() or (stored := json.loads(path.read_bytes())).get("job") != _hash_job(job):
            return []
        return [
            ShardResult(np.reshape(x["values"], (shard.seeds, len(COLUMNS))), x["failures"], x["curves"])
            for shard, x in zip(job.shards.values(), stored["shards"], strict=True)
        ]
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise UsageError(f"cannot read {path}; delete it, and --resume runs that job again") from None
