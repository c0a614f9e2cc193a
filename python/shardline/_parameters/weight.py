"""A parameter that the engine manages. No other module sets its `data` or its class."""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from shardline import _native
from shardline._utils.placeholder import create_inaccessible_like
from shardline._utils.tensors import TORCH_DTYPES
from shardline._utils.torch_private import (
    can_relocate_storage,
    disable_torch_function,
    forbid_data_access,
    get_storage_id,
    is_saved_in_graph,
    lock_storage,
    relocate_storage,
)

if TYPE_CHECKING:
    from shardline._parameters.layout import Unit


class Weight:
    """While it is bound, the parameter points at `external` if there is one, and else at `view`.

    Otherwise it points at a placeholder, and its class is a ShardedParameter.

    Attributes:
        index: The parameter's index in the native engine.
        is_listed: Whether a parameter group contains it.
        group: The index of that group. None if it was frozen at the start or is not listed.
        shape: The shape before experts were split.
        view: A tensor on the engine's memory. None unless the weight is bound.
        external: A tensor outside the engine that the program has pointed the parameter at.
        expert_slice: This rank's part of the first dimension, if the experts are split.
        has_all_experts: Whether `external` holds the experts of all ranks.
    """

    def __init__(
        self, index: int, name: str, parameter: nn.Parameter, unit: "Unit", group: int | None
    ) -> None:
        self.index = index
        self.name = name
        self.parameter = parameter
        self.unit = unit
        self.is_listed = group is not None
        self.group = group if parameter.requires_grad else None
        self.shape = parameter.shape
        self.spread = _native.Spread.SHARED
        self.view: torch.Tensor | None = None
        self.external: torch.Tensor | None = None
        self.expert_slice: slice | None = None
        self.has_all_experts = False
        self._view_address = 0
        self._aliased_storage: StorageWeakRef | None = None  # Of the last view.
        self._is_saved_in_graph = False
        self._plain_class = type(parameter)

    def attach(
        self,
        native: _native.Engine,
        device: torch.device,
        sharded_class: type[nn.Parameter],
        bypass_message: str,
    ) -> None:
        """Call it after the engine has copied the values. Frees them unless they are `external`.

        A call that bypasses `sharded_class` while the weight is unbound raises `bypass_message`.
        """
        self._native = native
        self._sharded_class = sharded_class
        # torch.utils.swap_tensors, which would remove the hooks, rejects a tensor that has one.
        self._weak_reference = weakref.ref(self.parameter)
        dtype, shape = native.get_local_metadata(self.index)
        like = torch.empty((), dtype=TORCH_DTYPES[dtype], device=device).expand(shape)
        self._placeholder = create_inaccessible_like(like, f"'{self.name}' {bypass_message}")
        if self.external is not None and _describe_metadata(self.external) != _describe_metadata(
            like
        ):
            self.external = None  # As after Module.to(), aliases keep the previous memory.
        self.parameter.grad = None
        self.unbind(track_aliases=False)

    def detach(self) -> None:
        """Removes what attach() left on a parameter that is bound for good."""
        del self._weak_reference
        self.view, self.external = self.parameter, None  # Or a later engine would see an alias.

    def bind(self, view: torch.Tensor) -> None:
        # All aliases must share one storage, so that they can be moved together.
        if self._aliased_storage and (alias := self._find_alias()) is not None:
            view = alias
        self.view, self._view_address = view, view.data_ptr()
        self.parameter.__class__ = self._plain_class
        self.parameter.data = view if self.external is None else self.external

    def unbind(self, *, track_aliases: bool) -> None:
        """`track_aliases` says that code outside the engine's hooks has used the parameter.

        If autograd has saved the parameter itself there, it remains an alias of the engine's
        memory for as long as that graph lives.
        """
        parameter = self.parameter
        parameter.__class__ = self._plain_class
        if track_aliases or self._aliased_storage:
            self._aliased_storage = StorageWeakRef(self._get_view().untyped_storage())
            self._is_saved_in_graph = is_saved_in_graph(parameter)
        self.view = None
        if not self._is_saved_in_graph:
            parameter.data = self._placeholder
        parameter.__class__ = self._sharded_class

    def set_guarded(self, is_guarded: bool) -> None:
        self.parameter.__class__ = self._sharded_class if is_guarded else self._plain_class

    def detect_assignment(self) -> str | None:
        """Updates `external` after `parameter.data = ...`, `set_()` or `share_memory_()`.

        __torch_function__ must be disabled. Reverts a change of shape, dtype or device, and
        returns a description of it.
        """
        parameter = self.parameter
        if self.view is None:
            if self._aliased_storage:
                self._find_alias()
            return None
        if self.external is not None:
            if parameter.is_set_to(self.external):
                return None
        elif parameter.is_set_to(self.view) and parameter.data_ptr() == self._view_address:
            return None

        expected = self.view if self.external is None else self.external
        actual = parameter.data
        if _describe_metadata(actual) != _describe_metadata(expected):
            parameter.data = expected
            return (
                f"'{self.name}' was changed from {_describe_metadata(expected)} to "
                f"{_describe_metadata(actual)}"
            )
        if self.view.data_ptr() != self._view_address:  # share_memory_() has moved it.
            self._aliased_storage = None
            self._renew_view()
        is_view = actual.data_ptr() == self._view_address and actual.is_contiguous()
        self._set_external(None if is_view else actual)
        return None

    def copy_external_to_engine(self) -> None:
        assert self.external is not None
        is_joined = self.has_all_experts
        self._get_view().copy_(self.external[self.expert_slice] if is_joined else self.external)

    def copy_engine_to_external(self) -> None:
        assert self.external is not None
        self.external.copy_(self._get_view())

    def clone_external(self) -> None:
        assert self.external is not None
        with torch.inference_mode(False):
            self._set_external(self.external.clone())

    def drop_external(self) -> None:
        self._set_external(None)

    def get_engine_storage_id(self) -> int | None:
        """Identifies the storage through which the program may alias the engine's memory."""
        if self.view is not None:
            return get_storage_id(self.view)
        return self._aliased_storage.cdata if self._aliased_storage else None

    def detach_aliases(self) -> None:
        """Lets tensors that alias the engine's memory keep their values when that is overwritten.

        In PyTorch they are unrelated to the parameter once it points at `external`.
        """
        if self.view is not None:
            self._aliased_storage = StorageWeakRef(self.view.untyped_storage())
            self._renew_view()
        reference, self._aliased_storage = self._aliased_storage, None
        storage = lock_storage(reference) if reference else None
        if storage is not None and can_relocate_storage():
            relocate_storage(storage)
        elif storage is not None:
            forbid_data_access(
                storage,
                f"This tensor aliased '{self.name}' before its .data was assigned, and the engine "
                "has reused the memory. Keep a clone() instead.",
            )

    def join_experts(self, all_experts: torch.Tensor) -> None:
        self._reset_autograd_metadata()
        self.has_all_experts = True
        self._set_external(all_experts)

    def split_experts(self) -> None:
        """Keeps this rank's part of what the parameter holds."""
        self.copy_external_to_engine()
        self._reset_autograd_metadata()
        self.has_all_experts = False
        self._set_external(None)

    def check_experts_are_split(self, operation: str) -> None:
        if self.has_all_experts:
            raise _native.UsageError(
                f"'{self.name}' holds the experts of all ranks inside gathered(), so {operation} "
                "cannot run there. Leave the context first."
            )

    def _get_view(self) -> torch.Tensor:
        assert self.view is not None
        return self.view

    def _set_external(self, external: torch.Tensor | None) -> None:
        self.external = external
        if self.view is not None:
            with disable_torch_function():
                self.parameter.data = self.view if external is None else external

    def _renew_view(self) -> None:
        """Replaces `view` by one with a new storage, which nothing aliases."""
        with torch.inference_mode(False):
            (self.view,) = self._native.get_weights([self.index])

    def _find_alias(self) -> torch.Tensor | None:
        """The last view, if the program still refers to its storage and has not moved that.

        If it has been moved to shared memory, the parameter moves with it, as in PyTorch.
        """
        storage = lock_storage(self._aliased_storage) if self._aliased_storage else None
        if storage is not None:
            with torch.inference_mode(False):
                alias = self._placeholder.new_empty(0).set_(storage).view(self._placeholder.shape)
                alias = alias.detach()
            if storage.data_ptr() == self._view_address:
                return alias
            self.external = alias if self.external is None else self.external
        self._aliased_storage = None
        return None

    def _reset_autograd_metadata(self) -> None:
        """While a graph lives, autograd remembers a parameter's shape unless its dtype changes."""
        with disable_torch_function(), torch.inference_mode(False):
            self.parameter.data = self.parameter.new_empty(0, dtype=torch.float64)


def _describe_metadata(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
