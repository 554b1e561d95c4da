"""The exception that qtorch raises, and the phrases that its messages share."""

import csv
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from traceback import extract_tb
from typing import Any


class UsageError(ValueError):
    """A request cannot be met. The message names the cause and the remedy; the command exits with 2."""

    def __init__(self, message: str, flags: tuple[str, ...] = ()) -> None:
        """`flags` are the arguments that would allow the custom code that a file names."""
        super().__init__(message)
        self.flags = flags


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or else all of them."""
    names = list(known)
    if close := get_close_matches(name, names, n=1):
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(names)}" if names else "it takes none"


def quote_argument(argument: Path | str) -> str:
    """Quote one word of a command that the user can paste. cmd.exe knows only double quotes."""
    if os.name == "posix":
        return shlex.quote(str(argument))
    return str(argument) if re.fullmatch(r"[\w.:/=+-]+", str(argument)) else f'"{argument}"'


def require_at_most(quantity: str, size: int, limit: int, advice: str) -> None:
    """Refuse a size by arithmetic, before anything of that size is allocated."""
    if size > limit:
        amount = f"{size:,}" if size < 10**18 else "more than 10^18"
        raise UsageError(f"{quantity} would be {amount}, above the limit of {limit:,}; {advice}")


def require_indices(name: str, indices: Any, stop: Any, start: Any = 0) -> None:
    """Check a stored tensor that a kernel will use unchecked. The bounds may be tensors that broadcast."""
    if not ((indices >= start) & (indices < stop)).all():
        raise ValueError(f"{name} has an index that is out of range")


@contextmanager
def report_file_errors(name: object, action: str = "read") -> Iterator[None]:
    """Turn a failure to read or write a file into one message."""
    try:
        yield
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, csv.Error) as error:
        raise UsageError(f"cannot {action} {name}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def report_user_errors(name: str, situation: str) -> Iterator[None]:
    """Turn an exception in a user's code into one message, with the line that the user's code was at."""
    try:
        yield
    except Exception as error:
        frames = extract_tb(error.__traceback__)[2:]
        frame = next((each for each in frames if "site-packages" not in each.filename), None)
        location = f" at {Path(frame.filename).name}:{frame.lineno}" if frame else ""
        summary = " ".join(str(error).split())[:300]
        raise UsageError(f"{name} raised {type(error).__name__}{location} {situation}: {summary}") from error
