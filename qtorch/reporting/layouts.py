"""How an environment's states are arranged for display: on a grid, along one axis, or by visit count."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.kernels.discretizer import Discretizer, StateIndexer, compute_states, create_discretizer
from qtorch.spaces import Observations
from qtorch.types import EnvSpec

PANELS_PER_ROW = 4
_ARROWS = {(0, -1): "←", (1, 0): "↓", (0, 1): "→", (-1, 0): "↑"}  # by (down, right)
_SAMPLE_COUNT = 32  # points along a continuous axis; stored frames depend on it
_MAX_AXIS_LEVELS = 1024  # more would be less than a pixel each, and are usually an encoding
_TAXI_WALLS = ((0, 2), (1, 2), (3, 1), (4, 1), (3, 3), (4, 3))


class Axis(NamedTuple):
    label: str = ""
    ticks: Sequence[str] = ()  # one for each column from the left, or for each row from the top


class Panel(NamedTuple):
    cells: np.ndarray  # [rows, columns] of display indices
    title: str = ""
    x_axis: Axis = Axis()
    y_axis: Axis = Axis()
    walls: Sequence[tuple[int, int]] = ()  # the cells with a wall on their left side


class StateLayout(NamedTuple):
    """C displayed states. A finite space shows all its states; any other shows a sample of points."""

    observations: Tensor  # [C] or [C, D], encoded as agents receive them
    panels: list[Panel]
    symbols: Sequence[str]  # one for each action
    legend: str
    kind: Literal["grid", "axis", "ranking"] = "grid"  # "axis" and "ranking" have one panel of one row
    bins: tuple[Sequence[int], Sequence[Sequence[float]]] | None = None  # counts and bounds, unless finite
    aliases: Tensor | None = None  # [C]: the display index that represents each state, if not its own
    letters: np.ndarray | None = None  # [C], of a map
    space: Observations | None = None  # of a ranking

    def create_indexer(self, device: str) -> StateIndexer | Discretizer:
        """Return a kernel from observations to indices into `observations`."""
        return create_discretizer(*self.bins, device) if self.bins else StateIndexer(len(self.observations))

    def get_indices(self, observations: Tensor) -> list[int]:
        """Map encoded observations, [T] or [T, D], to display indices."""
        indices = compute_states(self.create_indexer("cpu"), observations)
        return (indices if self.aliases is None else self.aliases[indices]).tolist()

    def get_symbols(self, actions: np.ndarray, no_action: str) -> np.ndarray:
        """Return the symbols of actions, [C], or the letter of a goal, trap or wall. −1 is `no_action`."""
        symbols, letters = np.array([*self.symbols, no_action])[actions], self.letters
        return symbols if letters is None else np.where(np.isin(letters, [".", "S"]), symbols, letters)

    def format_state(self, index: int) -> str:
        """Return a display index of a ranking as the environment's observation."""
        assert self.space is not None
        return ",".join(map(str, np.unravel_index(index, self.space.levels) + np.array(self.space.low, int)))


def create_layout(env_spec: EnvSpec, settings: Settings) -> StateLayout | None:
    """Return None for observations that are too many to list, unbounded, or continuous in three axes."""
    space, family, action_count = env_spec.observations, env_spec.family, env_spec.actions.size
    if space.size > limits.MAP_CELLS or space.source is not None or env_spec.is_game:
        return None
    states, symbols = (
        torch.arange(space.size),
        [",".join(x.split()).replace("[,", "[") for x in env_spec.action_labels],
    )
    if env_spec.grid:
        return create_map_layout(env_spec.grid.rows, env_spec.grid.moves)
    if (family, space.size, action_count) == ("Taxi", 500, 6):
        return _create_taxi_layout(states)
    if (family, space.levels) == ("Blackjack", [32, 11, 2]):
        return _create_blackjack_layout(states)
    if (family, space.levels, action_count) == ("CartPole", [0] * 4, 2):
        names, bounds = ["pole angle", "angular velocity"], [(-1, 1), (-1, 1), (-0.21, 0.21), (-3, 3)]
        layout = _create_axes_layout(space, names, [1, 1, _SAMPLE_COUNT, _SAMPLE_COUNT], bounds, "←→")
        return layout._replace(legend="with the cart at rest in the center")
    counts, box_bounds = [count or _SAMPLE_COUNT for count in space.levels], iter((settings.bounds or ()) * 2)
    bounds = [
        (low - 0.5, high + 0.5) if count else next(box_bounds, (low, high))
        for count, low, high in zip(space.levels, space.low, space.high, strict=True)
    ]
    if len(counts) <= 2 and max(counts) <= _MAX_AXIS_LEVELS and all(0 < b - a < 1e30 for a, b in bounds):
        if (family, space.levels, action_count) != ("MountainCar", [0, 0], 3):
            return _create_axes_layout(space, _get_axis_names(space), counts, bounds, symbols)
        layout = _create_axes_layout(space, ["position", "velocity"], counts, bounds, "←o→")
        return layout._replace(legend="o no acceleration")
    ranking = StateLayout(states, [Panel(states[None].numpy())], symbols, "a selection of states", "ranking")
    return ranking._replace(space=space) if space.finite else None


def create_map_layout(rows: Sequence[str], moves: Sequence[tuple[int, int]]) -> StateLayout:
    letters = np.array(rows).view("U1")
    entries = [f"{'/'.join(goals)} goal"] if (goals := sorted(set().union(*rows) - set("S.T#"))) else []
    entries += [entry for entry in ("T trap", "# wall") if entry[0] in letters]
    states, legend = torch.arange(len(letters)), ", ".join(entries) or "arrows are actions"
    panel = Panel(states.view(len(rows), -1).numpy())
    return StateLayout(states, [panel], [_ARROWS[move] for move in moves], legend, letters=letters)


def _create_taxi_layout(states: Tensor) -> StateLayout:
    """Before pickup the destination does not affect the route, so one destination represents all."""
    aliases = states.view(5, 5, 5, 4).clone()  # row, column, passenger location, destination
    pickups, deliveries, legend = [], [], "P pick up, D drop off"
    for location, name in enumerate("RGYB"):
        aliases[:, :, location] = aliases[:, :, location, (location + 1) % 4, None].clone()
        pickups.append(Panel(aliases[:, :, location, 0].numpy(), f"pick up at {name}", walls=_TAXI_WALLS))
        deliveries.append(Panel(aliases[:, :, 4, location].numpy(), f"deliver to {name}", walls=_TAXI_WALLS))
    return StateLayout(states, pickups + deliveries, "↓↑→←PD", legend, aliases=aliases.view(-1))


def _create_blackjack_layout(states: Tensor) -> StateLayout:
    panels, cards = [], Axis("dealer's card", [*map(str, range(2, 11)), "A"])
    for has_ace, title, lowest_sum in ((0, "no usable ace", 10), (1, "usable ace", 12)):
        sums = list(range(21, lowest_sum - 1, -1))
        cells = states.view(32, 11, 2)[sums][:, [*range(2, 11), 1], has_ace].numpy()
        panels.append(Panel(cells, title, cards, Axis("player's sum", list(map(str, sums)))))
    return StateLayout(
        states, panels, "SH", "rows: the player's sum; columns: the dealer's card; H hit, S stick"
    )


def _get_axis_names(space: Observations) -> list[str]:
    """A Dict's key is used only if it names exactly one column."""
    names = ["state"] if len(space.low) == 1 else ["axis 0", "axis 1"]
    for column, path in enumerate(space.paths if len(space.paths) == len(names) else ()):
        if any(isinstance(key, str) for key in path):
            names[column] = ".".join(map(str, path))
    return names


def _create_axes_layout(
    space: Observations, names: list[str], counts: list[int], bounds: Sequence, symbols: Sequence[str]
) -> StateLayout:
    """Divide each column's (low, high) `bounds` into `counts` intervals. The last columns have `names`.

    Two discrete axes are arranged as in a matrix; others as in a plot, with y increasing upward.
    """
    centers, ticks = [], []
    for count, (low, high) in zip(counts, bounds, strict=True):
        centers.append((torch.arange(count).double() + 0.5) * (high - low) / count + low)
        decimals = 1 - math.floor(math.log10((high - low) / count))  # one more than distinguishes neighbors
        ticks.append([f"{round(center, decimals) + 0:.10g}" for center in centers[-1].tolist()])
    axes, states = list(map(Axis, names, ticks[-len(names) :])), torch.arange(math.prod(counts))
    panel = Panel(states.view(-1, counts[-1]).numpy(), "", axes[-1], axes[0] if len(axes) == 2 else Axis())
    if len(axes) == 2 and not space.finite:
        panel = Panel(panel.cells.T[::-1], "", axes[0], Axis(axes[1].label, axes[1].ticks[::-1]))
    layout = StateLayout(
        states, [panel], symbols, f"rows: {panel.y_axis.label}; columns: {panel.x_axis.label}"
    )
    if len(axes) == 1:
        layout = layout._replace(legend="the action for each range of states", kind="axis")
    if space.finite:
        return layout
    points = torch.cartesian_prod(*centers).view(len(states), -1).float()
    return layout._replace(observations=points, bins=(counts, bounds))
