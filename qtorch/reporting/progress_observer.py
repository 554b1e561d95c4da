"""Feeds a training's progress to the terminal, and suggests `--agent model` if its steps are slow."""

import time
from collections.abc import Callable
from itertools import pairwise

from tqdm import tqdm

from qtorch.agents.tabular.definitions import TABLE
from qtorch.config.schema import Settings
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.types import EnvSpec

_SLOW_STEP_SECONDS = 1e-3
# A shorter interval may be mostly overhead, and a few long ones may be compilations or evaluations.
_MIN_INTERVAL_SECONDS, _INTERVAL_COUNT = 0.05, 10


class ProgressObserver(Observer):
    """The measured times affect only the terminal's output, never a setting or a result."""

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
