"""The counterpart of deepspeed.comm: torch.distributed, and its initialization."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Initializes torch's default process group, unless it exists.

    A single process needs no launcher.

    Args:
        dist_backend: By default "nccl" if CUDA is available, and otherwise "gloo".
        auto_mpi_discovery: Accepted for compatibility. MPI discovery is not supported.
        distributed_port: The default of MASTER_PORT.
        verbose: Accepted for compatibility. It controls only DeepSpeed's logging.
        timeout: The timeout of the process group. By default torch's.
        init_method: As in torch.distributed.init_process_group.
        dist_init_required: If False, the process group must already exist.
        config: Accepted for compatibility. It controls only DeepSpeed's logging.
        rank: As in torch.distributed.init_process_group.
        world_size: As in torch.distributed.init_process_group.

    Raises:
        UsageError: `dist_init_required` is False and no process group exists, or there are several
            ranks and neither MASTER_ADDR nor `init_method` is set.
    """
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise _native.UsageError(
            "dist_init_required is False, but there is no process group. Omit it, or call "
            "torch.distributed.init_process_group first."
        )
    options: dict[str, Any] = {"rank": rank, "world_size": world_size, "init_method": init_method}
    if init_method is None and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    elif init_method is None and max(world_size, _native.get_world_size_from_environment()) == 1:
        options = {"rank": 0, "world_size": 1, "store": dist.HashStore()}
    elif init_method is None and "MASTER_ADDR" not in os.environ:
        raise _native.UsageError(
            "There are several ranks, but no MASTER_ADDR, and Shardline does not support MPI "
            "discovery. Start the script with torchrun, or pass init_method."
        )
    if timeout is not None:
        options["timeout"] = timeout
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ and not torch.cuda.current_device():
        torch.cuda.set_device(get_local_rank() % torch.cuda.device_count())
    backend = dist_backend or ("nccl" if torch.cuda.is_available() else "gloo")
    dist.init_process_group(backend, **options)


def get_local_rank() -> int:
    """Returns the environment's LOCAL_RANK, or 0 if it is not set."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(dist, name)
