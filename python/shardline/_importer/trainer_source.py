"""Reads a checkpoint of the stock Hugging Face Trainer."""

import fnmatch
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._importer.group_matching import match_groups
from shardline._importer.model_skeleton import ADAPTER_CONFIG, build_skeleton, list_decay_names
from shardline._importer.saved_weights import WeightLocator, open_weight_files
from shardline._importer.stored_tensor import StoredTensor, read_json
from shardline._importer.torch_file import open_torch_file
from shardline._importer.training_state import (
    MOMENT_KEYS,
    WEIGHTS_ONLY_REMEDY,
    LossScale,
    SourceGroup,
    SourceParameter,
    TrainingState,
    check_adam,
    get_update_count,
)
from shardline._utils.tensors import DTYPES

TRAINER_STATE = "trainer_state.json"
OPTIMIZER_FILE = "optimizer.pt"
SCHEDULER_FILE = "scheduler.pt"


def read_trainer_checkpoint(
    directory: Path, model_name: str | None, frozen_patterns: Sequence[str]
) -> TrainingState:
    """Validates the checkpoint, and locates its tensors without reading them.

    Args:
        directory: A `checkpoint-N` with an optimizer.pt.
        model_name: Replaces the checkpoint's config.json, or the base model of its adapter.
        frozen_patterns: Shell patterns for the names of the parameters that were frozen.

    Raises:
        CheckpointError: The checkpoint is incomplete, corrupt, ambiguous or unsupported.
    """
    optimizer = open_torch_file(directory / OPTIMIZER_FILE)
    check_adam(optimizer, directory / OPTIMIZER_FILE)
    tensors = open_weight_files(directory)
    if not tensors:
        raise _native.CheckpointError(
            f"'{directory}' has no model.safetensors or adapter_model.safetensors. Copy the entire "
            "checkpoint. A PEFT adapter must have the name 'default'."
        )
    model = build_skeleton(directory, model_name, tensors)
    is_adapter = (directory / ADAPTER_CONFIG).is_file()
    parameters, buffers = _locate_entries(model, tensors, is_adapter, directory)

    trainable_names = _list_trainable_names(model, parameters)
    shapes = {name: parameters[name].shape for name in trainable_names}
    for pattern in frozen_patterns:
        if not (frozen_names := fnmatch.filter(parameters, pattern)):
            raise _native.UsageError(
                f"--frozen {pattern!r} matches no parameter. Their names are like "
                f"{next(iter(parameters))!r}, and * matches any text."
            )
        shapes = {name: shape for name, shape in shapes.items() if name not in frozen_names}
    group_names = match_groups(
        optimizer, shapes, list_decay_names(model), directory / OPTIMIZER_FILE
    )
    groups = list(map(SourceGroup, group_names, optimizer["param_groups"]))
    for names, options in groups:
        for name, index in zip(names, options["params"], strict=True):
            if state := optimizer["state"].get(index):
                _assign_state(parameters[name], state, options)

    update_count = max(parameter.update_count for parameter in parameters.values())
    step_count = max(int(read_json(directory / TRAINER_STATE)["global_step"]), update_count)
    return TrainingState(
        parameters=list(parameters.values()),
        buffers=buffers,
        groups=groups,
        step_count=step_count,
        update_count=update_count,
        omits_frozen=is_adapter,
        assumed_frozen=sorted(set(trainable_names) - shapes.keys()),
        loss_scale=_read_loss_scale(directory / "scaler.pt"),
        scheduler=open_torch_file(directory / SCHEDULER_FILE),
        counters={"global_steps": step_count, "skipped_steps": step_count - update_count},
    )


def _list_trainable_names(model: Any, parameters: Mapping[str, SourceParameter]) -> list[str]:
    return [name for name, p in model.named_parameters() if p.requires_grad and name in parameters]


def _locate_entries(
    model: Any, tensors: Mapping[str, StoredTensor], is_adapter: bool, directory: Path
) -> tuple[dict[str, SourceParameter], dict[str, Any]]:
    """Returns the parameters and the buffers by name. Each saved tensor must be one of them."""
    entries = model.state_dict(keep_vars=True)
    tied_names: dict[int, list[str]] = {}
    for name, entry in entries.items():
        tied_names.setdefault(id(entry), []).append(name)

    locator = WeightLocator(model, tensors, is_adapter)
    parameters, unused_keys = {}, set(tensors)
    buffers: dict[str, Any] = {}
    for names in tied_names.values():
        entry = entries[names[0]]
        weights = list(filter(None, map(locator.locate, names)))
        if not weights:
            if is_adapter and not entry.requires_grad:
                continue
            raise _create_mismatch_error(
                directory, f"have no tensor of shape {list(entry.shape)} for {names[0]!r}"
            )
        unused_keys.difference_update(*(weight.keys for weight in weights))
        values, dtype, _ = weights[0]
        if isinstance(entry, torch.nn.Parameter) and dtype in DTYPES:
            parameters[names[0]] = SourceParameter(names[0], tuple(entry.shape), dtype, values)
        else:
            tensor = torch.cat([torch.empty(0, dtype=dtype), *values.iter_chunks()])
            buffers |= dict.fromkeys(names, tensor.view(entry.shape))
    if unused_keys:
        raise _create_mismatch_error(directory, f"have the unknown key {min(unused_keys)!r}")
    return parameters, buffers


def _assign_state(
    parameter: SourceParameter, state: Mapping[str, Any], group: Mapping[str, Any]
) -> None:
    parameter.update_count = get_update_count(state, group)
    if parameter.update_count > 0:
        parameter.moments = tuple(state[key] for key in MOMENT_KEYS)


def _read_loss_scale(path: Path) -> LossScale | None:
    state = open_torch_file(path) if path.is_file() else None
    return LossScale(float(state["scale"]), int(state["_growth_tracker"]), 0) if state else None


def _create_mismatch_error(directory: Path, reason: str) -> Exception:
    return _native.CheckpointError(
        f"The weight files in '{directory}' do not match the model's config: they {reason}. Pass "
        f"the trained model's config.json with --model. Otherwise: {WEIGHTS_ONLY_REMEDY}"
    )
