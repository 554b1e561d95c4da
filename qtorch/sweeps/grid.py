"""A sweep's configurations, and the partition of their learners into jobs."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qtorch.agents.registry import applies_to_agent
from qtorch.agents.tabular.rules import BUILT_IN_RULES, RULES, Rule
from qtorch.config import limits
from qtorch.config.schema import FIELDS, PER_LEARNER, Overrides, Settings, apply_overrides
from qtorch.envs.loading import load_env
from qtorch.envs.sources import INSTANCE_SETTINGS
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.random import derive_seed
from qtorch.sweeps.axes import ARGUMENT_SETTINGS, Axes, format_assignments
from qtorch.training.plan import Plan, create_plan
from qtorch.types import EnvSpec

_ENV_SETTINGS = ("env", "env_args", "map", "seed", *INSTANCE_SETTINGS)
_ACCELERATOR_SCALE = 64
_MIN_GYMNASIUM_JOBS = 8
_MIN_GYMNASIUM_ENVS, _MAX_GYMNASIUM_ENVS = 8, 256  # instances in one job


@dataclass(frozen=True)
class Configuration:
    """One combination of the varied values."""

    varied: dict[str, Any]
    overrides: dict[str, Any]
    plan: Plan | None
    failure_reason: str = ""  # why plan is None

    @property
    def label(self) -> str:
        return format_assignments(self.varied) or "default"

    def get_plan(self) -> Plan:
        assert self.plan is not None, self.failure_reason
        return self.plan


@dataclass(frozen=True)
class Job:
    """Shards that train together on the learner axis. A shard is some or all of a configuration's seeds."""

    plan: Plan
    shards: dict[int, Settings]  # by the configuration's index


def get_custom_rules(plan: Plan) -> dict[str, Rule]:
    """Return the registered rule that `plan` uses, if any."""
    return {name: RULES[name] for name in RULES.keys() - BUILT_IN_RULES if name == plan.settings.rule}


def format_error(error: BaseException) -> str:
    message = " ".join(str(error).split())[:300]
    return message if isinstance(error, UsageError) else f"{type(error).__name__}: {message}"


def _merge_overrides(base: Overrides, axes: Axes, values: tuple) -> tuple[dict, dict]:
    """Return the overrides and the varied values, without those that only the other compared agents use."""
    varied, agents = dict(zip(axes, values, strict=True)), axes.get("agent", ())
    changes = {name: value for name, value in varied.items() if name in FIELDS and value is not None}
    settings = {name: ARGUMENT_SETTINGS.get(name.rpartition(".")[0], name) for name in varied}
    for name in varied:
        if name not in FIELDS:
            changes.setdefault(settings[name], {})[name.partition(".")[2]] = varied[name]
    if "alpha_end" in base:  # a varied alpha would otherwise remove it
        changes.setdefault("alpha_end", base["alpha_end"])
    overrides = apply_overrides(base, changes)
    for name in list(overrides):
        if any(applies_to_agent(name, x) for x in agents) and not applies_to_agent(name, overrides["agent"]):
            del overrides[name]
    return overrides, {name: varied[name] if settings[name] in overrides else None for name in varied}


def create_configurations(base: Overrides, axes: Axes) -> list[Configuration]:
    """Plan every combination. An invalid one is kept with its failure reason, unless all are invalid."""
    env_specs: dict[str, EnvSpec] = {}
    configurations: dict[str, Configuration] = {}
    errors = []
    for values in itertools.product(*axes.values()):
        overrides, varied = _merge_overrides(base, axes, values)
        if (key := repr(varied)) in configurations:  # it differs only in unused settings
            continue
        env_key = repr([overrides.get(name) for name in _ENV_SETTINGS])
        try:
            if env_key not in env_specs:
                env_specs[env_key] = load_env(overrides)
            configurations[key] = Configuration(varied, overrides, create_plan(overrides, env_specs[env_key]))
        except Exception as error:  # a user's constructor may raise any type
            errors.append(error)
            configurations[key] = Configuration(varied, overrides, None, format_error(error))
    if len(errors) == len(configurations):
        raise errors[0]
    learner_count = sum(each.plan.settings.seeds for each in configurations.values() if each.plan)
    require_at_most("the sweep's learners", learner_count, limits.SWEEP_LEARNERS, "lower --seeds")
    return list(configurations.values())


def _get_job_capacity(plan: Plan, learner_count: int) -> int:
    """Return the most learners in one job. It depends on the settings alone, never on the machine."""
    settings = plan.settings
    capacity = plan.definition.get_stack_size(settings, plan.env_spec)
    if not plan.env_spec.uses_gymnasium:
        return capacity if settings.device == "cpu" else capacity * _ACCELERATOR_SCALE
    # Gymnasium steps are serial within a job, so several small jobs use the cores better than a large one.
    max_env_count = limits.WORKER_PROCESSES if settings.workers else _MAX_GYMNASIUM_ENVS
    env_count = math.ceil(learner_count / _MIN_GYMNASIUM_JOBS) * settings.num_envs
    return max(1, min(capacity, min(max(env_count, _MIN_GYMNASIUM_ENVS), max_env_count) // settings.num_envs))


def _group_configurations(configurations: Sequence[Configuration]) -> list[dict[int, Plan]]:
    """Group the valid configurations that differ only in per-learner hyperparameters."""
    groups: dict[str, dict[int, Plan]] = {}
    for index, configuration in enumerate(configurations):
        if plan := configuration.plan:
            shared = {name: value for name, value in vars(plan.settings).items() if name not in PER_LEARNER}
            objects = [id(each) for each in (plan.env_spec, *plan.code.values())]
            groups.setdefault(repr([shared, objects, plan.settings.epsilon_decay is None]), {})[index] = plan
    return list(groups.values())


def partition_jobs(configurations: Sequence[Configuration]) -> list[Job]:
    """Divide each group's learners into the fewest jobs of equal size."""
    jobs: list[Job] = []
    for group in _group_configurations(configurations):
        learner_count = sum(plan.settings.seeds for plan in group.values())
        job_count = math.ceil(learner_count / _get_job_capacity(group[min(group)], learner_count))
        free_count = 0
        for index, plan in group.items():
            remaining_count = plan.settings.seeds
            while remaining_count:
                if not free_count:
                    jobs.append(Job(plan, {}))
                    free_count = math.ceil(learner_count / job_count)
                count = min(remaining_count, free_count)
                seed = derive_seed(plan.settings.seed, len(jobs))
                jobs[-1].shards[index] = replace(plan.settings, seeds=count, seed=seed)
                remaining_count, free_count = remaining_count - count, free_count - count
    return jobs
