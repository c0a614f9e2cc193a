"""The tensors that replace the parameters while a save function runs.

Views and copies of one remain lazy. Every other operation loads the values, and returns ordinary
tensors. There is no memory behind a lazy tensor, so nothing can read wrong values from it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._checkpoint.export.lazy_storage import LazyStorage, ParameterSlice
from shardline._checkpoint.export.value_loader import ValueLoader
from shardline._parameters.weight import Weight
from shardline._utils.tensors import iter_tensors
from shardline._utils.torch_private import (
    WrapperTensor,
    disable_torch_function,
    get_copy_options,
    get_written_arguments,
    is_view_operator,
    map_tensors,
)


class LazyTensor(WrapperTensor):
    """Create one with create_lazy_parameter().

    Attributes:
        meta_view: A meta tensor with the shape, strides and offset of this one in `lazy_storage`.
    """

    lazy_storage: LazyStorage
    meta_view: torch.Tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # Composite operators then arrive undecomposed.
            result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if args and isinstance(args[0], LazyTensor):
            result = args[0]._defer_operator(func, args[1:], kwargs)
            if result is not None:
                return result
        return _run_operator(func, args, kwargs)

    def find_slice(self) -> ParameterSlice | None:
        return self.lazy_storage.find_slice(self.meta_view)

    def materialize(self) -> torch.Tensor:
        """Returns an ordinary, contiguous CPU tensor with a copy of the values."""
        values = self.lazy_storage.read_view(self.meta_view, torch.device("cpu")).contiguous()
        spilled = self.lazy_storage.loader.spill_tensor(values)
        return values.clone() if spilled is values else spilled

    # The remaining methods are those that access the storage without calling an operator.

    def untyped_storage(self) -> Any:
        return self.lazy_storage

    def data_ptr(self) -> int:
        return self.lazy_storage.data_ptr() + int(self.storage_offset()) * self.element_size()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # Module.to() and `tensor.data += other` assign a tensor to itself.
        is_same = isinstance(values, LazyTensor) and values.data_ptr() == self.data_ptr()
        if not is_same or values.shape != self.shape or values.stride() != self.stride():
            raise _create_write_error(self)

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy()

    def tolist(self) -> Any:
        return self.materialize().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.materialize().to(self.device).__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.lazy_storage.loader.allows_pickling:
            raise _native.UsageError(
                "The model's save function pickles parameters. Use engine.export() instead."
            )
        return self._copy_like(self.materialize()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._copy_like(self.materialize().to(self.device))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    def _copy_like(self, values: torch.Tensor) -> torch.Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(values, self.requires_grad) if is_parameter else values

    def _defer_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns None unless `func` creates views or a copy of `self`."""
        storage, view = self.lazy_storage, self.meta_view
        if is_view_operator(func):
            result = func(view, *args, **kwargs)
            if isinstance(result, torch.Tensor):
                return _wrap(storage, result, self.device) if result.dtype == view.dtype else None
            return [_wrap(storage, each, self.device) for each in result]
        if (options := get_copy_options(func, kwargs)) is None:
            return None
        dtype, device, memory_format = options
        is_contiguous = memory_format is torch.contiguous_format or (
            memory_format is torch.preserve_format and view.is_contiguous()
        )
        if dtype not in (None, view.dtype) or not is_contiguous or device == view.device:
            return None
        copy = storage.defer_copy(view)
        return copy and _wrap(copy, _create_meta(view.shape, view.dtype), device or self.device)


def create_lazy_parameter(
    weight: Weight, shape: Sequence[int], loader: ValueLoader
) -> torch.nn.Parameter:
    with disable_torch_function():
        parameter = weight.parameter
        dtype, device, requires_grad = parameter.dtype, parameter.device, parameter.requires_grad
    view = _create_meta(shape, dtype)
    return nn.Parameter(
        _wrap(LazyStorage(weight, loader, view.nbytes), view, device), requires_grad
    )


def _create_meta(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _wrap(storage: LazyStorage, view: torch.Tensor, device: torch.device) -> LazyTensor:
    tensor = LazyTensor.create_like(view, device)
    tensor.lazy_storage, tensor.meta_view = storage, view
    return tensor


def _run_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` on the values."""
    written = list(iter_tensors(get_written_arguments(func, args, kwargs)))
    for tensor in written:
        if isinstance(tensor, LazyTensor):
            if tensor.lazy_storage.get_weight() or torch.Tag.inplace_view in func.tags:
                raise _create_write_error(tensor)
            tensor.lazy_storage.make_mutable(tensor.device)

    originals: dict[int, LazyTensor] = {}

    def load_argument(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, LazyTensor):
            return tensor
        values = tensor.lazy_storage.read_view(tensor.meta_view, tensor.device)
        if is_view_operator(func):  # A write to the result must not reach the loader's cache.
            values = values.clone()
        originals[id(values)] = tensor
        return values

    loaded_args, loaded_kwargs = map_tensors(load_argument, (args, kwargs))
    result = func(*loaded_args, **loaded_kwargs)
    if written:  # An in-place operator returns its argument.
        return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
    return map_tensors(next(iter(originals.values())).lazy_storage.loader.spill_tensor, result)


def _create_write_error(tensor: LazyTensor) -> _native.UsageError:
    weight = tensor.lazy_storage.get_weight()
    subject = f"'{weight.name}'" if weight else "the shape or the .data of a copy of a parameter"
    return _native.UsageError(
        f"The model's save function modifies {subject}, but it runs on rank 0 only, with read-only "
        "parameters. Modify the model on all ranks before saving it, or modify a copy.deepcopy()."
    )
