"""Feeds a training's progress to the terminal, and suggests `--agent model` if its steps are slow."""

import time
from collections.abc import Callable

from qtorch.agents.tabular.definitions import MODEL, TABLE
from qtorch.config.schema import Settings
from qtorch.reporting.console import print_lines
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.types import EnvSpec

_SLOW_STEP_SECONDS = 1e-3
# A shorter interval may be mostly overhead, and a few long ones may be compilations or evaluations.
_MIN_INTERVAL_SECONDS, _MIN_INTERVAL_COUNT = 0.05, 10


class ProgressObserver(Observer):
    """The measured times affect only the terminal's output, never a setting or a result."""

    def __init__(
        self, update: Callable[[float, str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`update` takes the completed fraction and a note."""
        self._update, self._clock = update, clock
        self._score_note, self._learner_count, self._may_suggest_model = "", 1, False
        self._previous: tuple[float, int] | None = None  # time and step
        self._step_seconds: list[float] = []  # in each long interval

    def on_start(self, settings: Settings, env_spec: EnvSpec) -> None:
        self._learner_count = settings.seeds
        self._may_suggest_model = settings.agent == TABLE.name and env_spec.uses_gymnasium

    def on_snapshot(self, snapshot: Snapshot) -> None:
        if "greedy/return" in snapshot.metrics:
            self._score_note = f", greedy return {snapshot.metrics['greedy/return'].nanmean():.4g}"

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        self._update(progress, f"{step:,} steps{self._score_note}")
        if self._may_suggest_model:
            self._check_step_time(step)

    def _check_step_time(self, step: int) -> None:
        now = self._clock()
        (previous_time, previous_step), self._previous = self._previous or (now, step), (now, step)
        if step == previous_step:
            return
        step_seconds = (now - previous_time) / ((step - previous_step) * self._learner_count)
        if step_seconds < _SLOW_STEP_SECONDS:
            self._may_suggest_model = False
        elif now - previous_time >= _MIN_INTERVAL_SECONDS:
            self._step_seconds.append(step_seconds)
        if len(self._step_seconds) == _MIN_INTERVAL_COUNT:
            self._may_suggest_model = False
            print_lines(
                f"hint: a step of this environment takes about {1000 * min(self._step_seconds):,.0f} ms. "
                f"--agent {MODEL.name} plans on the transitions that it has seen, and usually needs far "
                "fewer --steps."
            )
