"""Decides who applies a config's schedule, and stores schedulers in checkpoints.

An engine applies the schedule in its own config. A loop that reads the learning rate from the
parameter groups opens the engine with remove_schedule(config), and steps create_scheduler(...).
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from shardline import _native
from shardline._checkpoint.group_state import set_group_value
from shardline._config import apply_overrides

# The entries of a torch scheduler's state dict that have one value for each parameter group.
_GROUP_KEYS = ("base_lrs", "_last_lr", "lr_lambdas")


class ConfigScheduler(LRScheduler):
    """Writes the scheduled learning rates into the groups. Checkpoints store the class's name."""

    def __init__(self, optimizer: torch.optim.Optimizer, config: _native.Config) -> None:
        self._config = config
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        multiplier = self._config.compute_lr_multiplier(self.last_epoch)
        return [lr * multiplier for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        set_learning_rates(self.optimizer, self._last_lr)


def has_schedule(config: _native.Config) -> bool:
    return "schedule" in config.given


def remove_schedule(config: _native.Config) -> _native.Config:
    return apply_overrides(config, {"schedule": None})


def create_scheduler(
    optimizer: torch.optim.Optimizer, config: _native.Config, engine_config: _native.Config | None
) -> LRScheduler | None:
    """A scheduler with which the schedule of `config` is applied exactly once. None without one.

    `engine_config` is that of the engine, if it is open.
    """
    if engine_config is not None and has_schedule(engine_config):
        return LambdaLR(optimizer, lambda _step: 1)
    return ConfigScheduler(optimizer, config) if has_schedule(config) else None


def serialize_scheduler(scheduler: Any) -> dict[str, Any]:
    return {"kind": type(scheduler).__name__, "state": scheduler.state_dict()}


def find_saved_scheduler(extra: object) -> dict[str, Any] | None:
    """The result of serialize_scheduler() in the `extra` of a checkpoint, if there is one."""
    saved = extra.get("scheduler") if isinstance(extra, dict) else None
    return saved if isinstance(saved, dict) and saved.keys() == {"kind", "state"} else None


def has_config_scheduler(extra: object) -> bool:
    """Whether a checkpoint's rates include the multiplier of its config's schedule."""
    saved = find_saved_scheduler(extra)
    return saved is not None and saved["kind"] == ConfigScheduler.__name__


def set_learning_rates(optimizer: torch.optim.Optimizer, rates: Iterable[Any]) -> None:
    for group, lr in zip(optimizer.param_groups, rates, strict=True):
        set_group_value(group, "lr", lr)


def resume_scheduler(
    scheduler: Any,
    saved: dict[str, Any] | None,
    update_count: int,
    previous_rates: list[float] | None = None,
) -> None:
    """Follows a load.

    Args:
        scheduler: This run's.
        saved: The result of find_saved_scheduler().
        update_count: The checkpoint's, at which a ConfigScheduler resumes if `saved` is None.
        previous_rates: The groups' rates before the load, if the checkpoint has base rates.

    Raises:
        CheckpointError: `saved` is of another class of scheduler.
    """
    if saved is None:
        if not isinstance(scheduler, ConfigScheduler):
            return
        for index, group in enumerate(scheduler.optimizer.param_groups):
            if previous_rates and float(group["lr"]) != previous_rates[index]:
                scheduler.base_lrs[index] = group["initial_lr"] = float(group["lr"])
        saved = {"kind": ConfigScheduler.__name__, "state": {"last_epoch": update_count}}
    if saved["kind"] is None:  # An imported state dict has no class name.
        _restore_imported_state(scheduler, saved["state"])
        return
    if saved["kind"] != type(scheduler).__name__:
        raise _native.CheckpointError(
            f"The checkpoint's scheduler is a {saved['kind']}, and this run's a "
            f"{type(scheduler).__name__}, which cannot resume from its state. Resume with the same "
            "kind; a ConfigScheduler is a schedule in the config."
        )
    scheduler.load_state_dict(saved["state"])


def _restore_imported_state(scheduler: Any, saved_state: dict[str, Any]) -> None:
    state = scheduler.state_dict()
    saved_keys, keys = _list_public_keys(saved_state), _list_public_keys(state)
    if saved_keys != keys:
        raise _native.CheckpointError(
            f"The imported scheduler has the state {saved_keys}, and this run's "
            f"{type(scheduler).__name__} has {keys}. Resume with the source run's scheduler."
        )
    saved_count, count = len(saved_state.get("base_lrs", ())), len(state.get("base_lrs", ()))
    if saved_count == 1:  # DeepSpeed's optimizer has one group where the Trainer's has two.
        saved_state = {
            key: value * count if isinstance(value, list) and key in _GROUP_KEYS else value
            for key, value in saved_state.items()
        }
    elif saved_count != count:
        raise _native.CheckpointError(
            f"The imported scheduler has {saved_count} parameter groups, and this run has {count}. "
            "Resume with the source run's groups."
        )
    scheduler.load_state_dict(saved_state)
    for index, lr in enumerate(saved_state.get("_last_lr", ())):
        set_group_value(scheduler.optimizer.param_groups[index], "lr", lr)


def _list_public_keys(state: dict[str, Any]) -> list[str]:
    """Omits the keys that depend on the version of torch."""
    return sorted(key for key in state if not key.startswith("_") and key != "verbose")
