"""The commands and their flags. Those of `train` come from the Settings dataclass."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from qtorch.config.parsing import make_integer_parser
from qtorch.config.schema import FIELDS, format_flag
from qtorch.errors import UsageError, suggest_name

_SECTIONS = [
    "",
    "problem",
    "logged data",
    "starting point",
    "budget",
    "step size",
    "exploration schedule",
    "table and model",
]
_SECTIONS += ["table", "model", "mlp", "measurement", "execution"]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _make_integer_type(low: int) -> Any:
    def parse_text(text: str) -> int:
        try:
            return make_integer_parser(low, 10**9)(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}") from None

    return parse_text


def _add_setting(parser: Any, name: str) -> None:
    """Values stay text here; parse_settings converts and checks them."""
    info = FIELDS[name]
    options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if info.metavar:
        options = {"action": "append" if info.repeatable_flag else "store", "metavar": info.metavar}
    parser.add_argument(format_flag(name), dest=name, help=info.help, **options)


def _add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="settings from a TOML file; flags override them")
    groups: dict[str, Any] = {}
    for name, info in sorted(FIELDS.items(), key=lambda item: _SECTIONS.index(item[1].section)):
        if title := info.section:
            if title not in groups:
                groups[title] = parser.add_argument_group(title)
            _add_setting(groups[title], name)


def _create_parsers() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    parser = _Parser(prog="qtorch", description="Q-learning as tensor programs.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=_Parser)

    def add_command(name: str, arguments: str, summary: str, more: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {more}"
        usage = f"qtorch {name} {arguments}"
        return commands.add_parser(
            name, help=summary, description=description, usage=usage, prog=f"qtorch {name}"
        )

    note = "Defaults depend on the agent, the spaces and the budget; the run's config.toml records them."
    train = add_command("train", "[flags]", "train an agent, and log it for TensorBoard", note)
    train.add_argument("--out", metavar="DIR", help="the run's directory (default: a new one under runs/)")
    train.add_argument("--resume", metavar="DIR", help="resume a run, to its budget or a larger one")
    _add_settings(train)

    evaluate = add_command("eval", "RUN [flags]", "score a run's greedy policy")
    evaluate.add_argument("run", metavar="RUN", help="a run's directory")
    evaluate.add_argument("--episodes", metavar="K", help="episodes for each learner")
    evaluate.add_argument("--seed", metavar="K", help="the seed for those episodes")
    show = add_command(
        "show", "RUN [RUN ...] [flags]", "print and draw a run, or compare several on one plot"
    )
    show.add_argument("runs", metavar="RUN", nargs="+", help="a run's directory")
    show.add_argument("--out", metavar="DIR", help="the output directory (default: pictures/ in the run)")
    for reader, default in ((evaluate, "all"), (show, "0")):
        reader.add_argument(
            "--learner",
            metavar="K",
            type=_make_integer_type(0),
            help=f"the learner index (default {default})",
        )
        reader.add_argument(
            "--best", action="store_true", help="the best evaluated policy, not the final one"
        )
        reader.add_argument("--env", metavar="X", help="the environment; needed again if it is a custom one")
        for name in ("env_args", "wrappers", "reset_options", "agent", "network"):
            _add_setting(reader, name)

    export = add_command(
        "export", "RUN --out FILE [flags]", "write a run's policy as an ONNX model or a table"
    )
    predict = add_command("predict", "RUN --data FILE --out FILE [flags]", "add a run's actions to a table")
    predict.add_argument("--data", metavar="FILE", required=True, help="a CSV or Parquet file of states")
    for writer, example in ((export, "policy.onnx or policy.csv"), (predict, "actions.csv")):
        writer.add_argument("run", metavar="RUN", help="a run's directory")
        writer.add_argument("--out", metavar="FILE", required=True, help=f"such as {example}")
        writer.add_argument("--overwrite", action="store_true", help="replace an existing file")
        writer.add_argument(
            "--learner", metavar="K", type=_make_integer_type(0), help="the learner index (default 0)"
        )
        writer.add_argument("--best", action="store_true", help="the best evaluated policy, not the last")
        for name in ("agent", "network"):
            _add_setting(writer, name)

    solve = add_command("solve", "--env X [flags]", "solve a finite environment exactly")
    for name in ("env", "env_args", "gamma", "seed"):
        _add_setting(solve, name)
    for name in ("device", "action_names"):
        _add_setting(evaluate, name)
    for scorer in (evaluate, solve):
        _add_setting(scorer, "max_episode_steps")
        scorer.add_argument("--json", action="store_true", help="print JSON")

    trace = add_command("trace", "[flags]", "print a table's first updates, to check on paper")
    trace.add_argument(
        "--updates", metavar="K", type=_make_integer_type(1), help="the number of updates (default 8)"
    )
    for name in ("env", "env_args", "alpha", "gamma", "epsilon_start", "initial_q", "bins", "bounds", "seed"):
        _add_setting(trace, name)

    sweep = add_command("sweep", "--vary KEY=A,B,C [flags]", "compare settings over many seeds")
    sweep.add_argument(
        "--vary",
        action="append",
        metavar="KEY=A,B,C",
        help="values of a setting, or of an environment argument as env.KEY; repeat it for every combination",
    )
    sweep.add_argument("--out", metavar="DIR", help="the sweep's directory (default: a new one under runs/)")
    sweep.add_argument("--resume", metavar="DIR", help="resume an interrupted sweep")
    sweep.add_argument(
        "--jobs",
        metavar="K",
        type=_make_integer_type(1),
        help="worker processes (default: at most one for each core)",
    )
    sweep.add_argument(
        "--scheduler", metavar="ADDRESS", help="run on a Dask cluster, such as tcp://host:8786"
    )
    _add_settings(sweep)

    experiment = add_command(
        "experiment", "[NAME] [flags]", "run a classic experiment; with no name, list them"
    )
    experiment.add_argument("name", metavar="NAME", nargs="?", default=None, help="the experiment to run")
    experiment.add_argument("--full", action="store_true", help="as many runs as the book used")
    experiment.add_argument(
        "--seeds", metavar="L", type=_make_integer_type(2), help="the number of learners to average"
    )
    experiment.add_argument(
        "--seed", metavar="K", type=_make_integer_type(0), help="the random seed (default 0)"
    )
    experiment.add_argument("--out", metavar="DIR", help="the output directory (default: under runs/)")
    return parser, commands.choices


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the flags that were given, and `command`."""
    parser, commands = _create_parsers()
    words: list[str] = []
    for word in arguments:  # argparse would take a value such as -1e3 or -1:1 for a flag
        if words and re.fullmatch(r"--[\w-]+", words[-1]) and re.match(r"-[\d.]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    if words and not words[0].startswith("-") and words[0] not in commands:
        raise UsageError(f"unknown command {words[0]!r}; {suggest_name(words[0], commands)}")
    overrides, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:
        word, prog = unknown[0].partition("=")[0], f"qtorch {overrides.command or ''}".strip()
        flags = re.findall(r"--[\w-]+", commands.get(overrides.command, parser).format_help())
        hint = suggest_name(word, flags) if word.startswith("-") else ""
        problem = f"unknown flag {word}" if word.startswith("-") else f"unexpected argument {unknown[0]!r}"
        raise UsageError(f"{problem}; {hint if hint.startswith('did') else f'see {prog} --help'}")
    return vars(overrides)
