"""A sweep's grid: the axes of `--vary`, their combinations, and the partition of those into jobs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from qtorch.agents.registry import applies_to_agent
from qtorch.agents.tabular.rules import BUILT_IN_RULES, RULES, Rule
from qtorch.config import limits
from qtorch.config.parsing import parse_list, parse_literal
from qtorch.config.schema import (
    FIELDS,
    PER_LEARNER,
    Overrides,
    Settings,
    apply_overrides,
    normalize_name,
    parse_settings,
)
from qtorch.envs.loading import INSTANCE_SETTINGS, load_env
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.random import derive_seed
from qtorch.training.plan import Plan, create_plan
from qtorch.types import EnvSpec

Axes = dict[str, list[Any]]  # keyed by a setting's name, or by env.KEY or agent.KEY for an argument
VaryArgument = Mapping[str, Iterable[Any] | str] | Sequence[str] | str
_ARGUMENT_SETTINGS = {"env": "env_args", "agent": "agent_args"}  # by the prefix of an axis
_ENV_SETTINGS = ("env", "env_args", "map", "seed", *INSTANCE_SETTINGS)
_ACCELERATOR_SCALE = 64
_MIN_GYMNASIUM_JOBS = 8
_MIN_GYMNASIUM_ENVS, _MAX_GYMNASIUM_ENVS = 8, 256  # instances in one job


def format_value(value: Any) -> str:
    """Format a varied value for display. None means that the setting does not apply."""
    if isinstance(value, tuple) and all(isinstance(item, str) or callable(item) for item in value):
        return "+".join(map(format_value, value)) or "none"  # wrappers or observation keys
    return "-" if value is None else str(getattr(value, "__name__", value))


def is_unused(name: str, value: Any) -> bool:
    """Return whether a varied value marks a setting, or an agent's argument, that does not apply."""
    return value is None and not name.startswith("env.")


def format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(x)}" for name, x in values.items() if not is_unused(name, x))


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?<!\w)(?:'[^']*'|"[^"]*")|.""", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def _parse_group(value: Any) -> Any:
    """Read `(a,b)` as a repeatable flag that is given twice, and `()` as one that is not given."""
    if not isinstance(value, str) or not value.startswith(("(", "[", "{")):
        return value
    literal = parse_literal(value)
    return literal if isinstance(literal, tuple | list | dict) else _split_values(value[1:-1])


def _parse_axis(key: str, values: Any) -> tuple[str, list[Any]]:
    is_text = isinstance(values, str)
    values = _split_values(values) if is_text else values.tolist() if hasattr(values, "tolist") else values
    if not key.strip() or not isinstance(values, Iterable) or not (values := list(values)):
        raise UsageError(f"--vary needs KEY=A,B,C, such as alpha=0.1,0.5, not {key[:80]!r}")
    name = normalize_name(key)
    if name in FIELDS:
        if FIELDS[name].repeatable_flag:
            values = list(map(_parse_group, values))
        return name, [parse_settings({name: value}).get(name) for value in values]
    if "." not in key and (matches := get_close_matches(name, FIELDS, n=1, cutoff=0.8)):
        raise UsageError(f"--vary {key} is not a setting; did you mean {matches[0]}, or env.{key}?")
    prefix, _, argument = key.strip().replace("-", "_").rpartition(".")
    name = f"{'agent' if prefix.startswith('agent') else 'env'}.{argument}"
    return name, [parse_literal(value) if is_text else value for value in values]


def parse_axes(vary: VaryArgument) -> Axes:
    """Parse {"alpha": [0.1, 0.5]}, or flag values such as "alpha=0.1,0.5"."""
    if not isinstance(vary, Mapping | Sequence):
        raise UsageError(f'vary must be a mapping such as {{"alpha": [0.1, 0.5]}}, not {vary!r}')
    flags = [] if isinstance(vary, Mapping) else [str(flag).partition("=")[::2] for flag in parse_list(vary)]
    axes: Axes = {}
    for key, values in vary.items() if isinstance(vary, Mapping) else flags:
        if flags and (name := normalize_name(key)) in _ARGUMENT_SETTINGS.values():
            argument, _, values = str(values).partition("=")  # env-arg=KEY=VALUES means env.KEY=VALUES
            key = f"{name.removesuffix('_args')}.{argument}"
        name, values = _parse_axis(key, values)
        if name in axes or len(set(map(repr, values))) < len(values):
            raise UsageError(f"--vary names {name}, or one of its values, twice; remove the duplicate")
        axes[name] = values
    if not axes:
        raise UsageError("a sweep needs --vary KEY=A,B,C, such as --vary alpha=0.1,0.5")
    count = math.prod(map(len, axes.values()))
    require_at_most("the number of configurations", count, limits.SWEEP_CONFIGURATIONS, "vary fewer values")
    return axes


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
    settings = {name: _ARGUMENT_SETTINGS.get(name.rpartition(".")[0], name) for name in varied}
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


def partition_jobs(configurations: Sequence[Configuration]) -> list[Job]:
    """Stack the configurations that differ only in per-learner settings, in the fewest jobs of equal size."""
    groups: dict[str, dict[int, Plan]] = {}
    for index, configuration in enumerate(configurations):
        if plan := configuration.plan:
            shared = {name: value for name, value in vars(plan.settings).items() if name not in PER_LEARNER}
            objects = [id(each) for each in (plan.env_spec, *plan.code.values())]
            groups.setdefault(repr([shared, objects, plan.settings.epsilon_decay is None]), {})[index] = plan
    jobs: list[Job] = []
    for group in groups.values():
        learners = [index for index, plan in group.items() for _ in range(plan.settings.seeds)]
        job_count = math.ceil(len(learners) / _get_job_capacity(group[learners[0]], len(learners)))
        for indices in itertools.batched(learners, math.ceil(len(learners) / job_count)):
            jobs.append(Job(group[indices[0]], {}))
            for index, count in Counter(indices).items():
                seed = derive_seed(group[index].settings.seed, len(jobs))
                jobs[-1].shards[index] = replace(group[index].settings, seeds=count, seed=seed)
    return jobs
