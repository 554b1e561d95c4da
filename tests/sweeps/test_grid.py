import pytest

from qtorch import UsageError
from qtorch.sweeps.grid import Range, create_configurations, parse_axes, partition_jobs


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("alpha=0.1, 0.5", {"alpha": [0.1, 0.5]}),
        ("hidden=(8,8),4", {"hidden": [(8, 8), (4,)]}),
        ("wrapper=(),a:B,(a:B(x=1,y=2),c:D)", {"wrappers": [(), ("a:B",), ("a:B(x=1,y=2)", "c:D")]}),
        ("env.mode=a=1,b=2", {"env.mode": ["a=1", "b=2"]}),
        ("env=runs/size=4.txt,grid", {"env": ["runs/size=4.txt", "grid"]}),
        ("env-arg=is_slippery=true,false", {"env.is_slippery": [True, False]}),
        ("agent.step-size=1,2", {"agent.step_size": [1, 2]}),
        ("agent-arg=width=1,2", {"agent.width": [1, 2]}),
        ("env.name='a,b',it's,that's", {"env.name": ["a,b", "it's", "that's"]}),
    ],
)
def test_vary_flag_is_split_into_a_key_and_values(flag, expected):
    assert parse_axes(flag) == expected


@pytest.mark.parametrize("vary", ["alpha", "=1,2", "alpha=", "alpha=0.1,0.1", "alpah=1", 3, {"alpha": 1}])
def test_malformed_vary_is_refused(vary):
    with pytest.raises(UsageError, match="vary"):
        parse_axes(vary)


def test_range_has_two_numbers_in_order():
    axes = parse_axes(["alpha=1e-4..1e-2", "batch-size=16..256", "env.x=-1.5..2"], allows_ranges=True)
    assert list(axes.values()) == [[Range(1e-4, 1e-2)], [Range(16, 256)], [Range(-1.5, 2)]]
    for flag in ("alpha=0.5..0.1", "alpha=0.5..7", "hidden=8..64", "env.x=1...2..3"):
        with pytest.raises(UsageError, match="must be"):
            parse_axes(flag, allows_ranges=True)


def test_only_configurations_that_differ_in_per_learner_settings_share_a_job():
    axes = parse_axes(["alpha=0.1,0.5", "gamma=0.9,0.99", "rule=q,sarsa", "is_slippery=true,false"])
    jobs = partition_jobs(create_configurations({"steps": 2000, "num_envs": 10, "seeds": 3}, axes))
    assert [[shard.seeds for shard in job.shards.values()] for job in jobs] == [[3] * 4] * 4


def test_large_configurations_are_split_into_equal_jobs_with_distinct_seeds():
    jobs = partition_jobs(create_configurations({"seeds": 20, "agent": "mlp"}, parse_axes("alpha=0.1,0.01")))
    assert [sum(shard.seeds for shard in job.shards.values()) for job in jobs] == [8] * 5
    assert len({job.shards[min(job.shards)].seed for job in jobs}) == 5
