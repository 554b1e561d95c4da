"""The settings of the `table` and `model` agents. Each default here gives the textbook algorithm."""

from dataclasses import dataclass

from qtorch.config.fields import declare_setting, parse_fraction
from qtorch.config.parsing import (
    make_choice_parser,
    make_integer_list_parser,
    make_integer_parser,
    make_number_parser,
    parse_boolean,
    parse_intervals,
    parse_name,
)

EXPLORATIONS = ("count", "epsilon-greedy", "boltzmann")


# fmt: off
@dataclass(frozen=True)
class TabularSettings:
    exploration: str = declare_setting("epsilon-greedy", make_choice_parser(*EXPLORATIONS), "table and model",
        "|".join(EXPLORATIONS),
        "the behavior policy (default: count; epsilon-greedy with any "
        "--epsilon-* flag or an on-policy --rule)", requires="interaction")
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
