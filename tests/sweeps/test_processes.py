"""Sweeps whose jobs run in other processes."""

import inspect
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from builders import CHILD_ENV, COMMAND, ConstantAgent, Corridor

import qtorch
from qtorch.agents.tabular.rules import RULES, Rule

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

TIMEOUT = 300  # seconds; only a failing test waits this long
SMALL = {"steps": 2000, "seeds": 3, "evals": 2, "max_episode_steps": 9}
ENVIRONMENTS = f"""
import os, pathlib, time
import gymnasium, numpy as np
from gymnasium import spaces

{inspect.getsource(Corridor)}

class Exiting(Corridor):
    def __init__(self, exits=False):
        super().__init__()
        self.exits = exits

    def step(self, action):
        if self.exits and self.after < 0:
            print("output of a worker")
            os._exit(3)
        return super().step(action)

class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward

class Blocking(Corridor):
    def step(self, action):
        if self.after < 0:
            pathlib.Path(f"{{os.getpid()}}.pid").touch()
            time.sleep(600)
        return super().step(action)
"""


@pytest.fixture(autouse=True)
def write_environments(scratch):
    Path("custom.py").write_text(ENVIRONMENTS)


def wait_until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_dead_worker_fails_only_its_configuration():
    result = qtorch.sweep({"exits": [True, False]}, env="custom.py:Exiting", num_envs=2, jobs=2, **SMALL)
    assert [(outcome.varied["env.exits"], outcome.failed) for outcome in result.outcomes] == [
        (False, 0),
        (True, 3),
    ]
    assert result.outcomes[0].mean == 1 and "exited with status 3" in str(result)


def test_registered_rule_and_loss_functions_reach_a_worker(monkeypatch):
    def compute_negated_value(next_state):
        return -qtorch.best_value(next_state.q, next_state.mask)

    def compute_loss(batch, online, target):
        raise qtorch.UsageError(f"called in process {os.getpid()}")

    monkeypatch.setitem(RULES, "negated", Rule(compute_negated_value))
    Path("losses.py").write_text("def compute_loss(*_):\n    raise KeyError('from a file')")
    vary = {"agent": ["table", "mlp"], "rule": ["negated", "q"]}
    vary["loss"] = ["losses.py:compute_loss", compute_loss]
    request = {"env": "custom.py:Corridor", "num_envs": 8, "backend": "eager", "warmup": 64, "seeds": 1}
    q, negated, from_file, from_function = qtorch.sweep(vary, jobs=2, save=False, **SMALL | request).outcomes
    assert [(each.varied["rule"], each.mean) for each in (q, negated)] == [("q", 1), ("negated", 0)]
    assert "from a file" in from_file.failures[0]
    assert int(from_function.failures[0].rpartition("called in process ")[2]) != os.getpid()


def test_arguments_of_an_agent_in_a_file_are_swept_on_workers():
    Path("agent.py").write_text(
        f"import torch\n{inspect.getsource(ConstantAgent)}\n"
        "class Signed(ConstantAgent):\n"
        "    def __init__(self, setup, sign, scale):\n"
        "        super().__init__(setup)\n"
        "        self.q *= sign * scale\n"
    )
    request = {"env": "custom.py:Corridor", "agent": "agent.py:Signed", "jobs": 2}
    settings = {"agent_args": {"scale": 2}, "steps": 80, "num_envs": 8, "max_episode_steps": 9}
    result = qtorch.sweep("agent.sign=-1,1", out="s", **request | settings)
    assert [(row["agent.sign"], row["score"]) for row in result.rows] == [(1, 1), (-1, 0)]
    assert qtorch.load("s/best", agent="agent.py:Signed").q_values(10).tolist() == [0, 2, 4]
    assert repr(qtorch.sweep(resume="s", **request).rows) == repr(result.rows)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("signal_name", "worker_state"), [("SIGKILL", "busy"), ("SIGTERM", "starting"), ("SIGINT", "starting")]
)
def test_signal_to_the_parent_ends_the_workers(signal_name, worker_state):
    flags = "sweep --env custom.py:Blocking --vary num_envs=1,2 --steps 1000 --jobs 2 --out s"
    with subprocess.Popen(
        [*COMMAND, *flags.split()], env=CHILD_ENV, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as parent:
        try:
            wait_until(lambda: len(psutil.Process(parent.pid).children()) >= 2)
            workers = psutil.Process(parent.pid).children()
            if worker_state == "busy":
                wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if signal_name == "SIGINT" else os.kill)(parent.pid, signal.Signals[signal_name])
            wait_until(lambda: not any(map(is_running, workers)), timeout=30)
            stderr = parent.communicate(timeout=30)[1]
        finally:
            parent.kill()
    if signal_name == "SIGKILL":
        assert stderr == ""
    else:
        assert parent.returncode == 130
        assert len(stderr.splitlines()) == 1 and "qtorch sweep --resume s" in stderr


def test_broken_executor_stops_the_sweep_with_a_resume_command():
    def fail():
        raise BrokenExecutor

    with (
        ThreadPoolExecutor(1, initializer=fail) as executor,
        pytest.raises(qtorch.UsageError, match="--resume s"),
    ):
        qtorch.sweep({"rule": ["q", "sarsa"]}, executor=executor, out="s", **SMALL)


def test_dask_cluster_survives_a_lost_worker_and_reports_a_lost_scheduler(caplog):
    Path("remote").mkdir()  # the workers' directory, which lacks the environment's file
    request = {"vary": {"num_envs": [2, 4, 5]}, "env": "custom.py:Corridor"} | SMALL
    request["wrappers"] = ["custom.py:Scaled(factor=2)"]
    with ExitStack() as stack:

        def start_dask(*arguments):
            local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *arguments, *local, "--scheduler-file", "address.json"]
            child = subprocess.Popen(command, cwd="remote", env=CHILD_ENV)
            stack.callback(child.wait)
            stack.callback(child.kill)
            return child

        def kill_busy_worker():
            wait_until(lambda: any(client.processing().values()))
            workers[0].kill()
            workers.append(start_dask("worker", "--nthreads", "1", "--no-nanny"))

        # The scheduler selects its own port, and no step depends on how fast another process is.
        scheduler = start_dask("scheduler", "--port", "0")
        workers = [start_dask("worker", "--nthreads", "1", "--no-nanny")]
        with distributed.Client(scheduler_file="remote/address.json", timeout=TIMEOUT) as client:
            address, killer = client.scheduler.address, stack.enter_context(ThreadPoolExecutor(1))
            killed = killer.submit(kill_busy_worker)
            remote = qtorch.sweep(scheduler=address, save=False, **request)
            killed.result()
        workers[1].kill()  # so the next sweep's jobs wait
        stack.enter_context(ThreadPoolExecutor(1)).submit(
            lambda: wait_until(Path("s/sweep.json").exists) and scheduler.kill()
        )
        with pytest.raises(qtorch.UsageError, match=r"lost the connection .* --resume s"):
            qtorch.sweep(scheduler=address, out="s", **request)
    assert [record for record in caplog.records if record.exc_info] == []
    local = qtorch.sweep(jobs=1, out="s", **request)
    assert repr(remote.rows) == repr(local.rows) and len(local.rows) == 9 and local.outcomes[0].mean == 2
