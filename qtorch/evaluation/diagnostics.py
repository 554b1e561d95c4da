"""Why a run ended badly, and which flag to change. docs/agents.md lists the criteria."""

import math
from collections.abc import Iterator
from statistics import fmean

from qtorch.evaluation.coverage import compute_coverage, compute_rare_fraction
from qtorch.evaluation.evidence import Evidence
from qtorch.evaluation.problem_diagnostics import Finding, find_hidden_time_limit, find_model_faults

_MIN_VISITS = 3
_MIN_MEDIAN_VISITS = 20


def diagnose(run: Evidence) -> list[Finding]:
    has_warmup = "warmup" not in run.settings.unused and not run.settings.agent.startswith("<")
    if has_warmup and "learning/td_error" not in run.curves:
        text = (
            f"Training ended within the warm-up, so the network was never updated. Raise {run.budget_flag}."
        )
        return [Finding("budget", text)]
    findings = list(find_model_faults(run))
    if run.stopped_early:  # at --stop-at
        return findings
    if hidden_time_limit := list(find_hidden_time_limit(run)):
        return findings + hidden_time_limit
    if run.solution is None:
        findings += _diagnose_without_solver(run)
    elif run.solution.optimal_return - run.score > run.tolerance:
        findings += _diagnose_shortfall(run, "The policy is below the optimum")
    return findings + list(_diagnose_epsilon(run))


def _format_budget_advice(run: Evidence) -> str:
    settings, steps = run.settings, run.curves["greedy/return"][-1][0]
    advice = f"Raise {run.budget_flag}"
    if settings.num_envs > max(8, run.default_settings.num_envs) and steps // settings.num_envs < 1000:
        advice += f", or lower --num-envs: each environment took only {steps // settings.num_envs:,} steps"
    elif (
        "planning_steps" not in settings.unused
        and "bins" not in settings.unused
        and run.env_spec.observations.finite
    ):
        advice += ", or use --agent model, which needs fewer steps"
    return advice + "."


def _has_seen_no_goal(run: Evidence) -> bool:
    if mdp := run.env_spec.mdp:
        return run.reward_range[1] <= 0 < float(mdp.reward.max())
    return (
        run.reward_range[1] <= 0
        and len({*run.get_means("exploring/return"), *run.get_means("greedy/return")}) == 1
    )


def _has_well_sampled_model(run: Evidence) -> bool:
    """Planning on such a model has converged, and on a small problem it does so within the first episodes."""
    return (
        run.visit_counts is not None
        and run.env_spec.observations.finite
        and "plan_every" not in run.settings.unused
        and compute_rare_fraction(run.visit_counts, run.masks, _MIN_MEDIAN_VISITS) == 0
    )


def _diagnose_without_solver(run: Evidence) -> list[Finding]:
    score, greedy_returns = run.score, run.get_means("greedy/return")
    if _has_seen_no_goal(run):
        return _diagnose_shortfall(run, "")
    target = run.env_spec.threshold
    if target is not None:
        if target - score > max(run.tolerance, 0.5 * (target - run.initial_return)):
            return _diagnose_shortfall(run, f"The greedy return is far below the threshold of {target:g}")
        if score >= target:
            return []
    if run.late_training_return - score > run.tolerance:
        symptom = (
            f"The greedy return, {score:.3g}, is below the exploring return, {run.late_training_return:.3g}"
        )
        return _diagnose_shortfall(run, symptom)
    training_returns = run.get_means("exploring/return")
    varies = len(set(training_returns)) > 1
    if (
        varies
        and not _has_well_sampled_model(run)
        and run.get_means("exploring/epsilon")[0] > 0.5
        and score <= run.initial_return + 0.02 * abs(run.initial_return)
    ):
        symptom = f"The greedy return, {score:.3g}, is no better than that of the first, exploratory episodes"
        return _diagnose_shortfall(run, symptom)
    noise = (
        2 * run.return_deviation / math.sqrt(max(1, run.episode_counts[0]) * run.settings.seeds)
        + run.sampling_error
    )
    if max(greedy_returns) - score > max(
        run.tolerance + 1.5 * noise, 0.5 * (max(greedy_returns) - run.initial_return)
    ):
        symptom = f"The greedy return fell from {max(greedy_returns):.3g} (see --best) to {score:.3g}"
        return _diagnose_shortfall(run, symptom)
    earlier = run.get_means("greedy/return", 0, 0.75)
    if earlier and score - max(earlier) > max(0.15 * (score - run.initial_return), 0) + noise:
        return _diagnose_shortfall(
            run, f"The greedy return was still rising, from {max(earlier):.3g} to {score:.3g}"
        )
    return list(_diagnose_coverage(run))


def _diagnose_coverage(run: Evidence) -> Iterator[Finding]:
    """A table cannot generalize, so a better policy may lie behind any pair that it has hardly tried."""
    settings = run.settings
    if run.visit_counts is None or not run.env_spec.observations.finite or "exploration" in settings.unused:
        return
    fraction = compute_rare_fraction(run.visit_counts, run.masks, _MIN_VISITS)
    symptom = (
        f"{fraction:.0%} of the actions in the visited states were tried fewer than {_MIN_VISITS} times."
    )
    coverage = run.get_means("learning/coverage", 0.5)
    is_growing = bool(coverage) and coverage[-1] > 1.03 * coverage[0]
    if settings.exploration != "count" and fraction > 0.05:
        yield Finding(
            "coverage", f"{symptom} Use --exploration count, with more {run.budget_flag} if need be."
        )
    elif fraction > 0.5 or (is_growing and fraction > 0.02):
        yield Finding("coverage", f"{symptom} {_format_budget_advice(run)}")
    elif "alpha" not in settings.unused:
        median_count = int(run.visit_counts[run.visit_counts > 0].median())
        td_errors = run.get_means("learning/td_error")
        if median_count < _MIN_MEDIAN_VISITS and td_errors[-1] > 0.1 * max(td_errors):
            symptom = (
                f"The TD errors are still large, and half of the pairs had at most {median_count} updates."
            )
            yield Finding("budget", f"{symptom} {_format_budget_advice(run)}")


def _diagnose_missing_reward(run: Evidence) -> Finding:
    settings, mdp = run.settings, run.env_spec.mdp
    advice = f"more {run.budget_flag}"
    if "exploration" not in settings.unused and settings.exploration != "count":
        advice = "--exploration count"
        if settings.initial_q <= 0 and run.reward_range[1] == 0:
            advice += f", or --initial-q {float(mdp.reward.max()) if mdp else 1:g}"
        advice += f", with more {run.budget_flag} if need be"
    elif "exploration" in settings.unused and run.env_spec.observations.finite:
        advice = "--agent model, which explores by visit counts"
    return Finding("no-reward", f"No reward for reaching a goal was ever received. Try {advice}.")


def _greedy_policy_stalls(run: Evidence) -> bool:
    """Where no step has a negative reward, only the discount penalizes a loop."""
    exploring_length = max(run.get_means("exploring/length", 0.9), default=math.inf)
    is_longer = run.get_last("greedy/length") >= exploring_length
    return run.reward_range[0] == 0 and is_longer and 2 * run.score < fmean(run.get_means("exploring/return"))


def _diagnose_shortfall(run: Evidence, symptom: str) -> list[Finding]:
    if _has_seen_no_goal(run):
        return [_diagnose_missing_reward(run)]
    settings, solution, drift = run.settings, run.solution, run.late_drift_ratio
    timeout_rate = (
        run.get_last("exact/timeout_rate")
        if solution
        else float(run.get_last("greedy/length") == settings.horizon)
    )
    loops = solution is not None and timeout_rate > solution.outcome.timed_out + 0.3
    rewards_are_terminal = (
        run.env_spec.mdp is not None and not (run.env_spec.mdp.reward * ~run.env_spec.mdp.terminated).any()
    )
    if settings.gamma == 1 and (
        rewards_are_terminal or (solution is None and timeout_rate == 1 and run.reward_range[0] >= 0)
    ):
        text = (
            f"{symptom}. With --gamma 1 a delay costs nothing, so looping "
            "ties with progress. Use --gamma 0.99."
        )
        return [Finding("gamma-high", text)]

    if solution is None and settings.gamma > 0.9 and _greedy_policy_stalls(run):
        text = (
            f"{symptom}, and its episodes are as long as any in late training: the greedy policy loops. "
            f"With --gamma {settings.gamma:g}, a wasted step costs less than the noise in the values. "
            f"Try --gamma 0.9{' --alpha-visits 0' * bool(settings.alpha_visits)}."
        )
        return [Finding("gamma-high", text)]

    alpha, default_alpha = run.get_last("learning/alpha"), run.default_settings.alpha
    has_alpha = "alpha" not in settings.unused
    if has_alpha and alpha >= default_alpha / 2 and drift is not None and drift < 0.45:
        text = (
            f"alpha is too high: at {alpha:.2g} the values oscillate, and only "
            f"{drift:.0%} of their late change "
            f"was net change. Lower --alpha, or decay it with --alpha-end {alpha / 100:.1g}."
        )
        findings = [Finding("alpha-high", text)]
    elif (
        has_alpha
        and settings.alpha <= default_alpha / 20
        and not settings.alpha_visits
        and (drift or 1) > 0.6
    ):
        text = (
            f"alpha is too low: at {settings.alpha:.2g} the values were still "
            "moving in one direction when the "
            f"budget ran out. Raise --alpha toward {default_alpha / 5:g}."
        )
        findings = [Finding("alpha-low", text)]
    else:
        steps, mdp = run.curves["greedy/return"][-1][0], run.env_spec.mdp
        coverage = ""
        if mdp is not None and run.visit_counts is not None:
            coverage = f", with {compute_coverage(run.visit_counts, mdp):.0%} of the state-action pairs tried"
        text = (
            f"{symptom}: learning had not converged after {steps:,} "
            f"steps{coverage}. {_format_budget_advice(run)}"
        )
        findings = [Finding("budget", text)]
    if loops:
        text = f"The greedy policy loops: {timeout_rate:.0%} of its episodes reach the time limit."
        findings.append(
            Finding("loops", text + f" Raise {run.budget_flag}." * (findings[0].cause == "budget"))
        )
    return findings


def _diagnose_epsilon(run: Evidence) -> Iterator[Finding]:
    epsilon, exploring_return = run.get_last("exploring/epsilon"), run.late_training_return
    # An agent with no step size learns the same from any behavior, so a high ε is no fault.
    if (
        epsilon >= 0.25
        and "alpha" not in run.settings.unused
        and run.score - exploring_return > run.tolerance
    ):
        flag = "--epsilon-decay" if run.settings.epsilon_decay else "--epsilon-end"
        yield Finding(
            "epsilon-high",
            f"epsilon is still {epsilon:.2g}, so the exploring return stays at {exploring_return:.3g}, while "
            f"the greedy policy returns {run.score:.3g}. Lower {flag}.",
        )
