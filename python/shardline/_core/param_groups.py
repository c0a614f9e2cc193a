"""Reads the hyperparameters of parameter groups."""

from typing import Any

from shardline import _native


def apply_schedule_peak(groups: list[dict[str, Any]], config: _native.Config) -> None:
    """DeepSpeed's schedules have absolute learning rates, whereas ours multiply a group's."""
    rule = config.deepspeed.group_rates if config.deepspeed else _native.GroupRates.FREE
    peak_lr = config.defaults.lr
    for index, group in enumerate(groups):
        if rule == _native.GroupRates.REPLACED:
            group["lr"] = peak_lr
        elif rule == _native.GroupRates.MUST_MATCH and group["lr"] != peak_lr:
            raise _native.ConfigError(
                f"parameter group {index} has lr={group['lr']}, but Shardline does not support a "
                f"common warmup_min_lr for groups that do not peak at {peak_lr}. Set warmup_min_lr "
                "to 0, or set warmup_max_lr."
            )


def read_hyperparameters(
    groups: list[dict[str, Any]], *, decouples_decay: bool
) -> list[_native.Hyperparameters]:
    # The options of torch's Adam that change the arithmetic, with the values that are implemented.
    fixed_options = {
        "amsgrad": False,
        "maximize": False,
        "differentiable": False,
        "decoupled_weight_decay": decouples_decay,
    }
    return [_read_group(f"parameter group {i}", g, fixed_options) for i, g in enumerate(groups)]


def _read_group(
    name: str, group: dict[str, Any], fixed_options: dict[str, bool]
) -> _native.Hyperparameters:
    for key, value in fixed_options.items():
        if group.get(key, value) != value:
            raise _native.ConfigError(
                f"{name} sets {key}={group[key]!r}, which this optimizer does not support. "
                "Remove it."
            )
    try:
        beta1, beta2 = map(float, group["betas"])
        lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    except (TypeError, ValueError) as error:
        raise _native.ConfigError(
            f"{name}: lr, eps and weight_decay must be numbers, and betas a pair: {error}"
        ) from error
    values = _native.Hyperparameters(lr, (beta1, beta2), eps, decay)
    values.validate(name)
    return values
