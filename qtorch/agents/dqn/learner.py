"""The DQN's update: a loss, its gradient and an optimizer step, on batches from any source."""

import math
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor

from qtorch.agents.dqn.layers import Mlp
from qtorch.agents.dqn.loss import compute_td_target, get_built_in_loss
from qtorch.agents.dqn.networks import (
    QNetwork,
    average_quantiles,
    create_network,
    expand_quantiles,
    gather_states,
)
from qtorch.agents.dqn.optimizer import Optimizer
from qtorch.agents.dqn.popart import PopArt, invert_scale
from qtorch.agents.dqn.user_module import UserModules
from qtorch.errors import UsageError, report_user_errors
from qtorch.kernels.random import derive_seed, seed_global_generators
from qtorch.kernels.rows import get_action_value
from qtorch.types import Loss, Setup, StateDict, TransitionBatch, copy_state, prefix_keys, select_prefix

# The statistics take as long as a small update, and change slowly. A CUDA graph cannot skip them.
_CPU_STATISTICS_INTERVAL = 32
_MIN_THREADED_PARAMETERS = 2**17  # smaller products gain nothing from the threads of `--threads`


class _OnlineFunction(NamedTuple):
    """The online network as a loss receives it. Its values at the batch's observations are computed once."""

    network: QNetwork
    observation: Tensor
    values: Tensor
    table: Tensor | None  # the values of all states, if there are fewer than samples

    @property
    def value_scale(self) -> Tensor:
        return self.network.value_scale

    def _get_values(self, observation: Tensor) -> Tensor:
        if observation is self.observation:
            return self.values if torch.is_grad_enabled() else self.values.detach()
        if self.table is None:
            return self.network.compute_values(observation)
        return gather_states(self.table, observation)

    def __call__(self, observation: Tensor) -> Tensor:
        return average_quantiles(self._get_values(observation))

    def quantiles(self, observation: Tensor) -> Tensor:
        return expand_quantiles(self._get_values(observation))


def _split_samples(samples: TransitionBatch, batch_size: int) -> list[TransitionBatch]:
    count = samples.reward.shape[1] // batch_size
    parts = ([None] * count if field is None else field.chunk(count, 1) for field in samples)
    return [samples] if count == 1 else list(map(TransitionBatch._make, zip(*parts, strict=True)))


class DqnLearner:
    """L online networks, with their target networks, optimizer and normalization."""

    def __init__(self, setup: Setup, loss: Loss | None = None) -> None:
        """`loss` replaces that of the settings."""
        self._setup, settings = setup, setup.settings
        self._loss = loss or setup.loss or get_built_in_loss(settings)
        self.online = online = create_network(setup)
        if isinstance(online.body, UserModules):
            online.body.check_trainable(settings.batch_size)
        online.to(setup.device).value_scale.fill_(settings.value_scale or 0)
        self.target = deepcopy(online)
        self.parameters = online.flatten_parameters()
        self.target_parameters = self.target.flatten_parameters()
        self.target.requires_grad_(False).preprocessor = online.preprocessor
        self._buffers, self._target_buffers = (
            select_prefix(network.get_weights(), "buffers") for network in (online, self.target)
        )
        online.fuse(setup.backend)
        self.target.fuse(setup.backend)
        if online.fused and self.parameters.shape[1] < _MIN_THREADED_PARAMETERS:
            torch.set_num_threads(1)  # until the run ends: the fused op has its own, which change no result
        self._states = online.list_states(settings.batch_size)
        self._optimizer = Optimizer(self.parameters, setup)
        # Autograd accumulates straight into the optimizer's gradient, except where its part is strided.
        self._strided_gradients = []
        for parameter, gradient in online.view_as_parameters(self._optimizer.gradient):
            if gradient.is_contiguous():
                parameter.grad = gradient
            else:
                self._strided_gradients.append((parameter, gradient))
        self._popart, self._input_sums = PopArt([online, self.target]), online.preprocessor.create_sums()

        # Values propagate one backup per 1 / rate updates, so a short run needs a faster target network.
        update_count = (settings.steps or math.inf) / settings.num_envs * settings.updates_per_step
        self._target_rate = torch.full_like(setup.gamma, min(max(150 / update_count, 0.02), 0.25))
        self.update_count = 0  # a CUDA graph advances only `_target_clock`
        self._target_clock = torch.zeros_like(setup.gamma, dtype=torch.int64)
        self._statistics_interval = _CPU_STATISTICS_INTERVAL if setup.device.type == "cpu" else 1
        self._loss_weight = online.value_scale.new_zeros(setup.learners, 1)
        self._refresh_loss_weight()
        self.q = torch.zeros(0)  # the online network's values at the latest batch, [L, B, A]
        if setup.initial_weights:
            for name, tensor in online.get_weights().items():
                tensor.copy_(setup.initial_weights[name])
            self.start_fine_tuning()

    @torch.no_grad()
    def update(self, samples: TransitionBatch, alpha: Tensor, needs_errors: bool = False) -> Tensor | None:
        """Take a gradient step on each batch of `samples`. alpha: [L, 1], where 0 freezes a learner.

        Return the TD errors of all samples if `needs_errors`; otherwise those of one batch, or None.
        """
        self._optimizer.learning_rate.copy_(alpha)
        batches = _split_samples(samples, self._setup.settings.batch_size)
        self.q = torch.cat([self._take_step(batch, alpha) for batch in batches], 1)
        self._popart.observe_rewards(samples.reward)
        # Early updates refresh the statistics more often.
        interval = min(self._statistics_interval, 1 << (self.update_count.bit_length() - 1))
        is_due = self.update_count % interval < len(batches)
        if not (is_due or needs_errors):
            return None
        batch = samples if needs_errors else batches[-1]
        td_target = compute_td_target(batch, self.online, self.target, self._setup.settings.next_value)
        if is_due:
            self._update_statistics(batch.observation, td_target, alpha, max(interval, len(batches)))
        return td_target - get_action_value(self.q[:, -td_target.shape[1] :], batch.action)

    def _take_step(self, batch: TransitionBatch, alpha: Tensor) -> Tensor:
        """Return the batch's Q-values."""
        with torch.enable_grad():
            table = None if self._states is None else self._compute_training_values(self._states, alpha)
            if table is None:
                values = self._compute_training_values(batch.observation, alpha)
            else:
                values = gather_states(table, batch.observation)
            online = _OnlineFunction(self.online, batch.observation, values, table)
            losses = self._compute_losses(batch, online)
            weight = self._loss_weight if batch.weight is None else self._loss_weight * batch.weight
            (weight * losses).sum().backward()
        for parameter, gradient in self._strided_gradients:
            if parameter.grad is not None:
                gradient.add_(parameter.grad)
                parameter.grad = None
        self._optimizer.step()
        self._update_target()
        return average_quantiles(values)

    def _compute_training_values(self, observation: Tensor, alpha: Tensor) -> Tensor:
        """Only this pass is in training mode, in which a user's module may use dropout and modify buffers."""
        body = self.online.body
        if isinstance(body, Mlp):
            return self.online.compute_values(observation, is_trained=True)
        previous_buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        with self._seed_user_code(9) if body.is_random else nullcontext():
            body.train()
            values = self.online.compute_values(observation)
            body.eval()
        for name, buffer in self._buffers.items():  # those of a frozen learner must not change
            is_active = alpha.view(-1, *[1] * (buffer.dim() - 1)) > 0
            buffer.data.copy_(buffer.where(is_active, previous_buffers[name]))
        return values

    def _compute_losses(self, batch: TransitionBatch, online: _OnlineFunction) -> Tensor:
        if self._loss is not self._setup.loss:
            return self._loss(batch, online, self.target)
        name, shape = f"--loss {self._setup.settings.loss}", batch.reward.shape
        with self._seed_user_code(10), report_user_errors(name, "when called with (batch, online, target)"):
            losses = self._loss(batch, online, self.target)
        if not isinstance(losses, Tensor) or losses.shape != shape:
            actual = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise UsageError(f"{name} returned {actual}; it must return each sample's loss, {list(shape)}")
        if not losses.requires_grad:
            raise UsageError(f"{name} has no gradient; call online(batch.observation) outside no_grad()")
        return losses

    def _seed_user_code(self, stream: int) -> AbstractContextManager[None]:
        seed = derive_seed(self._setup.settings.seed, stream, self.update_count)
        return seed_global_generators(seed, self._setup.device)

    def _update_target(self) -> None:
        self.update_count += 1
        rate = self._target_rate
        if (interval := self._setup.settings.target_every) is not None:
            rate = (self._target_clock.add_(1) % interval == 0).float()
        self.target_parameters.lerp_(self.parameters, rate)
        for name, buffer in self._buffers.items():
            target = self._target_buffers[name]
            target.copy_(target.lerp(buffer, rate[0, 0]) if buffer.is_floating_point() else buffer)

    def _update_statistics(self, observation: Tensor, td_target: Tensor, alpha: Tensor, count: int) -> None:
        """Follow the inputs and the TD targets, whatever the loss is, as `count` updates would."""
        active, body = alpha > 0, self.online.body
        self.online.preprocessor.update_statistics(self._input_sums, observation, active)
        if self._setup.settings.input_decay and isinstance(body, Mlp):
            body.shrink_inputs(self._setup.settings.input_decay * count * alpha)
        if self._setup.settings.value_scale is None:
            self._popart.update(td_target, active, count)
            self._refresh_loss_weight()

    def _refresh_loss_weight(self) -> None:
        """The gradient is that of each learner's mean of (TD error / value_scale)² / 2."""
        inverse_scale = invert_scale(self.online.value_scale)
        self._loss_weight.copy_(inverse_scale.square() / (2 * self._setup.settings.batch_size))

    @torch.no_grad()
    def start_fine_tuning(self) -> None:
        """Call this after loading another run's weights."""
        # New input statistics would change the policy, so the source's get the weight of many samples.
        mean, scale = self.online.preprocessor.mean.double(), self.online.preprocessor.scale.double()
        sums = 1e12 * torch.stack([torch.ones_like(mean), mean, mean * mean + scale**-2])
        state = {"target": self.parameters, "input_sums": sums} | prefix_keys(target_buffers=self._buffers)
        self.load_state_dict(self.state_dict() | state)

    def scale_values(self, factor: Tensor) -> None:
        """factor: [L, 1]."""
        self.online.value_offset.mul_(factor)
        self.online.value_scale.mul_(factor)
        self.load_state_dict(self.state_dict())

    def state_dict(self) -> StateDict:
        """Return the live tensors that training needs besides `online.get_weights()`."""
        state = {
            "target": self.target_parameters,
            "target_rate": self._target_rate,
            "update_count": self._target_clock.clamp_(min=self.update_count),
            "input_sums": self._input_sums,
        }
        buffers = prefix_keys(target_buffers=self._target_buffers)
        return state | self._popart.state_dict() | self._optimizer.state_dict() | buffers

    def load_state_dict(self, state: StateDict) -> None:
        """Call this after loading the online network's weights."""
        copy_state(self.state_dict(), state)
        self.update_count = int(self._target_clock[0])
        self.target.value_offset.copy_(self.online.value_offset)
        self.target.value_scale.copy_(self.online.value_scale)
        self._refresh_loss_weight()
