"""The estimated cost of jobs, from their settings and never from a measured time, and what depends on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qtorch.kernels.backends.selection import count_threads
from qtorch.sweeps.grid import Job

# Orders of magnitude on a current CPU, in seconds.
_WORKER_START_SECONDS = 3.0  # mostly importing torch
_JOB_OVERHEAD_SECONDS = 0.1  # logs and evaluations
_KERNEL_STEP_SECONDS = 5e-8  # for each environment
_TORCH_STEP_SECONDS = 1e-3  # one vector step of all learners; a planning round takes two
_STEPS_PER_EPISODE = 50


def estimate_seconds(job: Job, thread_count: int = 1) -> float:
    """Only the steps of a table, which are kernels, gain from `thread_count`."""
    settings, learner_count = job.plan.settings, sum(shard.seeds for shard in job.shards.values())
    steps = settings.steps or (settings.episodes or 0) * _STEPS_PER_EPISODE
    torch_step_count = steps / settings.num_envs
    if settings.backend != "eager" and "bins" not in settings.unused:
        torch_step_count *= 0 if "plan_every" in settings.unused else 2 / settings.plan_every
    learner_seconds = steps * (1 + settings.planning_steps) * _KERNEL_STEP_SECONDS
    kernel_seconds = learner_seconds * learner_count / min(thread_count, learner_count)
    return _JOB_OVERHEAD_SECONDS + torch_step_count * _TORCH_STEP_SECONDS + kernel_seconds


def count_workers(jobs: Sequence[Job], total_job_count: int, max_workers: int | None) -> int:
    """Return the number of worker processes for the unfinished `jobs`; 0 runs them in this process."""
    settings = [job.plan.settings for job in jobs]
    if not jobs or max_workers == 1 or (max_workers is None and any(x.device != "cpu" for x in settings)):
        return 0  # workers would compete for one GPU's memory
    core_count = count_threads(replace(settings[0], threads=None))
    worker_count = min(len(jobs), max_workers or max(1, core_count // max(x.threads or 1 for x in settings)))
    if total_job_count > 1 and any(
        x.plan.env_spec.uses_gymnasium or x.plan.env_spec.is_batched for x in jobs
    ):
        return worker_count  # the cost of a step is unknown, and a user's code can crash its process
    serial_seconds = sum(estimate_seconds(job, count_threads(job.plan.settings)) for job in jobs)
    job_seconds = [estimate_seconds(job, job.plan.settings.threads or 1) for job in jobs]
    parallel_seconds = _WORKER_START_SECONDS + max(sum(job_seconds) / worker_count, *job_seconds)
    return worker_count if parallel_seconds < serial_seconds else 0


class ProgressTracker:
    """Combines the completed fractions of the jobs, and then of the run best/, weighted by their cost."""

    def __init__(self, jobs: Sequence[Job], has_best_run: bool, report_progress: Callable) -> None:
        best_run = Job(jobs[0].plan, {0: replace(jobs[0].plan.settings, seeds=1)})
        self._weights = list(map(estimate_seconds, [*jobs, *[best_run] * has_best_run]))
        self._fractions, self._report_progress = [0.0] * len(self._weights), report_progress
        self._completed, self._total = 0.0, sum(self._weights)

    def update(self, index: int, fraction: float) -> None:
        self._completed += (fraction - self._fractions[index]) * self._weights[index]
        self._fractions[index] = fraction
        self._report_progress(min(1.0, round(self._completed / self._total, 9)))
