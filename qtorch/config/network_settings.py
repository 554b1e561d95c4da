"""The settings of the `mlp` agent."""

from dataclasses import dataclass

from qtorch.config.parsing import (
    declare_setting,
    make_choice_parser,
    make_code_parser,
    make_integer_list_parser,
    make_integer_parser,
    make_number_parser,
    parse_boolean,
    parse_count,
)


# fmt: off
@dataclass(frozen=True)
class NetworkSettings:
    network: str | None = declare_setting(None, make_code_parser(), "mlp", "FILE.py:CLASS",
        "your own nn.Module, built as CLASS(observation_shape, action_count)", code="policy", inherited=True)
    memory: bool = declare_setting(False, parse_boolean, "mlp", "",
        "the network also sees a summary of the episode's observations and actions", requires="interaction")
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
    loss: str = declare_setting("squared", make_code_parser("squared", "huber", "quantile"), "mlp",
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
    max_grad_norm: float = declare_setting(10.0, make_number_parser(0, above=True), "mlp", "X",
        "each learner's gradient is clipped to this norm")
# fmt: on
