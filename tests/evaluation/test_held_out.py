"""--eval-env-arg: training keeps its own arguments, and every score uses the held-out ones."""

import gymnasium
import pytest
from gymnasium import spaces

import qtorch


class Lever(gymnasium.Env):
    """Action 1 pays `prize`, and action 0 pays 1."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, prize=2.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.prize if action else 1.0, True, False, {}


def test_scores_and_baselines_use_the_held_out_arguments():
    run = qtorch.train(env=Lever, eval_env_args={"prize": -5}, steps=500)
    assert (run.result["greedy_return"], run.result["baselines"]["constant"]) == (-5, 1)
    assert run.curves["exploring/return"][-1][1] > 1
    assert qtorch.evaluate(run, env=Lever)["greedy_return"] == -5
    assert qtorch.evaluate(run, env=Lever, env_args={"prize": 2})["greedy_return"] == 2
    assert qtorch.train(resume=run, env=Lever, steps=600).result["greedy_return"] == -5


def test_sweep_ranks_on_the_held_out_arguments():
    result = qtorch.sweep(
        {"prize": [2, 0]}, env=Lever, eval_env_args={"prize": -5}, steps=500, jobs=1, save=False
    )
    assert [(each.varied["env.prize"], each.mean) for each in result.outcomes] == [(0, 1), (2, -5)]


def test_exact_scores_use_the_held_out_model():
    run = qtorch.train(env_args={"is_slippery": False}, eval_env_args={"is_slippery": True}, steps=20_000)
    assert (
        run.result["optimal_return"] == pytest.approx(0.74016, abs=1e-4) and run.result["exact_return"] < 0.2
    )


@pytest.mark.parametrize(
    ("argument", "message"), [("map_name=8x8", "spaces"), ("slipery=1", "unknown --eval-env")]
)
def test_invalid_held_out_argument_is_refused(argument, message):
    with pytest.raises(qtorch.UsageError, match=message):
        qtorch.train(eval_env_args=argument)
