"""Makes autograd save a reference to a sharded weight instead of its memory."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from shardline import _native
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.torch_private import (
    SavedTensorHookPair,
    get_saved_tensor_hooks,
    get_version,
    get_view_base,
    skip_compilation,
)


class SavedTensorHooks:
    """Unpacking a weight, or a view of one, unshards it, in each backward pass that requires it."""

    def __init__(self, layout: Layout, unshard: Callable[[Weight], None]) -> None:
        """`unshard` is a bound method. Graphs do not keep its object alive."""
        self._by_id = layout.by_id
        self._weak_unshard = weakref.WeakMethod(unshard)
        skip_compilation(self._pack, self._unpack, self._unshard, _is_view_of)

    def create_context(self) -> AbstractContextManager[object]:
        active = get_saved_tensor_hooks() if torch.is_grad_enabled() else True
        if active is False:
            return saved_tensors_hooks(self._pack, self._unpack)
        if active is True or active[0] == self._pack:
            return nullcontext()
        # Activation checkpointing saves no parameter, and looks for its own hooks.
        if getattr(active[0], "__module__", None) == "torch.utils.checkpoint":
            return nullcontext()
        return self._wrap_hooks(active)

    def _pack(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if weight := self._by_id.get(id(tensor)):
            return tensor, get_version(tensor), weight, None
        weight = self._by_id.get(id(get_view_base(tensor)))
        if weight and _is_view_of(tensor, weight.view):
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            return weight.parameter, get_version(tensor), weight, geometry
        # Detached, since a node that referred to its own output would never be freed.
        return tensor.detach(), get_version(tensor), None, None

    def _unpack(self, packed: tuple[Any, ...]) -> Any:
        tensor, saved_version, weight, geometry = packed
        if weight:
            self._unshard(weight)
        # Hooks disable autograd's own check for in-place modification.
        if get_version(tensor) != saved_version:
            what = f"'{weight.name}'" if weight else f"a {tensor.dtype} {list(tensor.shape)} tensor"
            raise _native.UsageError(
                f"Backward needs {what}, which has been modified by an inplace operation or a "
                "step since forward. Run backward first, or work on a copy."
            )
        if geometry:
            return weight.view.as_strided(*geometry)
        return tensor.data if weight else tensor

    def _wrap_hooks(self, outer: SavedTensorHookPair) -> saved_tensors_hooks:
        """The program's hooks still get every tensor, and may return the parameter itself."""
        outer_pack, outer_unpack = outer

        def pack(tensor: torch.Tensor) -> tuple[Weight | None, Any]:
            return self._by_id.get(id(tensor)), outer_pack(tensor)

        def unpack(packed: tuple[Weight | None, Any]) -> torch.Tensor:
            weight, outer_packed = packed
            tensor = outer_unpack(outer_packed)
            if weight is None or tensor is not weight.parameter:
                return tensor
            self._unshard(weight)
            return tensor.data

        skip_compilation(pack, unpack)
        return saved_tensors_hooks(pack, unpack)

    def _unshard(self, weight: Weight) -> None:
        if (unshard := self._weak_unshard()) is None:
            raise _native.UsageError(f"Backward needs '{weight.name}', but its engine is gone.")
        unshard(weight)


def _is_view_of(tensor: torch.Tensor, base: torch.Tensor | None) -> bool:
    """False for a view of a tensor that was assigned to the parameter's `.data`."""
    if base is None or tensor.dtype is not base.dtype:
        return False
    return tensor.data_ptr() == base.data_ptr() + tensor.storage_offset() * base.element_size()
