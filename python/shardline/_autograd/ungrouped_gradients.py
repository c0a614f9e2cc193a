"""Averages the gradients of trainable parameters in no parameter group, as DDP does.

They remain in `.grad`, without a loss scale, so that a second optimizer can apply them.
"""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._autograd.loss_scale import get_active_loss_scale
from shardline._hooks import create_weak_hook
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.tensors import to_dlpack_capsule
from shardline._utils.torch_private import disable_torch_function

_SPARSE, _DENSE = 1, 2  # The maximum over ranks decides.


class UngroupedGradients:
    def __init__(
        self, native: _native.Engine, layout: Layout, on_gradient: Callable[[], None]
    ) -> None:
        self._on_gradient = on_gradient
        self.weights = [weight for weight in layout.weights if not weight.is_listed]
        self._native = native
        self._unmanaged = layout.unmanaged
        self._is_distributed = native.world_size() > 1
        self._uses_loss_scaling = native.uses_loss_scaling()
        self._unreduced: set[Weight] = set()

    def register_hooks(self) -> Iterator[RemovableHandle]:
        for index, weight in enumerate(self.weights):
            parameter, was_trainable = weight.parameter, weight.parameter.requires_grad
            parameter.requires_grad_(True)  # A hook requires it, and it may be unfrozen later.
            yield parameter.register_hook(_unscale_gradient)
            hook = create_weak_hook(self._post_accumulate, index)
            yield parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(was_trainable)

    def average(self) -> None:
        """A collective call, unless all these parameters are frozen."""
        with disable_torch_function():
            weights = [weight for weight in self.weights if weight.parameter.requires_grad]
            if not weights:
                return
            flags = [self._get_layout_flag(weight) for weight in weights]
            self._unreduced.clear()
            if self._is_distributed:
                label = "averaging the gradients of parameters in no group"
                flags = self._native.all_reduce_max(label, flags)
            rows = zip(weights, flags, strict=True)
            gradients = [self._average_gradient(weight, flag) for weight, flag in rows if flag]
        if self._uses_loss_scaling and not all(g.isfinite().all() for g in gradients):
            warnings.warn(
                "The loss scale overflowed, so the gradients of the parameters in no group were "
                "set to None. A second optimizer then skips this step.",
                stacklevel=1,
            )
            self.discard()

    def discard(self) -> None:
        with disable_torch_function():
            for weight in self.weights:
                weight.parameter.grad = None

    def get_gradients(self) -> dict[str, torch.Tensor]:
        """By parameter name."""
        with disable_torch_function():
            return {w.name: w.parameter.grad for w in self.weights if w.parameter.grad is not None}

    def restore(self, gradients: dict[str, torch.Tensor], *, is_same_world_size: bool) -> None:
        """`gradients` is a result of get_gradients(): on another world size, that of rank 0."""
        self._unreduced.clear()
        with disable_torch_function():
            for weight in self.weights:
                gradient = gradients.get(weight.name)
                if (
                    gradient is not None
                    and weight.spread is not _native.Spread.SHARED
                    and (not is_same_world_size or gradient.shape != weight.parameter.shape)
                ):
                    warnings.warn(
                        f"The saved gradient of the experts '{weight.name}', which are in no "
                        "group, is of another layout of ranks and was discarded.",
                        stacklevel=1,
                    )
                    gradient = None
                weight.parameter.grad = None if gradient is None else gradient.to(weight.parameter)

    def validate(self) -> None:
        for name, parameter in self._unmanaged.items() if self._is_distributed else ():
            if parameter.grad is not None:
                raise _native.UsageError(
                    f"'{name}' has a gradient, but the engine cannot average {parameter.dtype} "
                    "over ranks. Make it dense fp32, bf16 or fp16, or freeze it."
                )

    def _post_accumulate(self, index: int) -> None:
        self._on_gradient()
        self.weights[index].check_experts_are_split("backward")
        self._unreduced.add(self.weights[index])

    def _get_layout_flag(self, weight: Weight) -> int:
        """Zero if this rank has no new gradient for `weight`."""
        if weight not in self._unreduced or weight.parameter.grad is None:
            return 0
        return _SPARSE if weight.parameter.grad.is_sparse else _DENSE

    def _average_gradient(self, weight: Weight, layout_flag: int) -> torch.Tensor:
        parameter = weight.parameter
        if parameter.grad is None:
            parameter.grad = parameter.new_zeros(parameter.shape)
        if self._is_distributed:
            parameter.grad = parameter.grad.to_dense().contiguous()
            self._native.average_gradient(weight.index, to_dlpack_capsule(parameter.grad.detach()))
            if layout_flag == _SPARSE:  # By rows, as nn.Embedding produces it.
                parameter.grad = parameter.grad.to_sparse(1)
        return parameter.grad.to_dense() if self._uses_loss_scaling else parameter.grad


def _unscale_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    scale = get_active_loss_scale() or 1
    return None if scale == 1 or gradient is None else gradient / scale
