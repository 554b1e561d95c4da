"""The commands and their flags. Those of the settings come from the Settings dataclass."""

import argparse
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

from qtorch.config.schema import FIELDS, format_flag, parse_settings
from qtorch.errors import UsageError, suggest_name


class Command(NamedTuple):
    """`run_NAME_command` in commands.py receives its arguments as keywords."""

    usage: str
    summary: str
    arguments: list[str]  # keys of _ARGUMENTS, or names of settings
    has_all_settings: bool = False


_ARGUMENTS: dict[str, dict[str, Any]] = {
    "run RUN": {"help": "a run's directory"},
    "runs RUN": {"help": "a run's directory", "nargs": "+"},
    "name NAME": {"help": "the experiment to run", "nargs": "?", "default": None},
    "--out DIR": {"help": "the output directory (default: a new one under runs/, or pictures/ in the run)"},
    "--out FILE": {"help": "the output file, whose suffix selects the format", "required": True},
    "--data FILE": {"help": "a CSV or Parquet file of states", "required": True},
    "--overwrite": {"help": "replace an existing file"},
    "--resume DIR": {"help": "continue the work in this directory; a run also to a larger budget"},
    "--config FILE": {"help": "settings from a TOML file, such as a run's config.toml; flags override them"},
    "--learner K": {"help": "the learner index (default 0; eval scores all)", "type": int},
    "--best": {"help": "the best evaluated policy, not the final one"},
    "--env X": {"help": "the environment; needed again if it is a custom one"},
    "--episodes K": {"help": "episodes for each learner"},
    "--json": {"help": "print JSON"},
    "--updates K": {"help": "the number of updates (default 8)", "type": int},
    "--vary KEY=A,B,C": {"help": "values of a setting, or of env.KEY; repeatable", "action": "append"},
    "--trials K": {"help": "the most configurations to try (default 16)", "type": int},
    "--jobs K": {"help": "worker processes (default: at most one for each core)", "type": int},
    "--scheduler ADDRESS": {"help": "run on a Dask cluster, such as tcp://host:8786"},
    "--second": {"help": "let the policy move first"},
    "--full": {"help": "as many runs as the book used"},
    "--seeds L": {"help": "the number of learners to average"},
}
_TRAINING = ["--out DIR", "--resume DIR", "--config FILE"]
_POLICY = ["--learner K", "--best", "agent", "network"]
_ENVIRONMENT = ["--env X", "env_args", "eval_env_args", "wrappers", "reset_options"]
_PROBLEM = ["env", "env_args", "gamma", "seed"]
_SCORING = ["max_episode_steps", "--json"]
_OUTPUT_FILE = ["run RUN", "--out FILE", "--overwrite", *_POLICY]

COMMANDS = {
    "train": Command("[flags]", "train an agent, and log it for TensorBoard", _TRAINING, True),
    "eval": Command(
        "RUN [flags]",
        "score a run's greedy policy",
        ["run RUN", "--episodes K", "seed", *_POLICY, *_ENVIRONMENT, *_SCORING, "device", "action_names"],
    ),
    "show": Command(
        "RUN [RUN ...] [flags]",
        "print and draw a run, or compare several on one plot",
        ["runs RUN", "--out DIR", *_POLICY, *_ENVIRONMENT],
    ),
    "play": Command(
        "RUN [flags]",
        "play a match against the policy of a two-player game",
        ["run RUN", "--second", "seed", *_POLICY, *_ENVIRONMENT],
    ),
    "export": Command("RUN --out FILE [flags]", "write a run's policy as .onnx or .csv", _OUTPUT_FILE),
    "predict": Command(
        "RUN --data FILE --out FILE [flags]", "add a run's actions to a table", [*_OUTPUT_FILE, "--data FILE"]
    ),
    "solve": Command("--env X [flags]", "solve a finite environment exactly", [*_PROBLEM, *_SCORING]),
    "trace": Command(
        "[flags]",
        "print a table's first updates, to check on paper",
        [*_PROBLEM, "--updates K", "alpha", "epsilon_start", "initial_q", "bins", "bounds"],
    ),
    "sweep": Command(
        "--vary KEY=A,B,C [flags]",
        "compare every combination of some settings over many seeds",
        ["--vary KEY=A,B,C", "--jobs K", "--scheduler ADDRESS", *_TRAINING],
        True,
    ),
    "tune": Command(
        "[--vary KEY=LOW..HIGH] [flags]",
        "search for settings that beat the defaults",
        ["--vary KEY=A,B,C", "--trials K", "--jobs K", "--scheduler ADDRESS", *_TRAINING],
        True,
    ),
    "experiment": Command(
        "[NAME] [flags]",
        "run a classic experiment; with no name, list them",
        ["name NAME", "--full", "--seeds L", "seed", "--out DIR"],
    ),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _add_argument(parser: Any, key: str) -> None:
    if info := FIELDS.get(key):
        flag, metavar, options = format_flag(key), info.metavar, {"dest": key, "help": info.help}
        options |= {"action": "append"} if info.repeatable_flag else {}
    else:
        (flag, _, metavar), options = key.partition(" "), _ARGUMENTS[key]
    extra: Any = {"action": argparse.BooleanOptionalAction if info else "store_true"}
    parser.add_argument(flag, **options, **({"metavar": metavar} if metavar else extra))


def _create_parser() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _Parser(prog="qtorch", description="Q-learning as tensor programs.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=_Parser)
    for name, (usage, summary, arguments, has_all_settings) in COMMANDS.items():
        note = "Defaults depend on the agent, the spaces and the budget; config.toml records them."
        description = f"{summary[0].upper()}{summary[1:]}. {note * has_all_settings}"
        command = commands.add_parser(
            name, help=summary, description=description, usage=f"%(prog)s {usage}", prog=f"qtorch {name}"
        )
        for key in arguments:
            _add_argument(command, key)
        get_group = cache(command.add_argument_group)
        for key, info in FIELDS.items():
            if has_all_settings and info.section:
                _add_argument(get_group(info.section), key)
    return parser, commands.choices


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flags that were given, and `command`. It validates the settings before torch is imported."""
    parser, commands = _create_parser()
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands:
        raise UsageError(f"unknown command {arguments[0]!r}; {suggest_name(arguments[0], commands)}")
    values, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown:
        word, command = unknown[0].partition("=")[0], commands.get(values.command, parser)
        if not word.startswith("-"):
            command.error(f"unexpected argument {unknown[0]!r}")
        hint = suggest_name(word, re.findall(r"--[\w-]+", command.format_help()))
        hint = hint if hint.startswith("did") else f"see {command.prog} --help"
        raise UsageError(f"unknown flag {word}; {hint}")
    return vars(values) | parse_settings({name: x for name, x in vars(values).items() if name in FIELDS})
