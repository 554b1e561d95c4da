"""Munchausen DQN (Vieillard et al. 2020) as a loss.

qtorch train --agent mlp --env CartPole-v1 --n-step 1 --num-envs 16 --loss munchausen.py:compute_loss
"""

import torch

from qtorch import get_action_value

TEMPERATURE, BONUS_WEIGHT, MIN_BONUS = 0.03, 0.9, -1.0  # the first and the last in the reward's unit


def compute_loss(batch, online, target):
    with torch.no_grad():
        log_policy = (target(batch.observation) / TEMPERATURE).log_softmax(-1)
        bonus = (TEMPERATURE * get_action_value(log_policy, batch.action)).clamp(min=MIN_BONUS)
        next_q = target(batch.next_observation)
        if batch.next_mask is not None:
            next_q = next_q.masked_fill(~batch.next_mask, -torch.inf)
        soft_value = TEMPERATURE * (next_q / TEMPERATURE).logsumexp(-1)
        td_target = batch.reward + BONUS_WEIGHT * bonus + batch.discount * soft_value
    return (get_action_value(online(batch.observation), batch.action) - td_target).square()
