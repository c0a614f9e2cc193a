"""Connects the ranks of an engine."""

import functools
import os
import queue
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._utils.torch_private import get_default_store


def connect(config: _native.Config) -> _native.ProcessGroup:
    """Creates an engine's process group. A collective call.

    The rendezvous runs on another thread, so that the calling one can handle Ctrl-C.

    Args:
        config: Its `timeout` limits each wait.

    Returns:
        The process group of all ranks.

    Raises:
        CommError: A rank is unreachable or did not arrive in time.
    """
    results: queue.SimpleQueue[_native.ProcessGroup | BaseException] = queue.SimpleQueue()

    def run_rendezvous() -> None:
        try:
            results.put(_create_process_group(config))
        except BaseException as error:
            results.put(error)

    thread = threading.Thread(target=run_rendezvous, name="shardline-connect", daemon=True)
    thread.start()
    thread.join()
    if isinstance(result := results.get(), BaseException):
        raise result
    return result


def _create_process_group(config: _native.Config) -> _native.ProcessGroup:
    """Uses torch's store if there is one, and otherwise the native rendezvous."""
    if dist.is_initialized():
        store, rank, world_size = get_default_store(), dist.get_rank(), dist.get_world_size()
    elif (
        "MASTER_ADDR" in os.environ
        and "WORLD_SIZE" in os.environ
        and _native.get_world_size_from_environment() > 1
    ):
        store, rank, world_size = _get_launcher_store(config.timeout)
    else:
        return _native.create_group_from_environment(config)
    if world_size == 1:
        return _native.create_single_rank_group()
    prefix = f"shardline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    # All ranks create their engines in the same order, so a counter gives each engine unique keys.
    # It is kept in the store, because a process may have been in groups with other peers.
    engine_index = store.add(f"{prefix}/engine_count/{rank}", 1)
    engine_store = dist.PrefixStore(f"{prefix}/{engine_index}", store)
    return _native.create_group_from_store(
        _TimeoutStore(engine_store, config.timeout), rank, world_size, config
    )


@functools.cache  # Rank 0 may host the store's server, which must outlive the other ranks' reads.
def _get_launcher_store(timeout: timedelta) -> tuple[Any, int, int]:
    try:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    except (RuntimeError, ValueError) as error:
        raise _native.CommError(
            f"Cannot connect to the other ranks at MASTER_ADDR and MASTER_PORT: {error}"
        ) from error
    return store, rank, world_size


class _TimeoutStore:
    """Applies the engine's timeout to a store, without changing it for the store's other users."""

    def __init__(self, store: Any, timeout: timedelta) -> None:
        self._store = store
        self._timeout = timeout

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self._store.wait([key], self._timeout)
        return bytes(self._store.get(key))
