"""Wrapping an environment as the settings ask, its time limit, and the wrapper state that a run stores."""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit, TransformObservation

from qtorch.config.parsing import is_serializable, parse_literal, require_known
from qtorch.envs.user_code import get_signature, import_object
from qtorch.errors import UsageError, report_user_errors
from qtorch.spaces import Observations
from qtorch.spaces.observations import get_subspaces

type Statistics = dict[str, np.ndarray]  # "0.mean", "0.var", "0.count", "1.mean", ..., from the outside in
STATE_KEY = "seen_observations"  # in a run's wrapper state
_MOMENTS = ("mean", "var", "count")


def walk_wrappers(env: gymnasium.Env) -> Iterator[Any]:
    """Yield each wrapper from the outside in, and then the unwrapped environment."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def _find_time_limits(env: gymnasium.Env) -> Iterator[tuple[Any, str]]:
    """Yield each layer that truncates episodes, with the name of its limit's attribute."""
    for layer in walk_wrappers(env):
        if isinstance(layer, TimeLimit):
            yield layer, "_max_episode_steps"
        elif type(layer).__module__ == "qtorch.envs.grid":  # importing GridEnv would import torch in workers
            yield layer, "time_limit"


def get_time_limit(env: gymnasium.Env) -> int | None:
    return min((getattr(*limit) for limit in _find_time_limits(env)), default=None)


def set_time_limit(env: gymnasium.Env, time_limit: int | None) -> gymnasium.Env:
    """Truncate episodes after `time_limit` steps, even if a limit under another wrapper is shorter."""
    own_limit = get_time_limit(env)
    if time_limit is None or (time_limit == own_limit and type(env) is TimeLimit):
        return env
    if own_limit is not None and time_limit > own_limit:
        for layer, attribute in _find_time_limits(env):
            setattr(layer, attribute, math.inf)
    return TimeLimit(env.env if type(env) is TimeLimit and time_limit != own_limit else env, time_limit)


class ResetOptions(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = dict(options)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        with report_user_errors("reset()", f"with --reset-option {self._options}"):
            return self.env.reset(seed=seed, options=self._options | (options or {}))


def _select_keys(env: gymnasium.Env, keys: Sequence[str]) -> gymnasium.Env:
    """Keep some entries of a Dict or Tuple observation."""
    if not (parts := get_subspaces(env.observation_space)):
        kind = type(env.observation_space).__name__
        raise UsageError(f"--observation-key needs a Dict or Tuple observation, not {kind}")
    known = {str(key): key for key in parts}
    for key in keys:
        require_known(str(key), known, "--observation-key")
    selected = [known[str(key)] for key in keys]
    # A Dict keeps each entry's path, so a loaded policy also accepts the unwrapped observation.
    space = spaces.Dict({key: parts[key] for key in selected})
    return TransformObservation(env, lambda observation: {key: observation[key] for key in selected}, space)


def _parse_wrapper(text: str) -> Callable:
    """`module:Class`, `file.py:Class`, or either with `(name=value, ...)`."""
    match = re.fullmatch(r"(.*?:\w+)(\(.*\))", text.strip(), re.DOTALL)
    name, argument_text = match.groups() if match else (text.strip(), "()")
    try:
        call = ast.parse(f"wrapper{argument_text}", mode="eval").body
    except SyntaxError:
        call = ast.Constant(None)
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise UsageError(f"the arguments of --wrapper {text} must have the form (name=value, ...)")
    arguments = {str(keyword.arg): parse_literal(ast.unparse(keyword.value)) for keyword in call.keywords}
    wrapper = import_object(name, "--wrapper")
    try:
        get_signature(wrapper).bind(None, **arguments)
    except TypeError as error:
        raise UsageError(f"--wrapper {text}: {error}; pass arguments as '{name}(name=value)'") from None
    wrapper = partial(wrapper, **arguments)
    return wrapper if ".py:" in name else partial(_apply_installed_wrapper, name, wrapper)


def _apply_installed_wrapper(name: str, wrapper: Callable, env: gymnasium.Env) -> gymnasium.Env:
    """An exception is a bad argument here, whereas the user's own code needs its traceback."""
    try:
        return wrapper(env)
    except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
        raise UsageError(f"--wrapper {name} failed: {type(error).__name__}: {error}") from None


def parse_wrappers(settings: Mapping[str, Any]) -> list[Callable]:
    """Return what the settings add around an environment, from the inside out."""
    options, keys = settings.get("reset_options") or {}, settings.get("observation_keys")
    for name, value in options.items():
        if not is_serializable(value):
            raise UsageError(
                f"--reset-option {name} must be a number, text, or a list, tuple or dict of those, so "
                f"that the run can store it; pass a {type(value).__name__} from a wrapper's reset()"
            )
    wrappers: list[Callable] = [partial(ResetOptions, options=options)] if options else []
    wrappers += [each if callable(each) else _parse_wrapper(each) for each in settings.get("wrappers") or ()]
    return [*wrappers, partial(_select_keys, keys=keys)] if keys else wrappers


def create_wrapped_env(factory: Callable, wrappers: list[Callable], time_limit: int | None) -> gymnasium.Env:
    env = factory()
    for wrapper in wrappers:
        if not isinstance(env := wrapper(env), gymnasium.Env):
            raise UsageError(f"--wrapper returned a {type(env).__name__}, which is not a gymnasium.Env")
    return set_time_limit(env, time_limit)


def apply_wrapper(wrapper: Callable, factory: Callable, time_limit: int | None) -> gymnasium.Env:
    return wrapper(factory(time_limit))


def _find_normalizers(env: gymnasium.Env) -> Iterator[tuple[Any, Any]]:
    """Yield each normalizing wrapper, with its RunningMeanStd.

    A policy depends on these statistics, so a run stores them and evaluation freezes them.
    """
    for layer in walk_wrappers(env):
        if isinstance(layer, NormalizeObservation):
            yield layer, layer.obs_rms
        elif isinstance(layer, NormalizeReward):
            yield layer, layer.return_rms


def disable_reward_normalization(env: gymnasium.Env) -> None:
    """Keep returns in the environment's unit: no agent depends on the unit, and scores must be comparable.

    A NormalizeReward inside another reward wrapper stays, because that wrapper may depend on its scale.
    """
    for layer in walk_wrappers(env):
        if isinstance(layer, gymnasium.RewardWrapper):
            return
        if isinstance(layer, NormalizeReward):
            layer.update_running_mean, layer.epsilon, layer.return_rms.var = False, 0.0, np.float64(1)


def get_statistics(env: gymnasium.Env) -> Statistics:
    return {
        f"{index}.{name}": np.array(getattr(moments, name), float)
        for index, (_, moments) in enumerate(_find_normalizers(env))
        for name in _MOMENTS
    }


def load_statistics(env: gymnasium.Env, statistics: Mapping[str, Any], frozen: bool) -> None:
    """A wrapper that has no entry in `statistics` is left unchanged."""
    for index, (layer, moments) in enumerate(_find_normalizers(env)):
        if f"{index}.mean" in statistics:
            for name in _MOMENTS:
                setattr(moments, name, np.asarray(statistics[f"{index}.{name}"], float).copy())
            layer.update_running_mean &= not frozen


def merge_statistics(copies: Sequence[Statistics]) -> Statistics:
    """Pool the moments of several copies. The count is their mean, because each copy loads it again."""
    merged = {name: np.stack([copy[name] for copy in copies]) for name in copies[0]}
    for index in range(len(merged) // 3):
        mean, variance, count = (merged[f"{index}.{name}"] for name in _MOMENTS)
        merged[f"{index}.mean"] = pooled_mean = np.average(mean, 0, count)
        merged[f"{index}.var"] = np.average(variance + (mean - pooled_mean) ** 2, 0, count)
        merged[f"{index}.count"] = count.mean()
    return merged


class SeenStates:
    """State indices for a space that is too large for a table, in the order of first observation.

    Index 0 stands for every observation that has no index of its own, and index i + 1 for row i.
    """

    def __init__(self, space: Observations) -> None:
        """`space` is the result of `Observations.index_seen_states`."""
        assert space.source is not None
        self.source, self._capacity = space.source, space.size - 1
        self._indices: dict[bytes, int] = {}
        self.frozen = False

    def get_index(self, key: Any) -> int:
        """`key` is from `Observations.encode_key`, or 0 for an invalid observation."""
        index = self._indices.get(key, 0)
        if index or self.frozen or not key or len(self._indices) == self._capacity:
            return index
        self._indices[key] = index = len(self._indices) + 1
        return index

    def get_observations(self) -> np.ndarray:
        """Return [K, D]."""
        values = np.frombuffer(bytearray().join(self._indices), self.source.key_dtype)
        return values.reshape(len(self._indices), len(self.source.low))

    def load(self, wrapper_state: Mapping[str, Any], frozen: bool) -> None:
        rows = np.asarray(wrapper_state[STATE_KEY][0], self.source.key_dtype)
        if len(rows) > self._capacity:  # a table's kernel does not check the indices
            raise UsageError(f"the run has {len(rows):,} seen states, but max_states is {self._capacity:,}")
        self._indices = {row.tobytes(): index for index, row in enumerate(rows, 1)}
        self.frozen = frozen
