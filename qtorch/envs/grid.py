"""Grid worlds: a map as a finite MDP, and as the Gymnasium environment `qtorch/Grid-v0`."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from qtorch.config.parsing import make_number_parser
from qtorch.envs.maps import compute_successors, encode_letters, is_goal_letter, read_map
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP

BUILT_IN = "S . . .\n. . T .\n. . . .\n. . . G\n"


def create_grid_mdp(rows: list[str], rewards: Mapping[str, float], slip: float) -> FiniteMDP:
    """`rewards` has the reward for entering a cell, by its letter."""
    letters, letter_rewards = encode_letters(rows), np.zeros(128)
    for letter, reward in rewards.items():
        letter_rewards[ord(letter)] = reward
    is_terminal, is_start = ~np.isin(letters, [*b"S.#"]), letters == ord("S")
    turns, probability = ([0, -1, 1], [1 - slip, slip / 2, slip / 2]) if slip else ([0], [1.0])
    next_state = compute_successors(rows).take((np.arange(4)[:, None] + turns) % 4, 1)
    reward_array = letter_rewards[letters][next_state]
    reward_array[is_terminal] = 0
    return FiniteMDP(
        torch.from_numpy(next_state),
        torch.tensor(probability, dtype=torch.float64).expand(next_state.shape),
        torch.from_numpy(reward_array),
        torch.from_numpy(is_terminal[next_state]),
        torch.from_numpy(is_start / is_start.sum()),
        goals=is_terminal & (letters != ord("T")),
    )


def _parse_option(name: str, value: object, *bounds: float) -> float:
    try:
        return make_number_parser(*bounds)(value)
    except ValueError as expected:
        raise UsageError(f"the map's {name} must be {expected}, not {value!r}") from None


class GridEnv(gymnasium.Env):
    """`map` is a map's text or its rows. The other arguments override the map's own option lines.

    It truncates its own episodes, after `time_limit` steps.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        map: str | Sequence[str] = BUILT_IN,
        step_reward: float | None = None,
        goal_reward: float | None = None,
        trap_reward: float | None = None,
        slip: float | None = None,
        goals: Mapping[str, float] | None = None,
        render_mode: str | None = None,
        name: str = "the map",
    ) -> None:
        extra_goals = (
            {str(key).upper(): value for key, value in goals.items()} if isinstance(goals, Mapping) else {}
        )
        if (goals and not extra_goals) or not all(is_goal_letter(letter) for letter in extra_goals):
            raise UsageError("goals must give a reward for each of some unused letters, such as {A:5,B:2}")
        self.map = read_map(map if isinstance(map, str) else "\n".join(map), name, tuple(extra_goals))
        rows, distance = self.map.rows, self.map.distance

        def get_option(name: str, override: float | None, default: float, *bounds: float) -> float:
            value = self.map.options.get(name, default) if override is None else override
            return _parse_option(name, value, *bounds)

        rewards = dict.fromkeys("S.#", get_option("step_reward", step_reward, -0.1))
        rewards["G"] = get_option("goal_reward", goal_reward, 10)
        # On a large map, a fixed penalty would make the nearest trap cost less than the path to the goal.
        rewards["T"] = get_option("trap_reward", trap_reward, -max(10, distance / 10))
        rewards |= {
            key: _parse_option(f"goal {key}", value) for key, value in (self.map.goals | extra_goals).items()
        }
        self.mdp = create_grid_mdp(rows, rewards, get_option("slip", slip, 0, 0, 1))
        self.time_limit = max(100, 10 * max(distance, len(rows) + len(rows[0])))
        self.observation_space = gymnasium.spaces.Discrete(self.mdp.states)
        self.action_space = gymnasium.spaces.Discrete(4)
        self.render_mode = render_mode
        self._starts = self.mdp.start.nonzero()[:, 0].numpy()
        self._cdf = self.mdp.probability[0, 0].cumsum(0)[:-1].numpy()
        self._tables = [
            array.numpy() for array in (self.mdp.next_state, self.mdp.reward, self.mdp.terminated)
        ]
        self.state, self.elapsed = int(self._starts[0]), 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state, self.elapsed = int(self.np_random.choice(self._starts)), 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        outcome = np.searchsorted(self._cdf, self.np_random.random(), side="right")
        self.state, reward, terminated = (table.item(self.state, action, outcome) for table in self._tables)
        self.elapsed += 1
        return self.state, reward, terminated, self.elapsed >= self.time_limit, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cells = [list(row) for row in self.map.rows]
        row, column = divmod(self.state, len(cells[0]))
        cells[row][column] = "@"
        return "".join(" ".join(row) + "\n" for row in cells)
