"""Layouts, and the text and images made from them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import Corridor
from gymnasium import spaces
from matplotlib.figure import Figure

from qtorch.config.schema import Settings
from qtorch.envs.loading import load_env
from qtorch.reporting.history import Frame, find_unlearned_states
from qtorch.reporting.layouts import create_layout
from qtorch.reporting.state_figures import StateFigure, animate_states
from qtorch.reporting.state_images import (
    create_views,
    get_cell_size,
    render_frame,
    render_panel,
)
from qtorch.reporting.tables import format_policy
from qtorch.spaces import Observations

SPACES = {
    "one discrete axis": (spaces.Discrete(21, start=5), "axis"),
    "one state": (spaces.Discrete(1), "axis"),
    "one continuous axis": (spaces.Box(1000, 1001, (1,)), "axis"),
    "two discrete axes": (spaces.MultiDiscrete([3, 200]), "grid"),
    "two continuous axes": (spaces.Box(-1e-6, 1e-6, (2,)), "grid"),
    "mixed axes": (spaces.Dict(price=spaces.Box(0, 1, (1,)), stock=spaces.Discrete(4)), "grid"),
    "board": (spaces.MultiDiscrete([3] * 9), "ranking"),
    "encoded board": (spaces.Discrete(3**9), "ranking"),
}


def create_layout_for(space):
    return create_layout(
        replace(load_env({"env": Corridor}), observations=Observations.of(space)), Settings()
    )


@pytest.mark.parametrize(("space", "kind"), SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("scale", [0, 1e-20, -1e20, np.nan])
def test_every_kind_of_space_renders_at_any_value_scale(space, kind, scale):
    layout = create_layout_for(space)
    indices = torch.arange(len(layout.observations))
    assert layout.kind == kind and layout.get_indices(layout.observations).equal(indices)
    frame = Frame(1, (indices + 1.0) * scale, (indices + 1) % 4 - 1, indices.float())
    images = [render_frame(layout, frame), render_frame(layout, frame, of_visits=True)]
    if scale != 0:  # matplotlib takes most of this test's time
        images += animate_states(layout, create_views(layout, [frame], of_visits=np.isnan(scale)))
    for image in images:
        assert max(image.size) < 1000 and len(image.getcolors(2**16)) > 2
    assert (
        max(map(len, format_policy(layout, frame.action, frame.visits).splitlines())) < 120 or kind == "grid"
    )


def test_unbounded_and_high_dimensional_spaces_have_no_layout():
    assert create_layout_for(spaces.Box(-np.inf, np.inf, (2,))) is None
    assert create_layout_for(spaces.Box(0, 1, (3,))) is None


def test_one_axis_is_plotted_against_the_state_and_printed_as_ranges():
    layout = create_layout_for(spaces.Discrete(6, start=10))
    frame = Frame(1, torch.arange(6.0), torch.tensor([2, 2, 2, 1, 0, -1]), torch.arange(6.0).flip(0))
    assert [line.split() for line in format_policy(layout, frame.action).splitlines()[:2]] == [
        ["state", "10..12", "13", "14", "15"],
        ["action", "1", "0", "-1", "."],
    ]
    (view,), figure = create_views(layout, [frame]), Figure()
    values, actions = StateFigure(figure, layout, view).draw(view)
    assert actions.get_ydata().tolist() == [2, 2, 2, 1, 0, None] and np.isnan(values.get_ydata()[5])
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == list(map(str, range(10, 16)))
    assert view.limits == (0, 4)  # the last state has not been learned


def test_two_axes_are_labelled_with_their_keys_and_values():
    layout = create_layout_for(spaces.Dict(day=spaces.Discrete(2, start=1), stock=spaces.Discrete(3)))
    assert (layout.y_label, layout.x_label) == ("day", "stock")
    lines = format_policy(layout, torch.tensor([0, 1, 2, 2, 2, 2])).splitlines()
    assert [line.split() for line in lines] == [
        ["1:", "-1", "0", "1"],
        ["2:", "1", "1", "1"],
        ["0", "1", "2"],
    ]


def test_other_finite_spaces_list_the_most_visited_states():
    layout = create_layout_for(spaces.MultiDiscrete([3, 3, 3], start=[-1, -1, -1]))
    visits = torch.zeros(27).index_put((torch.tensor([0, 5]),), torch.tensor([7.0, 1200.0]))
    lines = format_policy(layout, torch.full((27,), 2), visits).splitlines()
    assert [line.split() for line in lines[1:]] == [
        ["-1,0,1", "1", "1,200"],
        ["-1,-1,-1", "1", "7"],
    ]


@pytest.mark.parametrize(("rows", "expected"), [("S.G", "G goal"), ("S.G\nT#.", "G goal, T trap, # wall")])
def test_terminal_legend_names_only_letters_that_the_policy_shows(rows, expected):
    layout = create_layout(load_env({"env": "grid", "env_args": {"map": rows}}), Settings())
    text = format_policy(layout, torch.zeros(len(layout.observations), dtype=torch.int64))
    assert layout.legend == expected and all(entry[0] in text for entry in layout.legend.split(", "))


def test_tied_actions_count_as_unlearned_at_any_value():
    q = torch.tensor([[0, 0], [-7, -7], [0, 1], [0, -np.inf], [3, -np.inf]])
    assert find_unlearned_states(q, initial_q=0).tolist() == [True, True, False, True, False]


def test_heatmap_draws_each_cells_own_arrow():
    layout = create_layout(load_env({"env": "grid", "env_args": {"map": "S..\n..G"}}), Settings())
    left, right = layout.symbols.index("←"), layout.symbols.index("→")
    frame = Frame(1, torch.zeros(6), torch.tensor([-1, left, right, right, -1, -1]), torch.ones(6))
    size, image = get_cell_size(layout), render_panel(layout, *layout.panels, *create_views(layout, [frame]))
    is_white = (np.array(image) > 200).all(-1)
    cells = is_white.reshape(2, size, 3, size).swapaxes(1, 2).reshape(6, size, size)[:, : size * 2 // 3]
    # An arrow is tallest at its head.
    directions = [np.sign(cell.sum(0).argmax() - size / 2) for cell in cells[1:4]]
    assert directions == [-1, 1, 1] and not cells[4].any()


def test_animation_frames_keep_nothing_of_earlier_frames():
    layout = create_layout_for(spaces.Discrete(6))
    frames = [Frame(step, torch.arange(6.0) * step, torch.full((6,), step), None) for step in (1, 2, 1)]
    first, second, third = animate_states(layout, create_views(layout, frames))
    assert first == third != second
