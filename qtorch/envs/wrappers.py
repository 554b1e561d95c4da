"""Wrapping an environment: `--reset-option`, `--wrapper`, `--observation-key` and the time limit."""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from qtorch.config.parsing import is_serializable, parse_literal, require_known
from qtorch.envs.sources import EnvFactory, ImportedCallable, get_signature, is_class_file
from qtorch.errors import UsageError
from qtorch.spaces.observations import get_subspaces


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
        try:
            return self.env.reset(seed=seed, options=self._options | (options or {}))
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"reset() failed with --reset-option {self._options}: {cause}") from error


class SelectKeys(gymnasium.ObservationWrapper):
    """Keeps some entries of a Dict or Tuple observation."""

    def __init__(self, env: gymnasium.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        space = env.observation_space
        if not (parts := get_subspaces(space)):
            raise UsageError(
                f"--observation-key needs a Dict or Tuple observation, not {type(space).__name__}"
            )
        known = {str(key): key for key in parts}
        for key in keys:
            require_known(str(key), known, "--observation-key")
        self._keys: list[Any] = [known[str(key)] for key in keys]
        # A Dict keeps each entry's path, so a loaded policy also accepts the unwrapped observation.
        self.observation_space = spaces.Dict({key: parts[key] for key in self._keys})

    def observation(self, observation: Any) -> dict:
        return {key: observation[key] for key in self._keys}


def _parse_wrapper(text: str) -> tuple[Callable, dict[str, Any]]:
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
    wrapper = ImportedCallable(name, "--wrapper")
    try:
        get_signature(wrapper.function).bind(None, **arguments)
    except TypeError as error:
        raise UsageError(f"--wrapper {text}: {error}; pass arguments as '{name}(name=value)'") from None
    return wrapper, arguments


@dataclass(frozen=True)
class Adapters:
    """What the settings add around an environment, from the inside out."""

    reset_options: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[tuple[Callable, dict[str, Any]]] = ()
    observation_keys: Sequence[str] = ()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Adapters":
        for name, value in (settings.get("reset_options") or {}).items():
            if not is_serializable(value):
                raise UsageError(
                    f"--reset-option {name} must be a number, text, or a list, tuple or dict of those, so "
                    f"that the run can store it; pass a {type(value).__name__} from a wrapper's reset()"
                )
        wrappers = [
            (wrapper, {}) if callable(wrapper) else _parse_wrapper(wrapper)
            for wrapper in settings.get("wrappers") or ()
        ]
        return cls(settings.get("reset_options") or {}, wrappers, settings.get("observation_keys") or ())

    def __bool__(self) -> bool:
        return bool(self.reset_options or self.wrappers or self.observation_keys)

    def apply(self, env: gymnasium.Env) -> gymnasium.Env:
        if self.reset_options:
            env = ResetOptions(env, self.reset_options)
        for wrapper, arguments in self.wrappers:
            try:
                env = wrapper(env, **arguments)
            except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
                if not isinstance(wrapper, ImportedCallable) or is_class_file(wrapper.name):
                    raise  # the user's own code needs its traceback
                raise UsageError(
                    f"--wrapper {wrapper.name} failed: {type(error).__name__}: {error}"
                ) from None
            if not isinstance(env, gymnasium.Env):
                raise UsageError(f"--wrapper returned a {type(env).__name__}, which is not a gymnasium.Env")
        return SelectKeys(env, self.observation_keys) if self.observation_keys else env


def create_wrapped_env(factory: EnvFactory, adapters: Adapters, time_limit: int | None) -> gymnasium.Env:
    return set_time_limit(adapters.apply(factory()), time_limit)
