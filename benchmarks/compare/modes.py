"""Every backend with its settings, by the name that cases and the command line use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .backend import BenchmarkBackend, Shardline
from .deepspeed_peer import DeepSpeed
from .torch_peers import AutocastDdp, Compute, Fsdp2, MasterWeights


@dataclass(frozen=True)
class Mode:
    title: str
    backend: Callable[..., BenchmarkBackend]
    options: dict[str, Any]
    # A rank's approximate RAM usage, which determines the modes that run in the same group.
    fixed_gb: float
    bytes_per_parameter: int
    # Whether it does AdamW on fp32 state, and so has to reproduce the others' losses.
    exact: bool


def _create_mode(
    title: str, backend: Callable[..., BenchmarkBackend], ram: tuple[float, int], **options: Any
) -> Mode:
    exact = backend is not Compute and not {"moments", "bf16_state"} & options.keys()
    return Mode(title, backend, options, *ram, exact)


_RAM: dict[str, Any] = {"stage": 3, "optimizer": "cpu"}
_NVME: dict[str, Any] = {"stage": 3, "optimizer": "nvme"}
_WEIGHTS: dict[str, Any] = {**_RAM, "parameters": "cpu"}
_PIPELINED: dict[str, Any] = {**_NVME, "pipelined": True}

# fmt: off
MODES = {
    "compute": _create_mode("Forward and backward alone", Compute, (0.3, 5)),
    "plain": _create_mode("Plain PyTorch, fused AdamW", MasterWeights, (0.3, 22)),

    "shardline-2": _create_mode("Shardline, stage 2", Shardline, (0.4, 11), stage=2),
    "shardline-3": _create_mode("Shardline, stage 3", Shardline, (0.5, 9), stage=3),
    "shardline-ram": _create_mode("Shardline, RAM", Shardline, (0.4, 15), stage=2, optimizer="cpu"),
    "shardline-unclipped": _create_mode("Shardline, RAM, no clipping", Shardline, (0.4, 15),
                                        stage=2, optimizer="cpu", clipping=False),
    "shardline-weights": _create_mode("Shardline, weights in RAM too", Shardline, (0.5, 15),
                                      **_WEIGHTS),
    "shardline-nvme": _create_mode("Shardline, NVMe", Shardline, (0.5, 5),
                                   stage=2, optimizer="nvme"),
    "shardline-3-nvme": _create_mode("Shardline, stage 3, NVMe", Shardline, (0.6, 5), **_NVME),
    "shardline-cache": _create_mode("Shardline, NVMe, half of the state cached", Shardline,
                                    (0.5, 10), stage=2, optimizer="nvme",
                                    cache_bytes_per_parameter=7),
    "shardline-int8": _create_mode("Shardline, NVMe, int8 moments", Shardline, (0.5, 5),
                                   stage=2, optimizer="nvme", moments="int8"),
    "shardline-all": _create_mode("Shardline, parameters on NVMe too", Shardline, (0.6, 3),
                                  **_NVME, parameters="nvme"),

    "ddp": _create_mode("DDP, bf16 with fp32 masters", MasterWeights, (0.3, 22)),
    "ddp-autocast": _create_mode("DDP, autocast", AutocastDdp, (0.5, 24)),
    "fsdp2": _create_mode("FSDP2", Fsdp2, (0.7, 14), reshard=True),
    "fsdp2-kept": _create_mode("FSDP2, weights kept for backward", Fsdp2, (0.7, 15), reshard=False),
    "fsdp2-ram": _create_mode("FSDP2, RAM", Fsdp2, (0.7, 20), reshard=False, offload=True),
    "fsdp2-weights": _create_mode("FSDP2, RAM, resharded", Fsdp2, (0.7, 20),
                                  reshard=True, offload=True),

    "deepspeed-1": _create_mode("DeepSpeed, stage 1", DeepSpeed, (0.8, 16), stage=1),
    "deepspeed-2": _create_mode("DeepSpeed, stage 2", DeepSpeed, (0.8, 16), stage=2),
    "deepspeed-3": _create_mode("DeepSpeed, stage 3", DeepSpeed, (0.8, 12), stage=3),
    "deepspeed-2-ram": _create_mode("DeepSpeed, stage 2, RAM", DeepSpeed, (0.8, 24),
                                    stage=2, optimizer="cpu"),
    "deepspeed-ram": _create_mode("DeepSpeed, stage 3, RAM", DeepSpeed, (0.8, 24), **_RAM),
    "reflow-ram": _create_mode("DeepSpeed Reflow, RAM", DeepSpeed, (0.8, 22), **_RAM, reflow=True),
    "reflow-default-hooks": _create_mode("DeepSpeed Reflow, RAM, default hooks", DeepSpeed,
                                         (0.8, 22), **_RAM, reflow=True, default_hooks=True),
    "reflow-unclipped": _create_mode("DeepSpeed Reflow, RAM, no clipping", DeepSpeed, (0.8, 22),
                                     **_RAM, reflow=True, clipping=False),
    "deepspeed-weights": _create_mode("DeepSpeed, weights in RAM too", DeepSpeed, (0.8, 24),
                                      **_WEIGHTS),
    "reflow-weights": _create_mode("DeepSpeed Reflow, weights in RAM too", DeepSpeed, (0.8, 22),
                                   **_WEIGHTS, reflow=True),
    "deepspeed-nvme": _create_mode("DeepSpeed, NVMe, pipelined", DeepSpeed, (3.3, 10),
                                   **_PIPELINED),
    "deepspeed-nvme-serial": _create_mode("DeepSpeed, NVMe", DeepSpeed, (1.3, 7), **_NVME),
    "reflow-nvme": _create_mode("DeepSpeed Reflow, NVMe, pipelined", DeepSpeed, (3.3, 10),
                                **_PIPELINED, reflow=True),
    "reflow-nvme-serial": _create_mode("DeepSpeed Reflow, NVMe", DeepSpeed, (1.3, 9),
                                       **_NVME, reflow=True),
    "deepspeed-bf16": _create_mode("DeepSpeed, NVMe, bf16 state", DeepSpeed, (1.6, 7),
                                   **_PIPELINED, bf16_state=True),
    "deepspeed-all": _create_mode("DeepSpeed, parameters on NVMe too", DeepSpeed, (5.3, 9),
                                  **_PIPELINED, parameters="nvme"),
    "reflow-all": _create_mode("DeepSpeed Reflow, parameters on NVMe too", DeepSpeed, (5.3, 9),
                               **_PIPELINED, parameters="nvme", reflow=True),
}
# fmt: on
