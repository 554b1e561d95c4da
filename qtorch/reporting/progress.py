"""The progress display: one updating line on a terminal, and occasional lines when output is piped."""

import io
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

_TERMINAL_INTERVAL_SECONDS = 0.25
# Piped output gets its first line after the first interval, which then doubles up to the maximum.
_PIPED_INTERVAL_SECONDS, _MAX_PIPED_INTERVAL_SECONDS = 2.0, 60.0
_FIRST_NOTE = "loading and compiling"
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {elapsed} elapsed, {remaining} left{postfix}"


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the completed fraction and a note. It is cheap enough for every step.

    A thread prints, so the elapsed time advances even while a slow environment or a compiler blocks.
    """
    is_terminal, stop = sys.stdout.isatty(), threading.Event()

    def update(fraction: float, note: str) -> None:
        if bar.postfix == _FIRST_NOTE:  # the rate excludes start-up and the progress before a resume
            bar.reset()
            bar.initial = fraction
        bar.n, bar.postfix = fraction, note

    def display() -> None:
        interval = _TERMINAL_INTERVAL_SECONDS if is_terminal else _PIPED_INTERVAL_SECONDS
        with suppress(BrokenPipeError):  # the main thread gets the same error when it prints the summary
            while not stop.wait(interval):
                if is_terminal:
                    bar.refresh()
                else:
                    print(bar, flush=True)
                    interval = min(2 * interval, _MAX_PIPED_INTERVAL_SECONDS)

    tqdm.set_lock(threading.RLock())  # the default lock starts multiprocessing's resource tracker process
    with tqdm(
        desc=title,
        total=1,
        leave=False,
        file=sys.stdout if is_terminal else io.StringIO(),
        dynamic_ncols=is_terminal,
        bar_format=_LINE_FORMAT + " |{bar:20}|" * is_terminal,
        postfix=_FIRST_NOTE,
    ) as bar:
        thread = threading.Thread(target=display, daemon=True)
        thread.start()
        try:
            yield update
        finally:
            stop.set()
            thread.join()
