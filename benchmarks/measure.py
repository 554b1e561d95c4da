"""Measuring a whole process. Needs a POSIX system."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

QTORCH = [sys.executable, "-m", "qtorch"]


def measure_process(command: list, cwd: object = None, input_text: str = "") -> dict:
    """Return the seconds from start to exit, the peak memory in MB, and the output."""
    # A child's peak memory starts at its parent's, so this file, run as a small process, starts the command.
    launcher = [sys.executable, "-S", __file__, *map(str, command)]
    process = subprocess.run(
        launcher, input=input_text, stdout=subprocess.PIPE, cwd=cwd, check=True, text=True
    )
    return json.loads(process.stdout)


def measure_child(command: list[str]) -> dict:
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed:\n{output}")
    return {
        "seconds": time.perf_counter() - start_time,
        "megabytes": usage.ru_maxrss / 1024,
        "output": output,
    }


def measure_training(flags: str, out: Path | None = None, cwd: object = None) -> dict:
    """Run `qtorch train` with logging on, and return the measurements together with result.json."""
    with tempfile.TemporaryDirectory() as directory:
        out = out or Path(directory, "run")
        measured = measure_process([*QTORCH, "train", *flags.split(), "--out", out], cwd)
        return json.loads((out / "result.json").read_text()) | measured


def format_median(values: list[float], form: str = ".3g") -> str:
    """Return the median, with the range in brackets."""
    spread = f" ({min(values):{form}} to {max(values):{form}})" if min(values) != max(values) else ""
    return f"{statistics.median(values):{form}}{spread}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


if __name__ == "__main__":
    print(json.dumps(measure_child(sys.argv[1:])))
