"""Two-player games for benchmarks/games.py and the tests, with exact solutions by minimax."""

from functools import cache
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces


class RuleGame(gymnasium.Env):
    """A game given by rules on hashable positions. A position's first element is the player to move.

    `list_outcomes(position, action)` returns (probability, next position or None, the mover's reward).
    """

    step_caches: ClassVar = {}  # instances with equal arguments share one

    def __new__(cls, *arguments, **options):
        game = super().__new__(cls)
        game.cached_steps = cls.step_caches.setdefault((cls, repr((arguments, options))), {})
        return game

    def observe(self, position):
        return np.array(position[1:])

    def describe(self, position):
        mask = np.zeros(self.action_space.n, np.int8)
        mask[self.list_actions(position)] = 1
        return self.observe(position), {"player": position[0], "action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.start
        return self.describe(self.position)

    def step(self, action):
        if (key := (self.position, action)) not in self.cached_steps:
            assert action in self.list_actions(self.position)
            outcomes = self.list_outcomes(*key)
            self.cached_steps[key] = [(*each, *self.describe(each[1] or self.position)) for each in outcomes]
        outcomes = self.cached_steps[key]
        index = self.np_random.choice(len(outcomes), p=[each[0] for each in outcomes]) if outcomes[1:] else 0
        _, self.position, reward, observation, info = outcomes[index]
        return observation, reward, self.position is None, False, info


class TicTacToe(RuleGame):
    """The cells hold 1 for the player to move and 2 for the other; with `absolute`, 1 for player 0."""

    observation_space, action_space, start = spaces.MultiDiscrete([3] * 9), spaces.Discrete(9), (0,) * 10
    lines = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
    metadata: ClassVar = {"render_modes": ["ansi"]}

    def __init__(self, absolute=False):
        self.absolute = absolute

    def observe(self, position):
        return np.array(position[1:]) * (1 if self.absolute else 1 + position[0]) % 3

    def list_actions(self, position):
        return [cell for cell in range(9) if not position[1 + cell]]

    def list_outcomes(self, position, action):
        player, *board = position
        board[action] = mark = player + 1
        has_won = any(board[a] == board[b] == board[c] == mark for a, b, c in self.lines)
        return [(1, None if has_won or all(board) else (1 - player, *board), float(has_won))]

    def render(self):
        cells = [".XO"[mark] if mark else str(cell) for cell, mark in enumerate(self.position[1:])]
        return "\n".join(" ".join(cells[start : start + 3]) for start in (0, 3, 6))


class Nim(RuleGame):
    """Whoever takes the last object wins. Either player can meet most observations."""

    def __init__(self, heaps=(3, 4, 5)):
        self.start, self.limit = (0, *heaps), max(heaps)
        self.observation_space = spaces.MultiDiscrete(np.add(heaps, 1))
        self.action_space = spaces.Discrete(len(heaps) * self.limit)

    def list_actions(self, position):
        return [heap * self.limit + count for heap, size in enumerate(position[1:]) for count in range(size)]

    def list_outcomes(self, position, action):
        player, *heaps = position
        heaps[action // self.limit] -= action % self.limit + 1
        return [(1, (1 - player, *heaps), 0.0) if any(heaps) else (1, None, 1.0)]


class Boxes(RuleGame):
    """Dots and boxes on one row. Completing a box scores 1 and gives another move."""

    def __init__(self, width=3):
        self.boxes = [(box, width + box, 2 * width + box, 2 * width + box + 1) for box in range(width)]
        self.observation_space = spaces.MultiBinary(3 * width + 1)
        self.action_space, self.start = spaces.Discrete(3 * width + 1), (0,) * (3 * width + 2)

    def list_actions(self, position):
        return [edge for edge, is_drawn in enumerate(position[1:]) if not is_drawn]

    def list_outcomes(self, position, action):
        player, *edges = position
        edges[action] = 1
        score = sum(action in box and all(edges[edge] for edge in box) for box in self.boxes)
        return [(1, None if all(edges) else (player if score else 1 - player, *edges), float(score))]


class DiceRace(RuleGame):
    """Action 0 advances by 1. Action 1 advances by 2 with another move, with probability 0.3.

    With `absolute`, the observation has player 0 first, so it does not determine the position.
    """

    action_space, start = spaces.Discrete(2), (0, 0, 0)

    def __init__(self, length=5, absolute=True):
        self.length, self.absolute = length, absolute
        self.observation_space = spaces.MultiDiscrete([length] * 2)

    def observe(self, position):
        return np.array(position[1:] if self.absolute or not position[0] else position[:0:-1])

    def list_actions(self, position):
        return [0, 1]

    def list_outcomes(self, position, action):
        def advance(probability, distance, next_player):
            scores = list(position[1:])
            scores[position[0]] += distance
            has_won = max(scores) >= self.length
            return probability, None if has_won else (next_player, *scores), float(has_won)

        other = 1 - position[0]
        return [advance(0.3, 2, 1 - other), advance(0.7, 0, other)] if action else [advance(1, 1, other)]


def list_positions(game):
    positions, visited = [game.start], {game.start, None}
    for position in positions:
        for action in game.list_actions(position):
            successors = {successor for _, successor, _ in game.list_outcomes(position, action)}
            positions += sorted(successors - visited)
            visited |= successors
    return positions


def solve_game(game, gamma=1.0):
    """Return each action's minimax value in each position, by value iteration."""
    q = {position: dict.fromkeys(game.list_actions(position), 0.0) for position in list_positions(game)}
    change = 1.0
    while change > 1e-9:
        change = 0.0
        for position, values in reversed(q.items()):
            for action, previous in values.items():
                values[action] = _back_up(game, position, action, lambda x: gamma * max(q[x].values()))
                change = max(change, abs(values[action] - previous))
    return q


def _back_up(game, position, action, get_value):
    return sum(
        probability * (reward + (get_value(x) * (1 if x[0] == position[0] else -1) if x else 0))
        for probability, x, reward in game.list_outcomes(position, action)
    )


def compute_worst_return(game, select_action, player):
    """Return the return of `player` against its worst opponent, in a game without cycles."""

    @cache
    def get_value(position):
        actions = [select_action(position)] if position[0] == player else game.list_actions(position)
        return max(_back_up(game, position, action, get_value) for action in actions)

    return get_value(game.start) * (1 if player == game.start[0] else -1)
