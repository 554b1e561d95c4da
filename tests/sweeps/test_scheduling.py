import pytest
from builders import Corridor

import qtorch
from qtorch.sweeps import jobs
from qtorch.sweeps.grid import Job
from qtorch.sweeps.jobs import count_workers, run_serialized_job, serialize_job
from qtorch.training.plan import create_plan


@pytest.fixture(autouse=True)
def use_eight_cores(monkeypatch):
    monkeypatch.setattr(jobs, "count_threads", lambda settings: settings.threads or 8)


@pytest.mark.parametrize(
    ("overrides", "learner_count", "job_count", "max_workers", "expected"),
    [
        ({"steps": 10**4}, 10, 4, None, 0),  # shorter than a worker's start
        ({"steps": 10**6}, 10**4, 2, None, 0),  # each job fills the cores with threads
        ({"steps": 10**4}, 10, 500, None, 8),  # logging and evaluation are serial within a process
        ({"steps": 10**9}, 1, 3, None, 8),
        ({"agent": "model", "steps": 10**5}, 10, 4, None, 8),  # planning is serial within a process
        ({"agent": "mlp", "steps": 10**6}, 8, 20, None, 8),
        ({"agent": "mlp", "steps": 10**6, "threads": 4}, 8, 20, None, 2),
        ({"agent": "mlp", "steps": 10**6}, 8, 20, 3, 3),
        ({"agent": "mlp", "steps": 10**6}, 8, 1, None, 0),
        ({"env": Corridor, "steps": 100}, 1, 2, None, 8),  # for isolation
        ({"env": Corridor, "steps": 100}, 1, 2, 1, 0),
    ],
)
def test_workers_start_only_when_they_pay(overrides, learner_count, job_count, max_workers, expected):
    plan = create_plan(overrides | {"seeds": learner_count})
    assert count_workers([Job(plan, {0: plan.settings})] * job_count, job_count, max_workers) == expected


@pytest.mark.parametrize(("threads", "expected"), [(None, 1), (3, 3)])
def test_concurrent_jobs_share_the_cores(threads, expected, monkeypatch):
    def report_threads(plan, *arguments):
        raise qtorch.UsageError(plan.settings.threads)

    monkeypatch.setattr("qtorch.sweeps.jobs.Trainer", report_threads)
    plan = create_plan({"threads": threads} if threads else {})
    payload = serialize_job(Job(plan, {0: plan.settings}))
    assert run_serialized_job(None, payload)[0].failures == [str(expected)]


def test_progress_rises_to_one_within_a_single_job():
    fractions = []
    qtorch.sweep({"gamma": [0.5, 0.9]}, env="grid", steps=5000, progress=fractions.append)
    assert fractions == sorted(fractions) and fractions[0] < 0.1 and fractions[-1] == 1
