"""A run's checkpoint: one tensor file that holds the whole run. docs/runs.md describes the format."""

__lazy_modules__ = ["qtorch.storage.migrations"]

from pathlib import Path

from torch import Tensor

from qtorch.config.toml_file import parse_toml
from qtorch.errors import UsageError
from qtorch.logs.labels import restore_spaces
from qtorch.storage.migrations import convert_checkpoint
from qtorch.storage.run_directory import CHECKPOINT, SWEEP, PathLike
from qtorch.storage.tensor_file import VERSION, TensorFile
from qtorch.types import Curves, StateDict, select_wrapper_state

_MAX_VERIFIED_BYTES = 2**26  # a smaller file is verified whole; a larger one, as its tensors are read


class Checkpoint(TensorFile):
    def __init__(self, run: PathLike, file_name: str = CHECKPOINT) -> None:
        run = Path(run).expanduser()
        self.directory = run.parent if run.name == CHECKPOINT else run
        if (run / SWEEP).exists():
            raise UsageError(f"{run} is a sweep, not a run; its winner is the run {run / 'best'}")
        if not (self.directory / file_name).is_file():
            problem = (
                f"holds no {file_name}"
                if run.is_dir()
                else "is not a directory"
                if run.exists()
                else "does not exist"
            )
            raise UsageError(f"{run} {problem}; name a run's directory, such as one under runs/")
        super().__init__(self.directory / file_name)
        self._converted: StateDict = {}
        with self.report_corruption():
            self.overrides = parse_toml(self.notes["settings"], self.path)
            self.observations, self.actions = restore_spaces(self.notes)
            if self.version < VERSION:
                self._converted = convert_checkpoint(
                    self.version, self.read_tensors(), self.overrides, self.observations, self.actions.size
                )
                self.names = list(self._converted)
            self.is_from_log = "data" in self.overrides
            self.finished = any(name.startswith("run.final.") for name in self.names)
            self.failures = {int(learner): str(reason) for learner, reason in self.notes["failures"].items()}
            self.step = int(self.read_tensor("run.schedule.steps").max())
        if self.path.stat().st_size <= _MAX_VERIFIED_BYTES:
            self.read_tensors()

    def read_tensor(self, name: str) -> Tensor:
        return self._converted[name].clone() if self._converted else super().read_tensor(name)

    @property
    def curves(self) -> Curves:
        """JSON has no NaN or infinity, so those are stored as null."""
        with self.report_corruption():
            return {
                tag: [(step, *(float("nan") if x is None else x for x in values)) for step, *values in points]  # type: ignore[misc]
                for tag, points in self.notes["curves"].items()
            }

    def read_weights(self, best: bool = False) -> StateDict:
        """Return every learner's final or best weights, each [L, ...]."""
        weights = self.read_tensors("run.best." if best else "run.weights.")
        if not weights:
            raise UsageError(
                f"{self.directory} has no best policy: it was stopped before its first evaluation"
            )
        for name, tensor in weights.items():
            nan_learners = tensor.isnan().reshape(len(tensor), -1).any(1).nonzero()[:, 0].tolist()
            if self.finished and set(nan_learners) - self.failures.keys():
                raise UsageError(f"{self.path} is corrupt: the weights {name!r} contain NaN")
        return weights

    def read_history(self) -> StateDict:
        """Return the frames of the first learner's values."""
        return self.read_tensors("history.")

    def read_masks(self) -> Tensor | None:
        return self.read_tensor("masks") if "masks" in self.names else None

    def read_wrapper_state(self, learner: int | None) -> StateDict:
        return select_wrapper_state(self.read_tensors("run.wrappers."), learner)

    def get_warning(self) -> dict[str, str]:
        """Return the entry that a report on an unfinished run must include."""
        return (
            {}
            if self.finished
            else {"unfinished": f"this checkpoint is from step {self.step:,}; train --resume continues it"}
        )
