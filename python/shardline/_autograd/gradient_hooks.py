"""Moves each gradient from `.grad` into the engine, after the program's own hooks have run."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._autograd.grad_placeholder import GradPlaceholders
from shardline._autograd.zero_gradients import ZeroGradients
from shardline._hooks import create_weak_hook
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.torch_private import (
    disable_torch_function,
    get_post_accumulate_hooks,
)


class GradientHooks:
    """Note [Local sums]: a program can see a parameter's real `.grad` tensor through a
    post-accumulate hook, or because it assigned that tensor. Autograd then keeps accumulating this
    rank's sum in it until the step, as in PyTorch, and the engine receives each change.
    """

    def __init__(
        self,
        layout: Layout,
        on_backward: Callable[[], None],
        on_gradient: Callable[[Weight, torch.Tensor], None],
    ) -> None:
        """`on_backward` precedes each `on_gradient`, which receives the term to add."""
        self._weights = layout.weights
        self._listed = [weight for weight in layout.weights if weight.is_listed]
        self._on_backward = on_backward
        self._on_gradient = on_gradient
        self._placeholders = GradPlaceholders()
        self._zeros = ZeroGradients()
        self._last_stepped: list[Weight] = []  # PyTorch would still have a `.grad` for these.
        self._thread_id: int | None = None  # Which accumulates in the running backward pass.
        self._has_concurrent_backward = False
        # Each parameter's table of post-accumulate hooks, and the id of ours in it.
        self._hook_tables: dict[Weight, tuple[dict[int, Any], int]] = {}
        # See Note [Local sums].
        self._local_sums: dict[Weight, torch.Tensor] = {}
        self._added_sums: dict[Weight, torch.Tensor] = {}  # Copies of what the engine has received.
        self._starts_local_sum: set[Weight] = set()

    def register_hooks(self) -> Iterator[RemovableHandle]:
        for weight in self._weights:
            if weight.group is None:
                continue
            parameter = weight.parameter
            yield parameter.register_hook(create_weak_hook(self._pre_accumulate, weight.index))
            hook = create_weak_hook(self._post_accumulate, weight.index)
            handle = parameter.register_post_accumulate_grad_hook(hook)
            self._hook_tables[weight] = get_post_accumulate_hooks(parameter), handle.id
            yield handle

    def add_zero_gradients(self, add: Callable[[Weight, torch.Tensor], None]) -> bool:
        """Adds those that no backward pass has replaced. Returns whether there were any."""
        zeros = [
            (w, g) for w, g in self._zeros.pop_all() if w not in self._placeholders.is_installed
        ]
        for weight, gradient in zeros:
            add(weight, gradient)
            with disable_torch_function():
                self._placeholders.install(weight)
        return bool(zeros)

    def end_backward(self) -> None:
        self._placeholders.reinstall_all()
        self._zeros.reinstall_all()
        self._starts_local_sum.clear()
        self._thread_id = None

    def detect_zero_grad(self) -> bool:
        """Returns whether the program has cleared the gradients, which the engine must discard."""
        self._zeros.remove_replaced()
        if self._placeholders.were_all_cleared():
            zeroed = self._placeholders.find_zeroed()
            self.reset()
            self._zeros.install(zeroed)
            return True
        return False

    def hide_placeholders(self) -> None:
        self._placeholders.uninstall_all()

    def end_step(self) -> None:
        stepped = list(self._placeholders.is_installed)
        self.reset()
        self._last_stepped = stepped

    def reset(self) -> None:
        """Call it when the engine has discarded its gradients."""
        self._placeholders.remove_all()
        self._zeros.pop_all()
        self._has_concurrent_backward = False
        self._last_stepped = []
        self._local_sums.clear()
        self._added_sums.clear()

    def get_local_sums(self) -> dict[str, torch.Tensor]:
        """By parameter name. See Note [Local sums]."""
        return {weight.name: added_sum for weight, added_sum in self._added_sums.items()}

    def restore(self, indices: list[int], local_sums: dict[str, torch.Tensor]) -> None:
        """Call it when a load has given the engine gradients for the weights at `indices`."""
        self.reset()
        with disable_torch_function():
            for weight in map(self._weights.__getitem__, indices):
                self._placeholders.install(weight)
                local_sum = local_sums.get(weight.name)
                if local_sum is not None and local_sum.shape == weight.parameter.shape:
                    self._added_sums[weight] = local_sum.to(weight.parameter)
                    self._local_sums[weight] = self._added_sums[weight].clone()

    def zero_grad(self, *, set_to_none: bool) -> None:
        """As Optimizer.zero_grad(), after the engine has discarded its gradients."""
        with disable_torch_function():
            with_gradient = {w for w in self._listed if w.parameter.grad is not None}
            with_gradient.update(self._last_stepped)
            self.reset()
            for weight in self._listed:
                if set_to_none:
                    weight.parameter.grad = None
                elif weight.parameter.grad is not None:  # The program has assigned it.
                    weight.parameter.grad.zero_()
                    with_gradient.discard(weight)
        if not set_to_none:
            self._zeros.install(weight for weight in self._listed if weight in with_gradient)

    def validate(self) -> None:
        """Raises if a parameter of the optimizer has a gradient that the engine would not apply."""
        self._check_single_backward()
        for hooked, added_sum in self._added_sums.items():
            if not self._local_sums[hooked].to_dense().allclose(added_sum, 0, 0, equal_nan=True):
                raise _native.UsageError(
                    f"The gradient of '{hooked.name}' was modified after backward, when the engine "
                    "had already taken it. Call engine.optimizer.zero_grad(), and change gradients "
                    "in a hook."
                )
        assigned = self._placeholders.find_assigned(self._listed)
        weight = next((weight for weight in assigned if weight not in self._zeros), None)
        if weight is not None and weight.group is None:
            raise _native.UsageError(
                f"'{weight.name}' has a gradient, but it was frozen when the engine was created. "
                "To unfreeze it later, create the engine with it trainable and then freeze it."
            )
        if weight is not None:
            raise _native.UsageError(
                f"'{weight.name}'.grad was set by hand, but the engine applies only what backward "
                "computes. Call engine.optimizer.zero_grad(), and change gradients in a "
                "tensor hook."
            )

    def _check_single_backward(self) -> None:
        if self._has_concurrent_backward:
            raise _native.UsageError(
                "Two threads ran backward through this model at once, so the step's gradients are "
                "incomplete. Call engine.optimizer.zero_grad(), and serialize the calls."
            )

    def _pre_accumulate(self, index: int) -> None:
        self._on_backward()
        if self._thread_id != threading.get_ident():
            self._has_concurrent_backward |= self._thread_id is not None
            self._check_single_backward()
            self._thread_id = threading.get_ident()
        weight = self._weights[index]
        hooks, own_id = self._hook_tables[weight]
        has_program_hook = len(hooks) > 1
        has_gradient = weight in self._placeholders.is_installed
        if not has_program_hook and not has_gradient and weight.parameter.grad is None:
            return
        if has_program_hook:
            hooks[own_id] = hooks.pop(own_id)  # Ours must run last.
        with disable_torch_function():
            self._zeros.uninstall(weight)
            if not has_gradient:
                if has_program_hook or weight.parameter.grad is not None:
                    self._starts_local_sum.add(weight)
                return
            if has_program_hook and weight not in self._local_sums:
                raise _native.UsageError(
                    f"A post-accumulate hook was registered on '{weight.name}' between two "
                    "backward passes, so it cannot see the first gradient. Register it after a "
                    "step."
                )
            self._placeholders.uninstall(weight)
            if weight in self._local_sums:
                weight.parameter.grad = self._local_sums[weight]

    def _post_accumulate(self, index: int) -> None:
        weight = self._weights[index]
        with disable_torch_function():
            gradient, weight.parameter.grad = weight.parameter.grad, None
            if weight in self._local_sums or weight in self._starts_local_sum:
                gradient = self._update_local_sum(weight, gradient)
            if gradient is not None:
                self._on_gradient(weight, gradient.detach() if gradient.requires_grad else gradient)
                self._placeholders.install(weight)

    def _update_local_sum(
        self, weight: Weight, gradient: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Returns the change from what the engine has received."""
        previous_sum = self._added_sums.get(weight)
        if gradient is None and previous_sum is not None:
            raise _native.UsageError(
                f"A hook set '{weight.name}'.grad to None, but the engine already holds a gradient "
                "for it. Call zero_() on the gradient instead."
            )
        if gradient is None:
            return None
        self._local_sums[weight] = gradient
        current_sum = self._added_sums[weight] = gradient.detach().to_dense().clone()
        return current_sum if previous_sum is None else current_sum - previous_sum
