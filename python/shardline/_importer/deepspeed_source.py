"""Reads the tag directory of a DeepSpeed ZeRO checkpoint."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardline import _native
from shardline._importer.stored_tensor import ConcatenatedTensor, StoredTensor
from shardline._importer.torch_file import open_torch_file
from shardline._importer.training_state import (
    WEIGHTS_ONLY_REMEDY,
    LossScale,
    SourceParameter,
    TrainingState,
    create_optimizer_error,
)
from shardline._importer.zero_partitions import ZeroPartitions
from shardline._utils.tensors import DTYPES

_OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
_UNSUPPORTED_FILES = {
    r"(layer_\d+_)?expert_.*|expp_rank_.*": "has the files of DeepSpeed's MoE layers",
    r"layer_\d+-model.*": "was saved with pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_.*": "was saved with tensor or pipeline parallelism",
    r"offloaded_tensors": "has its optimizer state in the swap files of NVMe offload",
}
# All other keys of a model file are the client state.
_ENGINE_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("skipped_steps", "global_steps", "global_samples", "dp_world_size", "mp_world_size"),
    *("ds_config", "ds_version", "checkpoint_parallel_dimensions", "universal_checkpoint_info"),
    *("sparse_tensor_module_names", "csr_tensor_module_names"),
}


def is_deepspeed_directory(directory: Path) -> bool:
    return any(directory.glob("*_model_states.pt")) or any(directory.glob("*_optim_states.pt"))


def read_deepspeed_checkpoint(directory: Path) -> TrainingState:
    """Validates the files of all ranks, and locates their tensors without reading them.

    Raises:
        CheckpointError: The checkpoint is incomplete, corrupt, or uses an unsupported feature.
    """
    names = sorted(path.name for path in directory.iterdir())
    for pattern, reason in _UNSUPPORTED_FILES.items():
        if name := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise _create_unsupported_error(directory, f"{reason} ({name})")

    has_rank_models = any(re.fullmatch(r"zero_pp_rank_.*_model_states\.pt", n) for n in names)
    model = _open_model_file(directory, 0 if has_rank_models else None)
    _check_settings(model, directory)
    prefix = "bf16_" if any(m[1] for m in map(_OPTIMIZER_FILE.fullmatch, names) if m) else ""
    rank_states = _open_optimizer_files(directory, prefix)
    partitions = ZeroPartitions(rank_states, model["param_shapes"], directory)
    parameters = list(partitions.iter_parameters(model["module"]))
    frozen = _locate_frozen_partitions(directory, model, len(rank_states), partitions.is_stage_3)
    remaining, buffers = _split_remaining_entries(model, [*parameters, *frozen])
    if remaining and partitions.is_stage_3:
        raise _create_unsupported_error(
            directory,
            f"has no values for {remaining[0].name!r}, a trainable parameter in no group",
        )

    counters = {key: int(model.get(key, 0)) for key in ("global_steps", "global_samples")}
    counters["skipped_steps"] = int(model["skipped_steps"])
    if isinstance(accumulation := _get_config(model).get("gradient_accumulation_steps"), int):
        counters["micro_steps"] = counters["global_steps"] * accumulation
    # Stage 1 does not record exclude_frozen_parameters, so assume it if none are saved.
    omits_frozen = model.get("frozen_param_shapes") is None and not remaining
    stage = _get_config(model).get("zero_optimization", {}).get("stage")
    return TrainingState(
        parameters=[*parameters, *frozen, *remaining],
        buffers=buffers,
        groups=partitions.list_groups(),
        step_count=counters["global_steps"],
        update_count=counters["global_steps"] - counters["skipped_steps"],
        omits_frozen=omits_frozen,
        excludes_frozen=omits_frozen and stage in (2, 3),
        loss_scale=_convert_loss_scaler(rank_states[0].get("loss_scaler")),
        scheduler=model["lr_scheduler"],
        counters=counters,
        client_state={key: value for key, value in model.items() if key not in _ENGINE_KEYS},
    )


def _open_required_file(path: Path) -> Any:
    if not path.is_file():
        raise _native.CheckpointError(
            f"'{path}' is missing. Copy the files of all ranks, from all nodes, into one directory."
        )
    return open_torch_file(path)


def _open_model_file(directory: Path, rank: int | None) -> Any:
    prefix = "" if rank is None else f"zero_pp_rank_{rank}_"
    return _open_required_file(directory / f"{prefix}mp_rank_00_model_states.pt")


def _open_optimizer_files(directory: Path, prefix: str) -> list[Any]:
    def open_rank_file(rank: int) -> Any:
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        return _open_required_file(directory / name)["optimizer_state_dict"]

    def get_partition_counts(state: Any) -> set[int]:
        counts = state["partition_count"]
        return set(counts) if isinstance(counts, list) else {counts}

    states = [open_rank_file(0)]
    states += map(open_rank_file, range(1, max(get_partition_counts(states[0]))))
    for state in states:
        if get_partition_counts(state) != {len(states)} or "ds_zero_partition_groups" in state:
            raise _create_unsupported_error(
                directory, "has partitions of different world sizes, as with expert parallelism"
            )
    return states


def _get_config(model: Mapping[str, Any]) -> Mapping[str, Any]:
    config = model.get("ds_config")  # DeepSpeed stores a path if it was given one.
    return config if isinstance(config, dict) else {}


def _check_settings(model: Mapping[str, Any], directory: Path) -> None:
    degrees = [
        model.get("mp_world_size", 1),
        *model.get("checkpoint_parallel_dimensions", {}).values(),
    ]
    if max(degrees) > 1 or model["module"] is None:
        raise _create_unsupported_error(
            directory, "was saved with tensor, pipeline or sequence parallelism"
        )
    if not isinstance(model.get("param_shapes"), list):
        raise _create_unsupported_error(
            directory, "was saved at ZeRO stage 0, without an optimizer, or before DeepSpeed 0.6"
        )
    optimizer_type = (_get_config(model).get("optimizer") or {}).get("type", "Adam")
    if optimizer_type.lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
        raise create_optimizer_error(directory, f"its optimizer.type is {optimizer_type!r}")


def _locate_frozen_partitions(
    directory: Path, model: Mapping[str, Any], world_size: int, is_stage_3: bool
) -> list[SourceParameter]:
    """At stage 3, each rank's model file has that rank's range of each frozen parameter."""
    if not is_stage_3 or not model.get("frozen_param_shapes"):
        return []
    models = [model, *(_open_model_file(directory, rank) for rank in range(1, world_size))]
    parameters = []
    for name, shape in model["frozen_param_shapes"].items():
        parts = [rank_model["frozen_param_fragments"][name] for rank_model in models]
        values = ConcatenatedTensor(parts).narrow(0, math.prod(shape))
        if values.numel != math.prod(shape) or parts[0].dtype not in DTYPES:
            raise _create_unsupported_error(
                directory, f"has the frozen parameter {name!r} quantized or offloaded to NVMe"
            )
        parameters.append(SourceParameter(name, tuple(shape), parts[0].dtype, values))
    return parameters


def _split_remaining_entries(
    model: Mapping[str, Any], located: Sequence[SourceParameter]
) -> tuple[list[SourceParameter], dict[str, Any]]:
    """Returns the state dict's parameters that are not in `located` or tied, and its buffers."""
    module, buffer_names = model["module"], set(model["buffer_names"])
    located_names = {parameter.name for parameter in located}
    seen_tensors = {module[name] for name in located_names if name in module}
    skipped_names = located_names | dict(model.get("shared_params") or {}).keys()
    parameters, buffers = [], {}
    for name, value in module.items():
        if name in skipped_names:
            continue
        is_managed = isinstance(value, StoredTensor) and value.dtype in DTYPES
        if not is_managed or name in buffer_names or name.endswith("_extra_state"):
            buffers[name] = value
        elif value not in seen_tensors:
            seen_tensors.add(value)
            parameters.append(SourceParameter(name, value.shape, value.dtype, value))
    return parameters, buffers


def _convert_loss_scaler(scaler: Mapping[str, Any] | None) -> LossScale | None:
    """Returns None for a static scale, which the config of the resumed run sets."""
    if scaler is None or "cur_iter" not in scaler:
        return None
    return LossScale(
        float(scaler["cur_scale"]),
        clean_step_count=scaler["cur_iter"] - scaler["last_overflow_iter"] - 1,
        overflow_count=scaler["delayed_shift"] - scaler["cur_hysteresis"],
    )


def _create_unsupported_error(directory: Path, reason: str) -> Exception:
    return _native.CheckpointError(
        f"Cannot import '{directory}': it {reason}. {WEIGHTS_ONLY_REMEDY}"
    )
