"""Layouts, and the text and images made from them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import Corridor
from gymnasium import spaces

from qtorch.config.schema import Settings
from qtorch.envs.loading import load_env
from qtorch.reporting.history import Frame, find_unlearned_states
from qtorch.reporting.layouts import create_layout
from qtorch.reporting.state_images import StateRenderer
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
    assert layout.kind == kind and layout.get_indices(layout.observations) == indices.tolist()
    frame = Frame(1, (indices + 1.0) * scale, (indices + 1) % 4 - 1, indices.float())
    for of_visits in (False, True):
        image = StateRenderer(layout, [frame], of_visits).render(frame, path=[0])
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
    is_drawn = np.ptp(np.array(StateRenderer(layout, [frame]).render(frame)), axis=-1) > 0  # not gray
    left = is_drawn.any(0).argmax()
    chart, marks = np.split(is_drawn[:, left + 40 : left + 480 : 80], 2)  # the center of each state's bar
    assert chart.sum(0).tolist() == pytest.approx([20, 60, 100, 140, 180, 0], abs=1)  # the last is unlearned
    rows = marks.argmax(0)
    assert rows[0] == rows[2] < rows[3] < rows[4] and not marks[:, 5].any()


def test_two_axes_are_labelled_with_their_keys_and_values():
    layout = create_layout_for(spaces.Dict(day=spaces.Discrete(2, start=1), stock=spaces.Discrete(3)))
    assert layout.panels[0][2:4] == (("stock", ["0", "1", "2"]), ("day", ["1", "2"]))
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
    pixels, size = np.array(StateRenderer(layout, [frame]).render(frame)), 72
    top, left = np.argwhere((pixels == (68, 1, 84)).all(-1))[0]  # the first cell has the lowest color
    is_white = (pixels[top : top + 2 * size, left : left + 3 * size] > 200).all(-1)
    cells = is_white.reshape(2, size, 3, size).swapaxes(1, 2).reshape(6, size, size)[:, : size * 2 // 3]
    # An arrow is tallest at its head.
    directions = [np.sign(cell.sum(0).argmax() - size / 2) for cell in cells[1:4]]
    assert directions == [-1, 1, 1] and not cells[4].any()


def test_frames_share_one_scale():
    layout = create_layout_for(spaces.Discrete(6))
    frames = [Frame(1, torch.arange(6.0) * factor, torch.ones(6).long(), None) for factor in (1, 2)]
    first, second = map(StateRenderer(layout, frames).render, frames)
    assert first != second == StateRenderer(layout, frames[1:]).render(frames[1])
    assert first != StateRenderer(layout, frames[:1]).render(frames[0])
