import csv
import json
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import ConstantAgent, Corridor, read_events

import qtorch
from qtorch.cli.main import main
from qtorch.sweeps import jobs
from qtorch.sweeps.grid import Configuration
from qtorch.sweeps.jobs import ShardResult
from qtorch.sweeps.results import Outcome

SMALL = {"steps": 2000, "num_envs": 10, "seeds": 3, "evals": 2}


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_configurations_in_one_job_use_their_own_hyperparameters():
    two_goals = {"env": "grid", "env_args": {"map": "A = 1\nAS..G"}}
    result = qtorch.sweep({"gamma": [0.1, 0.9], "epsilon_end": [0, 1]}, save=False, **SMALL | two_goals)
    for outcome in result.outcomes:
        assert outcome.scores.tolist() == pytest.approx([9.8 if outcome.varied["gamma"] == 0.9 else 1] * 3)
        assert outcome.curves["exploring/epsilon"][-1][1] == outcome.varied["epsilon_end"]


def test_command_ranks_configurations_and_writes_outputs(capsys):
    flags = "sweep --env grid --steps 3000 --num-envs 10 --seeds 4 --jobs 1 --out s"
    flags += " --vary alpha=1e-6,0.5 --vary env.slip=0,2"
    assert main(flags.split()) == 0
    assert "failed: the map's slip must be" in capsys.readouterr().out
    rows = read_csv("s/results.csv")
    assert [(row["alpha"], row["slip"], row["status"][:2]) for row in rows[:8]] == [
        ("0.5", "0", "ok")
    ] * 4 + [("1e-06", "0", "ok")] * 4
    assert float(rows[0]["score"]) == pytest.approx(9.5) and rows[-1]["status"].startswith("failed")
    logged = [read_events(directory) for directory in Path("s").iterdir() if list(directory.glob("events*"))]
    assert len(logged) == 2 and all(
        "_hparams_/session_start_info" in run and "greedy/return" in run for run in logged
    )
    assert qtorch.train(config="s/config.toml").settings.alpha == 0.5


def test_exception_fails_only_its_configuration_and_csv_escapes_formulas():
    result = qtorch.sweep(
        {"fault": ["raise", "nan", "=1+1"]}, env=Corridor, max_episode_steps=9, jobs=1, **SMALL
    )
    assert [outcome.failed for outcome in result.outcomes] == [0, 3, 3] and result.outcomes[0].mean == 1
    assert "simulator failed" in str(result) and "reward of nan" in str(result)
    assert (result.path / "results.csv").read_text().splitlines()[1].startswith("'=1+1,")


def test_failing_constructor_or_unsolvable_gamma_affects_no_other_configuration():
    result = qtorch.sweep(
        {"n": [0, 1]}, env=lambda n: Corridor(after=1 // n), max_episode_steps=9, save=False, jobs=1, **SMALL
    )
    assert result.outcomes[0].mean == 1 and "ZeroDivisionError" in result.outcomes[1].failures[0]
    result = qtorch.sweep({"gamma": [0.9, 1]}, env="grid", env_args={"step_reward": 0.1}, save=False, **SMALL)
    assert all(row["exact_return"] == row["score"] for row in result.rows)


def test_interrupted_sweep_resumes_with_only_unfinished_jobs(monkeypatch):
    request = {
        "vary": {"rule": ["q", "sarsa", "double"]},
        "env_args": {"reward_schedule": (1, -1, 0)},
        "jobs": 1,
    } | SMALL
    expected = qtorch.sweep(save=False, **request)
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        qtorch.sweep(
            out="s",
            progress=lambda fraction: fraction > 0.7 and signal.raise_signal(signal.SIGINT),
            **request,
        )
    rerun_jobs, run_job = [], jobs.run_job
    monkeypatch.setattr(jobs, "run_job", lambda job, *rest: rerun_jobs.append(job) or run_job(job, *rest))
    assert qtorch.sweep(resume="s", jobs=1).rows == expected.rows and len(rerun_jobs) == 1
    with pytest.raises(qtorch.UsageError, match="other settings"):
        qtorch.sweep(out="s", **request | {"seeds": 4})


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_ranking_does_not_depend_on_the_reward_scale(scale):
    # Only gamma = 0.9 prefers the far goal. epsilon_end = 1 lowers the exploring return, which breaks ties.
    arguments = {"map": f"A = {scale}\nAS..G", "goal_reward": 2.2 * scale, "step_reward": -0.2 * scale}
    result = qtorch.sweep(
        {"gamma": [0.1, 0.9], "epsilon_end": [0, 1]}, env="grid", env_args=arguments, save=False, **SMALL
    )
    ranking = [tuple(outcome.varied.values()) for outcome in result.outcomes]
    assert ranking == [(0.9, 0), (0.9, 1), (0.1, 0), (0.1, 1)]


def test_setting_that_applies_to_one_compared_agent_is_varied_only_for_it(draw_figures):
    flags = "sweep --env grid --steps 2000 --jobs 1 --out s --vary agent=table,model --vary alpha=0.1,0.5"
    assert main(flags.split()) == 0
    rows = {(row["agent"], row["alpha"], row["status"]) for row in read_csv("s/results.csv")}
    assert rows == {("table", "0.1", "ok"), ("table", "0.5", "ok"), ("model", "-", "ok")}
    assert Path("s/curves.png").exists() and Path("s/sensitivity.png").exists()
    pdf = Path("s/curves.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Subtype /Image" not in pdf and b"/Type3" not in pdf


def test_agent_argument_is_varied_only_for_the_custom_agent():
    def create_agent(setup, width):
        return ConstantAgent(setup)

    vary = {"agent": ["table", create_agent], "agent.width": [1, 2]}
    result = qtorch.sweep(vary, env="grid", steps=2000, num_envs=10, evals=1, jobs=1, out="s")
    assert [outcome.label for outcome in result.outcomes] == [
        "agent=table",
        *(f"agent=create_agent, agent.width={width}" for width in (1, 2)),
    ]


def test_curves_csv_holds_the_plotted_curves():
    result = qtorch.sweep({"alpha": [0.1, 0.5]}, out="s", **SMALL)
    rows = read_csv("s/curves.csv")
    for outcome in result.outcomes:
        own = [r for r in rows if (float(r["alpha"]), r["tag"]) == (outcome.varied["alpha"], "exact/return")]
        points = [(int(row["step"]), float(row["mean"]), float(row["standard_deviation"])) for row in own]
        assert points == outcome.curves["exact/return"]
        margin = 1.96 * outcome.scores.std(ddof=1) / np.sqrt(3)
        assert float(own[-1]["interval_high"]) == pytest.approx(outcome.scores.mean() + margin, rel=1e-4)


@pytest.mark.parametrize("out", [None, "parent/s"])
def test_sweep_whose_configurations_are_all_refused_leaves_no_directory(out):
    with pytest.raises(qtorch.UsageError, match="reward of nan"):  # refused during training
        qtorch.sweep({"alpha": [0.1, 0.5]}, env=Corridor, env_args={"fault": "nan"}, out=out, jobs=1, **SMALL)
    with pytest.raises(qtorch.UsageError, match="slip"):  # refused during planning
        qtorch.sweep({"slip": [2, 3]}, env="grid", out=out)
    assert list(Path().iterdir()) == []


def test_sweep_that_only_crashed_keeps_its_traceback_and_accepts_the_corrected_command():
    request = {"env": Corridor, "max_episode_steps": 9, "out": "s", "jobs": 1} | SMALL
    with pytest.raises(qtorch.UsageError, match="tracebacks are in"):
        qtorch.sweep({"alpha": [0.5]}, env_args={"fault": "raise"}, **request)
    assert "RuntimeError" in Path("s/jobs/0.error.txt").read_text()
    assert qtorch.sweep({"alpha": [0.5]}, **request).outcomes[0].mean == 1
    assert not Path("s/jobs/0.error.txt").exists()


def test_resume_restores_values_that_contain_separators():
    maps = ["A = 1\nAS..G", "A = 2\nAS.G"]
    expected = qtorch.sweep({"env.map": maps, "epsilon_end": [0.1]}, env="grid", out="s", jobs=1, **SMALL)
    Path("s/jobs/0.json").unlink()
    assert repr(qtorch.sweep(resume="s", jobs=1).rows) == repr(expected.rows)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"version": 1, "settings": {}, "vary": {"alpha": "0.1"}, "configurations": []}, "earlier qtorch"),
        ({"version": 2, "settings": [], "vary": 1}, "corrupt"),
        ([1], "corrupt"),
    ],
)
def test_unreadable_manifest_is_refused_and_the_directory_is_unchanged(manifest, message):
    files = {"sweep.json": json.dumps(manifest), "results.csv": "alpha,score", "jobs/0.json": "{}"}
    Path("s/jobs").mkdir(parents=True)
    for name, content in files.items():
        Path("s", name).write_text(content)
    for request in ({"resume": "s"}, {"out": "s", "vary": "alpha=0.1"}):
        with pytest.raises(qtorch.UsageError, match=message):
            qtorch.sweep(**request)
    assert {name: Path("s", name).read_text() for name in files} == files


def test_curve_intervals_count_only_the_learners_that_each_point_summarizes(monkeypatch):
    monkeypatch.setattr("qtorch.evaluation.exact._MAX_INTERMEDIATE_STATES", 50)  # 4 learners of 11 states
    qtorch.sweep({"alpha": [0.5]}, out="s", **SMALL | {"seeds": 10})
    first, last = (row for row in read_csv("s/curves.csv") if row["tag"] == "exact/return")
    assert (first["learners"], last["learners"]) == ("4", "10")
    margin = float(first["interval_high"]) - float(first["mean"])
    assert margin == pytest.approx(1.96 * float(first["standard_deviation"]) / np.sqrt(3), rel=1e-4)


def test_shards_are_pooled_as_if_their_learners_had_run_together():
    groups = [np.array([1.0, 5.0]), np.array([2.0, 3.0, 9.0])]
    results = [
        replace(
            ShardResult.from_error(len(x), qtorch.UsageError("")),
            curves={"tag": [(7, x.mean(), x.std(), len(x))]},
        )
        for x in groups
    ]
    scores = np.concatenate(groups)
    pooled = Outcome(Configuration({}, {}, None), results).curve_arrays["tag"]
    assert pooled[:, 0].tolist() == pytest.approx([7, scores.mean(), scores.std(), 5])


def test_varied_value_may_contain_an_equals_sign():
    vary = "env.map=A = 1\nAS,A = 2\nAS"
    assert main(["sweep", "--env", "grid", "--steps", "200", "--vary", vary, "--out", "s"]) == 0
    assert [float(row["score"]) for row in read_csv("s/results.csv")] == [2, 1]
