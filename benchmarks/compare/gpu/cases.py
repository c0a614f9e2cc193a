"""The modes and batch shapes to measure on a GPU, in order of priority."""

from dataclasses import dataclass, replace

from ..models import WORKLOADS, BatchShape, Workload


@dataclass(frozen=True)
class SweepCase:
    title: str
    workload: Workload
    # One process for each mode measures all of these.
    shapes: tuple[BatchShape, ...]
    # The first is Shardline's, which the others are compared with.
    modes: tuple[str, ...]
    # These run after every case's `modes`, if time remains.
    optional_modes: tuple[str, ...] = ()
    iteration_count: int = 3
    # For each command to a worker: the start, the warm-up, or one shape's iterations.
    timeout_seconds: float = 60

    def get_warm_up_shapes(self) -> list[BatchShape]:
        """One shape for each new token count or micro-batch count.

        The last is `shapes[0]`. So backends that repeat it different numbers of times still train
        on the same data in their first steps, whose losses and norms are compared.
        """
        selected: list[BatchShape] = []
        for shape in self.shapes:
            new_token_count = shape.token_count not in {s.token_count for s in selected}
            new_count = shape.micro_batch_count not in {s.micro_batch_count for s in selected}
            if new_token_count or new_count:
                selected.append(shape)
        return selected[::-1]

    def shrink_for_smoke_test(self) -> "SweepCase":
        """The same case with a very small model and proportionally fewer tokens."""
        workload = replace(WORKLOADS["sweep-smoke"], lora_rank=self.workload.lora_rank)
        divisor = self.workload.sequence_length // workload.sequence_length
        shapes = tuple(replace(s, token_count=s.token_count // divisor) for s in self.shapes)
        return replace(self, workload=workload, shapes=shapes)


_LLAMA = WORKLOADS["llama-1b"]
_ALL_SHAPES = tuple(BatchShape(tokens, count) for count in (1, 4) for tokens in (2048, 8192, 16384))
_MEDIUM_SHAPES = (BatchShape(8192, 1), BatchShape(8192, 4))

CASES = {
    "ram": SweepCase(
        "Optimizer in RAM",
        _LLAMA,
        _ALL_SHAPES,
        ("shardline-ram", "reflow-ram", "deepspeed-2-ram", "plain", "fsdp2-ram"),
        optional_modes=("shardline-2", "reflow-default-hooks"),
    ),
    "weights": SweepCase(
        "Optimizer and weights in RAM",
        _LLAMA,
        _MEDIUM_SHAPES,
        ("shardline-weights", "reflow-weights"),
        optional_modes=("fsdp2-weights", "deepspeed-weights"),
    ),
    "lora": SweepCase(
        "LoRA of rank 32, frozen weights in RAM",
        replace(_LLAMA, lora_rank=32),
        _MEDIUM_SHAPES[:1],
        ("shardline-weights", "deepspeed-weights"),
        optional_modes=("plain", "fsdp2-weights", "reflow-weights"),
    ),
    "nvme": SweepCase(
        "Optimizer on NVMe",
        _LLAMA,
        _MEDIUM_SHAPES[:1],
        ("shardline-nvme", "reflow-nvme"),
        optional_modes=("deepspeed-nvme",),
        iteration_count=2,
        timeout_seconds=180,
    ),
    "unclipped": SweepCase(
        "Optimizer in RAM, no clipping",
        _LLAMA,
        _MEDIUM_SHAPES,
        (),
        optional_modes=("shardline-unclipped", "reflow-unclipped"),
    ),
}


def order_runs(cases: dict[str, SweepCase]) -> list[tuple[str, str]]:
    """Every (case name, mode), with the optional modes last."""
    required = [(name, mode) for name, case in cases.items() for mode in case.modes]
    return required + [(name, mode) for name, case in cases.items() for mode in case.optional_modes]
