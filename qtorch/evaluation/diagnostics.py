"""Why a run ended badly, and which flag to change. docs/agents.md lists the criteria.

A symptom shows that the run is poor. Its cause is the first one that has evidence.
"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from qtorch.config.schema import FIELDS, Settings, format_flag, serialize_settings
from qtorch.errors import UsageError
from qtorch.evaluation.exact import compute_coverage
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies
from qtorch.mdp.solver import Solution, compute_optimal_policy
from qtorch.types import Curves, EnvSpec

_MIN_VISITS, _MIN_MEDIAN_VISITS = 3, 20
_BASELINE_NAMES = {"random": "the random policy", "constant": "a constant action", "custom": "your rule"}
type Findings = Iterator[tuple[str, str]]  # each cause's short, stable name, and its text


@dataclass
class Evidence:
    """What the diagnosis knows about a finished run, and the measures that it derives."""

    env_spec: EnvSpec
    settings: Settings
    default_settings: Settings
    curves: Curves
    result: dict[str, Any]  # the scores and the baselines, as in result.json
    late_values: list[Tensor]  # the first learner's state values, from about half of the run onward
    solution: Solution | None
    reward_range: tuple[float, float]  # the lowest and highest reward that a typical learner received
    stopped_early: bool
    visit_counts: Tensor | None  # the first learner's, [S, A]
    termination_counts: Tensor | None  # [S]
    masks: Tensor | None  # [S, A]
    episode_counts: list[int]  # of the last two evaluations

    def __post_init__(self) -> None:
        self.step_count = self.curves["greedy/return"][-1][0]
        self.budget_flag = "--episodes" if self.settings.episodes else "--steps"
        self.score = self.get_last("exact/return" if self.solution else "greedy/return")
        # The first 5% of training are close to random play.
        first_returns = self.get_means("exploring/return", 0, 0.05) or self.get_means("exploring/return")[:1]
        self.initial_return = fmean(first_returns or [self.score])
        self.late_training_return = fmean(self.get_means("exploring/return", 0.9) or [math.nan])
        # Two standard errors of the last two evaluations.
        deviation = fmean(self.get_means("greedy/return_std", 1) or [0])
        errors = [2 * deviation / math.sqrt(max(1, n) * self.settings.seeds) for n in self.episode_counts]
        self.noise = sum(errors)
        # A difference in return that is too small to report. It is proportional to the rewards.
        self.tolerance = 0.2 * max(abs(self.score), abs(self.score - self.initial_return)) + errors[1]
        if self.solution and self.env_spec.mdp:
            rewards, optimum = self.env_spec.mdp.reward, abs(self.solution.optimal_return)
            self.tolerance = max(
                0.05 * optimum, 0.02 * float(rewards.max()), 1e-9 * float(rewards.abs().max())
            )

    def get_means(self, tag: str, start: float = 0, stop: float = 1) -> list[float]:
        """Return a curve's means within a range of fractions of the run."""
        return [mean for step, mean, _ in self.curves.get(tag, []) if start <= step / self.step_count <= stop]

    def get_last(self, tag: str) -> float:
        return (self.get_means(tag) or [math.nan])[-1]

    def uses(self, setting: str) -> bool:
        return setting not in self.settings.unused

    def compute_drift_ratio(self) -> float:
        """Return the late values' net change over their total change: 1 if they move one way; or NaN."""
        if len(self.late_values) < 4:
            return math.nan
        changes = torch.stack(self.late_values).nan_to_num().diff(dim=0)
        return float(changes.sum(0).abs().sum() / changes.abs().sum())


def diagnose(run: Evidence) -> dict[str, str]:
    """Return the text for each cause."""
    if run.uses("warmup") and not run.uses("agent_args") and "learning/td_error" not in run.curves:
        return {"budget": f"Training ended within the warm-up, before any update. Raise {run.budget_flag}."}
    findings = dict(_find_model_faults(run))
    if run.stopped_early:  # at --stop-at
        return findings
    if hidden_time_limit := dict(_find_hidden_time_limit(run)):
        return findings | hidden_time_limit
    symptom = _find_symptom(run)
    causes = dict([next(_find_causes(run, symptom))] if symptom else _check_coverage(run))
    if causes.keys() <= {"budget", "coverage"} and (symptom or not run.solution):
        causes |= dict(_check_baselines(run))
    timeout_rate = run.get_last("exact/timeout_rate")
    loops = run.solution and timeout_rate > run.solution.outcome.timed_out + 0.3
    if symptom and loops and not causes.keys() & {"no-reward", "gamma-high"}:
        causes["loops"] = f"The greedy policy loops: {timeout_rate:.0%} of its episodes reach the time limit."
        causes["loops"] += f" Raise {run.budget_flag}." * ("budget" in causes)
    return findings | causes | dict(_check_epsilon(run))


def _has_seen_no_goal(run: Evidence) -> bool:
    if mdp := run.env_spec.mdp:
        return run.reward_range[1] <= 0 < float(mdp.reward.max())
    return run.reward_range[1] <= 0 and len({*run.get_means("exploring/return"), run.score}) == 1


def _find_symptom(run: Evidence) -> str:
    """Return the observation that makes the run poor, or an empty string."""
    score, tolerance, initial = run.score, run.tolerance, run.initial_return
    if run.solution:
        return "The policy is below the optimum" * (run.solution.optimal_return - score > tolerance)
    best, exploring = max(run.get_means("greedy/return")), run.late_training_return
    earlier, threshold = max(run.get_means("greedy/return", 0, 0.75) or [score]), run.env_spec.threshold
    if _has_seen_no_goal(run):
        return "The return never improved"
    if threshold is not None and score >= threshold:
        return ""
    if threshold is not None and threshold - score > max(tolerance, 0.5 * (threshold - initial)):
        return f"The greedy return is far below the threshold of {threshold:g}"
    if exploring - score > tolerance:
        return f"The greedy return, {score:.3g}, is below the exploring return, {exploring:.3g}"
    if best - score > max(tolerance + 1.5 * run.noise, 0.5 * (best - initial)):
        return f"The greedy return fell from {best:.3g} (see --best) to {score:.3g}"
    is_rising = score - earlier > max(0.15 * (score - initial), 0) + run.noise
    return f"The greedy return was still rising, from {earlier:.3g} to {score:.3g}" * is_rising


def _find_causes(run: Evidence, symptom: str) -> Findings:
    """Yield the causes of a poor run that have evidence, the most specific first."""
    settings, mdp, flag = run.settings, run.env_spec.mdp, run.budget_flag
    if _has_seen_no_goal(run):
        advice = f"more {flag}"
        if run.uses("exploration") and settings.exploration != "count":
            optimism = f", or --initial-q {float(mdp.reward.max()) if mdp else 1:g}"
            optimism *= run.uses("initial_q") and settings.initial_q <= 0 == run.reward_range[1]
            advice = f"--exploration count{optimism}, with more {flag} if need be"
        yield "no-reward", f"No reward for reaching a goal was ever received. Try {advice}."

    length, lowest_reward = run.get_last("greedy/length"), run.reward_range[0]
    is_delay_free = mdp and not (mdp.reward * ~mdp.terminated).any()
    times_out = not run.solution and length == settings.horizon and lowest_reward >= 0
    if settings.gamma == 1 and (is_delay_free or times_out):
        text = "With --gamma 1 a delay costs nothing, so looping ties with progress. Use --gamma 0.99."
        yield "gamma-high", f"{symptom}. {text}"
    # Where no step has a negative reward, only the discount penalizes a loop.
    stalls = lowest_reward == 0 and length >= max(run.get_means("exploring/length", 0.9), default=math.inf)
    is_far_below_exploring = 2 * run.score < fmean(run.get_means("exploring/return") or [math.nan])
    if not run.solution and settings.gamma > 0.9 and stalls and is_far_below_exploring:
        text = (
            f"{symptom}, and its episodes are as long as any in late training: the greedy policy loops. "
            f"With --gamma {settings.gamma:g}, a wasted step costs less than the noise in the values."
        )
        yield "gamma-high", f"{text} Try --gamma 0.9{' --alpha-visits 0' * bool(settings.alpha_visits)}."

    alpha, default_alpha = run.get_last("learning/alpha"), run.default_settings.alpha
    drift, is_constant = run.compute_drift_ratio(), run.uses("alpha") and not settings.alpha_visits
    if run.uses("alpha") and alpha >= default_alpha / 2 and drift < 0.45:
        text = f"at {alpha:.2g} the values oscillate, and only {drift:.0%} of their late change was net"
        yield "alpha-high", f"alpha is too high: {text}. Lower --alpha, or use --alpha-end {alpha / 100:.1g}."
    if is_constant and settings.alpha <= default_alpha / 20 and not drift <= 0.6:
        text = f"at {settings.alpha:.2g} the values were still moving in one direction at the end"
        yield "alpha-low", f"alpha is too low: {text}. Raise --alpha toward {default_alpha / 5:g}."

    text = f"{symptom}: learning had not converged after {run.step_count:,} steps"
    if mdp is not None and run.visit_counts is not None:
        text += f", with {compute_coverage(run.visit_counts, mdp):.0%} of the state-action pairs tried"
    yield "budget", f"{text}. {_format_budget_advice(run)}"


def _format_budget_advice(run: Evidence) -> str:
    advice, env_count = f"Raise {run.budget_flag}", run.settings.num_envs
    if env_count > max(8, run.default_settings.num_envs) and (steps := run.step_count // env_count) < 1000:
        return f"{advice}, or lower --num-envs: each environment took only {steps:,} steps."
    suits_model = run.uses("planning_steps") and run.env_spec.observations.finite
    return f"{advice}{', or use --agent model, which needs fewer steps' * suits_model}."


def _check_coverage(run: Evidence) -> Findings:
    """A table cannot generalize, so a better policy may lie behind any pair that it has hardly tried."""
    counts, is_table = run.visit_counts, run.env_spec.observations.finite and run.uses("initial_q")
    if run.solution or run.score >= (run.env_spec.threshold or math.inf) or counts is None or not is_table:
        return
    allowed = counts.any(1, keepdim=True).expand_as(counts) & (True if run.masks is None else run.masks.cpu())
    fraction = int((allowed & (counts < _MIN_VISITS)).count_nonzero()) / max(1, int(allowed.count_nonzero()))
    coverage = run.get_means("learning/coverage", 0.5)
    text = f"{fraction:.0%} of the actions in the visited states were tried fewer than {_MIN_VISITS} times."
    median_count, td_errors = int(counts[counts > 0].median()), run.get_means("learning/td_error")
    if run.settings.exploration != "count" and fraction > 0.05:
        yield "coverage", f"{text} Use --exploration count, with more {run.budget_flag} if need be."
    elif fraction > 0.5 or (fraction > 0.02 and coverage and coverage[-1] > 1.03 * coverage[0]):
        yield "coverage", f"{text} {_format_budget_advice(run)}"
    elif run.uses("alpha") and median_count < _MIN_MEDIAN_VISITS and td_errors[-1] > 0.1 * max(td_errors):
        text = f"The TD errors are still large, and half of the pairs had at most {median_count} updates."
        yield "budget", f"{text} {_format_budget_advice(run)}"


def _check_epsilon(run: Evidence) -> Findings:
    """An agent with no step size learns the same from any behavior, so for it a high ε is no fault."""
    epsilon, exploring = run.get_last("exploring/epsilon"), run.late_training_return
    if epsilon >= 0.25 and run.uses("alpha") and run.score - exploring > run.tolerance:
        flag = "--epsilon-decay" if run.settings.epsilon_decay else "--epsilon-end"
        text = f"epsilon is still {epsilon:.2g}, so the exploring return stays at {exploring:.3g}"
        yield "epsilon-high", f"{text}, while the greedy policy returns {run.score:.3g}. Lower {flag}."


def _check_baselines(run: Evidence) -> Findings:
    """A constant action or a rule may be optimal, so a tie is a finding only with the random policy."""
    intervals = run.result.get("baseline_intervals")  # exact baselines have none
    own_margin = 0 if run.solution else (run.result["greedy_interval"] or [math.inf])[-1] - run.score
    for name, mean in sorted(run.result.get("baselines", {}).items(), key=lambda item: -item[1]):
        margin = (intervals[name] or [math.inf])[-1] - mean if intervals else 0
        is_below = mean - run.score > max(math.hypot(margin, own_margin), 0.01 * abs(mean))
        if is_below or (name == "random" and run.score < mean + min(margin, run.tolerance)):
            text = f"The greedy return, {run.score:.4g}, is no better than that of {_BASELINE_NAMES[name]}"
            yield "baseline", f"{text}, {mean:.4g}. Try:\n{_format_better_command(run)}"
            return


def _format_better_command(run: Evidence) -> str:
    """Return a default run on the same problem: with an agent that uses data better, or a larger budget."""
    values = serialize_settings(run.settings)
    values = {name: x for name, x in values.items() if FIELDS[name].section == "problem" or FIELDS[name].code}
    values |= {"memory": True} if run.settings.memory else {}
    if run.uses("planning_steps"):  # a table
        values["agent"] = "model" if run.env_spec.observations.finite else "mlp"
    else:
        values["steps"] = 4 * run.step_count
    words = ["qtorch", "train"]
    for name, value in values.items():
        items = [f"{key}={x}" for key, x in value.items()] if isinstance(value, dict) else [value]
        if isinstance(value, tuple):
            items = list(value) if FIELDS[name].repeatable_flag else [",".join(value)]
        for item in items if value != getattr(Settings, name) else ():
            words += [format_flag(name)] + [str(item)] * (item is not True)
    return shlex.join(words)


def _find_model_faults(run: Evidence) -> Findings:
    """Yield the faults of the problem as posed, which even a perfect learner would have."""
    solution, mdp, gamma, horizon = run.solution, run.env_spec.mdp, run.settings.gamma, run.settings.horizon
    if solution is None or mdp is None:
        return

    def evaluate_optimum(gamma: float, reward: Tensor | None = None) -> PolicyOutcome | None:
        try:
            policy = compute_optimal_policy(mdp, gamma, reward, work=10**9)[2]
        except UsageError:
            return None
        return evaluate_policies(mdp, policy[None], horizon)

    if mdp.goals is not None and solution.outcome.success == 0:
        possible = (mdp.probability > 0) & (mdp.allowed & mdp.reachable[:, None])[..., None]
        if not mdp.goals[mdp.next_state[possible & mdp.terminated]].any():
            yield "unreachable-goal", "No policy can reach a goal. Check the map or the transitions."
        elif (distance := run.env_spec.distance) > horizon:
            yield "time-limit", f"The goal is {distance} moves away. Raise --max-episode-steps."
    optimum, margin = solution.optimal_return, max(run.tolerance, 0.1 * abs(solution.ceiling))
    higher_gamma = max(0.99, round(1 - (1 - gamma) / 10, 8))
    outcome = evaluate_optimum(higher_gamma) if solution.ceiling - optimum > margin and gamma < 1 else None
    if outcome and outcome.returns - optimum > margin:
        text = (
            f"gamma is too low: under --gamma {gamma:g} even the best policy returns {optimum:.3g}, because "
            f"a distant reward counts for little. Under --gamma {higher_gamma:g} it returns"
        )
        yield "gamma-low", f"{text} {outcome.returns[0]:.3g}."
    if mdp.goals is not None and (risk := float(solution.outcome.trapped)) > 0.05:
        outcome = evaluate_optimum(
            0.99, mdp.terminated * torch.where(mdp.goals[mdp.next_state], 1.0, -10.0).double()
        )
        if outcome and outcome.success > 0.99 and risk - outcome.trapped > 0.05:
            argument = "trap_reward" if run.env_spec.family == "Grid" else "reward_schedule"
            text = (
                f"Traps cost too little: the best policy under these rewards ends in one {risk:.0%} of the "
            )
            text += f"time, although another reaches the goal {outcome.success[0]:.0%} of the time."
            yield "weak-trap", f"{text} Raise their cost with --env-arg {argument}=X."


def _find_hidden_time_limit(run: Evidence) -> Findings:
    lengths = {round(x, 6) for x in run.get_means("exploring/length") + run.get_means("greedy/length")}
    if run.termination_counts is None or run.visit_counts is None or len(lengths) != 1 or min(lengths) < 10:
        return
    terminations = run.termination_counts.cpu()
    if 2 * terminations[run.visit_counts.any(1)].sum() > terminations.sum():
        text = (
            f"Every episode returns terminated=True after exactly {min(lengths):.0f} steps, in states where "
            "other episodes continue, so the targets are noisy and too small. Return truncated=True for a "
            "time limit, or add the time step to the observation."
        )
        yield "time-limit-as-termination", text
