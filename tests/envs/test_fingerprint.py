import subprocess
import sys
import time
from argparse import Namespace

import gymnasium
import numpy as np
import pytest
from builders import CHILD_ENV
from gymnasium import spaces

import qtorch
from qtorch.envs.bytecode import find_mutated_names
from qtorch.envs.fingerprint import compute_fingerprint
from qtorch.envs.loading import load_env

ENV_FILE = """
import gymnasium
import numpy as np
from reward_table import get_reward

SCALE = np.array([1.0])
CALLS = {"step": 0}
CHANNEL = 1
BY_SET = {frozenset([name, "x", "y"]): object() for name in {"a", "b", "c", "d"}}
BY_OBJECT = {object(): index for index in range(5)}


class Missions(gymnasium.Space):
    def __repr__(self):
        return f"Missions({get_reward})"


class Bandit(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    bonus, instance_count = 3, 0
    fuel, missions, tables = 7, Missions(), (BY_SET, BY_OBJECT)

    def __init__(self, offset=4):
        Bandit.instance_count += 1
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):  # one step
        CALLS["step"] += 1
        self.fuel -= 1
        np.zeros((2, 3))[..., CHANNEL] = 1
        return 0, get_reward(action) * SCALE[0] + self.bonus + 5, "a" in {"a", "b", "c"}, False, {}


UNRELATED = 6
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
        ("= 7,", "= 8,", False),
        ("+ 5", "+ 9", False),
        ("Discrete(2)", "Discrete(3)", False),
        ("# one step", "# a comment\n", True),
        ("UNRELATED = 6", "UNRELATED = 9", True),
    ],
)
def test_fingerprint_follows_edits_that_can_change_behavior(old, new, is_same, env_file):
    before = get_fingerprint("bandit.py:Bandit")
    assert get_fingerprint("bandit.py:Bandit") == before  # although its counters have advanced
    env_file.write_text(ENV_FILE.replace(old, new))
    assert (get_fingerprint("bandit.py:Bandit") == before) == is_same


def test_fingerprint_is_equal_in_another_process_until_an_imported_module_changes(env_file):
    def compute_in_subprocess():
        code = "from qtorch.envs.loading import *; print(load_env({'env': 'bandit.py:Bandit'}).fingerprint)"
        return subprocess.check_output([sys.executable, "-B", "-c", code], env=CHILD_ENV, text=True).strip()

    expected = get_fingerprint("bandit.py:Bandit")
    assert compute_in_subprocess() == expected
    sys.modules["reward_table"].get_reward.__code__ = (lambda action: -action).__code__
    assert get_fingerprint("bandit.py:Bandit") != expected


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
    assert (
        get_fingerprint("FrozenLake-v1", env_args={"is_slippery": False})
        == "e59b94f5ef53d87fda9b5a146e471827"
    )


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x[..., k] = v", {"x"}),
        ("x[i + k][f(j)] += v", {"x"}),
        ("x[i:k] = v", {"x"}),
        ("x[k].append(v)", {"x"}),
        ("local[k] = local[i, k] = v", set()),
        ("self.cache[i, k] = v", {".cache"}),
        ("self.x = x", set()),
        ("self.x += k", {"self.x"}),
        ("type(self).x += k", {".x"}),
        ("global x; x = k", {"x"}),
    ],
)
def test_only_the_assigned_container_counts_as_mutated(statement, expected):
    namespace = {}
    exec(f"def method(self, local):\n    {statement}", namespace)
    assert find_mutated_names(namespace["method"].__code__) - {""} == expected


def test_fingerprint_covers_only_the_script_options_that_are_read():
    def compute(size, slip, resume):
        arguments, config = Namespace(size=size, resume=resume), {"slip": slip, "resume": resume}
        return get_fingerprint(lambda: Endless(arguments.size + config["slip"]))

    assert compute(1, 0, None) == compute(1, 0, "runs/a")
    assert len({compute(1, 0, None), compute(2, 0, None), compute(1, 1, None)}) == 3


def test_large_transition_table_is_hashed_quickly_and_completely():
    table = {state: {0: [(0.5, np.int64(state), 1.0, False)] * 4} for state in range(50_000)}
    start_time = time.process_time()
    before = compute_fingerprint(table)
    assert time.process_time() - start_time < 1.5
    table[31_234][0][2] = (0.5, np.int64(0), 1.0, False)
    assert compute_fingerprint(table) != before


def test_cyclic_graph_of_objects_is_hashed():
    class Node:
        def __init__(self, reward):
            self.reward, self.neighbors, self.costs = reward, set(), {}

    def create_graph(first_reward):
        nodes = [Node(first_reward + index) for index in range(8)]
        for index, node in enumerate(nodes):
            node.neighbors = {nodes[index - 1], nodes[index - 2]}
            node.costs = dict.fromkeys(node.neighbors, 1)
        return nodes

    assert compute_fingerprint(create_graph(0)) == compute_fingerprint(create_graph(0))
    assert compute_fingerprint(create_graph(0)) != compute_fingerprint(create_graph(1))
