"""Each experiment's finding, on fewer seeds."""

from pathlib import Path

import pytest

from qtorch.cli.main import main
from qtorch.experiments.registry import EXPERIMENTS


def run_experiment(name, seeds, **options):
    return EXPERIMENTS[name](seeds, 0, **options).values


def test_the_command_lists_them_and_runs_one(capsys):
    assert main(["experiment"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(EXPERIMENTS)
    assert main(["experiment", "grid", "--seeds", "4", "--out", "here"]) == 0
    assert "4 of 4 learners end on a shortest path, which earns 9.5" in " ".join(
        capsys.readouterr().out.split()
    )
    assert Path("here/grid.png").exists()


def test_tutorial_solves_only_the_deterministic_lake():
    values = run_experiment("frozen-lake", 6)
    assert values["perfect"] == 6 and values["slippery"] < values["optimum"] - 0.1


def test_q_iteration_is_stopped_by_a_noisy_evaluation():
    values = run_experiment("q-iteration", 10)
    assert (
        values["stopped"] >= 3 and values["exact"] < values["ceiling"] < 0.8 and values["grid_optimal"] == 10
    )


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
    assert [set(run["diagnosis"]) for run in run_experiment(name, 8).values()] == [set(), *causes]


def test_a_weak_trap_is_only_risked_with_stochastic_moves():
    values = run_experiment("weak-trap", 2)
    assert list(values["risks"].values()) == pytest.approx([0, 0.1, 0, 0], abs=0.002)
    assert (values["trap -10"]["diagnosis"], list(values["trap -0.15"]["diagnosis"])) == ({}, ["weak-trap"])


def test_the_far_goal_wins_from_the_gamma_worked_out_on_paper():
    for gamma, share in run_experiment("two-goals", 2).items():
        assert share == (10 * gamma**5 - 0.1 * sum(gamma**step for step in range(1, 5)) > gamma)


def test_slipping_lengthens_the_episodes():
    deterministic, _, stochastic = run_experiment("slippery-grid", 2).values()
    assert (
        deterministic["greedy_length"] == 6
        and stochastic["greedy_length"] > 10
        and stochastic["success_rate"] > 0.99
    )


def test_a_table_and_a_network_both_solve_the_lake():
    assert min(run_experiment("table-vs-mlp", 2).values()) > 0.72


def test_figure_3_5():
    values = run_experiment("gridworld-values", 2)
    assert values["values"][0].tolist() == pytest.approx([22.0, 24.4, 22.0, 19.4, 17.5], abs=0.05)
    assert values["values"][4].tolist() == pytest.approx([14.4, 16.0, 14.4, 13.0, 11.7], abs=0.05)
    assert values["error"] < 0.01


def test_example_6_6_and_figure_6_3():
    values = run_experiment("cliff", 40, alphas=(0.1, 0.5))
    late, early = values["late"], values["early"]
    assert values["greedy"]["q"] == -13 > values["greedy"]["sarsa"]
    assert -56 < late["q"] < -44 and -32 < late["sarsa"] < -23 < late["expected-sarsa"]
    assert early["expected-sarsa", 0.5] > early["sarsa", 0.5] > early["q", 0.5] > early["q", 0.1]


def test_figure_6_5():
    values = run_experiment("maximization-bias", 2000)
    assert (values["q"]["peak"], values["q"]["end"], values["double"]["end"]) == pytest.approx(
        (0.94, 0.13, 0.07), abs=0.02
    )


def test_figure_8_2():
    assert list(run_experiment("dyna-maze", 30).values()) == [
        pytest.approx(25, abs=5),
        pytest.approx(5, abs=1),
        pytest.approx(3, abs=1),
    ]


def test_traces_shorten_learning():
    values = run_experiment("traces", 30)
    assert values["Q(0.9)"] < values["Q(0)"] / 2 and values["SARSA(0.9)"] < values["SARSA(0)"] / 2


def test_only_count_based_exploration_solves_deep_sea():
    assert list(run_experiment("deep-sea", 3).values()) == [0, 0, 3, 3]
