"""Random play before training, which shows whether a game has chance, and whether the player matters."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from qtorch.envs.encoded_env import EncodedEnv

_MIN_STEPS, _MAX_STEPS = 2000, 10_000  # more than the minimum only if the players share an observation
_PERMUTATION_COUNT = 1000


class GameProperties(NamedTuple):
    has_two_players: bool
    has_chance: bool
    needs_player: bool  # an observation does not determine the position without info["player"]


def _depends_on_player(samples: dict[Any, list[tuple[int, Any]]]) -> bool:
    """A permutation test on the (player, outcome) samples of each situation.

    If outcomes depend on the player, fewer are shared by both players than after shuffling the players.
    """
    groups = [list(zip(*each, strict=True)) for each in samples.values()]
    groups = [group for group in groups if all(len(set(column)) > 1 for column in group)]
    if not groups:
        return False
    group_indices = np.repeat(np.arange(len(groups)), [len(players) for players, _ in groups])
    players, generator = np.concatenate([players for players, _ in groups]), np.random.default_rng(0)
    keys = [(index, outcome) for index, (_, outcomes) in enumerate(groups) for outcome in outcomes]
    codes = {key: 2 * index for index, key in enumerate(keys)}
    outcomes = np.array([codes[key] for key in keys])

    def count_pairs(noise: Any) -> int:
        order = np.argsort(group_indices + noise, kind="stable")
        return np.count_nonzero(np.bincount(outcomes + players[order]))

    observed_count = count_pairs(0)
    return all(observed_count < count_pairs(generator.random(len(keys))) for _ in range(_PERMUTATION_COUNT))


def probe_game(env: EncodedEnv, action_count: int) -> GameProperties:
    """`env` encodes a Game. An invalid step ends the probe, and training reports it."""
    game: Any = env.env
    generator, first_players, starts = np.random.default_rng(0), dict[bytes, int](), set()
    masks, rewards, successors = (defaultdict[Any, list](list) for _ in range(3))
    (observation, mask), has_two_players, is_shared, done = env.reset(0), False, False, True
    for index in range(_MAX_STEPS):
        key, player = np.asarray(observation).tobytes(), game.player
        starts |= {(key, player)} if done else set()
        is_shared |= first_players.setdefault(key, player) != player
        allowed = np.flatnonzero(mask & np.ones(action_count, bool))
        action = int(allowed[generator.integers(len(allowed))])
        successor, _, reward, sign, terminated, done, observation, mask, error = env.step(action)
        has_two_players |= sign < 0
        if error or (index == _MIN_STEPS and not is_shared):
            break
        masks[key].append((player, allowed.tobytes()))
        rewards[key, action].append((player, reward))
        successors[key, action].append((player, terminated or (np.asarray(successor).tobytes(), sign)))
    distinct_samples = (set(each) for samples in (rewards, successors) for each in samples.values())
    has_chance = len(starts) > 1 or any(len(each) > len(dict(each)) for each in distinct_samples)
    return GameProperties(
        has_two_players, has_chance, any(map(_depends_on_player, (masks, rewards, successors)))
    )
