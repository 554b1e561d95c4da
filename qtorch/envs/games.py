"""Turn-based, zero-sum games for two players, as Gymnasium environments. docs/games.md has the contract."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qtorch.errors import UsageError
from qtorch.spaces import Actions
from qtorch.spaces.observations import PLAYER_KEY, get_subspaces

type Strategy = Callable[[Any, Any], Any]  # from an observation and its action mask, or None, to an action

_SUPPORTED = "self-play needs a zero-sum game of two players who take turns"


class PettingZooEnv(gymnasium.Env):
    """Both agents of a PettingZoo AEC environment share `step`, which returns the reward of each."""

    def __init__(self, game: Any) -> None:
        self.game, self._agents = game, list(game.possible_agents)
        if len(self._agents) != 2:
            raise UsageError(f"{game} has {len(self._agents)} players; {_SUPPORTED}")
        if not hasattr(game, "agent_iter") or getattr(game, "metadata", {}).get("is_parallelizable"):
            raise UsageError(
                f"{game} has simultaneous moves (it is parallel or parallelizable); {_SUPPORTED}"
            )
        first, second = ((game.observation_space(x), game.action_space(x)) for x in self._agents)
        if first != second:
            raise UsageError(f"the players of {game} need equal spaces, because one Q-function plays both")
        self.observation_space, self.action_space = first

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        agent = self.game.agent_selection
        observation = self.game.observe(agent)
        info = {**self.game.infos.get(agent, {}), "player": self._agents.index(agent)}
        if isinstance(observation, Mapping) and "action_mask" in observation:
            info["action_mask"] = observation["action_mask"]
        return observation, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.game.reset(seed=seed, options=options)
        return self._observe()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        game = self.game
        game.step(action)
        observation, info = self._observe()
        rewards = [game.rewards.get(agent, 0) for agent in self._agents]
        return observation, rewards, any(game.terminations.values()), any(game.truncations.values()), info

    def render(self) -> Any:
        if "ansi" in getattr(self.game, "metadata", {}).get("render_modes", ()):
            self.game.unwrapped.render_mode = "ansi"
            return self.game.render()
        return None

    def close(self) -> None:
        self.game.close()


def create_env(creator: Callable, /, **arguments: Any) -> Any:
    """Call `creator`, and adapt its result if it is a PettingZoo environment."""
    env = creator(**arguments)
    is_pettingzoo = hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env)
    return PettingZooEnv(env) if is_pettingzoo else env


def has_player(info: Mapping[str, Any]) -> bool:
    """An array or a tuple under "player" is no index, but more likely a position."""
    return np.isscalar(info.get("player"))


class Game(gymnasium.Wrapper):
    """Checks the contract, and adds info["discount_sign"]. Each reward is that of the player who moved.

    With `appends_player`, an observation is {"state": the game's observation, PLAYER_KEY: the player}.
    """

    def __init__(self, env: gymnasium.Env, appends_player: bool = False) -> None:
        super().__init__(env)
        self.player, self._appends_player = 0, appends_player
        parts = get_subspaces(space := env.observation_space)
        self._observes_mask = parts.pop("action_mask", None) is not None and bool(parts)
        space = (
            spaces.Dict(parts) if self._observes_mask else space
        )  # encoding skips an entry without a space
        player_space = spaces.Dict([("state", space), (PLAYER_KEY, spaces.Discrete(2))])
        self.observation_space = player_space if appends_player else space

    def _observe(self, observation: Any, info: dict, is_final: bool = False) -> tuple[Any, dict]:
        previous_player = self.player
        if np.isscalar(player := info.get("player")) and player in (0, 1):
            self.player = 1 if player else 0
        elif not is_final:
            raise UsageError(f'info["player"] is {player!r:.40}, not 0 or 1; {_SUPPORTED}')
        info = {**info, "discount_sign": 1.0 if self.player == previous_player else -1.0}
        if self._observes_mask:
            info.setdefault("action_mask", observation["action_mask"])
        return {"state": observation, PLAYER_KEY: self.player} if self._appends_player else observation, info

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        return self._observe(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        reward: Any
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not np.isscalar(reward) and np.shape(reward) == (2,):
            if abs(sum(reward)) > 1e-6 * abs(reward[0]):
                raise UsageError(
                    f"the rewards {reward[0]:g} and {reward[1]:g} do not sum to zero; {_SUPPORTED}"
                )
            reward = reward[self.player]
        observation, info = self._observe(observation, info, terminated)
        return observation, reward, terminated, truncated, info


class Opponent(gymnasium.Wrapper):
    """A Game for one player: `strategy`, by default a random one, makes the other player's moves.

    The one player moves first if `side` is 0, and second if it is 1.
    """

    def __init__(self, env: gymnasium.Env, side: int, strategy: Strategy | None = None) -> None:
        super().__init__(env)
        self._side, self._strategy, self._actions = side, strategy, Actions.of(env.action_space)
        self._generator = np.random.default_rng(0)  # separate from the game's own

    def _sample_action(self, observation: Any, mask: Any) -> Any:
        actions, uniform = self._actions, self._generator.random()
        allowed = range(actions.size) if mask is None else np.flatnonzero(actions.flatten_mask(mask))
        return actions.decode(int(allowed[int(uniform * len(allowed))]))

    def _move(self, action: Any) -> None:
        self._observation, reward, self._terminated, self._truncated, self._info = self.env.step(action)
        self._reward += self._sign * float(reward)
        self._sign *= self._info["discount_sign"]

    def _play_replies(self) -> None:
        strategy = self._strategy or self._sample_action
        while self._sign < 0 and not (self._terminated or self._truncated):
            self._move(strategy(self._observation, self._info.get("action_mask")))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._generator = self._generator if seed is None else np.random.default_rng([seed, 1])
        self._observation, self._info = self.env.reset(seed=seed, options=options)
        self._reward, self._terminated, self._truncated = 0.0, False, False
        self._sign, first_info = 1.0 - 2 * self._side, self._info  # it is −1 on the opponent's turn
        self._play_replies()
        # If the opponent has ended the game already, `step` ignores its action and reports that.
        return self._observation, first_info if self._terminated else self._info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if not (self._terminated or self._truncated):
            self._move(action)
            self._play_replies()
        reward, self._reward = self._reward, 0.0
        return (
            self._observation,
            reward,
            self._terminated,
            self._truncated,
            self._info | {"discount_sign": 1.0},
        )
