"""What the learned policy selects, and what its estimate says."""

import numpy as np
import pytest
from builders import train

from qtorch import UsageError

COLUMNS = ("state", "action", "reward", "next_state", "terminated")
AGENTS = [
    {"agent": "model"},
    {"agent": "table", "steps": 300},
    {"agent": "mlp", "steps": 200, "batch_size": 64},
]


def make_log(rows):
    return dict(zip(COLUMNS, map(list, zip(*rows, strict=True)), strict=True))


def make_bandit_log(**rewards):
    return make_log([("s", action, x, None, True) for action, each in rewards.items() for x in each])


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_model_solves_the_bellman_equation_at_any_reward_scale(scale):
    rows = [(-5, 2, scale, 40, False), (40, 2, 3 * scale, -5, False), (40, 9, 100 * scale, None, True)]
    policy = train(data=make_log(rows)).policy()
    expected = (3 + 0.99) / (1 - 0.99**2)
    assert (policy.q_values(40) / scale).tolist() == pytest.approx([expected, 100], rel=1e-5)
    assert policy(40) == 2


@pytest.mark.parametrize("settings", AGENTS)
def test_unlogged_actions_and_unknown_successors_do_not_look_free(settings):
    rows = [
        ("a", "gamble", -1, "unlogged", False),
        ("a", "walk", -2, "b", False),
        ("b", "stop", -3, "", True),
    ]
    policy = train(data=make_log(rows), gamma=0.9, **settings).policy()
    assert (policy("a"), policy("b")) == ("walk", "stop")
    assert policy.q_values("a")[2] == pytest.approx(-2 - 0.9 * 3, abs=0.3)


@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize(("usual", "lucky"), [([1] * 100, [50]), ([-2, 4] * 200, [-1.5, 4.5] * 5)])
def test_a_lucky_rare_action_is_not_selected(offset, usual, lucky):
    log = make_bandit_log(usual=np.add(usual, offset), lucky=np.add(lucky, offset))
    assert train(data=log).policy()("s") == "usual"
    assert train(data=log, pessimism=0).policy()("s") == "lucky"


def test_a_clearly_better_minority_action_is_selected():
    assert train(data=make_bandit_log(usual=[0, 2] * 500, better=[2, 4] * 10)).policy()("s") == "better"


def test_without_discounting_progress_is_preferred_to_a_free_loop():
    log = make_log([(0, "idle", 0, 0, False), (0, "move", 0, 1, False), (1, "move", 1, 2, True)])
    assert train(data=log, gamma=1).policy()(0) == "move"


def test_unknown_state_is_an_error():
    policy = train(data=make_log([("low stock", "order", 1, "closed", True)])).policy()
    with pytest.raises(UsageError, match=r"unknown state 'low stok'.*did you mean 'low stock'"):
        policy("low stok")
    for state in ("closed", 0, None, [1, 2], {"x": 1}):
        with pytest.raises(UsageError):
            policy(state)


def test_shrinkage_pools_noisy_rows_across_similar_states():
    generator = np.random.default_rng(0)
    states, actions = generator.integers(40, size=3200), generator.integers(4, size=3200)
    rewards = 0.3 * (actions == 2) + generator.normal(size=3200)
    log = dict(zip(COLUMNS, (states, actions, rewards, states, np.ones(3200)), strict=True))
    shrunk, plain = (train(data=log, pessimism=x).policy().q_table() for x in (1, 0))
    assert (shrunk.argmax(1) == 2).sum() > (plain.argmax(1) == 2).sum() + 3
    assert (shrunk <= plain + 1e-6).all()  # a bonus would be collected forever in a loop


def test_shrinkage_does_not_reward_a_loop():
    """Action s advances from state s, and the others stay. Any action ends 2% of the episodes, at a cost."""
    for seed in range(4):
        generator = np.random.default_rng(seed)
        states, actions = generator.integers(4, size=8000), generator.integers(16, size=8000)
        next_states, is_lost = states + (actions == states), generator.random(8000) < 0.02
        rewards, terminated = np.where(is_lost, -1, next_states == 4), is_lost | (next_states == 4)
        log = dict(zip(COLUMNS, (states, actions, rewards, next_states, terminated), strict=True))
        assert list(map(train(data=log).policy(), range(4))) == [0, 1, 2, 3]


def test_estimate_is_not_inflated_by_selecting_noise():
    """Every action is worth 0, but the best of 10 sample means of 8 rows is about 0.54."""
    generator = np.random.default_rng(0)
    states, actions = np.divmod(generator.permutation(16_000) % 2000, 10)
    log = dict(
        zip(COLUMNS, (states, actions, generator.normal(size=16_000), states, np.ones(16_000)), strict=True)
    )
    result = train(data=log).result
    assert abs(result["estimated_value"]) < 0.1
    assert result["estimated_interval"][0] < 0 < result["estimated_interval"][1]


def test_estimate_is_the_episode_return_or_else_the_discounted_return():
    actions = np.random.default_rng(0).integers(2, size=400)
    log = {"state": np.arange(400) % 4, "action": actions, "reward": actions, "terminated": np.zeros(400)}
    result = train(data=log | {"episode": np.arange(400) // 20}).result
    # An episode's last row has no successor, so the four earlier visits to state 3 are estimated without it.
    rewards = actions.reshape(20, 5, 4)
    expected = 5 * rewards[..., :3].mean((0, 1)).sum() + 4 * rewards[:, :4, 3].mean() + rewards[..., 3].mean()
    assert (result["estimated_value"], result["behavior_value"]) == pytest.approx((20, expected))
    assert result["logged_return"] == pytest.approx(actions.sum() / 20)

    result = train(data=log | {"next_state": np.arange(1, 401) % 4}, gamma=0.9).result
    assert result["estimate_of"].startswith("discounted")
    assert result["estimated_value"] == pytest.approx(10 * (1 - 0.9**80))  # eight effective horizons
    # A half's start states are not uniform: their shares vary by 0.022, and their values by under 0.1.
    assert result["behavior_value"] == pytest.approx(10 * actions.mean(), abs=3 * 0.022)


def make_continuous_log(row_count=1000):
    """Where x > 0, "right" pays 1 and "left" 0, and the reverse elsewhere. A flipped sign reverses that."""
    generator = np.random.default_rng(0)
    x, sign = generator.uniform(-1, 1, row_count), generator.choice(["plain", "flipped"], row_count)
    action = generator.choice(["left", "right"], row_count)
    reward = (action == "right") ^ (x < 0) ^ (sign == "flipped")
    log = {"state_x": x, "state_sign": sign, "action": action, "reward": 1000.0 * reward}
    return log | {"episode": np.arange(row_count), "terminated": np.ones(row_count, bool)}


@pytest.mark.parametrize(
    "settings", [{"steps": 300, "hidden": (32, 32), "alpha": 0.01, "batch_size": 64}, {"bins": 4}]
)
def test_continuous_and_text_columns_together(settings):
    run = train(data=make_continuous_log(), gamma=0.1, **settings)
    states = [(0.6, "plain"), [-0.6, "plain"], {"state_x": 0.6, "state_sign": "flipped"}]
    assert list(map(run.policy(), states)) == ["right", "left", "left"]
    assert (run.result["estimated_value"], run.result["behavior_value"]) == pytest.approx(
        (1000, 500), abs=150
    )
    with pytest.raises(UsageError, match="unknown state"):
        run.policy()((0.6, "other"))


def test_conservative_penalty_avoids_an_action_where_it_was_not_logged():
    """Action 1 pays 3 and is logged only where x < 0. Plain fitting extrapolates that to every x."""
    x = np.random.default_rng(0).uniform(-1, 1, 200)
    action = (x < 0) & (np.arange(200) % 2 == 0)
    log = dict(zip(COLUMNS, (x, action.astype(int), 3.0 * action, x, np.ones(200)), strict=True))
    settings = {"data": log, "steps": 400, "hidden": 16, "batch_size": 64}
    plain, conservative = (train(pessimism=each, **settings).policy() for each in (0, 3))
    assert (plain(0.5), conservative(0.5), conservative(-0.5)) == (1, 0, 1)
