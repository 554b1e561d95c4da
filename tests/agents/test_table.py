import numpy as np
import pytest
import torch
from builders import RecordingObserver, make_agent, make_column, make_transition, train
from hypothesis import given
from hypothesis import strategies as st

import qtorch
from qtorch.training.plan import create_plan

GREEDY = make_column(0)


def test_first_update_matches_the_formula():
    agent = make_agent()
    agent.learn(make_transition(0, 1, 10, 1), make_column(0.1), GREEDY)
    assert agent.weights()["q"].flatten().tolist() == pytest.approx([0, 1, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("rule", ["q", "sarsa", "expected-sarsa"])
def test_one_learner_on_one_environment_is_the_textbook_loop(rule):
    observer = RecordingObserver()
    run = train(
        env="grid", env_args={"slip": 0.2}, rule=rule, steps=1500, num_envs=1, alpha=0.3, gamma=0.9,
        epsilon_start=0.3, epsilon_end=0.3, max_episode_steps=10**6, observers=[observer],
    )  # fmt: skip
    q = np.zeros((16, 4))
    steps = [[x.item() for x in step[:5]] for step in observer.transitions]
    for (s, a, r, next_state, terminated), after in zip(steps, [*steps[1:], [0, 0]], strict=True):
        row = q[next_state]
        value = {"q": row.max(), "sarsa": row[after[1]], "expected-sarsa": 0.7 * row.max() + 0.3 * row.mean()}
        q[s, a] += 0.3 * (r + (0 if terminated else 0.9 * value[rule]) - q[s, a])
    learned = run.policy().q_table().numpy()
    if rule == "sarsa":  # the action after the very last step was never observed
        q[s, a] = learned[s, a]
    assert np.abs(q).max() > 5
    np.testing.assert_allclose(learned, q, atol=1e-4)


@pytest.mark.parametrize("states", [2, 100_000], ids=["small table", "large table"])
@pytest.mark.parametrize("alpha", [1e-9, 0.001, 0.5, 1.0])
def test_1024_colliding_samples_all_count_and_never_overshoot(states, alpha):
    agent = make_agent(states, num_envs=1024)
    rewards = [0.0] * 1023 + [10240.0]
    agent.learn(make_transition(1, 0, rewards, 0, terminated=True), make_column(alpha), GREEDY)
    assert agent.weights()["q"][0, 1, 0].item() == pytest.approx(
        10 * -np.expm1(1024 * np.log1p(-alpha * (1 - 1e-16))), 1e-5
    )
    assert agent.weights()["q"].max() <= 10
    assert agent.weights()["q"].count_nonzero() == 1


@given(st.integers(0, 10**6), st.sampled_from([3, 5000]), st.sampled_from([1, 7, 64]))
def test_a_batch_moves_each_cell_toward_the_mean_of_its_targets(seed, states, count):
    random = np.random.default_rng(seed)
    agent, alphas, gammas = make_agent(states, gammas=(0.9, 0.5), num_envs=count), (0.25, 0.75), (0.9, 0.5)
    old = agent.weights()["q"].copy_(torch.from_numpy(random.normal(size=(2, states, 2)))).numpy().copy()
    s, a, next_state, ends = random.integers([[[3]], [[2]], [[3]], [[2]]], size=(4, 2, count))
    reward = random.normal(size=(2, count))
    agent.learn(make_transition(s, a, reward, next_state, ends.astype(bool)), make_column(*alphas), GREEDY)
    expected = old.copy()
    for learner, state, action in np.ndindex(2, 3, 2):
        hits = (s[learner] == state) & (a[learner] == action)
        if hits.any():
            targets = reward[learner] + gammas[learner] * old[learner, next_state[learner]].max(1) * (
                1 - ends[learner]
            )
            step = 1 - (1 - alphas[learner]) ** hits.sum()
            expected[learner, state, action] += step * (targets[hits].mean() - old[learner, state, action])
    np.testing.assert_allclose(agent.weights()["q"], expected, atol=1e-5)


def test_a_time_limit_bootstraps_and_a_terminal_step_does_not():
    agent = make_agent(initial_q=10.0, num_envs=2)
    agent.learn(make_transition([0, 1], 0, 0, 2, terminated=[False, True], done=True), make_column(1), GREEDY)
    assert agent.weights()["q"][0, :2, 0].tolist() == [9, 0]


def test_the_target_looks_only_at_allowed_actions():
    agent = make_agent()
    agent.weights()["q"][0, 1] = torch.tensor([-2.0, 0.0])
    agent.learn(make_transition(0, 0, 0, 1, mask=[True, False]), make_column(1), GREEDY)
    assert agent.weights()["q"][0, 0, 0].item() == pytest.approx(-1.8)


def test_double_q_values_its_own_choice_with_the_other_estimate():
    outcomes = set()
    for seed in range(12):
        agent = make_agent(2, rule="double", seed=seed, gammas=(0.5,))
        agent.weights()["q"][0, 1], agent.weights()["q"][0, 3] = (
            torch.tensor([8.0, 2.0]),
            torch.tensor([4.0, 6.0]),
        )
        agent.learn(make_transition(0, 0, 0, 1), make_column(1), GREEDY)
        outcomes.add(tuple(agent.weights()["q"][0, [0, 2], 0].tolist()))
    assert outcomes == {(2, 0), (0, 1)}


def test_a_terminal_step_does_not_reset_the_models_mask():
    agent = make_agent(2, agent="model", num_envs=2, plan_every=1, sweeps=2, gammas=(1.0,), masked=True)
    agent.learn(make_transition([0, 1], 0, -1, 1, [False, True], mask=[True, False]), make_column(1), GREEDY)
    assert agent.weights()["q"][0, :, 0].tolist() == [-2, -1]


def test_the_model_sweeps_over_what_it_counted():
    agent = make_agent(3, agent="model", num_envs=5, plan_every=1, sweeps=3)
    step = make_transition(
        [0, 0, 0, 0, 1], 0, [0, 0, 0, 4, 10], [1, 1, 1, 2, 2], [False, False, False, True, True]
    )
    for _ in range(3):
        agent.learn(step, make_column(1), GREEDY)
    assert agent.weights()["q"][0, :, 0].tolist() == pytest.approx([0.75 * 9 + 0.25 * 4, 10, 0])
    assert len(agent.model.keys) == 3


@pytest.mark.parametrize("rule", ["q", "sarsa"])
def test_traces_match_the_textbook_loop_with_a_full_eligibility_table(rule):
    observer = RecordingObserver()
    run = train(
        env="grid", rule=rule, trace_decay=0.5, steps=600, num_envs=1, alpha=0.3, gamma=0.9,
        epsilon_start=0.4, epsilon_end=0.4, max_episode_steps=10**6, observers=[observer],
    )  # fmt: skip
    q, eligibility = np.zeros((2, 16, 4), np.float32)
    steps = [[x.item() for x in step[:5]] for step in observer.transitions]
    last_end = max(index for index, step in enumerate(steps) if step[4])
    for (s, a, r, next_state, terminated), after in zip(
        steps[: last_end + 1], [*steps[1:], [0, 0]], strict=False
    ):
        eligibility *= 0.9 * 0.5 * (rule == "sarsa" or q[s, a] == q[s].max())
        eligibility[s, a] = 1
        next_value = q[next_state, after[1]] if rule == "sarsa" else q[next_state].max()
        q += 0.3 * (r + 0.9 * next_value * (not terminated) - q[s, a]) * eligibility
        eligibility *= not terminated
    unchanged_since = sorted(set(range(16)) - {step[0] for step in steps[last_end + 1 :]})
    assert np.abs(q[unchanged_since]).max() > 5
    np.testing.assert_allclose(run.policy().q_table()[unchanged_since], q[unchanged_since], atol=1e-3)


def test_zero_trace_decay_and_planning_steps_give_the_plain_rule():
    plain, explicit = (train(steps=5000, **extra) for extra in ({}, {"trace_decay": 0, "planning_steps": 0}))
    assert torch.equal(plain.policy().q_table(), explicit.policy().q_table())


def test_dyna_plans_with_the_observed_frequencies_of_outcomes():
    """A model that kept only the latest outcome would converge to 0, not to the mean of 1."""
    agent = make_agent(1, 1, planning_steps=200, steps=10)
    for reward in (4, 0, 0, 0):
        agent.learn(make_transition(0, 0, reward, 0, terminated=True), make_column(0.02), GREEDY)
    assert agent.weights()["q"].item() == pytest.approx(1, abs=0.06)


def test_model_never_prefers_an_untried_action():
    agent = make_agent(1, 3, agent="model", exploration="count", plan_every=1)
    agent.learn(make_transition(0, 2, -5, 0, terminated=True), make_column(1), GREEDY)
    assert agent.weights()["q"].argmax() == 2 and agent.weights()["q"].max() == -5


def test_model_counts_the_transitions_after_the_last_planning_round():
    run = train(agent="model", steps=1003, num_envs=1, plan_every=100)
    assert run._trainer.collector.agent.model.counts.sum() == 1003


def test_model_with_epsilon_1_acts_uniformly():
    observer = RecordingObserver()
    train(agent="model", env="grid", epsilon_end=1, steps=8000, num_envs=40, observers=[observer])
    actions = torch.cat([step.action[0] for step in observer.transitions[100:]])
    assert (actions.bincount() / len(actions)).tolist() == pytest.approx([0.25] * 4, abs=0.03)


def create_machine_replacement(scale=1.0):
    """Wear 0 to 9 costs its square; action 1 replaces the machine for 60. No episode terminates."""
    wear, action, outcome = np.indices((10, 2, 2))
    reward = -scale * (100 + np.where(action, 60, wear**2))
    return qtorch.FiniteMDP(np.where(action, 0, (wear + outcome).clip(max=9)), 0.5, reward)


@pytest.mark.parametrize("agent", ["table", "model"])
def test_defaults_solve_a_cost_problem_at_any_reward_scale(agent):
    runs = [
        train(agent=agent, env=create_machine_replacement(scale), steps=30_000, max_episode_steps=100)
        for scale in (1, 2.0**-20, 2.0**20)
    ]
    assert runs[0].result["exact_return"] == pytest.approx(runs[0].result["optimal_return"], rel=0.002)
    values = [run.policy().q_table() for run in runs]
    assert torch.equal(values[0], values[1] * 2**20) and torch.equal(values[0], values[2] / 2**20)


def test_centering_removes_the_shared_error_of_a_continuing_task():
    mdp = create_machine_replacement()
    expected = qtorch.solve(mdp)["q"][:5].float()
    centered, plain = (
        train(env=mdp, steps=7000, max_episode_steps=100, centering=centering).policy().q_table()[:5]
        for centering in (True, False)
    )
    assert (centered / expected - 1).abs().max() < 0.01 < 0.1 < (plain / expected - 1).abs().max()


def test_an_adaptive_step_size_stays_finite_when_the_error_averages_underflow():
    agent = make_agent(alpha_visits=200.0)
    state = agent.state_dict()
    state["mean_errors"].fill_(1e-45)  # while the mean of the absolute errors has rounded to 0
    agent.learn(make_transition(0, 0, 3, 1), make_column(0.1), GREEDY)
    assert agent.weights()["q"][0, 0, 0].item() == 3


def test_the_eager_backend_takes_few_vector_steps_by_default():
    long, short = (create_plan({"backend": "eager", "steps": steps}).settings for steps in (10**6, 500))
    assert (long.num_envs, long.evals, short.num_envs, short.evals) == (400, 12, 1, 2)
