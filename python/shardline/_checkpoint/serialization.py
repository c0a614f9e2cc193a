"""Serializes Python values as JSON and tensors, so that loading them executes no code.

In the JSON, every value except None, a number or a string is a list `[tag, ...]`. The tags and the
attachment names are part of the checkpoint format.
"""

import collections
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from shardline import _native
from shardline._utils.tensors import to_dlpack_capsule

_SEQUENCE_TYPES = {cls.__name__: cls for cls in (torch.Size, tuple, list, set, frozenset)}
_MAPPING_TYPES = {cls.__name__: cls for cls in (collections.Counter, collections.OrderedDict, dict)}
_MAX_DEPTH = 64
_DECODING_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Attachment(NamedTuple):
    """A tensor that is saved beside the engine's state, as checkpoint::Attachment in C++."""

    name: str
    dtype: str
    shape: list[int]
    capsule: Any
    is_shared: bool


class Serializer:
    """Collects the attachments of a save or an export.

    A rank loads its own attachments, and the shared attachments of all ranks.
    """

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []

    def add_document(self, name: str, document: object, *, shared: bool = False) -> None:
        """Attaches `document`, which consists of encoded values, as JSON."""
        text = bytearray(json.dumps(document).encode())
        self.add_tensor(name, torch.frombuffer(text, dtype=torch.uint8), shared=shared)

    def add_tensor(self, name: str, tensor: torch.Tensor, *, shared: bool = False) -> list[Any]:
        """Attaches `tensor`, as bytes if safetensors does not support its dtype.

        Returns:
            The encoded reference to the attachment.
        """
        values = tensor.detach().cpu().resolve_conj()
        values = (values if values.layout is torch.strided else values.to_dense()).contiguous()
        data = torch.empty(0, dtype=torch.uint8, device="cpu")
        if values.numel() > 0:
            data = values.as_strided([values.numel()], [1]).view(torch.uint8)
        dtype = _native.find_safetensors_name(_get_dtype_name(values))
        shape = list(values.shape if dtype else data.shape)
        capsule = to_dlpack_capsule(data)
        self.attachments.append(Attachment(name, dtype or "U8", shape, capsule, shared))
        return encode_tensor_reference(name, tensor)

    def encode_value(self, value: Any, path: str, depth: int = 0) -> Any:
        """Converts `value` to JSON types, and attaches its tensors, arrays and bytes.

        Args:
            value: The value to encode.
            path: An expression for `value`, used in error messages.
            depth: The number of containers around `value`.

        Returns:
            The encoded value, for add_document().

        Raises:
            UsageError: `value` contains an unsupported type, or is nested too deeply.
        """
        if depth > _MAX_DEPTH:
            raise _native.UsageError(
                f"{path[:60]}... is nested over {_MAX_DEPTH} deep, or circular."
            )
        attachment_name = f"tensor {len(self.attachments)}"
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            return self._encode_array(value, path)
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.random.RandomState):  # PyTorch's PowerSGD state contains one.
            return ["RandomState", self.encode_value(value.get_state(), path)]
        if isinstance(value, torch.Tensor):
            return self.add_tensor(attachment_name, value)
        if isinstance(value, bytes):
            data = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
            return ["bytes", self.add_tensor(attachment_name, data)]
        if tag := _find_tag(value, _SEQUENCE_TYPES):
            items = enumerate(value)
            return [tag, [self.encode_value(item, f"{path}[{i}]", depth + 1) for i, item in items]]
        if isinstance(value, Mapping):
            entries = [
                [
                    self.encode_value(key, path, depth + 1),
                    self.encode_value(item, f"{path}[{key!r}]", depth + 1),
                ]
                for key, item in value.items()
            ]
            return [_find_tag(value, _MAPPING_TYPES) or "dict", entries]
        raise _native.UsageError(
            f"{path} is a {type(value).__name__}, which only pickle could load. A checkpoint "
            "supports real numbers, strings, bytes, tensors, arrays, and lists, tuples, sets and "
            "dicts of those. Pass its state_dict() or __getstate__()."
        )

    def _encode_array(self, array: Any, path: str) -> list[Any]:
        if array.dtype.kind not in "biufc" or np.ma.isMaskedArray(array):
            raise _native.UsageError(
                f"{path} is a masked array, or its dtype is not numeric. Pass its tolist()."
            )
        tag = "ndarray" if isinstance(array, np.ndarray) else "scalar"
        return [tag, array.dtype.str, array.shape, self.encode_value(array.tobytes(), path)]


def encode_tensor_reference(name: str, tensor: torch.Tensor) -> list[Any]:
    """Returns the encoded reference to the attachment `name`, which holds `tensor`."""
    return ["tensor", name, _get_dtype_name(tensor), list(tensor.shape)]


def decode_document(name: str, attachments: dict[str, bytearray]) -> Any:
    """Reverses Serializer.add_document().

    Args:
        name: The attachment that holds the JSON.
        attachments: The loaded attachments. Each one that the document references is removed, so
            that a small file cannot expand to many copies of one.

    Returns:
        The decoded value.

    Raises:
        CheckpointError: The document is malformed.
    """
    try:
        return _decode_value(json.loads(attachments[name]), attachments)
    except _DECODING_ERRORS as error:
        raise _native.CheckpointError(
            f"The checkpoint's {name!r} is malformed: {error!r}"
        ) from error


def _decode_value(encoded: Any, attachments: dict[str, bytearray]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    tag, *fields = encoded
    if tag == "tensor":
        name, dtype, shape = fields
        if not (data := attachments.pop(name)):
            return torch.empty(0, dtype=vars(torch)[dtype], device="cpu").view(shape)
        return torch.frombuffer(data, dtype=vars(torch)[dtype]).view(shape)
    if tag == "bytes":
        return _decode_value(fields[0], attachments).numpy().tobytes()
    if tag in ("ndarray", "scalar"):
        dtype, shape, data = fields
        array = np.frombuffer(_decode_value(data, attachments), dtype).reshape(shape).copy()
        return array if tag == "ndarray" else array[()]
    if tag == "RandomState":
        generator = np.random.RandomState()
        generator.set_state(_decode_value(fields[0], attachments))
        return generator
    if tag in _MAPPING_TYPES:
        entries = {
            _decode_value(key, attachments): _decode_value(item, attachments)
            for key, item in fields[0]
        }
        return _MAPPING_TYPES[tag](entries)
    return _SEQUENCE_TYPES[tag]([_decode_value(item, attachments) for item in fields[0]])


def _find_tag(value: object, types: Mapping[str, type]) -> str | None:
    return next((tag for tag, cls in types.items() if isinstance(value, cls)), None)


def _get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
