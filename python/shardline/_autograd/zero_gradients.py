"""The gradients that zero_grad(set_to_none=False) leaves.

Adam still updates a parameter with such a gradient, whereas it skips one whose `.grad` is None.
"""

from collections.abc import Iterable

import torch

from shardline._parameters.weight import Weight
from shardline._utils.torch_private import disable_torch_function


class ZeroGradients:
    """Each takes the memory of one element, so it is removed before autograd accumulates."""

    def __init__(self) -> None:
        self._gradients: dict[Weight, torch.Tensor] = {}

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._gradients

    def install(self, weights: Iterable[Weight]) -> None:
        with disable_torch_function(), torch.inference_mode(False):
            for weight in weights:
                parameter = weight.parameter
                zeros = parameter.new_zeros(()).expand(parameter.shape)
                parameter.grad = self._gradients[weight] = zeros

    def uninstall(self, weight: Weight) -> None:
        """__torch_function__ must be disabled."""
        if weight in self._gradients and weight.parameter.grad is self._gradients[weight]:
            weight.parameter.grad = None

    def reinstall_all(self) -> None:
        """After a backward pass that has not added them to the step."""
        with disable_torch_function():
            for weight, gradient in self._gradients.items():
                if weight.parameter.grad is None:
                    weight.parameter.grad = gradient

    def remove_replaced(self) -> None:
        with disable_torch_function():
            self._gradients = {w: g for w, g in self._gradients.items() if w.parameter.grad is g}

    def pop_all(self) -> list[tuple[Weight, torch.Tensor]]:
        with disable_torch_function():
            for weight in self._gradients:
                self.uninstall(weight)
        gradients, self._gradients = self._gradients, {}
        return list(gradients.items())
