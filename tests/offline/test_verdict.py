"""The comparison of a learned policy with the logged behavior."""

import numpy as np
import pytest
import torch
from builders import train

from qtorch.offline.episodes import Sample
from qtorch.offline.evaluation import evaluate_policy
from qtorch.reporting.offline_summary import format_offline_summary


def make_episodes(lengths, **columns):
    """Keep the first `lengths` steps of each episode. Each column broadcasts to [episodes, steps]."""
    is_logged = np.arange(max(lengths)) < np.array(lengths)[:, None]
    columns["episode"] = np.arange(len(lengths))[:, None]
    return {name: np.broadcast_to(x, is_logged.shape)[is_logged] for name, x in columns.items()}


def make_bandit_log(actions, rewards, states=0):
    return {"state": np.broadcast_to(states, len(actions)), "action": actions, "reward": rewards}


def contains(interval, value):
    return interval[0] <= value <= interval[1]


@pytest.mark.parametrize("is_dense", [False, True])
def test_influences_are_the_derivatives_of_the_value_by_the_row_weights(is_dense):
    """Three steps, whose states show the step, so that each row's own values are the exact ones."""
    generator = torch.Generator().manual_seed(0)
    steps = torch.arange(3000) % 3
    states = 2 * steps + torch.randint(2, (3000,), generator=generator)
    rewards = torch.randn(3000, generator=generator).double() + states**2
    is_match = torch.rand(3000, generator=generator) < 0.5
    features = (
        (torch.eye(6)[states] + torch.eye(6)[0] * (states > 0)[:, None]).double() if is_dense else states
    )
    discounts, starts = (steps < 2).double(), (steps == 0).double() / 1000

    def evaluate(weights):
        rows, no_propensities = torch.arange(3000), torch.full((3000,), torch.nan)
        sample = Sample(
            rows, rows // 3, steps, rewards, discounts, no_propensities, weights, starts, weights, weights
        )
        return evaluate_policy(sample, 3, torch.stack([features, features.roll(-1, 0)]), is_match)

    weights, direction = (
        torch.ones(3000).double(),
        torch.randn(3000, generator=generator).double() * (steps > 0),
    )
    change = evaluate(weights + 1e-4 * direction).values.sum() - evaluate(weights).values.sum()
    assert change.item() / 1e-4 == pytest.approx((evaluate(weights).influences @ direction).item(), rel=0.02)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_a_clear_gain_is_better_at_any_reward_scale(scale):
    generator = np.random.default_rng(0)
    actions = generator.integers(2, size=1000)
    rewards = scale * generator.normal(actions)
    result = train(data=make_bandit_log(actions, rewards)).result
    assert result["verdict"] == "better"
    assert result["behavior_value"] == pytest.approx(rewards.mean(), rel=1e-9, abs=0)
    assert result["improvement"] == pytest.approx(result["estimated_value"] - rewards.mean(), rel=1e-9, abs=0)
    assert contains(result["improvement_interval"], scale / 2)
    assert result["improvement_rows"] == pytest.approx(actions.sum(), rel=0.02)
    assert "better: " in format_offline_summary(result)[-2]


def test_a_policy_that_ignores_the_future_is_worse():
    generator = np.random.default_rng(0)
    takes = generator.integers(2, size=400)
    states, rewards = np.stack([0 * takes, 1 + takes], 1), np.stack([takes, -5 * takes], 1)
    log = make_episodes(
        [2] * 400, state=states, action=takes[:, None], reward=rewards, terminated=[False, True]
    )
    result = train(data=log, gamma=0.1).result
    assert (result["verdict"], result["estimated_value"]) == ("worse", pytest.approx(-4))
    assert "below-behavior" in result["diagnosis"]


def test_censored_episodes_do_not_make_a_policy_look_better():
    generator = np.random.default_rng(0)
    states, actions = generator.integers(2, size=(2, 2000, 20))
    lifetimes = generator.geometric(0.1, 2000)
    lengths, terminated = (
        np.minimum(lifetimes, generator.integers(1, 21, 2000)),
        np.arange(1, 21) == lifetimes[:, None],
    )
    result = train(
        data=make_episodes(lengths, state=states, action=actions, reward=1, terminated=terminated)
    ).result
    horizon = int(result["estimate_of"].split()[-2])
    expected = (1 - 0.9**horizon) / 0.1
    assert result["verdict"] == "unclear"
    assert (result["logged_return"], result["behavior_value"]) == pytest.approx(
        (expected, expected), rel=0.03
    )
    assert contains(result["estimated_interval"], expected)


def test_a_time_limit_that_is_logged_as_termination_is_not_a_risk():
    """Action 1 gains 0.2 in each step. As a random end, the time limit would hide that in noise."""
    generator = np.random.default_rng(0)
    states, actions = generator.integers([[[8]], [[2]]], size=(2, 100, 10))
    rewards, is_last = 0.2 * actions - 50, np.arange(10) == 9
    run = train(
        data=make_episodes([10] * 100, state=states, action=actions, reward=rewards, terminated=is_last)
    )
    assert list(map(run.policy(), range(8))) == [1] * 8
    # Each of 16 pairs of a half and a state lacks action 1 in the last step with probability 4%. That costs
    # 0.2 / 16, and occurs over three times in under 1% of the logs.
    assert run.result["verdict"] == "better"
    assert run.result["estimated_value"] == pytest.approx(-498, abs=3 * 0.2 / 16)


def test_a_continuous_state_that_shows_the_time_loses_no_final_reward():
    """Every episode earns 1 in its last step, so that is the value of every policy."""
    generator, is_last = np.random.default_rng(0), np.arange(30) == 29
    states = {"state_x": generator.normal(size=(40, 30)), "state_time": np.arange(30) / 30}
    actions = generator.integers(2, size=(40, 30))
    log = make_episodes([30] * 40, **states, action=actions, reward=1.0 * is_last, terminated=is_last)
    result = train(data=log, steps=5, pessimism=1, backend="eager").result
    assert (result["estimated_value"], result["behavior_value"]) == pytest.approx((1, 1), abs=0.01)


def test_the_horizon_is_a_given_step_limit_even_if_no_logged_episode_reaches_it():
    lengths = np.tile([1, 1, 1, 1, 2, 2, 3, 4], 4)
    stops = np.arange(1, 5) == lengths[:, None]
    log = make_episodes(lengths, state=0, action=stops, reward=1, terminated=stops)
    assert train(data=log, max_episode_steps=30).result["estimated_value"] == pytest.approx(30)


def test_a_return_that_the_estimator_cannot_reproduce_gives_no_verdict():
    """Only steps after the second pay, which the state does not show, and most episodes are cut off there."""
    generator = np.random.default_rng(0)
    lengths, actions = np.tile([10, 2, 2], 300), generator.integers(2, size=(900, 10))
    rewards = 0.1 * actions + np.where(np.arange(10) < 2, 0, 5)
    log = make_episodes(lengths, state=0, action=actions, reward=rewards, terminated=False)
    result = train(data=log).result
    assert result["verdict"] == "unclear"
    assert "does not reproduce the logged return" in result["verdict_reason"]


def test_a_gain_on_few_rows_allows_for_a_loss_that_they_do_not_show():
    """Action 1 could lose 100 once in 50 rows: 30 rows then have no loss with probability 0.98^30 = 55%."""
    actions = np.arange(3000) % 100 == 0
    result = train(data=make_bandit_log(actions, np.random.default_rng(0).normal(actions, 0.1))).result
    assert (result["verdict"], result["improvement_rows"]) == ("unclear", pytest.approx(30, abs=3))
    assert "too few" in result["verdict_reason"]
    for interval in (result["estimated_interval"], result["improvement_interval"]):
        assert contains(interval, 0.98 - 0.02 * 100) and contains(interval, 1)


def test_a_route_that_one_half_lacks_does_not_lower_a_deterministic_estimate():
    """Five steps cost 1 each, unless action 1 skips them. Only one episode does so."""
    lengths = np.append(1, [5] * 399)
    is_last, skips = np.arange(1, 6) == lengths[:, None], lengths[:, None] == 1
    log = make_episodes(lengths, state=np.arange(5), action=skips, reward=-1, terminated=is_last)
    result = train(data=log, pessimism=0).result
    assert -1.5 < result["estimated_value"] <= -1  # each half scores a policy that returns about -5
    assert result["verdict"] == "unclear" and contains(result["estimated_interval"], -5)
    assert "estimated from all rows" in "".join(format_offline_summary(result))


def test_a_loss_that_a_rare_action_has_escaped_by_chance_is_allowed_for():
    """Both actions lose 100 once in 100 rows, and the 70 rows of action 1 have no loss."""
    rows = np.arange(7000)
    rewards = np.random.default_rng(0).normal(-100.0 * (rows % 100 == 1), 0.1)
    result = train(data=make_bandit_log(rows % 100 == 0, rewards), pessimism=0).result
    assert result["improvement"] == pytest.approx(1, abs=0.1)
    assert contains(result["improvement_interval"], 0)


@pytest.mark.parametrize("is_binary", [False, True])
def test_copies_of_rows_are_not_evidence(is_binary):
    generator = np.random.default_rng(0)
    states, actions = generator.integers(5, size=(2, 400))
    rewards = generator.integers(2, size=400) if is_binary else generator.normal(size=400)
    rows = generator.permutation(np.repeat(np.arange(400), 4 if is_binary else generator.integers(1, 8, 400)))
    original = train(data=make_bandit_log(actions, rewards, states)).result
    copied = train(data=make_bandit_log(actions[rows], rewards[rows], states[rows])).result
    assert (original["copied_rows"], copied["copied_rows"]) == (0, len(rows) - 400)
    assert copied["verdict"] == "unclear"
    assert np.ptp(copied["improvement_interval"]) > 0.7 * np.ptp(original["improvement_interval"])


def test_copies_of_long_episodes_are_found_without_measurements():
    states, actions = np.random.default_rng(0).integers(3, size=(2, 40, 15))[:, np.arange(50) % 40]
    log = make_episodes([15] * 50, state=states, action=actions, reward=states, terminated=False)
    assert train(data=log).result["copied_rows"] == 10 * 15


def test_propensities_remove_a_confounder_that_the_state_omits():
    generator = np.random.default_rng(0)
    probabilities = generator.choice([0.2, 0.8], 4000)
    actions = generator.binomial(1, probabilities)
    log = make_bandit_log(actions, generator.normal(2 * probabilities))
    assert train(data=log).result["verdict"] == "better"
    result = train(data=log | {"propensity": np.where(actions, probabilities, 1 - probabilities)}).result
    assert (result["verdict"], result["improvement"]) == ("unclear", pytest.approx(0, abs=0.08))


def test_the_policy_is_scored_with_the_allowed_actions_only():
    generator = np.random.default_rng(0)
    is_available = generator.random(2000) < 0.25
    is_premium = is_available & (generator.random(2000) < 0.5)
    log = make_bandit_log(np.where(is_premium, "premium", "basic"), 1.0 * is_premium)
    allowed = np.where(is_available, "[basic, premium]", "[basic]")
    result = train(data=log | {"allowed_actions": allowed}).result
    assert result["estimated_value"] == pytest.approx(is_available.mean())


def test_intervals_stay_within_the_possible_returns():
    result = train(data=make_bandit_log(np.arange(120) % 3, 1.0 * (np.arange(120) % 60 == 0))).result
    assert result["estimated_interval"][0] == result["behavior_interval"][0] == 0


def test_an_interval_counts_the_costs_on_the_way_to_the_best_reward():
    wins = np.random.default_rng(0).integers(2, size=(60, 1))
    rewards, is_last = np.where([False, False, True], 100 * wins, -1), np.arange(3) == 2
    log = make_episodes([3] * 60, state=np.arange(3), action=wins, reward=rewards, terminated=is_last)
    assert train(data=log).result["estimated_interval"][1] == 98


def test_no_policy_beats_pure_noise():
    for seed in range(6):
        generator = np.random.default_rng(seed)
        states, actions = generator.integers(1 + seed, size=(30, 12)), generator.integers(3, size=(30, 12))
        log = make_episodes(
            [12] * 30, state=states, action=actions, reward=generator.normal(states), terminated=False
        )
        assert contains(train(data=log).result["improvement_interval"], 0)


def test_pessimism_is_selected_on_held_out_rows():
    """The better action is rare, so a policy that stays close to the behavior gains nothing."""
    generator = np.random.default_rng(0)
    states, actions = generator.normal(size=4000), generator.binomial(1, 0.1, 4000)
    log = make_bandit_log(actions, generator.normal(0.5 * actions), states)
    run = train(data=log, steps=150, hidden=8, alpha=0.01)
    assert (run.result["pessimism"], run.result["verdict"], run.policy()(0.0)) == (0.01, "better", 1)
    assert contains(run.result["improvement_interval"], 0.45)
