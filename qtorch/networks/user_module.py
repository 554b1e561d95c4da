"""A user's nn.Module as the network: one instance, called with each learner's weights in turn."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from qtorch.errors import UsageError
from qtorch.kernels.random import RandomStream
from qtorch.networks.interface import Backward, Inputs, OutputLayer
from qtorch.types import StateDict


@contextmanager
def _seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Layers such as Dropout use torch's global generators, whose state belongs to the caller."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.get_device_module(device).set_rng_state(
                torch.Generator(device).manual_seed(seed).get_state(), device
            )
        yield


def _draw_seed(random_stream: RandomStream) -> int:
    return int(torch.randint(2**62, (), generator=random_stream.generator, device=random_stream.device))


class ModuleArchitecture:
    """The trainable parameters form one float32 vector; all other tensors of the module are buffers."""

    def __init__(
        self,
        create_module: Callable[..., Any],
        observation_shape: Sequence[int],
        action_count: int,
        seed: int,
        random_stream: RandomStream,
    ) -> None:
        self._create_module, self._action_count = create_module, action_count
        self.observation_shape, self.random_stream = tuple(observation_shape), random_stream
        self._name = f"--network {getattr(create_module, '__name__', type(create_module).__name__)}"
        self.module = self._build_module(seed)
        self.trainable = {name: each for name, each in self.module.named_parameters() if each.requires_grad}
        if not self.trainable:
            raise UsageError(f"{self._name} has no trainable parameters; assign its layers to attributes")
        if any(parameter.is_complex() for parameter in self.trainable.values()):
            raise UsageError(
                f"{self._name} has complex parameters; use real ones, with torch.view_as_complex"
            )
        self.parameter_count = sum(parameter.numel() for parameter in self.trainable.values())
        self.activation_count = torch.Size(observation_shape).numel() + action_count  # a lower bound
        self.buffer_shapes = {name: each.shape for name, each in self._get_buffers(self.module).items()}
        with _seed_global_generators(seed, random_stream.device), self._report_errors("on a random input"):
            self.output_layer = self._find_output_layer()

    @torch.no_grad()
    def _find_output_layer(self) -> OutputLayer:
        """Find the nn.Linear that produces the outputs, by a numerical test.

        Without one, as after a dueling head, training has to absorb each change of the value scale.
        """
        starts = dict(
            zip(
                self.trainable,
                accumulate(map(Tensor.numel, self.trainable.values()), initial=0),
                strict=False,
            )
        )
        generator = torch.Generator().manual_seed(0)
        inputs = torch.rand(2, *self.observation_shape, generator=generator)
        inputs = inputs.to(self.random_stream.device, _get_input_dtype(self.module))
        for name, layer in reversed(list(self.module.named_modules())):
            prefix = f"{name}." if name else ""
            if isinstance(layer, nn.Linear) and {f"{prefix}weight", f"{prefix}bias"} <= self.trainable.keys():
                rescaled = {f"{prefix}weight": 2 * layer.weight, f"{prefix}bias": 2 * layer.bias + 1}
                expected = 2 * self.module(inputs.clone()) + 1
                if torch.allclose(
                    functional_call(self.module, rescaled, inputs.clone()), expected, atol=1e-4
                ):
                    weight_start, bias_start, count = (
                        starts[f"{prefix}weight"],
                        starts[f"{prefix}bias"],
                        layer.out_features,
                    )
                    return OutputLayer(weight_start, layer.weight.numel(), bias_start, count, count)
        return OutputLayer()

    def _build_module(self, seed: int) -> nn.Module:
        arguments = (self.observation_shape, self._action_count)
        call = "(observation_shape, action_count)"
        if isinstance(self._create_module, nn.Module):
            raise UsageError(f"{self._name} is an instance; pass its class, or a function of {call}")
        try:
            inspect.signature(self._create_module).bind(*arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self._name} must accept the arguments {call}: {error}") from None
        with _seed_global_generators(seed, self.random_stream.device), torch.no_grad():
            with self._report_errors(f"when called with {arguments}"):
                module = self._create_module(*arguments)
            if not isinstance(module, nn.Module):
                raise UsageError(
                    f"{self._name} returned {type(module).__name__}; it must return an nn.Module"
                )
            self._run_trial(module.to(self.random_stream.device).eval(), 3)  # this initializes lazy layers
        return module

    @contextmanager
    def _report_errors(self, situation: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            summary = " ".join(str(error).split())[:300]
            raise UsageError(f"{self._name} raised {type(error).__name__} {situation}: {summary}") from None

    def _run_trial(self, module: nn.Module, batch_size: int) -> Tensor:
        """Return the outputs for a constant input, after checking their type and shape."""
        shape, expected = [batch_size, *self.observation_shape], [batch_size, self._action_count]
        with self._report_errors(
            f"in {'training' if module.training else 'evaluation'} mode on input {shape}"
        ):
            outputs = module(
                torch.zeros(shape, dtype=_get_input_dtype(module), device=self.random_stream.device)
            )
        if not (isinstance(outputs, Tensor) and outputs.is_floating_point()):
            actual = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
            raise UsageError(
                f"{self._name} returned {actual}; it must return one float tensor of shape [B, A]"
            )
        if list(outputs.shape) != expected:
            raise UsageError(
                f"{self._name} returned shape {list(outputs.shape)} for input {shape}; "
                f"it must return {expected}, one value for each action"
            )
        return outputs

    def check_trainable(self, batch_size: int) -> None:
        """Raise UsageError unless the module is deterministic when acting, and has a gradient."""
        module = self._build_module(0)  # training mode modifies buffers
        with _seed_global_generators(0, self.random_stream.device), torch.enable_grad():
            generator_state = torch.get_rng_state()
            first, second = (self._run_trial(module, 1) for _ in range(2))
            if not first.isfinite().all():
                raise UsageError(f"{self._name} returned NaN or infinity for an input of zeros")
            if not (torch.equal(generator_state, torch.get_rng_state()) and torch.allclose(first, second)):
                raise UsageError(
                    f"{self._name} is random or stateful in evaluation mode, so its policy could not be "
                    "reproduced; make that depend on self.training"
                )
            outputs = self._run_trial(module.train(), min(batch_size, 3))
            if not outputs.requires_grad:
                raise UsageError(f"{self._name}'s output has no gradient; remove detach() or no_grad()")
            with self._report_errors("in the backward pass"):
                outputs.sum().backward()

    def create_weights(self, learner_count: int, random_stream: RandomStream) -> tuple[Tensor, StateDict]:
        """Each learner gets the initial weights of a new instance."""
        vectors, buffers = [], []
        for _ in range(learner_count):
            module = self._build_module(_draw_seed(random_stream))
            vectors.append(
                torch.cat([module.get_parameter(name).detach().flatten().float() for name in self.trainable])
            )
            buffers.append(self._get_buffers(module))
        return torch.stack(vectors), {
            name: torch.stack([each[name] for each in buffers]) for name in buffers[0]
        }

    def _get_buffers(self, module: nn.Module) -> StateDict:
        tensors = (*module.named_parameters(), *module.named_buffers())
        return {name: tensor.detach() for name, tensor in tensors if name not in self.trainable}

    def bind(self, parameters: Tensor, buffers: StateDict) -> "StackedModule":
        return StackedModule(parameters, buffers, self)


def _get_input_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of the first floating-point parameter, which is normally the first layer's."""
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


class StackedModule:
    def __init__(self, parameters: Tensor, buffers: StateDict, architecture: ModuleArchitecture) -> None:
        self._parameters, self._architecture, self._module = parameters, architecture, architecture.module
        self._input_dtype = _get_input_dtype(self._module)
        self._templates = architecture.trainable
        sizes = [template.numel() for template in self._templates.values()]
        self._views = [
            [
                block.view(template.shape)
                for block, template in zip(row.split(sizes), self._templates.values(), strict=True)
            ]
            for row in parameters
        ]
        self._buffers = [
            {name: each[index] for name, each in buffers.items()} for index in range(len(parameters))
        ]

    def _forward(self, views: list[list[Tensor]], inputs: Inputs) -> Tensor:
        assert inputs.dense is not None
        batches = inputs.dense.unflatten(-1, self._architecture.observation_shape)
        outputs = []
        for learner_views, buffers, batch in zip(views, self._buffers, batches, strict=True):
            pairs = zip(self._templates.items(), learner_views, strict=True)
            tensors = {name: view.to(template.dtype) for (name, template), view in pairs} | buffers
            # The input is copied, since a module may modify it.
            outputs.append(functional_call(self._module, tensors, batch.to(self._input_dtype, copy=True)))
        return torch.stack(outputs).float()

    def __call__(self, inputs: Inputs) -> Tensor:
        return self._forward(self._views, inputs)

    def forward_for_training(self, inputs: Inputs) -> tuple[Tensor, Backward]:
        leaves = [[view.detach().requires_grad_() for view in views] for views in self._views]
        seed = _draw_seed(self._architecture.random_stream)
        with _seed_global_generators(seed, self._parameters.device), torch.enable_grad():
            self._module.train()
            try:
                outputs = self._forward(leaves, inputs)
            finally:
                self._module.eval()

        def backward(gradient: Tensor) -> Tensor:
            flat_leaves = [leaf for learner_leaves in leaves for leaf in learner_leaves]
            gradients = torch.autograd.grad(outputs, flat_leaves, gradient, materialize_grads=True)
            return torch.cat([each.flatten() for each in gradients]).view_as(self._parameters)

        return outputs.detach(), backward
