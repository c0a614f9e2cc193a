"""The Trainer's Accelerator, with engines in place of DDP and the gradient scaler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import accelerate
import torch
from torch import nn

from shardline import _native
from shardline._core.engine import Engine

_16_BIT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """The Trainer names the class that it builds, so `convert` changes the class afterwards."""

    engine: Engine | None
    _shard_model: Callable[[nn.Module, bool], None]
    _prepared: dict[nn.Module, nn.Module]

    @classmethod
    def convert(
        cls, original: Any, config: _native.Config, shard: Callable[[nn.Module, bool], None]
    ) -> "Accelerator":
        """`shard` takes each model that is to be prepared, and whether it only runs forward."""
        original.__class__ = cls
        self = cast(Accelerator, original)
        self.engine = None
        self._shard_model = shard
        self._prepared = {}
        self.scaler = None
        if config.deepspeed:
            self.native_amp = False  # DeepSpeed's 16-bit modes cast weights and inputs instead.
        if config.stage == 3:  # The cache would keep a cast of every weight.
            self.autocast_handler = accelerate.AutocastKwargs(cache_enabled=False)
        return self

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        self._shard_model(model, evaluation_mode)
        if model not in self._prepared:
            # In this mode it adds autocast and torch.compile, but no DDP.
            self._prepared[model] = super().prepare_model(model, False, evaluation_mode=True)
        elif model not in self._models:
            self._models.append(model)
        return self._prepared[model]

    def forget_model(self, model: nn.Module) -> None:
        self._prepared.pop(model, None)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> torch.optim.Optimizer:
        if optimizer is not self._get_engine().optimizer:
            raise _native.UsageError(
                "A Trainer on Shardline has one optimizer. Add these parameters to it as a group."
            )
        return optimizer

    def cast_input(self, data: Any) -> Any:
        """Without autocast, a floating-point input must have the dtype of 16-bit weights."""
        dtype = _16_BIT_DTYPES.get(self.engine.config.precision) if self.engine else None
        is_floating = isinstance(data, torch.Tensor) and data.is_floating_point()
        return data.to(dtype) if dtype and is_floating and not self.native_amp else data

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self._get_engine().backward(loss, **options)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with self._get_engine().no_sync():
            yield

    @property
    def last_step_report(self) -> _native.StepReport | None:
        return self.engine.last_step_report if self.engine else None

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.last_step_report is not None and self.last_step_report.skipped

    def _get_engine(self) -> Engine:
        if self.engine is None:
            raise _native.UsageError("The model is not sharded yet. Call train() or evaluate().")
        return self.engine
