"""A user's nn.Module as the network: one instance for each learner, checked before training."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from qtorch.agents.dqn.layers import check_weight_count
from qtorch.agents.dqn.preprocessing import Inputs
from qtorch.errors import UsageError, report_user_errors
from qtorch.kernels.random import seed_global_generators
from qtorch.types import StateDict


class UserModules(nn.Module):
    def __init__(
        self,
        create_module: Callable[..., Any],
        learner_count: int,
        observation_shape: Sequence[int],
        action_count: int,
    ) -> None:
        super().__init__()
        self._name = f"--network {getattr(create_module, '__name__', type(create_module).__name__)}"
        self._shape, self._action_count = tuple(observation_shape), action_count
        self.instances = nn.ModuleList([first := self._build_module(create_module)])
        check_weight_count(
            learner_count * sum(map(Tensor.numel, first.parameters())), "the size of --network"
        )
        self.instances.extend(self._build_module(create_module) for _ in range(learner_count - 1))
        self._output_layer = self._find_output_layer(deepcopy(first))
        self.is_random = False  # in training mode; set by `check_trainable`

    def _build_module(self, create_module: Callable[..., Any]) -> nn.Module:
        arguments, call = (self._shape, self._action_count), "(observation_shape, action_count)"
        if isinstance(create_module, nn.Module):
            raise UsageError(f"{self._name} is an instance; pass its class, or a function of {call}")
        try:
            inspect.signature(create_module).bind(*arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self._name} must accept the arguments {call}: {error}") from None
        with report_user_errors(self._name, f"when called with {arguments}"):
            module = create_module(*arguments)
        if not isinstance(module, nn.Module):
            raise UsageError(f"{self._name} returned {type(module).__name__}; it must return an nn.Module")
        self._run_trial(module.float().eval(), 3)  # this initializes lazy layers
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise UsageError(f"{self._name} has no trainable parameters; assign its layers to attributes")
        if any(parameter.is_complex() for parameter in trainable):
            raise UsageError(f"{self._name} has complex parameters; use torch.view_as_complex on real ones")
        return module

    def _run_trial(self, module: nn.Module, batch_size: int) -> Tensor:
        """Return the outputs for an input of zeros, after checking their type and shape."""
        shape, expected = [batch_size, *self._shape], [batch_size, self._action_count]
        mode = "training" if module.training else "evaluation"
        with report_user_errors(self._name, f"in {mode} mode on input {shape}"):
            outputs = module(torch.zeros(shape))
        if not (isinstance(outputs, Tensor) and outputs.is_floating_point()):
            actual = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
            raise UsageError(f"{self._name} returned {actual}; it must return one float tensor, [B, A]")
        if list(outputs.shape[:2]) != expected or outputs.dim() > 3:
            raise UsageError(
                f"{self._name} returned shape {list(outputs.shape)} for input {shape}; it must return "
                f"{expected}, one value for each action, or K quantiles for each on a third axis"
            )
        return outputs

    @torch.no_grad()
    def _find_output_layer(self, module: nn.Module) -> str | None:
        """Return the name of the nn.Linear that produces the outputs, by a test that modifies `module`.

        Without one, as after a dueling head, training has to absorb each change of the value scale.
        """
        for name, layer in reversed(list(module.named_modules())):
            if isinstance(layer, nn.Linear) and layer.bias is not None and layer.weight.requires_grad:
                expected = -2 * self._run_trial(module, 1) - 1  # a final ReLU could pass a positive factor
                layer.weight.mul_(-2)
                layer.bias.mul_(-2).sub_(1)
                if torch.allclose(self._run_trial(module, 1), expected, atol=1e-4):
                    return name
        return None

    @torch.enable_grad()
    def check_trainable(self, batch_size: int) -> None:
        """Raise UsageError unless the module is deterministic when acting, and has a gradient."""
        module = deepcopy(self.instances[0])  # training mode modifies buffers
        with seed_global_generators(0, torch.device("cpu")):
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
            self.is_random = not torch.equal(generator_state, torch.get_rng_state())
        if not outputs.requires_grad:
            raise UsageError(f"{self._name}'s output has no gradient; remove detach() or no_grad()")
        with report_user_errors(self._name, "in the backward pass"):
            outputs.sum().backward()

    def stack_buffers(self) -> StateDict:
        """Move each buffer and frozen parameter into one tensor for all learners, and return those."""
        tensors = [dict([*each.named_parameters(), *each.named_buffers()]) for each in self.instances]
        names = [name for name, tensor in tensors[0].items() if not tensor.requires_grad]
        stacked = {name: torch.stack([each[name] for each in tensors]) for name in names}
        for name, (index, each) in product(names, enumerate(tensors)):
            each[name].data = stacked[name][index]
        return stacked

    def forward(self, inputs: Inputs) -> Tensor:
        # A copy, since a module may modify its input.
        batches = inputs.dense.unflatten(-1, self._shape).clone()
        return torch.stack([module(batches[index]) for index, module in enumerate(self.instances)]).float()

    def rescale(self, factor: Tensor, shift: Tensor) -> None:
        """Make each output y become factor·y + shift, if the output layer is known. Both are [L, 1, 1]."""
        for index, module in enumerate(self.instances if self._output_layer is not None else ()):
            layer: Any = module.get_submodule(self._output_layer or "")
            layer.weight.mul_(factor[index])
            layer.bias.mul_(factor[index, 0]).add_(shift[index, 0])
