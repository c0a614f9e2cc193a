"""Merges a config with TrainingArguments.

The config decides each value that it sets, and the arguments supply the others. An argument that
was changed from its default and conflicts with the config is an error.
"""

import copy
import dataclasses
import sys
from typing import Any

import torch

from shardline import _native
from shardline._config import ConfigSource, apply_overrides, load_config
from shardline._core.lr_scheduler import has_schedule
from shardline._core.optimizer import get_optimizer_type

_ADAM_ARGUMENTS = {
    "lr": ["learning_rate"],
    "betas": ["adam_beta1", "adam_beta2"],
    "eps": ["adam_epsilon"],
    "weight_decay": ["weight_decay"],
}
ADAM_KEYS = tuple(_ADAM_ARGUMENTS)
_SCHEDULE_ARGUMENTS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_UNKNOWN_STEP_COUNT = 2**31 - 1


def resolve_config(
    source: ConfigSource, args: Any, total_steps: int | None = None
) -> _native.Config:
    """The result's schedule is final only with `total_steps`; all else is the same without."""
    config = _load_with_arguments(source, args, total_steps)
    check_consistency(config, args)
    overrides: dict[str, Any] = {"device": args.device.type}
    if config.deepspeed:
        return apply_overrides(config, overrides)
    if "max_grad_norm" not in config.given and args.max_grad_norm > 0:
        overrides["max_grad_norm"] = args.max_grad_norm
    if args.mixed_precision != "no" and config.precision == "auto":
        overrides["precision"] = args.mixed_precision
    if args.mixed_precision == "fp16" and "loss_scale" not in config.given:
        overrides["loss_scale"] = {"type": "dynamic"}  # Autocast needs it over fp32 weights too.
    return apply_overrides(config, overrides)


def check_consistency(config: _native.Config, args: Any, *, is_engine_open: bool = False) -> None:
    """Raises if `args` conflict with `config`, which may be that of an open engine."""
    for name, (key, value) in _get_configured_arguments(config).items():
        if _is_changed(args, name) and getattr(args, name) != value:
            remedy = 'write "auto" there' if config.deepspeed else "set it in one place"
            if is_engine_open:
                remedy = "call close(gather=True) on the engine, and pass a config"
            raise _native.ConfigError(
                f"TrainingArguments has {name}={getattr(args, name)}, but the "
                f"{'engine' if is_engine_open else 'config'}'s {key} makes it {value}. "
                f"Make them equal, or {remedy}."
            )
    if has_schedule(config):
        for name in _SCHEDULE_ARGUMENTS:
            fills_auto = name == "warmup_steps" and config.deepspeed
            if _is_changed(args, name) and not fills_auto:
                raise _native.ConfigError(
                    f"TrainingArguments sets {name}, and the config has a schedule. Keep one."
                )
    if {config.precision, args.mixed_precision} == {"bf16", "fp16"}:
        raise _native.ConfigError(
            f"TrainingArguments has {args.mixed_precision}=True, but the config's precision is "
            f"{config.precision}. Make them equal."
        )
    if config.device not in ("auto", args.device.type):
        raise _native.ConfigError(
            f"The config's device is {config.device}, but the Trainer puts its batches on "
            f"{args.device}. Remove the key, and choose with use_cpu."
        )
    if config.deepspeed:
        _check_batches(config.deepspeed, args)


def merge_arguments(config: _native.Config, args: Any) -> Any:
    """A copy of `args` with the values that `config` sets."""
    merged = copy.copy(args)
    for name, (_, value) in _get_configured_arguments(config).items():
        setattr(merged, name, value)
    return merged


def get_adam_arguments(args: Any) -> dict[str, Any]:
    """The arguments, under the keys of a parameter group."""
    return {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }


def get_adam_defaults(config: _native.Config) -> dict[str, Any]:
    values = config.defaults
    return dict(
        zip(
            ADAM_KEYS,
            (values.lr, tuple(values.betas), values.eps, values.weight_decay),
            strict=True,
        )
    )


def get_configured_adam_values(config: _native.Config) -> dict[str, Any]:
    """Those that the config decides. A DeepSpeed config has been filled in from the arguments."""
    return get_adam_defaults(config) if config.deepspeed else _get_given_adam_values(config)


def decays_all(config: _native.Config) -> bool:
    """With an optimizer block, DeepSpeed does not exempt biases and norms."""
    return config.deepspeed is not None and "optimizer" in config.given


def print_overridden_arguments(config: _native.Config, args: Any) -> None:
    """An argument that was given its default value looks unset, so list the overridden ones."""
    notes = [
        f"{n}={v}"
        for n, (_, v) in _get_configured_arguments(config).items()
        if getattr(args, n) != v
    ]
    if has_schedule(config):
        notes.append("the schedule")
    if decays_all(config) and config.defaults.weight_decay:
        notes.append("weight decay on biases and norms too")
    if notes and args.process_index == 0:
        print(f"shardline: the config sets {', '.join(notes)}", file=sys.stderr)


def adapt_default_optimizer(optimizer: Any, config: _native.Config) -> Any:
    """Gives the AdamW that the Trainer has created the config's type and rule for weight decay."""
    for group in optimizer.param_groups if decays_all(config) else ():
        group["weight_decay"] = config.defaults.weight_decay
    if config.decoupled_decay:
        return optimizer
    keys = ("params", *ADAM_KEYS)
    return torch.optim.Adam([{key: group[key] for key in keys} for group in optimizer.param_groups])


def check_optimizer(optimizer: torch.optim.Optimizer, config: _native.Config) -> None:
    """Groups may differ from the config's optimizer, but some group must use each of its values."""
    is_decoupled = get_optimizer_type(optimizer) == "adamw"
    unused = [
        key
        for key, value in _get_given_adam_values(config).items()
        if all(group.get(f"initial_{key}", group[key]) != value for group in optimizer.param_groups)
    ]
    if config.given_optimizer_keys and is_decoupled != config.decoupled_decay:
        unused.append("type")
    if unused:
        raise _native.ConfigError(
            f"The Trainer's optimizer and the config's differ in {' and '.join(unused)}. Make "
            "them equal, or keep one."
        )


def _get_given_adam_values(config: _native.Config) -> dict[str, Any]:
    defaults = get_adam_defaults(config)
    return {key: defaults[key] for key in ADAM_KEYS if key in config.given_optimizer_keys}


def _get_configured_arguments(config: _native.Config) -> dict[str, tuple[str, float]]:
    """For each argument that the config sets, the config's key and value."""
    configured: dict[str, tuple[str, float]] = {}
    for key, value in get_configured_adam_values(config).items():
        values = value if key == "betas" else [value]
        for name, item in zip(_ADAM_ARGUMENTS[key], values, strict=True):
            configured[name] = "optimizer", item
    if "max_grad_norm" in config.given or config.deepspeed:
        key = "gradient_clipping" if config.deepspeed else "max_grad_norm"
        configured["max_grad_norm"] = key, config.max_grad_norm or 0
    return configured


def _is_changed(args: Any, name: str) -> bool:
    """Subclasses, such as TRL's, have defaults of their own."""
    default = next(field.default for field in dataclasses.fields(args) if field.name == name)
    value = getattr(args, name)
    return bool(value != default and (value or default))


def _load_with_arguments(
    source: ConfigSource, args: Any, total_steps: int | None
) -> _native.Config:
    values = {
        **get_adam_arguments(args),
        "micro_batch": args.per_device_train_batch_size,
        "accumulation": args.gradient_accumulation_steps,
        "precision": "fp32" if args.mixed_precision == "no" else args.mixed_precision,
        "max_grad_norm": max(args.max_grad_norm, 0),
    }

    def load(warmup: int, total: int, *, binding: bool = True) -> _native.Config:
        steps: dict[str, Any] = {"warmup_steps": warmup, "total_steps": total}
        return load_config(source, _native.TrainerValues(**values, **steps, binding=binding))

    if total_steps is not None:
        return load(args.get_warmup_steps(total_steps), total_steps)
    # Until the run's length is known, the file's own counts replace the Trainer's.
    unbound = load(0, _UNKNOWN_STEP_COUNT, binding=False)
    return load(unbound.warmup_steps, unbound.total_steps or _UNKNOWN_STEP_COUNT)


def _check_batches(loop: _native.LoopSettings, args: Any) -> None:
    batch = loop.batch(args.world_size)
    from_arguments = args.per_device_train_batch_size, args.gradient_accumulation_steps
    if (batch.micro, batch.accumulation) != from_arguments:
        raise _native.ConfigError(
            f"The config asks for {batch.accumulation} micro-batches of {batch.micro}. Set "
            "gradient_accumulation_steps and per_device_train_batch_size to match."
        )
    if loop.drops_last and not args.dataloader_drop_last:
        raise _native.ConfigError(
            "The config sets dataloader_drop_last, but the Trainer makes the loader. Set it in "
            "TrainingArguments too."
        )
