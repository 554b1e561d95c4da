import numpy as np
import pytest
import torch

import qtorch
from qtorch.mdp.solver import solve_mdp


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"probability": 0.5}, r"do not add up to 1 \(state 0, action 0\)"),
        ({"next_state": [[[1]], [[2]]]}, r"not one of the 2 states \(state 1"),
        ({"next_state": [[[1.7]], [[0]]]}, "next_state must contain integers, not 1.7"),
        ({"reward": [1, 2]}, "reward has shape"),
        ({"reward": np.nan}, "NaN"),
        ({"start": 2}, "start must be"),
        ({"start": 0.5}, "start must contain integers"),
        ({"start": [np.nan, 1]}, "start must be"),
        ({"terminated": 0.5}, "terminated must contain true or false"),
        ({"observations": [0, -1]}, "observation is negative"),
        ({"reward_noise": -1}, "reward_noise is negative"),
        ({"masks": [[True], [False]]}, "no action is allowed"),
    ],
)
def test_invalid_arrays_are_named(changes, message):
    with pytest.raises(qtorch.UsageError, match=message):
        qtorch.FiniteMDP(**{"next_state": [[[1]], [[0]]], "probability": 1, "reward": 0} | changes)


@pytest.mark.parametrize(("probability", "reward"), [(0, 0), (np.nan, -np.inf), (0.1, np.nan)])
def test_masked_actions_need_no_outcomes(probability, reward):
    transitions = [[[probability] * 2, [0, 1]], [[0, 0]] * 2]
    options = {"masks": [[False, True], [False, False]]}
    table = {0: [[], [(1, 1, 3, True)]], 1: [[], []]}
    for mdp in (
        qtorch.FiniteMDP.from_dense(transitions, [[reward, 3], [0, 0]], terminal=[False, True], **options),
        qtorch.FiniteMDP.from_table(table, **options),
    ):
        assert solve_mdp(mdp, 0.9, 5).q[0].tolist() == [-np.inf, 3]
        assert mdp.probability.sum(-1).eq(1).all()


def test_aliased_states_share_the_actions_that_all_reachable_ones_allow():
    masks = [[1, 1, 0], [0, 1, 1], [1, 0, 1], [1, 0, 0], [0, 0, 1]]  # state 2 is unreachable
    mdp = qtorch.FiniteMDP(
        np.zeros((5, 3, 1)),
        1,
        0,
        True,
        [0.25, 0.25, 0, 0.25, 0.25],
        masks=masks,
        observations=[0, 0, 0, 2, 2],
    )
    assert mdp.observed_masks.int().tolist() == [[0, 1, 0], [1, 1, 1], [1, 0, 1]]


def test_changing_the_callers_tensors_does_not_change_the_mdp():
    next_state, reward = torch.tensor([[[1]], [[1]]]), torch.ones(2, 1, 1, dtype=torch.float64)
    mdp = qtorch.FiniteMDP(next_state, 1, reward)
    next_state.fill_(10**9)
    reward.zero_()
    assert mdp.next_state.max() == 1 and solve_mdp(mdp, 0.5, 5).q[0].item() == pytest.approx(2)
