"""Scoring greedy policies exactly, where the environment's model is known."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.inference.policy import tabulate_q_function
from qtorch.kernels.exploration import select_greedy_action
from qtorch.mdp.finite_mdp import FiniteMDP
from qtorch.mdp.policy_evaluation import evaluate_policies
from qtorch.mdp.solver import Solution, solve_mdp
from qtorch.types import EnvSpec, Metrics, QFunction

# Training does not wait for the solver beyond these; `qtorch solve` and `qtorch eval` do.
_MAX_OUTCOMES_IN_TRAINING = 2**18
_MAX_WORK_IN_TRAINING = 10**9
_MAX_INTERMEDIATE_STATES = 2**12  # over all the learners that one intermediate evaluation scores


class ExactEvaluator:
    """Compares learners with the exact optimum, each under its own γ."""

    def __init__(
        self, env_spec: EnvSpec, learner_configs: Sequence[Settings], in_training: bool = True
    ) -> None:
        self.learner_configs, self._in_training = learner_configs, in_training
        self.horizon = learner_configs[0].horizon
        self.failure_reason: str | None = None
        self._mdp = env_spec.mdp
        if self._mdp is not None and in_training and self._mdp.next_state.numel() > _MAX_OUTCOMES_IN_TRAINING:
            self._mdp, self.failure_reason = (
                None,
                "the model is large, so exact scores are left to `qtorch eval`",
            )

    @cached_property
    def solutions(self) -> dict[float, Solution]:
        """By γ. If a finite MDP could not be solved, `failure_reason` says why."""
        solutions, options = {}, {"work": _MAX_WORK_IN_TRAINING} if self._in_training else {}
        for gamma in {config.gamma for config in self.learner_configs}:
            try:
                if self._mdp is not None:
                    solutions[gamma] = solve_mdp(self._mdp, gamma, self.horizon, **options)
            except UsageError as error:
                self.failure_reason = str(error)
        return solutions

    @property
    def solution(self) -> Solution | None:
        return self.solutions.get(self.learner_configs[0].gamma)

    @torch.no_grad()
    def evaluate(self, q_function: QFunction, all_learners: bool = True) -> Metrics:
        """Without `all_learners`, only the first learners of each config are scored; the rest get NaN."""
        mdp, counts = self._mdp, [config.seeds for config in self.learner_configs]
        if mdp is None:
            return {}
        states = mdp.reachable.nonzero()[:, 0]
        group_size = None if all_learners else max(1, _MAX_INTERMEDIATE_STATES // len(states) // len(counts))
        groups = [learners[:group_size] for learners in torch.arange(sum(counts)).split(counts)]
        learners, allowed = torch.cat(groups), mdp.allowed[states]
        observations = mdp.state_observations[states].to(self.learner_configs[0].device)
        q = tabulate_q_function(q_function, observations, sum(counts), learners).cpu()
        actions = select_greedy_action(q, allowed)
        policies = torch.zeros(len(q), mdp.states, dtype=torch.int64).index_copy_(1, states, actions)
        outcome = evaluate_policies(mdp, policies, self.horizon)

        metrics = {"exact/return": outcome.returns, "exact/timeout_rate": outcome.timed_out}
        metrics |= {} if mdp.goals is None else {"exact/success_rate": outcome.success}
        gap, distance, share = torch.full((3, len(q)), torch.nan, dtype=torch.float64)
        offsets = pairwise([0, *accumulate(map(len, groups))])
        for config, (start, stop) in zip(self.learner_configs, offsets, strict=True):
            if solution := self.solutions.get(config.gamma):
                gap[start:stop] = solution.optimal_return - outcome.returns[start:stop]
                errors = (q[start:stop] - solution.q[states].float()).where(allowed, 0).abs()
                distance[start:stop] = errors.sum((1, 2)) / allowed.sum()
                share[start:stop] = solution.optimal[states, actions[start:stop]].double().mean(1)
        if self.solutions:
            metrics |= {"exact/gap": gap, "exact/q_distance": distance, "exact/optimal_action_share": share}
        missing = torch.full((sum(counts),), torch.nan, dtype=torch.float64)
        return {tag: missing.index_copy(0, learners, values) for tag, values in metrics.items()}


def compute_coverage(visit_counts: Tensor, mdp: FiniteMDP | None) -> float:
    """Return the fraction of visit_counts, [S, A], above 0: of the reachable pairs if the model is known."""
    tried = visit_counts.bool().cpu()
    if mdp is None:
        return int(tried.count_nonzero()) / tried.numel()
    possible = torch.zeros_like(tried).index_put_(
        (mdp.state_observations[mdp.reachable],), mdp.allowed[mdp.reachable], True
    )
    return int((tried & possible).count_nonzero()) / int(possible.count_nonzero())
