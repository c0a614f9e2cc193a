"""Runs a save function on lazy parameters, and collects what it writes."""

import fcntl
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from shardline import _native
from shardline._checkpoint.export.adapters import move_active_adapter_to_root
from shardline._checkpoint.export.lazy_tensor import LazyTensor, create_lazy_parameter
from shardline._checkpoint.export.libraries import (
    MODEL_FILE_NAME,
    configure_libraries,
    save_with_library,
)
from shardline._checkpoint.export.parameter_service import ParameterService
from shardline._checkpoint.export.patching import Patches
from shardline._checkpoint.export.recorder import SafetensorsRecorder, StateDict
from shardline._checkpoint.export.substitution import substitute_parameters
from shardline._checkpoint.export.validation import validate_export, warn_of_reopening_differences
from shardline._checkpoint.export.value_loader import ValueLoader, map_file
from shardline._parameters.layout import Layout

_MODEL_SHARD_PATTERN = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


@dataclass(frozen=True)
class SaveOptions:
    """How to save a model.

    Attributes:
        save: Writes the model to the directory that it receives. None selects the library's.
        saves_full_model: Whether to raise if `save` omits a part of the model.
        omits_weights: Whether to discard the safetensors files.
    """

    save: Callable[[Path], object] | None = None
    saves_full_model: bool = True
    omits_weights: bool = False


@dataclass
class Trace:
    """The files of an export, by relative path.

    Attributes:
        weight_files: Each LazyTensor in them is a slice of a parameter.
        other_files: The bytes of each.
        has_computed_tensors: Whether the save function has read the values of a parameter.
    """

    weight_files: dict[str, StateDict] = field(default_factory=dict)
    other_files: dict[str, torch.Tensor] = field(default_factory=dict)
    has_computed_tensors: bool = False


def trace_save(
    layout: Layout,
    service: ParameterService,
    options: SaveOptions,
    work_directory: Path,
    *,
    is_checkpoint: bool,
) -> Trace:
    """For rank 0, inside service.run_on_rank_zero(). `work_directory` must be empty."""
    recorder = SafetensorsRecorder(work_directory / "files")
    recorder.directory.mkdir()
    loader = ValueLoader(service.fetch_values, work_directory, allows_pickling=not is_checkpoint)
    with Patches() as patches:
        patches.callback(loader.close)
        model = patches.enter_context(
            substitute_parameters(
                layout, lambda w: create_lazy_parameter(w, service.get_full_shape(w), loader)
            )
        )
        recorder.install(patches)
        configure_libraries(model, loader, patches)
        if options.save is None:
            save_with_library(model, recorder)
        else:
            options.save(recorder.directory)
        move_active_adapter_to_root(model, recorder.directory)

        trace = _collect_files(recorder)
        if options.omits_weights:
            trace.weight_files.clear()
        for tensors in trace.weight_files.values():
            for key, tensor in tensors.items():
                if isinstance(tensor, LazyTensor) and tensor.find_slice() is None:
                    tensors[key] = tensor.materialize()
        trace.has_computed_tensors = bool(loader.loaded_weights)
        if options.saves_full_model and not options.omits_weights:
            validate_export(model, trace.weight_files, loader.loaded_weights)
            if not is_checkpoint:
                warn_of_reopening_differences(model, trace.weight_files)
        return trace


@contextmanager
def open_work_directory(export_directory: Path) -> Iterator[Path]:
    """Yields an empty, hidden subdirectory. It replaces that of an export that was killed."""
    directory = export_directory / ".shardline-trace"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = (directory / "lock").open("w")
    except OSError as error:
        raise _native.CheckpointError(
            f"Cannot create '{directory}': {error.strerror} (errno {error.errno})."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _native.CheckpointError(
                f"Another run is writing to '{export_directory}'. "
                "Use a separate directory for each run."
            ) from None
        except OSError:  # The file system has no locks.
            pass
        shutil.rmtree(directory / "work", ignore_errors=True)
        try:
            (directory / "work").mkdir()
            yield directory / "work"
        finally:
            shutil.rmtree(directory, ignore_errors=True)
            with suppress(OSError):  # A forked child may have the descriptor too.
                fcntl.flock(lock, fcntl.LOCK_UN)


def _collect_files(recorder: SafetensorsRecorder) -> Trace:
    """The native exporter shards and indexes model.safetensors itself."""
    trace = Trace()
    for path in sorted(path for path in recorder.directory.rglob("*") if path.is_file()):
        name = path.relative_to(recorder.directory).as_posix()
        if (tensors := recorder.find_tensors(path)) is None:
            trace.other_files[name] = map_file(path)
        else:
            name = MODEL_FILE_NAME if _MODEL_SHARD_PATTERN.fullmatch(name) else name
            trace.weight_files.setdefault(name, {}).update(tensors)
    if MODEL_FILE_NAME in trace.weight_files:
        trace.other_files.pop(f"{MODEL_FILE_NAME}.index.json", None)
    return trace
