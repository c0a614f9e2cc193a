"""A ZeRO-style sharded optimizer engine with CPU and NVMe offload."""

import importlib
from typing import TYPE_CHECKING, Any

from shardline._config import load_config
from shardline._deepspeed.unsupported import format_missing_attribute
from shardline._native import (
    CheckpointError,
    CommError,
    ConfigError,
    Error,
    IoError,
    SaveHandle,
    StepReport,
    TrainerValues,
    UsageError,
)

if TYPE_CHECKING:
    from shardline import comm, zero
    from shardline import hf as hf
    from shardline._core.engine import Engine
    from shardline._deepspeed.engine import DeepSpeedEngine
    from shardline._deepspeed.initialize import add_config_arguments, initialize
    from shardline._distributed.grad_bucket import GradBucket
    from shardline.comm import init_distributed
    from shardline.hf.pretrained import from_pretrained

__all__ = [
    "CheckpointError",
    "CommError",
    "ConfigError",
    "DeepSpeedEngine",
    "Engine",
    "Error",
    "GradBucket",
    "IoError",
    "SaveHandle",
    "StepReport",
    "TrainerValues",
    "UsageError",
    "add_config_arguments",
    "comm",
    "from_pretrained",
    "init_distributed",
    "initialize",
    "load_config",
    "zero",
]

# These import torch, which takes seconds and starts threads, so they wait for their first use.
_LAZY = {
    "Engine": "shardline._core.engine",
    "GradBucket": "shardline._distributed.grad_bucket",
    "from_pretrained": "shardline.hf.pretrained",
    "DeepSpeedEngine": "shardline._deepspeed.engine",
    "add_config_arguments": "shardline._deepspeed.initialize",
    "init_distributed": "shardline.comm",
    "initialize": "shardline._deepspeed.initialize",
}
_LAZY_MODULES = ("comm", "hf", "zero")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"shardline.{name}")
    if name not in _LAZY:
        raise AttributeError(format_missing_attribute("module 'shardline'", name))
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
