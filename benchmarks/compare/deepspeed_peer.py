"""DeepSpeed, with the fastest settings known for each tier."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .backend import BackendContext, BenchmarkBackend
from .models import LEARNING_RATE, LOSS_SCALE_POWER, MAX_GRAD_NORM, WEIGHT_DECAY

# On a GPU, and on a CPU up to this width, stage 3's hooks are expensive relative to compute. A
# block then gets one set of hooks for all its children.
_NARROW_WIDTH = 128


def supports_dtype(dtype: torch.dtype) -> bool:
    """DeepSpeed rejects fp16 on a CPU that has no instructions for it."""
    from deepspeed.accelerator import get_accelerator

    return dtype != torch.float16 or bool(get_accelerator().is_fp16_supported())


class _FinishedEvent:
    """Reflow in RAM needs events, which DeepSpeed's CPU accelerator does not provide.

    CPU copies are synchronous, so there is nothing to wait for.
    """

    def record(self, stream: None = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class DeepSpeed(BenchmarkBackend):
    # Stage 3 records the order of modules in the first iteration, and prefetches from the second.
    warm_up_step_count = 2

    def __init__(
        self,
        model: Any,
        context: BackendContext,
        *,
        reflow: bool = False,
        bf16_state: bool = False,
        clipping: bool = True,
        **placement: Any,
    ) -> None:
        import deepspeed

        zero = _create_zero_config(model, context, **placement)
        if reflow:
            # Pinning would confine forward and backward to the cores kept for the main thread.
            zero["reflow"] = {"pin_main_thread": context.device.type != "cpu"}
            if context.device.type == "cpu":
                type(deepspeed.get_accelerator()).Event = _FinishedEvent
        config: dict[str, Any] = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": context.workload.micro_batch_count,
            "gradient_clipping": MAX_GRAD_NORM if clipping else 0.0,
            "optimizer": {
                "type": "AdamW",
                "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY},
            },
            "zero_optimization": zero,
            "aio": {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2},
            "disable_python_gc": True,
            "timers": {"throughput": {"enabled": False}},
        }
        if context.workload.dtype == torch.float16:
            config["fp16"] = {"enabled": True, "initial_scale_power": LOSS_SCALE_POWER}
        else:
            config["bf16"] = {
                "enabled": True,
                "check_grad_overflow": False,
                "bf16_master_weights_and_grads": bf16_state,
                "bf16_optimizer_states": bf16_state,
            }
        if "leaf_module" in zero and context.workload.lora_rank:
            # Otherwise stage 3 releases the first block's weights before its backward has finished.
            model.enable_input_require_grads()
        trained = [p for p in model.parameters() if p.requires_grad]
        self._engine = deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]
        self._reflow = reflow
        # On NVMe, Reflow finishes its update inside the step.
        self.defers_work = reflow and placement["optimizer"] == "cpu"

    def run_micro_batch(
        self, tokens: torch.Tensor, index: int, micro_batch_count: int
    ) -> torch.Tensor:
        is_last = index == micro_batch_count - 1
        # `micro_batch_count` may differ between steps. DeepSpeed scales the loss by it.
        self._engine.set_train_batch_size(micro_batch_count * dist.get_world_size())
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss: torch.Tensor = self._engine(tokens, labels=tokens).loss
        self._engine.backward(loss)
        # DeepSpeed counts micro-batches by calls to `step()`, and updates only in the last.
        if not is_last:
            self._engine.step()
        return loss

    def step(self) -> Any:
        self._engine.step()
        return self._engine.get_global_grad_norm()

    def drain(self) -> None:
        if self._reflow:
            self._engine.optimizer._wait_for_pending_state_updates()

    def save(self, directory: Path) -> None:
        self._engine.save_checkpoint(str(directory))

    def load(self, directory: Path) -> None:
        self._engine.load_checkpoint(str(directory))


def _create_zero_config(
    model: Any,
    context: BackendContext,
    *,
    stage: int,
    optimizer: str = "none",
    parameters: str = "none",
    pipelined: bool = False,
    default_hooks: bool = False,
) -> dict[str, Any]:
    """`default_hooks` keeps stage 3's defaults for hooks and for the weights that stay gathered.

    `pin_memory` is on by default, and so is `overlap_comm` at stage 3.
    """
    on_gpu, swap_directory = context.device.type == "cuda", context.swap_directory
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": 50_000_000}
    if on_gpu:
        zero["overlap_comm"] = True
    if stage == 3:
        prefetch_size = 50_000_000 if on_gpu else 10_000_000
        zero |= {"sub_group_size": 30_000_000, "stage3_prefetch_bucket_size": prefetch_size}
    if stage == 3 and not default_hooks:
        if on_gpu and parameters == "none":
            # Keeps every weight gathered, as stage 2 does.
            zero["stage3_param_persistence_threshold"] = max(p.numel() for p in model.parameters())
        if on_gpu or model.config.hidden_size <= _NARROW_WIDTH:
            zero["leaf_module"] = {"classes": list(model._no_split_modules)}
    if optimizer != "none":
        zero["offload_optimizer"] = {"device": optimizer, "nvme_path": str(swap_directory)}
    if pipelined:
        zero["offload_optimizer"] |= {
            "pipeline_read": True,
            "pipeline_write": True,
            "buffer_count": 12,
        }
    if parameters == "cpu":
        zero["offload_param"] = {"device": "cpu"}
    if parameters == "nvme":
        max_numel = max(p.numel() for p in model.parameters())
        zero["offload_param"] = {
            "device": "nvme",
            "nvme_path": str(swap_directory),
            # A buffer holds one tensor, padded for direct I/O.
            "buffer_size": max_numel + (1 << 20),
            "buffer_count": 40,
            "max_in_cpu": 0,
        }
        zero |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": 50_000_000}
    return zero
