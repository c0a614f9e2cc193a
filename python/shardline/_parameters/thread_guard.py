"""Rejects concurrent use of a model whose forward pass makes collective calls."""

import threading

from shardline import _native
from shardline._utils.torch_private import get_backward_id


class ThreadGuard:
    """A reentrant lock that raises instead of blocking.

    It ignores calls inside a backward pass, which autograd may make from its own threads on behalf
    of the thread that holds the lock.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._lock = threading.RLock()
        self._depth = 0

    def is_held(self) -> bool:
        return self._depth > 0

    def __enter__(self) -> None:
        if not self._enabled or get_backward_id() is not None:
            return
        if not self._lock.acquire(blocking=False):
            raise _native.UsageError(
                "Another thread is using this model. At stage 3 or with split experts, only one "
                "thread at a time may use it. Serialize the calls with a lock."
            )
        self._depth += 1

    def __exit__(self, *_exception: object) -> None:
        if self._enabled and get_backward_id() is None:
            self._depth -= 1
            self._lock.release()
