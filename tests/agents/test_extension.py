"""A rule and an agent can be added without editing an existing module."""

from dataclasses import replace

import pytest
import torch
from builders import train

import qtorch
from qtorch.agents import registry
from qtorch.agents.tabular import rules
from qtorch.agents.tabular.definitions import TABLE
from qtorch.agents.tabular.table_agent import TableAgent
from qtorch.kernels.rows import reduce_sum

# State 0 leads to state 1, whose two actions terminate with rewards 2 and 6.
MDP = qtorch.FiniteMDP([[[1], [1]]] * 2, 1, [[[0], [0]], [[2], [6]]], [[[0], [0]], [[1], [1]]])


BEST_WEIGHT = 0.0


def compute_mixed_value(next_state):
    mean = reduce_sum(next_state.q) / 2.0
    return mean + BEST_WEIGHT * (qtorch.best_value(next_state.q, mask=next_state.mask) - mean)


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_a_registered_rule_runs_on_both_backends_with_its_current_globals(backend, monkeypatch):
    monkeypatch.setitem(rules.RULES, "mixed", None)  # so that it is removed afterwards
    qtorch.register_rule("mixed", compute_mixed_value)
    settings = {"gamma": 0.5, "alpha": 1, "epsilon_end": 1, "steps": 100, "evals": 1, "backend": backend}
    for weight, expected in ((0.0, 2), (1.0, 3)):
        monkeypatch.setitem(globals(), "BEST_WEIGHT", weight)
        q = train(env=MDP, rule="mixed", **settings).policy().q_table()
        assert q.tolist() == [[expected, expected], [2, 6]]


@pytest.mark.parametrize(("name", "rule"), [("q", compute_mixed_value), ("constant", 1.0)])
def test_an_invalid_rule_is_not_registered(name, rule):
    with pytest.raises(qtorch.UsageError, match=name):
        qtorch.register_rule(name, rule)
    assert rules.RULES == rules.BUILT_IN_RULES


def test_a_registered_agent_trains_and_loads_by_name(monkeypatch):
    def build_myopic_agent(setup):
        return TableAgent(replace(setup, gamma=torch.zeros_like(setup.gamma)))

    monkeypatch.setitem(registry.AGENTS, "myopic", None)  # so that it is removed afterwards
    registry.register_agent(replace(TABLE, name="myopic", build=build_myopic_agent))
    run = qtorch.train(agent="myopic", env=MDP, steps=100)
    assert run.result["agent"] == "myopic" and qtorch.load(run).q_table().tolist() == [[0, 0], [2, 6]]
