"""Kernels index without checks, so whatever enters one from outside is checked or copied first."""

import gc
import weakref

import pytest
import torch
from builders import ConstantAgent, Corridor, train

import qtorch
from qtorch.agents.tabular.q_table import build_tabular_q_function
from qtorch.config.schema import parse_settings
from qtorch.envs.loading import load_env
from qtorch.evaluation.episode_runner import EpisodeRunner
from qtorch.training.plan import create_plan
from qtorch.training.trainer import Trainer


def create_trainer(**settings):
    settings |= {"env": "grid", "seeds": 2, "num_envs": 2, "steps": 2000, "backend": "eager"}
    return Trainer(create_plan(parse_settings(settings)))


TABLE = {"rule": "sarsa", "trace_decay": 0.5, "planning_steps": 1, "keep_episodes": True}


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (TABLE, "env.state", 16),
        (TABLE, "statistics.episode_counts", -1),
        (TABLE, "agent.next_actions", 4),
        (TABLE, "agent.traces.pairs", 64),  # the second learner's first pair
        (TABLE, "agent.log.next_states", -1),
        (TABLE, "agent.log.visited_pairs", 64),
        (TABLE, "agent.log.visited_pair_counts", 64),
        ({"agent": "model", "plan_every": 2}, "agent.model.keys", -1),
        ({"agent": "model", "plan_every": 2}, "agent.buffered_keys", 2 * 64 * 17),
        ({"agent": "model", "plan_every": 2}, "agent.positions", 2),
    ],
)
def test_a_checkpoint_with_an_index_out_of_range_is_refused(settings, key, value):
    with create_trainer(**settings) as trainer:
        trainer.collector.run(3)
        state = {name: tensor.clone() for name, tensor in trainer.collector.state_dict().items()}
        trainer.collector.load_state_dict(state)
        state[key][0] = value
        with pytest.raises(ValueError, match=f"{key.rpartition('.')[2]} has an index that is out of range"):
            trainer.collector.load_state_dict(state)


@pytest.mark.parametrize("q", [torch.zeros(2, 15, 4), torch.zeros(2, 16, 2), torch.zeros(1, 16, 4)])
def test_a_stored_table_of_another_shape_is_refused(q):
    with create_trainer() as trainer, pytest.raises(qtorch.UsageError, match="does not fit"):
        build_tabular_q_function(trainer.collector.setup, {"q": q})


def test_q_values_for_too_many_actions_are_refused():
    class WideAgent(ConstantAgent):
        def act(self, observation, mask, epsilon):
            return torch.zeros_like(observation)

        def q_values(self, observation):
            return torch.arange(5.0).expand(*observation.shape, 5)

    with pytest.raises(qtorch.UsageError, match="q_values"):
        train(env="grid", agent=WideAgent, steps=10)


@pytest.mark.parametrize("env", ["grid", Corridor])
def test_an_episode_runner_frees_its_q_function_without_the_cycle_collector(env):
    def compute_q_values(observation):
        raise AssertionError("no episode runs")

    settings, reference = (
        create_plan(parse_settings({"backend": "eager"})).settings,
        weakref.ref(compute_q_values),
    )
    gc.disable()
    try:
        EpisodeRunner(load_env({"env": env}), settings, compute_q_values, (1, 1)).env.close()
        del compute_q_values
        assert reference() is None
    finally:
        gc.enable()


def test_a_sweep_frees_each_replay_without_the_cycle_collector(monkeypatch):
    def record_replay(replay, *arguments, **options):
        live_counts.append(sum(reference() is not None for reference in references))
        initialize(replay, *arguments, **options)
        references.append(weakref.ref(replay._ring.observation))

    references, live_counts, initialize = [], [], qtorch.ReplayBuffer.__init__
    monkeypatch.setattr(qtorch.ReplayBuffer, "__init__", record_replay)
    settings = {"agent": "mlp", "env": "grid", "steps": 64, "warmup": 8, "evals": 1, "final_episodes": 1}
    gc.disable()
    try:
        qtorch.sweep({"replay_size": [*range(100, 112)]}, jobs=1, seeds=1, max_episode_steps=9, **settings)
        assert len(references) >= 12 and not any(live_counts)
        assert all(reference() is None for reference in references)
    finally:
        gc.enable()
