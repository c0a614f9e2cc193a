"""Compares the comm hooks' bytes sent, training loss, and time against PyTorch's. Use torchrun."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from byte_llama import create_byte_llama, load_python_docs
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import shardline

LOW_RANK = {"rank": 4, "start_step": 10}
HOOKS: dict[str, dict[str, Any]] = {
    **{
        name: {"type": name}
        for name in ("all_reduce", "fp16", "bf16", "int8_per_tensor", "int8_per_channel")
    },
    "powersgd": {"type": "powersgd", **LOW_RANK},
    "batched, rank 4": {"type": "batched_powersgd", **LOW_RANK},
    "batched, rank 32": {"type": "batched_powersgd", **LOW_RANK, "rank": 32},
}
TORCH_HOOKS: dict[str, Any] = {
    "all_reduce": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
    "powersgd": powerSGD_hook.powerSGD_hook,
}
SEQUENCE_LENGTH = 32
BATCH_SIZE = 8


def print_on_rank_0(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def create_engine(model: nn.Module, hook: str, **sections: Any) -> shardline.Engine:
    reducer = {"hook": HOOKS[hook]}
    config = {"device": "cpu", "zero": {"stage": 0}, "reducer": reducer, "threads": 1}
    return shardline.Engine(model, {**config, **sections})


def train_with_hook(hook: str, step_count: int) -> tuple[int, float]:
    """Trains a byte-level Llama. Returns the bytes sent per step and the final loss."""
    torch.manual_seed(0)
    held_out, training = load_python_docs(SEQUENCE_LENGTH)
    model = create_byte_llama(width=64, layer_count=2)
    schedule = {"type": "cosine", "warmup_steps": step_count // 10, "total_steps": step_count}
    engine = create_engine(model, hook, optimizer={"lr": 5e-3}, schedule=schedule)

    for indices in torch.randint(len(training), (step_count, engine.world_size, BATCH_SIZE)):
        before = engine.stats()["sent_bytes"]
        batch = training[indices[engine.rank]]
        engine.backward(model(batch, labels=batch).loss)
        engine.step()
    sent_bytes = engine.stats()["sent_bytes"] - before
    with torch.no_grad():
        loss = model(held_out, labels=held_out).loss.item()
    engine.close()
    return sent_bytes, loss


def compare_training(step_count: int) -> None:
    print_on_rank_0(
        f"\n{f'{step_count} steps':<20}{'bytes a step':>14}{'fewer':>8}{'held-out loss':>15}"
    )
    uncompressed = 0
    for hook in HOOKS:
        sent_bytes, loss = train_with_hook(hook, step_count)
        uncompressed = uncompressed or sent_bytes
        print_on_rank_0(
            f"{hook:<20}{sent_bytes:>14,}{uncompressed / sent_bytes:>7.1f}x{loss:>15.3f}"
        )


class PrecomputedGradient(torch.autograd.Function):
    """A backward pass without computation: it returns a precomputed gradient."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return ctx.gradient.detach(), None  # Autograd takes a new alias without a copy.


class SingleBucketModel(nn.Module):
    def __init__(self, template: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(template))

    def forward(self, gradient: torch.Tensor) -> Any:
        return PrecomputedGradient.apply(self.weight, gradient)


def time_call(function: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_hook(hook: str, gradient: torch.Tensor, round_count: int) -> list[float]:
    """Returns the median seconds of PyTorch's hook alone, DDP's backward, and Shardline's."""
    ddp = nn.parallel.DistributedDataParallel(
        SingleBucketModel(gradient), gradient_as_bucket_view=True
    )
    state = None
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, LOW_RANK["rank"], LOW_RANK["start_step"])
    hook_seconds = []

    def run_timed_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        start = time.perf_counter()
        future: torch.futures.Future[torch.Tensor] = TORCH_HOOKS[hook](state, bucket)
        future.wait()
        hook_seconds.append(time.perf_counter() - start)
        return future

    ddp.register_comm_hook(state, run_timed_hook)
    engine = create_engine(model := SingleBucketModel(gradient), hook)

    def run_backward() -> None:
        engine.backward(model(gradient_copy))
        engine.synchronize()

    samples = []
    gradient_copy = torch.empty_like(gradient)  # DDP overwrites its input gradient.
    for _ in range(LOW_RANK["start_step"] + 2 + round_count):
        ddp.zero_grad()
        ddp_time = time_call(ddp(gradient_copy.copy_(gradient)).backward)
        gradient_copy.copy_(gradient)
        samples.append((hook_seconds[-1], ddp_time, time_call(run_backward)))
        engine.step()
        engine.synchronize()
    engine.close()
    return [statistics.median(column) for column in zip(*samples[-round_count:], strict=True)]


def compare_times(round_count: int) -> None:
    torch.manual_seed(dist.get_rank())
    gradient = torch.randn(2048, 3072)
    title = f"{gradient.nbytes >> 20} MiB bucket, ms"
    print_on_rank_0(
        f"\n{title:<20}{'stock hook':>12}{'DDP backward':>14}{'our backward':>14}{'faster':>16}"
    )
    for hook in TORCH_HOOKS:
        hook_time, ddp_time, shardline_time = (
            seconds * 1e3 for seconds in time_hook(hook, gradient, round_count)
        )
        ratios = f"{hook_time / shardline_time:.2f}x, {ddp_time / shardline_time:.2f}x"
        print_on_rank_0(
            f"{hook:<20}{hook_time:>12.1f}{ddp_time:>14.1f}{shardline_time:>14.1f}{ratios:>16}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="of training; 0 skips it")
    parser.add_argument("--rounds", type=int, default=25, help="of timing; 0 skips it")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    if dist.get_world_size() < 2:
        parser.error("a single rank does not communicate, so start at least two")
    if args.steps > 0:
        compare_training(args.steps)
    if args.rounds > 0:
        compare_times(args.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
