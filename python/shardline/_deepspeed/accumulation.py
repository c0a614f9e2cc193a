"""The position of a DeepSpeedEngine in its gradient accumulation window."""

import warnings
from typing import Any

from shardline._core.engine import Engine
from shardline._deepspeed.optimizer import DeepSpeedOptimizer


class AccumulationWindow:
    """Counts micro-batches.

    Attributes:
        length: The micro-batches of one update.
        has_backward: Whether the current micro-batch has had a backward pass.
    """

    def __init__(self, core: Engine, optimizer: DeepSpeedOptimizer, length: int) -> None:
        self.length = length
        self.has_backward = False
        self._core = core
        self._optimizer = optimizer
        self._first_micro_step = 0  # Windows are counted from it.

    def get_position(self, micro_steps: int) -> int:
        """The micro-batches of the current window that have ended."""
        return (micro_steps - self._first_micro_step) % self.length

    def begin_backward(self) -> None:
        self._optimizer.ignores_zero_grad = False

    def end_micro_batch(self, *, is_boundary: bool) -> None:
        """From stage 2, DeepSpeed's accumulated gradients survive a zero_grad()."""
        self.has_backward = False
        self._optimizer.ignores_zero_grad = not is_boundary and self._core.config.stage >= 2
        if self._optimizer.ignores_zero_grad:
            self._core.hide_gradients()  # From the model's zero_grad() too.

    def state_dict(self, micro_steps: int) -> dict[str, Any]:
        position = self.get_position(micro_steps)
        return {"position": position, "length": self.length, "has_backward": self.has_backward}

    def resume(self, state: dict[str, Any] | None, micro_steps: int, backward_count: int) -> None:
        """Follows a load, and continues at the same fraction of the window.

        Args:
            state: The saved result of state_dict(). None if an Engine saved the checkpoint.
            micro_steps: The restored counter.
            backward_count: The backward passes whose gradients the load has restored.
        """
        self._first_micro_step = micro_steps
        self.end_micro_batch(is_boundary=True)
        if backward_count == 0:
            return
        if state is None:  # Each backward pass was one micro-batch.
            position = min(backward_count, self.length - 1)
            state = {
                "position": position,
                "length": self.length,
                "has_backward": position < backward_count,
            }
        position, remainder = divmod(state["position"] * self.length, state["length"])
        if remainder or (state["has_backward"] and state["length"] != self.length):
            warnings.warn(
                f"The checkpoint was saved after {state['position']} of {state['length']} "
                f"micro-batches, which is no position in a window of {self.length}. Its gradients "
                "were discarded, and the window starts again.",
                stacklevel=4,
            )
            self._optimizer.zero_grad()
            return
        self._first_micro_step -= position
        self.end_micro_batch(is_boundary=state["has_backward"])
        self.has_backward = state["has_backward"]
