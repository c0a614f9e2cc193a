"""Provides the values behind lazy tensors, without accumulating them in RAM."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardline._parameters.weight import Weight

_MIN_SPILL_BYTES = 1 << 20
_TRIM_INTERVAL_BYTES = 16 << 20


class ValuesRequired(BaseException):
    """Raised in forbid_loading(). It is not an Exception, so that no library handles it."""


class ValueLoader:
    """Keeps only the last parameter that it has loaded.

    Attributes:
        loaded_weights: The weights whose values the save function has read.
        allows_pickling: Whether the files of torch.save() can be part of the export.
    """

    def __init__(
        self,
        fetch_values: Callable[[Weight], torch.Tensor],
        spill_directory: Path,
        *,
        allows_pickling: bool,
    ) -> None:
        self.loaded_weights: set[Weight] = set()
        self.allows_pickling = allows_pickling
        self._fetch_values = fetch_values
        self._spill_directory = spill_directory
        self._cache: dict[Weight, torch.Tensor] = {}
        self._is_forbidden = False
        self._untrimmed_bytes = 0

    def load_values(self, weight: Weight) -> torch.Tensor:
        """Returns a flat tensor, which the caller must not modify."""
        if self._is_forbidden:
            raise ValuesRequired
        if weight not in self._cache:
            self._cache.clear()
            self._cache[weight] = self._fetch_values(weight)
            self.loaded_weights.add(weight)
        return self._cache[weight]

    @contextmanager
    def forbid_loading(self) -> Iterator[None]:
        self._is_forbidden = True
        try:
            yield
        finally:
            self._is_forbidden = False

    def spill_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a memory-mapped copy of a large, contiguous CPU tensor, and any other as is."""
        is_dense = tensor.layout is torch.strided and tensor.is_contiguous()
        if not is_dense or tensor.device.type != "cpu" or tensor.nbytes < _MIN_SPILL_BYTES:
            return tensor
        self._untrimmed_bytes += tensor.nbytes
        if self._untrimmed_bytes > _TRIM_INTERVAL_BYTES:
            self._untrimmed_bytes = 0
            _trim_heap()
        with tempfile.NamedTemporaryFile(dir=self._spill_directory) as file:
            file.write(tensor.view(-1).view(torch.uint8).numpy().data)
            file.flush()
            return map_file(file.name, tensor.dtype).view(tensor.shape)

    def close(self) -> None:
        """Frees the cache."""
        self._cache.clear()


def map_file(path: str | Path, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Returns a copy-on-write mapping, which remains valid after the file is removed."""
    numel = os.path.getsize(path) // dtype.itemsize
    if numel == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.from_file(str(path), shared=False, size=numel, dtype=dtype, device="cpu")


def _trim_heap() -> None:
    """Small allocations fragment the blocks of spilled tensors, and glibc keeps those resident."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
