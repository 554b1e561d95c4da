"""Every setting of a run, and how the values that a user gives are validated and combined."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from qtorch.config import limits, parsing
from qtorch.config.parsing import (
    SettingInfo,
    declare_setting,
    make_choice_parser,
    make_integer_list_parser,
    make_integer_parser,
    make_number_parser,
    parse_boolean,
    parse_count,
    parse_fraction,
    parse_keywords,
    parse_list,
    parse_positive_fraction,
)
from qtorch.errors import UsageError, suggest_name

EXPLORATIONS = ("count", "epsilon-greedy", "boltzmann")
LOSSES = ("squared", "huber", "quantile")
type Overrides = Mapping[str, Any]  # parsed settings by name: only those that a user or a file gave

EPSILON_SETTINGS = ("epsilon_start", "epsilon_end", "epsilon_decay", "epsilon_fraction")
# Learners that differ only in these can share one stack.
PER_LEARNER = ("alpha", "alpha_end", "gamma", *EPSILON_SETTINGS)
# The sections and single settings that apply only to the agents that list them.
AGENT_GROUPS = ("step size", "table and model", "table", "model", "mlp", "agent_args")
EPISODE_CAP = 1000  # the time limit where one is needed and the environment has none


# fmt: off
@dataclass(frozen=True)
class Settings:
    """A run's complete settings. `create_plan` resolves them."""

    agent: str = declare_setting("table", parsing.parse_name, "problem",
        "table|mlp|model|FILE.py:CLASS", "a Q-table (default), a DQN, Q-iteration on a counted model, "
        "or your own class", code="policy", inherited=True)
    agent_args: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an argument for the constructor of your own agent; repeatable", "--agent-arg", inherited=True)
    env: str = declare_setting("FrozenLake-v1", parsing.parse_environment, "problem", "X",
        "a Gymnasium id (default FrozenLake-v1), grid, a map such as maze.txt, or file.py:Class",
        code="environment", requires="env")
    env_args: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an argument for the environment, such as is_slippery=False; repeatable", "--env-arg", requires="env")
    eval_env_args: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an argument that differs in evaluation, to score on held-out conditions; repeatable",
        "--eval-env-arg", requires="env")
    wrappers: tuple[Any, ...] | None = declare_setting(None, parse_list, "problem", "MODULE:CLASS",
        "a Gymnasium wrapper to apply; repeatable", "--wrapper", code="environment", requires="env")
    observation_keys: tuple[str, ...] | None = declare_setting(None, parse_list, "problem", "K",
        "keep only this key of a Dict observation; repeatable", "--observation-key", requires="env")
    reset_options: dict[str, Any] | None = declare_setting(None, parse_keywords, "problem", "KEY=VALUE",
        "an entry of the options passed to every reset; repeatable", "--reset-option", requires="env")
    action_names: tuple[str, ...] | None = declare_setting(None, parsing.parse_names, "problem", "NAME[,...]",
        "the names that a log has for the environment's actions, in order", requires="env")
    max_episode_steps: int | None = declare_setting(None, make_integer_parser(1, 10**9), "problem", "K",
        "the time limit (default: the environment's own)")
    map: str | None = declare_setting(None, str, "", "", "the text of the map that `env` named",
        requires="env")
    gamma: float = declare_setting(0.99, parse_fraction, "problem", "G", "the discount factor (default 0.99)",
        inherited=True)

    data: str | None = declare_setting(None, parsing.parse_data, "logged data", "FILE",
        "learn from the transitions in this CSV or Parquet file; --env then only evaluates the policy",
        requires="data")
    columns: dict[str, list[str]] | None = declare_setting(None, parsing.parse_columns, "logged data",
        "ROLE=NAME[,...]", "the log's column names, such as state=x+y,action=order; repeatable", "--columns",
        requires="log")
    pessimism: float | None = declare_setting(None, make_number_parser(0, 1000), "logged data", "X",
        "scales the penalty on rare actions (default 1, or selected on held-out rows)", requires="data")

    init: str | None = declare_setting(None, parsing.parse_run, "starting point", "RUN",
        "start from this run's values, with defaults for fine-tuning")
    demonstrations: str | None = declare_setting(None, parsing.parse_data, "starting point", "FILE",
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
        "the random seed (default 0)")
    stop_at: float | None = declare_setting(None, make_number_parser(), "budget", "R",
        "stop a learner once a sampled greedy evaluation averages R", requires="interaction")

    exploration: str = declare_setting("epsilon-greedy", make_choice_parser(*EXPLORATIONS),
        "exploration schedule", "|".join(EXPLORATIONS), "the behavior policy (default: count; epsilon-greedy "
        "for mlp, with any --epsilon-* flag, or with an on-policy --rule)", requires="interaction")
    epsilon_start: float = declare_setting(1.0, parse_fraction, "exploration schedule", "E",
        "the initial probability of a random action; with --exploration count, of a directed episode",
        requires="interaction")
    epsilon_end: float = declare_setting(0.05, parse_fraction, "exploration schedule", "E",
        "its final value", requires="interaction")
    epsilon_fraction: float = declare_setting(0.5, parse_positive_fraction, "exploration schedule", "F",
        "epsilon decays linearly over this fraction of the budget", requires="interaction")
    epsilon_decay: float | None = declare_setting(None, parse_positive_fraction, "exploration schedule", "F",
        "instead, multiply epsilon by F after every episode", requires="interaction")

    alpha: float = declare_setting(1.0, parse_positive_fraction, "step size", "A",
        "the step size, or mlp's learning rate; constant unless --alpha-end is given")
    alpha_end: float | None = declare_setting(None, parse_fraction, "step size", "A",
        "the final step size; the decay is exponential, or linear if this is 0")

    # For the tabular agents, each default gives the textbook algorithm.
    temperature: float | None = declare_setting(None, make_number_parser(0, above=True), "table and model",
        "T", "the Boltzmann temperature, in units of reward (default: epsilon times the range of Q)",
        requires="interaction")
    initial_q: float = declare_setting(0.0, make_number_parser(), "table and model", "V",
        "the initial value of every entry (default 0)", requires="interaction")
    bins: tuple[int, ...] | None = declare_setting(None, make_integer_list_parser(1, 10**6),
        "table and model", "K[,K...]", "bins for continuous observations: one count, or one for each axis",
        inherited=True)
    bounds: tuple[tuple[float, float], ...] | None = declare_setting(None, parsing.parse_intervals,
        "table and model", "LOW:HIGH[,...]", "the range that the bins cover: one, or one for each axis",
        inherited=True)
    max_states: int | None = declare_setting(None, make_integer_parser(1, 10**8), "table and model", "K",
        "give a row to each of the first K distinct observations (default: 100,000 where an integer space "
        "is unbounded or too large for a table)", requires="interaction", inherited=True)

    rule: str = declare_setting("q", parsing.parse_name, "table", "q|double|sarsa|expected-sarsa",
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

    plan_every: int = declare_setting(32, make_integer_parser(1, 10**5), "model", "K",
        "steps of each environment between planning rounds", requires="interaction")
    sweeps: int = declare_setting(20, make_integer_parser(1, 10**5), "model", "K",
        "Q-iteration sweeps in one planning round", requires="interaction")

    network: str | None = declare_setting(None, parsing.parse_code, "mlp", "FILE.py:CLASS",
        "your own nn.Module, built as CLASS(observation_shape, action_count)", code="policy", inherited=True)
    memory: bool = declare_setting(False, parse_boolean, "mlp", "",
        "the network also sees a summary of the episode's observations and actions", inherited=True)
    hidden: tuple[int, ...] = declare_setting((64, 64), make_integer_list_parser(2, 2**14), "mlp", "K[,K...]",
        "the widths of the hidden layers", inherited=True)
    channels: tuple[int, ...] | None = declare_setting(None, make_integer_list_parser(1, 2**10), "mlp",
        "K[,K...]", "the channels of each convolution before them (default for images, without --hidden)",
        inherited=True)
    kernel_sizes: tuple[int, ...] | None = declare_setting(None, make_integer_list_parser(1, 64), "mlp",
        "K[,K...]", "the size of each convolution, and twice its stride (default: 3, with stride 1 or 2)",
        inherited=True)
    architecture: str = declare_setting("dueling", make_choice_parser("dueling", "plain"), "mlp",
        "dueling|plain", "plain has a linear head, and normalizes neither its inputs nor its layers",
        inherited=True)
    loss: str = declare_setting("squared", make_choice_parser(*LOSSES, allows_code=True), "mlp",
        "squared|huber|quantile|FILE.py:FUNCTION", "the loss, called as FUNCTION(batch, online, target)",
        code="training", inherited=True)
    quantiles: int | None = declare_setting(None, make_integer_parser(1, 1024), "mlp", "K",
        "outputs for each action, whose mean is Q (default 32 with --loss quantile)", inherited=True)
    next_value: str = declare_setting("capped", make_choice_parser("capped", "double", "max"), "mlp",
        "capped|double|max", "V(s') in a built-in loss: Double DQN's, with or without a cap, or the maximum")
    optimizer: str = declare_setting("adamw", make_choice_parser("adamw", "rmsprop"), "mlp", "adamw|rmsprop",
        "rmsprop is the centered one of Mnih et al.")
    batch_size: int = declare_setting(128, make_integer_parser(1, 2**20), "mlp", "K", "samples in one update")
    updates_per_step: float = declare_setting(1.0, make_number_parser(0, 1000, above=True), "mlp", "X",
        "updates after each step of the N environments (default 1); 0.25 is one in four steps",
        requires="interaction")
    round_size: int = declare_setting(1, make_integer_parser(1, 64), "mlp", "K",
        "updates that are delayed to run together, which is faster on the CPU", requires="interaction")
    replay_size: int = declare_setting(100_000, parse_count, "mlp", "K", "transitions that a learner stores",
        requires="interaction")
    prioritized_replay: bool = declare_setting(False, parse_boolean, "mlp", "",
        "sample transitions by the size of their TD errors", requires="interaction")
    warmup: int = declare_setting(1000, make_integer_parser(0, 10**15), "mlp", "K",
        "steps before the first update", requires="interaction")
    n_step: int = declare_setting(1, make_integer_parser(1, 100), "mlp", "K",
        "rewards summed before bootstrapping; the sum stops before an exploratory action",
        requires="interaction")
    n_step_end: int | None = declare_setting(None, make_integer_parser(1, 100), "mlp", "K",
        "--n-step falls linearly to K over 3/4 of the budget; given alone, --n-step is constant",
        requires="interaction")
    steady_n_step: int = declare_setting(1, make_integer_parser(1, 100), "mlp", "K",
        "--n-step falls only to K while all rewards are equal, and further the more they vary",
        requires="interaction")
    max_regret: float | None = declare_setting(None, make_number_parser(0), "mlp", "X",
        "the sum also stops before an action that is now worse than the best by X mean absolute TD errors",
        requires="interaction")
    target_every: int | None = declare_setting(None, parse_count, "mlp", "K",
        "updates between copies to the target network (default: Polyak averaging)")
    hold: int | None = declare_setting(None, make_integer_parser(1, 10**4), "mlp", "K",
        "an exploratory action is repeated for K steps on average (default: 1 to 32, by a power law)",
        requires="interaction")
    explore_rewards: int = declare_setting(0, make_integer_parser(0, 10**9), "mlp", "K",
        "epsilon is at least 1 - (nonzero rewards seen) / K (default 40, or 0 with any --epsilon flag)",
        requires="interaction")
    value_scale: float | None = declare_setting(None, make_number_parser(0, above=True), "mlp", "X",
        "the network's outputs are multiplied by X (default: by the targets' standard deviation)")
    weight_decay: float = declare_setting(0.0, make_number_parser(0, 100), "mlp", "X",
        "each update multiplies the weights by 1 - X * alpha")
    input_decay: float | None = declare_setting(None, make_number_parser(0, 100), "mlp", "X",
        "each update lowers the RMS of each input's weights by X * alpha, which removes useless inputs",
        requires="interaction")
    max_grad_norm: float = declare_setting(10.0, make_number_parser(0, above=True), "mlp", "X",
        "each learner's gradient is clipped to this norm")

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
    baseline: str | None = declare_setting(None, parsing.parse_code, "measurement", "FILE.py:FUNCTION",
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

    unused: frozenset[str] = field(default=frozenset(), repr=False)  # those that do not apply to the run

    @property
    def horizon(self) -> int:
        """The time limit of evaluation episodes."""
        return self.max_episode_steps or EPISODE_CAP
# fmt: on


FIELDS: dict[str, SettingInfo] = {x.name: x.metadata["info"] for x in fields(Settings) if x.metadata}
CODE_SETTINGS = {name: info.code for name, info in FIELDS.items() if info.code}
KEYWORD_SETTINGS = {name for name, info in FIELDS.items() if info.parse is parse_keywords}
ENVIRONMENT_SETTINGS = {name for name, info in FIELDS.items() if info.requires == "env"} - {"final_episodes"}
ENVIRONMENT_SETTINGS |= {"max_episode_steps"}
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
    available = {"data", "log"} if "data" in overrides else {"interaction", "env"}
    available |= (overrides.keys() & {"env"}) | ({"log"} if "demonstrations" in overrides else set())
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
    "network": ["hidden", "channels", "kernel_sizes", "quantiles", "architecture", "input_decay"],
    "loss": ["quantiles"],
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
