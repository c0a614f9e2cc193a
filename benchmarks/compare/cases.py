"""The benchmark cases: the modes that each compares, and its performance targets."""

from dataclasses import dataclass
from typing import Any, Literal

Metric = Literal["iteration", "step", "added", "written", "save", "load", "save rate", "load rate"]


@dataclass(frozen=True)
class Target:
    title: str
    metric: Metric
    mode: str
    # The minimum speedup over the best of `peers` that ran. For "added" it is the maximum fraction
    # of the peer's overhead, for "written" the maximum bytes, and for a rate the minimum fraction
    # of the disk bandwidth.
    goal: float
    peers: tuple[str, ...]


@dataclass(frozen=True)
class Case:
    suite: str
    workload: str
    # In order of priority for RAM: the trials of the first modes that fit are interleaved.
    modes: tuple[str, ...]
    targets: tuple[Target, ...]
    world_size: int = 1
    round_count: int = 3
    # A cheaper case whose fastest peers are added to `modes`, so that a large model skips slow
    # peers.
    screening_case: str | None = None
    checkpoints: bool = False

    def get_all_modes(self) -> tuple[str, ...]:
        peers = (peer for target in self.targets for peer in target.peers)
        return tuple(dict.fromkeys((*self.modes, *peers)))


_RAM = ("reflow-ram", "deepspeed-ram", "deepspeed-2-ram")
_NVME = ("reflow-nvme", "reflow-nvme-serial", "deepspeed-nvme", "deepspeed-nvme-serial")
_ALL = ("reflow-all", "deepspeed-all")
_SHARDED = ("ddp", "ddp-autocast", "fsdp2-kept", "fsdp2", *(f"deepspeed-{n}" for n in (1, 2, 3)))
_CHECKPOINT_PEERS = ("fsdp2", "deepspeed-2", "deepspeed-3")

_IN_RAM = Target("Iteration, optimizer in RAM", "iteration", "shardline-ram", 2.5, _RAM)
_ON_NVME = Target("Iteration, optimizer on NVMe", "iteration", "shardline-nvme", 2.5, _NVME)
_RAM_TARGETS = (_IN_RAM, Target("Step, in RAM", "step", "shardline-ram", 1.7, _RAM))
_NVME_TARGETS = (
    _ON_NVME,
    Target("Step, on NVMe", "step", "shardline-nvme", 1.7, _NVME),
    Target("Step, on NVMe, int8 moments", "step", "shardline-int8", 3.5, _NVME),
    Target("Disk writes, bytes a parameter", "written", "shardline-nvme", 6, _NVME),
)
_ALL_TARGETS = (Target("Iteration, all on NVMe", "iteration", "shardline-all", 3.5, _ALL),)
_RANKS_TARGETS = (
    Target("Iteration, 2 ranks, stage 2", "iteration", "shardline-2", 2, _SHARDED),
    Target("Iteration, 2 ranks, stage 3", "iteration", "shardline-3", 1.7, _SHARDED),
)
_TINY_TARGETS = (Target("Time added at stage 3", "added", "shardline-3", 0.5, ("fsdp2",)),)
_CHECKPOINT_TARGETS = (
    Target("Durable save", "save", "shardline-2", 2, _CHECKPOINT_PEERS),
    Target("Cold load", "load", "shardline-2", 2, _CHECKPOINT_PEERS),
    Target("Durable save, of the disk's rate", "save rate", "shardline-2", 0.8, _CHECKPOINT_PEERS),
    Target("Cold load, of the disk's rate", "load rate", "shardline-2", 0.8, _CHECKPOINT_PEERS),
)


def _create_case(
    suite: str, workload: str, modes: str, targets: tuple[Target, ...], **options: Any
) -> Case:
    return Case(suite, workload, (*modes.split(), "compute"), targets, **options)


def _create_llama_case(screening_case: str, modes: str) -> Case:
    small = _GPT2[screening_case]
    return _create_case(
        "main",
        "llama",
        modes,
        small.targets,
        world_size=small.world_size,
        round_count=2,
        screening_case=screening_case,
    )


def _create_shape_case(workload: str) -> Case:
    in_ram = "shardline-ram reflow-ram deepspeed-ram deepspeed-2-ram"
    on_nvme = "shardline-nvme reflow-nvme-serial deepspeed-nvme"
    return _create_case(
        "shapes", workload, f"{in_ram} {on_nvme}", (_IN_RAM, _ON_NVME), round_count=2
    )


_GPT2 = {
    "gpt2-ram": _create_case(
        "main", "gpt2", "shardline-ram reflow-ram deepspeed-ram", _RAM_TARGETS
    ),
    "gpt2-nvme": _create_case(
        "main",
        "gpt2",
        "shardline-nvme reflow-nvme-serial deepspeed-nvme"
        " shardline-int8 deepspeed-bf16 shardline-cache",
        _NVME_TARGETS,
    ),
    "gpt2-all": _create_case(
        "main", "gpt2", "shardline-all reflow-all deepspeed-all", _ALL_TARGETS
    ),
    "gpt2-ranks": _create_case(
        "main",
        "gpt2",
        "shardline-2 shardline-3 ddp ddp-autocast fsdp2-kept deepspeed-1",
        _RANKS_TARGETS,
        world_size=2,
    ),
}
_SHAPES = ("vocabulary", "tensors", "moe", "lora", "accumulation", "fp16", "long")

CASES = {
    **_GPT2,
    "llama-ram": _create_llama_case("gpt2-ram", "shardline-ram"),
    "llama-nvme": _create_llama_case("gpt2-nvme", "shardline-nvme shardline-int8"),
    "llama-all": _create_llama_case("gpt2-all", "shardline-all"),
    "llama-ranks": _create_llama_case("gpt2-ranks", "shardline-2 shardline-3"),
    "tiny": _create_case("main", "tiny", "shardline-3 fsdp2 plain", _TINY_TARGETS, round_count=5),
    **{workload: _create_shape_case(workload) for workload in _SHAPES},
    "checkpoint": Case(
        "checkpoints",
        "gpt2",
        ("shardline-2", *_CHECKPOINT_PEERS),
        _CHECKPOINT_TARGETS,
        checkpoints=True,
    ),
}
