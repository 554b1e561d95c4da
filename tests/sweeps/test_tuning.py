import json
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qtorch
from qtorch.cli.main import main
from qtorch.sweeps import jobs
from qtorch.sweeps.tuning import compare_scores

pytest.importorskip("optuna")

# A pays 1 at once, and G pays 9.8 after three moves, which needs a gamma above 0.33.
TWO_GOALS = {"env": "grid", "env_args": {"map": "A = 1\nAS..G"}, "steps": 4000, "evals": 1, "jobs": 1}


class Deposit(gymnasium.Env):
    """Action 0 pays 1 at the start. Otherwise step 40 pays 1.3, which needs a gamma above 0.9933."""

    observation_space, action_space = spaces.Discrete(41), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        withdraws = self.time == 1 and action == 0
        return self.time, withdraws + 1.3 * (self.time == 40), withdraws or self.time == 40, False, {}


def test_default_search_finds_the_gamma_that_a_late_reward_needs():
    result = qtorch.tune(env=Deposit, agent="model", steps=2000, trials=4, jobs=1, evals=1)
    assert (result.verdict, result.improvement) == ("better", pytest.approx(0.3))
    assert json.loads((result.path / "result.json").read_text())["verdict"] == "better"
    assert qtorch.evaluate(result.path / "best", env=Deposit)["greedy_return"] == pytest.approx(1.3)
    budgets = [(outcome.varied["budget"], len(outcome.scores)) for outcome in result.outcomes]
    assert budgets == [(2000, 4), (2000, 4), (2000, 1), (500, 1)]


def test_command_samples_a_range_and_claims_no_gain_over_equal_defaults(capsys):
    flags = "tune --env grid --steps 8000 --evals 1 --vary gamma=0.8..0.95 --trials 6 --jobs 1 --out t"
    assert main(flags.split()) == 0
    assert "No setting was shown to beat the defaults" in capsys.readouterr().out
    gammas = {line.partition(",")[0] for line in Path("t/results.csv").read_text().splitlines()[1:]} - {"-"}
    assert len(gammas) == 5 and all(0.8 <= float(gamma) <= 0.95 for gamma in gammas)
    assert main(["sweep", "--resume", "t"]) == 2 and "qtorch tune --resume" in capsys.readouterr().err


def test_interrupted_search_resumes_to_the_same_result(monkeypatch):
    request = {"vary": {"gamma": "0.05..0.9", "env.slip": [0, 0.1]}, "trials": 9} | TWO_GOALS
    expected = qtorch.tune(save=False, **request)
    with pytest.raises(KeyboardInterrupt, match="qtorch tune --resume t"):
        qtorch.tune(out="t", progress=lambda x: x > 0.7 and signal.raise_signal(signal.SIGINT), **request)
    rerun_jobs, run_job = [], jobs.run_job
    monkeypatch.setattr(jobs, "run_job", lambda job, *rest: rerun_jobs.append(job) or run_job(job, *rest))
    assert repr(qtorch.tune(resume="t", jobs=1).rows) == repr(expected.rows)
    assert {shard.seeds for job in rerun_jobs for shard in job.shards.values()} == {4}  # only the last round
    with pytest.raises(qtorch.UsageError, match="other settings"):
        qtorch.tune(out="t", **request | {"vary": "gamma=0.1..0.2"})


def test_noise_is_rarely_reported_as_a_gain():
    samples = np.random.default_rng(0).normal(size=(2000, 2, 4))
    assert np.mean([compare_scores(*pair)["verdict"] == "better" for pair in samples]) < 0.02
    # The variances are 5/3 and 0, and Student's quantile for 3 degrees of freedom is 3.182.
    comparison = compare_scores(np.array([1.0, 2, 3, 4]), np.zeros(4))
    assert comparison["improvement_interval"] == pytest.approx((0.446, 4.554), abs=0.01)
    assert compare_scores(np.full(4, 0.1 + 0.2), np.full(4, 0.3))["verdict"] == "unclear"
