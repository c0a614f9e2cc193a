"""Tensor utilities."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from shardline import _native

DTYPES = {
    torch.float32: _native.DType.FLOAT32,
    torch.bfloat16: _native.DType.BFLOAT16,
    torch.float16: _native.DType.FLOAT16,
}
TORCH_DTYPES = {native: dtype for dtype, native in DTYPES.items()}

# All other properties use only metadata.
_DATA_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA_FUNCTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "__dir__"),
    *("is_floating_point", "is_complex", "is_inference", "get_device", "__hash__"),
    *("requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full"),
}


def to_dlpack_capsule(tensor: torch.Tensor) -> Any:
    """The values in row-major order. A contiguous `tensor` shares its memory with the result."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return to_dlpack(tensor.contiguous())


def iter_tensors(value: object) -> Iterator[torch.Tensor]:
    """Searches `value` recursively, through the containers that modules take and return."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)
    elif isinstance(value, Mapping):
        for item in value.values():
            yield from iter_tensors(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from iter_tensors(getattr(value, field.name, None))


def accesses_data(func: Callable[..., Any]) -> bool:
    """Whether the torch function `func` uses more than the metadata of its tensors."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "fget", descriptor).__name__ in _DATA_PROPERTIES
    return name not in _METADATA_FUNCTIONS


def create_nan_like(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """The result takes the memory of one element."""
    return tensor.new_full((), torch.nan, device=device).expand(tensor.shape)


def find_overlaps(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """Yields the keys of each pair that shares memory.

    Of a tensor with gaps between its elements, only the first element is compared.
    """
    open_ranges: list[tuple[int, str]] = []  # The end address and the key.
    for key in sorted(tensors, key=lambda key: tensors[key].data_ptr()):
        tensor = tensors[key].detach()
        if tensor.numel() == 0 or tensor.is_meta:
            continue
        start = tensor.data_ptr()
        open_ranges = [(end, other) for end, other in open_ranges if end > start]
        yield from ((other, key) for _, other in open_ranges)
        dimensions = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        numel = tensor.numel() if tensor.permute(dimensions).is_contiguous() else 1
        open_ranges.append((start + numel * tensor.element_size(), key))
