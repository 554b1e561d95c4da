"""The contracts between agents, environments, backends and the training loop.

Shapes use the same letters everywhere: L learners, N environments per learner, S states, A actions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.primitives import Batch, Static, Value, load
from qtorch.kernels.random import RandomStream
from qtorch.kernels.rows import Row, gather_row
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.spaces import Actions, Observations

type StateDict = dict[str, Tensor]
type Metrics = dict[str, Tensor]  # for each TensorBoard tag, a value for each learner, [L]
type Point = tuple[int, float, float]  # a step, and the learners' mean and standard deviation
type Curves = dict[str, list[Point]]  # by TensorBoard tag
type QFunction = Callable[[Tensor], Tensor]  # observations [L, N] or [L, N, D] to Q-values [L, N, A]


class Transition(NamedTuple):
    """One step of every environment. All are [L, N], except continuous observations and the mask."""

    observation: Tensor
    action: Tensor
    reward: Tensor
    next_observation: Tensor  # the step's true successor, never the next episode's first observation
    terminated: Tensor  # do not bootstrap
    done: Tensor  # terminated or truncated
    next_mask: Tensor | None  # [L, N, A]: the actions allowed at next_observation
    discount_sign: Any = 1.0  # a factor of γ; in a game [L, N], and −1 where the other player moves next


class TransitionBatch(NamedTuple):
    """B returns of k ≤ n steps. All are [L, B], except continuous observations and the mask."""

    observation: Tensor
    action: Tensor
    reward: Tensor  # r₁ + γ·r₂ + ... + γ^(k−1)·r_k
    discount: Tensor  # γ^k, or 0 if the episode terminated; negative if a game's other player moves next
    next_observation: Tensor
    next_mask: Tensor | None = None  # [L, B, A]
    weight: Tensor | None = None  # of each sample's loss; the learner applies it


class NetworkFunction(Protocol):
    """A network as a loss receives it. Its values are in the reward's unit."""

    @property
    def value_scale(self) -> Tensor:
        """The typical spread of the values, [L, 1]."""

    def __call__(self, observation: Tensor) -> Tensor:
        """Return the Q-values, [L, B, A]."""

    def quantiles(self, observation: Tensor) -> Tensor:
        """Return the K outputs for each action, [L, B, A, K], whose mean is Q."""


type Loss = Callable[[TransitionBatch, NetworkFunction, NetworkFunction], Tensor]  # returns [L, B]


class StepBuffers(NamedTuple):
    """The tensors through which an environment and an agent exchange a step. They are updated in place."""

    observation: Tensor  # the one to act on next
    mask_index: Tensor  # its row of `masks`
    action: Tensor
    previous_observation: Tensor  # this and the following fields describe the latest transition
    reward: Tensor
    next_observation: Tensor
    next_mask_index: Tensor
    terminated: Tensor
    done: Tensor
    episode_end: Tensor  # `done`, except where a batched environment cuts a fragment of an episode
    masks: Tensor | None  # [R, A], or None if every action is always allowed
    action_count: Static
    discount_sign: Tensor | None = None  # only in a game

    def get_discount_sign(self, lane: Value) -> Value:
        if self.discount_sign is None:
            return 1.0
        return load(self.discount_sign, lane)

    def get_mask(self, lane: Value) -> Row:
        return gather_row(self.masks, load(self.mask_index, lane), self.action_count)

    def get_next_mask(self, lane: Value) -> Row:
        return gather_row(self.masks, load(self.next_mask_index, lane), self.action_count)

    def set_action(self, action: Any, source: str) -> None:
        """Check a user's actions, because kernels index with them. `source` starts the message."""
        shape = self.action.shape
        if not isinstance(action, Tensor) or action.shape != shape or action.is_floating_point():
            actual = f"{action.dtype} {[*action.shape]}" if torch.is_tensor(action) else type(action).__name__
            raise UsageError(f"{source} {actual}; actions are an integer tensor [L, N] = {list(shape)}")
        for value in map(int, action.aminmax()):
            if not 0 <= value < self.action_count:
                raise UsageError(f"{source} the action {value}; actions are 0 to {self.action_count - 1}")
        self.action.copy_(action)

    def copy_transition(self, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Transition:
        tensors = (self.previous_observation, self.action, self.reward, self.next_observation)
        copies = map(copy, (*tensors, self.terminated, self.done))
        next_mask = None if self.masks is None else self.get_next_mask(None)
        return Transition._make((*copies, next_mask, self.get_discount_sign(None)))


def create_step_buffers(
    shape: tuple[int, int], space: Observations, action_count: int, masks: Tensor | None, device: torch.device
) -> StepBuffers:
    indices = torch.zeros(shape, dtype=torch.int64, device=device)
    observation = indices if space.finite else torch.zeros(*shape, len(space.low), device=device).float()
    return StepBuffers(
        observation=observation.clone(),
        mask_index=indices.clone(),
        action=indices.clone(),
        previous_observation=observation.clone(),
        reward=indices.float(),
        next_observation=observation.clone(),
        next_mask_index=indices.clone(),
        terminated=indices.bool(),
        done=(done := indices.bool()),
        episode_end=done,
        masks=masks,
        action_count=action_count,
    )


@dataclass(frozen=True)
class Setup:
    """Everything that an agent is built from."""

    settings: Settings
    observations: Observations
    actions: int
    gamma: Tensor  # [L, 1]
    dice: RandomStream
    backend: Backend
    masked: bool = False  # whether the environment gives action masks
    network: Any = None  # the class or function that `settings.network` names
    loss: Loss | None = None  # the function that `settings.loss` names, unless it is built in
    initial_weights: StateDict | None = None  # each [1, ...]: where a fit on a log starts, with --init
    is_game: bool = False  # whether each transition has its own `discount_sign`

    @property
    def learners(self) -> int:
        return len(self.gamma)

    @property
    def device(self) -> torch.device:
        return self.gamma.device


class Agent(Protocol):
    """L independent learners, built as `Agent(setup)`. alpha and epsilon are [L, 1]."""

    def q_values(self, observation: Tensor) -> Tensor:
        """Return [L, N, A], for any N."""

    def act(self, observation: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
        """Return an exploring action, [L, N]."""

    def learn(self, step: Transition, alpha: Tensor, epsilon: Tensor) -> Tensor | None:
        """Return the TD errors, [L, any], if there was an update. A frozen learner's alpha is 0."""

    def weights(self) -> StateDict:
        """Return the live tensors that q_values depends on, each [L, ...]. Loading copies into them."""

    def state_dict(self) -> StateDict:
        """Return whatever else an exact resume needs."""

    def load_state_dict(self, state: StateDict) -> None: ...


@runtime_checkable
class EpisodicAgent(Protocol):
    """An agent whose state refers to the episodes in progress."""

    def mark_truncated(self) -> None:
        """Called when a resume restarts Gymnasium environments, whose episodes cannot be stored."""


class Rates(NamedTuple):
    alpha: Tensor  # [L, 1]; 0 for a frozen learner
    epsilon: Tensor  # [L, 1]


class AgentKernel(Protocol):
    def act(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        """Write `buffers.action`."""

    def compute_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None:
        """Read the transitions. Without `init`, it writes only each lane's own elements, as `act` does."""

    def apply_updates(self, batch: Batch, buffers: StepBuffers, rates: Rates) -> None: ...


@runtime_checkable
class KernelAgent(Protocol):
    """An agent whose steps are kernels, so that a backend can fuse many of them."""

    kernel: AgentKernel
    q_function: Any  # a live QFunction that is also a kernel
    td_errors: Tensor  # [L, N], written by `kernel.compute_updates`

    def get_step_limit(self) -> int:
        """Return how many vector steps may run before the next `finish_steps`."""

    def finish_steps(self, step_count: int, active: Tensor) -> None:
        """Do the work between kernel calls, for the learners in `active`, [L, 1]."""

    def flush(self, learners: Tensor) -> None:
        """Learn from any buffered transitions of `learners`, [L, 1], at the end of training."""


@runtime_checkable
class CapturableAgent(Protocol):
    """An agent whose actions are always valid, which keeps no argument, and need not read the device."""

    def can_capture(self) -> bool:
        """Return True once every step runs the same ops, so that a CUDA graph can replay them."""


class EnvKernel(Protocol):
    def step(self, batch: Batch, buffers: StepBuffers) -> None:
        """Take `buffers.action`, and write all the other buffers."""


class VectorEnv(Protocol):
    """L × N environments, each of which resets as soon as its episode ends."""

    buffers: StepBuffers
    kernel: EnvKernel | None  # None for the Gymnasium backend, which steps in `step_on_host`
    errors: dict[int, str]  # the learners whose environment returned invalid data, with the message

    def step_on_host(self, enabled: Any = None) -> None:
        """The part of a step that is not a kernel. `enabled`, a sequence of L·N flags, skips lanes."""

    def reset(self, seed: int, wrapper_state: StateDict | None = None) -> None:
        """Restart every episode. With `wrapper_state`, stateful wrappers use that state, frozen."""

    def get_wrapper_state(self) -> StateDict:
        """Return the state that encoding depends on, each [L, ...], or [1, ...] if all learners share it."""
        return {}

    def get_known_masks(self) -> Tensor | None:
        """Return the actions that each observation is known to allow, [S, A]."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...

    def close(self) -> None: ...


class EnvRequest(NamedTuple):
    learner_count: int
    env_count: int
    time_limit: int | None
    seed: int
    device: torch.device
    workers: bool = False


@dataclass(frozen=True)
class Grid:
    """How to draw an environment whose states are a map's cells, row by row."""

    rows: list[str]  # S start, . floor, # wall, T trap; any other letter is a goal
    moves: tuple[tuple[int, int], ...]  # (down, right) for each action


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """An environment that has been loaded and inspected."""

    name: str
    family: str  # selects the pictures, and the metadata in config/environments.toml
    observations: Observations
    actions: Actions
    time_limit: int | None
    build: Callable[[EnvRequest], VectorEnv]
    uses_gymnasium: bool = False  # stepped through Gymnasium, not as tensors
    is_batched: bool = False  # the user's own vector environment, whose steps cost as little as tensors'
    is_game: bool = False  # two players take turns, and each reward is that of the player who moved
    has_chance: bool = False  # whether a game's start or moves have random outcomes
    game_length: float = 0  # the mean number of moves between two random players
    mdp: FiniteMDP | None = None
    # Whether terminating is a success: by final observation, [S]; always, [1]; or None if there is no goal.
    goals: Tensor | None = None
    grid: Grid | None = None
    distance: int = 0  # moves from a map's start to its farthest goal
    action_names: tuple[str, ...] = ()
    threshold: float | None = None  # the return that Gymnasium counts as solved
    arguments: dict[str, Any] = field(default_factory=dict)  # the `env_args` that load it again
    map: str | None = None
    render_modes: tuple[str, ...] = ()
    fingerprint: str = ""  # a hash of the content
    held_out: "EnvSpec | None" = None  # the environment as loaded with `eval_env_args`
    without_memory: "EnvSpec | None" = None  # the environment itself, if its observations here are summaries

    @property
    def max_default_env_count(self) -> int | None:
        """The largest N that a default rule may choose; None where the environment's step is a kernel."""
        return 8 if self.uses_gymnasium else 4096 if self.is_batched else None

    @property
    def action_labels(self) -> list[str]:
        return [*self.action_names] or [str(self.actions.decode(x)) for x in range(self.actions.size)]


def prefix_keys(**states: Mapping[str, Tensor]) -> StateDict:
    """Merge several state dictionaries, prefixing each key with the name of its dictionary."""
    return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}


def select_prefix(state: Mapping[str, Tensor], name: str) -> StateDict:
    """The inverse of `prefix_keys`, for one name."""
    return {key.removeprefix(f"{name}."): value for key, value in state.items() if key.startswith(f"{name}.")}


def select_learner(state: Mapping[str, Tensor], learner: int | None) -> StateDict:
    """From [L, ...], or [1, ...] if all learners share it, to one learner's [1, ...]; all of it for None."""
    return {name: x if learner is None or len(x) == 1 else x[learner, None] for name, x in state.items()}


def copy_state(destination: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    """Load in place, which keeps bound kernels and captured graphs valid."""
    for name, tensor in destination.items():
        if tensor.shape != source[name].shape:
            raise ValueError(f"{name} has shape {list(source[name].shape)}, not {list(tensor.shape)}")
        tensor.detach().copy_(source[name])
