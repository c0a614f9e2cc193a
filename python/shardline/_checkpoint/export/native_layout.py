"""Translates a Trace into the layout and the attachments that the native exporter takes."""

from collections.abc import Hashable, Set

import torch

from shardline import _native
from shardline._checkpoint.export.lazy_tensor import LazyTensor
from shardline._checkpoint.export.libraries import MODEL_FILE_NAME
from shardline._checkpoint.export.trace import Trace
from shardline._checkpoint.export.validation import get_storage_address
from shardline._checkpoint.model_state import get_attachment_name
from shardline._checkpoint.serialization import Serializer
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight


def create_native_layout(
    trace: Trace, layout: Layout, serializer: Serializer, excluded_keys: Set[str] = frozenset()
) -> _native.ExportLayout:
    """Adds the files to `serializer`, and each tensor that neither it nor the engine holds.

    The tensors of `excluded_keys` are not added, so an export that needs one raises.
    """
    unmanaged = layout.get_unmanaged_tensors()
    unmanaged_addresses = set(map(get_storage_address, unmanaged.values()))
    attached_names = {attachment.name for attachment in serializer.attachments}
    sources = {
        _identify_view(tensor): get_attachment_name(key)
        for key, tensor in unmanaged.items()
        if get_attachment_name(key) in attached_names or key in excluded_keys
    }

    items = []
    for path, tensors in trace.weight_files.items():
        file = "" if path == MODEL_FILE_NAME else path
        for key, tensor in tensors.items():
            if isinstance(tensor, LazyTensor) and (found := tensor.find_slice()):
                name, offset = found.weight.name, found.offset
                items.append(_native.ExportItem(key, name, offset, tensor.shape, file))
                continue
            view = _identify_view(tensor)
            if view not in sources:
                sources[view] = f"export/tensor/{len(items)}"
                serializer.add_tensor(sources[view], tensor)
            is_unmanaged = get_storage_address(tensor) in unmanaged_addresses
            is_computed = trace.has_computed_tensors and not is_unmanaged
            items.append(_native.ExportItem(key, sources[view], 0, tensor.shape, file, is_computed))

    attached_files = {path: f"export/file/{path}" for path in trace.other_files}
    for path, name in attached_files.items():
        serializer.add_tensor(name, trace.other_files[path])
    return _native.ExportLayout(False, items, {}, attached_files)


def find_streamed_weights(trace: Trace) -> set[Weight]:
    """The weights that the native exporter reads."""
    return {
        found.weight
        for tensors in trace.weight_files.values()
        for tensor in tensors.values()
        if isinstance(tensor, LazyTensor) and (found := tensor.find_slice())
    }


def _identify_view(tensor: torch.Tensor) -> Hashable:
    if tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
