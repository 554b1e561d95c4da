"""Every setting of a run. `Settings` joins the common groups and those that the agents register."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from qtorch.config import limits
from qtorch.config.data_settings import DataSettings, parse_data
from qtorch.config.network_settings import NetworkSettings
from qtorch.config.parsing import (
    SettingInfo,
    declare_setting,
    is_code,
    make_choice_parser,
    make_code_parser,
    make_integer_list_parser,
    make_integer_parser,
    make_number_parser,
    parse_boolean,
    parse_count,
    parse_fraction,
    parse_intervals,
    parse_keywords,
    parse_list,
    parse_name,
    parse_positive_fraction,
)
from qtorch.errors import UsageError, suggest_name

EXPLORATIONS = ("count", "epsilon-greedy", "boltzmann")
type Overrides = Mapping[str, Any]  # parsed settings by name: only those that a user or a file gave

EPSILON_SETTINGS = ("epsilon_start", "epsilon_end", "epsilon_decay", "epsilon_fraction")
# Learners that differ only in these can share one stack.
PER_LEARNER = ("alpha", "alpha_end", "gamma", *EPSILON_SETTINGS)
EPISODE_CAP = 1000  # the time limit where one is needed and the environment has none


def _parse_agent(value: Any) -> Any:
    return value if is_code(value) else parse_name(value)


def _parse_names(value: Any) -> tuple[str, ...]:
    return tuple(
        str(name).strip() for name in parse_list(value.split(",") if isinstance(value, str) else value)
    )


def _parse_run(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or getattr(value, "path", "") is None:
        raise ValueError("the directory of a saved run")
    return os.fspath(value)


def _parse_environment(value: Any) -> Any:
    if isinstance(value, int | float | list | dict):
        raise ValueError("a Gymnasium id, a map file or file.py:Class")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


# fmt: off
@dataclass(frozen=True)
class CommonSettings:
    agent: str = declare_setting("table", _parse_agent, "problem", "table|mlp|model|FILE.py:CLASS",
        "a Q-table (default), a DQN, Q-iteration on a counted model, or your own class", code="policy",
        inherited=True)
    env: str = declare_setting("FrozenLake-v1", _parse_environment, "problem", "X",
        "a Gymnasium id (default FrozenLake-v1), grid, a map such as maze.txt, or file.py:Class",
        code="environment", requires="env")
    env_args: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an argument for the environment, such as is_slippery=False; repeatable", "--env-arg", requires="env")
    wrappers: tuple[Any, ...] | None = declare_setting(None, parse_list, "problem", "MODULE:CLASS",
        "a Gymnasium wrapper to apply; repeatable", "--wrapper", code="environment", requires="env")
    observation_keys: tuple[str, ...] | None = declare_setting(None, parse_list, "problem", "K",
        "keep only this key of a Dict observation; repeatable", "--observation-key", requires="env")
    reset_options: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an entry of the options passed to every reset; repeatable", "--reset-option", requires="env")
    action_names: tuple[str, ...] | None = declare_setting(None, _parse_names, "problem", "NAME[,...]",
        "the names that a log has for the environment's actions, in order", requires="env")
    max_episode_steps: int | None = declare_setting(None, make_integer_parser(1, 10**9), "problem", "K",
        "the time limit (default: the environment's own)")
    map: str | None = declare_setting(None, str, "", "", "the text of the map that `env` named",
        requires="env")
    gamma: float = declare_setting(0.99, parse_fraction, "problem", "G", "the discount factor (default 0.99)",
        inherited=True)

    init: str | None = declare_setting(None, _parse_run, "starting point", "RUN",
        "start from this run's values, with defaults for fine-tuning")
    demonstrations: str | None = declare_setting(None, parse_data, "starting point", "FILE",
        "learn from these logged transitions before the first step", requires="interaction")
    demonstration_steps: int | None = declare_setting(None, parse_count, "starting point", "K",
        "transitions to replay from them (default: each once, or more for mlp)", requires="interaction")

    steps: int | None = declare_setting(None, parse_count, "budget", "K",
        "each learner's budget in environment steps, such as 1e6")
    episodes: int | None = declare_setting(None, parse_count, "budget", "K",
        "each learner's budget in episodes; one environment unless --num-envs is given",
        requires="interaction")
    num_envs: int = declare_setting(1, make_integer_parser(1, limits.ENVIRONMENTS), "budget", "N",
        "parallel environments for each learner (default: derived from the budget)", requires="interaction")
    seeds: int = declare_setting(1, make_integer_parser(1, limits.LEARNERS), "budget", "L",
        "independent learners, trained together (default 1)")
    seed: int = declare_setting(0, make_integer_parser(0, 2**63 - 1), "budget", "K",
        "the run's random seed (default 0)")
    stop_at: float | None = declare_setting(None, make_number_parser(), "budget", "R",
        "stop a learner once a sampled greedy evaluation averages R", requires="interaction")

    epsilon_start: float = declare_setting(1.0, parse_fraction, "exploration schedule", "E",
        "the initial probability of a random action; with --exploration count, of a directed episode",
        requires="interaction")
    epsilon_end: float = declare_setting(0.05, parse_fraction, "exploration schedule", "E",
        "its final value", requires="interaction")
    epsilon_fraction: float = declare_setting(0.5, parse_positive_fraction, "exploration schedule", "F",
        "epsilon decays linearly over this fraction of the budget", requires="interaction")
    epsilon_decay: float | None = declare_setting(None, parse_positive_fraction, "exploration schedule", "F",
        "instead, multiply epsilon by F after every episode", requires="interaction")

    logs: int = declare_setting(100, make_integer_parser(1, 10**4), "measurement", "K",
        "points on the training curves (default 100)")
    evals: int = declare_setting(20, make_integer_parser(1, 10**4), "measurement", "K",
        "greedy evaluations, spaced densely at the start (default 20, or 10 for mlp; "
        "with --stop-at, 100 on a tensor environment)", requires="interaction")
    eval_episodes: int | None = declare_setting(None, make_integer_parser(1, 10**6), "measurement", "K",
        "episodes in each evaluation (on the Gymnasium backend, by default limited by a step budget)",
        requires="interaction")
    final_episodes: int | None = declare_setting(None, make_integer_parser(1, 10**6), "measurement", "K",
        "episodes in the final evaluation", requires="env")
    baseline: str | None = declare_setting(None, make_code_parser(), "measurement", "FILE.py:FUNCTION",
        "your own rule, from observation to action, to score beside the policy", code="training",
        requires="interaction")
    keep_episodes: bool = declare_setting(False, parse_boolean, "measurement", "",
        "keep every episode's return and length", requires="interaction")

    device: str = declare_setting("cpu", str, "execution", "D", "cpu (default), cuda, cuda:1, mps, ...")
    backend: str = declare_setting("auto", make_choice_parser("auto", "eager", "fused"), "execution",
        "auto|eager|fused", "how steps execute (default auto: fused wherever it applies)")
    compile: bool = declare_setting(False, parse_boolean, "execution", "",
        "use torch.compile for steps that are not fused; on the CPU it needs a C++ compiler")
    threads: int | None = declare_setting(None, make_integer_parser(1, 1024), "execution", "K",
        "CPU threads (default: every core, if there is enough work)")
    workers: bool = declare_setting(False, parse_boolean, "execution", "",
        "run each Gymnasium environment in its own process", requires="interaction")


@dataclass(frozen=True)
class StepSizeSettings:
    alpha: float = declare_setting(1.0, parse_positive_fraction, "step size", "A",
        "the step size, or mlp's learning rate; constant unless --alpha-end is given")
    alpha_end: float | None = declare_setting(None, parse_fraction, "step size", "A",
        "the final step size; the decay is exponential, or linear if this is 0")


@dataclass(frozen=True)
class UserAgentSettings:
    agent_args: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an argument for the constructor of your own agent; repeatable", "--agent-arg", inherited=True)


# In these groups, each default gives the textbook algorithm.
@dataclass(frozen=True)
class ExplorationSettings:
    exploration: str = declare_setting("epsilon-greedy", make_choice_parser(*EXPLORATIONS),
        "exploration schedule", "|".join(EXPLORATIONS),
        "the behavior policy (default: count; epsilon-greedy for mlp, with any --epsilon-* flag, "
        "or with an on-policy --rule)", requires="interaction")


@dataclass(frozen=True)
class TabularSettings(ExplorationSettings):
    temperature: float | None = declare_setting(None, make_number_parser(0, above=True), "table and model",
        "T", "the Boltzmann temperature, in units of reward (default: epsilon times the range of Q)",
        requires="interaction")
    initial_q: float = declare_setting(0.0, make_number_parser(), "table and model", "V",
        "the initial value of every entry (default 0)", requires="interaction")
    bins: tuple[int, ...] | None = declare_setting(None, make_integer_list_parser(1, 10**6),
        "table and model", "K[,K...]",
        "bins for continuous observations: one count, or one for each axis", inherited=True)
    bounds: tuple[tuple[float, float], ...] | None = declare_setting(None, parse_intervals, "table and model",
        "LOW:HIGH[,...]", "the range that the bins cover: one, or one for each axis", inherited=True)
    max_states: int | None = declare_setting(None, make_integer_parser(1, 10**8), "table and model", "K",
        "give a row to each of the first K distinct observations (default: 100,000 where an integer space "
        "is unbounded or too large for a table)", requires="interaction", inherited=True)


@dataclass(frozen=True)
class TemporalDifferenceSettings:
    rule: str = declare_setting("q", parse_name, "table", "q|double|sarsa|expected-sarsa",
        "the TD target (default q)")
    alpha_visits: float = declare_setting(0.0, make_number_parser(0, 1e9), "table", "K",
        "larger steps for pairs with under K visits or with biased errors "
        "(default 200; 0, off, with --alpha)", requires="interaction")
    centering: bool = declare_setting(False, parse_boolean, "table", "",
        "correct the error that all entries share, if no episode terminates "
        "(default: on, unless --alpha is given)", requires="interaction")
    trace_decay: float = declare_setting(0.0, parse_fraction, "table", "L",
        "lambda of Watkins's Q(lambda) and SARSA(lambda) (default 0: no traces)", requires="interaction")
    planning_steps: int = declare_setting(0, make_integer_parser(0, 10**4), "table", "K",
        "Dyna-Q updates per environment step (default 0)", requires="interaction")


@dataclass(frozen=True)
class ModelSettings:
    plan_every: int = declare_setting(32, make_integer_parser(1, 10**5), "model", "K",
        "steps of each environment between planning rounds", requires="interaction")
    sweeps: int = declare_setting(20, make_integer_parser(1, 10**5), "model", "K",
        "Q-iteration sweeps in one planning round", requires="interaction")
# fmt: on


@dataclass(frozen=True)
class Settings(
    DataSettings,
    UserAgentSettings,
    NetworkSettings,
    ModelSettings,
    TemporalDifferenceSettings,
    TabularSettings,
    StepSizeSettings,
    CommonSettings,
):
    """A run's complete settings. `create_plan` resolves them."""

    unused: frozenset[str] = field(default=frozenset(), repr=False)  # those that do not apply to the run

    @property
    def horizon(self) -> int:
        """The time limit of evaluation episodes."""
        return self.max_episode_steps or EPISODE_CAP


FIELDS: dict[str, SettingInfo] = {
    each.name: each.metadata["info"] for each in fields(Settings) if each.metadata
}
CODE_SETTINGS = {name: info.code for name, info in FIELDS.items() if info.code}
KEYWORD_SETTINGS = {name for name, info in FIELDS.items() if info.parse is parse_keywords}
_NAMES_BY_FLAG = {info.repeatable_flag[2:].replace("-", "_"): name for name, info in FIELDS.items()}


def format_flag(name: str) -> str:
    return FIELDS[name].repeatable_flag or "--" + name.replace("_", "-")


def normalize_name(key: str) -> str:
    name = key.strip().lower().replace("-", "_")
    return _NAMES_BY_FLAG.get(name, name) if name else name


def parse_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and convert the settings that a user gave. None means not given."""
    result = {}
    for key, value in values.items():
        name = normalize_name(key)
        if name not in FIELDS:
            raise UsageError(f"unknown setting {key!r}; {suggest_name(name, FIELDS)}")
        if value is not None:
            try:
                result[name] = FIELDS[name].parse(value)
            except ValueError as expected:
                raise UsageError(f"{format_flag(name)} must be {expected}, not {str(value)[:80]!r}") from None
    return result


_UNMET_REQUIREMENTS = {
    "interaction": "does not apply to learning from --data; remove it",
    "env": "needs --env",
    "data": "needs --data",
    "log": "needs --data or --demonstrations",
}


def find_unmet_requirements(overrides: Overrides) -> dict[str, str]:
    """Return the settings that do not apply to this source of transitions, each with the reason."""
    available = (
        {"data", "log", *overrides.keys() & {"env"}} if "data" in overrides else {"interaction", "env"}
    )
    available |= {"log"} if "demonstrations" in overrides else set()
    return {
        name: _UNMET_REQUIREMENTS[info.requires]
        for name, info in FIELDS.items()
        if info.requires and info.requires not in available
    }


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that apply, as overrides that reproduce them."""
    unused = settings.unused | ({"epsilon_fraction"} if settings.epsilon_decay else set())
    values = {name: getattr(settings, name) for name in FIELDS if name not in unused}
    return {name: value for name, value in values.items() if value not in (None, {}, ())}


_SUPERSEDED = {
    "steps": ["episodes"],
    "episodes": ["steps", "n_step_end"],
    "n_step": ["n_step_end"],
    "network": ["hidden", "channels", "kernel_sizes", "quantiles", "architecture"],
    "alpha": ["alpha_end"],
    "epsilon_decay": ["epsilon_fraction"],
    "epsilon_fraction": ["epsilon_decay"],
    "env": ["map"],
}


def apply_overrides(stored: Overrides, overrides: Overrides) -> dict[str, Any]:
    """Apply flags to a file's settings. A flag also removes the stored settings that it supersedes."""
    superseded = {old for name in overrides for old in _SUPERSEDED.get(name, [])}
    result = {name: value for name, value in stored.items() if name not in superseded} | dict(overrides)
    for name in KEYWORD_SETTINGS & stored.keys() & overrides.keys():
        result[name] = stored[name] | overrides[name]
    return result
