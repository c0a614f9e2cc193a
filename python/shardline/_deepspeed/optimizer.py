"""What DeepSpeed's optimizer wrappers add to a torch optimizer."""

from typing import cast

from shardline._core.engine import Engine
from shardline._core.optimizer import EngineOptimizer


class DeepSpeedOptimizer(EngineOptimizer):
    """The optimizer that initialize() returns.

    Attributes:
        ignores_zero_grad: In DeepSpeed, zero_grad() between micro-batches cannot reach the
            gradients that stages 2 and 3 have sharded, and scripts rely on that.
    """

    ignores_zero_grad = False

    @property
    def cur_scale(self) -> float:
        return self.loss_scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not self.ignores_zero_grad:
            super().zero_grad(set_to_none)


def extend_optimizer(engine: Engine) -> DeepSpeedOptimizer:
    """Changes the class of `engine.optimizer` in place."""
    optimizer = cast(DeepSpeedOptimizer, engine.optimizer)
    if not isinstance(engine.optimizer, DeepSpeedOptimizer):
        optimizer.__class__ = _create_extended_class(type(optimizer))
    optimizer.ignores_zero_grad = False
    return optimizer


def _create_extended_class(original: type[EngineOptimizer]) -> type[DeepSpeedOptimizer]:
    if original is EngineOptimizer:
        return DeepSpeedOptimizer
    return type(original.__name__, (original, DeepSpeedOptimizer), {})
