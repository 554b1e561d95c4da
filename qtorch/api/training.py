"""`qtorch.train`: start or resume a run, and return what it learned."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from qtorch.api.recorder import Recorder
from qtorch.api.stored_settings import format_code_flags, merge_config_file, open_resumed_run
from qtorch.api.summary import create_result
from qtorch.config.schema import Settings, parse_settings, serialize_settings
from qtorch.errors import UsageError, quote_argument
from qtorch.evaluation.baselines import check_rule
from qtorch.inference.policy import Policy
from qtorch.reporting.history import Frame, ValueHistory
from qtorch.reporting.layouts import StateLayout
from qtorch.storage import run_directory
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import PathLike
from qtorch.training.callbacks import Observer
from qtorch.training.log_trainer import LogTrainer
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
    _trainer: Trainer | LogTrainer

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
        if not (self.settings.keep_episodes and isinstance(self._trainer, Trainer)):
            raise UsageError("this run did not keep its episodes; train with keep_episodes=True")
        return self._trainer.collector.statistics.get_episodes()[..., : self.settings.episodes]

    def policy(self, learner: int = 0, best: bool = False) -> Policy:
        return self._trainer.create_policy(learner, best)

    def __fspath__(self) -> str:
        if self.path is None:
            raise UsageError("this run was trained with save=False, so it has no directory; use run.policy()")
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({self.settings.agent}, {self.env_spec.name}, {self.scores.nanmean():.5g}, {self.path})"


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
        raise UsageError("--resume uses the run's own directory and settings; drop --out and --config")
    with ExitStack() as stack:
        directory, checkpoint, history = None, None, None
        if resume is None:
            if output_directory := None if out is None else Path(out).expanduser():
                run_directory.require_empty_directory(output_directory)
            plan = create_plan(merge_config_file(config, overrides))
        else:
            stack.enter_context(run_directory.lock_directory(directory := Checkpoint(resume).directory))
            plan, checkpoint = open_resumed_run(directory, overrides)
        interrupted = threading.Event()
        if plan.dataset is None:
            check_rule(plan.env_spec, plan.settings, plan.code.get("baseline"))
            history = ValueHistory(plan.env_spec, plan.settings)
            trainer: Any = stack.enter_context(Trainer(plan, observers, visit_indexer=history.visit_indexer))
            stack.enter_context(_defer_signals(interrupted))
        else:
            trainer = LogTrainer(plan, observers)
        if checkpoint:
            with checkpoint.report_corruption():
                trainer.load_state_dict(checkpoint.read_tensors("run."), checkpoint.failures)
        elif save:
            name = f"{plan.settings.agent}_{Path(plan.env_spec.name).name}"
            directory = stack.enter_context(run_directory.create_run_directory(output_directory, name))
        trainer.observers.insert(0, recorder := Recorder(trainer, history, directory, checkpoint))
        stack.callback(trainer.observers.clear)  # a reference cycle would keep the replay or the log alive
        try:
            trainer.run(interrupted.is_set)
        except Exception as error:
            recorder.record_error(error)
            raise
        layout, frames = (history.layout, history.frames) if history else (None, [])
        result = create_result(trainer, recorder.curves, frames)
        recorder.save(result)
    if not trainer.finished:
        arguments = quote_argument(directory or "") + format_code_flags(serialize_settings(plan.settings))
        hint = f"; continue with --resume {arguments}" if directory else ""
        raise KeyboardInterrupt(f"interrupted at step {trainer.step:,}{hint}")
    return Run(directory, plan.settings, result, recorder.curves, layout, frames, trainer)


@contextmanager
def _defer_signals(interrupted: threading.Event) -> Iterator[None]:
    """Ctrl-C and SIGTERM wait until the run can be saved. A second signal does not wait."""

    def handle_signal(number: int, frame: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
