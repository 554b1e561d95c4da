"""Faults of the problem as posed, which even a perfect learner would have."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.evaluation.evidence import Evidence
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies
from qtorch.mdp.solver import compute_optimal_policy


class Finding(NamedTuple):
    cause: str  # a short, stable name
    text: str


def _evaluate_optimal_policy(
    run: Evidence, gamma: float, reward: Tensor | None = None
) -> PolicyOutcome | None:
    assert run.env_spec.mdp is not None
    try:
        policy = compute_optimal_policy(run.env_spec.mdp, gamma, reward, work=10**9)[2]
    except UsageError:
        return None
    return evaluate_policies(run.env_spec.mdp, policy[None], run.settings.horizon)


def find_model_faults(run: Evidence) -> Iterator[Finding]:
    solution, mdp, gamma = run.solution, run.env_spec.mdp, run.settings.gamma
    if solution is None or mdp is None:
        return
    if mdp.goals is not None and solution.outcome.success == 0:
        possible = (mdp.probability > 0) & (mdp.allowed & mdp.reachable[:, None])[..., None]
        if not mdp.goals[mdp.next_state[possible & mdp.terminated]].any():
            text = (
                "No goal can be reached from the start, so no policy succeeds. "
                "Check the map or the transitions."
            )
            yield Finding("unreachable-goal", text)
        elif run.env_spec.distance > run.settings.horizon:
            text = (
                f"The goal is {run.env_spec.distance} moves away, beyond the time "
                "limit. Raise --max-episode-steps."
            )
            yield Finding("time-limit", text)
    margin, higher_gamma = (
        max(run.tolerance, 0.1 * abs(solution.ceiling)),
        max(0.99, round(1 - (1 - gamma) / 10, 8)),
    )
    if solution.ceiling - solution.optimal_return > margin and gamma < 1:
        outcome = _evaluate_optimal_policy(run, higher_gamma)
        if outcome and outcome.returns - solution.optimal_return > margin:
            yield Finding(
                "gamma-low",
                f"gamma is too low: under --gamma {gamma:g} even the best policy returns "
                f"{solution.optimal_return:.3g}, because a distant reward counts for little. "
                f"Under --gamma {higher_gamma:g} it returns {outcome.returns[0]:.3g}.",
            )
    if mdp.goals is not None and (risk := float(solution.outcome.trapped)) > 0.05:
        outcome = _evaluate_optimal_policy(
            run, 0.99, mdp.terminated * torch.where(mdp.goals[mdp.next_state], 1.0, -10.0).double()
        )
        if outcome and outcome.success > 0.99 and risk - outcome.trapped > 0.05:
            argument = "trap_reward" if run.env_spec.family == "Grid" else "reward_schedule"
            yield Finding(
                "weak-trap",
                f"Traps cost too little: the best policy under these rewards ends in one {risk:.0%} "
                f"of the time, although another reaches the goal {outcome.success[0]:.0%} of the time. "
                f"Raise their cost with --env-arg {argument}=X.",
            )


def find_hidden_time_limit(run: Evidence) -> Iterator[Finding]:
    """Every episode terminates after the same number of steps, in states where other episodes continue."""
    lengths = {
        round(length, 6) for length in run.get_means("exploring/length") + run.get_means("greedy/length")
    }
    if run.termination_counts is None or run.visit_counts is None or len(lengths) != 1 or min(lengths) < 10:
        return
    terminations = run.termination_counts.cpu()
    if 2 * terminations[run.visit_counts.any(1)].sum() > terminations.sum():
        yield Finding(
            "time-limit-as-termination",
            "Every episode returns terminated=True after exactly "
            f"{min(lengths):.0f} steps, in states where other "
            "episodes continue, so the targets are noisy and too small. Return "
            "truncated=True for a time limit, "
            "or add the time step to the observation.",
        )
