import numpy as np
import pytest
import torch
from builders import CPU, make_agent, make_transition
from gymnasium import spaces
from qtorch.agents.deep.priorities import PrioritySampler

from qtorch.kernels.primitives import Batch
from qtorch.types import StepBuffers, Transition

GREEDY = torch.tensor([[False]])


def make_replay(**settings):
    defaults = {"n_step": 3, "replay_size": 7, "batch_size": 200, "gammas": (0.5,)}
    return make_agent(20, agent="mlp", **defaults | settings).replay


def add(replay, step, explored):
    indices = torch.zeros_like(step.action)
    buffers = StepBuffers(
        None,
        indices,
        step.action,
        step.observation,
        step.reward,
        step.next_observation,
        indices,
        step.terminated,
        step.done,
        None,
        2,
    )
    replay.create_write_stage(buffers, explored).run(Batch(0, len(explored), 1, 0, CPU))


def read(replay, slot=None):
    slots = None if slot is None else torch.full_like(replay.batch.action, slot)
    replay.create_read_stage(slots).run(Batch(0, len(replay.step_count), 1, 0, CPU))
    return replay.batch


def sample_segments(replay, learner=0):
    """Return the distinct (observation, reward, discount, next_observation) of a large batch."""
    batch = read(replay)
    fields = (batch.observation, batch.reward, batch.discount, batch.next_observation)
    return set(zip(*(field[learner].tolist() for field in fields), strict=True))


def test_n_step_returns_stop_with_the_episode_also_across_the_ring_boundary():
    replay = make_replay()
    for state in range(10):  # 4 terminates and 6 is truncated
        add(replay, make_transition(state, 0, 8, 10 + state, state == 4, done=state in (4, 6)), GREEDY)
    assert sample_segments(replay) == {
        (3, 12, 0, 14),
        (4, 8, 0, 14),
        (5, 12, 0.25, 16),
        (6, 8, 0.5, 16),
        (7, 14, 0.125, 19),
        (8, 12, 0.25, 19),  # the newest transitions have shorter returns
        (9, 8, 0.5, 19),
    }


def test_n_step_returns_stop_before_an_exploratory_action_and_at_a_resume():
    replay = make_replay()
    for state in range(5):
        if state == 4:
            replay.mark_truncated()
        add(replay, make_transition(state, 0, 8, state + 1), torch.tensor([[state == 2]]))
    expected = {(0, 12, 0.25, 2), (1, 8, 0.5, 2), (2, 12, 0.25, 4), (3, 8, 0.5, 4), (4, 8, 0.5, 5)}
    assert sample_segments(replay) == expected


def test_n_step_falls_linearly_over_three_quarters_of_the_budget():
    """Of 16 steps, n is 3 before step 6, and 2 before step 12."""
    replay, discounts = make_replay(n_step_end=1, steps=16, replay_size=20), []
    for state in range(13):
        add(replay, make_transition(state, 0, 8, state + 1), GREEDY)
        discounts.append(read(replay, 0).discount[0, 0].item())
    assert discounts[2:] == [0.125] * 3 + [0.25] * 6 + [0.5] * 2


def test_schedule_of_n_counts_the_steps_that_a_checkpoint_left_out():
    replay, restored = (make_replay(n_step_end=1, steps=16, replay_size=20) for _ in range(2))
    for state in range(8):
        add(replay, make_transition(state, 0, 8, state + 1), GREEDY)
    restored.load_state_dict(replay.state_dict(replay.select_positions(17 * 4)), discarded_step_count=4)
    assert read(restored, 0).discount[0, 0].item() == 0.25  # n is 2 at step 8, and was 3 at step 4


def test_each_learner_reads_its_own_environments_with_its_own_gamma():
    replay = make_replay(gammas=(0.5, 0.25), num_envs=2, n_step=2)
    for step in range(2):
        state = torch.tensor([[0, 4], [8, 12]]) + step
        add(replay, make_transition(state, 0, state, state + 1), GREEDY.expand(2, 2))
    expected = {(8, 10.25, 0.0625, 10), (9, 9, 0.25, 10), (12, 15.25, 0.0625, 14), (13, 13, 0.25, 14)}
    assert sample_segments(replay, 1) == expected


@pytest.mark.parametrize("max_step_count", [2, 99])
def test_state_dict_restores_the_newest_steps_within_the_byte_limit(max_step_count):
    replay, restored = make_replay(), make_replay()
    for state in range(10):
        add(replay, make_transition(state, 0, 8, 19 if state == 4 else state + 1, done=state == 4), GREEDY)
    restored.load_state_dict(replay.state_dict(replay.select_positions(17 * max_step_count)))
    for each in (replay, restored):
        add(each, make_transition(10, 0, 8, 11), GREEDY)
    expected = {segment for segment in sample_segments(replay) if segment[0] >= 10 - max_step_count}
    assert sample_segments(restored) == expected


@pytest.mark.parametrize(("dtype", "high"), [(np.bool_, 1), (np.uint8, 255)])
def test_images_are_stored_once_in_one_byte_per_pixel(dtype, high):
    replay = make_replay(space=spaces.Box(0, high, (10, 10, 4), dtype), channels=(2,), n_step=1)
    images = torch.randint(high + 1, (8, 1, 1, 400)).float()
    for step in range(7):
        add(
            replay,
            Transition(images[step], GREEDY.long(), GREEDY.float(), images[step + 1], GREEDY, GREEDY, None),
            GREEDY,
        )
    state = replay.state_dict(replay.select_positions())
    assert state["observation"].nbytes + state["next_observation"].nbytes == 8 * 400
    batch = read(replay, 2)
    assert torch.equal(batch.observation[:, :1], images[2])
    assert torch.equal(batch.next_observation[:, :1], images[3])


def test_prioritized_sampling_is_proportional_for_each_learner_with_importance_weights():
    setup = make_agent(agent="mlp", gammas=(0.9, 0.9), num_envs=20, batch_size=40_000, steps=40).setup
    sampler, slots = PrioritySampler(setup, capacity=3), torch.arange(40).expand(2, -1)
    errors = torch.stack([torch.linspace(-4, 0, 40), torch.linspace(0, 4, 40) ** 2])
    sampler.update(slots, errors)
    sampled, weights = sampler.sample(torch.tensor([2]))  # the budget is spent: the correction is complete
    priorities = (errors.abs() + 0.01) ** 0.6
    frequencies = torch.stack([row.bincount(minlength=60) for row in sampled]) / 40_000
    torch.testing.assert_close(frequencies[:, :40], priorities / priorities.sum(1, True), atol=0.004, rtol=0)
    assert not frequencies[:, 40:].any()
    products = weights * priorities.gather(1, sampled)
    torch.testing.assert_close(products, products[:, :1].expand_as(products))

    sampler.add(torch.tensor([2]))
    new_priorities = sampler.state_dict(torch.tensor([2]))["values"]
    torch.testing.assert_close(new_priorities, priorities.amax(1, True).expand(-1, 20))
