"""What `.grad` holds between a backward pass and the step, while the engine has the gradient.

If it held None, clip_grad_norm_() and model.zero_grad() would silently do nothing.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardline import _native
from shardline._parameters.weight import Weight
from shardline._utils.placeholder import PlaceholderTensor
from shardline._utils.tensors import iter_tensors
from shardline._utils.torch_private import disable_torch_function

_UNSHARED_REF_COUNT = 2  # The cache, and the argument of sys.getrefcount.


class ShardedGradient(PlaceholderTensor):
    is_zeroed = False

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("detach", "detach_") or func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]  # For loops that call `grad.data.zero_()`.
        if name not in ("zero_", "_foreach_zero_"):
            return super().__torch_function__(func, types, args, kwargs)
        for gradient in iter_tensors(args[0]):
            if isinstance(gradient, ShardedGradient):
                gradient.is_zeroed = True
            else:
                gradient.zero_()
        return args[0]


class GradPlaceholders:
    """Callers must disable __torch_function__ around the methods that take one weight."""

    def __init__(self) -> None:
        self._cache: dict[Weight, ShardedGradient] = {}
        # The weights of which the engine holds a gradient, and whether `.grad` should show that.
        self.is_installed: dict[Weight, bool] = {}

    def install(self, weight: Weight) -> None:
        if weight not in self.is_installed and not self._is_reusable(weight):
            self._cache[weight] = ShardedGradient.create(
                weight.parameter,
                weight.name,
                f"The gradient of '{weight.name}' is sharded inside the engine. Read it with "
                "engine.full_grad(name), clip with max_grad_norm in the config, and find the norm "
                "in the report of engine.step(). The engine replaces DDP, GradScaler and any other "
                "optimizer of this parameter.",
            )
        placeholder = weight.parameter.grad = self._cache[weight]
        placeholder.is_zeroed = False
        self.is_installed[weight] = True

    def uninstall(self, weight: Weight) -> None:
        """Lets autograd store a gradient."""
        if self.is_installed.get(weight):
            if self._is_cleared(weight):
                raise _native.UsageError(
                    f"The gradient of '{weight.name}' was cleared or assigned in the middle of a "
                    "backward pass. Change gradients in a hook of the parameter instead."
                )
            self.is_installed[weight] = False
            weight.parameter.grad = None

    def reinstall_all(self) -> None:
        """For the weights that a backward pass has reached without storing a gradient."""
        with disable_torch_function():
            for weight in [w for w, is_installed in self.is_installed.items() if not is_installed]:
                self.install(weight)

    def were_all_cleared(self) -> bool:
        """Whether the program has cleared or replaced every gradient. Raises if only some."""
        installed = [weight for weight, is_installed in self.is_installed.items() if is_installed]
        with disable_torch_function():
            cleared = list(filter(self._is_cleared, installed))
        if 0 < len(cleared) < len(installed):
            raise _native.UsageError(
                f"The gradient of '{min(cleared, key=lambda w: w.index).name}' was cleared or set "
                "by hand, but the engine can drop only all or none. Call zero_grad() on the entire "
                "model. Change a gradient in a tensor hook, or turn off requires_grad."
            )
        return bool(cleared)

    def find_zeroed(self) -> list[Weight]:
        with disable_torch_function():
            zeroed = (weight for weight in self.is_installed if self._cache[weight].is_zeroed)
            return [weight for weight in zeroed if weight.parameter.grad is self._cache[weight]]

    def find_assigned(self, weights: Iterable[Weight]) -> list[Weight]:
        """Those of `weights` whose `.grad` the engine does not know."""
        with disable_torch_function():
            unknown = (weight for weight in weights if not self.is_installed.get(weight))
            return [weight for weight in unknown if weight.parameter.grad is not None]

    def uninstall_all(self) -> None:
        self.is_installed = dict.fromkeys(self.is_installed, False)
        with disable_torch_function():
            for weight in self.is_installed:
                if weight.parameter.grad is self._cache[weight]:
                    weight.parameter.grad = None

    def remove_all(self) -> None:
        self.uninstall_all()
        self.is_installed.clear()

    def _is_cleared(self, weight: Weight) -> bool:
        placeholder = self._cache[weight]
        return weight.parameter.grad is not placeholder or placeholder.is_zeroed

    def _is_reusable(self, weight: Weight) -> bool:
        """A placeholder that the program has kept stands for an earlier gradient."""
        return weight in self._cache and sys.getrefcount(self._cache[weight]) <= _UNSHARED_REF_COUNT
