"""How an environment's states are arranged for display: on a grid, along one axis, or by visit count."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.kernels.discretizer import Discretizer, StateIndexer, compute_states, create_discretizer
from qtorch.spaces import Observations
from qtorch.types import EnvSpec

Glyph = tuple[int, int] | str  # an arrow as (down, right), or a short text
_SAMPLE_COUNT = 32  # points along a continuous axis; stored frames depend on it
_MAX_AXIS_LEVELS = 1024  # more would be less than a pixel each, and are usually an encoding
_TAXI_LOCATIONS = "RGYB"
_TAXI_WALLS = ((0, 2), (1, 2), (3, 1), (4, 1), (3, 3), (4, 3))  # on the left side of these cells


@dataclass(frozen=True)
class Panel:
    cells: np.ndarray  # [rows, columns] of indices into the layout's observations
    title: str = ""
    letters: list[str] | None = None  # a map's rows
    x_ticks: list[str] = field(default_factory=list)  # a label for each column, or none
    y_ticks: list[str] = field(default_factory=list)
    walls: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class StateLayout:
    """C displayed states. A finite space shows all its states; any other shows a sample of points."""

    observations: Tensor  # [C] or [C, D], encoded as agents receive them
    get_indices: Callable[
        [Tensor], Tensor
    ]  # encoded observations, [...] or [..., D], to display indices, [...]
    panels: list[Panel]
    glyphs: list[Glyph]  # one for each action
    text_legend: str  # the legend of the policy as text
    image_legend: str = ""
    kind: Literal["grid", "axis", "ranking"] = "grid"  # "axis" and "ranking" have one panel of one row
    panels_per_row: int = 1
    x_label: str = ""
    y_label: str = ""
    format_state: Callable[[int], str] = str  # a display index as the environment's observation
    bins: tuple[list[int], list[tuple[float, float]]] | None = None  # counts and bounds, unless finite

    def create_indexer(self, device: str) -> StateIndexer | Discretizer:
        """Return a kernel from observations to indices into `observations`."""
        return (
            StateIndexer(len(self.observations))
            if self.bins is None
            else create_discretizer(*self.bins, device)
        )

    @staticmethod
    def select_ranked_states(actions: np.ndarray, visits: np.ndarray | None, count: int) -> list[int]:
        """Return the most visited display indices; without visits, the first that have a greedy action.

        actions and visits: [C].
        """
        if visits is None:
            return np.flatnonzero(actions >= 0)[:count].tolist()
        visited = np.flatnonzero(visits > 0)
        return visited[np.argsort(-visits[visited], kind="stable")[:count]].tolist()


class _Axis(NamedTuple):
    """One column of the observation, divided into `size` equal intervals."""

    column: int
    name: str
    low: float
    high: float
    size: int
    is_discrete: bool = False

    def get_centers(self) -> Tensor:
        return (torch.arange(self.size).double() + 0.5) * (self.high - self.low) / self.size + self.low

    def format_ticks(self) -> list[str]:
        if self.is_discrete:
            return [str(round(center)) for center in self.get_centers().tolist()]
        # One digit more than tells neighbors apart, also for a narrow range far from zero.
        decimals = 1 - math.floor(math.log10((self.high - self.low) / self.size))
        return [f"{round(center, decimals):.10g}" for center in self.get_centers().tolist()]


def create_layout(env_spec: EnvSpec, settings: Settings) -> StateLayout | None:
    """Return None for observations that are too many to list, unbounded, or continuous in three axes."""
    space = env_spec.observations
    glyphs: list[Glyph] = [",".join(label.split()).replace("[,", "[") for label in env_spec.action_labels]
    if not space.finite:
        return _create_continuous_layout(env_spec, settings, glyphs)
    if space.size > limits.MAP_CELLS or space.source is not None:
        return None
    states = torch.arange(space.size)
    if env_spec.grid:
        return _create_map_layout(states, env_spec.grid.rows, list(env_spec.grid.moves))
    if env_spec.family == "Taxi" and (space.size, env_spec.actions.size) == (500, 6):
        return _create_taxi_layout(states)
    if env_spec.family == "Blackjack" and space.levels == [32, 11, 2]:
        return _create_blackjack_layout(states)
    return _create_finite_layout(states, space, glyphs)


def _return_unchanged(observation: Tensor) -> Tensor:
    return observation


def _create_map_layout(states: Tensor, rows: list[str], glyphs: list[Glyph]) -> StateLayout:
    letters = set().union(*rows)
    entries = [f"{'/'.join(goals)} goal"] if (goals := sorted(letters - set("S.T#"))) else []
    entries += ["T trap"] * ("T" in letters)
    # Text shows the start's action in place of its letter; an image has space for both, and colors walls.
    key = ", ".join(entries + ["# wall"] * ("#" in letters)) or "arrows are actions"
    panel = Panel(states.view(len(rows), -1).numpy(), letters=rows)
    return StateLayout(states, _return_unchanged, [panel], glyphs, key, ", ".join(["S start", *entries]))


def _create_taxi_layout(states: Tensor) -> StateLayout:
    """Before pickup the destination does not affect the route, so one destination represents all."""
    by_component = states.view(5, 5, 5, 4)  # row, column, passenger location, destination
    indices = by_component.clone()
    pickups, deliveries = [], []
    for location, name in enumerate(_TAXI_LOCATIONS):
        indices[:, :, location] = by_component[:, :, location, (location + 1) % 4, None]
        pickups.append(Panel(indices[:, :, location, 0].numpy(), f"pick up at {name}", walls=_TAXI_WALLS))
        deliveries.append(
            Panel(by_component[:, :, 4, location].numpy(), f"deliver to {name}", walls=_TAXI_WALLS)
        )
    glyphs: list[Glyph] = [(1, 0), (-1, 0), (0, 1), (0, -1), "P", "D"]
    key = "P pick up, D drop off"
    return StateLayout(
        states, indices.view(-1).take, pickups + deliveries, glyphs, key, key, panels_per_row=4
    )


def _create_blackjack_layout(states: Tensor) -> StateLayout:
    cards = [*range(2, 11), 1]
    x_ticks = ["A" if card == 1 else str(card) for card in cards]
    panels = []
    for has_ace, title, lowest_sum in ((0, "no usable ace", 10), (1, "usable ace", 12)):
        sums = list(range(21, lowest_sum - 1, -1))
        cells = states.view(32, 11, 2)[sums][:, cards, has_ace].numpy()
        panels.append(Panel(cells, title, x_ticks=x_ticks, y_ticks=list(map(str, sums))))
    key = "rows: the player's sum; columns: the dealer's card; H hit, S stick"
    return StateLayout(
        states,
        _return_unchanged,
        panels,
        ["S", "H"],
        key,
        "H hit, S stick",
        panels_per_row=2,
        x_label="dealer's card",
        y_label="player's sum",
    )


def _get_axis_name(space: Observations, column: int) -> str:
    """Return a Dict space's key where it names exactly this column."""
    if len(space.paths) == len(space.low) and any(isinstance(key, str) for key in space.paths[column]):
        return ".".join(map(str, space.paths[column]))
    return "state" if len(space.low) == 1 else f"axis {column}"


def _create_discrete_axis(space: Observations, column: int) -> _Axis:
    low, high = space.low[column] - 0.5, space.high[column] + 0.5
    return _Axis(column, _get_axis_name(space, column), low, high, space.levels[column], is_discrete=True)


def _create_finite_layout(states: Tensor, space: Observations, glyphs: list[Glyph]) -> StateLayout:
    def format_state(index: int) -> str:
        offsets = np.unravel_index(index, space.levels)
        return ",".join(str(int(low) + int(offset)) for low, offset in zip(space.low, offsets, strict=True))

    if len(space.levels) > 2 or max(space.levels) > _MAX_AXIS_LEVELS:
        panel, key = Panel(states[None].numpy()), "a selection of states"
        return StateLayout(
            states, _return_unchanged, [panel], glyphs, key, "", "ranking", format_state=format_state
        )
    axes = [_create_discrete_axis(space, column) for column in range(len(space.levels))]
    if len(axes) == 1:
        return _create_axis_layout(states, _return_unchanged, axes[0], glyphs)
    y_axis, x_axis = axes  # as in a matrix
    panel = Panel(
        states.view(space.levels).numpy(), x_ticks=x_axis.format_ticks(), y_ticks=y_axis.format_ticks()
    )
    key = f"rows: {y_axis.name}; columns: {x_axis.name}"
    legend = "each cell shows its greedy action"
    return StateLayout(
        states,
        _return_unchanged,
        [panel],
        glyphs,
        key,
        legend,
        x_label=x_axis.name,
        y_label=y_axis.name,
    )


def _create_axis_layout(
    observations: Tensor, get_index: Callable[[Tensor], Tensor], axis: _Axis, glyphs: list[Glyph]
) -> StateLayout:
    panel = Panel(np.arange(axis.size)[None], x_ticks=axis.format_ticks())
    key = "the action for each range of states"
    return StateLayout(observations, get_index, [panel], glyphs, key, kind="axis", x_label=axis.name)


def _create_continuous_axes(space: Observations, settings: Settings) -> list[_Axis]:
    """Return an empty list unless the observation has one or two bounded columns."""
    if len(space.levels) > 2:
        return []
    bounds = iter((settings.bounds or ()) * 2)
    axes = []
    for column, level_count in enumerate(space.levels):
        if level_count:
            axes.append(_create_discrete_axis(space, column))
        else:
            low, high = next(bounds, (space.low[column], space.high[column]))
            axes.append(_Axis(column, _get_axis_name(space, column), low, high, _SAMPLE_COUNT))
    is_drawable = all(0 < axis.high - axis.low < 1e30 and axis.size <= _MAX_AXIS_LEVELS for axis in axes)
    return axes if is_drawable else []


def _create_continuous_layout(
    env_spec: EnvSpec, settings: Settings, glyphs: list[Glyph]
) -> StateLayout | None:
    space, legend = env_spec.observations, "each cell shows its greedy action"
    axes = _create_continuous_axes(space, settings)
    if env_spec.family == "CartPole" and space.levels == [0] * 4:
        axes = [
            _Axis(2, "pole angle", -0.21, 0.21, _SAMPLE_COUNT),
            _Axis(3, "angular velocity", -3, 3, _SAMPLE_COUNT),
        ]
        glyphs, legend = [(0, -1), (0, 1)], "with the cart at rest in the center"
    elif env_spec.family == "MountainCar" and len(axes) == 2:
        axes = [axes[0]._replace(name="position"), axes[1]._replace(name="velocity")]
        glyphs, legend = [(0, -1), "o", (0, 1)], "o no acceleration"
    if not axes or len(glyphs) != env_spec.actions.size:
        return None
    columns = [axis.column for axis in axes]
    points = torch.cartesian_prod(*(axis.get_centers() for axis in axes)).view(-1, len(axes))
    observations = torch.zeros(len(points), len(space.low))
    observations[:, columns] = points.float()

    bins = ([1] * len(space.low), [(0.0, 1.0)] * len(space.low))
    for axis in axes:
        bins[0][axis.column], bins[1][axis.column] = axis.size, (axis.low, axis.high)
    get_index = partial(compute_states, create_discretizer(*bins))
    if len(axes) == 1:
        return replace(_create_axis_layout(observations, get_index, axes[0], glyphs), bins=bins)
    x_axis, y_axis = axes  # as in a plot, with y increasing upward
    cells = np.arange(len(points)).reshape(x_axis.size, y_axis.size).T[::-1]
    panel = Panel(cells, x_ticks=x_axis.format_ticks(), y_ticks=y_axis.format_ticks()[::-1])
    key = f"rows: {y_axis.name}; columns: {x_axis.name}"
    return StateLayout(
        observations,
        get_index,
        [panel],
        glyphs,
        key,
        legend,
        x_label=x_axis.name,
        y_label=y_axis.name,
        bins=bins,
    )
