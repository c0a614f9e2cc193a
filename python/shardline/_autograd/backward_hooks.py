"""Tells the engine where each backward pass begins and ends."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._autograd.gradient_hooks import GradientHooks
from shardline._autograd.loss_scale import get_active_loss_scale, scale_loss
from shardline._autograd.ungrouped_gradients import UngroupedGradients
from shardline._hooks import ModuleHook, create_weak_hook
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.tensors import iter_tensors, to_dlpack_capsule
from shardline._utils.torch_private import get_backward_id, queue_backward_callback


class BackwardHooks:
    """Tracks both `engine.backward(loss)` and a plain `loss.backward()`."""

    def __init__(
        self,
        native: _native.Engine,
        layout: Layout,
        on_end: Callable[[], None],
        *,
        is_collective: bool,
    ) -> None:
        """`is_collective` says that a backward pass makes collective calls for each unit."""
        self.gradients = GradientHooks(layout, self.queue_final_callback, self._on_gradient)
        self.ungrouped = UngroupedGradients(native, layout, self._on_ungrouped_gradient)
        self._native = native
        self._layout = layout
        self._on_end = on_end
        self._is_collective = is_collective
        self._uses_loss_scaling = native.uses_loss_scaling()
        self._syncs_gradients = True
        self._has_deferred_average = False
        self._is_in_engine_backward = False
        self._has_reached_parameter = False
        # Of a plain backward pass. Autograd drops it without a call if the pass raises.
        self._final_callback: weakref.ref[Callable[[], None]] | None = None

    def register_hooks(self) -> Iterator[RemovableHandle]:
        yield self._layout.model.register_forward_hook(ModuleHook(self._post_forward))
        yield from self.gradients.register_hooks()
        yield from self.ungrouped.register_hooks()

    def run_backward(
        self, loss: torch.Tensor, is_managed: Callable[[torch.Tensor], bool], *, retain_graph: bool
    ) -> None:
        """`is_managed` says whether any engine manages a leaf tensor."""
        self.sync_gradient_state()
        scale = self._native.loss_scale() if self._uses_loss_scaling else None
        with scale_loss(loss, scale, is_managed) as scaled_loss:
            self._is_in_engine_backward = True
            try:
                scaled_loss.backward(retain_graph=retain_graph)
                self._end_backward()
            except BaseException:
                self._abort_backward()
                raise
            finally:
                self._is_in_engine_backward = False

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        previous = self._syncs_gradients
        self._set_sync(False)
        try:
            yield
        finally:
            self._set_sync(previous)

    def queue_final_callback(self) -> None:
        """Call it in any backward pass that uses the model, before that stores a gradient."""
        is_queued = self._final_callback and self._final_callback()
        if self._is_in_engine_backward or is_queued or get_backward_id() is None:
            return
        if self._final_callback:
            self._abort_backward()
        self._apply_zero_grad()
        callback = self._end_backward  # A new object each time.
        self._final_callback = weakref.ref(callback)
        queue_backward_callback(callback)

    def abort_failed_backward(self) -> None:
        """Cleans up if a plain backward pass has raised."""
        if self._final_callback and get_backward_id() is None:
            self._abort_backward()

    def sync_gradient_state(self) -> None:
        """Tells the engine what the program has done to the gradients since the last call."""
        self.abort_failed_backward()
        self._apply_zero_grad()

    def prepare_step(self) -> None:
        self.sync_gradient_state()
        self.gradients.validate()
        self.ungrouped.validate()
        if self.gradients.add_zero_gradients(self._add_gradient):
            self._native.end_backward()
        if self._has_deferred_average:
            self._average_ungrouped()

    def zero_grad(self, set_to_none: bool) -> None:
        self.abort_failed_backward()
        self._native.discard_gradients()
        self.gradients.zero_grad(set_to_none=set_to_none)

    def get_pending_state(self) -> dict[str, Any] | None:
        """For a save: the gradients of the step in progress that only Python holds. Collective."""
        self.sync_gradient_state()
        if self._native.get_backward_count() == 0:
            return None
        if self._has_deferred_average:
            self._average_ungrouped()
        return {
            "local": self.gradients.get_local_sums(),
            "ungrouped": self.ungrouped.get_gradients(),
        }

    def restore_pending_state(
        self, report: _native.LoadReport, state: dict[str, Any] | None
    ) -> None:
        """Follows a load. `state` is the saved result of get_pending_state()."""
        self._has_deferred_average = False
        self.gradients.restore(report.parameters_with_gradient, state["local"] if state else {})
        if state and report.backward_count > 0:
            self.ungrouped.restore(
                state["ungrouped"], is_same_world_size=report.has_same_world_size
            )

    def _set_sync(self, syncs_gradients: bool) -> None:
        self.abort_failed_backward()
        self._native.set_sync(syncs_gradients)
        self._syncs_gradients = syncs_gradients

    def _apply_zero_grad(self) -> None:
        if self.gradients.detect_zero_grad():
            self._native.discard_gradients()

    def _on_gradient(self, weight: Weight, gradient: torch.Tensor) -> None:
        if not self._is_in_engine_backward:
            gradient = self._convert_loss_scale(gradient)
        self._has_reached_parameter = True
        self._add_gradient(weight, gradient)

    def _add_gradient(self, weight: Weight, gradient: torch.Tensor) -> None:
        weight.check_experts_are_split("backward")
        self._native.add_gradient(weight.index, to_dlpack_capsule(gradient))

    def _convert_loss_scale(self, gradient: torch.Tensor) -> torch.Tensor:
        """Replaces the loss scale of another engine's backward pass by this engine's."""
        active_scale = get_active_loss_scale()
        if self._uses_loss_scaling and active_scale is None:
            raise _native.UsageError(
                "A loss scale is on, and loss.backward() does not apply it. "
                "Call engine.backward(loss)."
            )
        engine_scale = self._native.loss_scale() if self._uses_loss_scaling else 1
        scale_ratio = engine_scale / (active_scale or 1)
        return gradient if scale_ratio == 1 else gradient * scale_ratio

    def _on_ungrouped_gradient(self) -> None:
        self.queue_final_callback()
        self._has_reached_parameter = True

    def _post_forward(self, output: object) -> None:
        # Reentrant checkpointing nests backward passes. The model's output belongs to the
        # outermost one, whose end is the one that counts.
        for tensor in iter_tensors(output):
            if tensor.grad_fn is not None:
                self.abort_failed_backward()
                tensor.grad_fn.register_prehook(create_weak_hook(self.queue_final_callback))

    def _end_backward(self) -> None:
        self._final_callback = None
        self._on_end()
        # One rank alone may differentiate with respect to an input, unless that is collective.
        if self._has_reached_parameter or self._is_in_engine_backward or self._is_collective:
            self.gradients.add_zero_gradients(self._add_gradient)
            self._native.end_backward()
            self._has_deferred_average = True
            if self._syncs_gradients:
                self._average_ungrouped()
        self._has_reached_parameter = False
        self.gradients.end_backward()

    def _average_ungrouped(self) -> None:
        self._has_deferred_average = False
        self.ungrouped.average()

    def _abort_backward(self) -> None:
        self._final_callback = None
        self._has_reached_parameter = False
        # If the engine has failed, the propagating error reports that, and so will the next call.
        with contextlib.suppress(_native.Error):
            self._on_end()
            self._native.abort_backward()
            self._apply_zero_grad()  # The failure of a plain backward pass is seen only later.
            self.gradients.end_backward()
