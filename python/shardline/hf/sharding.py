"""Opens engines for a Trainer's models, and adopts those that are already open."""

import os
import weakref
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from shardline import _native
from shardline._config import ConfigSource, apply_overrides
from shardline._core.engine import Engine
from shardline._core.lr_scheduler import remove_schedule
from shardline._core.registry import get_engine
from shardline.hf import pretrained, settings
from shardline.hf.transformers_private import enable_synced_generation
from shardline.hf.validation import check_arguments

# For each engine that was opened for a Trainer, the config before its schedule was removed.
config_sources: "weakref.WeakKeyDictionary[Engine, ConfigSource]" = weakref.WeakKeyDictionary()


def from_pretrained(
    name: str | os.PathLike[str], config: ConfigSource, args: Any, **options: Any
) -> tuple[Any, Engine]:
    """shardline.from_pretrained, with the settings and groups that a Trainer derives from `args`.

    Returns:
        The model and its engine, for `Trainer(model, args, shardline=engine)`.
    """
    check_arguments(args)
    resolved = settings.resolve_config(config, args)
    adam_values = settings.get_adam_arguments(settings.merge_arguments(resolved, args))

    def create_groups(model: nn.Module) -> list[dict[str, Any]]:
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        decayed = trainable if settings.decays_all(resolved) else _get_decayed_names(model)
        return [
            {"params": [p for name, p in trainable.items() if name in decayed]},
            {"params": [p for n, p in trainable.items() if n not in decayed], "weight_decay": 0.0},
        ]

    options.setdefault("param_groups", create_groups)
    transformers.set_seed(args.seed)  # For a new head, or adapters.
    engine_config = apply_overrides(remove_schedule(resolved), {"optimizer": adam_values})
    model, engine = pretrained.from_pretrained(name, engine_config, **options)
    config_sources[engine] = config
    return model, engine


def find_engine(model: nn.Module) -> Engine | None:
    return next(filter(None, map(get_engine, model.parameters())), None)


def open_training_engine(
    model: nn.Module, config: _native.Config, optimizer: torch.optim.Optimizer
) -> Engine:
    """The engine's config records Adam's values, so that a later Trainer is checked too."""
    first_group = optimizer.param_groups[0]
    unset = {
        key: first_group.get(f"initial_{key}", first_group[key])
        for key in settings.ADAM_KEYS
        if key in first_group and key not in config.given_optimizer_keys
    }
    config = apply_overrides(remove_schedule(config), {"optimizer": unset})
    return Engine(model, config, optimizer=optimizer)


def open_frozen_engine(model: nn.Module, config: _native.Config) -> Engine:
    """An engine that shards, casts and offloads the weights, and has no optimizer state."""
    unused = dict.fromkeys(("loss_scale", "reducer", "graphs", "trace"))
    config = apply_overrides(remove_schedule(config), unused)
    return Engine(model, config, param_groups=[{"params": []}])


def adopt_engine(engine: Engine, model: nn.Module, args: Any, *, trains: bool) -> None:
    """Applies `args`, merged with the config, to the groups of a passed engine, or raises."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and get_engine(parameter) is not engine:
            raise _native.UsageError(
                f"The engine that was passed as shardline= does not hold '{name}'. Pass the model "
                "that it was made for; add adapters before sharding, with prepare=."
            )
    if not trains:
        return
    if not any(group["params"] for group in engine.optimizer.param_groups):
        raise _native.UsageError(
            "The engine that was passed as shardline= has no parameter to train. Call "
            "close(gather=True) on it, and pass a config."
        )
    check_clipping(engine, args)
    if args.mixed_precision == "fp16" and not engine.uses_loss_scaling:
        raise _native.ConfigError(
            "fp16=True needs a loss scale, and the engine has none. Set precision to fp16 in "
            "its config."
        )
    values = settings.get_adam_arguments(args)
    if values != settings.get_adam_arguments(settings.merge_arguments(engine.config, args)):
        raise _native.ConfigError(
            "The engine was loaded with other settings of the optimizer. Pass the same "
            "TrainingArguments to shardline.hf.from_pretrained and to the Trainer."
        )
    configured = settings.get_configured_adam_values(engine.config)
    _fill_groups(engine, model, {k: v for k, v in values.items() if k not in configured})


def check_clipping(engine: Engine, args: Any) -> None:
    if (engine.config.max_grad_norm or 0) != max(args.max_grad_norm, 0):
        raise _native.ConfigError(
            f"max_grad_norm is {args.max_grad_norm}, but the engine is open already, with "
            f"{engine.config.max_grad_norm or 'no clipping'}. Set it before the model is sharded: "
            "in the config, or through shardline.hf.from_pretrained(name, config, args)."
        )


def synchronize_generation(engine: Engine, model: nn.Module) -> None:
    """If a forward pass is collective, a rank that has finished generating must keep running it."""
    if engine.world_size > 1 and (engine.config.stage == 3 or engine.expert_size > 1):
        for module in model.modules():
            if module is model or isinstance(module, transformers.PreTrainedModel):
                engine.register_close_hook(enable_synced_generation(module))


def _fill_groups(engine: Engine, model: nn.Module, values: dict[str, Any]) -> None:
    """Sets `values` in the groups that still have the config's defaults."""
    decayed = _get_decayed_names(model)
    exempt_ids = {
        id(p) for n, p in model.named_parameters() if n not in decayed and p.requires_grad
    }
    defaults = settings.get_adam_defaults(engine.config)
    groups = engine.optimizer.param_groups
    unset = [(group, key) for group in groups for key in values if group[key] == defaults[key]]
    for group, key in unset:
        if key == "weight_decay" and values[key] and exempt_ids & set(map(id, group["params"])):
            raise _native.ConfigError(
                "weight_decay exempts biases and norms, but the engine has no group for them. "
                "Load the model with shardline.hf.from_pretrained(name, config, args)."
            )
    for group, key in unset:
        group[key] = values[key]
    engine.config = apply_overrides(engine.config, {"optimizer": values})


def _get_decayed_names(model: nn.Module) -> Collection[str]:
    trainer = transformers.Trainer.__new__(transformers.Trainer)  # The method reads no state.
    return set(trainer.get_decay_parameter_names(model))
