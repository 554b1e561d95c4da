"""A custom agent on the command line: its arguments, its scalars, and no import from a stored file."""

import inspect
import shlex
from pathlib import Path

import pytest
from builders import ConstantAgent, read_events

import qtorch
from qtorch.cli.main import main


class ScaledAgent(ConstantAgent):
    def __init__(self, setup, scale=1.0):
        super().__init__(setup)
        self.scale = scale

    def q_values(self, observation):
        return self.scale * super().q_values(observation)

    def get_metrics(self):
        return {"scale": self.scale, "largest": self.q.amax((1, 2))}


SOURCE = "import torch\n" + inspect.getsource(ConstantAgent) + inspect.getsource(ScaledAgent)


def test_a_stored_agent_is_imported_only_by_the_printed_command(capsys):
    Path("own.py").write_text(SOURCE)
    arguments = "train --agent own.py:ScaledAgent --agent-arg scale=-2 --steps 40 --seeds 2 --out run"
    assert main(arguments.split()) == 0
    assert "qtorch show run --agent own.py:ScaledAgent" in capsys.readouterr().out
    events = read_events("run")
    assert [events[f"agent/{name}"][-1][1].simple_value for name in ("scale", "largest")] == [-2, 3]
    Path("own.py").write_text("raise AssertionError('imported')")
    commands = []
    for command in ("eval run", "show run", "export run --out q.csv", "train --resume run --steps 80",
                    "train --config run/config.toml"):  # fmt: skip
        assert main(command.split()) == 2
        commands.append(shlex.split(capsys.readouterr().err.partition("run: qtorch ")[2]))
    Path("own.py").write_text(SOURCE)
    for command in commands:
        assert command[0] == "show" or main(command) == 0, capsys.readouterr().err
    assert qtorch.load("run", agent="own.py:ScaledAgent").q_values(0).tolist() == [0, -2, -4, -6]
    assert main(["train", "--resume", "run", "--agent", "table"]) == 2
    assert "cannot change --agent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": ScaledAgent, "agent_args": {"scal": 2}}, "unexpected keyword argument 'scal'"),
        ({"agent": ScaledAgent, "agent_args": {"scale": print}}, "functools.partial"),
        ({"agent_args": {"scale": 2}}, "it is for --agent file.py:Class"),
        ({"agent": "missing.py:Agent"}, "no file missing.py for --agent"),
    ],
)
def test_an_invalid_agent_or_argument_is_refused(settings, message):
    with pytest.raises(qtorch.UsageError, match=message):
        qtorch.train(**settings)
    assert not list(Path().iterdir())


def test_an_edited_config_does_not_make_a_resume_import_code():
    config = qtorch.train(steps=10, out="run").path / "config.toml"
    Path("rule.py").write_text("raise AssertionError('imported')")
    config.write_text('baseline = "rule.py:act"\n' + config.read_text())
    with pytest.raises(qtorch.UsageError, match="give --baseline again"):
        qtorch.train(resume="run")
