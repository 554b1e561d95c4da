"""`--memory` on a log whose best action depends on an earlier state."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from builders import train

import qtorch
from qtorch.inference.export_onnx import PolicyGraph

SETTINGS = {"memory": True, "steps": 120, "hidden": 16, "alpha": 0.02, "gamma": 0.9}


class Cue(gymnasium.Env):
    """The observations are a cue, 0 or 1, then 2, then 3. The last action pays 1 if it equals the cue."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.state = int(self.np_random.integers(2)), 1
        return self.cue, {}

    def step(self, action):
        is_last, self.state = self.state == 3, min(self.state + 1, 3)
        return self.state, float(is_last and action == self.cue), is_last, False, {}


def make_log(episode_count=600):
    generator = np.random.default_rng(0)
    cues, actions = (
        generator.integers(2, size=(episode_count, 1)),
        generator.integers(2, size=(episode_count, 3)),
    )
    columns = {
        "visit": np.arange(episode_count)[:, None],
        "step": np.arange(3),
        "state": np.where(np.arange(3) == 0, cues, np.arange(1, 4)),
        "action": actions,
        "reward": 1.0 * (actions == cues) * (np.arange(3) == 2),
        "terminated": np.arange(3) == 2,
    }
    return pd.DataFrame({name: np.broadcast_to(x, actions.shape).ravel() for name, x in columns.items()})


def test_a_policy_remembers_the_cue_in_every_use():
    log = make_log()
    run = qtorch.train(data=log, columns="episode=visit", out="run", **SETTINGS)
    assert (run.result["verdict"], run.result["copied_rows"]) == ("better", 0)
    assert run.result["improvement_interval"][0] < 0.5 < run.result["improvement_interval"][1]
    assert qtorch.evaluate(run, env=Cue, episodes=10)["greedy_return"] == 1

    policy = qtorch.load(run)
    for cue in (0, 1, 0):
        policy.reset()
        assert list(map(policy, (cue, 2, 3)))[-1] == cue
    assert PolicyGraph(policy).metadata["state_columns"] == ["state"]

    table = log.assign(action=log.action.mask(log.terminated)).sample(frac=1, random_state=0)
    actions = table.assign(predicted=policy.predict(table)).sort_index().predicted
    assert actions[log.terminated].tolist() == log.state[log.step == 0].tolist()
    with pytest.raises(qtorch.UsageError, match="needs an episode and an action column"):
        policy.predict({"state": [0]})
    with pytest.raises(qtorch.UsageError, match="row index 0: action is 7"):
        policy.predict({"episode": [0, 0], "state": [0, 2], "action": [7, 0]})


def test_a_return_that_only_the_history_explains_is_no_gain():
    """The behavior follows the cue, and the cue alone sets the reward, so the state alone is confounded."""
    log, generator = make_log(), np.random.default_rng(1)
    cues = np.repeat(log.state[log.step == 0].to_numpy(), 3)
    log = log.assign(action=generator.binomial(1, 0.2 + 0.6 * cues), reward=1.0 * cues * log.terminated)
    assert train(data=log, columns="episode=visit").result["verdict"] == "better"
    assert train(data=log, columns="episode=visit", **SETTINGS).result["verdict"] == "unclear"


def test_what_memory_cannot_use_is_refused():
    with pytest.raises(qtorch.UsageError, match="--memory needs episodes"):
        train(data=make_log(5)[["state", "action", "reward"]], memory=True)
    with pytest.raises(qtorch.UsageError, match="all the states of a Discrete"):
        train(data=make_log(5).query("state > 0"), columns="episode=visit", env=Cue, memory=True)
