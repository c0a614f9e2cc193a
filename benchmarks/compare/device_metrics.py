"""Time and memory on the compute device, measured in the same way for every backend."""

import time

import torch


class Timestamp:
    """The time at which the device reaches this point of the current stream. Does not block."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def get_seconds_since(self, start: "Timestamp") -> float:
        """Blocks until the device has reached this timestamp."""
        if self._event is None or start._event is None:
            return self._host_seconds - start._host_seconds
        self._event.synchronize()
        return float(start._event.elapsed_time(self._event)) / 1e3


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def get_peak_memory(device: torch.device) -> int | None:
    """The peak of torch's live tensors, plus all GPU memory now in use outside torch's allocator.

    The second term covers the CUDA context, NCCL, and an engine's own cudaMalloc calls. It also
    includes other processes, so the GPU must have none. Returns None for a CPU.
    """
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    external_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(device)
    return torch.cuda.max_memory_allocated(device) + external_bytes
