"""Q(s,·) = value_offset + value_scale · network(preprocess(s)), and the choice of its parts."""

import torch
from torch import Tensor

from qtorch.errors import UsageError
from qtorch.kernels.random import derive_seed
from qtorch.networks.cnn import CnnArchitecture
from qtorch.networks.interface import Architecture
from qtorch.networks.mlp import MlpArchitecture
from qtorch.networks.preprocessing import ObservationPreprocessor, detect_image
from qtorch.networks.user_module import ModuleArchitecture
from qtorch.spaces import Observations
from qtorch.types import Setup, StateDict, prefix_keys, select_prefix


def _has_array_input(observations: Observations) -> bool:
    """Return whether a user's module receives the array itself, rather than a flat one-hot encoding."""
    return len(observations.paths) == 1 and (len(observations.low) > 1 or not observations.finite)


def _create_preprocessor(setup: Setup) -> ObservationPreprocessor:
    settings, observations, is_module = setup.settings, setup.observations, setup.settings.network is not None
    keeps_shape = _has_array_input(observations) if is_module else settings.channels is not None
    if keeps_shape:
        one_hot = [False] * len(observations.low)
    else:  # for the MLP, one input with the values 0 and 1 does the work of two one-hot inputs
        columns = zip(observations.levels, observations.low, strict=True)
        one_hot = [levels > 0 and (is_module or (levels, low) != (2, 0)) for levels, low in columns]
    image = detect_image(observations) if keeps_shape else None
    return ObservationPreprocessor(observations, setup.learners, setup.device, one_hot, image, not is_module)


def create_components(setup: Setup) -> tuple[ObservationPreprocessor, Architecture]:
    """Return the preprocessor and the architecture that the settings select. No weights are allocated."""
    settings, observations = setup.settings, setup.observations
    preprocessor = _create_preprocessor(setup)
    if settings.network is not None:
        if setup.network is None:
            raise UsageError(
                f"this run uses the network {settings.network}, and a stored run never imports code; "
                "name it again with --network, or network= in Python"
            )
        shape = observations.shape if _has_array_input(observations) else [preprocessor.width]
        seed = derive_seed(settings.seed, 4)
        return preprocessor, ModuleArchitecture(setup.network, shape, setup.actions, seed, setup.dice)
    if settings.channels is None:
        return preprocessor, MlpArchitecture(
            preprocessor.width, settings.hidden, setup.actions, len(observations.low)
        )
    if (image := detect_image(observations)) is None:
        raise UsageError(
            f"--channels is for images of at least 5×5, but the observations have shape {observations.shape} "
            f"and dtype {observations.dtype}; omit --channels"
        )
    return preprocessor, CnnArchitecture(image, settings.channels, settings.hidden, setup.actions)


class NetworkQFunction:
    """A pure tensor function of the observations, for L learners."""

    def __init__(
        self,
        preprocessor: ObservationPreprocessor,
        architecture: Architecture,
        parameters: Tensor,
        buffers: StateDict,
    ) -> None:
        """parameters: [L, P]; buffers: each [L, ...]. Neither is copied."""
        self.preprocessor, self.parameters, self.buffers = preprocessor, parameters, buffers
        self.network = architecture.bind(parameters, buffers)
        self.value_offset, self.value_scale = (parameters.new_zeros(len(parameters), 1) for _ in range(2))

    def __call__(self, observation: Tensor) -> Tensor:
        """From [L, N] or [L, N, D] to [L, N, A]."""
        return self.denormalize(self.network(self.preprocessor(observation)))

    def denormalize(self, outputs: Tensor) -> Tensor:
        """From the network's outputs to Q-values, both [L, N, A]."""
        return torch.addcmul(self.value_offset.unsqueeze(-1), self.value_scale.unsqueeze(-1), outputs)

    def get_weights(self) -> StateDict:
        return {
            "network": self.parameters,
            "input_mean": self.preprocessor.mean,
            "input_scale": self.preprocessor.scale,
            "value_offset": self.value_offset,
            "value_scale": self.value_scale,
        } | prefix_keys(buffers=self.buffers)


def build_q_function(setup: Setup, weights: StateDict) -> NetworkQFunction:
    """weights: the result of `get_weights`, each [L, ...]."""
    preprocessor, architecture = create_components(setup)
    parameters, buffers = weights["network"], select_prefix(weights, "buffers")
    buffer_shapes = {name: tensor.shape[1:] for name, tensor in buffers.items()}
    if parameters.shape[1] != architecture.parameter_count or buffer_shapes != architecture.buffer_shapes:
        raise UsageError(
            f"the stored weights ({parameters.shape[1]:,} parameters, {len(buffers)} buffers) do not "
            f"match the network ({architecture.parameter_count:,}, {len(architecture.buffer_shapes)}); "
            "use the network that trained the run"
        )
    q_function = NetworkQFunction(preprocessor, architecture, parameters, buffers)
    for name in ("input_mean", "input_scale", "value_offset", "value_scale"):
        q_function.get_weights()[name].copy_(weights[name])
    return q_function
