"""Conversion of user-supplied paths."""

import os
from pathlib import Path

from shardline import _native

Directory = str | os.PathLike[str]


def to_path(directory: Directory) -> Path:
    """Expands a leading ~ or ~user, as the native engine does. Raises UsageError for a URL."""
    return _native.to_local_path(Path(directory))
