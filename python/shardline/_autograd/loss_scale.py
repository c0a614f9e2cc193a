"""Confines an engine's loss scale to the gradients that this engine applies."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from shardline._utils.torch_private import iter_leaf_nodes

# The scales of the running engine.backward() calls, innermost last. It is not thread-local, because
# autograd runs the hooks of a GPU on its own threads.
_active_scales: list[float] = []


def get_active_loss_scale() -> float | None:
    """The factor on the gradients of the running backward pass. None for loss.backward()."""
    return _active_scales[-1] if _active_scales else None


@contextmanager
def scale_loss(
    loss: torch.Tensor, scale: float | None, is_managed: Callable[[torch.Tensor], bool]
) -> Iterator[torch.Tensor]:
    """Yields the loss to call backward() on. A `scale` of None leaves it unchanged.

    Leaves that are not `is_managed`, such as inputs or another model's parameters, get unscaled
    gradients. The engines of the others use get_active_loss_scale().
    """
    with ExitStack() as cleanup:
        if scale is not None:
            loss = loss.float() * scale
            for node, leaf in iter_leaf_nodes(loss):
                if not is_managed(leaf):
                    cleanup.enter_context(node.register_prehook(_unscale_gradients))
        _active_scales.append(scale or 1.0)
        cleanup.callback(_active_scales.pop)
        yield loss


def _unscale_gradients(gradients: tuple[torch.Tensor | None, ...]) -> tuple[object, ...]:
    return tuple(g if g is None else g / _active_scales[-1] for g in gradients)
