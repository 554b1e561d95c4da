"""The `wrappers`, `observation_keys` and `reset_options` settings."""

import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qtorch
from qtorch.envs.loading import load_env
from qtorch.envs.wrappers import create_wrapped_env, parse_wrappers
from qtorch.errors import UsageError


class Mission(gymnasium.Env):
    observation_space = spaces.Dict(level=spaces.Discrete(5), mission=spaces.Text(9))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return {"level": [0, 1, 2, 3, 4][(options or {}).get("level", 0)], "mission": "go"}, {}

    def step(self, action):
        return self.reset()[0], float(action[0]), True, False, {}


DISCRETIZE = "gymnasium.wrappers:DiscretizeAction(bins=4)"
SETTINGS = {
    "env": Mission,
    "wrappers": [DISCRETIZE],
    "observation_keys": ["level"],
    "reset_options": {"level": 3},
}


def test_settings_adapt_an_unsupported_environment(scratch):
    (scratch / "scale.py").write_text(
        "import gymnasium\n"
        "def scale(env, factor):\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda reward: factor * reward)\n"
    )
    settings = SETTINGS | {"wrappers": [DISCRETIZE, "scale.py:scale(factor=8)"]}
    env, env_spec = create_wrapped_env(Mission, parse_wrappers(settings), None), load_env(settings)
    assert (env.reset()[0], env.step(3)[1]) == ({"level": 3}, 8 * 0.75)
    assert (env_spec.observations.size, env_spec.actions.size) == (5, 4)
    raw_forms = [{"level": 3, "mission": "go"}, {"level": 3}, np.int64(3)]
    assert [env_spec.observations.encode(raw) for raw in raw_forms] == [3] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wrappers": []}, "needs discrete actions.*--wrapper 'gymnasium.wrappers:DiscretizeAction"),
        ({"observation_keys": []}, "type Text are not supported; .* with --observation-key level$"),
        ({"observation_keys": ["levle"]}, "unknown --observation-key 'levle'; did you mean level"),
        ({"env": "Pendulum-v1", "reset_options": {}}, "needs a Dict or Tuple observation, not Box"),
        ({"wrappers": ["gymnasium.wrappers:DiscretizeAction"]}, "missing a required argument: 'bins'"),
        ({"wrappers": ["gymnasium.wrappers:DiscretizeAction(4)"]}, r"must have the form \(name=value"),
        ({"wrappers": ["gymnasium.wrappers:ClipActoin"]}, "did you mean ClipAction"),
        ({"wrappers": ["no_such_module:Wrapper"]}, "cannot import 'no_such_module' for --wrapper"),
        ({"wrappers": ["ClipAction"]}, "--wrapper needs module:Name"),
        ({"wrappers": [DISCRETIZE] * 2}, "--wrapper gymnasium.wrappers:DiscretizeAction failed"),
        ({"reset_options": {"level": 9}}, "with --reset-option {'level': 9}"),
    ],
)
def test_refusal_names_the_flag(changes, message):
    with pytest.raises(UsageError, match=message):
        load_env(SETTINGS | changes)


def test_stored_reset_options_keep_tuples_and_none():
    options = {"level": 3, "goal": (7, 7), "start": None}
    run = qtorch.train(steps=20, evals=1, **SETTINGS | {"reset_options": options})
    resumed = qtorch.train(resume=run, env=Mission, wrappers=[DISCRETIZE], steps=40)
    assert resumed.settings.reset_options == options


def test_reset_option_that_cannot_be_stored_is_refused():
    with pytest.raises(UsageError, match="--reset-option level must be a number, text"):
        load_env(SETTINGS | {"reset_options": {"level": np.zeros(2)}})


def test_adapters_are_stored_and_a_stored_wrapper_must_be_named_again():
    names = {"env": Mission, "wrappers": [DISCRETIZE]}
    run = qtorch.train(steps=200, evals=1, **SETTINGS)
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert [stored[name] for name in ("wrappers", "observation_keys", "reset_options")] == [
        [DISCRETIZE], ["level"], {"level": 3},
    ]  # fmt: skip
    for open_run in (
        lambda **options: qtorch.evaluate(run, **options),
        lambda **options: qtorch.show(run, **options),
        lambda **options: qtorch.train(config=run.path / "config.toml", save=False, **options),
        lambda **options: qtorch.train(resume=run, steps=400, **options),
    ):
        with pytest.raises(UsageError, match=r"names custom code.*give --wrapper again"):
            open_run(env=Mission)
        open_run(**names)
    policy = qtorch.load(run)
    assert policy.q_table().any(1).tolist() == [False, False, False, True, False]
    assert policy({"level": 3, "mission": "go"}) == 3
    assert qtorch.evaluate(run, **names)["greedy_return"] == 0.75
    assert qtorch.evaluate(run, reset_options={"level": 1}, **names)["greedy_return"] == -0.75
    for change in (
        {"reset_options": {"level": 1}},
        {"wrappers": [DISCRETIZE, "gymnasium.wrappers:NormalizeReward"]},
    ):
        with pytest.raises(UsageError, match=r"cannot change --reset-option|has changed since"):
            qtorch.train(resume=run, steps=600, **names | change)
