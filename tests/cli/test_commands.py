import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import CHILD_ENV, ROOT
from PIL import Image
from safetensors.numpy import save_file

import qtorch
from qtorch.cli.main import main

BAD_COMMANDS = """
train --env Taxi-v3 | removed from Gymnasium; use --env Taxi-v4
train --env FrozenLak-v1 | did you mean FrozenLake-v1
train --env nowhere:Thing-v0 | cannot import 'nowhere'
train --env Pendulum-v1 | needs discrete actions
train --env missing.txt | cannot read the map missing.txt
train --env ragged.txt | line 2
train --env empty.txt | holds no map
train --env utf16.txt | not UTF-8
train --env missing.py:Env | no file missing.py
train --env own.py | name the class
train --env own.py:Opn | did you mean Open
train --env own.py:Open --bounds 0:1,0:1,0:1,0:1,0:1 | --bounds needs one value
train --env own.py:Needy | missing a required argument: 'size'
train --env own.py:Old | must return (observation, info)
train --env own.py:Four --bounds 0:1 | step() must return
train --env own.py:Seedless | seed=None
train --env own.py:Unpaid --bounds 0:1 --out new | reward of None
train --agent model --steps 2000 --plan-every 5000 | nothing would be learned
train --agent mlp --env CartPole-v1 --steps 4000 --num-envs 2000 | nothing would be learned
sweep --vary alpha=0.1,0.2 --alpha 0.5 | both given and varied
sweep --vary env.is_slipery=true | did you mean is_slippery
train --env-arg is_slipery=False | did you mean is_slippery
train --env-arg is_slippery=no | must be true or false
train --env-arg is_slippery | key=value
train --env-arg map_name=9x9 | 9x9
train --env-arg success_rate=2 | probability is negative
train --env-arg desc=[FF,FG] | needs a start
train --env grid --env-arg slip=2 | slip must be a number from 0 to 1
train --alpha 0 | --alpha must be a number above 0
train --alpha nan | --alpha must be
train --gamma 1.5 | --gamma must be a number from 0 to 1
train --steps -1e3 | --steps must be a whole number
train --steps 1.5 | --steps must be a whole number
train --steps 1e999999999 | --steps must be a whole number
train --steps 10 --episodes 10 | not both
train --steps 10 --num-envs 20 | --num-envs is more than --steps
train --epsilon-start 0.1 --epsilon-end 0.5 | above --epsilon-start
train --agent tabel | one of table, mlp, model
train --agent mlp --rule sarsa | --rule does not apply to --agent mlp
train --hidden 32 | --hidden does not apply to --agent table
train --agent mlp --steps 50 | warm-up
train --agent mlp --episodes 1 --warmup 5000 | warm-up
train --alpah 0.1 | did you mean --alpha
train --steps | expected one argument
train --bins 5 | for continuous observations
train --env CartPole-v1 --bins 5,5 | each of 4 continuous axes
train --env CartPole-v1 --bounds 1:-1 | low:high
train --device cuda:99 | 'cuda:99' is not available
train --workers | runs as tensors
train --env CartPole-v1 --bins 1000 | table's cells
train --seeds 1e9 | --seeds must be
train --seeds 1e5 --num-envs 1000 | environments
train --env Taxi-v4 --seeds 1e6 --num-envs 1 | table's cells
train --agent mlp --replay-size 1e12 | replay's bytes
train --agent mlp --hidden 16000,16000 | networks' weights
train --agent mlp --batch-size 1e6 --seeds 9 | numbers in one update
train --env huge.txt | cells of huge.txt
train --config missing.toml | cannot read the config file
train --config broken.toml | not valid TOML
train --config typo.toml | did you mean gamma
train --out good | is not an empty directory
train --out ragged.txt/run | cannot write
train --resume good --alpha 0.3 | cannot change --alpha
train --resume good --steps 5 | can only raise
train --resume good --out other | own directory
eval nowhere | does not exist
eval . | holds no checkpoint
eval truncated | truncated or corrupt
eval foreign | another program wrote it
eval pickled | not a safetensors file
eval newer | newer qtorch
eval hollow | is corrupt
eval good --env Taxi-v4 | wrong environment
eval good --learner 3 | no learner 3
show good --out good | is not an empty directory
solve --env CartPole-v1 | continuous states
solve --env Taxi-v4 --env-arg fickle_passenger=true | Gymnasium backend
solve --env grid --env-arg step_reward=1 --gamma 1 | unbounded
trace --updates 0 | at least 1
experiment cliff --seeds 1 | at least 2
experiment clif | did you mean cliff
sweep | needs --vary
sweep --vary alpah=0.1,0.2 | did you mean alpha
sweep --vary alpha=0.1,7 | --alpha must be
sweep --vary alpha=0.1,0.1 | twice
sweep --vary alpha=0.1 --out good | is not an empty directory
sweep --resume good | give the directory of a sweep
trian | did you mean train
"""
USER_ENVS = """
import gymnasium
class Open(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-float("inf"), float("inf"), (2,))
    action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None): return [0, 0], {}
    def step(self, action): return [0, 0], 0, False, False, {}
class Four(Open):
    def step(self, action): return [0, 0], 0, False, {}
class Unpaid(Open):
    def step(self, action): return [0, 0], None, False, False, {}
class Seedless(Open):
    def reset(self): return [0, 0]
class Needy(Open):
    def __init__(self, size): pass
class Old(Open):
    def reset(self, seed=None, options=None): return [0, 0]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    texts = {
        "ragged.txt": "S..\n.G",
        "empty.txt": "\n",
        "own.py": USER_ENVS,
        "broken.toml": "alpha: 1",
        "typo.toml": "gama = 1",
    }
    for name, text in (texts | {"huge.txt": ("." * 2000 + "\n") * 2000}).items():
        (directory / name).write_text(text)
    (directory / "utf16.txt").write_text("SG", encoding="utf-16")
    good = (qtorch.train(steps=100, out=directory / "good").path / "checkpoint.safetensors").read_bytes()
    paths = {
        name: shutil.copytree(directory / "good", directory / name) / "checkpoint.safetensors"
        for name in ("truncated", "foreign", "pickled", "newer", "hollow")
    }
    paths["truncated"].write_bytes(good[:-100])
    paths["pickled"].write_bytes(b"PK\x03\x04" + bytes(100))
    paths["newer"].write_bytes(good.replace(b'"version":"3"', b'"version":"7"'))
    save_file({"w": np.zeros(1)}, paths["foreign"])
    save_file({"w": np.zeros(1)}, paths["hollow"], {"format": "qtorch", "version": "1", "notes": "{}"})
    return directory


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", BAD_COMMANDS.strip().splitlines())
def test_bad_input_gets_one_line_that_names_the_cause_and_leaves_nothing(case, files, monkeypatch, capsys):
    command, cause = case.split(" | ")
    monkeypatch.chdir(files)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = sorted(files.rglob("*"))
    assert main(shlex.split(command)) == 2
    printed = capsys.readouterr()
    assert re.sub(r"training: .*\n", "", printed.out) == ""  # only the progress of a slow start
    assert printed.err.count("\n") == 1 and cause in printed.err
    assert sorted(files.rglob("*")) == before


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_help_and_flag_errors_do_not_import_torch():
    code = (
        "import sys, qtorch.cli.main as m; m.main(['train', '--alpha', '9']); print('torch' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], env=CHILD_ENV, capture_output=True).stdout.strip()
        == b"False"
    )


def test_train_py_prints_a_summary_on_an_ascii_terminal():
    command = [
        sys.executable,
        ROOT / "train.py",
        "--agent",
        "table",
        "--steps",
        "1_000_000",
        "--out",
        "é [red]",
    ]
    done = subprocess.run(
        command, env=CHILD_ENV | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        "< ^ ^ ^" in done.stdout
        and "0.74016" in done.stdout
        and "tensorboard --logdir '? [red]'" in done.stdout.replace('"', "'")
    )
    assert "\x1b" not in done.stdout


def test_solve_and_eval_print_json(capsys):
    assert main(["solve", "--env", "Taxi-v4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["optimal_return"] == pytest.approx(7.93)
    run = qtorch.train(env="grid", steps=20_000, seeds=2)
    assert main(["eval", str(run.path), "--json", "--episodes", "3", "--env-arg", "goal_reward=20"]) == 0
    assert json.loads(capsys.readouterr().out)["each_learner"]["greedy_return"] == pytest.approx([19.5] * 2)


@pytest.mark.parametrize(
    "settings",
    [{"env": "Blackjack-v1", "agent": "mlp"}, {"env": "Taxi-v4"}, {"env": "MountainCar-v0"}],
    ids=str,
)
def test_show_writes_the_table_and_the_pictures(settings, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = qtorch.train(steps=5000, num_envs=50, max_episode_steps=20, out="run", **settings)
    assert main(["show", "run"]) == 0
    stored = np.load("run/pictures/q_table.npy")
    written = np.loadtxt(
        "run/pictures/q_table.csv", delimiter=",", skiprows=1, usecols=range(1, 1 + stored.shape[1])
    )
    np.testing.assert_array_equal(written.astype(np.float32), stored)
    policy = run.policy()
    expected = policy.q_table() if run.env_spec.mdp else policy.q_function.table.values
    np.testing.assert_array_equal(
        stored, expected if policy.masks is None else expected.where(policy.masks, -np.inf)
    )
    with Image.open("run/pictures/values.gif") as animation:
        assert animation.n_frames > 5
    assert Path("run/pictures/play.gif").exists() and Path("run/pictures/curve.png").exists()


def test_a_rendered_animation_needs_no_display():
    qtorch.train(env="CartPole-v1", steps=2000, out="run")
    headless = {key: value for key, value in CHILD_ENV.items() if not re.search("DISPLAY|^XDG_|^SDL_", key)}
    done = subprocess.run([sys.executable, "-m", "qtorch", "show", "run"], env=headless, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    with Image.open("run/pictures/play.gif") as animation:
        assert animation.n_frames > 5 and animation.size == (400, 267)  # Gymnasium's 600 by 400, made smaller


@pytest.mark.skipif(sys.platform == "win32", reason="needs a control character in a file name")
def test_several_runs_compare_on_one_plot_whatever_their_names(capsys):
    names = ["_a $\\frac$", "b\x1b[2J"]
    for name in names:
        qtorch.train(steps=500, out=name)
    assert main(["show", *names, "--out", "both"]) == 0
    assert Path("both/comparison.png").exists() and "\x1b" not in capsys.readouterr().out


def test_trace_prints_correct_arithmetic(capsys):
    assert main(["trace", "--env", "grid", "--alpha", "0.5", "--gamma", "0.9", "--updates", "200"]) == 0
    sums = re.findall(r"Q\(\d+, \w+\) = (.*) = (.*)", capsys.readouterr().out)
    assert len(sums) == 200 and sums[0] == ("0 + 0.5 * ((-0.1) + 0.9 * 0 - 0)", "-0.05")
    assert [eval(left) for left, _ in sums] == pytest.approx([float(right) for _, right in sums], abs=2e-3)
