"""How an environment's states are arranged for display: on a grid, along one axis, or by visit count."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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


class Panel(NamedTuple):
    cells: np.ndarray  # [rows, columns] of display indices
    title: str = ""
    x_ticks: Sequence[str] = ()  # a label for each column, or none
    y_ticks: Sequence[str] = ()
    letters: Sequence[str] = ()  # a map's rows
    walls: Sequence[tuple[int, int]] = ()  # the cells with a wall on their left side


@dataclass(frozen=True)
class StateLayout:
    """C displayed states. A finite space shows all its states; any other shows a sample of points."""

    observations: Tensor  # [C] or [C, D], encoded as agents receive them
    panels: list[Panel]
    symbols: Sequence[str]  # one for each action
    legend: str
    x_label: str = ""
    y_label: str = ""
    kind: Literal["grid", "axis", "ranking"] = "grid"  # "axis" and "ranking" have one panel of one row
    bins: tuple[list[int], list[tuple[float, float]]] | None = None  # counts and bounds, unless finite
    aliases: Tensor | None = None  # [C]: the display index that represents each state, if not its own
    space: Observations | None = None  # of a ranking

    def create_indexer(self, device: str) -> StateIndexer | Discretizer:
        """Return a kernel from observations to indices into `observations`."""
        return create_discretizer(*self.bins, device) if self.bins else StateIndexer(len(self.observations))

    def get_indices(self, observations: Tensor) -> Tensor:
        """Map encoded observations, [...] or [..., D], to display indices, [...]."""
        indices = compute_states(self.create_indexer("cpu"), observations)
        return indices if self.aliases is None else self.aliases[indices]

    def format_state(self, index: int) -> str:
        """Return a display index of a ranking or an axis as the environment's observation."""
        if self.space is None:
            return self.panels[0].x_ticks[index]
        return ",".join(map(str, np.unravel_index(index, self.space.levels) + np.array(self.space.low, int)))


class _Axis(NamedTuple):
    """One column of the observation, divided into `size` equal intervals."""

    column: int
    name: str
    low: float
    high: float
    size: int = _SAMPLE_COUNT

    def get_centers(self) -> Tensor:
        return (torch.arange(self.size).double() + 0.5) * (self.high - self.low) / self.size + self.low

    def format_ticks(self) -> list[str]:
        """Use one digit more than distinguishes neighbors, also for a narrow range far from zero."""
        decimals = 1 - math.floor(math.log10((self.high - self.low) / self.size))
        return [f"{round(center, decimals) + 0:.10g}" for center in self.get_centers().tolist()]


def create_layout(env_spec: EnvSpec, settings: Settings) -> StateLayout | None:
    """Return None for observations that are too many to list, unbounded, or continuous in three axes."""
    space, family, action_count = env_spec.observations, env_spec.family, env_spec.actions.size
    if space.size > limits.MAP_CELLS or space.source is not None or env_spec.is_game:
        return None
    states, axes = torch.arange(space.size), _create_axes(space, settings)
    symbols = [",".join(label.split()).replace("[,", "[") for label in env_spec.action_labels]
    if env_spec.grid:
        return _create_map_layout(states, env_spec.grid.rows, [_ARROWS[move] for move in env_spec.grid.moves])
    if (family, space.size, action_count) == ("Taxi", 500, 6):
        return _create_taxi_layout(states)
    if (family, space.levels) == ("Blackjack", [32, 11, 2]):
        return _create_blackjack_layout(states)
    if (family, space.levels, action_count) == ("CartPole", [0] * 4, 2):
        axes = [_Axis(2, "pole angle", -0.21, 0.21), _Axis(3, "angular velocity", -3, 3)]
        return replace(_create_axes_layout(space, axes, "←→"), legend="with the cart at rest in the center")
    if (family, len(axes), action_count) == ("MountainCar", 2, 3):
        axes = [axes[0]._replace(name="position"), axes[1]._replace(name="velocity")]
        return replace(_create_axes_layout(space, axes, "←o→"), legend="o no acceleration")
    if axes or not space.finite:
        return _create_axes_layout(space, axes, symbols) if axes else None
    panels, legend = [Panel(states[None].numpy())], "a selection of states"
    return StateLayout(states, panels, symbols, legend, "state", kind="ranking", space=space)


def _create_map_layout(states: Tensor, rows: list[str], symbols: list[str]) -> StateLayout:
    letters = set().union(*rows)
    entries = [f"{'/'.join(goals)} goal"] if (goals := sorted(letters - set("S.T#"))) else []
    entries += [entry for entry in ("T trap", "# wall") if entry[0] in letters]
    panel = Panel(states.view(len(rows), -1).numpy(), letters=rows)
    return StateLayout(states, [panel], symbols, ", ".join(entries) or "arrows are actions")


def _create_taxi_layout(states: Tensor) -> StateLayout:
    """Before pickup the destination does not affect the route, so one destination represents all."""
    aliases = states.view(5, 5, 5, 4).clone()  # row, column, passenger location, destination
    pickups, deliveries = [], []
    for location, name in enumerate("RGYB"):
        aliases[:, :, location] = aliases[:, :, location, (location + 1) % 4, None].clone()
        pickups.append(Panel(aliases[:, :, location, 0].numpy(), f"pick up at {name}", walls=_TAXI_WALLS))
        deliveries.append(Panel(aliases[:, :, 4, location].numpy(), f"deliver to {name}", walls=_TAXI_WALLS))
    return StateLayout(
        states, pickups + deliveries, "↓↑→←PD", "P pick up, D drop off", aliases=aliases.view(-1)
    )


def _create_blackjack_layout(states: Tensor) -> StateLayout:
    panels, cards = [], [*range(2, 11), 1]
    for has_ace, title, lowest_sum in ((0, "no usable ace", 10), (1, "usable ace", 12)):
        sums = list(range(21, lowest_sum - 1, -1))
        cells = states.view(32, 11, 2)[sums][:, cards, has_ace].numpy()
        panels.append(Panel(cells, title, [*map(str, cards[:-1]), "A"], list(map(str, sums))))
    legend = "rows: the player's sum; columns: the dealer's card; H hit, S stick"
    return StateLayout(states, panels, "SH", legend, "dealer's card", "player's sum")


def _create_axes(space: Observations, settings: Settings) -> list[_Axis]:
    """Return an empty list unless the observation has one or two bounded columns."""
    axes, bounds = [], iter((settings.bounds or ()) * 2)
    for column, level_count in enumerate(space.levels if len(space.levels) <= 2 else ()):
        name = "state" if len(space.low) == 1 else f"axis {column}"
        if len(space.paths) == len(space.low) and any(isinstance(key, str) for key in space.paths[column]):
            name = ".".join(map(str, space.paths[column]))  # a Dict's key that names exactly this column
        low, high = space.low[column], space.high[column]
        if level_count:
            axes.append(_Axis(column, name, low - 0.5, high + 0.5, level_count))
        else:
            axes.append(_Axis(column, name, *next(bounds, (low, high))))
    is_drawable = all(0 < axis.high - axis.low < 1e30 and axis.size <= _MAX_AXIS_LEVELS for axis in axes)
    return axes if is_drawable else []


def _create_axes_layout(space: Observations, axes: list[_Axis], symbols: Sequence[str]) -> StateLayout:
    """Two discrete axes are arranged as in a matrix; others as in a plot, with y increasing upward."""
    cells = np.arange(math.prod(axis.size for axis in axes)).reshape(-1, axes[-1].size)
    observations, bins = torch.arange(cells.size), None
    if not space.finite:
        points = torch.cartesian_prod(*(axis.get_centers() for axis in axes)).view(cells.size, -1)
        observations = torch.zeros(cells.size, len(space.low))
        observations[:, [axis.column for axis in axes]] = points.float()
        bins = ([1] * len(space.low), [(0.0, 1.0)] * len(space.low))
        for axis in axes:
            bins[0][axis.column], bins[1][axis.column] = axis.size, (axis.low, axis.high)
    x_axis, y_axis = (axes[-1], axes[0]) if space.finite else (axes[0], axes[-1])
    x_ticks, y_ticks = x_axis.format_ticks(), y_axis.format_ticks()
    if len(axes) == 1:
        panel, legend = Panel(cells, "", x_ticks), "the action for each range of states"
        return StateLayout(observations, [panel], symbols, legend, x_axis.name, kind="axis", bins=bins)
    if not space.finite:
        cells, y_ticks = cells.T[::-1], y_ticks[::-1]
    panel = Panel(cells, "", x_ticks, y_ticks)
    legend = f"rows: {y_axis.name}; columns: {x_axis.name}"
    return StateLayout(observations, [panel], symbols, legend, x_axis.name, y_axis.name, bins=bins)
