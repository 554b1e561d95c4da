"""Why a run ended badly, and the command to try next. docs/agents.md lists the criteria."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qtorch.agents.tabular.q_table import TabularQFunction
from qtorch.config.command_line import format_command
from qtorch.config.schema import EPSILON_SETTINGS, FIELDS, Overrides, Settings
from qtorch.errors import UsageError
from qtorch.evaluation.trajectories import Trajectories
from qtorch.kernels.discretizer import compute_states
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies
from qtorch.mdp.solver import Solution, compute_optimal_policy
from qtorch.types import Curves, EnvSpec

_BASELINE_NAMES = {"random": "the random policy", "constant": "a constant action", "custom": "your rule"}
_AGENT_SECTIONS = ("exploration schedule", "step size", "table and model", "table", "model", "mlp")
# As changes to a command, these restore the defaults.
_DEFAULT_ALPHA = dict.fromkeys(["alpha", "alpha_end", "alpha_visits", "centering"])
_DEFAULT_EPSILON = dict.fromkeys([*EPSILON_SETTINGS, "temperature"])
_DEFAULT_AGENT = {x: None for x, info in FIELDS.items() if info.section in _AGENT_SECTIONS and not info.code}
del _DEFAULT_AGENT["memory"]
type Findings = Iterator[tuple[str, str, dict[str, Any]]]  # a cause's name, its text and the changed settings


@dataclass
class Evidence:
    """What the diagnosis knows about a finished run. The tensors are the first learner's."""

    env_spec: EnvSpec  # as evaluated
    settings: Settings
    overrides: Overrides  # the settings that were given
    defaults: Settings
    curves: Curves
    result: dict[str, Any]  # the scores and the baselines, as in result.json
    solution: Solution | None
    reward_range: list[float]  # the lowest and highest reward that a typical learner received
    q_function: Any
    late_values: list[Tensor]  # the state values, from about half of the run onward
    visit_counts: Tensor | None  # [S, A]; −1 for a masked action
    log: Trajectories | None

    def __post_init__(self) -> None:
        self.is_tabular = isinstance(self.q_function, TabularQFunction)
        self.step_count, self.default_steps = self.curves["greedy/return"][-1][0], self.defaults.steps or 0
        self.score = self.get_last("exact/return" if self.solution else "greedy/return")
        self.margin = 0 if self.solution else (self.result["greedy_interval"] or [math.inf])[-1] - self.score
        # The first fifth of training is close to random play.
        self.gain = self.score - fmean(self.get_means("exploring/return", 0, 0.2) or [self.score])
        # A difference in return that is too small to report. It is proportional to the rewards.
        self.tolerance = 0.2 * max(abs(self.score), abs(self.gain)) + self.margin
        if self.solution and self.env_spec.mdp:
            unit = max(0.02 * self.env_spec.mdp.reward.max(), 1e-9 * self.env_spec.mdp.reward.abs().max())
            self.tolerance = max(0.05 * abs(self.solution.optimal_return), float(unit))
        self.late_return, self.returns = math.nan, np.zeros(0)
        if not self.settings.eval_env_args:  # or else the returns in training are not comparable to the score
            self.late_return = fmean(self.get_means("exploring/return", 0.9) or [math.nan])
            self.returns = self.log.compute_returns() if self.log else self.returns
        self.is_better = self.returns > self.score + self.tolerance
        self.is_stochastic = self.get_last("greedy/return_std") > 1e-6 * abs(self.score)
        errors = self.get_means("learning/td_error") or [0]
        self.is_noisy = errors[-1] > 0.1 * max(errors)

    def get_means(self, tag: str, start: float = 0, stop: float = 1) -> list[float]:
        """Return a curve's means within a range of fractions of the run."""
        return [mean for step, mean, _ in self.curves.get(tag, []) if start <= step / self.step_count <= stop]

    def get_last(self, tag: str) -> float:
        return (self.get_means(tag) or [math.nan])[-1]

    def compare_with_baseline(self, name: str) -> int:
        """Return the sign of the score minus a baseline's, or 0 if that is within 1% or the 95% margin."""
        mean, intervals = self.result["baselines"].get(name, math.nan), self.result.get("baseline_intervals")
        margin = (intervals.get(name) or [math.inf])[-1] - mean if intervals else 0
        is_clear = abs(self.score - mean) > max(math.hypot(margin, self.margin), 0.01 * abs(mean))
        return int(math.copysign(1, self.score - mean)) if is_clear else 0

    def raise_budget(self, min_factor: int = 4) -> dict[str, Any]:
        """Return a budget toward the default, from `min_factor` to 5 × `min_factor` times as large."""
        factor = max(min_factor, min(self.default_steps // self.step_count, 5 * min_factor))
        name = "episodes" if self.settings.episodes else "steps"
        return {name: factor * getattr(self.settings, name), "num_envs": None} if factor > 1 else {}

    def select_agent(self, name: str) -> dict[str, Any]:
        """Return the changes that replace a table by the agent `name`, with its defaults."""
        return _DEFAULT_AGENT | {"agent": name, "init": None, "num_envs": None} if self.is_tabular else {}


def diagnose(run: Evidence) -> dict[str, str]:
    """Return the text for each finding. Its second line, if any, is the changed command."""
    findings, texts = [*_find_model_faults(run)], {}
    if run.settings.stop_at is None or run.get_last("greedy/return") < run.settings.stop_at:
        symptom = _find_symptom(run)
        is_solved = not symptom and (run.solution or run.score >= (run.env_spec.threshold or math.inf))
        findings += [cause] if not is_solved and (cause := next(_find_causes(run, symptom), None)) else []
        findings += _find_side_effects(run, symptom, any(name == "not-markov" for name, *_ in findings))
    for name, text, changes in findings:
        command = format_command("tune" if name == "unclear" else "train", {**run.overrides, **changes})
        texts[name] = f"{text.strip()} Try:\n{command}" if changes else text
    return texts


def _find_symptom(run: Evidence) -> str:
    """Return the observation that makes the run poor, or an empty string."""
    score, tolerance, threshold = run.score, run.tolerance, run.env_spec.threshold or math.nan
    subject, deviation = f"The greedy return, {score:.4g},", run.get_last("greedy/return_std")
    if (run.solution.optimal_return - score <= tolerance) if run.solution else score >= threshold:
        return ""
    for name, mean in sorted(run.result["baselines"].items(), key=lambda item: -item[1]):
        # A constant action or a rule may be optimal, so a tie counts only with the random policy.
        if run.compare_with_baseline(name) < (name == "random" and run.gain <= run.margin < math.inf):
            return f"{subject} is no better than that of {_BASELINE_NAMES[name]}, {mean:.4g}."
    if run.solution:
        return f"{subject} is below the optimum, {run.solution.optimal_return:.4g}."
    if threshold - score > max(tolerance, run.gain):
        return f"{subject} is far below the threshold of {threshold:g}."
    if run.late_return - score > tolerance:
        return f"{subject} is below the exploring return, {run.late_return:.4g}."
    noise = run.margin + 2 * deviation / math.sqrt((run.settings.eval_episodes or 3) * run.settings.seeds)
    if (best := max(run.get_means("greedy/return"))) - score > max(tolerance + 1.5 * noise, run.gain):
        return f"{subject} fell from {best:.4g} (see --best)."
    earlier = max(run.get_means("greedy/return", 0, 0.75) or [score])
    if score - earlier > 0.15 * abs(run.gain) + noise:
        return f"{subject} was still rising, from {earlier:.4g}."
    # A rare lucky episode could be missing from the evaluation, unless the policy's return never varies.
    better = run.returns[run.returns > score + 3 * deviation + tolerance]
    if len(better) > run.is_stochastic * 5 * len(run.returns) / run.result["eval_episodes"]:
        return f"{subject} is far below that of {len(better):,} training episodes, {better.mean():.4g}."
    is_brief = run.result["episodes"] < 20 and 20 * run.step_count < run.default_steps and run.is_noisy
    return f"{subject} comes from only {run.result['episodes']} training episodes." * is_brief


def _find_causes(run: Evidence, symptom: str) -> Findings:
    """Yield the causes that have evidence, the most specific first. Some need no symptom."""
    settings, mdp, space = run.settings, run.env_spec.mdp, run.env_spec.observations
    length, lengths = run.get_last("greedy/length"), run.get_means("exploring/length")
    is_constant, is_slowest = run.compare_with_baseline("constant") <= 0, length >= max(lengths[-10:] or [0])
    (lowest_reward, highest_reward), explore = run.reward_range, _DEFAULT_EPSILON | {"exploration": "count"}
    is_idle = is_slowest and is_constant and not run.is_better.any() and not run.is_stochastic
    if highest_reward <= 0 and (float(mdp.reward.max()) > 0 if mdp else is_idle or lowest_reward == 0):
        changes = explore | run.raise_budget(4 if settings.exploration == "count" else 1)
        yield "no-reward", "No reward for reaching a goal was ever received.", changes
    is_suspect = not settings.memory and (symptom or run.is_better.any() or run.is_stochastic)
    if run.log and is_suspect and (gain := run.log.measure_history_gain(space)) > 0.4:
        text = f"The observation is not Markov: the episode's history removes {gain:.0%} of the error in "
        changes = run.select_agent("mlp") | {"memory": True} | run.raise_budget(1)
        yield "not-markov", f"{text}predicting a step's outcome from the observation and the action.", changes
    yield from _check_discount(run)
    is_delay_free = not (mdp.reward * ~mdp.terminated).any() if mdp else lowest_reward == 0
    # Where no step has a cost, only the discount penalizes a loop.
    stalls = is_slowest and length > min(lengths or [0]) and 2 * run.score < run.late_return
    if symptom and is_delay_free and (settings.gamma == 1 if mdp else settings.gamma > 0.9 and stalls):
        text = f"With --gamma {settings.gamma:g}, a wasted step costs too little, so the policy loops."
        changes = {"gamma": 0.9} | ({"alpha_visits": 0} if settings.alpha_visits else {})
        yield "gamma-high", f"{symptom} {text}", {"gamma": 0.99} if settings.gamma == 1 else changes
    yield from _check_step_size(run, symptom) if "alpha" not in settings.unused else ()
    counts, is_undirected = run.visit_counts, settings.exploration != "count" and not run.solution
    if (
        counts is not None
        and space.finite
        and is_undirected
        and (run.is_tabular or is_constant or not run.score)
    ):
        allowed = counts[(counts > 0).any(1, keepdim=True) & (counts >= 0)]
        if (fraction := float((allowed < 3).double().mean())) > 0.05:
            text = f"{fraction:.0%} of the actions in the visited states were tried fewer than 3 times."
            yield "coverage", text, explore | run.raise_budget(2)
    yield from _check_table_size(run, symptom)
    if symptom and not run.solution and settings.gamma < min(0.9, 1 - 5 / length):
        text = f"--gamma {settings.gamma:g} ignores most of an episode of {length:,.0f} steps."
        yield "gamma-low", f"{symptom} {text}", {"gamma": None} | run.raise_budget()
    if "no better" in symptom and (not run.solution or "your rule" in symptom):
        changes = _DEFAULT_AGENT | run.select_agent("model" if space.finite else "mlp") | run.raise_budget()
        yield "baseline", symptom, changes | ({"gamma": None} if settings.gamma < 0.99 else {})
    is_short = "rising" in symptom or run.step_count < run.default_steps
    if symptom and (is_short or (run.solution and not settings.eval_env_args)):
        yield "budget", f"{symptom} {run.step_count:,} steps were too few to converge.", run.raise_budget()
    if symptom:
        yield "unclear", f"{symptom} The cause is unclear.", _DEFAULT_AGENT | {"gamma": None, "seeds": None}


def _check_discount(run: Evidence) -> Findings:
    """Find training episodes that return more than the policy does, but are worth less after discounting."""
    gamma, is_similar = run.settings.gamma, abs(run.returns - run.score) <= run.tolerance
    if run.log and run.is_better.any() and is_similar.any():
        late, early = (run.log.compute_returns(gamma)[each] for each in (run.is_better, is_similar))
        if early.mean() - late.mean() > 3 * math.sqrt(early.var() / len(early) + late.var() / len(late)):
            length = np.median(run.log.time[run.log.done][run.is_better]) + 1
            text = f"gamma is too low: training episodes of about {length:,.0f} steps returned more than the "
            text += f"policy's {run.score:.4g}, but under --gamma {gamma:g} they are worth less."
            digit_count = math.ceil(math.log10(max(3 * length, 2 / max(1 - gamma, 1e-6), 100)))
            yield "gamma-low", text, {"gamma": round(1 - 0.1**digit_count, digit_count)} | run.raise_budget(1)


def _check_step_size(run: Evidence, symptom: str) -> Findings:
    alpha, default, drift = run.get_last("learning/alpha"), run.defaults.alpha, math.nan
    if len(run.late_values) > 3:  # their net change over their total change: 1 if they move one way
        changes = torch.stack(run.late_values).nan_to_num().diff(dim=0)
        drift = float(changes.sum(0).abs().sum() / changes.abs().sum())
    oscillates = drift < 0.45 and (alpha >= default / 2 if symptom else alpha > 0.5 and run.is_noisy)
    if oscillates or (symptom and run.settings.alpha >= 10 * default and not run.is_tabular):
        yield "alpha-high", f"alpha is too high: at {alpha:.2g} the values do not settle.", _DEFAULT_ALPHA
    is_moving = drift > 0.6 or (symptom and math.isnan(drift))
    if is_moving and run.settings.alpha <= default / 20 and not run.settings.alpha_visits:
        yield "alpha-low", f"alpha is too low: at {alpha:.2g} the values move too slowly.", _DEFAULT_ALPHA


def _check_table_size(run: Evidence, symptom: str) -> Findings:
    if run.is_tabular and run.log and run.log.observation is not None:
        indexer, action_count = run.q_function.indexer, run.env_spec.actions.size
        states = compute_states(indexer, torch.from_numpy(run.log.observation)[None])[0].numpy()
        pair_count = np.count_nonzero(np.bincount(states * action_count + run.log.action))
        sample_count = math.sqrt(run.step_count * len(states)) / pair_count  # later steps also find new pairs
        if sample_count < 20 and (symptom or (run.is_noisy and run.is_stochastic)):
            space = run.env_spec.observations
            is_large = 10 * indexer.state_count * action_count > max(run.step_count, run.default_steps)
            needs_network = is_large and (len(space.low) > 1 or not space.finite or space.source)
            changes = run.select_agent("mlp") | run.raise_budget(1) if needs_network else run.raise_budget()
            text = f"The table is too large for the budget: a tried pair has {sample_count:.2g} samples."
            yield "table-size", f"{symptom} {text}", changes


def _find_side_effects(run: Evidence, symptom: str, needs_memory: bool) -> Findings:
    timeout_rate, epsilon = run.get_last("exact/timeout_rate"), run.get_last("exploring/epsilon")
    if symptom and run.solution and timeout_rate > run.solution.outcome.timed_out + 0.3:
        yield "loops", f"The greedy policy loops: {timeout_rate:.0%} of its episodes time out.", {}
    # An agent with no step size learns the same from any behavior, so for it a high ε is no fault.
    if epsilon >= 0.25 and "alpha" not in run.settings.unused and run.score - run.late_return > run.tolerance:
        text = f"epsilon is still {epsilon:.2g}, so the exploring return stays at {run.late_return:.3g}"
        changes = _DEFAULT_EPSILON | {"exploration": run.settings.exploration}
        yield "epsilon-high", f"{text}, while the greedy policy returns {run.score:.3g}.", changes
    if run.log and not needs_memory and (length := run.log.find_hidden_time_limit()):
        text = (
            f"Every episode returns terminated=True after exactly {length} steps, in states where other "
            "episodes continue, so the targets are noisy and too small. Return truncated=True for a time "
            "limit, or add the time step to the observation."
        )
        yield "time-limit-as-termination", text, {}


def _find_model_faults(run: Evidence) -> Findings:
    """Yield the faults of the problem as posed, which even a perfect learner would have."""
    solution, mdp, gamma, horizon = run.solution, run.env_spec.mdp, run.settings.gamma, run.settings.horizon
    if solution is None or mdp is None:
        return

    def evaluate_optimum(gamma: float, reward: Tensor | None = None) -> PolicyOutcome | None:
        with suppress(UsageError):
            policy = compute_optimal_policy(mdp, gamma, reward, work=10**9)[2]
            return evaluate_policies(mdp, policy[None], horizon)
        return None

    if mdp.goals is not None and solution.outcome.success == 0:
        possible = (mdp.probability > 0) & (mdp.allowed & mdp.reachable[:, None])[..., None]
        if not mdp.goals[mdp.next_state[possible & mdp.terminated]].any():
            yield "unreachable-goal", "No policy can reach a goal. Check the map or the transitions.", {}
        elif (distance := run.env_spec.distance) > horizon:
            yield "time-limit", f"The goal is {distance} moves away.", {"max_episode_steps": 4 * distance}
    optimum, margin = solution.optimal_return, max(run.tolerance, 0.1 * abs(solution.ceiling))
    higher = max(0.99, round(1 - (1 - gamma) / 10, 8))
    outcome = evaluate_optimum(higher) if solution.ceiling - optimum > margin and gamma < 1 else None
    if outcome and (value := float(outcome.returns)) - optimum > margin:
        text = f"gamma is too low: under --gamma {gamma:g} even the best policy returns {optimum:.3g}, "
        text += f"because a distant reward counts for little. Under --gamma {higher:g} it is {value:.3g}."
        yield "gamma-low", text, {"gamma": higher}
    if mdp.goals is not None and (risk := float(solution.outcome.trapped)) > 0.05:
        outcome = evaluate_optimum(0.99, mdp.terminated * (11 * mdp.goals[mdp.next_state].double() - 10))
        if outcome and outcome.success > 0.99 and risk - outcome.trapped > 0.05:
            argument = "trap_reward" if run.env_spec.family == "Grid" else "reward_schedule"
            text = f"Traps cost too little: the best policy ends in one {risk:.0%} of the time, while "
            text += f"another almost always reaches the goal. Raise the cost with --env-arg {argument}=X."
            yield "weak-trap", text, {}
