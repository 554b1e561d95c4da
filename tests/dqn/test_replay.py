import numpy as np
import pytest
import torch
from builders import make_agent, make_transition
from gymnasium import spaces

import qtorch
from qtorch.agents.dqn import replay as replay_module
from qtorch.envs.memory import Memory
from qtorch.spaces import Observations
from qtorch.types import Transition

GREEDY = torch.tensor([[False]])


def make_replay(**settings):
    defaults = {"n_step": 3, "replay_size": 7, "gammas": (0.5,)}
    return make_agent(20, agent="mlp", **defaults | settings).replay


def sample_segments(replay, learner=0):
    """Return the distinct (observation, reward, discount, next_observation) of a large batch."""
    batch = replay.sample(300)
    fields = (batch.observation, batch.reward, batch.discount, batch.next_observation)
    return set(zip(*(field[learner].tolist() for field in fields), strict=True))


def get_discount(replay, state):
    return next(discount for first, _, discount, _ in sample_segments(replay) if first == state)


def test_n_step_returns_stop_with_the_episode_also_across_the_ring_boundary():
    replay = make_replay()
    for state in range(10):  # 4 terminates and 6 is truncated
        done = state in (4, 6)
        replay.add(make_transition(state, 0, 8, state + (10 if done else 1), state == 4, done=done))
    assert sample_segments(replay) == {
        (3, 12, 0, 14),
        (4, 8, 0, 14),
        (5, 12, 0.25, 16),
        (6, 8, 0.5, 16),
        (7, 14, 0.125, 10),
        (8, 12, 0.25, 10),  # the newest transitions have shorter returns
        (9, 8, 0.5, 10),
    }


def test_n_step_returns_stop_before_an_exploratory_action_and_an_unrelated_observation():
    replay = make_replay()
    for state in (0, 1, 2, 3, 9):
        replay.add(make_transition(state, 0, 8, state + 1), torch.tensor([[state == 2]]))
    expected = {(0, 12, 0.25, 2), (1, 8, 0.5, 2), (2, 12, 0.25, 4), (3, 8, 0.5, 4), (9, 8, 0.5, 10)}
    assert sample_segments(replay) == expected


def test_n_step_falls_linearly_over_three_quarters_of_the_budget():
    """Of 16 steps, n is 3 before step 6, and 2 before step 12."""
    replay, discounts = make_replay(n_step_end=1, steps=16, replay_size=20), []
    for state in range(13):
        replay.add(make_transition(state, 0, 8, state + 1), GREEDY)
        discounts.append(get_discount(replay, 0))
    assert discounts[2:] == [0.125] * 3 + [0.25] * 6 + [0.5] * 2


@pytest.mark.parametrize(
    ("rewards", "length"), [([8, 8], 3), ([1, 2], 3), ([1, 3], 2), ([0, 8], 1), ([0, 0], 1)]
)
def test_n_step_stays_high_while_the_rewards_are_steady(rewards, length):
    """3 · (mean² / mean square)² is 3, 2.43, 1.92 and 0.75, and is rounded up."""
    replay = make_replay(n_step_end=1, steady_n_step=3, steps=4)
    for state in range(6):
        replay.add(make_transition(state, 0, rewards[state % 2], state + 1))
    assert get_discount(replay, 0) == 0.5**length


def test_schedule_of_n_counts_the_steps_that_a_checkpoint_left_out():
    replay, restored = (make_replay(n_step_end=1, steps=16, replay_size=20) for _ in range(2))
    for state in range(8):
        replay.add(make_transition(state, 0, 8, state + 1), GREEDY)
    restored.load_state_dict(replay.state_dict(25 * 4))
    assert get_discount(restored, 4) == 0.25  # n is 2 at step 8, and was 3 at step 4


def test_each_learner_reads_its_own_environments_with_its_own_gamma():
    replay = make_replay(gammas=(0.5, 0.25), num_envs=2, n_step=2)
    for step in range(2):
        state = torch.tensor([[0, 4], [8, 12]]) + step
        replay.add(make_transition(state, 0, state, state + 1), GREEDY.expand(2, 2))
    expected = {(8, 10.25, 0.0625, 10), (9, 9, 0.25, 10), (12, 15.25, 0.0625, 14), (13, 13, 0.25, 14)}
    assert sample_segments(replay, 1) == expected


@pytest.mark.parametrize("max_step_count", [2, 99])
def test_state_dict_restores_the_newest_steps_within_the_byte_limit(max_step_count):
    replay, restored = make_replay(), make_replay()
    for state in range(10):
        replay.add(make_transition(state, 0, 8, 19 if state == 4 else state + 1, done=state == 4), GREEDY)
    restored.load_state_dict(replay.state_dict(25 * max_step_count))
    for each in (replay, restored):
        each.add(make_transition(10, 0, 8, 11), GREEDY)
    expected = {segment for segment in sample_segments(replay) if segment[0] >= 10 - max_step_count}
    assert sample_segments(restored) == expected


@pytest.mark.parametrize(("dtype", "high"), [(np.bool_, 1), (np.uint8, 255)])
def test_images_are_stored_once_in_one_byte_per_pixel(dtype, high):
    replay = make_replay(space=spaces.Box(0, high, (10, 10, 4), dtype), channels=(2,), n_step=1)
    images = torch.randint(high + 1, (8, 1, 1, 400)).float()
    for step in range(7):
        replay.add(
            Transition(images[step], GREEDY + step, GREEDY * 0.0, images[step + 1], GREEDY, GREEDY, None)
        )
    assert replay.state_dict()["observation"].nbytes == 8 * 400
    batch = replay.sample(50)
    assert torch.equal(batch.observation[0], images[batch.action[0], 0, 0])
    assert torch.equal(batch.next_observation[0], images[batch.action[0] + 1, 0, 0])


@pytest.mark.parametrize(("done_probability", "max_frame_count"), [(0, 40 + 4), (0.2, 80), (1, 200)])
def test_a_frame_stack_stores_each_frame_once(done_probability, max_frame_count, monkeypatch):
    monkeypatch.setattr(replay_module, "_FINAL_OBSERVATION_BYTES", 0)
    memory = Memory(Observations.of(spaces.Box(0, 255, (6, 5, 2), np.uint8)), 99)
    replay, restored = (qtorch.ReplayBuffer(memory.observations, 99, 40) for _ in range(2))
    generator, steps, stack, done = torch.Generator().manual_seed(0), [], torch.zeros(1, 1, 240), ~GREEDY
    for index in range(99):
        first, frame = torch.randint(256, (2, 1, 1, 60), generator=generator).float()
        stack = memory.advance(stack, torch.tensor([[-1]]), first) if done else stack
        action, done = GREEDY + index, torch.rand(1, 1, generator=generator) < done_probability
        steps.append(
            Transition(stack, action, 0.0 * done, memory.advance(stack, action, frame), done, done, None)
        )
        replay.add(steps[-1])
        stack = steps[-1].next_observation
    restored.load_state_dict(state := replay.state_dict())
    assert state["observation"].nbytes <= max_frame_count * 60
    for batch in (replay.sample(200), restored.sample(200)):
        assert len(batch.action.unique()) >= 8
        for name in ("observation", "next_observation"):
            expected = torch.cat([getattr(steps[index], name) for index in batch.action[0]], 1)
            assert torch.equal(getattr(batch, name), expected)


def test_100_000_stacked_atari_frames_take_little_more_than_their_pixels():
    replay = qtorch.ReplayBuffer(spaces.Box(0, 255, (4, 84, 84), np.uint8), 6, 100_000, num_envs=4)
    assert replay._observations.nbytes < 1.07 * 100_000 * 4 * 84 * 84


@pytest.mark.parametrize("spare_bytes", [0, 2**26])
@pytest.mark.parametrize("done_probability", [0.1, 1])
def test_every_sample_is_a_transition_that_was_added(done_probability, spare_bytes, monkeypatch):
    """Without spare space, short episodes overwrite the oldest observations, whose transitions must go."""
    monkeypatch.setattr(replay_module, "_FINAL_OBSERVATION_BYTES", spare_bytes)
    generator, state = torch.Generator().manual_seed(0), torch.tensor([[0, 5000]])
    replay, restored = (qtorch.ReplayBuffer(spaces.Discrete(10**4), 2, 80, num_envs=2) for _ in range(2))
    for _ in range(150):
        done = torch.rand(1, 2, generator=generator) < done_probability
        replay.add(make_transition(state, 0, state, state + 1, done=done))
        state = state + 1 + 6 * done
    restored.load_state_dict(replay.state_dict())
    segments = sample_segments(restored) | sample_segments(restored) | sample_segments(restored)
    assert all(reward == first == last - 1 for first, reward, _, last in segments)
    assert len(segments) == 80 if spare_bytes else 40 <= len(segments) <= 80


def test_prioritized_sampling_is_proportional_for_each_learner_with_importance_weights():
    options = {"gammas": (0.9, 0.9), "num_envs": 20, "steps": 40, "replay_size": 60, "n_step": 1}
    replay = make_agent(60, agent="mlp", prioritized_replay=True, **options).replay
    for states in torch.arange(40).view(2, 1, 20):
        replay.add(make_transition(states.expand(2, -1), 0, 0, 59))
    errors = torch.stack([torch.linspace(-4, 0, 40), torch.linspace(0, 4, 40) ** 2])
    replay.update_priorities(errors.gather(1, replay.sample(1000).observation))
    batch = replay.sample(40_000)  # the budget is spent: the correction is complete
    priorities = (errors.abs() + 0.01) ** 0.6
    frequencies = torch.stack([row.bincount(minlength=40) for row in batch.observation]) / 40_000
    torch.testing.assert_close(frequencies, priorities / priorities.sum(1, True), atol=0.004, rtol=0)
    products = batch.weight * priorities.gather(1, batch.observation)
    torch.testing.assert_close(products, products[:, :1].expand_as(products))

    replay.add(make_transition(torch.full((2, 20), 50), 0, 0, 59))
    new_priorities = replay.state_dict()["priority"][..., -1]
    torch.testing.assert_close(new_priorities, priorities.amax(1, True).expand(-1, 20))


def test_an_empty_replay_refuses_to_sample():
    with pytest.raises(qtorch.UsageError, match="empty"):
        qtorch.ReplayBuffer(spaces.Discrete(2), 2, 10).sample(1)


def test_invalid_sizes_and_shapes_are_refused():
    with pytest.raises(qtorch.UsageError, match="n-step"):
        qtorch.ReplayBuffer(spaces.Discrete(2), 2, 10, n_step=-1)
    with pytest.raises(qtorch.UsageError, match=r"shape \[1, 1\].*give \[1, 4\]"):
        qtorch.ReplayBuffer(spaces.Discrete(2), 2, 1e4, num_envs=4).add(make_transition(0, 0, 0, 0))
