"""Describes the machine and measures its bandwidths.

Whatever starts threads or CUDA runs in a child, because this process forks the workers afterwards.
"""

import importlib.metadata
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from shardline import _native

from . import device_metrics, system

_TIMEOUT_SECONDS = 60
_REPEAT_COUNT = 5

Result = TypeVar("Result")


def describe_machine(device: str) -> str:
    gpu = _run_in_child(torch.cuda.get_device_name) if device == "cuda" else "No GPU"
    cores = f"{len(os.sched_getaffinity(0))} cores of {system.get_processor_name()}"
    packages = [name for name in ("torch", "transformers", "deepspeed") if name in sys.modules]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{gpu}, {cores}, {system.get_total_memory() / 2**30:.0f} GiB; {versions}"


def measure_disk_bandwidth(directory: Path) -> dict[str, float]:
    """Bytes a second, as `shardline probe` measures them. "first_write" is to a new file."""
    return _run_in_child(_probe_disk, directory)


def measure_memory_bandwidth(device: str, buffer_size: int) -> dict[str, float]:
    """Bytes a second for "dram" and, on a GPU, for "host_to_device" and "device_to_host"."""
    return _run_in_child(_probe_memory, torch.device(device), buffer_size)


def _run_in_child(function: Callable[..., Result], *arguments: Any) -> Result:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(_TIMEOUT_SECONDS)


def _probe_disk(directory: Path) -> dict[str, float]:
    rates = _native.probe_drive(str(directory))
    return {key: rates[key] for key in ("read", "write", "first_write")}


def _probe_memory(device: torch.device, buffer_size: int) -> dict[str, float]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    on_gpu = device.type == "cuda"
    host = torch.ones(buffer_size // torch.float32.itemsize, pin_memory=on_gpu)
    # An in-place update reads and writes each byte, as the optimizer does.
    rates = {"dram": 2 * buffer_size / _time_operation(host.neg_, torch.device("cpu"))}
    if on_gpu:
        gpu = host.to(device)
        rates["host_to_device"] = buffer_size / _time_operation(lambda: gpu.copy_(host), device)
        rates["device_to_host"] = buffer_size / _time_operation(lambda: host.copy_(gpu), device)
    return rates


def _time_operation(operation: Callable[[], object], device: torch.device) -> float:
    samples = []
    for _ in range(_REPEAT_COUNT):
        start = device_metrics.Timestamp(device)
        operation()
        samples.append(device_metrics.Timestamp(device).get_seconds_since(start))
    return statistics.median(samples)
