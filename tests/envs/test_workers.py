"""`--workers`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from builders import CHILD_ENV, COMMAND, train

import qtorch

ENV_FILE = """
import os, sys, time
import gymnasium
import numpy as np


class Bandit(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,), np.int64), gymnasium.spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault, self.step_count = fault, 0
        with open("instances.txt", "a") as file:
            print(os.getpid(), "torch" in sys.modules, file=file)
        if fault == "hang" and "torch" not in sys.modules:
            time.sleep(60)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(10, size=1), {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 20:
            print("text on standard output")
            if self.fault == "exit":
                os._exit(3)
            if self.fault == "raise":
                raise KeyError("the simulator failed")
        return self.np_random.integers(10, size=1), action, True, False, {}
"""
SMALL = {"env": "bandit.py:Bandit", "steps": 400, "num_envs": 2, "evals": 4}


@pytest.fixture(autouse=True)
def env_file(scratch):
    (scratch / "bandit.py").write_text(ENV_FILE)


def read_worker_ids():
    """Return the processes that created an instance without having imported torch."""
    lines = Path("instances.txt").read_text().splitlines() if Path("instances.txt").exists() else []
    return [int(line.split()[0]) for line in lines if line.endswith("False")]


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_workers_start_once_without_torch_and_give_the_same_result():
    settings = SMALL | {"wrappers": ["gymnasium.wrappers:NormalizeObservation"], "max_states": 50}
    expected, actual = (train(workers=workers, **settings).policy() for workers in (False, True))
    assert actual.q_table().tolist() == expected.q_table().tolist()
    assert {name: x.tolist() for name, x in actual.wrapper_state.items()} == {
        name: x.tolist() for name, x in expected.wrapper_state.items()
    }
    assert len(set(read_worker_ids())) == 4  # two train, one evaluates, and one plays the baselines
    assert not any(map(is_running, read_worker_ids()))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [("exit", qtorch.UsageError, "exited with status 3"), ("raise", KeyError, "the simulator failed")],
)
def test_worker_failure_reaches_the_caller(fault, error, message):
    with pytest.raises(error, match=message):
        train(workers=True, env_args={"fault": fault}, **SMALL | {"num_envs": 1})
    assert not any(map(is_running, read_worker_ids()))


@pytest.mark.skipif(os.name != "posix", reason="the launcher is a shell script")
def test_workers_run_under_a_launcher_as_in_a_windows_venv(scratch, monkeypatch):
    launcher = scratch / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    assert train(workers=True, **SMALL | {"num_envs": 1, "max_states": 10}).scores.item() == 1


def test_unguarded_script_with_a_registered_id_trains_and_sweeps(scratch):
    (scratch / "script.py").write_text(
        ENV_FILE + "\nimport qtorch\n"
        "gymnasium.register('Bandit-v0', '__main__:Bandit')\n"
        "settings = dict(steps=400, num_envs=1, evals=1, workers=True)\n"
        "print(qtorch.train(env=lambda: gymnasium.make('Bandit-v0'), save=False, **settings).scores.item())\n"
        "qtorch.sweep({'gamma': [0.5]}, env='Bandit-v0', seeds=1, out='sweep', **settings)\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], env=CHILD_ENV, text=True, timeout=120)
    assert output.splitlines()[0] == "1.0" and output.count("1.0\n") == 1
    assert qtorch.load("sweep/best")([3]) == 1
    assert len(set(read_worker_ids())) >= 4


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_during_start_leaves_no_traceback_and_no_worker(signal_name):
    signal_number = signal.Signals[signal_name]
    command = [*COMMAND, "train", "--env", "bandit.py:Bandit", "--env-arg", "fault=hang", "--workers"]
    options = {"env": CHILD_ENV, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*command, "--num-envs", "2"], **options) as process:
        try:
            wait_until(lambda: len(read_worker_ids()) == 2)
            os.killpg(process.pid, signal_number)  # as a terminal does
            errors = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    expected = (130, "interrupted\n") if signal_number == signal.SIGINT else (-signal.SIGKILL, "")
    assert (process.returncode, errors) == expected
    wait_until(lambda: not any(map(is_running, read_worker_ids())))
