"""The contract of every agent."""

import pytest
import torch
from builders import ConstantAgent, Corridor, make_agent, make_column, make_transition, train
from torch.utils._python_dispatch import TorchDispatchMode

import qtorch
from qtorch.config.schema import parse_settings
from qtorch.training.plan import create_plan
from qtorch.training.trainer import Trainer

MLP = {"agent": "mlp", "warmup": 0, "batch_size": 16, "n_step": 3, "target_every": 5, "hidden": (8,)}
KINDS = {
    **{rule: {"rule": rule} for rule in ("q", "double", "sarsa", "expected-sarsa")},
    "count": {"exploration": "count", "alpha_visits": 100.0},
    "boltzmann": {"exploration": "boltzmann"},
    "traces": {"trace_decay": 0.5},
    "dyna": {"planning_steps": 2, "episodes": 99},
    "model": {"agent": "model", "plan_every": 3},
    "mlp": MLP,
    "quantile": MLP | {"loss": "quantile", "quantiles": 3, "prioritized_replay": True, "max_regret": 1.0},
}
every_agent = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def generate_transitions(learners, steps=20):
    random = torch.Generator().manual_seed(1)
    for _ in range(steps):
        s, a, next_state, end = (
            torch.randint(high, (learners, 6), generator=random) for high in (4, 2, 4, 5)
        )
        yield make_transition(s, a, torch.randn(learners, 6, generator=random), next_state, end == 0)


def get_all_values(agent, learners):
    with torch.no_grad():
        return agent.q_values(torch.arange(4).repeat(learners, 1)).clone()


def apply_transitions(agent, steps, alpha):
    with torch.no_grad():
        for step in steps:
            agent.act(step.observation, None, torch.full_like(alpha, 0.2))
            agent.learn(step, alpha, torch.full_like(alpha, 0.2))


@every_agent
def test_a_learner_with_alpha_zero_is_frozen(kind):
    agent = make_agent(gammas=(0.9, 0.9), num_envs=6, **kind)
    before = get_all_values(agent, 2)
    apply_transitions(agent, generate_transitions(2), make_column(0.1, 0))
    after = get_all_values(agent, 2)
    assert after.shape == (2, 4, 2)
    assert torch.equal(after[1], before[1]) and not torch.equal(after[0], before[0])


@pytest.mark.parametrize("name", ["q", "expected-sarsa", "model", "mlp"])
def test_a_learner_is_unaffected_by_a_nan_learner_in_its_stack(name, monkeypatch):
    stacked, alone = (
        make_agent(gammas=(0.5, 0.9), num_envs=6, **KINDS[name]),
        make_agent(num_envs=6, **KINDS[name]),
    )
    for key, weights in alone.weights().items():
        weights.copy_(stacked.weights()[key][1:])
    if name == "mlp":
        alone.learner.target_parameters.copy_(stacked.learner.target_parameters[1:])
        # Both sample the same offsets, whatever their number of learners.
        monkeypatch.setattr(
            torch.Tensor, "random_", lambda offsets, generator: offsets.copy_(torch.arange(16) * 7)
        )
    for step in generate_transitions(2):
        step.reward[0] = torch.nan
        with torch.no_grad():
            stacked.learn(step, make_column(0.5, 0.01), make_column(0.9, 0.2))
            alone.learn(
                make_transition(*(part[1:] for part in step[:6])), make_column(0.01), make_column(0.2)
            )
    assert not get_all_values(stacked, 2)[0].isfinite().any()
    assert get_all_values(alone, 1).abs().max() > 0.01
    torch.testing.assert_close(get_all_values(stacked, 2)[1], get_all_values(alone, 1)[0])


@every_agent
def test_learners_are_independent(kind):
    results = []
    for other_reward in (0.0, 100.0):
        agent, steps = make_agent(gammas=(0.9, 0.9), num_envs=6, **kind), list(generate_transitions(2))
        for step in steps:
            step.reward[0] = other_reward
        apply_transitions(agent, steps, make_column(0.1, 0.1))
        results.append(get_all_values(agent, 2))
    assert torch.equal(results[0][1], results[1][1]) and not torch.equal(results[0][0], results[1][0])


@every_agent
def test_weights_and_state_dict_restore_an_agent(kind):
    first, second = (make_agent(num_envs=6, seed=seed, **kind) for seed in (0, 1))
    steps = list(generate_transitions(1))
    apply_transitions(first, steps[:10], make_column(0.1))
    for name, weights in second.weights().items():
        weights.copy_(first.weights()[name])
    second.load_state_dict({name: tensor.clone() for name, tensor in first.state_dict().items()})
    if "hidden" in kind:
        second.setup.dice.generator.set_state(first.setup.dice.generator.get_state())
    for agent in (first, second):
        apply_transitions(agent, steps[10:], make_column(0.1))
    assert torch.equal(get_all_values(first, 1), get_all_values(second, 1))


@every_agent
def test_masks_apply_and_an_empty_terminal_mask_gives_no_nan(kind):
    agent = make_agent(num_envs=6, masked=True, **kind)
    apply_transitions(
        agent, [make_transition([0] * 6, 0, 1, 1, terminated=True, mask=[False, False])] * 9, make_column(0.1)
    )
    assert get_all_values(agent, 1).isfinite().all()
    mask = torch.tensor([False, True]).expand(1, 6, 2)
    assert agent.act(torch.zeros(1, 6, dtype=torch.int64), mask, make_column(0.5)).tolist() == [[1] * 6]


@pytest.mark.parametrize(
    "kind", [{}, {"agent": "model"}, {"agent": "mlp"}, {"agent": "mlp", "n_step": 3}], ids=str
)
def test_truncation_bootstraps_next_value(kind):
    """Reward 1 at every step is worth 10 at γ = 0.9; terminating at the 5-step limit would give under 4."""
    size = {"steps": 8000, "num_envs": 8} | (
        {"target_every": 5, "alpha": 0.02, "alpha_end": 0} if "mlp" in kind.values() else {}
    )
    run = train(env=qtorch.FiniteMDP([[[0]]], 1, 1), gamma=0.9, max_episode_steps=5, **size | kind)
    assert run.policy().q_values(0).item() == pytest.approx(10, abs=0.1)


class HostReadGuard(TorchDispatchMode):
    """Fails on the ops that would make the host wait for a GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(name in str(op) for name in ("_local_scalar", "nonzero", "unique", "masked_select")), (
            op
        )
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("env", ["Taxi-v4", "CartPole-v1"])
@pytest.mark.parametrize("name", sorted(KINDS.keys() - {"model"}))
def test_a_step_never_reads_a_value_back(name, env):
    settings = {"env": env, "episodes": 99, "num_envs": 4, "seeds": 2, "backend": "eager"} | KINDS[name]
    with Trainer(create_plan(parse_settings(settings | {"epsilon_end": 0.1}))) as trainer:
        with HostReadGuard():
            trainer.collector.run(6)
        assert trainer.step == 24


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (torch.tensor([[4]]), "the action 4; actions are 0 to 3"),
        (torch.tensor([[1_000_000]]), "the action 1000000"),
        (torch.tensor([[-1]]), "the action -1"),
        (torch.tensor([[0.5]]), r"torch.float32 \[1, 1\]"),
        (torch.tensor([0]), r"\[L, N\] = \[1, 1\]"),
        (0, "returned int"),
    ],
)
def test_an_invalid_action_of_a_custom_agent_never_reaches_a_kernel(action, message):
    class InvalidAgent(ConstantAgent):
        def act(self, observation, mask, epsilon):
            return action

    with pytest.raises(qtorch.UsageError, match=message):
        train(agent=InvalidAgent, env="grid", steps=10, num_envs=1)


@pytest.mark.parametrize("env", ["Taxi-v4", Corridor])
def test_make_vector_env_steps_with_masks_and_checks_actions(env):
    vector_env = qtorch.make_vector_env(env, num_envs=3, learners=2, max_episode_steps=2)
    observation, action = vector_env.observation, torch.ones(2, 3, dtype=torch.int64)
    first, second = vector_env.step(action), vector_env.step(action)
    assert torch.equal(first.observation, observation) and torch.equal(
        second.observation, first.next_observation
    )
    assert not first.done.any() and second.done.all() and not second.terminated.any()
    assert (vector_env.mask is None) == (env is Corridor)
    with pytest.raises(qtorch.UsageError, match="the action 9"):
        vector_env.step(action + 8)
    vector_env.close()
