"""`qtorch.tune`: Optuna proposes trials, the sweep's runner trains them, and fresh seeds test the winner."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from qtorch.config import limits
from qtorch.errors import UsageError
from qtorch.evaluation.rollouts import compute_t_quantile
from qtorch.storage.run_directory import RESULT, format_json, write_atomically
from qtorch.sweeps.grid import Configuration, Planner, Range, VaryArgument
from qtorch.sweeps.manifest import create_manifest
from qtorch.sweeps.results import Outcome, Sweep, rank_outcomes
from qtorch.sweeps.runner import Runner

_DEFAULT_TRIALS, _REDUCTION_FACTOR, _FINAL_SEEDS = 16, 4, 4
_AGENTS = ("table", "mlp", "model")
_DEFAULT_AXES = ("agent", "gamma", "memory", "exploration", "alpha", "alpha_end")
_NO_CHANGE = {"horizon_scale": 1, "alpha_scale": 1, "memory": False, "other_exploration": False}
# The defaults, and then the remedies for the usual causes of a poor run.
_FIRST_TRIALS: tuple[dict[str, Any], ...] = (
    {"agent": "table"},
    {"agent": "mlp"},
    {"agent": "mlp", "memory": True},
    {"agent": "model", "horizon_scale": 10},
    {"agent": "table", "horizon_scale": 10},
    {"agent": "mlp", "horizon_scale": 10, "other_exploration": True},
    {"agent": "mlp", "horizon_scale": 0.1},
    {"agent": "table", "horizon_scale": 0.1},
)
_VERDICTS = {
    "better": "The winner is better than the defaults",
    "worse": "The defaults are better than the winner, so they stay",
    "unclear": "No setting was shown to beat the defaults",
}


@dataclass
class Tuning(Sweep):
    """The first two outcomes are the winner and the defaults on fresh seeds, in the order of their ranks."""

    verdict: str = "unclear"  # the winner against the defaults: "better", "worse" or "unclear"
    improvement: float = math.nan
    improvement_interval: tuple[float, float] = (math.nan, math.nan)
    defaults_label: str = ""

    def __str__(self) -> str:
        difference = "{:+.4g}; 95% interval {:+.4g} to {:+.4g}".format(
            self.improvement, *self.improvement_interval
        )
        return (
            f"{super().__str__()}\n\n{_VERDICTS[self.verdict]}.\n  defaults    {self.defaults_label}\n"
            f"  best/       {self.outcomes[0].label}\n  difference  {difference}, on fresh seeds"
        )


def compare_scores(scores: np.ndarray, reference: np.ndarray) -> dict[str, Any]:
    """Return the verdict, by Welch's interval with the smaller sample's degrees of freedom. Both are [L]."""
    if (count := min(len(scores), len(reference))) < 2:
        return {"verdict": "unclear", "improvement": math.nan, "improvement_interval": (math.nan, math.nan)}
    difference, samples = float(scores.mean() - reference.mean()), (scores, reference)
    margin = compute_t_quantile(count - 1) * math.sqrt(sum(x.var(ddof=1) / len(x) for x in samples))
    is_clear = abs(difference) > margin + 1e-6 * max(abs(x).max() for x in samples)  # and not rounding error
    verdict = ("better" if difference > 0 else "worse") if is_clear else "unclear"
    interval = (difference - margin, difference + margin)
    return {"verdict": verdict, "improvement": difference, "improvement_interval": interval}


def _suggest_from_axes(planner: Planner, trial: Any) -> Configuration:
    values = {}
    for name, (first, *others) in planner.axes.items():
        if isinstance(first, Range):
            suggest = trial.suggest_int if type(first.low + first.high) is int else trial.suggest_float
            value = suggest(name, first.low, first.high, log=0 < 10 * first.low <= first.high)
            digit_count = 3 - math.floor(math.log10(min(abs(value) or 1, first.high - first.low)))
            values[name] = min(max(round(value, max(0, digit_count)), first.low), first.high)
        else:
            values[name] = [first, *others][trial.suggest_categorical(name, range(1 + len(others)))]
    return planner.create_configuration(values)


def _suggest_from_defaults(planner: Planner, trial: Any) -> Configuration:
    """Change an agent's defaults, and none of the settings that the user gave."""
    base = planner.base
    values = {} if base.keys() & {"agent", "init"} else {"agent": trial.suggest_categorical("agent", _AGENTS)}
    if (configuration := planner.create_configuration(values)).plan is None:
        return configuration
    settings = configuration.plan.settings
    free = {*_DEFAULT_AXES} - base.keys() - settings.unused
    if "gamma" in free:
        horizon_scale = trial.suggest_float("horizon_scale", 0.05, 100, log=True)
        values["gamma"] = round(max(0, 1 - float(f"{(1 - settings.gamma) / horizon_scale:.3g}")), 12)
    if "memory" in free:
        values["memory"] = settings.memory or trial.suggest_categorical("memory", (False, True))
    if "exploration" in free:
        is_changed = trial.suggest_categorical("other_exploration", (False, True))
        other = "epsilon-greedy" if settings.exploration == "count" else "count"
        values["exploration"] = other if is_changed else settings.exploration
    if "alpha" not in free or (configuration := planner.create_configuration(values)).plan is None:
        return planner.create_configuration(values)
    settings, scale = configuration.plan.settings, trial.suggest_float("alpha_scale", 0.1, 4, log=True)
    # Giving alpha turns off its decay and the table's corrections, so they are given too.
    for name in (x for x in ("alpha", "alpha_end") if x in free and getattr(settings, x) is not None):
        values[name] = min(1, float(f"{scale * getattr(settings, name):.2g}"))
    kept = {name: getattr(settings, name) for name in {"alpha_visits", "centering"} - settings.unused}
    return replace(planner, base=kept | dict(base)).create_configuration(values)


def _replan(planner: Planner, trial: Configuration, divisor: int = 1, **changes: Any) -> Configuration:
    """Return `trial` with a fraction of its budget, which is shown as a varied value."""
    if trial.plan is None:
        return replace(trial, varied=trial.varied | {"budget": None})
    settings = trial.plan.settings
    name = "episodes" if settings.episodes else "steps"
    changes |= {name: max(1, getattr(settings, name) // divisor), "num_envs": settings.num_envs}
    result = replace(planner, base=trial.overrides | changes).create_configuration({})
    if result.plan is None and divisor > 1:  # as when the budget ends within the warm-up
        return _replan(planner, trial)
    return replace(result, varied=trial.varied | {"budget": changes[name]})


def _create_study(runner: Runner) -> Any:
    try:
        import optuna  # an optional dependency
    except ImportError:
        raise UsageError("tune needs Optuna: pip install optuna") from None
    runner.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=runner.base.get("seed", 0) % 2**32)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    for changes in () if runner.axes else _FIRST_TRIALS:
        study.enqueue_trial(_NO_CHANGE | changes)
    return study


def _get_objective(outcome: Outcome) -> float:
    return -math.inf if outcome.failed else outcome.mean


def tune(vary: VaryArgument = (), *, trials: int | None = None, **options: Any) -> Tuning:
    """Search `vary`, such as {"alpha": "1e-4..1e-2", "rule": ["q", "sarsa"]}, with at most `trials` trials.

    Without `vary`, search the agent, gamma, memory, exploration and alpha. `options` are those of `sweep`.
    """
    runner = Runner("tune", vary, **options)
    trials = runner.stored.get("trials", _DEFAULT_TRIALS) if trials is None else trials
    if type(trials) is not int or not 2 <= trials <= limits.SWEEP_CONFIGURATIONS:
        raise UsageError(f"--trials must be from 2 to {limits.SWEEP_CONFIGURATIONS:,}, not {trials!r}")
    planner = Planner(runner.base, runner.axes or {name: [] for name in _DEFAULT_AXES})
    defaults = planner.create_configuration({})
    if defaults.plan is None and not (runner.axes or "agent" in runner.base):
        defaults = planner.create_configuration({"agent": "mlp"})
    manifest = create_manifest(runner.base, runner.axes, [replace(defaults, plan=defaults.get_plan())])
    manifest["configurations"].append(f"tune {manifest['vary']}")
    suggest: Callable = partial(_suggest_from_axes if runner.axes else _suggest_from_defaults, planner)
    with runner.open(manifest | {"trials": trials}):
        study, outcomes = _create_study(runner), dict[str, Outcome]()
        candidates = {defaults.label: defaults} if runner.axes else {}
        for fraction in (0.5, 0.75, 1):  # each round learns from the scores of the earlier ones
            labels = {}
            while len(candidates) < fraction * trials and len(labels) < 4 * trials:
                candidate = suggest(trial := study.ask())
                labels[trial] = candidate.label
                if candidate.plan or runner.axes:  # the default space has combinations that do not apply
                    candidates.setdefault(candidate.label, candidate)
            new = {
                x: _replan(planner, candidates[x], _REDUCTION_FACTOR) for x in candidates if x not in outcomes
            }
            outcomes |= zip(new, runner.run([*new.values()], 0.35 * fraction), strict=True)
            for trial, label in labels.items():
                study.tell(trial, _get_objective(outcomes[label]) if label in outcomes else -math.inf)

        # The sorts are stable, so a tie goes to the earlier trial.
        ranking = sorted(outcomes, key=lambda label: -_get_objective(outcomes[label]))
        runner.require_scores(outcomes[ranking[0]])
        reference = next((label for label in outcomes if not outcomes[label].failed), ranking[0])
        ranking.remove(reference)
        promoted = ranking[: max(2, (trials - 1) // _REDUCTION_FACTOR)]
        outcomes |= zip(
            promoted, runner.run([_replan(planner, candidates[x]) for x in promoted], 0.65), strict=True
        )
        ranking[: len(promoted)] = sorted(promoted, key=lambda label: -_get_objective(outcomes[label]))
        finalists, seeds = [reference, *ranking[:1]], max(_FINAL_SEEDS, runner.base.get("seeds", 1))
        final = runner.run([_replan(planner, candidates[x], seeds=seeds) for x in finalists], 0.95)
        outcomes |= zip(finalists, final, strict=True)
        comparison = compare_scores(final[-1].scores, final[0].scores)
        ranked = [*rank_outcomes(final), *(outcomes[label] for label in ranking[1:])]
        axes = planner.axes | {"budget": []}
        result = Tuning(runner.directory, axes, ranked, defaults_label=final[0].label, **comparison)
        runner.require_scores(ranked[0])
        if result.path:
            write_atomically(result.path / RESULT, format_json(comparison))
        runner.write_outputs(result, [*outcomes.values()])
    return result
