"""Faults of the problem as posed, which even a perfect learner would have."""

from collections.abc import Iterator

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.evaluation.evidence import Evidence
from qtorch.mdp.policy_evaluation import PolicyOutcome, evaluate_policies
from qtorch.mdp.solver import compute_optimal_policy

type Findings = Iterator[tuple[str, str]]  # each cause's short, stable name, and its text


def find_model_faults(run: Evidence) -> Findings:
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


def find_hidden_time_limit(run: Evidence) -> Findings:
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
