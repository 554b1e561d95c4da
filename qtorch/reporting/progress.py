"""The progress display: one updating line on a terminal, and occasional lines when output is piped."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from qtorch.reporting.console import escape_control_characters

_TERMINAL_INTERVAL_SECONDS = 0.25
# Piped output gets its first line after the first interval, which then doubles up to the maximum.
_PIPED_INTERVAL_SECONDS, _MAX_PIPED_INTERVAL_SECONDS = 2.0, 60.0
_BAR_WIDTH = 20


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class ProgressEstimator:
    """The rate is measured from the first update, which excludes start-up and a resumed run's past."""

    def __init__(self, title: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._title, self._clock, self._start_time = title, clock, clock()
        self._first_update: tuple[float, float] | None = None  # time and fraction
        self._last_update = (self._start_time, 0.0, "loading and compiling")

    def update(self, fraction: float, note: str = "") -> None:
        self._last_update = (self._clock(), fraction, note)
        self._first_update = self._first_update or self._last_update[:2]

    def format_line(self, with_bar: bool = False) -> str:
        now, (last_time, fraction, note) = self._clock(), self._last_update
        parts = [f"{_format_duration(now - self._start_time)} elapsed"]
        if self._first_update and 0 < fraction < 1:
            first_time, first_fraction = self._first_update
            if fraction > first_fraction:
                seconds = (1 - fraction) * (last_time - first_time) / (fraction - first_fraction)
                parts.append(f"about {_format_duration(max(0, seconds - (now - last_time)))} left")
        bar = f"[{'#' * int(fraction * _BAR_WIDTH):-<{_BAR_WIDTH}}] " * with_bar
        details = ", ".join([*parts, note] if note else parts)
        return escape_control_characters(f"{self._title}: {bar}{fraction:.0%}, {details}")


def _redraw_line(estimator: ProgressEstimator, stop: threading.Event) -> None:
    length = 0
    while not stop.wait(_TERMINAL_INTERVAL_SECONDS):
        line = estimator.format_line(with_bar=True).ljust(length)[: shutil.get_terminal_size().columns - 1]
        length = len(line)
        print(f"\r{line}\r", end="", flush=True)
    if length:
        print(f"\r{' ' * length}\r", end="", flush=True)


def _print_lines(estimator: ProgressEstimator, stop: threading.Event) -> None:
    interval = _PIPED_INTERVAL_SECONDS
    with suppress(BrokenPipeError):  # the main thread gets the same error when it prints the summary
        while not stop.wait(interval):
            print(estimator.format_line(), flush=True)
            interval = min(2 * interval, _MAX_PIPED_INTERVAL_SECONDS)


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the completed fraction and a note. It is cheap enough for every step.

    A thread prints, so the elapsed time advances even while a slow environment or a compiler blocks.
    """
    estimator, stop = ProgressEstimator(title), threading.Event()
    display = _redraw_line if sys.stdout.isatty() else _print_lines
    thread = threading.Thread(target=display, args=(estimator, stop), daemon=True)
    thread.start()
    try:
        yield estimator.update
    finally:
        stop.set()
        thread.join()
