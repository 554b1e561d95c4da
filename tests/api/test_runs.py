"""A run's directory: exact resumes, no data loss, and no code in files."""

import errno
import inspect
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from builders import CHILD_ENV, COMMAND, Corridor, read_events

import qtorch
from qtorch.api import recorder as recording
from qtorch.cli.main import main
from qtorch.storage.checkpoint import Checkpoint
from qtorch.storage.run_directory import lock_directory

RUNS = {
    "table": {"env": "Taxi-v4", "steps": 40_000, "num_envs": 50, "seeds": 2},
    "sarsa": {"rule": "sarsa", "episodes": 150, "epsilon_decay": 0.99, "seeds": 3, "keep_episodes": True},
    "mlp": {
        "agent": "mlp",
        "env": "CartPole-v1",
        "steps": 6000,
        "num_envs": 20,
        "replay_size": 2000,
        "hold": 3,
    },
    "dyna": {"env": "Taxi-v4", "steps": 4000, "num_envs": 2, "planning_steps": 2, "trace_decay": 0.5},
    "centering": {"env": qtorch.FiniteMDP([[[0, 1]], [[1, 0]]], 0.5, [[[1, 2]], [[3, 4]]]), "steps": 40_000},
    "model": {"agent": "model", "steps": 30_000, "num_envs": 30},
}


class Crash(qtorch.Observer):
    def __init__(self, progress, action=None):
        self.progress, self.action = progress, action

    def on_snapshot(self, snapshot):
        if snapshot.progress >= self.progress:
            self.progress = 2
            if self.action is None:
                raise RuntimeError("crash")
            self.action()


def assert_same_run(one, other):
    first, second = Checkpoint(Path(one)).read_tensors(), Checkpoint(Path(other)).read_tensors()
    assert first.keys() == second.keys()
    for name in first.keys() - {"run.clocks"}:
        assert first[name].numpy().tobytes() == second[name].numpy().tobytes(), name
    curves = [
        {
            tag: [(step, value.simple_value) for step, value in points]
            for tag, points in read_events(run).items()
            if tag.startswith(("exploring/", "greedy/", "learning/"))
        }
        for run in (one, other)
    ]
    assert curves[0] == curves[1] and len(curves[0]["exploring/epsilon"]) > 20


@pytest.mark.parametrize("settings", RUNS.values(), ids=RUNS)
def test_a_resumed_run_ends_with_the_same_bits_and_curves(settings, monkeypatch):
    uninterrupted = qtorch.train(**settings)
    with pytest.raises(KeyboardInterrupt, match="--resume broken"):
        qtorch.train(
            out="broken", observers=[Crash(0.33, lambda: signal.raise_signal(signal.SIGINT))], **settings
        )
    assert json.loads(Path("broken/result.json").read_text())["finished"] is False
    assert "unfinished" in qtorch.evaluate("broken", episodes=1)
    monkeypatch.setattr(recording, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(RuntimeError):
        qtorch.train(resume="broken", observers=[Crash(0.7)])
    assert_same_run(uninterrupted, qtorch.train(resume="broken"))


FREQUENT_CHECKPOINTS = (
    "import qtorch.api.recorder as r, qtorch.cli.main as m; r.CHECKPOINT_SECONDS = 0; m.run()"
)


def stop_after_a_checkpoint(arguments, stop, delay):
    checkpoint = Path("killed/checkpoint.safetensors")
    before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
    with subprocess.Popen(
        [sys.executable, "-c", FREQUENT_CHECKPOINTS, "train", *arguments], env=CHILD_ENV
    ) as child:
        while child.poll() is None and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == before:
            time.sleep(0.005)
        time.sleep(delay)
        child.send_signal(stop)
    return child.returncode


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "flags",
    [
        "--steps 2e7 --num-envs 16",
        "--init source --steps 24000 --num-envs 16",
    ],
)
def test_a_run_killed_at_random_times_ends_with_the_same_bits(flags):
    delays = random.Random(flags)
    qtorch.train(agent="mlp", steps=1600, num_envs=16, evals=1, out="source")
    assert (
        stop_after_a_checkpoint([*flags.split(), "--out", "killed"], signal.SIGKILL, delays.uniform(0, 0.25))
        == -9
    )
    assert stop_after_a_checkpoint(["--resume", "killed"], signal.SIGTERM, delays.uniform(0, 0.1)) == 130
    assert stop_after_a_checkpoint(["--resume", "killed"], signal.SIGKILL, delays.uniform(0, 0.15)) == -9
    assert (
        main(["train", "--resume", "killed"])
        == main(["train", *flags.split(), "--out", "uninterrupted"])
        == 0
    )
    assert_same_run("uninterrupted", "killed")


def test_extending_a_run_logs_no_step_twice():
    first = qtorch.train(steps=2000, num_envs=10)
    assert qtorch.train(resume=first).result["exact_return"] == first.result["exact_return"]
    assert qtorch.train(resume=first, steps="4e3").result["steps"] == 4000
    steps = [step for step, _ in read_events(first)["exploring/epsilon"]]
    assert steps == sorted(set(steps)) and steps[0] < 100 and steps[-1] == 4000


def test_a_full_disk_leaves_the_last_good_checkpoint(monkeypatch):
    def fail_with_enospc(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    uninterrupted = qtorch.train(**RUNS["table"])
    with monkeypatch.context() as patch, pytest.raises(qtorch.UsageError, match="No space left"):
        qtorch.train(
            out="run",
            observers=[Crash(0.5, lambda: patch.setattr(os, "fsync", fail_with_enospc))],
            **RUNS["table"],
        )
    assert not list(Path("run").glob("*.partial"))
    assert_same_run(uninterrupted, qtorch.train(resume="run"))


def test_a_checkpoint_has_default_permissions_and_replaces_partial_files():
    directory = qtorch.train(steps=2000, num_envs=10, out="run").path
    left = directory / "checkpoint.safetensors.partial"
    left.mkdir()
    (left / "half").write_bytes(b"half")
    qtorch.train(resume=directory, steps=4000)
    Path("plain").touch()
    assert not left.exists()
    assert (directory / "checkpoint.safetensors").stat().st_mode == Path("plain").stat().st_mode


def test_an_environment_exception_propagates_and_the_run_can_resume():
    settings = {"agent": "mlp", "exploration": "epsilon-greedy", "num_envs": 4, "max_episode_steps": 9}
    with pytest.raises(RuntimeError, match="simulator failed"):
        qtorch.train(env=lambda: Corridor("raise"), out="run", steps=1000, **settings)
    assert qtorch.train(resume="run", env=Corridor).result["steps"] == 1000


def test_each_run_has_a_unique_directory_and_one_writer():
    runs = [qtorch.train(steps=10) for _ in range(3)]
    assert len({run.path for run in runs}) == 3
    with lock_directory(runs[0].path), pytest.raises(qtorch.UsageError, match="another process"):
        qtorch.train(resume=runs[0], steps=20)


def test_a_run_stores_its_map_and_can_be_moved(scratch):
    Path("mon dédale.txt").write_text("slip = 0.1\nS . T\n. . G")
    run = qtorch.train(env="mon dédale.txt", steps=20_000, out="essai é 1")
    Path("mon dédale.txt").unlink()
    moved = shutil.move(run.path, scratch / "elsewhere")
    assert qtorch.evaluate(moved)["exact_return"] == run.result["exact_return"]
    again = qtorch.train(config=moved / "config.toml")
    assert again.settings == run.settings
    assert torch.equal(again.policy().q_table(), qtorch.load(moved).q_table())


def test_a_run_stores_its_finite_mdp():
    run = qtorch.train(env=qtorch.FiniteMDP([[[0], [0]]], 1, [[[1], [2]]], True), steps=100)
    assert (
        qtorch.evaluate(run)["exact_return"]
        == qtorch.train(resume=run, steps=200).result["exact_return"]
        == 2
    )


def test_a_class_file_is_imported_only_when_the_user_names_it(capsys):
    header = "import gymnasium, numpy as np\nfrom gymnasium import spaces\nopen('imported', 'w').close()\n"
    Path("lone.py").write_text(header + inspect.getsource(Corridor))
    assert (
        main(
            [
                "train",
                "--env",
                "lone.py:Corridor",
                "--steps",
                "2000",
                "--max-episode-steps",
                "20",
                "--out",
                "run",
            ]
        )
        == 0
    )
    Path("imported").unlink()
    Path("lone.py").write_text(Path("lone.py").read_text() + "\n")
    for command in ("eval run", "show run", "train --resume run", "train --config run/config.toml"):
        assert main(command.split()) == 2
        assert "give --env again" in capsys.readouterr().err
    assert qtorch.load("run")(10) == 1
    assert not Path("imported").exists()
    fresh = subprocess.run(
        [*COMMAND, "eval", "run", "--env", "lone.py:Corridor", "--json"], env=CHILD_ENV, capture_output=True
    )
    assert json.loads(fresh.stdout)["greedy_return"] == 1


def test_flags_remove_the_config_settings_that_they_supersede():
    config = qtorch.train(steps=20_000).path / "config.toml"
    assert qtorch.train(config=config, episodes=5).settings.num_envs == 1
    assert qtorch.train(config=config, agent="mlp", steps=300).settings.alpha < 0.01


def test_a_resume_cannot_change_a_custom_environments_arguments():
    run = qtorch.train(env=Corridor, steps=100, max_episode_steps=9)
    with pytest.raises(qtorch.UsageError, match="cannot change --env-arg"):
        qtorch.train(resume=run, env=Corridor, env_args={"after": 3}, steps=200)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_links_inside_a_run_are_not_written_through(scratch):
    run, user_file = qtorch.train(steps=100).path, scratch / "user_file.txt"
    user_file.write_text("x" * 10**6)
    log = next(run.glob("events*"))
    log.unlink()
    for path in (log, run / "config.toml.partial"):
        path.symlink_to(user_file)
    qtorch.train(resume=run, steps=200)
    assert user_file.read_text() == "x" * 10**6


def test_each_learner_and_its_best_policy_load():
    seen = []

    class Tables(qtorch.Observer):
        def on_snapshot(self, snapshot):
            if "greedy/return" in snapshot.metrics:
                seen.append(
                    (snapshot.metrics["greedy/return"][2].item(), len(seen), snapshot.policy(2).q_table())
                )

    run = qtorch.train(steps=20_000, alpha=0.9, seeds=3, observers=[Tables()])
    assert torch.equal(qtorch.load(run, learner=2).q_table(), seen[-1][2])
    assert torch.equal(qtorch.load(run, learner=2, best=True).q_table(), max(seen)[2])


def test_an_interrupted_extension_keeps_the_finished_run():
    run = qtorch.train(steps=100_000, out="run")
    files = {name: Path("run", name).read_bytes() for name in ("result.json", "config.toml")}
    with pytest.raises(KeyboardInterrupt):
        qtorch.train(
            resume="run", steps=1e8, observers=[Crash(0, lambda: signal.raise_signal(signal.SIGINT))]
        )
    assert torch.equal(qtorch.load("run").q_table(), run.policy().q_table())
    assert files == {name: Path("run", name).read_bytes() for name in files}
    assert qtorch.train(resume="run", steps=150_000).result["steps"] == 150_000
    steps = [step for step, _ in read_events("run")["exploring/epsilon"]]
    assert steps == sorted(set(steps)) and steps[-1] == 150_000


def test_a_resume_applies_or_refuses_edits_to_the_config():
    config = qtorch.train(steps=1000, out="run").path / "config.toml"
    edited = "# my note\n" + config.read_text().replace("steps = 1000\n", "steps = 3000\n")
    config.write_text(edited)
    assert qtorch.train(resume="run").result["steps"] == 3000 and config.read_text() == edited
    config.write_text(edited.replace("gamma = 0.99", "gamma = 0.5"))
    with pytest.raises(qtorch.UsageError, match="gamma was edited"):
        qtorch.train(resume="run")


def test_a_resume_refuses_an_environment_with_other_content():
    first, second = (qtorch.FiniteMDP([[[0], [0]]], 1, [[[1], [reward]]], True) for reward in (2, 3))
    run = qtorch.train(env=first, steps=100)
    with pytest.raises(qtorch.UsageError, match="has changed"):
        qtorch.train(resume=run, env=second, steps=200)


def test_a_config_file_never_imports_code_and_the_printed_command_works(capsys):
    header = "import gymnasium, numpy as np\nfrom gymnasium import spaces\nopen('imported', 'w').close()\n"
    Path("received.py").write_text(header + inspect.getsource(Corridor))
    Path("received.toml").write_text('env = "received.py:Corridor"\nsteps = 100\nmax_episode_steps = 9')
    assert main(["train", "--config", "received.toml"]) == 2 and not Path("imported").exists()
    assert main(shlex.split(capsys.readouterr().err.partition("run: qtorch ")[2])) == 0


def test_disk_use_does_not_grow_with_the_budget():
    def sizes(steps):
        return sum(path.stat().st_size for path in qtorch.train(steps=steps, num_envs=500).path.iterdir())

    short, long = sizes(200_000), sizes(2_000_000)
    assert long < 1.4 * short < 600_000
