"""Tensors that have metadata but no values."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from shardline import _native
from shardline._utils.tensors import accesses_data, create_nan_like, iter_tensors
from shardline._utils.torch_private import disable_torch_function, forbid_data_access

_Self = TypeVar("_Self", bound="PlaceholderTensor")


def create_inaccessible_like(tensor: torch.Tensor, error_message: str) -> torch.Tensor:
    """A plain tensor of one element's memory. Any access to that memory raises `error_message`."""
    with torch.inference_mode(False):
        result = create_nan_like(tensor)
    forbid_data_access(result.untyped_storage(), error_message)
    return result


class PlaceholderTensor(torch.Tensor):
    """Raises UsageError from every operation that requires its values."""

    parameter_name: str
    error_message: str

    @classmethod
    def create(
        cls: type[_Self], like: torch.Tensor, parameter_name: str, error_message: str
    ) -> _Self:
        with torch.inference_mode(False):
            placeholder: _Self = create_nan_like(like).as_subclass(cls)
        with disable_torch_function():  # For the calls that bypass __torch_function__.
            forbid_data_access(placeholder.untyped_storage(), error_message)
        placeholder.parameter_name = parameter_name
        placeholder.error_message = error_message
        return placeholder

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if accesses_data(func):
            placeholder = next(t for t in iter_tensors((args, kwargs)) if isinstance(t, cls))
            raise _native.UsageError(placeholder.error_message)
        with disable_torch_function():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.parameter_name!r})"
