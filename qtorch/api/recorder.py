"""Recording a training: curves and frames in memory, and events and checkpoints in its directory."""

import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from qtorch.config.schema import Settings
from qtorch.config.toml_file import format_toml, parse_toml, read_config
from qtorch.evaluation.coverage import compute_coverage
from qtorch.reporting.history import ValueHistory, summarize_metrics
from qtorch.reporting.state_images import render_values, render_visits
from qtorch.reporting.tensorboard import EventLog
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import (
    CHECKPOINT,
    CONFIG,
    EXTENSION,
    LOCK,
    MDP,
    RESULT,
    format_json,
    report_write_errors,
    write_atomically,
)
from qtorch.storage.tensor_file import write_tensors
from qtorch.training.callbacks import Observer, Snapshot
from qtorch.training.trainer import Trainer
from qtorch.types import Curves, prefix_keys

CHECKPOINT_SECONDS = 3.0


class CurveRecorder(Observer):
    """Keeps the curves and the frames, and passes them to the event log if there is one."""

    def __init__(self, trainer: Trainer, value_history: ValueHistory) -> None:
        self._trainer, self.value_history = trainer, value_history
        self.curves: Curves = {}
        self.events: EventLog | None = None
        self.last_image_step = 0

    def restore(self, checkpoint: Checkpoint) -> None:
        with checkpoint.report_corruption():
            self.value_history.load_state_dict(checkpoint.read_history())
            self.curves, self.last_image_step = checkpoint.curves, checkpoint.notes["drawn"]

    def on_snapshot(self, snapshot: Snapshot) -> None:
        metrics, visits = snapshot.metrics, self._trainer.collector.visits
        if "greedy/return" in metrics and visits is not None:
            coverage = compute_coverage(visits.visit_counts, self._trainer.plan.env_spec.mdp)
            metrics = metrics | {"learning/coverage": torch.full_like(metrics["greedy/return"], coverage)}
        points = summarize_metrics(snapshot.step, metrics)
        for tag, point in points.items():
            self.curves.setdefault(tag, []).append(point)
        if self.events:
            self.events.add_scalars(points)

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        trainer, visits = self._trainer, self._trainer.collector.visits
        if (
            is_block_end
            and visits
            and self.value_history.is_frame_due(step, progress)
            and 0 not in trainer.failures.reasons
        ):
            self.value_history.add_frame(step, trainer.create_policy(0), visits.visit_counts)
            self._log_images(step, progress)

    def _log_images(self, step: int, progress: float) -> None:
        """Only a few frames: each at ten times the step of the previous one, or half of the run later."""
        layout, frame = self.value_history.layout, self.value_history.frames[-1]
        elapsed_fraction = (step - self.last_image_step) / step * progress
        is_early = step >= 10 * self.last_image_step and progress >= 0.001
        if self.events and layout and (progress == 1 or is_early or elapsed_fraction >= 0.5):
            self.events.add_image("policy/values", step, render_values(layout, frame))
            self.events.add_image("policy/visits", step, render_visits(layout, frame))
            self.last_image_step = step


class RunWriter(Observer):
    """Writes a run's directory. While a finished run is extended, its own files stay as they are."""

    def __init__(
        self,
        trainer: Trainer,
        recorder: CurveRecorder,
        directory: Path,
        source: Checkpoint | None,
        is_extension: bool,
    ) -> None:
        """`source` is the checkpoint that the trainer was restored from."""
        self._trainer, self._recorder, self.directory = trainer, recorder, directory
        self._is_extension = is_extension and not trainer.finished
        plan, self._was_finished = trainer.plan, trainer.finished
        if not self._is_extension:
            self._write_config()
            with report_write_errors(directory):
                (directory / EXTENSION).unlink(missing_ok=True)
                if not trainer.finished:
                    (directory / RESULT).unlink(missing_ok=True)
        if plan.env_spec.mdp is not None and plan.env_spec.family == "mdp" and source is None:
            write_tensors(directory / MDP, plan.env_spec.mdp.get_arrays(), {})
        sizes, first_step = (source.notes["events"], source.step + 1) if source else ({}, 0)
        self._events = recorder.events = EventLog(directory, plan.settings, sizes, first_step=first_step)
        self.save()

    def _write_config(self) -> None:
        update_config(self.directory / CONFIG, self._trainer.plan.settings)

    def on_progress(self, step: int, progress: float, is_block_end: bool) -> None:
        if time.monotonic() >= self._next_save_time and not self._trainer.finished:
            self.save()

    def save(self) -> None:
        start_time, trainer, recorder = time.monotonic(), self._trainer, self._recorder
        env_spec, masks = trainer.plan.env_spec, trainer.env.get_known_masks()
        tensors = prefix_keys(run=trainer.state_dict(), history=recorder.value_history.state_dict())
        notes = {
            "settings": format_toml(trainer.plan.settings),
            "observations": asdict(env_spec.observations),
            "actions": asdict(env_spec.actions),
            "family": env_spec.family,
            "fingerprint": env_spec.fingerprint,
            "failures": trainer.failures.reasons,
            "curves": recorder.curves,
            "drawn": recorder.last_image_step,
            "events": self._events.get_file_sizes(),
        }
        path = self.directory / (EXTENSION if self._is_extension else CHECKPOINT)
        write_tensors(path, tensors | ({} if masks is None else {"masks": masks}), notes)
        self.saved_step = trainer.step
        # However large the run, saving takes at most 5% of the time.
        self._next_save_time = time.monotonic() + max(
            CHECKPOINT_SECONDS, 20 * (time.monotonic() - start_time)
        )

    def finish(self, result: dict[str, Any]) -> None:
        """Save the state at the end of training, or at an interruption."""
        if self._trainer.finished and not self._was_finished:
            self._events.add_result(result)
        self.save()
        if self._is_extension:
            if not self._trainer.finished:
                return
            self._write_config()
            with report_write_errors(self.directory):
                (self.directory / EXTENSION).replace(self.directory / CHECKPOINT)
                shutil.rmtree(self.directory / f"{CHECKPOINT}.partial", ignore_errors=True)  # left by a crash
        write_atomically(self.directory / RESULT, format_json(result))

    def record_crash(self, error: Exception) -> None:
        """The state is inconsistent in the middle of a step, so the latest checkpoint stays."""
        if not self._is_extension:
            write_atomically(
                self.directory / RESULT, format_json({"finished": False, "error": repr(error)[:300]})
            )

    def discard(self) -> None:
        """Remove the files that this wrote, and the directory if that leaves it empty."""
        for name in (CONFIG, MDP, CHECKPOINT, LOCK, self._events.path.name):
            (self.directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()


def update_config(path: Path, settings: Settings) -> None:
    """Keep a file that already has these settings, and keep a copy of one with comments."""
    text = format_toml(settings)
    if path.is_file() and not path.is_symlink():
        existing = read_config(path)
        if repr(sorted(existing.items())) == repr(sorted(parse_toml(text, path).items())):
            return
        if any("#" in line and line not in text for line in path.read_text("utf-8").splitlines()):
            write_atomically(path.with_name("config.previous.toml"), path.read_bytes())
    write_atomically(path, text)
