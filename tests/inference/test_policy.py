"""A policy's call on one observation selects what its network selects in a batch."""

import pickle

import numpy as np
import pytest
from builders import train


@pytest.mark.parametrize("settings", [{}, {"architecture": "plain"}, {"loss": "quantile", "hidden": 16}])
def test_single_calls_equal_the_batch(settings):
    generator = np.random.default_rng(0)
    states, actions = generator.normal(5, [1, 100], (40, 2)), generator.integers(3, size=40)
    states[::9, 1] = np.nan
    log = {"state": states, "action": actions, "reward": (states[:, 0] - 5) * (actions - 1)}
    policy = train(data=log, steps=40, alpha=0.03, pessimism=0, backend="eager", **settings).policy()
    states = np.concatenate([states, generator.normal(5, [30, 3000], (60, 2))])  # some inputs are clipped
    expected = policy.predict({"state": states}).tolist()
    assert list(map(policy, states)) == list(map(pickle.loads(pickle.dumps(policy)), states)) == expected
    assert len(set(expected)) > 1
    for state, action in zip(states, expected, strict=True):
        assert policy(state, np.arange(3) != action) == policy.q_values(state).argsort()[-2]
