"""`qtorch.tune`: Optuna proposes trials, the sweep's runner trains them, and fresh seeds test the winner."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qtorch.config import limits
from qtorch.errors import UsageError
from qtorch.evaluation.rollouts import compute_t_quantile
from qtorch.storage.run_directory import RESULT, format_json, write_atomically
from qtorch.sweeps.grid import Configuration, Planner, Range, VaryArgument
from qtorch.sweeps.manifest import create_manifest
from qtorch.sweeps.results import Outcome, Sweep
from qtorch.sweeps.runner import Runner

_DEFAULT_TRIALS, _TRIALS_PER_PROMOTION, _BUDGET_DIVISOR, _FINAL_SEEDS = 16, 8, 4, 4
_AGENTS = ("table", "mlp", "model")
_DEFAULT_AXES = ("agent", "gamma", "memory", "exploration", "alpha")
_NO_CHANGE = {"horizon_scale": 1, "alpha_scale": 1, "memory": False, "other_exploration": False}
# The defaults, and then the remedies for the usual causes of a poor run.
_FIRST_TRIALS: tuple[dict[str, Any], ...] = (
    {"agent": "table"},
    {"agent": "mlp"},
    {"agent": "model", "horizon_scale": 10},
    {"agent": "mlp", "memory": True},
    {"agent": "table", "horizon_scale": 10},
    {"agent": "mlp", "horizon_scale": 10, "other_exploration": True},
    {"agent": "mlp", "horizon_scale": 0.1},
    {"agent": "table", "horizon_scale": 0.1},
)
_VERDICTS = {
    "better": "The winner is better than the defaults.",
    "worse": "The winner of the search is worse than the defaults, so best/ has the defaults.",
    "unclear": "No setting was shown to beat the defaults; best/ has the one ranked first.",
}


@dataclass
class Tuning(Sweep):
    """The first two outcomes are the winner and the defaults on fresh seeds, in the order of their means."""

    winner: str = ""  # the label of the best trial besides the defaults
    defaults: str = ""
    verdict: str = "unclear"  # the winner against the defaults: "better", "worse" or "unclear"
    improvement: float = math.nan
    improvement_interval: tuple[float, float] = (math.nan, math.nan)

    def __str__(self) -> str:
        low, high = self.improvement_interval
        return (
            f"{super().__str__()}\n\n{_VERDICTS[self.verdict]}\n"
            f"  winner      {self.winner}\n  defaults    {self.defaults}\n"
            f"  difference  {self.improvement:+.4g} on fresh seeds; 95% interval {low:+.4g} to {high:+.4g}"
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
        values["memory"] = trial.suggest_categorical("memory", (False, True)) or None
    if "exploration" in free:
        is_changed = trial.suggest_categorical("other_exploration", (False, True))
        other = "epsilon-greedy" if settings.exploration == "count" else "count"
        values["exploration"] = other if is_changed else settings.exploration
    if "alpha" not in free or (configuration := planner.create_configuration(values)).plan is None:
        return planner.create_configuration(values)
    settings, scale = configuration.plan.settings, trial.suggest_float("alpha_scale", 0.1, 4, log=True)
    values["alpha"] = min(1, float(f"{scale * settings.alpha:.3g}"))
    # Giving alpha turns off its decay and the table's corrections, so they are given too.
    kept = {name: getattr(settings, name) for name in {"alpha_visits", "centering"} - settings.unused}
    kept |= {} if settings.alpha_end is None else {"alpha_end": float(f"{scale * settings.alpha_end:.3g}")}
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


def _get_objective(outcome: Outcome | None) -> float:
    return -math.inf if outcome is None or outcome.failed else outcome.mean


class _Search:
    """The trials, and the latest outcome of each, both by label and in the order of their proposal."""

    def __init__(self, runner: Runner, planner: Planner) -> None:
        self._runner, self._planner = runner, planner
        self._trials: dict[str, Configuration] = {}
        self.outcomes: dict[str, Outcome] = {}

    def train(self, labels: list[str], progress_end: float, **changes: Any) -> list[str]:
        """Return `labels` in the order of their new scores."""
        configurations = [_replan(self._planner, self._trials[label], **changes) for label in labels]
        self.outcomes |= zip(labels, self._runner.run(configurations, progress_end), strict=True)
        return self.rank(labels)

    def rank(self, labels: Iterable[str]) -> list[str]:
        """A tie goes to the earlier label."""
        return sorted(labels, key=lambda label: -_get_objective(self.outcomes[label]))

    def screen_trials(self, trial_count: int, defaults: Configuration) -> None:
        """Train the proposals on a fraction of the budget, in rounds that learn from the earlier ones."""
        study, has_axes = _create_study(self._runner), bool(self._runner.axes)
        self._trials |= {defaults.label: defaults} if has_axes else {}
        for fraction in (0.5, 0.75, 1):
            labels: dict[Any, str] = {}
            while len(self._trials) < fraction * trial_count and len(labels) < 4 * trial_count:
                proposal = study.ask()
                trial = (_suggest_from_axes if has_axes else _suggest_from_defaults)(self._planner, proposal)
                labels[proposal] = trial.label
                if trial.plan or has_axes:  # the default space has combinations that do not apply
                    self._trials.setdefault(trial.label, trial)
            new_labels = [label for label in self._trials if label not in self.outcomes]
            self.train(new_labels, 0.35 * fraction, divisor=_BUDGET_DIVISOR)
            for proposal, label in labels.items():
                study.tell(proposal, _get_objective(self.outcomes.get(label)))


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
    search = _Search(runner, planner)
    with runner.open(manifest | {"trials": trials}):
        search.screen_trials(trials, defaults)
        outcomes, ranking = search.outcomes, search.rank(search.outcomes)
        runner.require_scores(outcomes[ranking[0]])
        ranking.remove(reference := next((x for x in outcomes if not outcomes[x].failed), ranking[0]))
        promoted_count = max(2, trials // _TRIALS_PER_PROMOTION)
        ranking[:promoted_count] = search.train(ranking[:promoted_count], 0.65)
        finalists, seed_count = [reference, *ranking[:1]], max(_FINAL_SEEDS, runner.base.get("seeds", 1))
        ranked = [outcomes[x] for x in search.train(finalists, 0.95, seeds=seed_count) + ranking[1:]]
        runner.require_scores(ranked[0])
        comparison: dict[str, Any] = {"winner": finalists[-1], "defaults": reference}
        comparison |= compare_scores(outcomes[finalists[-1]].scores, outcomes[reference].scores)
        result = Tuning(runner.directory, planner.axes | {"budget": []}, ranked, **comparison)
        if result.path:
            write_atomically(result.path / RESULT, format_json(comparison))
        runner.write_outputs(result, [*outcomes.values()])
    return result
