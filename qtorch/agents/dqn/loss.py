"""The built-in losses. Each returns [L, B], in the square of the reward's unit."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from qtorch.config.schema import Settings
from qtorch.errors import UsageError
from qtorch.kernels.exploration import select_greedy_action
from qtorch.kernels.rows import get_action_value
from qtorch.kernels.targets import best_value
from qtorch.types import Loss, NetworkFunction, TransitionBatch


@torch.no_grad()
def compute_td_target(
    batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction, next_value: str = "double"
) -> Tensor:
    """Return r + γ·V(s′), [L, B], where V(s′) is one of these.

    max: the target network's best value (Mnih et al. 2015).
    double: its value of the online network's best action (van Hasselt et al. 2016).
    capped: the same, but at most the online network's value, whose errors a close target network shares.
    Below 0 there is no cap, because overestimates there are the optimism that drives exploration.
    """
    target_q = target(batch.next_observation)
    if next_value == "max":
        return batch.reward.addcmul(batch.discount, best_value(target_q, batch.next_mask))
    online_q = online(batch.next_observation)
    if next_value == "capped":
        target_q = target_q.minimum(online_q.relu())
    next_action = select_greedy_action(online_q, batch.next_mask)
    return batch.reward.addcmul(batch.discount, get_action_value(target_q, next_action))


def compute_double_dqn_loss(
    batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction, next_value: str = "double"
) -> Tensor:
    """Return the squared TD errors."""
    td_target = compute_td_target(batch, online, target, next_value)
    return mse_loss(get_action_value(online(batch.observation), batch.action), td_target, reduction="none")


def compute_huber_loss(
    batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction, next_value: str = "double"
) -> Tensor:
    """Return the squared TD errors up to one `value_scale`, and a linear continuation beyond."""
    td_target = compute_td_target(batch, online, target, next_value)
    error = (get_action_value(online(batch.observation), batch.action) - td_target).abs()
    clipped = error.detach().minimum(online.value_scale)
    return clipped * (2 * error - clipped)


def _select_quantiles(quantiles: Tensor, action: Tensor) -> Tensor:
    """From [L, B, A, K] and [L, B] to [L, B, K]."""
    return quantiles.take_along_dim(action[..., None, None], 2).squeeze(2)


def compute_quantile_loss(
    batch: TransitionBatch, online: NetworkFunction, target: NetworkFunction, next_value: str = "double"
) -> Tensor:
    """Return the quantile regression loss of QR-DQN (Dabney et al. 2018), whose minimum is unbiased."""
    with torch.no_grad():
        next_quantiles = target.quantiles(batch.next_observation)
        target_q = next_quantiles.mean(-1)
        next_q = target_q if next_value == "max" else online(batch.next_observation)
        if next_value == "capped":
            next_quantiles = next_quantiles - (target_q - next_q.relu()).relu().unsqueeze(-1)
        next_returns = _select_quantiles(next_quantiles, select_greedy_action(next_q, batch.next_mask))
        returns = batch.reward.unsqueeze(-1) + batch.discount.unsqueeze(-1) * next_returns
    quantiles = _select_quantiles(online.quantiles(batch.observation), batch.action)
    if (count := quantiles.shape[-1]) == 1:
        raise UsageError("--loss quantile needs several outputs for each action, [B, A, K]")
    levels = (torch.arange(count, device=quantiles.device) + 0.5) / count
    errors = returns.unsqueeze(-2) - quantiles.unsqueeze(-1)  # [L, B, quantile, return]
    weights = levels.unsqueeze(-1) - (errors < 0).float()
    return 4 * online.value_scale * (weights * errors).mean((-2, -1))


_LOSSES = {"squared": compute_double_dqn_loss, "huber": compute_huber_loss, "quantile": compute_quantile_loss}


def get_built_in_loss(settings: Settings) -> Loss:
    return partial(_LOSSES[settings.loss], next_value=settings.next_value)
