"""A sweep's files never make qtorch import code; the error has the command that names the code."""

import inspect
import shlex
from pathlib import Path

import pytest
from builders import Corridor

from qtorch.cli.main import main

SOURCE = f"""
import gymnasium, numpy as np, torch
from gymnasium import spaces

{inspect.getsource(Corridor)}

class LongCorridor(Corridor):
    pass

class Wrapper(gymnasium.Wrapper):
    pass

def create_network(observation_shape, action_count):
    return torch.nn.Linear(*observation_shape, action_count)
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--vary alpha=0.5 --env custom.py:Corridor",
        "--vary alpha=0.5 --wrapper custom.py:Wrapper",
        "--vary alpha=0.5 --agent mlp --warmup 100 --network custom.py:create_network",
        "--vary env=custom.py:Corridor,custom.py:LongCorridor",
        "--vary wrapper=custom.py:Wrapper",
    ],
)
def test_stored_code_is_imported_only_by_the_printed_command(flags, capsys):
    Path("custom.py").write_text(SOURCE)
    common = "--steps 120 --num-envs 10 --max-episode-steps 9 --evals 1 --jobs 1 --out s"
    assert main(f"sweep {flags} {common}".split()) == 0
    configuration = next(Path("s").glob("1_*/config.toml"))
    commands = [
        ["sweep", "--resume", "s"],
        ["train", "--config", "s/config.toml"],
        ["train", "--config", str(configuration)],
        ["eval", "s/best"],
    ]
    Path("custom.py").write_text("raise AssertionError('imported')")
    printed_commands = []
    for command in commands:
        assert main(command) == 2
        printed_commands.append(shlex.split(capsys.readouterr().err.partition("run: qtorch ")[2]))
        assert printed_commands[-1][: len(command)] == command
    Path("custom.py").write_text(SOURCE)
    for command in printed_commands[:2]:
        assert main(command) == 0, capsys.readouterr().err
