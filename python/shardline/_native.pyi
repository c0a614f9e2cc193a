import enum
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

import torch

_Capsule: TypeAlias = Any

class Error(RuntimeError): ...
class ConfigError(Error, ValueError): ...
class UsageError(Error): ...
class SkippedStepsError(UsageError): ...
class IoError(Error, OSError): ...
class CheckpointError(IoError): ...
class CommError(Error): ...

class Hyperparameters:
    lr: float
    betas: list[float]
    eps: float
    weight_decay: float
    def __init__(
        self, lr: float, betas: Sequence[float], eps: float, weight_decay: float, /
    ) -> None: ...
    def validate(self, owner: str, /) -> None: ...

class TrainerValues:
    def __init__(
        self,
        *,
        micro_batch: int | None = None,
        accumulation: int | None = None,
        precision: str | None = None,
        max_grad_norm: float | None = None,
        lr: float | None = None,
        betas: Sequence[float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        warmup_steps: int | None = None,
        total_steps: int | None = None,
        binding: bool = True,
        replaces_optimizer: bool = False,
        replaces_scheduler: bool = False,
    ) -> None: ...

class Batch:
    total: int
    micro: int
    accumulation: int

class GroupRates(enum.Enum):
    FREE = 0
    REPLACED = 1
    MUST_MATCH = 2

class LoopSettings:
    origin: str
    group_rates: GroupRates
    casts_inputs: bool
    gathers_on_save: bool
    drops_last: bool
    notes: list[str]
    def batch(self, ranks: int, /) -> Batch: ...

class Config:
    given: list[str]
    given_optimizer_keys: list[str]
    keep_in_fp32_modules: list[str]
    warmup_steps: int
    total_steps: int
    deepspeed: LoopSettings | None
    precision: str
    max_grad_norm: float | None
    timeout: timedelta
    stage: int
    device: str
    overlaps_offload: bool
    bucket_size: int
    expert_parallel_size: int
    local_parameters: list[str]
    units: list[str]
    defaults: Hyperparameters
    decoupled_decay: bool
    @staticmethod
    def load(file: str | os.PathLike[str], trainer: TrainerValues | None = None) -> Config: ...
    @staticmethod
    def parse(text: str, origin: str, trainer: TrainerValues | None = None) -> Config: ...
    def apply_overrides(self, text: str, origin: str, /) -> Config: ...
    def to_yaml(self) -> str: ...
    def compute_lr_multiplier(self, update_count: int, /) -> float: ...

class ProcessGroup:
    def get_local_rank(self) -> int: ...

def get_world_size_from_environment() -> int: ...
def create_group_from_store(
    store: object, rank: int, world_size: int, config: Config, /
) -> ProcessGroup: ...
def create_group_from_environment(config: Config, /) -> ProcessGroup: ...
def create_single_rank_group() -> ProcessGroup: ...
def list_expert_parallel_groups(
    world_size: int, expert_parallel_size: int, /
) -> list[list[int]]: ...
def list_expert_data_parallel_groups(
    world_size: int, expert_parallel_size: int, /
) -> list[list[int]]: ...

class DType(enum.Enum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2

class Purpose(enum.Enum):
    FORWARD = 0
    BACKWARD = 1
    ACCESS = 2

class Spread(enum.Enum):
    SHARED = 0
    SPLIT = 1
    LOCAL = 2

class Parameter:
    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        unit: int,
        group: int | None,
        keeps_dtype: bool,
        spread: Spread,
    ) -> None: ...

class Model:
    def __init__(self, parameters: Sequence[Parameter], units: Sequence[str], /) -> None: ...

class StepReport:
    @property
    def grad_norm(self) -> float: ...
    @property
    def lr(self) -> float: ...
    @property
    def loss_scale(self) -> float: ...
    @property
    def skipped(self) -> bool: ...

def compute_footprint(
    model: Model,
    config: Config,
    world_size: int,
    shares_host_memory: bool,
    /,
    host_memory: str | None = None,
    gpu_memory: str | None = None,
) -> dict[str, int]: ...
def probe_drive(directory: _Path, /) -> dict[str, Any]: ...
def format_bytes(byte_count: int, /) -> str: ...

_Path: TypeAlias = str | os.PathLike[str]
_ProgressCallback: TypeAlias = Callable[[int, int], None]
_Attachment: TypeAlias = tuple[str, str, list[int], _Capsule, bool]

class SaveHandle:
    def wait(self) -> None: ...
    def done(self) -> bool: ...
    def has_unreported_error(self) -> bool: ...

class LoadReport:
    has_same_world_size: bool
    omits_frozen: bool
    step_count: int
    update_count: int
    backward_count: int
    parameters_with_gradient: list[int]

class ExportItem:
    def __init__(
        self,
        key: str,
        source: str,
        offset: int,
        shape: Sequence[int],
        file: str = "",
        is_computed: bool = False,
    ) -> None: ...

class ExportLayout:
    def __init__(
        self,
        adapter: bool,
        items: Sequence[ExportItem],
        files: dict[str, str],
        attached_files: dict[str, str] = ...,
    ) -> None: ...

def to_local_path(path: _Path, /) -> Path: ...
def is_data_file(path: str, /) -> bool: ...
def replace_file(path: _Path, write: Callable[[Path], object], /) -> None: ...
def find_safetensors_name(torch_name: str, /) -> str | None: ...
def export_checkpoint(
    checkpoint: _Path, directory: _Path, dtype: DType | None, on_progress: _ProgressCallback
) -> None: ...
def inspect_checkpoint(checkpoint: _Path, on_progress: _ProgressCallback, /) -> str: ...
def resolve_checkpoint_directory(directory: _Path, /) -> Path: ...
def describe_foreign_format(directory: _Path, /) -> str | None: ...

class ImportedParameter:
    def __init__(
        self, name: str, shape: Sequence[int], dtype: DType, update_count: int, values: DType, /
    ) -> None: ...

def build_checkpoint(
    directory: _Path,
    parameters: Sequence[ImportedParameter],
    step_count: int,
    update_count: int,
    loss_scale: tuple[float, int, int] | None,
    omits_frozen: bool,
    attachments: Sequence[_Attachment],
    layout: ExportLayout,
    read_chunk: Callable[[], _Capsule | None],
) -> None: ...

class GpuContext:
    def __init__(
        self,
        index: int,
        get_current_stream: Callable[[], int],
        release_cached_memory: Callable[[], None],
        /,
    ) -> None: ...

class Engine:
    def __init__(
        self, model: Model, config: Config, group: ProcessGroup, gpu: GpuContext | None
    ) -> None: ...
    def rank(self) -> int: ...
    def world_size(self) -> int: ...
    def initialize(self, unit: int, values: Sequence[_Capsule | int]) -> None: ...
    def initialize_parameter(self, parameter: int, values: _Capsule) -> None: ...
    def broadcast(self, name: str, data: _Capsule) -> None: ...
    def all_reduce_max(self, label: str, values: Sequence[int], /) -> list[int]: ...
    def acquire(self, unit: int, purpose: Purpose, /) -> None: ...
    def release(self, unit: int, /) -> None: ...
    def end_unit_backward(self, unit: int) -> None: ...
    def get_local_metadata(self, parameter: int, /) -> tuple[DType, list[int]]: ...
    def get_expert_parallel_rank(self) -> int: ...
    def get_expert_parallel_size(self) -> int: ...
    def get_expert_data_parallel_rank(self) -> int: ...
    def gather_experts(self, parameter: int, full_tensor: _Capsule) -> None: ...
    def scatter_experts(self, parameter: int, full_tensor: _Capsule) -> None: ...
    def exchange_counts(self, label: str, counts: Sequence[int], /) -> list[int]: ...
    def exchange(
        self, label: str, sent: Sequence[_Capsule], received: Sequence[_Capsule]
    ) -> None: ...
    def register_comm_hook(
        self, start_callback: Callable[..., Any], overlaps_backward: bool, /
    ) -> None: ...
    def get_weights(self, parameters: Sequence[int], /) -> list[torch.Tensor]: ...
    def broadcast_weights(self, unit: int, /) -> None: ...
    def mark_written(self, parameters: Sequence[int], /) -> None: ...
    def verify_replicas(self) -> None: ...
    def uses_loss_scaling(self) -> bool: ...
    def loss_scale(self) -> float: ...
    def set_sync(self, sync: bool, /) -> None: ...
    def add_gradient(self, parameter: int, gradient: _Capsule) -> None: ...
    def end_backward(self) -> None: ...
    def abort_backward(self) -> None: ...
    def discard_gradients(self) -> None: ...
    def average_gradient(self, parameter: int, gradient: _Capsule) -> None: ...
    def step(self, groups: Sequence[Hyperparameters], /) -> StepReport: ...
    def full_grad(self, parameter: int, out: _Capsule) -> None: ...
    def full_state(
        self, parameter: int, master: _Capsule, exp_avg: _Capsule, exp_avg_sq: _Capsule
    ) -> int: ...
    def save(
        self,
        directory: _Path,
        attachments: Sequence[_Attachment],
        layout: ExportLayout | None,
        on_progress: _ProgressCallback,
        blocking: bool,
        retained_frozen: set[str] | None,
    ) -> SaveHandle: ...
    def export(
        self,
        directory: _Path,
        dtype: DType | None,
        attachments: Sequence[_Attachment],
        layout: ExportLayout | None,
        on_progress: _ProgressCallback,
    ) -> None: ...
    def load(
        self,
        directory: _Path,
        accept_state: Callable[[dict[str, bytearray], LoadReport], object],
        on_progress: _ProgressCallback,
        weights_only: bool,
        /,
    ) -> None: ...
    def compute_frozen_checksums(self) -> list[int]: ...
    def get_backward_count(self) -> int: ...
    def propagate_error(self, label: str, local_error: str | None) -> None: ...
    def set_device_memory(self, budget: str, /) -> None: ...
    def synchronize(self) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def close(self) -> None: ...
