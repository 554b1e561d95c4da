"""Self-play against exact solutions and fixed opponents. See docs/games.md.

python benchmarks/games.py --problem tictactoe nim --agent table model --seeds 10
"""

import argparse
import time

import numpy as np
from game_problems import Boxes, DiceRace, Nim, TicTacToe, compute_worst_return, solve_game
from pettingzoo.classic import connect_four_v3, tictactoe_v3

import qtorch
from qtorch.config.parsing import parse_literal

STEPS = {"table": 300_000, "model": 50_000, "mlp": 50_000}
CONNECT_FOUR_STEPS, CONNECT_FOUR_GAMES = 600_000, 400


def observe_as_pettingzoo(game, position):
    board, info = game.describe(position)
    planes = np.stack([board == 1, board == 2], -1).reshape(3, 3, 2).astype(np.int8)
    return ({"observation": planes, "action_mask": info["action_mask"]},)


def observe_as_class(game, position):
    observation, info = game.describe(position)
    return observation, info["action_mask"], info["player"]


def check_unbeatable(game, observe=observe_as_class):
    def check(policy):
        returns = [compute_worst_return(game, lambda x: policy(*observe(game, x)), side) for side in (0, 1)]
        return {"passed": min(returns) >= 0}

    return check


def check_minimax(game, tolerance=1e-6):
    """Every reachable position must get an action whose undiscounted value is the best."""
    q = solve_game(game)

    def check(policy):
        regrets = [max(q[x].values()) - q[x][policy(*observe_as_class(game, x))] for x in q]
        return {"passed": max(regrets) <= tolerance, "errors": sum(x > tolerance for x in regrets)}

    return check


def find_winning_columns(board):
    """board: [6, 7, 2], with the mover's pieces first."""
    columns = []
    for column in np.flatnonzero(~board[0].any(-1)):
        own = drop_piece(board, column)[..., 1]
        windows = (own[:, :-3], own[:, 1:-2], own[:, 2:-1], own[:, 3:])
        lines = (
            windows,
            [own[index : index + 3] for index in range(4)],
            [window[index : index + 3] for index, window in enumerate(windows)],
            [window[3 - index : 6 - index] for index, window in enumerate(windows)],
        )
        columns += [column] * any((a & b & c & d).any() for a, b, c, d in lines)
    return columns


def drop_piece(board, column):
    """Return the next board, from the side of the next player."""
    board = board.copy()
    board[5 - board[:, column].sum(), column, 0] = 1
    return board[..., ::-1]


def list_two_ply_columns(board, allowed):
    """Win if possible, and otherwise avoid every move after which the opponent can win."""
    safe = (column for column in allowed if not find_winning_columns(drop_piece(board, column)))
    return find_winning_columns(board) or list(safe) or allowed


def check_connect_four(policy):
    env, generator, result = connect_four_v3.env(), np.random.default_rng(0), {}
    for name, list_columns in (("random", lambda board, allowed: allowed), ("two_ply", list_two_ply_columns)):
        rewards = []
        for index in range(CONNECT_FOUR_GAMES):
            env.reset()
            own_agent = env.possible_agents[index % 2]
            while not any(env.terminations.values()):
                observation = env.observe(env.agent_selection)
                if env.agent_selection == own_agent:
                    env.step(policy(observation))
                else:
                    allowed = np.flatnonzero(observation["action_mask"])
                    env.step(int(generator.choice(list_columns(observation["observation"], allowed))))
            rewards.append(env.rewards[own_agent])
        # Against the random player only wins count. Against the search, a draw is half a point.
        result[name] = np.mean(np.greater(rewards, 0)) if name == "random" else (np.mean(rewards) + 1) / 2
    return {"passed": result["random"] >= 0.98 and result["two_ply"] >= 0.7} | result


PROBLEMS = {  # the environment, and a function that creates its check
    "tictactoe": (TicTacToe, lambda: check_unbeatable(TicTacToe())),
    "tictactoe-absolute": (lambda: TicTacToe(True), lambda: check_unbeatable(TicTacToe(True))),
    "tictactoe-pettingzoo": (tictactoe_v3.env, lambda: check_unbeatable(TicTacToe(), observe_as_pettingzoo)),
    "nim": (Nim, lambda: check_minimax(Nim())),
    "boxes": (Boxes, lambda: check_minimax(Boxes())),
    "dice-race": (DiceRace, lambda: check_minimax(DiceRace(), 0.05)),
    "connect-four": (connect_four_v3.env, lambda: check_connect_four),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problem", nargs="+", choices=PROBLEMS, default=list(PROBLEMS)[:-1])
    parser.add_argument("--agent", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--set", nargs="+", default=[""], help="variants, such as steps=1e4/n_step=3")
    arguments = parser.parse_args()
    for problem in arguments.problem:
        env, create_check = PROBLEMS[problem]
        check = create_check()
        for agent, variant in ((agent, variant) for agent in arguments.agent for variant in arguments.set):
            settings = {"steps": CONNECT_FOUR_STEPS if problem == "connect-four" else STEPS[agent]}
            settings |= {"seeds": arguments.seeds, "seed": arguments.seed, "threads": 1}
            pairs = (each.split("=") for each in variant.split("/") if each)
            start = time.process_time()
            run = qtorch.train(
                env=env, agent=agent, save=False, **settings | {k: parse_literal(x) for k, x in pairs}
            )
            seconds = time.process_time() - start
            results = [check(run.policy(learner)) for learner in range(arguments.seeds)]
            passed_count = sum(result.pop("passed") for result in results)
            details = " ".join(f"{key} {np.round([x[key] for x in results], 3)}" for key in results[0])
            print(
                f"{problem} {agent} {variant}: {passed_count}/{len(results)}, {seconds:.0f} CPU s; {details}",
                flush=True,
            )


if __name__ == "__main__":
    main()
