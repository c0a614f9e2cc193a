"""DeepSpeed's entry point: turns its arguments into an Engine."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from shardline import _native
from shardline._config import ConfigSource, load_config
from shardline._core.engine import Engine
from shardline._core.lr_scheduler import create_scheduler, has_schedule, remove_schedule
from shardline._core.optimizer import EngineOptimizer, ParamGroups, get_optimizer_type
from shardline._deepspeed.engine import DeepSpeedEngine
from shardline.comm import init_distributed


def initialize(
    args: object = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None = None,
    model_parameters: ParamGroups | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: object = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, EngineOptimizer | None, DataLoader[Any] | None, Any]:
    """Returns the engine, the optimizer, the loader and the scheduler, as deepspeed.initialize.

    An optimizer or a scheduler that is passed in replaces the config's. Either may be a callable
    that creates it. The returned optimizer is the one that was passed in, and steps the engine.
    """
    if not isinstance(model, nn.Module):
        raise _native.UsageError(
            f"initialize needs model=, a torch.nn.Module, not {type(model).__name__}."
        )
    if mpu is not None or mesh_param is not None:
        raise _native.UsageError(
            "mpu and mesh_param ask for tensor, pipeline or sequence parallelism, which Shardline "
            "does not support. Omit them."
        )
    source = _select_config(args, config, config_params)
    parameters: Any = list(model.parameters() if model_parameters is None else model_parameters)
    client_optimizer = optimizer(parameters) if callable(optimizer) else optimizer
    resolved = _load_for_optimizer(source, client_optimizer, has_scheduler=lr_scheduler is not None)
    trains = (
        client_optimizer is not None or resolved.deepspeed is None or "optimizer" in resolved.given
    )
    _check_scheduler(lr_scheduler, client_optimizer, resolved, trains=trains)

    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    batch = resolved.deepspeed.batch(dist.get_world_size()) if resolved.deepspeed else None
    loader = None
    if training_data is not None:
        loader = _create_loader(training_data, resolved, collate_fn)

    groups = None if client_optimizer else parameters if trains else [{"params": []}]
    core = Engine(model, remove_schedule(resolved), param_groups=groups, optimizer=client_optimizer)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(core.optimizer)
    elif trains and lr_scheduler is None:
        lr_scheduler = create_scheduler(core.optimizer, resolved, core.config)
    engine = DeepSpeedEngine(model, core, resolved, batch, lr_scheduler, trains=trains)
    engine.training_dataloader = loader
    return engine, engine.optimizer, loader, lr_scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds --deepspeed, and --deepspeed_config, which initialize() reads from its `args`."""
    group = parser.add_argument_group("Shardline")
    group.add_argument("--deepspeed", action="store_true", help="a switch for the script's own use")
    group.add_argument("--deepspeed_config", help="a DeepSpeed or native config file")
    return parser


def _select_config(args: object, *passed: ConfigSource | None) -> ConfigSource:
    sources = [s for s in (*passed, getattr(args, "deepspeed_config", None)) if s is not None]
    if len(sources) != 1:
        raise _native.UsageError(
            f"initialize got {len(sources)} configs. Give one: as config=, as config_params= or "
            "as args.deepspeed_config."
        )
    return sources[0]


def _load_for_optimizer(
    source: ConfigSource, optimizer: torch.optim.Optimizer | None, *, has_scheduler: bool
) -> _native.Config:
    if optimizer is not None:
        get_optimizer_type(optimizer)  # Rejects it before its groups are read.
    trainer = _native.TrainerValues(
        lr=float(optimizer.param_groups[0]["lr"]) if optimizer else None,
        binding=False,
        replaces_optimizer=optimizer is not None,
        replaces_scheduler=has_scheduler,
    )
    return load_config(source, trainer)


def _check_scheduler(
    scheduler: Any,
    client_optimizer: torch.optim.Optimizer | None,
    config: _native.Config,
    *,
    trains: bool,
) -> None:
    if scheduler is None:
        return
    if has_schedule(config):
        raise _native.UsageError(
            "There is an lr_scheduler, and a schedule in the config. Keep one."
        )
    if not trains or not (
        callable(scheduler) or getattr(scheduler, "optimizer", client_optimizer) is client_optimizer
    ):
        raise _native.UsageError(
            "lr_scheduler does not drive the optimizer in use. Pass its optimizer too, or pass a "
            "callable that makes the scheduler for the config's optimizer."
        )


def _create_loader(
    data: Dataset[Any], config: _native.Config, collate: Callable[[Any], Any] | None
) -> DataLoader[Any]:
    if config.deepspeed is None:
        raise _native.UsageError(
            "training_data needs a batch size, and a native config has none. Make the DataLoader "
            "yourself, or use a DeepSpeed config."
        )
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        raise _native.UsageError(
            "training_data must have a length and indices, to be split among the ranks. For a "
            "stream, make the DataLoader yourself."
        )
    return DataLoader(
        data,
        batch_size=config.deepspeed.batch(dist.get_world_size()).micro,
        sampler=DistributedSampler(data),
        collate_fn=collate,
        drop_last=config.deepspeed.drops_last,
        pin_memory=torch.cuda.is_available(),
    )
