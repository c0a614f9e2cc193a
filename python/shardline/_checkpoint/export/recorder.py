"""Intercepts the writing of safetensors files.

Each file is replaced by a short marker, so the save function may still rename, copy or remove it.
"""

import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint.export.lazy_tensor import LazyTensor
from shardline._checkpoint.export.patching import Patches

StateDict = dict[str, torch.Tensor]

_MARKER = b"Shardline writes the tensors of this file after the save function has returned: "
# By version of safetensors, the function that converts tensors for serialize_file and serialize.
_FLATTEN_NAMES = ("_flatten_as_ptr", "_flatten")


@dataclass
class _DeferredFlatten:
    tensors: dict[str, Any]
    flatten: Callable[[StateDict], Any]

    def run(self) -> Any:
        # The attribute keeps the values alive, since the result may hold only their addresses.
        self.tensors = {
            key: value.materialize() if isinstance(value, LazyTensor) else value
            for key, value in self.tensors.items()
        }
        return self.flatten(self.tensors)


class SafetensorsRecorder:
    """Records the tensors of the files in `directory`. Other files are written as usual."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._state_dicts: list[StateDict] = []
        self._thread_id = threading.get_ident()

    def record_file(self, entries: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
        """Omits the entries that are not tensors, and permits tied tensors."""
        Path(path).write_bytes(_MARKER + b"%d" % len(self._state_dicts))
        tensors = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
        self._state_dicts.append(tensors)

    def find_tensors(self, path: Path) -> StateDict | None:
        """Returns None unless `path` is the marker of a recorded file."""
        with path.open("rb") as file:
            is_marker = file.read(len(_MARKER)) == _MARKER
            return self._state_dicts[int(file.read())] if is_marker else None

    def install(self, patches: Patches) -> None:
        """Libraries import save_file by name, so this replaces the functions that it calls."""
        if importlib.util.find_spec("safetensors") is None:
            return
        module: Any = importlib.import_module("safetensors.torch")
        names = [name for name in _FLATTEN_NAMES if hasattr(module, name)]
        if not names:
            raise _native.UsageError(
                "This version of safetensors is not supported. Install 'safetensors<0.9'."
            )
        for name in names:
            patches.set_attribute(module, name, self._wrap_flatten(getattr(module, name)))
        serialize, serialize_file = module.serialize, module.serialize_file

        def serialize_hook(data: Any, *args: Any, **kwargs: Any) -> Any:
            return serialize(_resolve(data), *args, **kwargs)

        def serialize_file_hook(data: Any, filename: Any, metadata: Any = None) -> None:
            if isinstance(data, _DeferredFlatten) and self._can_record(data, filename, metadata):
                self.record_file(data.tensors, filename)
            else:
                serialize_file(_resolve(data), filename, metadata=metadata)

        patches.set_attribute(module, "serialize", serialize_hook)
        patches.set_attribute(module, "serialize_file", serialize_file_hook)

    def _wrap_flatten(self, flatten: Callable[..., Any]) -> Callable[..., Any]:
        def flatten_hook(tensors: dict[str, Any], *args: Any) -> Any:
            if threading.get_ident() != self._thread_id:
                return flatten(tensors, *args)
            return _DeferredFlatten(tensors, lambda values: flatten(values, *args))

        return flatten_hook

    def _can_record(
        self, data: _DeferredFlatten, filename: Any, metadata: dict[str, str] | None
    ) -> bool:
        """The native writer stores no metadata. Notes on tied keys are not required for loading."""
        has_metadata = any(
            key != "format" and value not in data.tensors for key, value in (metadata or {}).items()
        )
        is_inside = Path(filename).resolve().is_relative_to(self.directory.resolve())
        return is_inside and not has_metadata


def _resolve(data: Any) -> Any:
    return data.run() if isinstance(data, _DeferredFlatten) else data
