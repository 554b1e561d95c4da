"""Selecting the tensor form of an environment, where it has one that behaves identically."""

import math
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv, MountainCarEnv
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from qtorch.envs.dynamics import Acrobot, CartPole, MountainCar, create_blackjack_mdp, create_finite_spec
from qtorch.envs.grid import MOVES, GridEnv, compute_start_distances
from qtorch.envs.tensor_env import TensorEnv
from qtorch.envs.user_code import BUILT_IN_PACKAGES
from qtorch.errors import UsageError
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.types import EnvSpec, Grid

_DIRECTIONS = {(0, -1): "left", (1, 0): "down", (0, 1): "right", (-1, 0): "up"}
_CLIFF_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
_ACTION_NAMES = {
    "Taxi": ("south", "north", "east", "west", "pick up", "drop off"),
    "Blackjack": ("stick", "hit"),
    "CartPole": ("left", "right"),
    "MountainCar": ("left", "coast", "right"),
    "Acrobot": ("-1", "0", "+1"),
}
# The values that the tensor dynamics assume. A new instance would not show a change made on the class.
_CONSTANTS: dict[type, dict[str, Any]] = {
    CartPoleEnv: {
        "gravity": 9.8, "masscart": 1.0, "masspole": 0.1, "total_mass": 1.1, "length": 0.5,
        "polemass_length": 0.05, "force_mag": 10.0, "tau": 0.02, "kinematics_integrator": "euler",
        "theta_threshold_radians": 12 * 2 * math.pi / 360, "x_threshold": 2.4,
    },
    MountainCarEnv: {
        "min_position": -1.2, "max_position": 0.6, "max_speed": 0.07, "goal_position": 0.5, "force": 0.001,
        "gravity": 0.0025,
    },
    AcrobotEnv: {
        "dt": 0.2, "LINK_LENGTH_1": 1, "LINK_LENGTH_2": 1, "LINK_MASS_1": 1, "LINK_MASS_2": 1,
        "LINK_COM_POS_1": 0.5, "LINK_COM_POS_2": 0.5, "LINK_MOI": 1, "MAX_VEL_1": 4 * math.pi,
        "MAX_VEL_2": 9 * math.pi, "AVAIL_TORQUE": [-1, 0, 1], "torque_noise_max": 0, "book_or_nips": "book",
    },
}  # fmt: skip


def get_family(env: gymnasium.Env) -> str:
    """Another class with the same name, or a wrapper that changes the spaces, is another family."""
    inner = env.unwrapped
    name = type(inner).__name__.removesuffix("Env")
    is_built_in = type(inner).__module__.startswith(BUILT_IN_PACKAGES) and isinstance(inner, gymnasium.Env)
    get_spaces = attrgetter("observation_space", "action_space")
    return name if is_built_in and get_spaces(env) == get_spaces(inner) else f"own {name}"


def _describe_grid(rows: list[str], moves: tuple[tuple[int, int], ...], distance: int) -> dict[str, Any]:
    names = tuple(_DIRECTIONS[move] for move in moves)
    return {"grid": Grid(rows, moves), "distance": distance, "action_names": names}


def create_tensor_spec(env: Any, fields: dict[str, Any]) -> EnvSpec | None:
    """Return None for a subclass, a patched instance, or anything inside a wrapper that could change it."""
    while type(env) in (TimeLimit, OrderEnforcing, PassiveEnvChecker) and not _is_patched(env):
        env = env.env
    if not type(env).__module__.startswith(BUILT_IN_PACKAGES) or _is_patched(env):
        return None
    fields = fields | {"action_names": _ACTION_NAMES.get(fields["family"], ())}
    dynamics: Any
    match env:
        case FrozenLakeEnv():
            cells = np.asarray(env.desc)
            rows = [row.tobytes().decode("latin-1").translate(str.maketrans("FH", ".T")) for row in cells]
            if "S" not in (letters := "".join(rows)) or not set(letters) <= set("S.TG"):
                raise UsageError("a lake's desc needs a start, S, and only the capital letters S, F, H and G")
            goals = np.array([letter == "G" for letter in letters])
            distance = int(compute_start_distances(rows)[goals].max(initial=0))
            mdp = FiniteMDP.from_table(env.P, env.initial_state_distrib, goals=goals)
            fields["family"] = "FrozenLake" if len(letters) <= 16 else "FrozenLake large"
            return create_finite_spec(mdp, **fields | _describe_grid(rows, MOVES, distance))
        case CliffWalkingEnv(shape=(height, width)):
            rows = ["." * width] * (height - 1) + ["S" + "T" * (width - 2) + "G"]
            goals = np.arange(env.nS) == env.nS - 1
            mdp = FiniteMDP.from_table(env.P, env.initial_state_distrib, goals=goals)
            return create_finite_spec(mdp, **fields | _describe_grid(rows, _CLIFF_MOVES, width + 1))
        case TaxiEnv() if not env.fickle_passenger:  # that changes the destination, which P does not show
            masks = [env.action_mask(state) for state in env.P]
            mdp = FiniteMDP.from_table(env.P, env.initial_state_distrib, masks=masks, goals=True)
            return create_finite_spec(mdp, **fields)
        case BlackjackEnv():
            return create_finite_spec(create_blackjack_mdp(env.natural, env.sab), **fields)
        case GridEnv(map=grid):
            return create_finite_spec(env.mdp, **fields | _describe_grid(grid.rows, MOVES, grid.distance))
        case CartPoleEnv():
            dynamics = CartPole(bool(env._sutton_barto_reward))
        case MountainCarEnv():
            dynamics = MountainCar(float(env.goal_velocity))
        case AcrobotEnv():
            dynamics = Acrobot()
        case _:
            return None
    if not all(np.array_equal(getattr(env, name, math.nan), x) for name, x in _CONSTANTS[type(env)].items()):
        return None
    build = partial(TensorEnv, dynamics, fields["observations"], fields["actions"].size)
    is_success = None if isinstance(env, CartPoleEnv) else torch.ones(1, dtype=torch.bool)
    return EnvSpec(build=build, goals=is_success, **fields)


def _is_patched(env: gymnasium.Env) -> bool:
    """Return whether a method was replaced, on the instance or on the class."""
    cls = type(env)
    return any(callable(getattr(cls, name, None)) for name in vars(env)) or any(
        isinstance(method, FunctionType) and not method.__globals__["__name__"].startswith(BUILT_IN_PACKAGES)
        for name, method in vars(cls).items()
        if name == "__init__" or not name.startswith("__")
    )
