"""Parses a file of torch.save without running any code from it or reading its tensors.

Such a file is an uncompressed ZIP archive, with a pickle in `data.pkl` and each storage in
`data/<key>`. The pickle refers to a storage by a persistent id, and to other types by their names.
"""

import collections
import functools
import io
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch

from shardline import _native
from shardline._importer.stored_tensor import PendingArray, StoredTensor, create_corruption_error

_LOCAL_HEADER = struct.Struct("<26xHH")  # Ends with the sizes of the name and the extra field.
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
    "UntypedStorage": torch.uint8,
}
_INERT_CLASSES = ("argparse.Namespace", "numpy.ndarray", "torch.Tensor")


class InertObject(dict[str, Any]):
    """The attributes of an instance of one of DeepSpeed's classes, and no behavior."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__({"arguments": arguments} if arguments else {})

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})


class _Record(NamedTuple):
    byte_offset: int
    byte_count: int


class _Storage(NamedTuple):
    path: Path
    record: _Record
    dtype: torch.dtype


def open_torch_file(path: Path) -> Any:
    """Returns the saved value, with a StoredTensor for each tensor.

    Raises:
        CheckpointError: The file is corrupt, or has a type other than tensors and plain values.
    """
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise _native.CheckpointError(
                f"'{path}' is a plain pickle, or has the format of torch.save before PyTorch 1.6. "
                "If you trust it, load it and save it again with a newer PyTorch."
            )
        try:
            records = _list_records(file)
            if "byteorder" in records and _read_record(file, records["byteorder"]) != b"little":
                raise ValueError("its tensors are not little-endian")
            return _Unpickler(_read_record(file, records["data.pkl"]), path, records).load()
        except _native.Error:
            raise
        except Exception as error:  # A corrupt pickle can raise any type.
            raise create_corruption_error(path, repr(error)) from error


def _list_records(file: io.BufferedReader) -> dict[str, _Record]:
    records = {}
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError(f"{entry.filename} is compressed")
            file.seek(entry.header_offset)
            header_size = _LOCAL_HEADER.size + sum(
                _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            )
            name = entry.filename.partition("/")[2]
            records[name] = _Record(entry.header_offset + header_size, entry.file_size)
    return records


def _read_record(file: io.BufferedReader, record: _Record) -> bytes:
    file.seek(record.byte_offset)
    return file.read(record.byte_count)


def _create_tensor(
    storage: _Storage, offset: int, shape: Any, stride: Any, *_autograd_state: Any
) -> StoredTensor:
    path, record, dtype = storage
    byte_offset = record.byte_offset + offset * dtype.itemsize
    tensor = StoredTensor(path, byte_offset, dtype, tuple(shape), tuple(stride))
    byte_count = (offset + tensor.storage_numel) * dtype.itemsize if tensor.numel else 0
    if min([offset, *shape, *stride]) < 0 or byte_count > record.byte_count:
        raise ValueError(f"a tensor of shape {tensor.shape} exceeds its storage")
    return tensor


def _create_tensor_with_dtype(storage: _Storage, *arguments: Any) -> StoredTensor:
    offset, shape, stride, _requires_grad, _hooks, dtype = arguments[:6]
    return _create_tensor(storage._replace(dtype=dtype), offset, shape, stride)


def _get_enum_member(enum_class: Any, name: str) -> InertObject:
    """Replaces getattr, with which some versions of Python pickle the members of an enum."""
    if not (isinstance(enum_class, type) and issubclass(enum_class, InertObject)):
        raise ValueError(f"it calls getattr for {name!r}")
    return InertObject(name)


def _create_numpy_scalar(dtype: InertObject, data: bytes) -> Any:
    return np.frombuffer(data, str(dtype["arguments"][0])).item()


def _create_path(*components: str) -> str:
    return str(PurePosixPath(*components))


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _encoding: str.encode(text, "latin1"),
    "builtins.bytes": lambda: b"",
    "builtins.frozenset": frozenset,
    "builtins.getattr": _get_enum_member,
    "builtins.set": set,
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy._core.multiarray.scalar": _create_numpy_scalar,
    "numpy.core.multiarray.scalar": _create_numpy_scalar,
    "numpy._core.multiarray._reconstruct": PendingArray,
    "numpy.core.multiarray._reconstruct": PendingArray,
    "numpy.dtype": InertObject,
    "pathlib.PosixPath": _create_path,
    "pathlib._local.PosixPath": _create_path,
    "torch.device": lambda *arguments: str(torch.device(*arguments)),
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": lambda create, _type, args, _state: create(*args),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": _create_tensor,
    "torch._utils._rebuild_tensor_v3": _create_tensor_with_dtype,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path, records: dict[str, _Record]) -> None:
        super().__init__(io.BytesIO(data))
        self._path = path
        self._records = records

    def find_class(self, module: str, name: str) -> Any:
        """Imports nothing. Returns no shared class or function, which a pickle could modify."""
        full_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if constructor := _CONSTRUCTORS.get(full_name):
            return functools.partial(constructor)
        if module.partition(".")[0] == "deepspeed" or full_name in _INERT_CLASSES:
            return type("InertObject", (InertObject,), {})
        if module in ("torch", "torch.storage"):
            dtype = _STORAGE_DTYPES.get(name) or vars(torch).get(name)
            if isinstance(dtype, torch.dtype):
                return dtype
        raise _native.CheckpointError(
            f"'{self._path}' refers to {full_name!r}, but an import unpickles only tensors and "
            "plain values. If you trust the file, load it with torch.load, remove that object, "
            "and save it again."
        )

    def persistent_load(self, persistent_id: Any) -> _Storage:
        _kind, dtype, key, _device, _numel = persistent_id
        return _Storage(self._path, self._records[f"data/{key}"], dtype)
