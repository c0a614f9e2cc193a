"""Makes rank-local work fail on all ranks or on none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardline import _native


@contextmanager
def collective_error_scope(native: _native.Engine, label: str) -> Iterator[None]:
    """A context that all ranks enter, and that raises on all of them if its body raises on any.

    A rank whose body raised gets its own exception. The engine remains usable. Ranks wait for each
    other at the end, for at most the config's `timeout`.

    Args:
        native: The engine whose ranks take part.
        label: Completes "Rank 1 failed while". It must be equal on all ranks.

    Raises:
        CheckpointError: The body raised on another rank. The message includes that rank's error.
    """
    try:
        yield
    except Exception as error:
        message = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
        with suppress(_native.CheckpointError):
            native.propagate_error(label, message)
        raise
    native.propagate_error(label, None)
