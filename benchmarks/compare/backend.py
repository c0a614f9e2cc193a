"""The interface between the worker and a training engine, and Shardline's implementation."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsFloat

import torch

import shardline

from .models import LEARNING_RATE, LOSS_SCALE_POWER, MAX_GRAD_NORM, WEIGHT_DECAY, Workload


@dataclass(frozen=True)
class BackendContext:
    """The settings that all backends of a case share."""

    workload: Workload
    device: torch.device
    swap_directory: Path


class BenchmarkBackend(ABC):
    # Whether `step()` may return with work in flight.
    defers_work = False
    warm_up_step_count = 1

    @abstractmethod
    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        """Runs forward and backward for micro-batch `index`, and returns its loss."""

    @abstractmethod
    def step(self) -> SupportsFloat | None:
        """Clips and updates. Returns the gradient's norm before clipping."""

    def drain(self) -> None:  # noqa: B027
        """Waits for the work that `step()` left in flight."""

    def get_counters(self) -> dict[str, float]:
        """The engine's own cumulative counters, if it has any."""
        return {}

    def save(self, directory: Path) -> None:
        raise NotImplementedError

    def load(self, directory: Path) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class _LazyGradNorm:
    """Reading a step's report waits for the GPU, so it is read only after the timed iterations."""

    report: Any

    def __float__(self) -> float:
        return float(self.report.grad_norm)


class Shardline(BenchmarkBackend):
    defers_work = True
    # One period of the gradient log.
    warm_up_step_count = 4

    def __init__(
        self,
        model: Any,
        context: BackendContext,
        *,
        stage: int,
        moments: str | None = None,
        cache_bytes_per_parameter: int = 0,
        clipping: bool = True,
        **offload: Any,
    ) -> None:
        if cache_bytes_per_parameter:
            parameter_count = sum(p.numel() for p in model.parameters())
            offload["host_memory"] = cache_bytes_per_parameter * parameter_count + (128 << 20)
        config: dict[str, Any] = {
            "device": context.device.type,
            "zero": {"stage": stage},
            "optimizer": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
            "max_grad_norm": MAX_GRAD_NORM if clipping else None,
            "offload": {"paths": [str(context.swap_directory)], **offload},
        }
        if moments:
            config["optimizer"]["moments"] = moments
        if context.workload.dtype == torch.float16:
            config["loss_scale"] = {"initial": 2**LOSS_SCALE_POWER}
        self._model = model
        self._engine: Any = shardline.Engine(model, config)

    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        loss: torch.Tensor = self._model(tokens, labels=tokens).loss
        self._engine.backward(loss / micro_batch_count)
        return loss

    def step(self) -> SupportsFloat:
        return _LazyGradNorm(self._engine.step())

    def drain(self) -> None:
        self._engine.synchronize()

    def get_counters(self) -> dict[str, float]:
        suffixes = ("_stall_seconds", "_device_bytes", "_read_bytes", "_written_bytes")
        return {key: value for key, value in self._engine.stats().items() if key.endswith(suffixes)}

    def save(self, directory: Path) -> None:
        self._engine.save(str(directory))

    def load(self, directory: Path) -> None:
        self._engine.load(str(directory))
