"""Logs with known answers, for `offline.py verdicts`.

Each function takes a NumPy generator and returns a log. In NULL_LOGS no action has any effect, so the true
improvement of every policy is 0. SIMULATORS also take a policy, from states [N, D] to actions [N].
"""

import numpy as np


def create_episodes(lengths, states=None, **columns):
    """Keep the first `lengths` steps of each episode. Each column broadcasts to [episodes, steps].

    states: continuous ones, [episodes, steps, D].
    """
    steps = np.arange(lengths.max())
    is_logged = steps < lengths[:, None]
    columns["episode"] = np.arange(len(lengths))[:, None]
    log = {name: np.broadcast_to(x, is_logged.shape)[is_logged] for name, x in columns.items()}
    return log if states is None else log | {"state": states[is_logged]}


def generate_churn(generator, count=800):
    """Subscriptions that the export date censors. The plan sets the fee, the churn and the logged action."""
    plans = generator.integers(4, size=(count, 41))
    churns = generator.random((count, 40)) < 0.02 + 0.02 * plans[:, :-1]
    lengths = np.minimum(generator.integers(1, 41, count), np.where(churns.any(1), churns.argmax(1) + 1, 40))
    columns = {
        "state": plans[:, :-1],
        "action": generator.binomial(2, 0.2 + 0.2 * plans[:, :-1]),
        "reward": 5.0 + 3 * plans[:, :-1],
        "next_state": plans[:, 1:],
        "terminated": churns,
    }
    return create_episodes(lengths, **{name: x[:, : lengths.max()] for name, x in columns.items()})


def generate_final_outcome(generator, count=500):
    """Eight steps that the state does not count. The last is logged as terminated, and pays a bonus."""
    states, is_last = generator.integers(6, size=(count, 8)), np.arange(8) == 7
    rewards = generator.normal(-2 + 5 * is_last * states)
    actions = generator.integers(3, size=(count, 8))
    return create_episodes(
        np.full(count, 8), state=states, action=actions, reward=rewards, terminated=is_last
    )


def _copy_rows(log, copy_counts, generator):
    rows = generator.permutation(np.repeat(np.arange(len(copy_counts)), copy_counts))
    return {name: column[rows] for name, column in log.items()}


def generate_joined(generator, count=600):
    """One-step noise, after a join that repeated each row one to five times."""
    states, actions = generator.integers([[15], [4]], size=(2, count))
    log = {"state": states, "action": actions, "reward": generator.normal(size=count).round(2)}
    return _copy_rows(log, generator.integers(1, 6, count), generator)


def generate_repeated_clicks(generator, count=900):
    """Rewards of 0 or 1, exported four times and shuffled."""
    states, actions = generator.integers([[25], [3]], size=(2, count))
    log = {"state": states, "action": actions, "reward": generator.binomial(1, 0.3, count)}
    return _copy_rows(log, np.full(count, 4), generator)


def generate_five_arms(generator, count=2000):
    """With one state, the two halves agree by chance most often."""
    actions = generator.integers(5, size=count)
    return {"state": np.zeros(count, int), "action": actions, "reward": generator.normal(size=count)}


def generate_rare_claims(generator, count=5000):
    """One row in a hundred loses 200, so the rare action often has no logged loss."""
    rewards = generator.normal(2, 0.1, count) - 200 * (generator.random(count) < 0.01)
    return {"state": np.zeros(count, int), "action": generator.binomial(1, 0.025, count), "reward": rewards}


def generate_hidden_cause(generator, count=6000):
    """A cause outside the state drives both the action and the reward. The propensity reveals it."""
    is_keen = generator.random(count) < 0.5
    probabilities = np.where(is_keen, 0.8, 0.2)
    actions = generator.binomial(1, probabilities)
    return {
        "state": generator.integers(3, size=count),
        "action": actions,
        "reward": generator.normal(is_keen),
        "propensity": np.where(actions, probabilities, 1 - probabilities),
    }


def generate_triage(generator, count=8000):
    """Continuous states. The reward and the behavior both jump at one threshold, with no propensity."""
    states = generator.normal(size=(count, 5))
    is_severe = states[:, 0] + 0.5 * states[:, 1] > 0.5
    rewards = generator.normal(np.sin(2 * states[:, 2]) - 2 * is_severe)
    return {"state": states, "action": generator.binomial(1, 0.1 + 0.8 * is_severe), "reward": rewards}


def generate_drift(generator, count=300):
    """Continuous states that follow an autoregression, for 20 steps."""
    states = generator.normal(size=(2, count, 20))
    for step in range(1, 20):
        states[..., step] = 0.9 * states[..., step - 1] + 0.44 * states[..., step]
    return create_episodes(
        np.full(count, 20),
        state_x=states[0],
        state_y=states[1],
        action=generator.binomial(2, 0.2 + 0.6 * (states[0] > 0)),
        reward=generator.normal(states[0] - states[1] ** 2),
        terminated=False,
    )


NULL_LOGS = {
    "churn": generate_churn,
    "final-outcome": generate_final_outcome,
    "joined": generate_joined,
    "repeated-clicks": generate_repeated_clicks,
    "five-arms": generate_five_arms,
    "rare-claims": generate_rare_claims,
    "hidden-cause": generate_hidden_cause,
    "triage": generate_triage,
    "drift": generate_drift,
}


def simulate_discounts(generator, count=20_000, policy=None):
    """A contextual bandit. Only customers with a high second feature respond to a discount."""
    states = generator.normal(size=(count, 4)).astype(np.float32)
    logged_actions = generator.binomial(2, np.where(states[:, 0] > 0, 0.65, 0.35))
    actions = logged_actions if policy is None else policy(states)
    logits = 0.7 * states[:, 0] - 1 + actions * (0.3 + 0.8 * states[:, 1])
    rewards = (50.0 - 12 * actions) * (generator.logistic(size=count) < logits)
    return create_episodes(
        np.ones(count, int),
        states=states[:, None],
        action=actions[:, None],
        reward=rewards[:, None],
        terminated=True,
    )


def simulate_reservoir(generator, count=400, policy=None):
    """Release none, 10% or 25% of a reservoir at a varying price, for 40 steps. An overflow costs 30."""
    levels, log_prices, steps = generator.uniform(0.2, 0.6, count), np.zeros(count), []
    for _ in range(40):
        states = np.stack([levels, np.exp(log_prices)], 1).astype(np.float32)
        is_random = generator.random(count) < 0.3
        logged_actions = np.where(is_random, generator.integers(3, size=count), levels > 0.5)
        actions = logged_actions if policy is None else policy(states)
        released = np.minimum(levels, np.array([0, 0.1, 0.25])[actions])
        levels = levels - released + generator.exponential(0.08, count)
        steps.append((states, actions, 20 * released * np.exp(log_prices) - 30 * (levels > 1)))
        levels, log_prices = levels.clip(max=1), 0.6 * log_prices + generator.normal(0, 0.4, count)
    states, actions, rewards = (np.stack(each, 1) for each in zip(*steps, strict=True))
    return create_episodes(
        np.full(count, 40), states=states, action=actions, reward=rewards, terminated=False
    )


SIMULATORS = {"discounts": simulate_discounts, "reservoir": simulate_reservoir}


def measure_return(name, policy=None):
    """Return the mean over 400,000 simulated steps, whose random numbers are the same for every policy."""
    simulate = SIMULATORS[name]
    count = 400_000 // len(simulate(np.random.default_rng(0), 1)["action"])
    return float(simulate(np.random.default_rng(0), count, policy)["reward"].sum() / count)
