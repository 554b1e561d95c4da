"""Redraws the manual's pictures: python docs/pictures/draw.py"""

import re
import shutil
import tempfile
from pathlib import Path

import numpy as np

import qtorch
from qtorch.experiments.registry import run_experiment
from qtorch.reporting.plots import Line, create_figure, plot_lines, save_figure

DIRECTORY = Path(__file__).parent


def draw_cartpole(name, results, value_scale):
    figure, (left, right) = create_figure(2)
    returns = {label: Line(*np.array(episodes).T) for label, (_, episodes) in results.items()}
    values = {label: Line(np.arange(len(values)), values) for label, (values, _) in results.items()}
    plot_lines(left, returns, "iteration", "return of each episode")
    plot_lines(right, values, "iteration", "the start's value", levels={"upper bound": 100})
    left.set_ylim(0, 510)
    right.set(yscale=value_scale, ylim=(1, None))
    save_figure(figure, DIRECTORY / name)


def draw_tutorial():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (DIRECTORY.parent / "tutorial.md").read_text(), re.S):
        exec(code, names)
    figure, (axes,) = create_figure()
    results = {1: names["single"]} | names["batched"]
    lines = {f"N = {count}": Line(np.arange(len(values)), values) for count, (values, _) in results.items()}
    plot_lines(axes, lines, "iteration", "the start's value", levels={"true value": 5.495})
    save_figure(figure, DIRECTORY / "batched.png")
    results = {"network alone": names["naive"]}
    draw_cartpole("network.png", results, "linear")
    results |= {"with replay": names["replay_only"], "with replay and a target network": names["dqn"]}
    draw_cartpole("dqn.png", results, "log")


def draw_runs(scratch):
    run_experiment("grid", scratch / "grid")
    shutil.copy(scratch / "grid/grid.png", DIRECTORY)
    qtorch.show(qtorch.train(out=scratch / "lake"))
    for name in ("curve.png", "values.gif"):
        shutil.copy(scratch / "lake/pictures" / name, DIRECTORY)
    run = qtorch.train(agent="mlp", env="MountainCar-v0", out=scratch / "car")
    qtorch.show(run)
    shutil.copy(run.path / "pictures/curve.png", DIRECTORY / "mountain-car.png")


if __name__ == "__main__":
    draw_tutorial()
    with tempfile.TemporaryDirectory() as directory:
        draw_runs(Path(directory))
