"""One Gymnasium environment as the training loop sees it, here or in a worker process that lacks torch."""

import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from qtorch.envs.user_code import deserialize
from qtorch.envs.wrappers import Statistics, disable_reward_normalization, get_statistics, load_statistics
from qtorch.errors import UsageError
from qtorch.spaces import Actions, Observations
from qtorch.worker_process import WorkerContext, WorkerExitError, WorkerProcess

_INDEX_TYPES, _NUMBER_TYPES = (int, np.int64), (float, int, np.float64)


@dataclass(frozen=True)
class EnvConstructor:
    """Everything that the instances of an environment are created from, in any process."""

    factory: Callable[..., Any]  # takes the time limit, or `num_envs` for a batched environment
    observations: Observations
    actions: Actions
    masked: bool
    is_game: bool = False


def _is_based_on_gymnasium_env(env: gymnasium.Env) -> bool:
    """Return whether `env` is one of Gymnasium's own environments, a subclass of one, or holds one."""
    attributes = getattr(env, "__dict__", {}).values()
    envs = [env, *(value.unwrapped for value in attributes if isinstance(value, gymnasium.Env))]
    return any(base.__module__.startswith("gymnasium.envs.") for each in envs for base in type(each).__mro__)


class EncodedEnv:
    """Has indexed actions, encoded observations and automatic resets.

    Invalid data is replaced by zeros and reported as an error message, so that it stops one learner, not all.
    """

    def __init__(self, constructor: EnvConstructor, time_limit: int | None) -> None:
        disable_reward_normalization(env := constructor.factory(time_limit))
        space, actions = constructor.observations, constructor.actions
        self.env, self._error, self._masked = env, "", constructor.masked
        self._encode = space.encode if space.source is None else space.source.encode_key
        self._flatten_mask, self.close = actions.flatten_mask, env.close
        self.get_statistics = partial(get_statistics, env)
        self.load_statistics = partial(load_statistics, env)
        self._decode: Callable[[Any], Any] = actions.decode
        # For Discrete spaces, lookups replace the calls, which would cost as much as a small step does.
        if not actions.shape:
            self._decode = range(actions.starts[0], actions.starts[0] + actions.size).__getitem__
        is_index = space.paths == [[]] and space.low == [0] and space.source is None
        self._index_count = space.size if is_index else 0
        # Some of Gymnasium's own physics environments occasionally exceed their Box, harmlessly.
        self._strict = not _is_based_on_gymnasium_env(env.unwrapped)

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        """Return the observation and its mask."""
        self._error = self._error if seed is None else ""
        observation, info = self.env.reset(seed=seed)
        mask = self._read_mask(info, False) if "action_mask" in info else True
        return self._read_observation(observation), mask

    def step(self, action: int) -> tuple[Any, ...]:
        """Return the next observation and mask, reward, sign, terminated, done, observation, mask, error."""
        reward: Any
        observation, reward, terminated, truncated, info = self.env.step(self._decode(action))
        if type(observation) not in _INDEX_TYPES or not 0 <= observation < self._index_count:
            observation = self._read_observation(observation)
        mask = self._read_mask(info, terminated) if "action_mask" in info else True
        if type(reward) not in _NUMBER_TYPES or not -3e38 < reward < 3e38:
            reward = self._read_reward(reward)
        sign = info.get("discount_sign", 1.0)
        if terminated or truncated:
            return observation, mask, reward, sign, bool(terminated), True, *self.reset(None), self._error
        return observation, mask, reward, sign, False, False, observation, mask, self._error

    def _read_observation(self, observation: Any) -> Any:
        try:
            return self._encode(observation, self._strict)
        except UsageError as error:
            self._error = self._error or f"{error}, {self.env.observation_space}"
            return 0

    def _read_reward(self, reward: Any) -> float:
        try:
            value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            value = np.nan
        if -3e38 < value < 3e38:
            return value
        self._error = self._error or f"step() returned a reward of {reward!r}; it must be one finite number"
        return 0.0

    def _read_mask(self, info: dict[str, Any], terminated: bool) -> Any:
        if not self._masked:
            raise UsageError("step() returns an action_mask but reset() does not; return it from both")
        try:
            mask = self._flatten_mask(info["action_mask"])
        except UsageError as error:
            self._error = self._error or str(error)
            return True
        if terminated or np.count_nonzero(mask):
            return mask
        self._error = self._error or "the action mask allows no action, but the episode has not terminated"
        return True


def seed_global_generators(seed: int) -> None:
    """`seed` is below 2^32. NumPy's seed differs, because it has the same algorithm as `random`."""
    random.seed(seed)
    np.random.seed(seed ^ 0x5BD1E995)
    if torch := sys.modules.get("torch"):  # a worker process has it only if the environment imports it
        torch.default_generator.manual_seed(seed)


def _create_env(context: WorkerContext, constructor: bytes, time_limit: int | None, seed: int) -> Statistics:
    seed_global_generators(seed)
    context.state = env = EncodedEnv(deserialize(constructor), time_limit)
    context.callback(env.close)
    return env.get_statistics()


def call_env(context: WorkerContext, method: str, *arguments: Any) -> Any:
    if method == "reset":
        seed_global_generators(arguments[0] ^ 1)  # the environment may seed its own generator with the seed
    return getattr(context.state, method)(*arguments)


class WorkerEnv(WorkerProcess):
    """A proxy for an EncodedEnv. A crash is reported like invalid data.

    `reset` and `step` return the result of an earlier `send(call_env, ...)`, so that all workers run at once.
    """

    def __init__(self, constructor: bytes, time_limit: int | None, seed: int) -> None:
        super().__init__()
        self._error = ""
        self._statistics: Statistics = {}  # the latest that the worker returned
        self.send(_create_env, constructor, time_limit, seed)

    def _receive_or(self, result_after_crash: Any) -> Any:
        try:
            return self.receive()
        except WorkerExitError as error:
            self._error = f"{error}, in the environment"
            return result_after_crash

    def wait_until_started(self) -> None:
        self._statistics = self._receive_or({})
        if self._error:
            raise UsageError(f"{self._error}'s constructor")

    def reset(self, seed: int) -> tuple[Any, Any]:
        return self._receive_or((0, True))

    def step(self, action: int) -> tuple[Any, ...]:
        return self._receive_or(None) or (0, True, 0.0, 1.0, True, True, 0, True, self._error)

    def get_statistics(self) -> Statistics:
        if self._statistics and not self.pending_count:
            self.send(call_env, "get_statistics")
            self._statistics = self._receive_or(self._statistics)
        return self._statistics

    def load_statistics(self, statistics: Mapping[str, Any], frozen: bool) -> None:
        self.send(call_env, "load_statistics", statistics, frozen)
        self._receive_or(None)
