"""How many processes and threads a sweep uses. Both follow from the settings, never from a measured time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qtorch.agents.tabular.q_table import build_tabular_q_function
from qtorch.kernels.backends.selection import count_threads
from qtorch.training.plan import Plan

# Orders of magnitude on a current CPU, in seconds.
_WORKER_START_SECONDS = 3.0  # mostly importing torch
_JOB_OVERHEAD_SECONDS = 0.1  # logs and evaluations
_FUSED_STEP_SECONDS, _GYMNASIUM_STEP_SECONDS = 5e-8, 1e-5  # for each environment
_EAGER_VECTOR_STEP_SECONDS, _PLANNING_SECONDS = 1e-3, 2e-3  # for all learners together
_NETWORK_UPDATE_SECONDS = 2e-4  # for each learner
_STEPS_PER_EPISODE = 50


class Workload(NamedTuple):
    """The learners of one job, which share `plan`."""

    plan: Plan
    learner_count: int

    def estimate_seconds(self, thread_count: int = 1) -> float:
        """Only the fused backend's steps gain from `thread_count`."""
        settings, uses_gymnasium = self.plan.settings, self.plan.env_spec.uses_gymnasium
        steps = settings.steps or (settings.episodes or 0) * _STEPS_PER_EPISODE
        vector_step_count, seconds = steps / settings.num_envs, _JOB_OVERHEAD_SECONDS
        if "plan_every" not in settings.unused:
            seconds += vector_step_count / settings.plan_every * _PLANNING_SECONDS
        if self.plan.definition.build_q_function is not build_tabular_q_function:
            update_seconds = _EAGER_VECTOR_STEP_SECONDS + self.learner_count * _NETWORK_UPDATE_SECONDS
            seconds += vector_step_count * max(1, settings.updates_per_step) * update_seconds
        elif settings.backend == "eager":
            seconds += vector_step_count * _EAGER_VECTOR_STEP_SECONDS
        step_seconds = _FUSED_STEP_SECONDS * (1 + settings.planning_steps)
        if uses_gymnasium:
            step_seconds += _GYMNASIUM_STEP_SECONDS
        else:
            step_seconds /= min(thread_count, self.learner_count)
        return seconds + self.learner_count * steps * step_seconds


def _count_cores(plan: Plan) -> int:
    return count_threads(replace(plan.settings, threads=None))


def count_workers(workloads: Sequence[Workload], job_count: int, max_workers: int | None) -> int:
    """Return the number of worker processes to start; 0 runs the jobs in this process.

    `workloads` are the unfinished ones among the sweep's `job_count` jobs.
    """
    if not workloads or max_workers == 1:
        return 0
    plans = [workload.plan for workload in workloads]
    if max_workers is None and any(torch.device(plan.settings.device).type != "cpu" for plan in plans):
        return 0  # the workers would compete for one GPU's memory
    thread_count = max(plan.settings.threads or 1 for plan in plans)
    worker_count = min(len(workloads), max_workers or max(1, _count_cores(plans[0]) // thread_count))
    if job_count > 1 and any(plan.env_spec.uses_gymnasium for plan in plans):
        return worker_count  # the cost of a step is unknown, and a user's code can crash its process
    serial_seconds = sum(each.estimate_seconds(count_threads(each.plan.settings)) for each in workloads)
    job_seconds = [each.estimate_seconds(each.plan.settings.threads or 1) for each in workloads]
    parallel_seconds = _WORKER_START_SECONDS + max(sum(job_seconds) / worker_count, *job_seconds)
    return worker_count if parallel_seconds < serial_seconds else 0


def get_job_threads(plan: Plan, is_concurrent: bool) -> int | None:
    """Return a job's `threads` setting, such that concurrent jobs do not oversubscribe the cores."""
    return plan.settings.threads or (1 if is_concurrent else None)
