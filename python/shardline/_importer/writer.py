"""Translates a TrainingState into the attachments and the data stream of a checkpoint."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint.model_state import get_attachment_name
from shardline._checkpoint.serialization import Serializer
from shardline._importer.model_skeleton import ADAPTER_CONFIG
from shardline._importer.saved_weights import open_weight_files, to_adapter_key
from shardline._importer.stored_tensor import read_nested_tensors
from shardline._importer.training_state import SourceParameter, TrainingState
from shardline._utils.progress import show_progress
from shardline._utils.tensors import DTYPES, to_dlpack_capsule

_SCHEDULER_OPTIONS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
_DEEPSPEED_SCHEDULER_KEY = "last_batch_iteration"


def write_checkpoint(state: TrainingState, directory: Path, config_directory: Path | None) -> None:
    """Writes `state` as a checkpoint.

    Args:
        state: The source's state.
        directory: Receives the manifest and the state files.
        config_directory: Has the JSON files that an export of the checkpoint includes.
    """
    serializer = Serializer()
    buffers = read_nested_tensors(state.buffers)
    entries = [
        [key, serializer.add_tensor(get_attachment_name(key), value)]
        if isinstance(value, torch.Tensor)
        else [key, serializer.encode_value(value, key)]
        for key, value in buffers.items()
    ]
    serializer.add_document("model", ["dict", entries])
    for name, value in (("training", _describe_groups(state)), ("extra", _create_extra(state))):
        serializer.add_document(name, serializer.encode_value(read_nested_tensors(value), name))

    parameters = [
        _native.ImportedParameter(
            p.name, p.shape, DTYPES[p.dtype], p.update_count, DTYPES[_get_value_dtype(p)]
        )
        for p in state.parameters
    ]
    chunks = _iter_chunks(state.parameters)
    _native.build_checkpoint(
        directory,
        parameters,
        step_count=state.step_count,
        update_count=state.update_count,
        loss_scale=state.loss_scale,
        omits_frozen=state.omits_frozen,
        attachments=serializer.attachments,
        layout=_create_export_layout(state, buffers, config_directory),
        read_chunk=lambda: next(chunks, None),
    )


def _get_value_dtype(parameter: SourceParameter) -> torch.dtype:
    return torch.float32 if parameter.has_master or parameter.update_count else parameter.dtype


def _iter_chunks(parameters: list[SourceParameter]) -> Iterator[Any]:
    """Yields the capsules of checkpoint::ChunkReader, and shows the progress."""
    total_bytes = sum(
        math.prod(p.shape) * _get_value_dtype(p).itemsize * (1 + len(p.moments)) for p in parameters
    )
    completed_bytes = 0
    with show_progress("Importing") as on_progress:
        for parameter in parameters:
            for tensor in (parameter.values, *parameter.moments):
                for chunk in tensor.iter_chunks():
                    values = chunk.to(_get_value_dtype(parameter))
                    yield to_dlpack_capsule(values)
                    completed_bytes += values.numel() * values.element_size()
                    on_progress(completed_bytes, total_bytes)


def _has_config_schedule(state: TrainingState) -> bool:
    return state.scheduler is not None and _DEEPSPEED_SCHEDULER_KEY in state.scheduler


def _describe_groups(state: TrainingState) -> dict[str, Any]:
    """Returns the state of GroupState, with the options that a load is to restore."""
    # With a schedule in the config, the new run computes its rates from the number of updates.
    source_groups = [] if _has_config_schedule(state) else state.groups
    groups = []
    for _, options in source_groups:
        keys = ["lr", *_SCHEDULER_OPTIONS]
        if "max_momentum" in options:  # The scheduler also changes the momentum.
            keys.append("betas")
        groups.append({key: options[key] for key in keys if key in options})
    return {
        "groups": groups,
        # The initial values are unknown. NaN equals no value, so each one counts as changed.
        "configured": [dict.fromkeys(group, math.nan) for group in groups],
        "members": [tuple(sorted(names)) for names, _ in source_groups],
        "assumed_frozen": state.assumed_frozen,
    }


def _create_extra(state: TrainingState) -> dict[str, Any]:
    """Returns the `extra` that load_checkpoint() and the Trainer expect."""
    scheduler: dict[str, Any] | None = None
    if _has_config_schedule(state):
        scheduler = {"kind": "ConfigScheduler", "state": {"last_epoch": state.update_count}}
    elif state.scheduler is not None:
        scheduler = {"kind": None, "state": state.scheduler}  # A state dict has no class name.
    return {"counters": state.counters, "scheduler": scheduler, "client_state": state.client_state}


def _create_export_layout(
    state: TrainingState, buffers: dict[str, Any], config_directory: Path | None
) -> _native.ExportLayout:
    """An export has the keys of the model's state dict, or those of the source's adapter."""
    sources = {p.name: (p.name, p.shape) for p in state.parameters}
    for key, value in buffers.items():
        if isinstance(value, torch.Tensor):
            sources[key] = (get_attachment_name(key), tuple(value.shape))

    files = {}
    if config_directory:
        paths = (config_directory / name for name in ("config.json", "generation_config.json"))
        files = {path.name: path.read_text("utf-8") for path in paths if path.is_file()}
    is_adapter = False
    if config_directory and (config_directory / ADAPTER_CONFIG).is_file():
        adapter_sources = {to_adapter_key(name): source for name, source in sources.items()}
        saved_keys = open_weight_files(config_directory).keys() & adapter_sources.keys()
        trained_keys = {to_adapter_key(name) for names, _ in state.groups for name in names}
        if is_adapter := trained_keys <= saved_keys:
            sources = {key: adapter_sources[key] for key in sorted(saved_keys)}
            files = {ADAPTER_CONFIG: (config_directory / ADAPTER_CONFIG).read_text("utf-8")}
    if state.excludes_frozen and not is_adapter:
        sources = {}  # The exporter rejects that, rather than write a part of the model.
    items = [_native.ExportItem(key, name, 0, shape) for key, (name, shape) in sources.items()]
    return _native.ExportLayout(is_adapter, items, files)
