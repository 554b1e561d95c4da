"""Recognizing a game, scoring its policy, and playing against it."""

import io

import gymnasium
import numpy as np
import pytest
from pettingzoo.classic import rps_v2, tictactoe_v3

import qtorch
from benchmarks.game_problems import Boxes, DiceRace, Nim, TicTacToe
from qtorch.cli.main import main
from qtorch.envs.games import Game, Opponent
from qtorch.envs.loading import load_env

NIM = {"env": "benchmarks.game_problems:Nim", "env_args": {"heaps": (1, 2)}}  # the first player wins


class FirstPlayerBonus(Nim):
    def list_outcomes(self, position, action):
        outcomes = super().list_outcomes(position, action)
        return [(1, successor, reward * (2 - position[0])) for _, successor, reward in outcomes]


@pytest.mark.parametrize(
    ("env", "needs_player", "has_chance"),
    [
        (lambda: TicTacToe(absolute=True), False, False),
        (Boxes, False, False),
        (lambda: DiceRace(absolute=False), False, True),
        (DiceRace, True, True),
        (FirstPlayerBonus, True, False),
    ],
)
def test_player_enters_the_state_only_if_it_changes_the_outcomes(env, needs_player, has_chance):
    env_spec = load_env({"env": env})
    assert (env_spec.is_game, env_spec.has_chance) == (True, has_chance)
    assert len(env_spec.observations.low) == env().reset()[0].size + needs_player


def test_environment_with_its_own_opponent_is_not_a_game():
    class FixedPlayer(Nim):
        def describe(self, position):
            return super().describe((1, *position[1:]))

    assert not load_env({"env": FixedPlayer}).is_game


class ThreePlayers(Nim):
    def list_outcomes(self, position, action):
        [(_, successor, reward)] = super().list_outcomes(position, action)
        return [(1, successor and ((position[0] + 1) % 3, *successor[1:]), reward)]


def create_modified_pettingzoo(has_third_player=False):
    game = tictactoe_v3.raw_env()
    take_step = game.step
    game.step = lambda action: take_step(action) or game.rewards.update(player_1=1, player_2=1)
    game.possible_agents += ["player_3"] * has_third_player
    return game


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": ThreePlayers}, r'info\["player"\] is 2, not 0 or 1; .* two players'),
        ({"env": lambda: create_modified_pettingzoo(True)}, "has 3 players"),
        ({"env": create_modified_pettingzoo}, "the rewards 1 and 1 do not sum to zero"),
        ({"env": rps_v2.env}, "simultaneous moves"),
        ({"env": rps_v2.parallel_env}, "simultaneous moves"),
        ({"env": lambda num_envs: gymnasium.vector.SyncVectorEnv([Nim] * num_envs)}, "batched game"),
        ({"env": TicTacToe, "agent": "mlp", "memory": True}, "--memory does not apply"),
        ({"env": TicTacToe, "centering": True}, "use --no-centering"),
    ],
)
def test_unsupported_game_is_refused(settings, message):
    with pytest.raises(qtorch.UsageError, match=message):
        qtorch.train(save=False, **settings)


def test_pettingzoo_transitions_have_the_reward_of_the_player_who_moved():
    env = qtorch.make_vector_env(tictactoe_v3.env)
    steps = [env.step(env.observation.new_tensor([[cell]])) for cell in (0, 3, 1, 4, 8, 5)]
    assert [(x.reward.item(), x.discount_sign.item()) for x in steps] == [(0, -1)] * 5 + [(1, -1)]
    assert steps[1].next_mask[0, 0].tolist() == [cell not in (0, 3) for cell in range(9)]
    assert steps[-1].terminated.item() and env.observation_space.paths == [["observation"]]


def test_opponent_may_end_the_game_before_the_first_move():
    env = Opponent(Game(Nim((2,))), side=1, strategy=lambda observation, mask: 1)
    assert env.reset(seed=0)[1]["action_mask"].any()
    assert env.step(0)[1:3] == (-1, True)


def test_summary_and_match_of_a_solved_game(monkeypatch, capsys):
    run = qtorch.train(agent="model", steps=600, final_episodes=400, **NIM)
    result, wins = run.result, {"wins": 1, "draws": 0, "losses": 0}
    assert result["versus_random"]["first"] == result["versus_best_response"]["first"] == wins
    # Only one of the random player's three first moves wins, and then every later move does.
    assert result["versus_random"]["second"]["losses"] == pytest.approx(1 / 3, abs=0.1)
    assert result["versus_best_response"]["second"]["losses"] == 1
    assert (result["exploitability"], result["diagnosis"]) == (0, {})
    assert "versus_random/second/wins" in run.curves and "exploring/return" not in run.curves
    assert qtorch.load(run)(np.array([1, 2])) == 2  # it takes one object from the second heap

    command = ["play", str(run.path), "--env", NIM["env"]]
    for flags, moves, expected in [
        ([], "1\nx\n2\n0\n2\n", "You win."),
        (["--second"], "0\n", "You lose."),
        ([], "", "The input ended"),
    ]:
        monkeypatch.setattr("sys.stdin", io.StringIO(moves))
        assert main(command + flags) == 0
        output = capsys.readouterr().out
        assert expected in output and ("'1' is not a legal move" in output) == moves.startswith("1")


def test_best_response_exposes_an_untrained_policy():
    result = qtorch.train(env=TicTacToe, agent="model", steps=300, evals=1, save=False).result
    assert result["exploitability"] == 1 and list(result["diagnosis"]) == ["exploitable"]
