"""`qtorch.show` on masks, factories, custom agents and spaces that form no grid."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from builders import ConstantAgent, Corridor
from gymnasium import spaces
from PIL import Image

import qtorch
from qtorch.reporting.plots import Line, create_figure, plot_lines, select_step_scale


class MaskedCosts(gymnasium.Env):
    """Every reward is negative, so the masked action's initial value of 0 would be the largest."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.array([0, 1, 1], np.int8)}

    def step(self, action):
        return 0, -3.0 + action, True, False, self.reset()[1]


class UnboundedCorridor(Corridor):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([super().reset(seed=seed)[0]]), {}

    def step(self, action):
        position, *rest = super().step(action)
        return np.float32([position]), *rest


def list_files(run):
    return {path.name for path in Path(run, "pictures").iterdir()}


def test_argmax_of_the_written_q_table_is_never_a_masked_action():
    run = qtorch.train(env=MaskedCosts, steps=500)
    qtorch.show(run, env=MaskedCosts)
    array = np.load(run.path / "pictures/q_table.npy")
    text = np.loadtxt(run.path / "pictures/q_table.csv", delimiter=",", skiprows=1, dtype=np.float32)[1:]
    assert array[0].tolist() == text.tolist() == pytest.approx([-np.inf, -2, -1], abs=0.01)


def test_factory_without_a_render_mode_parameter_is_rendered(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")

    def create_env():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("MountainCar-v0"))

    run = qtorch.train(env=create_env, steps=260, max_episode_steps=110, bounds="-3:3")
    qtorch.show(run, env=create_env)
    with Image.open(run.path / "pictures/play.gif") as animation:
        assert animation.size == (400, 267) and animation.n_frames <= 100


def test_custom_agent_with_an_unbounded_box_gets_its_curve():
    run = qtorch.train(env=UnboundedCorridor, agent=ConstantAgent, steps=200, max_episode_steps=9)
    qtorch.show(run, env=UnboundedCorridor, agent=ConstantAgent)
    assert list_files(run) == {"curve.png"}


def test_one_axis_gets_every_animation():
    run = qtorch.train(env=Corridor, steps=2000, max_episode_steps=9)
    assert "10..13" in qtorch.show(run, env=Corridor)
    assert list_files(run) >= {"curve.png", "values.gif", "visits.gif", "play.gif"}


def test_comparison_draws_no_shared_optimum_for_small_but_different_optima(monkeypatch):
    levels = []
    monkeypatch.setattr("qtorch.reporting.plots.plot_lines", lambda *arguments: levels.append(arguments[-1]))
    first, second = (
        qtorch.train(env="grid", env_args={"goal_reward": reward, "step_reward": 0}, steps=500)
        for reward in (1e-9, 2e-9)
    )
    qtorch.show(first, second)
    qtorch.show(first, first)
    assert levels[0] == {} and levels[-1] == {"optimum": pytest.approx(1e-9, rel=1e-5, abs=0)}


def test_default_curve_shows_the_learning():
    points = qtorch.train(save=False).curves["exact/return"]
    assert points[0][1] < 0.5 * points[-1][1]


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([-5, 0, 1, 1], "log"),
        ([-5, -4, -3, 1], "linear"),
        ([1, 1, 1, 1], "linear"),
        ([1, 0, 0, -1], "linear"),
    ],
)
def test_step_axis_is_logarithmic_only_if_learning_ends_early(returns, expected, scale):
    axes = create_figure()[1]
    select_step_scale(axes, [Line(np.array([1, 10, 100, 1000]), scale * np.array(returns))])
    assert axes[0].get_xscale() == expected


@pytest.mark.parametrize("label", ["short", "long " * 40])
def test_legend_is_inside_the_figure_and_outside_the_axes(label):
    figure, (axes,) = create_figure()
    plot_lines(axes, {f"{index} {label}": Line([0, 1], [0, index]) for index in range(7)}, "step", "return")
    figure.draw_without_rendering()
    box = axes.get_legend().get_window_extent()
    assert not box.overlaps(axes.bbox) and not box.overlaps(axes.xaxis.label.get_window_extent())
    assert figure.bbox.count_contains(box.corners()) == 4
