"""The training state of a source checkpoint, independent of its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardline import _native
from shardline._importer.stored_tensor import TensorData, read_nested_tensors

MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
WEIGHTS_ONLY_REMEDY = "Load the weights into the model, and start a new run from them."


@dataclass
class SourceParameter:
    """A parameter of the source.

    Attributes:
        dtype: Its dtype in the model.
        values: Its master if `has_master`, and otherwise its weight.
        moments: In the order of MOMENT_KEYS. Empty if `update_count` is 0.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: TensorData
    has_master: bool = False
    update_count: int = 0
    moments: tuple[TensorData, ...] = ()


class SourceGroup(NamedTuple):
    parameter_names: list[str]
    options: dict[str, Any]


class LossScale(NamedTuple):
    scale: float
    clean_step_count: int  # Since the last overflow.
    overflow_count: int  # Those that the hysteresis has absorbed.


@dataclass
class TrainingState:
    """Everything that an import writes.

    Attributes:
        buffers: The entries of the model's state dict that an engine does not manage.
        update_count: The steps that were not skipped.
        omits_frozen: Whether the model may have frozen parameters besides `parameters`.
        excludes_frozen: Whether it was saved with exclude_frozen_parameters.
        assumed_frozen: The parameters that the user has declared frozen.
        scheduler: The state dict of the learning rate scheduler.
        counters: Attributes of the engine that initialize() returns.
    """

    parameters: list[SourceParameter]
    buffers: dict[str, Any]
    groups: list[SourceGroup]
    step_count: int
    update_count: int
    omits_frozen: bool = False
    excludes_frozen: bool = False
    assumed_frozen: list[str] = field(default_factory=list)
    loss_scale: LossScale | None = None
    scheduler: dict[str, Any] | None = None
    counters: dict[str, int] = field(default_factory=dict)
    client_state: dict[str, Any] = field(default_factory=dict)


def check_adam(optimizer_state: Mapping[str, Any], path: Path) -> None:
    """Raises CheckpointError unless `optimizer_state` is a state dict of Adam or AdamW."""
    reason = None
    for group in optimizer_state["param_groups"]:
        # LAMB and RAdam have the same state as Adam, but other options.
        is_radam = "foreach" in group and "amsgrad" not in group
        if "betas" not in group or "max_coeff" in group or is_radam:
            reason = f"its groups have the options {sorted(group.keys() - {'params'})}"
    for state in optimizer_state["state"].values():
        if state and state.keys() - {"step"} != set(MOMENT_KEYS):
            reason = f"its state has the keys {sorted(state)}"
    if reason:
        raise create_optimizer_error(path, reason)


def create_optimizer_error(path: Path, reason: str) -> Exception:
    return _native.CheckpointError(
        f"'{path}' is not of Adam or AdamW without amsgrad, the only optimizers that can be "
        f"imported: {reason}. {WEIGHTS_ONLY_REMEDY}"
    )


def get_update_count(state: Mapping[str, Any], group: Mapping[str, Any]) -> int:
    """Returns the step count of a parameter. Some fused optimizers store it in the group."""
    return int(read_nested_tensors(state["step"] if "step" in state else group["step"]))
