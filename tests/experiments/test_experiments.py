"""Each experiment's finding, on fewer seeds."""

from pathlib import Path

import pytest

from qtorch.cli.main import main
from qtorch.experiments.registry import EXPERIMENTS
from qtorch.experiments.report import Report


def run_experiment(name, seeds, **options):
    EXPERIMENTS[name].run(report := Report(seeds), **options)
    return report


def get_column(report, name):
    return [row[name] for row in report.rows.values() if name in row]


def test_the_command_lists_them_and_runs_one(capsys):
    assert main(["experiment"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)
    assert main(["experiment", "grid", "--seeds", "4", "--out", "here"]) == 0
    assert "4 of 4 learners end on a shortest path, which earns 9.5" in " ".join(
        capsys.readouterr().out.split()
    )
    assert Path("here/grid.png").exists()


def test_tutorial_solves_only_the_deterministic_lake():
    deterministic, slippery = run_experiment("frozen-lake", 6).rows.values()
    assert deterministic["optimal"] == 6 and slippery["greedy"] < slippery["its optimum"] - 0.1


def test_q_iteration_is_stopped_by_a_noisy_evaluation():
    grid, lake = run_experiment("q-iteration", 10).rows.values()
    assert lake["stopped"] >= 3 and lake["their exact return"] < lake["best possible"] < 0.8
    assert grid["optimal"] == 10


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("no-decay", [{"epsilon-high"}]),
        ("alpha", [{"alpha-high"}, {"alpha-low"}]),
        ("low-gamma", [{"gamma-low"}]),
        ("too-few-episodes", [{"budget", "loops"}]),
    ],
)
def test_a_failure_is_diagnosed_and_the_healthy_run_is_not(name, causes):
    diagnoses = get_column(run_experiment(name, 8), "diagnosis")
    assert [set(text.split()) for text in diagnoses] == [{"-"}, *causes]


def test_a_weak_trap_is_only_risked_with_stochastic_moves():
    report = run_experiment("weak-trap", 2)
    risks = get_column(report, "trap -10") + get_column(report, "trap -0.15")
    assert risks == pytest.approx([0, 0, 0.1, 0], abs=0.002)
    assert get_column(report, "diagnosis") == ["-", "weak-trap"]


def test_the_far_goal_wins_from_the_gamma_worked_out_on_paper():
    report = run_experiment("two-goals", 2)
    for name, row in report.rows.items():
        gamma = float(name.split()[1])
        assert (row["greedy"] > 5) == (10 * gamma**5 - 0.1 * sum(gamma**step for step in range(1, 5)) > gamma)
    assert report.paragraphs[-1].endswith("From gamma 0.6 up, G wins.")


def test_slipping_lengthens_the_episodes():
    deterministic, _, stochastic = run_experiment("slippery-grid", 2).rows.values()
    assert deterministic["length"] == 6 and stochastic["length"] > 10
    assert stochastic["greedy"] > 0.98 * stochastic["its optimum"]


def test_a_table_and_a_network_both_solve_the_lake():
    assert min(get_column(run_experiment("table-vs-mlp", 2), "greedy")) > 0.72


def test_figure_3_5():
    values, finding = run_experiment("gridworld-values", 2).paragraphs
    assert values.splitlines()[::4] == ["22.0  24.4  22.0  19.4  17.5", "14.4  16.0  14.4  13.0  11.7"]
    assert float(finding.split()[3]) < 0.01


def test_example_6_6_and_figure_6_3():
    report = run_experiment("cliff", 40, alphas=(0.1, 0.5))
    q, sarsa, _ = get_column(report, "median greedy return")
    assert q == -13 > sarsa
    q, sarsa, expected_sarsa = get_column(report, "exploring, episodes 401 to 500")
    assert -56 < q < -44 and -32 < sarsa < -23 < expected_sarsa
    early = report.rows[0.5]
    assert early["expected-sarsa"] > early["sarsa"] > early["q"] > report.rows[0.1]["q"]


def test_figure_6_5():
    q, double = run_experiment("maximization-bias", 2000).rows.values()
    shares = [float(text.rstrip("%")) for text in (*q.values(), double["by episode 300"])]
    assert shares == pytest.approx([94, 13, 7], abs=2)


def test_figure_8_2():
    counts = get_column(run_experiment("dyna-maze", 30), "episodes until the mean is below 28 steps")
    assert counts == [pytest.approx(25, abs=5), pytest.approx(5, abs=1), pytest.approx(3, abs=1)]


def test_traces_shorten_learning():
    counts = get_column(run_experiment("traces", 30), "episodes until the mean is below 28 steps")
    assert counts[2] < counts[0] / 2 and counts[5] < counts[3] / 2  # λ = 0.9 and 0, for each rule


def test_only_count_based_exploration_solves_deep_sea():
    assert get_column(run_experiment("deep-sea", 3), "optimal") == [0, 0, 3, 3]
