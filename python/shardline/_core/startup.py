"""The steps of creating an Engine that precede any change to the model."""

import torch
from torch import nn

from shardline import _native
from shardline._config import apply_overrides
from shardline._core import registry
from shardline._core.device import create_native_gpu, select_device
from shardline._core.optimizer import ParamGroups, get_optimizer_type
from shardline._core.param_groups import apply_schedule_peak, read_hyperparameters
from shardline._distributed.rendezvous import connect
from shardline._parameters.layout import Layout


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise _native.UsageError(
            f"The model must be a torch.nn.Module, not {type(model).__name__}."
        )
    for name, parameter in model.named_parameters():
        if registry.is_managed(parameter):
            raise _native.UsageError(
                f"'{name}' belongs to another engine. Call close(gather=True) on that one first."
            )


def prepare_optimizer(
    model: nn.Module,
    config: _native.Config,
    groups: ParamGroups | None,
    optimizer: torch.optim.Optimizer | None,
) -> tuple[torch.optim.Optimizer, _native.Config]:
    """Returns an optimizer that holds the valid parameter groups, and the config for its type."""
    if optimizer is None:
        values = config.defaults
        defaults = {
            "lr": values.lr,
            "betas": tuple(values.betas),
            "eps": values.eps,
            "weight_decay": values.weight_decay,
        }
        groups = [{"params": list(model.parameters())}] if groups is None else groups
        optimizer = torch.optim.Optimizer(groups, defaults)
    elif groups is not None:
        raise _native.UsageError("Engine got both param_groups and optimizer. Pass only one.")
    elif ((optimizer_type := get_optimizer_type(optimizer)) == "adamw") != config.decoupled_decay:
        config = apply_overrides(config, {"optimizer": {"type": optimizer_type}})
    read_hyperparameters(optimizer.param_groups, decouples_decay=config.decoupled_decay)
    apply_schedule_peak(optimizer.param_groups, config)
    return optimizer, config


def create_native_engine(
    layout: Layout, config: _native.Config
) -> tuple[_native.Engine, torch.device]:
    process_group = connect(config)
    try:
        device = select_device(layout.model, config.device, process_group.get_local_rank())
        gpu = create_native_gpu(device)
        return _native.Engine(layout.to_native_model(), config, process_group, gpu), device
    finally:
        # A traceback would keep the connections open, and the other ranks waiting.
        del process_group
