"""Recording a training: curves and frames in memory, and events and checkpoints in its directory."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qtorch.config.toml_file import format_toml
from qtorch.errors import UsageError
from qtorch.reporting.history import ValueHistory, summarize_metrics
from qtorch.reporting.state_images import StateRenderer
from qtorch.reporting.tensorboard import EventLog
from qtorch.storage import run_directory as files
from qtorch.storage.checkpoint import Checkpoint, write_config, write_tensors
from qtorch.storage.run_directory import CHECKPOINT, CONFIG, EXTENSION, MDP, RESULT
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.log_trainer import LogTrainer
from qtorch.training.trainer import Trainer
from qtorch.types import Curves, prefix_keys

CHECKPOINT_SECONDS = 3.0


class Recorder(Observer):
    """Keeps the curves and the frames. With a `directory`, whose lock the caller holds, it stores the run."""

    def __init__(
        self,
        trainer: Trainer | LogTrainer,
        history: ValueHistory | None,
        directory: Path | None,
        source: Checkpoint | None,
    ) -> None:
        """`source` is the checkpoint that the trainer was restored from."""
        self._trainer, self._history, self._has_config = trainer, history, False
        self._was_finished, self._has_progress = trainer.finished, source is not None
        # While a finished run is extended, its own files stay as they are.
        self._is_extension = source is not None and (source.finished or source.path.name == EXTENSION)
        self.curves: Curves = {}
        self._last_image_step, sizes, first_step = 0, {}, 0
        if source and history:
            with source.report_corruption():
                history.load_state_dict(source.read_tensors("history."))
                self.curves, self._last_image_step = source.curves, source.notes["drawn"]
                sizes, first_step = source.notes["events"], source.step + 1
            source.close()
        settings = trainer.plan.settings
        self._events = EventLog(directory, settings, sizes, first_step=first_step) if directory else None
        if isinstance(trainer, Trainer) and not trainer.finished:
            self.save()

    def on_snapshot(self, snapshot: Snapshot) -> None:
        points = summarize_metrics(snapshot.step, snapshot.metrics)
        for tag, point in points.items():
            self.curves.setdefault(tag, []).append(point)
        if self._events:
            self._events.add_scalars(points)

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        trainer, history = self._trainer, self._history
        if not isinstance(trainer, Trainer):
            return
        visits = None if 0 in trainer.failures.reasons else trainer.collector.visits
        if is_block_end and visits and history and history.is_frame_due(step, progress):
            history.add_frame(step, trainer.create_policy(0), visits.visit_counts)
            self._log_images(history, step, progress)
        if self._events and not trainer.finished and time.monotonic() >= self._next_save_time:
            self.save()

    def _log_images(self, history: ValueHistory, step: int, progress: float) -> None:
        """Only a few frames: each at ten times the step of the previous one, or half of the run later."""
        layout, frame = history.layout, history.frames[-1]
        elapsed_fraction = (step - self._last_image_step) / step * progress
        is_early = step >= 10 * self._last_image_step and progress >= 0.001
        if self._events and layout and (progress == 1 or is_early or elapsed_fraction >= 0.5):
            for tag, of_visits in (("policy/values", False), ("policy/visits", True)):
                self._events.add_image(tag, step, StateRenderer(layout, [frame], of_visits).render(frame))
            self._last_image_step = step

    def save(self, result: dict[str, Any] | None = None) -> None:
        """`result` is given at the end of training, or at an interruption."""
        if self._events is None:
            return
        start_time, trainer, directory = time.monotonic(), self._trainer, self._events.directory
        settings, env_spec, masks = trainer.plan.settings, trainer.plan.env_spec, trainer.get_masks()
        if result and trainer.finished and not self._was_finished:
            self._events.add_result(result)
        history = self._history.state_dict() if self._history else {}
        tensors = prefix_keys(run=trainer.state_dict(), history=history)
        tensors |= {} if masks is None else {"masks": masks}
        notes = {
            "settings": format_toml(settings),
            "observations": asdict(env_spec.observations),
            "actions": asdict(env_spec.actions),
            "family": env_spec.family,
            "fingerprint": env_spec.fingerprint,
            "failures": trainer.failures.reasons,
            "curves": self.curves,
            "drawn": self._last_image_step,
            "events": self._events.get_file_sizes(),
        }
        if not isinstance(trainer, Trainer):
            notes |= {"result": result, "fallback_action": trainer.fallback_action}
        if self._is_extension and not (result and trainer.finished):
            write_tensors(directory / EXTENSION, tensors, notes)
        else:
            with files.report_write_errors(directory):
                if not self._has_config:  # only once, so that an edit during the run is kept for a resume
                    write_config(directory, settings, env_spec)
                    self._has_config = True
                if result is None:
                    (directory / RESULT).unlink(missing_ok=True)
                write_tensors(directory / CHECKPOINT, tensors, notes)
                (directory / EXTENSION).unlink(missing_ok=True)
            if result:
                files.write_atomically(directory / RESULT, files.format_json(result))
        self._has_progress |= trainer.step > 0
        # However large the run, saving takes at most 5% of the time.
        self._next_save_time = start_time + max(CHECKPOINT_SECONDS, 21 * (time.monotonic() - start_time))

    def record_error(self, error: Exception) -> None:
        """The state is inconsistent in the middle of a step, so the latest checkpoint stays.

        A refused run that holds no progress is removed, because it would block the corrected command.
        """
        if self._events and isinstance(error, UsageError) and not self._has_progress:
            for name in (CONFIG, MDP, CHECKPOINT, self._events.path.name):
                (self._events.directory / name).unlink(missing_ok=True)
        elif self._events and self._has_config:
            result = {"finished": False, "error": repr(error)[:300]}
            files.write_atomically(self._events.directory / RESULT, files.format_json(result))
