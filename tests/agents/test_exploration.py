import math

import pytest
import torch
from builders import make_column
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from qtorch.kernels.exploration import (
    compute_boltzmann_value,
    compute_epsilon_greedy_value,
    epsilon_greedy,
    sample_boltzmann_action,
    select_greedy_action,
)
from qtorch.kernels.targets import best_value, td_target


def get_frequencies(q, epsilon, mask=None):
    """The uniform numbers are evenly spaced, so the frequencies are the probabilities."""
    uniforms = ((torch.arange(12_000) + 0.5) / 12_000)[None]
    mask = None if mask is None else tensor(mask).expand(1, 12_000, -1)
    actions = epsilon_greedy(tensor(q).expand(1, 12_000, -1), mask, make_column(epsilon), uniforms)
    return (actions[0].bincount(minlength=len(q)) / 12_000).tolist()


def test_terminal_target_is_the_reward():
    target = td_target(tensor([[1.0, 1.0]]), tensor([[8.0, 8.0]]), tensor([[False, True]]), make_column(0.5))
    assert target.tolist() == [[5.0, 1.0]]


@pytest.mark.parametrize(
    ("q", "epsilon", "mask", "expected"),
    [
        ([0.0, 0.0, 0.0, 0.0], 0, None, [0.25] * 4),
        ([1.0, 0.0, 0.0, 1.0], 0, None, [0.5, 0, 0, 0.5]),
        ([0.0, 3.0, 1.0, 2.0], 0.2, None, [0.05, 0.85, 0.05, 0.05]),
        ([5.0, 5.0, 1.0, 2.0], 0.4, None, [0.4, 0.4, 0.1, 0.1]),
        ([0.0, -3.0, -1.0, 0.0], 0.2, [False, True, True, False], [0, 0.1, 0.9, 0]),
    ],
)
def test_epsilon_greedy_has_the_textbook_probabilities(q, epsilon, mask, expected):
    assert get_frequencies(q, epsilon, mask) == pytest.approx(expected, abs=2e-4)


@given(st.lists(st.tuples(st.floats(-9, 9), st.booleans()), min_size=1, max_size=9), st.floats(0, 1))
def test_no_random_number_selects_a_masked_action(entries, epsilon):
    q, mask = (
        tensor(side).expand(1, 3, -1) for side in zip(*entries, (0.0, True), (99.0, False), strict=True)
    )
    actions = epsilon_greedy(q, mask, make_column(epsilon), tensor([[0, 0.5, 1 - 2**-24]]))
    assert mask[0, 0, actions[0]].all()


def test_nan_values_still_give_valid_actions():
    assert len(get_frequencies([torch.nan] * 3, 0.1)) == 3
    assert get_frequencies([torch.nan] * 3, 0.1, [False, True, False]) == [0, 1, 0]


def test_a_saved_policy_takes_the_first_best_allowed_action():
    q = tensor([[[9.0, 2.0, 2.0]]])
    assert select_greedy_action(q, tensor([False, True, True])).item() == 1
    assert best_value(q, tensor([False, True, True])).item() == 2


def test_expected_sarsa_weighs_by_the_exploring_policy():
    q = tensor([[[4.0, 0.0]]])
    assert compute_epsilon_greedy_value(q, None, make_column(0.5)).item() == 3


def test_boltzmann_has_softmax_probabilities_over_allowed_actions():
    q, mask = tensor([0, 2 * math.log(3), 99]), tensor([True, True, False])
    uniforms, temperature = ((torch.arange(1000) + 0.5) / 1000)[None], make_column(2)
    actions = sample_boltzmann_action(q.expand(1, 1000, 3), mask, temperature, uniforms)
    assert actions[0].bincount().tolist() == [250, 750]
    expected = 0.75 * 2 * math.log(3)
    assert compute_boltzmann_value(q[None, None], mask, temperature).item() == pytest.approx(expected)
