"""`--workers`: each environment in its own process."""

from collections.abc import Mapping
from typing import Any

from qtorch.envs.encoded_env import EncodedEnv
from qtorch.envs.global_random import seed_global_generators
from qtorch.envs.user_code import deserialize
from qtorch.envs.wrapper_statistics import Statistics
from qtorch.errors import UsageError
from qtorch.worker_process import WorkerContext, WorkerExitError, WorkerProcess


def _create_env(context: WorkerContext, constructor: bytes, time_limit: int | None, seed: int) -> Statistics:
    seed_global_generators(seed)
    context.state = env = EncodedEnv(deserialize(constructor), time_limit)
    context.callback(env.close)
    return env.get_statistics()


def call_env(context: WorkerContext, method: str, *arguments: Any) -> Any:
    if method == "reset":
        seed_global_generators(arguments[0] ^ 1)  # the environment may seed its own generator with the seed
    return getattr(context.state, method)(*arguments)


class WorkerEnv(WorkerProcess):
    """A proxy for an EncodedEnv. A crash is reported like invalid data.

    `reset` and `step` return the result of an earlier `send(call_env, ...)`, so that all workers run at once.
    """

    def __init__(self, constructor: bytes, time_limit: int | None, seed: int) -> None:
        super().__init__()
        self._error = ""
        self._statistics: Statistics = {}  # the latest that the worker returned
        self.send(_create_env, constructor, time_limit, seed)

    def _receive_or(self, result_after_crash: Any) -> Any:
        try:
            return self.receive()
        except WorkerExitError as error:
            self._error = f"{error}, in the environment"
            return result_after_crash

    def wait_until_started(self) -> None:
        self._statistics = self._receive_or({})
        if self._error:
            raise UsageError(f"{self._error}'s constructor")

    def reset(self, seed: int) -> tuple[Any, Any]:
        return self._receive_or((0, True))

    def step(self, action: int) -> tuple[Any, ...]:
        return self._receive_or(None) or (0, True, 0.0, True, True, 0, True, self._error)

    def get_statistics(self) -> Statistics:
        if self._statistics and not self.pending_count:
            self.send(call_env, "get_statistics")
            self._statistics = self._receive_or(self._statistics)
        return self._statistics

    def load_statistics(self, statistics: Mapping[str, Any], frozen: bool) -> None:
        self.send(call_env, "load_statistics", statistics, frozen)
        self._receive_or(None)
