"""The Q-network: Q(s,·) = value_offset + value_scale · body(preprocessor(s)), for L learners."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qtorch.agents.dqn.fused_mlp import MAX_FUSED_BATCH_SIZE, FusedMlp
from qtorch.agents.dqn.layers import ConvolutionalBranch, Mlp
from qtorch.agents.dqn.preprocessing import Preprocessor
from qtorch.agents.dqn.user_module import UserModules
from qtorch.config.schema import parse_settings
from qtorch.errors import UsageError
from qtorch.kernels.backends.interface import Backend
from qtorch.kernels.random import derive_seed, seed_global_generators
from qtorch.spaces import Observations
from qtorch.spaces.observations import detect_images
from qtorch.types import Setup, StateDict, copy_state, prefix_keys


class QNetwork(nn.Module):
    """Maps encoded observations, [L, B] or [L, B, D], to Q-values, [L, B, A].

    The arguments after `hidden` are those of the flags with the same names.
    """

    value_offset: Tensor  # this and the next are [L, 1]
    value_scale: Tensor

    def __init__(
        self,
        observation_space: Any,
        action_count: int,
        hidden: Sequence[int] = (128, 128),
        *,
        learners: int = 1,
        channels: Sequence[int] | None = None,
        kernel_sizes: Sequence[int] | None = None,
        quantiles: int | None = None,
        architecture: str = "dueling",
        network: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__()
        options: Any = {"hidden": hidden, "channels": channels, "architecture": architecture}
        options = parse_settings(options | {"quantiles": quantiles, "seeds": learners})
        hidden, channels, architecture = map(options.get, ("hidden", "channels", "architecture"))
        observations, is_plain = Observations.of(observation_space), architecture == "plain"
        images = detect_images(observations) if channels or network else []
        if channels and not images:
            raise UsageError(
                f"--channels is for images of at least 5×5, but the observations have shape "
                f"{observations.shape} and dtype {observations.dtype}; omit --channels"
            )
        self.preprocessor = Preprocessor(observations, learners, images, network is None, not is_plain)
        self.body: Mlp | UserModules
        if network is None:
            branches = [ConvolutionalBranch(learners, each, channels or (), kernel_sizes) for each in images]
            shape = (action_count, quantiles) if quantiles else (action_count,)
            self.body = Mlp(self.preprocessor, branches, hidden, shape, is_plain)
        else:
            input_shape = observations.shape if observations.is_array else [self.preprocessor.width]
            self.body = UserModules(network, learners, input_shape, action_count)
        self.register_buffer("value_offset", torch.zeros(learners, 1))
        self.register_buffer("value_scale", torch.ones(learners, 1))
        self._state_count = observations.size if network is None else 0
        self._weights: StateDict = {}
        self.fused: FusedMlp | None = None

    def forward(self, observation: Tensor) -> Tensor:
        return average_quantiles(self.compute_values(observation))

    def quantiles(self, observation: Tensor) -> Tensor:
        """Return [L, B, A, K], whose mean is Q."""
        return expand_quantiles(self.compute_values(observation))

    def compute_values(self, observation: Tensor, is_trained: bool = False) -> Tensor:
        """Return [L, B, A], or [L, B, A, K] with quantiles. is_trained marks the pass of an update."""
        batch_size, fused = 0 if torch.compiler.is_exporting() else observation.shape[1], self.fused
        if (states := self.list_states(batch_size)) is not None:
            return gather_states(self.compute_values(states, is_trained), observation)
        if fused and 0 < batch_size <= MAX_FUSED_BATCH_SIZE and is_trained == torch.is_grad_enabled():
            if fused.limits is None:
                observation = fused.mlp.apply_first_layer(self.preprocessor(observation))
            return fused(observation, is_trained)
        outputs = self.body(self.preprocessor(observation))
        shape = (-1, 1, 1) if outputs.dim() == 3 else (-1, 1, 1, 1)
        return torch.addcmul(self.value_offset.view(shape), self.value_scale.view(shape), outputs)

    def list_states(self, batch_size: int) -> Tensor | None:
        """Return all states, [L, S], if it is cheaper to evaluate each of them once than each sample."""
        if not 0 < self._state_count < batch_size:
            return None
        scale = self.value_scale
        return torch.arange(self._state_count, device=scale.device).expand(len(scale), -1)

    def fuse(self, backend: Backend) -> None:
        """Put the fused op under a dueling MLP on the fused backend, after `flatten_parameters`."""
        if backend.name == "fused" and isinstance(self.body, Mlp) and not self.body.is_plain:
            limits = self.preprocessor.get_buffer("limits") if self.preprocessor.is_elementwise else None
            self.fused = FusedMlp(self.body, self.get_weights(), limits, backend)

    def flatten_parameters(self) -> Tensor:
        """Move the trainable parameters into one tensor, [L, P], and return it. They become its views."""
        groups = self.list_parameters()
        rows = len(self.value_scale) // len(groups)  # the built-in network is one group of L rows
        blocks = [torch.cat([each.detach().reshape(rows, -1) for each in group], 1) for group in groups]
        flat = torch.cat(blocks)
        for parameter, view in self.view_as_parameters(flat):
            parameter.data = view
        self._weights = {"network": flat}
        if isinstance(self.body, UserModules):
            self._weights |= prefix_keys(buffers=self.body.stack_buffers())
        return flat

    def list_parameters(self) -> list[list[Tensor]]:
        modules = self.body.instances if isinstance(self.body, UserModules) else [self.body]
        return [[each for each in module.parameters() if each.requires_grad] for module in modules]

    def view_as_parameters(self, flat: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Yield each trainable parameter with its part of `flat`, [L, P], in the same shape."""
        groups = self.list_parameters()
        if self.fused:
            yield self.fused.parameters, flat
        for group, rows in zip(groups, flat.chunk(len(groups)), strict=True):
            blocks = rows.split([each.numel() // len(rows) for each in group], 1)
            yield from ((each, block.view(each.shape)) for each, block in zip(group, blocks, strict=True))

    def get_weights(self) -> StateDict:
        """Return the live tensors, each [L, ...], after `flatten_parameters`."""
        statistics = {"input_mean": self.preprocessor.mean, "input_scale": self.preprocessor.scale}
        statistics |= {"value_offset": self.value_offset, "value_scale": self.value_scale}
        return self._weights | statistics


def gather_states(values: Tensor, states: Tensor) -> Tensor:
    """From [L, S, ...] and [L, B] to [L, B, ...]."""
    index = states.reshape(*states.shape, *[1] * (values.dim() - 2))
    return values.gather(1, index.expand(-1, -1, *values.shape[2:]))


def average_quantiles(values: Tensor) -> Tensor:
    return values if values.dim() == 3 else values.mean(-1)


def expand_quantiles(values: Tensor) -> Tensor:
    return values if values.dim() == 4 else values.unsqueeze(-1)


def create_network(setup: Setup) -> QNetwork:
    """Return the networks that the settings describe, on the CPU, with weights from the run's seed."""
    names = ("hidden", "channels", "kernel_sizes", "quantiles", "architecture")
    options = {name: getattr(setup.settings, name) for name in names} | {"network": setup.network}
    with seed_global_generators(derive_seed(setup.settings.seed, 4), torch.device("cpu")):
        return QNetwork(setup.observations, setup.actions, learners=setup.learners, **options)


def build_q_function(setup: Setup, weights: StateDict) -> QNetwork:
    """weights: the result of `get_weights`, each [L, ...]."""
    network = create_network(setup).to(setup.device)
    network.flatten_parameters()
    expected = network.get_weights()
    if {name: x.shape for name, x in expected.items()} != {name: x.shape for name, x in weights.items()}:
        raise UsageError(
            f"the stored weights ({weights['network'].shape[1]:,} parameters) do not match the network "
            f"({expected['network'].shape[1]:,}); use the network that trained the run"
        )
    copy_state(expected, weights)
    return network.requires_grad_(False)
