"""`--init` and `--demonstrations`."""

import shutil
import signal
from pathlib import Path

import gymnasium
import pandas
import pytest
import torch
from builders import ConstantAgent, Corridor, train

import qtorch
from qtorch.storage.checkpoint import Checkpoint
from qtorch.training.warm_start import estimate_reward_scale

LAKE = {"env_args": {"is_slippery": False}, "evals": 1}
FORWARD = {
    "state": [10, 11, 12, 13],
    "action": ["forward"] * 4,
    "reward": [0, 0, 0, 1],
    "next_state": [11, 12, 13, 14],
    "terminated": [0, 0, 0, 1],
}
CORRIDOR = {"env": Corridor, "action_names": "back,wait,forward", "max_episode_steps": 9, "final_episodes": 1}


class InitialPolicies(qtorch.Observer):
    """The step size is still 0 at the first snapshot."""

    policies = None

    def on_snapshot(self, snapshot):
        self.policies = self.policies or list(
            map(snapshot.policy, range(len(snapshot.metrics["learning/alpha"])))
        )


@pytest.mark.parametrize(
    ("old", "new"),
    [({"agent": "model"}, {"agent": "table", "rule": "double"}), ({"rule": "double"}, {"agent": "model"})],
)
def test_each_learner_starts_from_a_source_learners_values(old, new):
    source, observer = qtorch.train(steps=20_000, seeds=2, **LAKE, **old), InitialPolicies()
    files = {path: path.read_bytes() for path in source.path.iterdir()}
    run = train(init=source, steps=2000, seeds=3, evals=1, observers=[observer], **new)
    for policy, learner in zip(observer.policies, (0, 1, 0), strict=True):
        assert torch.equal(policy.q_table(), source.policy(learner).q_table())
    assert run.settings.env_args == {"is_slippery": False} and run.result["initial_return"] == 1
    assert files == {path: path.read_bytes() for path in source.path.iterdir()}


def test_a_table_reads_a_source_with_other_bins():
    source, observer = qtorch.train(env="MountainCar-v0", bins=4, steps=5000, evals=1), InitialPolicies()
    train(init=source, bins=8, steps=1000, evals=1, observers=[observer])
    for observation in ([-0.5, 0.001], [-0.6, -0.01], [-0.2, 0.02]):
        expected = source.policy().q_values(observation)
        assert expected.any() and torch.equal(observer.policies[0].q_values(observation), expected)


def test_a_logs_policy_starts_a_table_in_the_environments_indices():
    observer = InitialPolicies()
    run = train(init=qtorch.train(data=FORWARD), steps=1000, observers=[observer], **CORRIDOR)
    assert observer.policies[0].q_table()[:4, 2].tolist() == pytest.approx([0.99**3, 0.99**2, 0.99, 1])
    assert run.result["initial_return"] == run.result["greedy_return"] == 1


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ((-100, 1000), 100),
        ((-1, -1), 1),
        ((-0.01, 10), 1),
        ((-2, 30), 1),
        ((0, 0), 1),
        ((-0.01, -0.01), 0.01),
    ],
)
def test_the_unit_of_reward_changes_only_on_evidence(rewards, expected):
    factor = estimate_reward_scale(torch.tensor(rewards)[:, None].float(), torch.tensor([[-1.0], [10]]))
    assert factor.item() == pytest.approx(expected)


@pytest.mark.parametrize("agent", ["table", "mlp"])
@pytest.mark.parametrize("progress", [0.01, 0.5])
def test_a_run_in_another_unit_resumes_without_its_source_to_the_same_bits(agent, progress):
    class Interrupt(qtorch.Observer):
        is_done = False

        def on_snapshot(self, snapshot):
            if snapshot.progress >= progress and not self.is_done:
                self.is_done = True
                signal.raise_signal(signal.SIGINT)

    def create_chain(unit):
        return qtorch.FiniteMDP(
            [[[1], [1]]] * 2, 1, [[[0], [0]], [[unit], [2 * unit]]], [[[0], [0]], [[1], [1]]]
        )

    settings = {"agent": agent, "steps": 2000, "num_envs": 10, "evals": 1} | (
        {"batch_size": 32} if agent == "mlp" else {}
    )
    source = qtorch.train(env=create_chain(1), out="source", **settings)
    uninterrupted = qtorch.train(init=source, env=create_chain(0.001), **settings)
    assert uninterrupted.policy().q_table()[0].max() == pytest.approx(0.99 * 0.002, rel=0.05)
    with pytest.raises(KeyboardInterrupt):
        qtorch.train(init=source, env=create_chain(0.001), out="run", observers=[Interrupt()], **settings)
    shutil.rmtree("source")
    first, second = (Checkpoint(run).read_tensors() for run in (uninterrupted, qtorch.train(resume="run")))
    for name in first.keys() - {"run.clocks"}:
        assert first[name].numpy().tobytes() == second[name].numpy().tobytes(), name


def test_a_custom_agent_is_named_again_and_gets_the_weights():
    source = qtorch.train(agent=ConstantAgent, steps=10)
    with pytest.raises(qtorch.UsageError, match="give --agent again"):
        train(init=source)

    class ZeroAgent(ConstantAgent):
        def __init__(self, setup):
            self.q = torch.zeros(setup.learners, 1, setup.actions)

    assert train(init=source, agent=ZeroAgent, steps=10).policy().q_values(0).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Taxi-v4"}, r"4 actions and 1 observed values \(0 to 15\).*6 actions.*\(0 to 499\)"),
        ({"agent": "mlp"}, r"weights q \[16, 4\].*network \[.*'agent': 'table'"),
        ({"init": "missing"}, "missing does not exist"),
        ({"demonstrations": FORWARD}, "no action 'forward'"),
        ({"demonstrations": FORWARD | {"action": [0] * 4, "state": [10, 11, 12, 16]}}, r"the state \[16"),
    ],
)
def test_what_does_not_fit_is_refused(settings, message):
    with pytest.raises(qtorch.UsageError, match=message):
        qtorch.train(**{"init": qtorch.train(steps=10, out="source")} | settings)
    assert [path.name for path in Path().iterdir()] == ["source"]


@pytest.mark.parametrize("agent", ["table", "model"])
def test_a_short_run_keeps_the_policy_of_a_noisy_environment(agent):
    source = qtorch.train(agent=agent, evals=1)
    run = train(init=source, steps=4000, seeds=10, evals=1)
    assert run.scores.median() == pytest.approx(0.74016, abs=1e-4) and run.scores.mean() > 0.7


def test_a_small_change_of_every_pair_overrides_the_source():
    run = train(init=qtorch.train(agent="model", evals=1), gamma=0.9, steps=100_000, seeds=3, evals=1)
    assert run.scores.median() == pytest.approx(run.result["optimal_return"], abs=0.01)


@pytest.mark.parametrize("agent", ["table", "model"])
def test_a_short_run_finds_the_way_around_a_moved_wall(agent):
    Path("old.txt").write_text("S . . .\n# # # .\n. . . .\n. . . G")
    Path("new.txt").write_text("S . . .\n# . # #\n. . . .\n. . . G")
    run = train(
        init=qtorch.train(agent=agent, env="old.txt", steps=20_000), env="new.txt", steps=1000, seeds=4
    )
    assert run.result["initial_return"] < 0 and run.scores.tolist() == pytest.approx([9.5] * 4)


@pytest.mark.parametrize("agent", ["model", "table", "mlp"])
def test_new_rows_change_only_what_they_contradict(agent):
    """The new log lacks the states 10 and 11 and the action `wait`, and its goal pays 2."""
    old = [(10, "wait", 0, 10, 0), *zip(*FORWARD.values(), strict=True)]
    new = [(12, "forward", 0, 13, 0), (13, "forward", 2, 14, 1), (20, "jump", 3, 14, 1)] * 5
    old, new = (pandas.DataFrame(rows, columns=list(FORWARD)) for rows in (old, new))
    settings = {"agent": agent} | ({} if agent == "model" else {"steps": 300})
    policy = train(init=qtorch.train(data=old), data=new, **settings).policy()
    assert [policy(state) for state in (10, 11, 12, 13, 20)] == ["forward"] * 4 + ["jump"]
    values = [policy.q_values(state).max() for state in (10, 12, 13, 20)]
    assert agent == "mlp" or values == pytest.approx([0.99**3, 0.99 * 2, 2, 3], rel=0.02)


def test_a_few_rows_keep_the_policy_of_an_environments_run():
    env, rows = gymnasium.make("FrozenLake-v1"), []
    env.action_space.seed(0)
    for episode in range(30):
        state, terminated = env.reset(seed=episode)[0], False
        while not terminated:
            next_state, reward, terminated, *_ = env.step(action := env.action_space.sample())
            rows.append((episode, state, action, reward, terminated))
            state = next_state
    log = pandas.DataFrame(rows, columns=["episode", "state", "action", "reward", "terminated"])
    runs = [train(init=init, data=log, env="FrozenLake-v1") for init in (None, qtorch.train(agent="model"))]
    assert runs[0].scores < 0.3 and runs[1].scores > 0.7
    assert runs[0].result["logged_pairs"] == runs[1].result["logged_pairs"]


def test_a_table_learns_a_demonstrated_episode_before_its_first_step():
    observer = InitialPolicies()
    train(demonstrations=FORWARD, alpha=1, steps=100, num_envs=1, observers=[observer], **CORRIDOR)
    assert observer.policies[0].q_table()[:4, 2].tolist() == pytest.approx([0.99**3, 0.99**2, 0.99, 1])


def test_a_logs_network_keeps_its_values_when_the_environment_orders_the_actions_differently():
    states, observer = (
        torch.rand(30, 2, generator=torch.Generator().manual_seed(0)).numpy(),
        InitialPolicies(),
    )
    log = {"state": states, "action": ["a", "b", "c"] * 10, "reward": [0, 1, 2] * 10}
    source = qtorch.train(data=log, steps=20, hidden=8, loss="quantile", quantiles=2)
    settings = {
        "steps": 200,
        "final_episodes": 1,
        "evals": 1,
        "max_episode_steps": 9,
        "observers": [observer],
    }
    train(init=source, env="MountainCar-v0", action_names="b,c,a", **settings)
    expected = source.policy().q_values(states[0])[[1, 2, 0]]
    assert observer.policies[0].q_values(states[0]).tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    continued = train(init=source, data=log, steps=1, alpha=1e-9).policy().q_values(states[0])
    assert continued.tolist() == pytest.approx(source.policy().q_values(states[0]).tolist(), abs=1e-4)
    renamed = train(init=source, data=log | {"action": ["d", "b", "c"] * 10}, steps=1, alpha=1e-9)
    expected = [*continued.tolist(), continued.mean().item()]  # a, b, c, and the new action d
    assert renamed.policy().q_values(states[0]).tolist() == pytest.approx(expected, abs=1e-4)


def test_a_logs_network_learns_an_action_that_the_log_lacks():
    class Bandit(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return [0.5], {}

        def step(self, action):
            return [0.5], [1.0, 3.0, 2.0][action], True, False, {}

    log = {"state": torch.linspace(0, 1, 100).numpy(), "action": [0, 2] * 50, "reward": [1, 2] * 50}
    run = train(init=qtorch.train(data=log, steps=100, pessimism=1), env=Bandit, steps=600)
    assert (run.result["initial_return"], run.result["greedy_return"]) == (2, 3)


def test_demonstrations_work_with_count_exploration_and_refuse_memory():
    settings = CORRIDOR | {"agent": "mlp", "demonstrations": pandas.DataFrame(FORWARD), "steps": 600}
    assert train(exploration="count", evals=1, gamma=0.7, **settings).scores.item() == 1
    with pytest.raises(qtorch.UsageError, match="--memory"):
        train(memory=True, **settings)


def test_the_command_for_a_custom_environment_keeps_its_settings():
    Path("problem.py").write_text("from builders import Corridor\n")
    qtorch.train(env="problem.py:Corridor", env_args={"after": 7}, max_episode_steps=9, steps=200, out="old")
    with pytest.raises(qtorch.UsageError) as error:
        train(init="old")
    for flag in ("--init old", "problem.py:Corridor", "--env-arg after=7", "--max-episode-steps 9"):
        assert flag in str(error.value)


def test_a_sweep_that_inherits_its_environment_resumes():
    qtorch.train(out="old", steps=2000, **LAKE)
    first = qtorch.sweep({"gamma": [0.8, 0.9]}, init="old", steps=500, jobs=1, out="s")
    assert qtorch.sweep(resume="s").outcomes[0].mean == first.outcomes[0].mean


def test_a_rare_reward_does_not_change_the_unit_of_the_same_environment():
    """Only the source, which explores, reaches the goal's 1,000; the coin pays 1 in both runs."""
    problem = {"env": "grid", "env_args": {"map": "A = 1\nB = 1000\nAS......B", "step_reward": 0}, "evals": 1}
    source = qtorch.train(out="old", gamma=0.2, steps=20_000, **problem)
    run = train(init="old", steps=400, epsilon_start=0, epsilon_end=0, exploration="epsilon-greedy", evals=1)
    assert source.policy().q_table().max() == pytest.approx(1000, rel=0.01)
    assert run.policy().q_table().max() == pytest.approx(1000, rel=0.01)
