"""The signed discount, against minimax values and returns worked out on paper."""

import pytest
import torch
from builders import train
from gymnasium import spaces

import qtorch
from benchmarks.game_problems import DiceRace, Nim, solve_game

SMALL = {"gamma": 0.9, "evals": 1, "eval_episodes": 2, "final_episodes": 2}


@pytest.fixture(autouse=True)
def skip_best_response(monkeypatch):
    monkeypatch.setattr("qtorch.training.best_response._play_best_response", lambda *arguments: [0.0])


class ExtraTurnNim(Nim):
    """Emptying a heap costs 0.25, and gives another move."""

    def list_outcomes(self, position, action):
        [(_, successor, _)] = outcomes = super().list_outcomes(position, action)
        if successor and successor[1 + action // self.limit] == 0:
            return [(1, (position[0], *successor[1:]), -0.25)]
        return outcomes


def measure_value_error(game, policy):
    errors = []
    for position, expected in solve_game(game, SMALL["gamma"]).items():
        actual = policy.q_values(game.observe(position), player=position[0])
        errors += [abs(float(actual[action]) - value) for action, value in expected.items()]
    return max(errors)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rule": "double", "trace_decay": 0.8, "planning_steps": 1, "initial_q": 2},
        {"agent": "model"},
        {"agent": "mlp", "n_step": 3, "batch_size": 256, "num_envs": 8},
    ],
    ids=str,
)
def test_values_equal_minimax_in_a_game_with_extra_turns(settings):
    policy = train(env=lambda: ExtraTurnNim((2, 3)), steps=6000, **SMALL | settings).policy()
    assert measure_value_error(ExtraTurnNim((2, 3)), policy) < 0.05


def test_model_learns_a_game_of_chance_that_needs_the_player():
    policy = train(env=lambda: DiceRace(3), agent="model", steps=15_000, **SMALL).policy()
    assert measure_value_error(DiceRace(3), policy) < 0.1
    with pytest.raises(qtorch.UsageError, match=r'pass player=info\["player"\]'):
        policy([0, 0])


def test_trace_changes_sign_with_the_player():
    # The only game has three moves, and the first player wins. With λ = 1, one game teaches all three.
    class SingleStepNim(Nim):
        def list_actions(self, position):
            return [0]

    options = {"episodes": 1, "alpha": 1, "trace_decay": 1, "backend": "eager"}
    policy = train(env=lambda: SingleStepNim((3,)), **SMALL | options).policy()
    assert policy.q_table()[1:, 0].tolist() == pytest.approx([1, -0.9, 0.81])


def test_n_step_return_changes_sign_with_the_player():
    replay = qtorch.ReplayBuffer(spaces.Discrete(9), 1, 4, gamma=0.5, n_step=3, n_step_end=3, is_game=True)
    for state, (reward, sign) in enumerate([(0, -1), (0, -1), (1, -1), (2, 1), (4, -1), (8, -1)]):
        values = (state, 0, float(reward), state + 1, False, False)
        replay.add(qtorch.Transition(*(torch.tensor([[x]]) for x in values), None, torch.tensor([[sign]])))
    batch = replay.sample(64)
    actual = set(
        zip(*(x[0].tolist() for x in (batch.observation, batch.reward, batch.discount)), strict=True)
    )
    assert actual == {(2, 1 - 1 - 1, 0.125), (3, 2 + 2 - 2, 0.125), (4, 4 - 4, 0.25), (5, 8, -0.5)}
