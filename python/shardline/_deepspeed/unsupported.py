"""DeepSpeed attributes that Shardline does not support, and their alternatives."""

_ALTERNATIVES = {
    "checkpointing": "Use torch.utils.checkpoint.",
    "get_accelerator": "Use engine.device and torch.cuda.",
    "init_inference": "There are no inference kernels. initialize() without an optimizer shards "
    "and offloads weights.",
    "moe": "For expert parallelism, set the native key experts.",
    "offload_states": "The config's offload settings place the state for the entire run.",
    "ops": "For FusedAdam and DeepSpeedCPUAdam, pass torch.optim.AdamW: only its settings are "
    "used, and the engine's own kernel does the update.",
    "pipe": "There is no pipeline parallelism.",
    "runtime": "DeepSpeed's internals have no counterpart.",
    "utils": "For safe_get_full_*, use engine.core.full_grad and full_state; for "
    "set_z3_leaf_modules, the native key zero.units; for zero_to_fp32, engine.core.export.",
}
_FEATURE_BY_ATTRIBUTE = {
    "PipelineEngine": "pipe",
    "PipelineModule": "pipe",
    "eval_batch": "pipe",
    "reload_states": "offload_states",
    "train_batch": "pipe",
}


def format_missing_attribute(owner: str, name: str) -> str:
    """Formats the message of an AttributeError.

    Args:
        owner: Describes the object, such as "module 'shardline'".
        name: The missing attribute.

    Returns:
        The message, with the alternative if `name` is an unsupported DeepSpeed feature.
    """
    message = f"{owner} has no attribute {name!r}"
    if alternative := _ALTERNATIVES.get(_FEATURE_BY_ATTRIBUTE.get(name, name)):
        return f"{message}: Shardline does not support that part of DeepSpeed. {alternative}"
    return message
