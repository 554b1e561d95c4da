"""The DQN update, assembled from stages. It takes batches from any source, and no environment."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qtorch.agents.deep.loss import LossStage, Outputs, TargetStage, view_outputs
from qtorch.agents.deep.normalization import NormalizationStage, TargetMoments
from qtorch.agents.deep.optimizer import create_adam
from qtorch.agents.deep.q_function import NetworkQFunction, create_components
from qtorch.agents.deep.replay_kernels import TransitionBatch
from qtorch.config import limits
from qtorch.config.schema import Settings
from qtorch.errors import require_at_most
from qtorch.kernels.backends.interface import Stage
from qtorch.kernels.primitives import get_accumulator_dtype
from qtorch.networks.interface import Architecture
from qtorch.networks.passes import NetworkPasses
from qtorch.networks.user_module import ModuleArchitecture
from qtorch.types import Setup, StateDict, copy_state, prefix_keys

_MAX_UNCAPPED_STATES = 64  # so few are fitted independently, and a cap would only bias their values
_MAX_BOUND_BATCH_SIZE = 128  # larger calls of `compute_q_values` gain nothing from stages
# The inputs' statistics take 25 small torch ops and change slowly. A CUDA graph cannot skip them.
_CPU_STATISTICS_INTERVAL = 64


# From the batch's normalized Q-values, (Q − value_offset) / value_scale, [L, B, A], and its actions, [L, B],
# to a loss for each learner, [L]. It is added to the mean of (TD error / value_scale)² / 2.
type ExtraLoss = Callable[[Tensor, Tensor], Tensor]


def _choose_polyak_rate(settings: Settings) -> float:
    """Values propagate one backup per 1 / rate updates, so a short run needs a faster target network."""
    update_count = (settings.steps or math.inf) / settings.num_envs * settings.updates_per_step
    return min(max(150 / update_count, 0.02), 0.25)


def _check_size(setup: Setup, architecture: Architecture) -> None:
    settings, parameter_count = setup.settings, setup.learners * architecture.parameter_count
    size_flag = "--hidden" if settings.network is None else "the size of --network"
    require_at_most(
        "the networks' weights", parameter_count, limits.NETWORK_WEIGHTS, f"lower {size_flag} or --seeds"
    )
    sample_count = setup.learners * max(settings.batch_size, settings.num_envs)
    value_count = sample_count * (architecture.activation_count + 4 * settings.n_step)
    advice = f"lower --batch-size, --num-envs, {size_flag} or --seeds"
    require_at_most("the numbers in one update", value_count, limits.NETWORK_ACTIVATIONS, advice)


class DqnLearner:
    """L online networks, with their target networks, optimizer and normalization."""

    def __init__(self, setup: Setup, extra_loss: ExtraLoss | None = None) -> None:
        self._setup, settings, self._extra_loss = setup, setup.settings, extra_loss
        self._preprocessor, architecture = create_components(setup)
        _check_size(setup, architecture)
        if isinstance(architecture, ModuleArchitecture):
            architecture.check_trainable(settings.batch_size)
        parameters, buffers = architecture.create_weights(setup.learners, setup.dice)
        self.q_function = q_function = NetworkQFunction(self._preprocessor, architecture, parameters, buffers)
        self.target_parameters = parameters.clone()
        self._target_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
        self._online = NetworkPasses(architecture, parameters, buffers, setup.backend)
        self._target = NetworkPasses(
            architecture, self.target_parameters, self._target_buffers, setup.backend
        )
        self._optimizer = create_adam(parameters, settings.max_grad_norm, settings.weight_decay)
        self.update_count = torch.zeros(setup.learners, 1, dtype=torch.int64, device=setup.device)
        target_rate = _choose_polyak_rate(settings) if settings.target_every is None else 1
        self._target_stage = TargetStage(
            self.target_parameters, parameters, parameters.shape[1], self.update_count,
            settings.target_every or 1, parameters.new_full((setup.learners, 1), target_rate),
        )  # fmt: skip
        # The multiplications of one forward pass for one sample.
        self.sample_cost = min(architecture.parameter_count, architecture.activation_count**2)

        self._statistics_interval = _CPU_STATISTICS_INTERVAL if setup.device.type == "cpu" else 1
        self._host_update_count = 0
        self._value_moments = parameters.new_zeros(
            3, setup.learners, 1, dtype=get_accumulator_dtype(setup.device)
        )
        self._max_reward = torch.zeros_like(q_function.value_scale)
        self._output_layer = architecture.output_layer
        q_function.value_scale.fill_(settings.value_scale or 0)
        # Inference mode makes small ops faster. A user's module needs autograd for its backward pass.
        uses_inference_mode = settings.network is None and setup.device.type == "cpu"
        self._disable_autograd = torch.inference_mode if uses_inference_mode else torch.no_grad
        self._evaluations: dict[torch.Size, tuple[Tensor, Tensor, Callable[[], None]]] = {}  # by input shape

    def _tabulates(self, batch_size: int) -> bool:
        """With few states, it is cheaper to evaluate each state once than each sample."""
        return 0 < self._setup.observations.size <= batch_size and self._setup.settings.network is None

    def _list_states(self) -> Tensor:
        """Return [L, S]."""
        setup = self._setup
        return torch.arange(setup.observations.size, device=setup.device).repeat(setup.learners, 1)

    def _create_outputs(self, observation: Tensor) -> Tensor:
        return self.target_parameters.new_zeros(*observation.shape[:2], self._setup.actions)

    def _create_forward_pass(self, observation: Tensor) -> tuple[Tensor, list[Stage]]:
        inputs, preprocess = self._preprocessor.create_stage(observation)
        values = self._create_outputs(observation)
        return values, [preprocess, self._online.create_forward_stage(inputs, values)]

    def create_forward_stages(self, observation: Tensor) -> tuple[Outputs, list[Stage]]:
        """Return the online networks' outputs at `observation`, and the stages that write them."""
        tabulates = self._tabulates(observation.shape[1])
        values, stages = self._create_forward_pass(self._list_states() if tabulates else observation)
        return view_outputs(values, observation if tabulates else None), stages

    def compute_q_values(self, observation: Tensor) -> Tensor:
        """Return the same as `q_function`, by the fastest path of the backend."""
        setup, shape = self._setup, observation.shape
        if setup.backend.name != "fused" or not 0 < shape[1] <= _MAX_BOUND_BATCH_SIZE:
            return self.q_function(observation)
        if shape not in self._evaluations:
            buffer = torch.zeros(shape, dtype=torch.int64 if setup.observations.finite else torch.float32)
            values, stages = self._create_forward_pass(buffer)
            run_stages = setup.backend.bind_stages(stages, setup.learners, shape[1] * self.sample_cost)
            self._evaluations[shape] = buffer, values, run_stages
        buffer, values, run_stages = self._evaluations[shape]
        buffer.copy_(observation)
        run_stages()
        return self.q_function.denormalize(values)

    def bind_update(
        self,
        batch: TransitionBatch,
        learning_rate: Tensor,
        td_errors: Tensor,
        sampling: Sequence[Stage] = (),
        create_feedback: Callable[[Outputs], Sequence[Stage]] = lambda outputs: (),
    ) -> Callable[[], None]:
        """Return a function that runs `sampling`, then takes one gradient step on the content of `batch`.

        learning_rate: [L, 1], where 0 freezes a learner; td_errors: [L, B], written by each step.
        create_feedback: from the online outputs for the batch, to stages that follow the loss.
        """
        setup, targets = self._setup, torch.zeros_like(td_errors)
        outputs, gradient_stages = self._create_gradient_stages(batch, targets, td_errors)
        stages = [*sampling, *gradient_stages, *create_feedback(outputs)]
        stages += [self._optimizer._replace(learning_rate=learning_rate), self._target_stage]
        if setup.settings.value_scale is None:
            q_function = self.q_function
            normalize = NormalizationStage(
                targets, batch.reward, targets.shape[1], learning_rate, TargetMoments(*self._value_moments),
                self._max_reward, q_function.value_offset, q_function.value_scale,
                q_function.parameters, self.target_parameters, q_function.parameters.shape[1],
                self._output_layer,
            )  # fmt: skip
            stages.append(normalize)
        cost = 5 * min(td_errors.shape[1], setup.observations.size or math.inf) * self.sample_cost
        run_stages = setup.backend.bind_stages(stages, setup.learners, int(cost))
        buffers = self.q_function.buffers

        def update() -> None:
            with self._disable_autograd():
                previous_buffers = {name: buffer.clone() for name, buffer in buffers.items()}
                run_stages()
                if buffers:
                    self._update_buffers(previous_buffers, learning_rate > 0)
                count = self._host_update_count = self._host_update_count + 1
                if count % self._statistics_interval == 0 or count.bit_count() == 1:
                    self._preprocessor.update_statistics(batch.observation, learning_rate > 0)

        return update

    def _create_gradient_stages(
        self, batch: TransitionBatch, targets: Tensor, td_errors: Tensor
    ) -> tuple[Outputs, list[Stage]]:
        tabulates = self._tabulates(td_errors.shape[1])
        source = self._list_states() if tabulates else batch.observation
        inputs, preprocess = self._preprocessor.create_stage(source)
        online, next_online, next_target, output_gradient = (self._create_outputs(source) for _ in range(4))
        forward, backward = self._online.create_training_stages(
            inputs, online, output_gradient, self._optimizer.gradient
        )
        stages: list[Stage] = [preprocess]
        states, next_states = (batch.observation, batch.next_observation) if tabulates else (None, None)
        if tabulates:
            next_inputs, next_online = inputs, online
        else:
            next_inputs, preprocess_next = self._preprocessor.create_stage(batch.next_observation)
            stages += [preprocess_next, self._online.create_forward_stage(next_inputs, next_online)]
        # Below 0, overestimates are the optimism that drives exploration.
        min_cap = math.inf if 0 < self._setup.observations.size <= _MAX_UNCAPPED_STATES else 0.0
        loss = LossStage(
            view_outputs(online, states), view_outputs(next_online, next_states),
            view_outputs(next_target, next_states),
            batch.action, batch.reward, batch.discount,
            None if batch.next_mask is None else batch.next_mask.flatten(0, 1),
            torch.ones_like(targets) if batch.weight is None else batch.weight,
            self.q_function.value_offset, self.q_function.value_scale, min_cap, td_errors.shape[1],
            targets, td_errors, output_gradient.flatten(0, 1),
        )  # fmt: skip
        stages += [self._target.create_forward_stage(next_inputs, next_target), forward, loss]
        if (extra_loss := self._extra_loss) is not None:

            @torch.inference_mode(False)
            @torch.enable_grad()
            def add_extra_gradient() -> None:
                outputs = online.clone().requires_grad_()
                samples = outputs if states is None else outputs.take_along_dim(states.unsqueeze(-1), 1)
                output_gradient.add_(torch.autograd.grad(extra_loss(samples, batch.action).sum(), outputs)[0])

            stages.append(add_extra_gradient)
        return loss.online, [*stages, backward]

    def _update_buffers(self, previous_buffers: StateDict, active: Tensor) -> None:
        """Restore the module buffers of the learners not in `active`, [L, 1], and update the target's."""
        rate = self._target_stage.get_rate(None)[0, 0]
        for name, buffer in self.q_function.buffers.items():
            buffer.data.copy_(
                buffer.where(active.view(-1, *[1] * (buffer.dim() - 1)), previous_buffers[name])
            )
            target = self._target_buffers[name]
            target.copy_(target.lerp(buffer, rate.to(buffer.dtype)) if buffer.is_floating_point() else buffer)

    def state_dict(self) -> StateDict:
        """Return the live tensors that training needs besides `q_function.get_weights()`."""
        return {
            "target": self.target_parameters,
            "target_rate": self._target_stage.rate,
            "update_count": self.update_count,
            "input_sums": self._preprocessor.sums,
            "value_moments": self._value_moments,
            "max_reward": self._max_reward,
            "adam_first_moment": self._optimizer.first_moment,
            "adam_second_moment": self._optimizer.second_moment,
            "adam_first_rate": self._optimizer.first_rate,
            "adam_second_rate": self._optimizer.second_rate,
        } | prefix_keys(target_buffers=self._target_buffers)

    def load_state_dict(self, state: StateDict) -> None:
        copy_state(self.state_dict(), state)
        self._host_update_count = int(self.update_count[0])
