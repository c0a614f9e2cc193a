"""As deepspeed.zero."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from shardline import _native
from shardline._core.engine import Engine
from shardline._core.registry import get_engine


@contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """A context in which `params` are unsharded.

    With `modifier_rank=0`, rank 0's values are broadcast on exit. Parameters that no engine holds
    are already unsharded. `fwd_module` is ignored, since a forward gathers whatever it reads.
    """
    if enabled and modifier_rank not in (None, 0):
        raise _native.UsageError(
            f"modifier_rank is {modifier_rank}, but only rank 0's writes can be sent to the "
            "others. Write on rank 0, or on all ranks alike."
        )
    if params is None or not enabled:
        params = []
    by_engine: dict[Engine, list[torch.Tensor]] = {}
    for parameter in [params] if isinstance(params, torch.Tensor) else params:
        if engine := get_engine(parameter):
            by_engine.setdefault(engine, []).append(parameter)
    with ExitStack() as stack:
        for engine, held in by_engine.items():
            stack.enter_context(engine.gathered(held, write=modifier_rank == 0))
        yield


@contextmanager
def Init(*_args: object, enabled: bool = True, **_placement: object) -> Iterator[None]:
    """Builds the model as usual. initialize() then shards, places and casts it by its config."""
    if enabled:
        warnings.warn(
            "zero.Init builds the full model on each rank, and initialize() shards it. If it does "
            "not fit, build it under torch.device('meta'), or use shardline.from_pretrained.",
            stacklevel=3,
        )
    yield
