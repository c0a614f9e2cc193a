"""Trains one script with DeepSpeed and with Shardline, and compares losses, rates and norms.

`make deepspeed-parity` runs it. It exits with an error if they differ by more than rounding.
"""

import importlib
import itertools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

UPDATE_COUNT = 24
ACCUMULATION_STEPS = 3
MAX_GRAD_NORM = 0.5
# Keyed by torch_adam. DeepSpeed's Adam kernel rounds differently from torch's, which Shardline
# follows.
TOLERANCES = {
    True: {"loss": 5e-6, "lr": 1e-12, "norm": 5e-6},
    False: {"loss": 1e-4, "lr": 1e-12, "norm": 1e-4},
}
WARMUP = {"warmup_num_steps": 6}
# With the ZeRO stage to run each at.
SCHEDULES: list[tuple[str, int, dict[str, Any]]] = [
    ("WarmupLR", 1, {**WARMUP, "warmup_min_lr": 1e-4, "warmup_max_lr": 2e-2}),
    ("WarmupDecayLR", 2, {**WARMUP, "warmup_max_lr": 2e-2, "total_num_steps": 20}),
    ("WarmupCosineLR", 3, {**WARMUP, "warmup_type": "linear", "total_num_steps": 20}),
]


def create_config(
    schedule: str, stage: int, params: dict[str, Any], torch_adam: bool
) -> dict[str, Any]:
    adam = {"lr": 1e-2, "weight_decay": 0.1, "torch_adam": torch_adam}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "gradient_clipping": MAX_GRAD_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
        "optimizer": {"type": "Adam", "params": adam},
        "scheduler": {"type": schedule, "params": params},
    }


def run_training(deepspeed: Any, config: dict[str, Any]) -> dict[str, list[float]]:
    """A typical DeepSpeed training script. `deepspeed` is either DeepSpeed or Shardline."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    )
    inputs = torch.randn(UPDATE_COUNT * ACCUMULATION_STEPS * 4 * dist.get_world_size(), 16)
    data = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(16, 4) / 4).tanh())
    engine, optimizer, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config
    )
    log: dict[str, list[float]] = {"loss": [], "lr": [], "norm": []}
    for x, y in loader:
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        log["loss"].append(loss.item())
        log["lr"].append(optimizer.param_groups[0]["lr"])
        engine.backward(loss)
        engine.step()
        if engine.was_step_applied():
            log["norm"].append(float(engine.get_global_grad_norm()))
    engine.destroy()
    return log


def compute_max_relative_difference(first: list[float], second: list[float]) -> float:
    """Relative to the larger of each pair."""
    return max(abs(a - b) / (max(abs(a), abs(b)) or 1) for a, b in zip(first, second, strict=True))


def main() -> None:
    modules = [importlib.import_module(name) for name in ("deepspeed", "shardline")]
    modules[0].init_distributed()
    is_within_tolerance = True
    for torch_adam, (schedule, stage, params) in itertools.product((True, False), SCHEDULES):
        expected, actual = (
            run_training(module, create_config(schedule, stage, params, torch_adam))
            for module in modules
        )
        differences = {
            name: compute_max_relative_difference(expected[name], actual[name]) for name in actual
        }
        is_within_tolerance &= all(
            differences[name] <= limit for name, limit in TOLERANCES[torch_adam].items()
        )
        if dist.get_rank() == 0:
            clipped_count = sum(norm > MAX_GRAD_NORM for norm in actual["norm"])
            print(
                f"{schedule}, stage {stage}, torch_adam {torch_adam}:",
                f"loss {actual['loss'][0]:.4f} to {actual['loss'][-1]:.4f},",
                f"{clipped_count} of {UPDATE_COUNT} updates clipped;",
                "largest relative differences:",
                ", ".join(f"{name} {difference:.1e}" for name, difference in differences.items()),
            )
    dist.destroy_process_group()
    if not is_within_tolerance:
        sys.exit("The differences exceed the rounding tolerance.")


if __name__ == "__main__":
    main()
