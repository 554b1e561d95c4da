"""The rules of `--rule`. Each differs only in V(s′) (Sutton and Barto, sections 6.4 to 6.7)."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, NamedTuple

from qtorch.errors import UsageError
from qtorch.kernels.exploration import sample_candidate_action
from qtorch.kernels.primitives import Value
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.targets import NextState, best_value


class Rule(NamedTuple):
    compute_next_value: Callable[[NextState], Value]  # a kernel
    on_policy: bool = False  # it evaluates the behavior policy, so exploratory actions do not cut traces
    samples_next_action: bool = False  # a′ is chosen before the update, and then taken
    estimate_count: int = 1


def compute_max_value(next_state: NextState) -> Value:
    """Q-learning: max Q(s′,·)."""
    return best_value(next_state.q, next_state.mask)


def compute_sampled_value(next_state: NextState) -> Value:
    """SARSA: Q(s′,a′)."""
    return get_action_value(next_state.q, next_state.action)


def compute_expected_value(next_state: NextState) -> Value:
    """Expected SARSA: Σ π(a′|s′)·Q(s′,a′)."""
    return next_state.exploration.compute_expected_value(next_state.q, next_state.mask, next_state.epsilon)


def compute_double_value(next_state: NextState) -> Value:
    """Double Q-learning: Q₂(s′, argmax Q₁(s′,·))."""
    never = next_state.uniform < 0.0
    action = sample_candidate_action(next_state.q, next_state.mask, never, next_state.uniform)
    return get_action_value(next_state.other_q, action)


BUILT_IN_RULES = {
    "q": Rule(compute_max_value),
    "double": Rule(compute_double_value, estimate_count=2),
    "sarsa": Rule(compute_sampled_value, on_policy=True, samples_next_action=True),
    "expected-sarsa": Rule(compute_expected_value, on_policy=True),
}
RULES = dict(BUILT_IN_RULES)


def register_rule(name: str, rule: Callable[[NextState], Value] | Rule, **options: Any) -> None:
    """Make `rule=name` use V(s′) = `rule(next_state)`. `options` are the other fields of Rule."""
    rule = rule._replace(**options) if isinstance(rule, Rule) else Rule(rule, **options)
    if name in BUILT_IN_RULES:
        raise UsageError(f"{name!r} is a built-in rule; register yours under another name")
    if not isfunction(rule.compute_next_value) or rule.estimate_count not in (1, 2):
        raise UsageError(f"the rule {name!r} must be a function (def or lambda), with estimate_count 1 or 2")
    RULES[name] = rule


def get_rule(name: str) -> Rule:
    if name not in RULES:
        raise UsageError(f"--rule must be one of {', '.join(RULES)}, not {name[:80]!r}")
    return RULES[name]
