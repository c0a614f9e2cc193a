"""The files that DeepSpeed scripts expect beside checkpoints: `latest`, and a state dict."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from shardline import _native
from shardline._core.engine import Engine
from shardline.zero import GatheredParameters

_LATEST_FILE = "latest"


def write_latest(engine: Engine, directory: Path, tag: str) -> None:
    """Records `tag` as the newest checkpoint in `directory`. A collective call.

    Raises:
        CheckpointError: Rank 0 could not write the file. The previous one is intact.
    """
    _replace_file(engine, directory / _LATEST_FILE, lambda file: file.write(tag.encode()))


def read_latest(directory: Path) -> str | None:
    """Returns the tag of the newest checkpoint. Warns and returns None if none is recorded."""
    try:
        return (directory / _LATEST_FILE).read_text("utf-8").strip()
    except FileNotFoundError:
        message = f"Nothing was loaded: {directory} has no file {_LATEST_FILE!r}."
        warnings.warn(message, stacklevel=3)
        return None


def collect_weights(model: nn.Module, engine: Engine, skip_frozen: bool) -> dict[str, Any] | None:
    """Copies the full state dict to rank 0's RAM, one module at a time. A collective call.

    Args:
        model: The model of `engine`.
        engine: The engine that shards `model`.
        skip_frozen: Whether to omit the parameters that do not require a gradient.

    Returns:
        On rank 0 the state dict, in which tied weights are one tensor. On other ranks None.
    """
    state_dict = model.state_dict(keep_vars=True)
    copies: dict[int, torch.Tensor] = {}
    for module in model.modules():
        parameters = [
            p for p in module.parameters(recurse=False) if p.requires_grad or not skip_frozen
        ]
        with GatheredParameters(parameters):
            if engine.rank == 0:
                copies.update({id(p): p.detach().to("cpu", copy=True) for p in parameters})
    if engine.rank != 0:
        return None
    return {
        name: copies[id(value)] if isinstance(value, nn.Parameter) else _copy_to_cpu(value)
        for name, value in state_dict.items()
        if id(value) in copies or not isinstance(value, nn.Parameter)
    }


def write_weights(engine: Engine, path: Path, weights: dict[str, Any] | None) -> None:
    """Writes rank 0's `weights` to `path` with torch.save. A collective call.

    Raises:
        CheckpointError: Rank 0 could not write the file. The previous one is intact.
    """
    _replace_file(engine, path, lambda file: torch.save(weights, file))


def _copy_to_cpu(value: object) -> object:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _replace_file(engine: Engine, path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Rank 0 replaces `path` atomically and durably, while the other ranks wait."""

    def write_temporary_file(temporary_path: Path) -> None:
        with temporary_path.open("wb") as file:
            write(file)

    with engine.collective_error_scope("writing a file beside a checkpoint"):
        try:
            if engine.rank == 0:
                _native.replace_file(path, write_temporary_file)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as RuntimeError.
            raise _native.CheckpointError(f"Cannot write {path}: {error}") from error
