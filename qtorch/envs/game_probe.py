"""Random play before training, which shows whether a game has chance, and whether the player matters."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qtorch.envs.encoded_env import EncodedEnv, EnvConstructor
from qtorch.envs.games import Game
from qtorch.envs.gymnasium_env import get_constructor, isolate_global_generators, wrap_instances
from qtorch.errors import UsageError
from qtorch.spaces import Observations
from qtorch.types import EnvSpec

type Samples = dict[Any, list[tuple[int, Any]]]  # the (player, outcome) pairs of each situation

_MIN_STEPS, _MAX_STEPS = 2000, 10_000  # more than the minimum only if the players share an observation
_PERMUTATION_COUNT = 1000


def _depends_on_player(samples: Samples) -> bool:
    """A permutation test: do the players share fewer outcomes than they do after every shuffle?"""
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
        return int(np.count_nonzero(np.bincount(outcomes + players[order])))

    observed_count = count_pairs(0)
    return all(observed_count < count_pairs(generator.random(len(keys))) for _ in range(_PERMUTATION_COUNT))


def _play_randomly(env: EncodedEnv, game: Game, action_count: int) -> tuple[list[Samples], set[float], list]:
    """Return the masks, rewards and successors, the discount's signs, and the start of each game."""
    generator, first_players, starts, signs = np.random.default_rng(0), dict[bytes, int](), [], set()
    masks, rewards, successors = (defaultdict[Any, list](list) for _ in range(3))
    (observation, mask), is_shared, done = env.reset(0), False, True
    for index in range(_MAX_STEPS):
        key, player = np.asarray(observation).tobytes(), game.player
        starts += [(key, player)] * done
        is_shared |= first_players.setdefault(key, player) != player
        allowed = np.flatnonzero(mask & np.ones(action_count, bool))
        action = int(allowed[generator.integers(len(allowed))])
        successor, _, reward, sign, terminated, done, observation, mask, error = env.step(action)
        if error:
            raise UsageError(error)
        signs.add(sign)
        masks[key].append((player, allowed.tobytes()))
        rewards[key, action].append((player, reward))
        successors[key, action].append((player, terminated or (np.asarray(successor).tobytes(), sign)))
        if index == _MIN_STEPS and not is_shared:
            break
    return [masks, rewards, successors], signs, starts


@isolate_global_generators(0)
def inspect_game(env_spec: EnvSpec, time_limit: int | None) -> EnvSpec:
    """Wrap each instance in a Game, which appends the player if an observation alone is not a position."""
    with closing(game := Game(get_constructor(env_spec).factory(time_limit))):
        masked, space = "action_mask" in game.reset(seed=0)[1], Observations.of(game.observation_space)
        env = EncodedEnv(EnvConstructor(lambda _: game, space, env_spec.actions, masked), None)
        samples, signs, starts = _play_randomly(env, game, env_spec.actions.size)
    if -1 not in signs:  # the player never changes, so any opponent is a part of the environment
        return replace(env_spec, is_game=False)
    wrapper = partial(Game, appends_player=any(map(_depends_on_player, samples)))
    outcomes = (set(pairs) for each in samples for pairs in each.values())
    has_chance = len(set(starts)) > 1 or any(len(pairs) > len(dict(pairs)) for pairs in outcomes)
    space = Observations.of(wrapper(game.env).observation_space)
    env_spec = wrap_instances(env_spec, wrapper, observations=space, masked=masked, is_game=True)
    length = sum(map(len, samples[0].values())) / len(starts)
    return replace(env_spec, has_chance=has_chance, game_length=length, render_modes=())
