"""Broadcasts rank 0's buffers and random seed."""

import zlib

import torch

from shardline import _native
from shardline._parameters.layout import Layout
from shardline._utils.tensors import to_dlpack_capsule


def broadcast_buffers(native: _native.Engine, layout: Layout, device: torch.device) -> None:
    """Also moves them to the device. Those of a rank's own experts keep their values."""
    buffers = layout.get_unmanaged_tensors()
    # Ranks compare the label of each collective, so this one fails if their buffers differ.
    listing = repr([(name, t.shape, t.dtype, t.layout) for name, t in buffers.items()])
    label = f"{len(buffers)} buffers, of names and shapes {zlib.crc32(listing.encode()):08x}"
    _broadcast_tensor(native, label, torch.zeros(1, device="cpu"))
    for name, tensor in buffers.items():
        values = tensor.detach()
        is_replicated = native.world_size() > 1 and name not in layout.local_names
        if is_replicated and tensor.layout is torch.strided and tensor.numel() > 0:
            values = _broadcast_tensor(native, name, values)
        values = values.to(device)
        if values.device != tensor.device or (
            tensor.layout is torch.strided and not values.is_set_to(tensor)
        ):
            tensor.data = values


def broadcast_seed(native: _native.Engine) -> int:
    """A seed from rank 0's generator."""
    return int(_broadcast_tensor(native, "seed", torch.randint(2**62, (1,), device="cpu")))


def _broadcast_tensor(native: _native.Engine, name: str, tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.cpu().contiguous()
    native.broadcast(name, to_dlpack_capsule(values.view(-1).view(torch.uint8)))
    return values
