"""The progress display: one updating line on a terminal, and occasional lines when output is piped."""

import io
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise

from tqdm import tqdm

from qtorch.agents.tabular.definitions import TABLE
from qtorch.config.schema import Settings
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.types import EnvSpec

_TERMINAL_INTERVAL_SECONDS = 0.25
# Piped output gets its first line after the first interval, which then doubles up to the maximum.
_PIPED_INTERVAL_SECONDS, _MAX_PIPED_INTERVAL_SECONDS = 2.0, 60.0
_FIRST_NOTE = "loading and compiling"
_LINE_FORMAT = "{desc}: {percentage:.0f}%, {elapsed} elapsed, {remaining} left{postfix}"
_SLOW_STEP_SECONDS = 1e-3
# A shorter interval may be mostly overhead, and a few long ones may be compilations or evaluations.
_MIN_INTERVAL_SECONDS, _INTERVAL_COUNT = 0.05, 10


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


class ProgressObserver(Observer):
    """Feeds the display, and suggests `--agent model` if steps are slow. No setting depends on the times."""

    def __init__(self, update: Callable[[float, str], None]) -> None:
        """`update` takes the completed fraction and a note."""
        self._update, self._score_note, self._may_suggest_model = update, "", False
        self._samples: list[tuple[float, int]] = []  # the time, and the steps of all learners

    def on_start(self, settings: Settings, env_spec: EnvSpec) -> None:
        self._learner_count = settings.seeds
        self._may_suggest_model = settings.agent == TABLE.name and env_spec.uses_gymnasium

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if "greedy/return" in snapshot.metrics:
            self._score_note = f", greedy return {snapshot.metrics['greedy/return'].nanmean():.4g}"

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        self._update(progress, f"{step:,} steps{self._score_note}")
        now, samples = time.monotonic(), self._samples
        if not self._may_suggest_model or (samples and now - samples[-1][0] < _MIN_INTERVAL_SECONDS):
            return
        samples.append((now, step * self._learner_count))
        if len(samples) > _INTERVAL_COUNT:
            self._may_suggest_model = False
            seconds = min((b[0] - a[0]) / max(1, b[1] - a[1]) for a, b in pairwise(samples))
            if seconds >= _SLOW_STEP_SECONDS:
                tqdm.write(
                    f"hint: a step of this environment takes about {1000 * seconds:,.0f} ms. --agent model "
                    "plans on the transitions that it has seen, and usually needs far fewer --steps."
                )
