"""The entry point. Exit status: 0 done, 2 the input is at fault, 130 interrupted."""

__lazy_modules__ = ["qtorch.cli"]

import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from qtorch.cli import commands
from qtorch.cli.parser import parse_arguments
from qtorch.errors import UsageError, quote_argument
from qtorch.reporting.console import escape_control_characters


def main(arguments: Sequence[str]) -> int:
    try:
        overrides = parse_arguments(arguments)
        getattr(commands, f"run_{overrides.pop('command')}_command")(**overrides)
    except UsageError as error:
        command = " ".join(map(quote_argument, [*arguments, *error.flags]))
        message = f"{error}. If you trust it, run: qtorch {command}" if error.flags else error
        print("error:", " ".join(escape_control_characters(message).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(escape_control_characters(interrupt) or "interrupted", file=sys.stderr)
        return 130
    return 0


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run as a process, which may change global state that a library must not."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    sys.path.append(os.getcwd())  # for --env module:Id
    # Importing torch creates a million long-lived objects, which the collector would scan repeatedly.
    gc.set_threshold(200_000)
    try:
        status = main(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:  # for example, a pipe into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    if "triton" not in sys.modules:  # its bindings would report the frozen objects as leaks
        gc.freeze()
    sys.exit(status)
