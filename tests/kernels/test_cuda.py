"""--device cuda, through everything that a user can do. Skipped without a GPU."""

import signal
import subprocess

import gymnasium
import pytest
import torch
from builders import CHILD_ENV, COMMAND, Corridor, run_episodes, train

import qtorch
from qtorch.config.schema import parse_settings
from qtorch.training.plan import create_plan
from qtorch.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

AGENTS = [{}, {"agent": "mlp"}, {"agent": "model"}]
RULES = [{"rule": rule} for rule in ("sarsa", "expected-sarsa", "double")]
SHORT = {"steps": 20_000, "num_envs": 50, "evals": 2}


@pytest.mark.parametrize("options", [*AGENTS, {"compile": True}, {"agent": "mlp", "compile": True}], ids=str)
def test_a_run_learns_and_loads_on_the_cpu(options):
    run = qtorch.train(env="grid", device="cuda", **options)
    assert run_episodes(qtorch.load(run), gymnasium.make("qtorch/Grid-v0")) == pytest.approx(9.5)


@pytest.mark.parametrize("options", [{}, *RULES, {"seeds": 3, "compile": True}, {"agent": "model"}], ids=str)
@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1"])
def test_tables_reach_the_exact_optimum(env, options):
    result = train(env=env, device="cuda", **options).result
    assert result["exact_return"] == pytest.approx(result["optimal_return"], abs=0.02)


@pytest.mark.parametrize("options", AGENTS, ids=str)
@pytest.mark.parametrize("env", ["Taxi-v4", "CartPole-v1", "MountainCar-v0", Corridor])
def test_every_kind_of_environment_trains_and_is_shown(env, options, scratch):
    run = qtorch.train(env=env, device="cuda", seeds=2, keep_episodes=True, **SHORT | options)
    assert run.scores.isfinite().all() and run.episode_returns[:, 0].isfinite().all()
    arguments = {"env": env} if callable(env) else {}
    assert qtorch.evaluate(run, episodes=2, **arguments)["learners"] == 2
    qtorch.show(run, out="shown", **arguments)
    assert list(scratch.glob("shown/*.png"))


def test_a_network_solves_gymnasiums_cartpole():
    run = train(agent="mlp", env="CartPole-v1", device="cuda", seeds=8)
    assert run.scores.median() >= 475
    assert run_episodes(run.policy(int(run.scores.argmax())), gymnasium.make("CartPole-v1"), 3) >= 400


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("num_envs", [1, 20, 1500])
def test_random_play_on_a_deterministic_map_gives_the_exact_values(num_envs, compiled):
    """The sizes take the table's three ways of writing an update."""
    problem = {"env": "grid", "env_args": {"map": "S..\n..G" if num_envs == 1 else "S.G" + "." * 300}}
    settings = {"seeds": 3, "alpha": 1, "epsilon_end": 1, "num_envs": num_envs, "steps": 3000 * num_envs}
    run = train(device="cuda", compile=compiled, gamma=0.9, evals=1, **problem | settings)
    exact = qtorch.solve(gamma=0.9, **problem)["q"].float()
    torch.testing.assert_close(run.policy(2).q_table()[:2].cpu(), exact[:2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, *RULES, {"agent": "mlp", "warmup": 100}], ids=str)
@pytest.mark.parametrize("env", ["Taxi-v4", "CartPole-v1"])
def test_a_step_never_waits_for_the_host(env, options):
    settings = {"env": env, "episodes": 999, "num_envs": 40, "seeds": 2, "device": "cuda", "epsilon_end": 0.1}
    with Trainer(create_plan(parse_settings(settings | options | {"backend": "eager"}))) as trainer:
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.collector.run(20)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert trainer.step == 800


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"rule": "sarsa", "trace_decay": 0.5}, {"planning_steps": 2, "num_envs": 4}], ids=str
)
def test_a_gpu_agrees_with_the_cpu(options, compiled):
    settings = {"env": "Taxi-v4", "steps": 400, "num_envs": 1, "seeds": 3, "evals": 1} | options
    on_cpu, on_gpu = train(backend="eager", **settings), train(device="cuda", compile=compiled, **settings)
    assert on_gpu.result["backend"] == "cuda"
    torch.testing.assert_close(
        on_gpu.policy(2).q_table().cpu(), on_cpu.policy(2).q_table(), atol=1e-3, rtol=0
    )


class Interrupt(qtorch.Observer):
    def on_snapshot(self, snapshot):
        if snapshot.progress >= 0.3:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("options", AGENTS, ids=str)
@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_either_device(first, then, options):
    with pytest.raises(KeyboardInterrupt):
        qtorch.train(env="grid", device=first, out="run", observers=[Interrupt()], **options)
    assert qtorch.train(resume="run", device=then).scores.item() == pytest.approx(9.5)


def test_a_run_opens_on_a_machine_without_a_gpu():
    qtorch.train(env="grid", device="cuda", out="run")
    cpu_only = CHILD_ENV | {"CUDA_VISIBLE_DEVICES": ""}
    for command in ("eval", "show"):
        subprocess.run([*COMMAND, command, "run"], env=cpu_only, check=True)


def test_learners_stop_and_fail_individually():
    run = train(env="grid", device="cuda", seeds=4, stop_at=9.4)
    assert run.scores.tolist() == pytest.approx([9.5] * 4) and run.result["steps"] < run.settings.steps
    with pytest.raises(qtorch.UsageError, match="reward"):
        train(env=lambda: Corridor("nan"), device="cuda", **SHORT)


def test_each_configuration_of_a_sweep_learns_with_its_own_settings():
    two_goals = {"env": "grid", "env_args": {"map": "A = 1\nAS..G"}, "seeds": 3, "device": "cuda"}
    results = qtorch.sweep({"gamma": [0.1, 0.9], "rule": ["q", "double"]}, **SHORT | two_goals)
    for outcome in results.outcomes:
        assert outcome.scores.tolist() == pytest.approx([9.8 if outcome.varied["gamma"] == 0.9 else 1] * 3)
