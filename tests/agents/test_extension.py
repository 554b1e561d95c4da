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


def compute_mean_value(next_state):
    return reduce_sum(next_state.q) / 2.0


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_a_registered_td_target_runs_on_both_backends(backend, monkeypatch):
    monkeypatch.setattr(rules, "RULES", dict(rules.RULES))
    rules.register_rule("mean", rules.Rule(compute_mean_value))
    run = train(env=MDP, rule="mean", gamma=0.5, alpha=1, epsilon_end=1, steps=100, evals=1, backend=backend)
    assert run.policy().q_table().tolist() == [[2, 2], [2, 6]]


def test_a_registered_agent_trains_and_loads_by_name(monkeypatch):
    def build_myopic_agent(setup):
        return TableAgent(replace(setup, gamma=torch.zeros_like(setup.gamma)))

    monkeypatch.setitem(registry.AGENTS, "myopic", None)  # so that it is removed afterwards
    registry.register_agent(replace(TABLE, name="myopic", build=build_myopic_agent))
    run = qtorch.train(agent="myopic", env=MDP, steps=100)
    assert run.result["agent"] == "myopic" and qtorch.load(run).q_table().tolist() == [[0, 0], [2, 6]]
