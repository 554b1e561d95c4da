"""`--workers`: each environment in its own process, which exchanges pickles over its standard streams.

`multiprocessing` would import the caller's main module again in each worker, and with it torch.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from qtorch.envs.encoded_env import EncodedEnv, EnvConstructor
from qtorch.envs.global_random import seed_global_generators
from qtorch.envs.wrapper_statistics import Statistics
from qtorch.errors import UsageError

_CLOSE_TIMEOUT_SECONDS = 3
_PARENT_POLL_SECONDS = 0.5
_WORKER_CODE = (
    "import sys; sys.path[:] = sys.argv[2:]; from qtorch.envs.workers import serve; serve(int(sys.argv[1]))"
)


def serialize_constructor(constructor: EnvConstructor) -> bytes:
    """Include the ids that were registered at run time, because a factory may call `gymnasium.make`."""
    registrations = {}
    for env_id, registration in gymnasium.registry.items():
        entry_point: Any = registration.entry_point
        if not str(entry_point).startswith(("gymnasium.", "qtorch.")):
            with suppress(Exception):  # the environment most likely does not use this id
                if str(entry_point).startswith("__main__:"):
                    entry_point = load_env_creator(entry_point)
                if callable(entry_point):
                    entry_point = partial(_call_pickled, cloudpickle.dumps(entry_point))
                registrations[env_id] = cloudpickle.dumps(replace(registration, entry_point=entry_point))
    try:
        return cloudpickle.dumps((registrations, cloudpickle.dumps(constructor)))
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(f"--workers cannot send this environment to another process: {error}") from None


def _call_pickled(function: bytes, /, **arguments: Any) -> Any:
    """Unpickling is deferred, because it can import any module."""
    return pickle.loads(function)(**arguments)


class WorkerEnv:
    """A proxy for an EncodedEnv in a worker process. A crash is reported like invalid data."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _WORKER_CODE, str(os.getpid()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C reaches only the parent, which finishes its step and saves
        )
        self._pipes: Any = self._process.stdin, self._process.stdout
        self._pending_count, self._error = 0, ""
        self._statistics: Statistics = {}  # the latest that the worker returned

    def send(self, method: str, *arguments: Any) -> None:
        """Start a call, so that several workers run at once. `receive` returns the results in order."""
        self._pending_count += 1
        with suppress(OSError):  # `receive` reports a crash
            self._pipes[0].write(pickle.dumps((method, arguments)))
            self._pipes[0].flush()

    def receive(self, result_after_crash: Any = None) -> Any:
        try:
            result, error = pickle.load(self._pipes[1])
        except (EOFError, pickle.UnpicklingError):
            self._error = f"the environment's worker process exited with status {self._process.wait()}"
            return result_after_crash
        self._pending_count -= 1
        if error is not None:
            raise error
        return result

    def wait_until_started(self) -> None:
        self._statistics = self.receive({})
        if self._error:
            raise UsageError(f"{self._error} while it created the environment")

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Return the result of the `send("reset", seed)` before it."""
        return self.receive((0, True))

    def step(self, action: int) -> tuple[Any, ...]:
        """Return the result of the `send("step", action)` before it."""
        return self.receive() or (0, True, 0.0, True, True, 0, True, self._error)

    def get_statistics(self) -> Statistics:
        if self._statistics and not self._pending_count:  # a call stays pending after a crash
            self.send("get_statistics")
            self._statistics = self.receive(self._statistics)
        return self._statistics

    def load_statistics(self, statistics: Mapping[str, Any], frozen: bool) -> None:
        self.send("load_statistics", statistics, frozen)
        self.receive()

    def request_exit(self) -> None:
        with suppress(OSError):
            self._pipes[0].close()

    def close(self) -> None:
        self.request_exit()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._pending_count else _CLOSE_TIMEOUT_SECONDS)
        self._process.kill()
        self._process.wait()
        self._pipes[1].close()


def serve(parent_id: int) -> None:
    """The main function of a worker. The first call, "create", constructs the environment."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the environment prints must not enter the replies
    threading.Thread(target=_exit_with_parent, args=[parent_id], daemon=True).start()
    env = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(requests)
            try:
                if method == "create":
                    env = _create_env(*arguments)
                    result = env.get_statistics()
                else:
                    if method == "reset":
                        seed_global_generators(arguments[0] ^ 1)  # the environment may seed its own with it
                    result = getattr(env, method)(*arguments)
                reply = pickle.dumps((result, None))
            except Exception as error:
                reply = _serialize_error(error)
            replies.write(reply)
            replies.flush()
    if env is not None:
        env.close()


def _create_env(payload: bytes, time_limit: int | None, seed: int) -> EncodedEnv:
    registrations, constructor = pickle.loads(payload)
    constructor = pickle.loads(constructor)  # first, so that the modules it imports register their own ids
    for env_id, registration in registrations.items():
        with suppress(Exception):
            gymnasium.registry.setdefault(env_id, pickle.loads(registration))
    seed_global_generators(seed)
    return constructor.create_env(time_limit)


def _serialize_error(error: Exception) -> bytes:
    note = f"Raised in a worker process:\n{traceback.format_exc()}"
    try:
        error.add_note(note)
        reply = cloudpickle.dumps((None, error))
        pickle.loads(reply)
    except Exception:  # not every exception survives pickling
        reply = pickle.dumps((None, RuntimeError(note)))
    return reply


def _exit_with_parent(parent_id: int) -> None:
    """An idle worker sees its input close, but one that is blocked in the environment would not."""
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
