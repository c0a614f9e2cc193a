"""The counters, scheduler and client state of a DeepSpeedEngine, in a checkpoint's `extra`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from shardline import _native
from shardline._core.lr_scheduler import (
    find_saved_scheduler,
    resume_scheduler,
    serialize_scheduler,
    set_learning_rates,
)
from shardline._deepspeed.accumulation import AccumulationWindow

if TYPE_CHECKING:
    from shardline._deepspeed.engine import DeepSpeedEngine

_COUNTERS = ("micro_steps", "global_steps", "global_samples", "skipped_steps")


def create_extra(
    engine: "DeepSpeedEngine", window: AccumulationWindow, client_state: Mapping[str, Any] | None
) -> dict[str, Any]:
    return {
        "counters": {name: getattr(engine, name) for name in _COUNTERS},
        "scheduler": engine.lr_scheduler and serialize_scheduler(engine.lr_scheduler),
        "client_state": dict(client_state or {}),
        "window": window.state_dict(engine.micro_steps),
    }


def load_engine(
    engine: "DeepSpeedEngine",
    window: AccumulationWindow,
    directory: Path,
    *,
    loads_counters: bool,
    loads_optimizer: bool,
    loads_scheduler: bool,
) -> Any:
    """Loads a checkpoint of save_checkpoint(), or of Engine.save().

    Returns:
        The client state of the former, or the `extra` of the latter.
    """
    optimizer, scheduler = engine.core.optimizer, engine.lr_scheduler
    previous_rates = [float(lr) for lr in engine.get_lr()]
    extra = engine.core.load(directory, weights_only=not loads_optimizer)
    report = cast(_native.LoadReport, engine.core.last_load_report)
    has_counters = isinstance(extra, dict) and {"counters", "client_state"} <= extra.keys()

    if loads_counters:
        counters = extra["counters"] if has_counters else _derive_counters(engine, report)
        for name, value in counters.items():
            setattr(engine, name, value)
    window.resume(
        extra.get("window") if has_counters else None, engine.micro_steps, report.backward_count
    )

    if not loads_scheduler:
        set_learning_rates(optimizer, previous_rates)
    elif scheduler:
        saved = find_saved_scheduler(extra)
        resume_scheduler(
            scheduler, saved, report.update_count, None if has_counters else previous_rates
        )
        if not loads_optimizer and hasattr(scheduler, "get_last_lr"):
            set_learning_rates(optimizer, scheduler.get_last_lr())
    return extra["client_state"] if has_counters else extra


def _derive_counters(engine: "DeepSpeedEngine", report: _native.LoadReport) -> dict[str, int]:
    batch_size = engine.train_batch_size() if engine.core.config.deepspeed else 0
    return {
        "micro_steps": report.step_count * engine.gradient_accumulation_steps()
        + report.backward_count,
        "global_steps": report.step_count,
        "global_samples": report.step_count * batch_size,
        "skipped_steps": report.step_count - report.update_count,
    }
