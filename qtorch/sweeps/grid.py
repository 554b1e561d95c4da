"""A sweep's grid: the axes of `--vary`, their combinations, and the partition of those into jobs."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any, cast

from qtorch.agents.registry import applies_to_agent
from qtorch.config import limits, schema
from qtorch.config.parsing import parse_list, parse_literal
from qtorch.config.schema import FIELDS, PER_LEARNER, Overrides, Settings, normalize_name, parse_settings
from qtorch.envs.loading import INSTANCE_SETTINGS, load_env
from qtorch.errors import UsageError, require_at_most
from qtorch.kernels.random import derive_seed
from qtorch.training.plan import Plan, create_plan
from qtorch.types import EnvSpec

Axes = dict[str, list[Any]]  # keyed by a setting's name, or by env.KEY or agent.KEY for an argument
VaryArgument = Mapping[str, Iterable[Any] | str] | Sequence[str] | str
_ARGUMENT_SETTINGS = {"env": "env_args", "agent": "agent_args"}  # by the prefix of an axis
_ENV_SETTINGS = ("env", "env_args", "eval_env_args", "map", "seed", *INSTANCE_SETTINGS)
_ACCELERATOR_SCALE = 64
_MIN_GYMNASIUM_JOBS = 8
_MIN_GYMNASIUM_ENVS, _MAX_GYMNASIUM_ENVS = 8, 256  # instances in one job


@dataclass(frozen=True, repr=False)
class Range:
    """The one value of an axis that `tune` samples from."""

    low: float
    high: float

    def __repr__(self) -> str:
        return f"{self.low}..{self.high}"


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


def _parse_value(name: str, value: Any, is_text: bool, allows_ranges: bool) -> Any:
    if allows_ranges and isinstance(value, str) and re.fullmatch(r"[\d.eE+-]+\.\.[\d.eE+-]+", value):
        low, high = (_parse_value(name, end, True, False) for end in value.split("..", 1))
        if not ({type(low), type(high)} <= {int, float} and low < high):
            raise UsageError(f"--vary {name}={value} must be LOW..HIGH, of a setting that is one number")
        return Range(low, high)
    if name not in FIELDS:
        return parse_literal(value) if is_text else value
    if FIELDS[name].repeatable_flag and isinstance(value, str) and value.startswith(("(", "[", "{")):
        literal = parse_literal(value)  # (a,b) is a flag that is given twice, and () one that is not given
        value = literal if isinstance(literal, tuple | list | dict) else _split_values(value[1:-1])
    return parse_settings({name: value}).get(name)


def _parse_key(key: str) -> str:
    if (name := normalize_name(key)) in FIELDS:
        return name
    if "." not in key and (matches := get_close_matches(name, FIELDS, n=1, cutoff=0.8)):
        raise UsageError(f"--vary {key} is not a setting; did you mean {matches[0]}, or env.{key}?")
    prefix, _, argument = key.strip().replace("-", "_").rpartition(".")
    return f"{'agent' if prefix.startswith('agent') else 'env'}.{argument}"


def parse_axes(vary: VaryArgument, allows_ranges: bool = False) -> Axes:
    """Parse {"alpha": [0.1, 0.5]}, or flag values such as "alpha=0.1,0.5" and "alpha=1e-4..1e-2"."""
    if not isinstance(vary, Mapping | Sequence):
        raise UsageError(f'vary must be a mapping such as {{"alpha": [0.1, 0.5]}}, not {vary!r}')
    axes: Axes = {}
    flags = (re.sub(r"^(env|agent)[-_]args?=", r"\1.", str(flag)) for flag in parse_list(vary))
    for key, given in vary.items() if isinstance(vary, Mapping) else (x.partition("=")[::2] for x in flags):
        values: Any = _split_values(given) if isinstance(given, str) else given
        values = values.tolist() if hasattr(values, "tolist") else values
        if not key.strip() or not isinstance(values, Iterable) or not (values := list(values)):
            raise UsageError(f"--vary needs KEY=A,B,C, such as alpha=0.1,0.5, not {key[:80]!r}")
        name, is_text = _parse_key(key), isinstance(given, str)
        values = [_parse_value(name, x, is_text, allows_ranges and len(values) == 1) for x in values]
        if name in axes or len(set(map(repr, values))) < len(values):
            raise UsageError(f"--vary names {name}, or one of its values, twice; remove the duplicate")
        axes[name] = values
    return axes


@dataclass(frozen=True)
class Configuration:
    """One combination of the varied values."""

    varied: dict[str, Any]
    overrides: dict[str, Any]
    plan: Plan | None
    error: Exception | None = None  # why plan is None

    @property
    def label(self) -> str:
        return format_assignments(self.varied) or "default"

    def get_plan(self) -> Plan:
        if self.plan is None:
            raise cast(Exception, self.error)
        return self.plan


@dataclass(frozen=True)
class Job:
    """Shards that train together on the learner axis. A shard is some or all of a configuration's seeds."""

    plan: Plan
    shards: dict[int, Settings]  # by the configuration's index


@dataclass
class Planner:
    """Plans configurations, and loads each environment once."""

    base: Overrides
    axes: Axes
    _env_specs: dict[str, EnvSpec] = field(default_factory=dict)

    def create_configuration(self, values: Mapping[str, Any]) -> Configuration:
        """`values` are by the name of an axis. A setting that only other compared agents use is dropped."""
        changes = {name: value for name, value in values.items() if name in FIELDS and value is not None}
        settings = {name: _ARGUMENT_SETTINGS.get(name.rpartition(".")[0], name) for name in self.axes}
        for name in (name for name in values if name not in FIELDS):
            changes.setdefault(settings[name], {})[name.partition(".")[2]] = values[name]
        if "alpha_end" in self.base:  # a varied alpha would otherwise remove it
            changes.setdefault("alpha_end", self.base["alpha_end"])
        overrides, agents = schema.apply_overrides(self.base, changes), self.axes.get("agent", ())
        for name in list(overrides):
            is_unread = not applies_to_agent(name, overrides.get("agent", Settings.agent))
            if is_unread and any(applies_to_agent(name, agent) for agent in agents):
                del overrides[name]
        varied = {name: values.get(name) if settings[name] in overrides else None for name in self.axes}
        try:
            if (key := repr([overrides.get(name) for name in _ENV_SETTINGS])) not in self._env_specs:
                self._env_specs[key] = load_env(overrides)
            plan = create_plan(overrides, self._env_specs[key])
            plan.definition.get_stack_size(plan.settings, plan.env_spec)  # it refuses a table without bounds
        except Exception as error:  # a user's constructor may raise any type
            return Configuration(varied, overrides, None, error)
        return Configuration(varied, overrides, plan)


def create_configurations(base: Overrides, axes: Axes) -> list[Configuration]:
    """Plan every combination. An invalid one is kept with its error, unless all are invalid."""
    count, planner = math.prod(map(len, axes.values())), Planner(base, axes)
    require_at_most("the number of configurations", count, limits.SWEEP_CONFIGURATIONS, "vary fewer values")
    combinations = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    # Combinations that differ only in unused settings are one configuration.
    configurations = [*{repr(x.varied): x for x in map(planner.create_configuration, combinations)}.values()]
    plans = [each.plan for each in configurations if each.plan] or [configurations[0].get_plan()]
    learner_count = sum(plan.settings.seeds for plan in plans)
    require_at_most("the sweep's learners", learner_count, limits.SWEEP_LEARNERS, "lower --seeds")
    return configurations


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


def partition_jobs(configurations: Sequence[Configuration], first_index: int = 0) -> list[Job]:
    """Stack the configurations that differ only in per-learner settings, in the fewest jobs of equal size.

    A job's seed follows from its index, which counts from `first_index`.
    """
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
                seed = derive_seed(group[index].settings.seed, first_index + len(jobs))
                jobs[-1].shards[index] = replace(group[index].settings, seeds=count, seed=seed)
    return jobs
