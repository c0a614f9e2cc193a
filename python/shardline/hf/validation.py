"""The TrainingArguments that an engine cannot honour."""

from typing import Any

import torch.distributed as dist

from shardline import _native

_UNSUPPORTED_ARGUMENTS = {
    "deepspeed": "Pass that file as shardline= instead.",
    "deepspeed_plugin": "Launch without DeepSpeed, and pass accelerate's YAML as shardline=.",
    "fsdp": "Remove it, and set zero.stage in the config.",
    "fsdp_plugin_args": "Launch without FSDP, and set zero.stage in the config.",
    "parallelism_config": "There is no tensor, context or sequence parallelism. Remove it.",
    "auto_find_batch_size": "A rank cannot retry alone. Set per_device_train_batch_size.",
    "enable_jit_checkpoint": "All ranks must save at the same step. Use save_steps.",
    "save_on_each_node": "All ranks write one checkpoint, so give them a shared output_dir.",
    "bf16_full_eval": "Evaluation runs in the precision of training. Set bf16 instead.",
    "fp16_full_eval": "Evaluation runs in the precision of training. Set fp16 instead.",
    "ddp_bucket_cap_mb": "Set reducer.bucket_size in the config instead.",
    "ddp_broadcast_buffers": "After the start, buffers are each rank's own. Remove it.",
    "ddp_static_graph": "There is no DDP wrapper. Remove it.",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


def check_arguments(args: Any) -> None:
    for name, remedy in _UNSUPPORTED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise _native.ConfigError(f"Shardline cannot honour {name}. {remedy}")
    if args.save_only_model and args.load_best_model_at_end:
        raise _native.ConfigError(
            "load_best_model_at_end reads the engine's state, which save_only_model leaves out. "
            "Turn one of them off."
        )
    if args.mixed_precision not in ("no", "bf16", "fp16"):
        raise _native.ConfigError(
            f"Shardline does not support mixed_precision {args.mixed_precision}. Use bf16 or fp16."
        )
    if args.device.type not in ("cpu", "cuda"):
        raise _native.ConfigError(
            f"The Trainer chose {args.device}, but Shardline runs on CPUs and CUDA GPUs. "
            "Set use_cpu=True."
        )
    if args.n_gpu > 1:
        raise _native.ConfigError(
            f"This process sees {args.n_gpu} GPUs, and Shardline does not support DataParallel. "
            "Start one rank for each with torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        )
    world_size = (
        dist.get_world_size()
        if dist.is_initialized()
        else _native.get_world_size_from_environment()
    )
    if world_size != args.world_size:
        raise _native.ConfigError(
            f"{world_size} ranks were started, but the Trainer counts {args.world_size}, so all "
            "would get the same data. On CPUs, set use_cpu=True."
        )


def check_optim(args: Any) -> None:
    """Checks the optimizer that the Trainer will create."""
    name = getattr(args.optim, "value", args.optim)
    if name not in _OPTIMIZERS:
        raise _native.ConfigError(
            f"Shardline does not support optim={name!r}. Use adamw_torch; for less memory, set "
            "optimizer.moments to int8 or offload.optimizer in the config."
        )


def check_asynchronous_saves(args: Any) -> None:
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise _native.ConfigError(
            f"hub_strategy={args.hub_strategy.value!r} would upload checkpoints before "
            "blocking_save=False has written them. Use hub_strategy='every_save', or block."
        )
