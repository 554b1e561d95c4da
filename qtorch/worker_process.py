"""A worker process that runs functions for its parent, fails independently, and exits with its parent.

`multiprocessing` would import the caller's script again in each worker. The pools of `concurrent.futures` and
loky fail every pending task when one worker dies, and a call through loky takes nine times as long.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

import cloudpickle

_EXIT_TIMEOUT_SECONDS = 3
_WORKER_CODE = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve_calls()"


class WorkerExitError(Exception):
    """The worker process exited before it replied."""


class WorkerProcess:
    """The parent's side. The processes exchange pickles over the worker's standard streams."""

    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-u", "-c", _WORKER_CODE, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C then reaches only the parent, which finishes its step and saves.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.pending_count = 0  # the calls without a result; it stays above 0 after a crash

    def send(self, function: Callable, *arguments: Any) -> None:
        """Start `function(context, *arguments)`, where `context` is the worker's WorkerContext."""
        self.pending_count += 1
        with suppress(OSError):  # `receive` reports a crash
            self._process.stdin.write(pickle.dumps((function, arguments)))
            self._process.stdin.flush()

    def receive(self, report_progress: Callable[[float], Any] = lambda fraction: None) -> Any:
        """Return the result of the oldest pending call, or raise its exception."""
        try:
            while (reply := pickle.load(self._process.stdout))[0] == "progress":
                report_progress(reply[1])
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise WorkerExitError(f"the worker process {cause}") from None
        self.pending_count -= 1
        if reply[0] == "error":
            raise reply[1]
        return reply[1]

    def kill(self) -> None:
        self._process.kill()

    def request_exit(self) -> None:
        """Return at once. An idle worker releases its resources, and a busy one is killed."""
        if self.pending_count:
            self.kill()
        with suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        self.request_exit()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_SECONDS)
        self.kill()
        self._process.wait()
        self._process.stdout.close()


class WorkerContext(ExitStack):
    """The worker's side. It is closed when the worker exits."""

    state: Any = None  # whatever one call keeps for the following ones

    def __init__(self) -> None:
        super().__init__()
        self.requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # what a call prints must not enter the replies

    def send_reply(self, reply: bytes) -> None:
        try:
            self._replies.write(reply)
            self._replies.flush()
        except OSError:  # the parent has exited
            os._exit(1)

    def report_progress(self, fraction: float) -> None:
        self.send_reply(pickle.dumps(("progress", fraction)))


def serve_calls() -> None:
    """The main function of a worker."""
    calls: SimpleQueue[tuple[Callable, tuple] | None] = SimpleQueue()

    def read_calls() -> None:
        """The pipe closes however the parent exits. A parent id would be a launcher's in a Windows venv."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    calls.put(pickle.load(context.requests))
        finally:
            calls.put(None)
            time.sleep(_EXIT_TIMEOUT_SECONDS)  # the main thread may be blocked in a call
            os._exit(1)

    with WorkerContext() as context:
        threading.Thread(target=read_calls, daemon=True).start()
        for function, arguments in iter(calls.get, None):
            try:
                reply = pickle.dumps(("result", function(context, *arguments)))
            except Exception as error:
                reply = _serialize_error(error)
            context.send_reply(reply)


def _serialize_error(error: Exception) -> bytes:
    note = f"Raised in a worker process:\n{traceback.format_exc()}"
    try:
        error.add_note(note)
        reply = cloudpickle.dumps(("error", error))
        pickle.loads(reply)
    except Exception:  # not every exception survives pickling
        reply = pickle.dumps(("error", RuntimeError(note)))
    return reply
