"""Attributes by which models of transformers and bitsandbytes describe themselves.

Any model may define them, so neither library is imported.
"""

from collections.abc import Callable

from torch import nn


def get_block_class_names(module: nn.Module) -> list[str]:
    return list(getattr(module, "_no_split_modules", None) or ())


def get_fp32_patterns(module: nn.Module) -> list[str]:
    """Patterns for the names, relative to `module`, of the parameters that must remain fp32."""
    attributes = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return [pattern for name in attributes for pattern in getattr(module, name, None) or ()]


def get_adapter_names(model: nn.Module) -> set[str]:
    """Of a PeftModel, or of a transformers model after add_adapter()."""
    return set(getattr(model, "peft_config", None) or ())


def has_rewritten_base(model: nn.Module) -> bool:
    """Whether an adapter's initializer, such as PiSSA or LoftQ, has changed the base weights."""
    configs = (getattr(model, "peft_config", None) or {}).values()
    methods = (getattr(config, "init_lora_weights", None) for config in configs)
    return any(isinstance(m, str) and m not in ("gaussian", "eva", "orthogonal") for m in methods)


def get_output_embeddings(model: nn.Module) -> nn.Module | None:
    """The language modeling head of a transformers model."""
    getter = getattr(model, "get_output_embeddings", None)
    head = getter() if callable(getter) else None
    return head if isinstance(head, nn.Module) else None


def get_keys_ignored_on_save(module: nn.Module) -> list[str]:
    return list(getattr(module, "_keys_to_ignore_on_save", None) or ())


def get_initializer(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """The function with which a transformers model initializes each of its modules."""
    initializer = getattr(module, "_init_weights", None) if hasattr(module, "config") else None
    return initializer if callable(initializer) else None


def is_packed(parameter: nn.Parameter) -> bool:
    """Whether the elements are quantized codes, which may be stored in a floating-point dtype."""
    return hasattr(parameter, "quant_state")
