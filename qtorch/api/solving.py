"""`qtorch.solve`: the exact solution of a finite environment."""

from typing import Any

from qtorch.config.schema import Settings, parse_settings
from qtorch.envs.loading import load_env
from qtorch.errors import UsageError
from qtorch.evaluation.exact import ExactEvaluator
from qtorch.evaluation.scoring import describe_optimum
from qtorch.kernels.backends.selection import limit_torch_threads
from qtorch.training.plan import create_plan
from qtorch.types import EnvSpec


def solve(env: Any = Settings.env, **options: Any) -> dict[str, Any]:
    """Solve a finite MDP exactly. `options`: env_args, gamma, max_episode_steps, and seed for a random map.

    The result has what `qtorch solve --json` prints, and the tensors `q`, [S, A], and `policy`, [S].
    """
    return load_and_solve(env, **options)[1]


def load_and_solve(env: Any, **options: Any) -> tuple[EnvSpec, dict[str, Any]]:
    overrides = parse_settings({"env": env} | options)
    env_spec = load_env(overrides)
    if env_spec.mdp is None:
        reason = "runs on the Gymnasium backend" if env_spec.uses_gymnasium else "has continuous states"
        reason = "is a batched environment" if env_spec.is_batched else reason
        advice = "the solver needs a known, finite MDP, such as a map, FrozenLake or Taxi"
        raise UsageError(f"{env_spec.name} {reason}; {advice}")
    evaluator = ExactEvaluator(env_spec, [create_plan(overrides, env_spec).settings], in_training=False)
    with limit_torch_threads(1):
        solution = evaluator.solution
    if solution is None:
        raise UsageError(str(evaluator.failure_reason))
    result = {"env": env_spec.name, "states": env_spec.observations.size, "actions": env_spec.actions.size}
    result |= describe_optimum(env_spec, evaluator)
    result["start_value"] = float(env_spec.mdp.start @ solution.q.amax(-1))
    if env_spec.mdp.goals is not None:
        result.update(success_rate=float(solution.outcome.success), trap_rate=float(solution.outcome.trapped))
    observed = slice(env_spec.observations.size)  # aliased states come last
    return env_spec, result | {"q": solution.q[observed], "policy": solution.policy[observed]}
