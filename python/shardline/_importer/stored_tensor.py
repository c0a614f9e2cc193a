"""Tensors that stay in their files, and are read in chunks."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from shardline import _native

_CHUNK_NUMEL = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.


class TensorData(Protocol):
    def iter_chunks(self) -> Iterator[torch.Tensor]:
        """Yields the elements in row-major order, as one-dimensional tensors."""


@dataclass(frozen=True)
class StoredTensor:
    """A view of the bytes in `path` from `byte_offset`. Two views of one tensor are equal."""

    path: Path
    byte_offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def storage_numel(self) -> int:
        """The number of elements from the first one to the last one, including gaps."""
        dimensions = zip(self.shape, self.stride, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in dimensions) if self.numel else 0

    @property
    def is_contiguous(self) -> bool:
        dimensions = zip(self.shape, self.stride, compute_strides(self.shape), strict=True)
        return self.numel == 0 or all(size == 1 or a == b for size, a, b in dimensions)

    def narrow(self, start: int, numel: int) -> "StoredTensor":
        """Returns `numel` elements of the flattened tensor, from index `start`."""
        if not self.is_contiguous or start + numel > self.numel:
            raise create_corruption_error(self.path, "a partition has an unexpected size")
        byte_offset = self.byte_offset + start * self.dtype.itemsize
        return replace(self, byte_offset=byte_offset, shape=(numel,), stride=(1,))

    def read(self) -> torch.Tensor:
        data = torch.empty(
            self.storage_numel * self.dtype.itemsize, dtype=torch.uint8, device="cpu"
        )
        if self.numel == 0:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.byte_offset)
            if file.readinto(data.numpy().data) != data.numel():
                raise create_corruption_error(self.path, "it ends inside a tensor")
        return data.view(self.dtype).as_strided(self.shape, self.stride)

    def iter_chunks(self) -> Iterator[torch.Tensor]:
        if not self.is_contiguous:
            yield self.read().reshape(-1)
            return
        for start in range(0, self.numel, _CHUNK_NUMEL):
            yield self.narrow(start, min(_CHUNK_NUMEL, self.numel - start)).read()


@dataclass(frozen=True)
class ConcatenatedTensor:
    """The flattened `parts`, one after the other."""

    parts: Sequence[StoredTensor]

    @property
    def numel(self) -> int:
        return sum(part.numel for part in self.parts)

    def narrow(self, start: int, numel: int) -> "ConcatenatedTensor":
        parts = []
        for part in self.parts:
            begin, end = max(start, 0), min(start + numel, part.numel)
            if begin < end:
                parts.append(part.narrow(begin, end - begin))
            start -= part.numel
        return ConcatenatedTensor(parts)

    def iter_chunks(self) -> Iterator[torch.Tensor]:
        for part in self.parts:
            yield from part.iter_chunks()


def compute_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))


class PendingArray:
    """A NumPy array in a pickle, which creates the object before it sets the values."""

    values: Any = None

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        _version, shape, dtype, is_fortran, data = state
        flat = np.frombuffer(data, str(dtype["arguments"][0]))  # It rejects arrays of objects.
        self.values = flat.reshape(shape, order="F" if is_fortran else "C")


def read_nested_tensors(value: Any) -> Any:
    """Returns `value` with each StoredTensor in its containers read into memory."""
    if isinstance(value, StoredTensor):
        return value.read()
    if isinstance(value, PendingArray):
        return value.values
    if isinstance(value, dict):
        result = value.copy()
        for key, item in value.items():
            result[key] = read_nested_tensors(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(read_nested_tensors, value))
    return value


def create_corruption_error(path: Path, reason: object) -> Exception:
    return _native.CheckpointError(
        f"'{path}' is truncated or corrupt: {reason}. Copy it again, or import another checkpoint."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise create_corruption_error(path, error) from error


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Reads the header of a safetensors file, and checks it against the size of the file."""
    dtypes = {
        _native.find_safetensors_name(str(dtype).removeprefix("torch.")): dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype)
    }
    file_size = path.stat().st_size
    tensors = {}
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            begin, end = (8 + header_size + offset for offset in entry["data_offsets"])
            shape, dtype = tuple(entry["shape"]), dtypes[str(entry["dtype"])]
            if end > file_size or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the data of {key!r} is incomplete")
            tensors[key] = StoredTensor(path, begin, dtype, shape, compute_strides(shape))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise create_corruption_error(path, error) from error
    return tensors
