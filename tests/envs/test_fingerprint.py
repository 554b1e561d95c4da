import subprocess
import sys
from argparse import Namespace

import gymnasium
import numpy as np
import pytest
from builders import CHILD_ENV
from gymnasium import spaces

import qtorch
from qtorch.envs.loading import load_env

ENV_FILE = """
import gymnasium
import numpy as np
from reward_table import get_reward

SCALE = np.array([1.0])
CALLS = {"step": 0}
CHANNEL = 1
reset_count = 0


class Bandit(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    bonus, instance_count, queue = 3, 0, [7]

    def __init__(self, offset=4):
        Bandit.instance_count += 1
        self.offset, self.prize = offset, float(open("prize.txt").read())

    @classmethod
    def get_jackpot(cls):
        return 100

    def reset(self, *, seed=None, options=None):
        "A bandit."
        global reset_count
        reset_count += 1
        return 0, {}

    def step(self, action):  # one step
        CALLS["step"] += 1
        self.queue.append(CHANNEL)
        if CALLS["step"] > 10**6:  # only the syntax shows a change here
            return 0, self.get_jackpot() + get_reward(action) * SCALE[0] + self.bonus + 5, True, False, {}
        return 0, self.prize, True, False, {}


action = 6
"""


class Endless(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, reward=0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, False, False, {}


def get_fingerprint(env, **settings):
    return load_env({"env": env} | settings).fingerprint


@pytest.fixture
def env_file(scratch, monkeypatch):
    (scratch / "reward_table.py").write_text("def get_reward(action):\n    return action\n")
    (scratch / "bandit.py").write_text(ENV_FILE)
    (scratch / "prize.txt").write_text("1")
    monkeypatch.delitem(sys.modules, "reward_table", raising=False)
    monkeypatch.syspath_prepend(scratch)
    return scratch / "bandit.py"


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("[1.0]", "[2.0]", False),
        ("= 3, 0", "= 9, 0", False),
        ("offset=4", "offset=9", False),
        ("CHANNEL = 1", "CHANNEL = 2", False),
        ("[7]", "[8]", False),
        ("return 100", "return 200", False),
        ("A bandit.", "Two arms.", True),
        ("+ 5", "+ 9", False),
        ("Discrete(2)", "Discrete(3)", False),
        ("# one step", "# a comment\n", True),
        ("action = 6", "action = 9", True),
    ],
)
def test_fingerprint_follows_edits_that_can_change_behavior(old, new, is_same, env_file):
    before = get_fingerprint("bandit.py:Bandit")
    assert get_fingerprint("bandit.py:Bandit") == before  # although its counters have advanced
    env_file.write_text(ENV_FILE.replace(old, new))
    assert (get_fingerprint("bandit.py:Bandit") == before) == is_same


def test_fingerprint_is_equal_in_another_process_until_an_imported_module_changes(env_file, scratch):
    code = "from qtorch.envs.loading import *; print(load_env({'env': 'bandit.py:Bandit'}).fingerprint)"
    expected = subprocess.check_output([sys.executable, "-B", "-c", code], env=CHILD_ENV, text=True).strip()
    assert get_fingerprint("bandit.py:Bandit") == expected
    (scratch / "reward_table.py").write_text("def get_reward(action):\n    return -action\n")
    assert get_fingerprint("bandit.py:Bandit") != expected


def test_resume_refuses_a_changed_data_file(env_file, scratch):
    qtorch.train(env="bandit.py:Bandit", steps=100, num_envs=1, out="run")
    assert qtorch.train(env="bandit.py:Bandit", steps=200, resume="run").result["steps"] == 200
    (scratch / "prize.txt").write_text("2")
    with pytest.raises(qtorch.UsageError, match="has changed"):
        qtorch.train(env="bandit.py:Bandit", steps=300, resume="run")


def test_environment_that_ignores_its_seed_resumes():
    def create_env():
        return Endless(np.random.default_rng().random())

    qtorch.train(env=create_env, steps=100, num_envs=1, max_episode_steps=5, out="run")
    assert qtorch.train(env=create_env, steps=200, resume="run").result["steps"] == 200


def test_different_environments_have_different_fingerprints(scratch):
    def create_factory(reward):
        return lambda: Endless(reward)

    def compute_all():
        (scratch / "a.txt").write_text("S.G")
        (scratch / "b.txt").write_text("SG.")
        return [
            *(get_fingerprint(qtorch.FiniteMDP([[[0]]], 1, reward)) for reward in (1, 2)),
            *(get_fingerprint(create_factory(reward)) for reward in (1, 2)),
            *(get_fingerprint(lambda reward=reward: Endless(reward)) for reward in (1, 2)),
            *(get_fingerprint(Endless, env_args={"reward": reward}) for reward in (1, 2)),
            *(get_fingerprint(Endless, reset_options={"level": level}) for level in (1, 2)),
            *(
                get_fingerprint(Endless, wrappers=[f"gymnasium.wrappers:ClipReward(max_reward={n})"])
                for n in (1, 2)
            ),
            *map(get_fingerprint, ["a.txt", "b.txt", "FrozenLake-v1", "FrozenLake8x8-v1"]),
        ]

    fingerprints = compute_all()
    assert len(set(fingerprints)) == len(fingerprints) and compute_all() == fingerprints


def test_fingerprint_of_a_built_in_environment_is_part_of_the_run_format():
    assert get_fingerprint("FrozenLake-v1", env_args={"is_slippery": False}) == "f45b3bca551fe3dc:"


def test_script_options_and_cyclic_arguments_do_not_disturb_the_fingerprint():
    def compute(size, resume):
        options, cycle = Namespace(size=size, resume=resume), []
        cycle.append(cycle)
        return get_fingerprint(lambda graph: Endless(options.size), env_args={"graph": cycle})

    assert compute(1, None) == compute(1, "runs/a") != compute(2, None)
