"""Records where the elements of a lazy tensor come from."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from shardline._checkpoint.export.value_loader import ValueLoader
from shardline._parameters.weight import Weight

# No process maps these addresses. They are 2**40 apart, so that no two storages overlap.
_ADDRESSES = itertools.cycle(range(1 << 60, 1 << 62, 1 << 40))


class ParameterSlice(NamedTuple):
    """Consecutive elements of the flattened parameter, from `offset`."""

    weight: Weight
    offset: int


@dataclass(frozen=True)
class _Copy:
    """The elements of `source` that the meta tensor `view` selects, in row-major order."""

    source: "_Source"
    view: torch.Tensor


_Source: TypeAlias = Weight | _Copy | torch.Tensor


class LazyStorage:
    """A parameter, a deferred copy of a view of one, or such a copy after it has been modified.

    It has the methods of torch.UntypedStorage by which libraries detect tied tensors.
    """

    def __init__(self, source: _Source, loader: ValueLoader, size_in_bytes: int) -> None:
        self.loader = loader
        self._source = source
        self._size_in_bytes = size_in_bytes
        self._address = next(_ADDRESSES)

    def data_ptr(self) -> int:
        return self._address

    def nbytes(self) -> int:
        return self._size_in_bytes

    def get_weight(self) -> Weight | None:
        """The weight that a write to this storage would have to change."""
        return self._source if isinstance(self._source, Weight) else None

    def defer_copy(self, view: torch.Tensor) -> "LazyStorage | None":
        """Returns the storage of a contiguous copy of `view`. None if this one is mutable."""
        if isinstance(self._source, torch.Tensor):
            return None
        return LazyStorage(_Copy(self._source, view), self.loader, view.nbytes)

    def find_slice(self, view: torch.Tensor) -> ParameterSlice | None:
        """Returns None unless `view` equals consecutive elements of a parameter."""
        source: _Source = _Copy(self._source, view)
        offset = 0
        while isinstance(source, _Copy):
            if (source_offset := _find_range(source.view, offset, view.numel())) is None:
                return None
            source, offset = source.source, source_offset
        return ParameterSlice(source, offset) if isinstance(source, Weight) else None

    def read_view(self, view: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The caller must not modify the result, unless make_mutable() has been called."""
        return _select_view(self._read_source(self._source), view).to(device)

    def make_mutable(self, device: torch.device) -> None:
        if not isinstance(self._source, torch.Tensor):
            values = self._read_source(self._source).to(device, copy=True)
            self._source = self.loader.spill_tensor(values)

    def _read_source(self, source: _Source) -> torch.Tensor:
        if isinstance(source, Weight):
            return self.loader.load_values(source)
        if isinstance(source, _Copy):
            values = _select_view(self._read_source(source.source), source.view)
            return values.contiguous().view(-1)
        return source


def _select_view(values: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    offset = values.storage_offset() + view.storage_offset()
    return values.as_strided(view.shape, view.stride(), offset)


def _find_range(view: torch.Tensor, start: int, numel: int) -> int | None:
    """The storage offset of `numel` elements of `view` from row-major index `start`.

    Returns None if they are not consecutive in the storage.
    """
    offset = int(view.storage_offset())
    if numel == 0 or view.is_contiguous():
        return offset + start
    dimensions = [(size, view.stride(dim)) for dim, size in enumerate(view.shape) if size > 1]
    run_length = 1  # Of the trailing dimensions that are contiguous.
    while dimensions[-1][1] == run_length:
        run_length *= dimensions.pop()[0]
    run_index, index_in_run = divmod(start, run_length)
    if index_in_run + numel > run_length:
        return None
    for size, stride in reversed(dimensions):
        run_index, index = divmod(run_index, size)
        offset += index * stride
    return offset + index_in_run
