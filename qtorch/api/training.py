"""`qtorch.train`: start or resume a run, and return what it learned."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qtorch.api.offline_training import OfflineTraining, train_offline
from qtorch.api.recorder import CurveRecorder, RunWriter
from qtorch.api.resuming import create_resumed_plan, read_config_edits, restore_trainer, select_checkpoint
from qtorch.api.stored_settings import format_code_flags, merge_config_file
from qtorch.api.summary import create_result
from qtorch.config.schema import Settings, parse_settings, serialize_settings
from qtorch.errors import UsageError
from qtorch.evaluation.failures import FailureLog
from qtorch.inference.policy import Policy
from qtorch.reporting.console import quote_argument
from qtorch.reporting.history import Frame, ValueHistory
from qtorch.reporting.layouts import StateLayout
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike, create_directory, lock_directory, require_empty_directory
from qtorch.training.callbacks import Observer
from qtorch.training.plan import create_plan
from qtorch.training.trainer import Trainer
from qtorch.types import Curves, EnvSpec


@dataclass(frozen=True, repr=False)
class Run:
    """A finished training. It can be passed wherever its directory can, as in `qtorch.load(run)`."""

    path: Path | None
    settings: Settings
    result: dict[str, Any]  # as in result.json
    curves: Curves  # for each TensorBoard tag: (step, mean, standard deviation)
    layout: StateLayout | None
    frames: list[Frame]
    _trainer: Trainer

    @property
    def env_spec(self) -> EnvSpec:
        return self._trainer.plan.env_spec

    @property
    def scores(self) -> Tensor:
        """Each learner's final greedy return, [L]: exact where the model is known; NaN if it failed."""
        return self._trainer.scores

    @property
    def episode_returns(self) -> Tensor:
        """[L, episodes], in the order in which they ended, padded with NaN."""
        return self._get_episodes()[0]

    @property
    def episode_lengths(self) -> Tensor:
        return self._get_episodes()[1]

    def _get_episodes(self) -> Tensor:
        if not self.settings.keep_episodes:
            raise UsageError("this run did not keep its episodes; train with keep_episodes=True")
        return self._trainer.collector.statistics.get_episodes()[..., : self.settings.episodes]

    def policy(self, learner: int = 0, best: bool = False) -> Policy:
        return self._trainer.create_policy(learner, best)

    def __fspath__(self) -> str:
        if self.path is None:
            raise UsageError("this run was trained with save=False, so it has no directory; use run.policy()")
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({self.settings.agent}, {self.settings.env}, {self.scores.nanmean():.5g}, {self.path})"


class OfflineRun(Run):
    """A run with `data`. It has one learner, and `policy(best=True)` is its final policy."""

    _training: OfflineTraining

    def __init__(self, training: OfflineTraining) -> None:
        arguments: Any = (
            training.path,
            training.plan.settings,
            training.result,
            training.curves,
            None,
            [],
            None,
        )
        super().__init__(*arguments)
        self._training = training

    @property
    def env_spec(self) -> EnvSpec:
        if self._training.plan.adapter is None:
            raise UsageError("this run was trained on data, with no env")
        return self._training.plan.adapter.env_spec

    @property
    def scores(self) -> Tensor:
        """The return in `env` if there is one, or else the estimate; NaN if there is neither."""
        keys = [key for key in ("exact_return", "greedy_return", "estimated_value") if key in self.result]
        return torch.tensor([self.result[keys[0]] if keys else torch.nan], dtype=torch.float64)

    def policy(self, learner: int = 0, best: bool = False) -> Policy:
        FailureLog(1).require_learner(learner)
        return self._training.policy

    def __repr__(self) -> str:
        return f"Run({self.settings.agent}, {self.settings.data}, {self.scores[0]:.5g}, {self.path})"


def train(
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    config: PathLike | None = None,
    save: bool = True,
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Run:
    """Train, with the flags of `qtorch train` as keywords. With save=False nothing is written.

    `env` may also be a function that returns an environment, or a FiniteMDP; `agent` may be your own class.
    """
    overrides = parse_settings(settings)
    if not isinstance(observers, Sequence) or not all(isinstance(each, Observer) for each in observers):
        raise UsageError("observers must be a list of qtorch.Observer instances")
    if resume is not None and (out is not None or config is not None or not save):
        raise UsageError(
            "--resume continues in the run's own directory, with its own settings; drop --out and --config"
        )
    directory = None if out is None else Path(out).expanduser()
    with ExitStack() as after_unlock, ExitStack() as stack:
        checkpoint, writer, is_extension = None, None, False
        if resume is None:
            if directory is not None:
                require_empty_directory(directory)
            overrides = merge_config_file(config, overrides)
            if "data" in overrides:
                return OfflineRun(train_offline(overrides, directory, save, observers))
            plan = create_plan(overrides)
        else:
            directory = Checkpoint(resume).directory
            stack.enter_context(lock_directory(directory))
            main_checkpoint = Checkpoint(directory)  # again, now that no other process can replace it
            if "data" in main_checkpoint.overrides | overrides:
                raise UsageError("--resume does not apply to learning from --data; start a new run")
            overrides = read_config_edits(main_checkpoint) | overrides
            checkpoint, is_extension = select_checkpoint(main_checkpoint, overrides), main_checkpoint.finished
            if checkpoint is not main_checkpoint:
                main_checkpoint.close()
            plan = create_resumed_plan(checkpoint, overrides)
        value_history = ValueHistory(plan.env_spec, plan.settings)
        trainer = stack.enter_context(Trainer(plan, observers, visit_indexer=value_history.visit_indexer))
        recorder = CurveRecorder(trainer, value_history)
        interrupted = stack.enter_context(_defer_signals())
        if checkpoint is not None:
            restore_trainer(trainer, checkpoint)
            recorder.restore(checkpoint)
            checkpoint.close()
        elif save:
            directory = create_directory(directory, f"{plan.settings.agent}_{plan.env_spec.name}")
            stack.enter_context(lock_directory(directory))
            require_empty_directory(directory)
        trainer.observers.insert(0, recorder)
        if directory is not None and save:
            trainer.observers.append(
                writer := RunWriter(trainer, recorder, directory, checkpoint, is_extension)
            )

        try:
            trainer.run(interrupted.is_set)
        except Exception as error:
            if writer and isinstance(error, UsageError) and checkpoint is None and writer.saved_step == 0:
                after_unlock.callback(
                    writer.discard
                )  # it holds no progress, and would block the corrected command
            elif writer:
                writer.record_crash(error)
            raise
        result = create_result(trainer, recorder.curves, value_history.frames)
        if writer:
            writer.finish(result)
        if not trainer.finished:
            arguments = quote_argument(directory or "") + format_code_flags(serialize_settings(plan.settings))
            hint = f"; continue with --resume {arguments}" if writer else ""
            raise KeyboardInterrupt(f"interrupted at step {trainer.step:,}{hint}")
        path = writer.directory if writer else None
        return Run(
            path, plan.settings, result, recorder.curves, value_history.layout, value_history.frames, trainer
        )


@contextmanager
def _defer_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM wait until the run can be saved. A second signal does not wait."""
    interrupted = threading.Event()

    def handle_signal(number: int, frame: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
