import random
from collections import Counter

import gymnasium
import numpy as np
import pytest
import torch
from builders import (
    ConstantAgent,
    Corridor,
    RecordingObserver,
    make_vector_env,
    read_events,
    run_episodes,
    train,
)

import qtorch
from qtorch.config.schema import parse_settings
from qtorch.training.plan import create_plan
from qtorch.training.trainer import Trainer

QUICK = {
    "table": {"steps": 20_000, "num_envs": 50},
    "model": {"steps": 10_000, "num_envs": 50},
    "mlp": {"steps": 4000, "num_envs": 40},
}


def train_q_table(**settings):
    return train(**settings).policy().q_table()


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Taxi-v4", "grid", "Blackjack-v1"])
def test_the_default_table_is_near_the_optimum_and_healthy(env):
    result = train(env=env).result
    assert result["exact_return"] == pytest.approx(result["optimal_return"], rel=0.01, abs=0.003)
    assert result["diagnosis"] == {}


def test_tutorial_settings_solve_the_deterministic_lake():
    run = train(
        env_args=["is_slippery=False"], episodes=2000, alpha=0.8, gamma=0.95, epsilon_decay=0.999, seeds=10
    )
    assert (run.settings.num_envs, run.settings.alpha_end, run.result["episodes"]) == (1, None, 2000)
    assert run.scores.tolist() == [1] * 10
    assert run.curves["exploring/epsilon"][-1][1] == pytest.approx(0.999**2000)
    assert run_episodes(run.policy(3), gymnasium.make("FrozenLake-v1", is_slippery=False)) == 1


@pytest.mark.parametrize("agent", QUICK)
def test_logging_and_observers_do_not_change_the_result(agent):
    first = train_q_table(agent=agent, **QUICK[agent])
    assert torch.equal(
        first,
        train_q_table(
            agent=agent, evals=3, logs=7, eval_episodes=5, observers=[RecordingObserver()], **QUICK[agent]
        ),
    )
    assert not torch.equal(first, train_q_table(agent=agent, seed=1, **QUICK[agent]))


@pytest.mark.parametrize(
    "settings", [{"agent": "mlp"}, {"env": Corridor, "max_episode_steps": 9}], ids=["mlp", "gymnasium"]
)
def test_the_callers_random_state_and_thread_count_are_unchanged(settings):
    def get_state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
        )

    unclosed = make_vector_env(Corridor, 1)
    torch.manual_seed(5)
    before = get_state()
    qtorch.load(qtorch.train(steps=1000, num_envs=10, threads=2, **settings))
    assert get_state() == before
    unclosed.close()


@pytest.mark.parametrize("budget", [{"episodes": 40}, {"steps": 900}], ids=str)
def test_kept_episodes_and_counters_match_a_plain_count_of_the_transitions(budget):
    observer = RecordingObserver()
    run = train(
        env="grid",
        seeds=3,
        num_envs=3,
        keep_episodes=True,
        max_episode_steps=30,
        observers=[observer],
        **budget,
    )
    for learner in range(3):
        running_totals, episodes, steps = np.zeros((3, 2)), [], 0
        for step, active in zip(observer.transitions, observer.active, strict=True):
            for env in range(3 * bool(active[learner])):
                running_totals[env] += (step.reward[learner, env].item(), 1)
                steps += 1
                if step.done[learner, env]:
                    episodes.append(running_totals[env].copy())
                    running_totals[env] = 0
        assert run._trainer.get_mean_training_returns()[learner] == pytest.approx(
            np.mean(episodes, 0)[0], abs=1e-5
        )
        returns, lengths = np.array(episodes[: budget.get("episodes")]).T
        np.testing.assert_allclose(run.episode_returns[learner, : len(returns)], returns, atol=1e-4)
        assert run.episode_lengths[learner, : len(returns)].tolist() == lengths.tolist()
        assert run.episode_returns[learner, len(returns) :].isnan().all()
        assert run.result["each_learner"]["steps"][learner] == steps == budget.get("steps", steps)


def test_epsilon_decays_linearly_and_alpha_exponentially():
    curves = train(
        steps=1000, num_envs=1, alpha=0.4, alpha_end=0.004, epsilon_end=0.2, epsilon_fraction=0.5
    ).curves
    for (step, epsilon, _), (_, alpha, _) in zip(
        curves["exploring/epsilon"], curves["learning/alpha"], strict=True
    ):
        assert (epsilon, alpha) == pytest.approx(
            (max(0.2, 1 - 0.8 * step / 500), 0.4 * 0.01 ** (step / 1000))
        )


def test_a_small_budget_gets_few_environments_and_is_spent_exactly():
    run = train(steps=10_000)
    assert run.settings.num_envs <= 10 and run.result["steps"] == 10_000


@pytest.mark.parametrize("agent", QUICK)
def test_stop_at_freezes_each_learner_at_the_threshold(agent):
    run = train(agent=agent, env="grid", seeds=3, stop_at=9.4, steps=100_000, num_envs=20)
    assert run.scores.tolist() == pytest.approx([9.5] * 3)
    assert run.result["steps"] < 50_000


def test_evaluation_is_not_biased_toward_short_episodes():
    """Half the episodes last one step and pay 0; the rest last twenty and pay 20."""
    next_state = [[[0]], *([[state + 1]] for state in range(1, 20)), [[20]]]
    ends = np.isin(np.arange(21), [0, 20])[:, None, None]
    mdp = qtorch.FiniteMDP(next_state, 1, np.arange(21)[:, None, None] > 0, ends, [0.5, 0.5] + [0] * 19)
    result = train(env=mdp, steps=10, seeds=200, evals=1, final_episodes=2000).result
    assert result["exact_return"] == 10 and result["greedy_return"] == pytest.approx(10, abs=0.1)


def test_an_episode_budget_ends_on_an_environment_that_never_does():
    assert train(env=qtorch.FiniteMDP([[[0]]], 1, 1), episodes=2, evals=1).result["steps"] == 2000


def test_counters_and_averages_stay_right_past_2_to_the_24():
    result = train(
        env=qtorch.FiniteMDP([[[0]]], 1, 0.1),
        steps=2**25 + 2**16,
        num_envs=2**16,
        max_episode_steps=3,
        logs=1,
        evals=1,
    )
    assert (result.result["steps"], result.result["episodes"]) == (2**25 + 2**16, 171 * 2**16)
    assert result.curves["exploring/return"][0][1] == pytest.approx(0.3, rel=1e-6)


def test_a_diverged_learner_is_marked_and_affects_no_other():
    with Trainer(create_plan(parse_settings({"agent": "mlp", "seeds": 2} | QUICK["mlp"]))) as trainer:
        for weights in trainer.collector.agent.weights().values():
            weights[0] = torch.nan
        trainer.run()
    assert list(trainer.failures.reasons) == [0] and "diverged" in trainer.failures.reasons[0]
    assert trainer.scores.isnan().tolist() == [True, False]


def test_divergence_is_detected_in_an_agent_that_rarely_updates():
    class RareUpdates(ConstantAgent):
        step_count = 0

        def learn(self, step, alpha, epsilon):
            self.step_count += 1
            return None if self.step_count % 15 != 7 else torch.full_like(step.reward, 1e30)

    with pytest.raises(qtorch.UsageError, match="diverged"):
        train(agent=RareUpdates, steps=3000, num_envs=1)


def test_evaluations_are_dense_at_the_start():
    returns = [mean for _, mean, _ in train().curves["exact/return"]]
    assert sum(mean < 0.7 for mean in returns) >= 3 and returns[-1] > 0.74


@pytest.mark.parametrize("agent", QUICK)
def test_a_gymnasium_run_limits_instances_and_evaluation_steps(agent):
    counts = Counter()

    class CountedCorridor(Corridor):
        def __init__(self):
            super().__init__()
            counts["instances"] += 1

        def step(self, action):
            counts["steps"] += 1
            return super().step(action)

    exploration = "epsilon-greedy" if agent == "mlp" else None  # its default takes steps of its own
    result = train(
        agent=agent, env=CountedCorridor, steps=2000, max_episode_steps=50, exploration=exploration
    ).result
    assert counts["instances"] <= 12 and 0 < result["eval_steps"] <= 600
    assert counts["steps"] - 2000 - result["eval_steps"] == 2 * 17  # loading probes two instances


def test_the_learner_count_does_not_change_the_default_settings():
    one, many = (create_plan({"seeds": seeds}).settings for seeds in (1, 5000))
    assert (one.num_envs, one.steps, one.alpha_end) == (many.num_envs, many.steps, many.alpha_end)


def test_a_random_map_is_drawn_once_from_the_seed_and_stored():
    runs = [qtorch.train(env_args=["map_name=None"], steps=100, seed=seed) for seed in (1, 1, 2)]
    maps = [run.settings.env_args["desc"] for run in runs]
    assert maps[0] == maps[1] != maps[2]
    assert qtorch.evaluate(runs[2])["optimal_return"] == runs[2].result["optimal_return"]


def test_every_agent_logs_the_same_tags_in_one_tensorboard_run():
    tags = []
    for agent in QUICK:
        run = qtorch.train(agent=agent, seeds=2, **QUICK[agent])
        logged = read_events(run.path)
        assert not any(entry.is_dir() for entry in run.path.iterdir())
        assert "_hparams_/session_start_info" in logged and "_hparams_/experiment" not in logged
        step, last = logged["exact/gap"][-1]
        assert (step, last.simple_value) == (run.result["steps"], pytest.approx(run.result["gap"], abs=1e-6))
        spread = logged["spread/exact/gap/high"][-1][1].simple_value - last.simple_value
        assert spread == pytest.approx(run.scores.std(correction=0).item(), abs=1e-6)
        tags.append(set(logged))
    assert tags[0] == tags[1] == tags[2]
    assert tags[0] >= {
        "exploring/return",
        "greedy/success_rate",
        "learning/td_error",
        "learning/coverage",
        "policy/values",
    }
