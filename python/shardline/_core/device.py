"""Selects a rank's device, and connects the native engine to torch's stream and allocator."""

import torch
from torch import nn

from shardline import _native


def select_device(model: nn.Module, requested: str, local_rank: int) -> torch.device:
    """The GPU that the model is on; or else, if there are any, the one for this rank."""
    devices = {parameter.device for parameter in model.parameters()}
    accelerators = sorted(str(device) for device in devices if device.type not in ("cpu", "meta"))
    if len(accelerators) > 1 or any(not device.startswith("cuda") for device in accelerators):
        raise _native.UsageError(
            f"The model is on {' and '.join(accelerators)}, but a rank trains on the CPU or on "
            "one CUDA GPU. Leave the model on the CPU, and start one rank for each GPU."
        )
    if requested == "cpu" or (
        requested == "auto" and not accelerators and not torch.cuda.is_available()
    ):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise _native.ConfigError("device is cuda, but torch sees no GPU. Set it to auto or cpu.")
    if accelerators:
        return torch.device(accelerators[0])
    # A current device other than 0 was selected by the program.
    index = torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    return torch.device("cuda", index)


def create_native_gpu(device: torch.device) -> _native.GpuContext | None:
    if device.type != "cuda":
        return None
    torch.cuda.set_device(device)
    return _native.GpuContext(
        device.index, lambda: torch.cuda.current_stream(device).cuda_stream, torch.cuda.empty_cache
    )
