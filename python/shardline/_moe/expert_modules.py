"""Finds the experts of a model that expert parallelism partitions."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from shardline import _native
from shardline._utils.tensors import DTYPES

_FUSED_EXPERTS_ATTRIBUTES = ("num_experts", "has_gate", "is_transposed")


def find_local_names(model: nn.Module, patterns: Sequence[str]) -> set[str]:
    """Finds the tensors of the experts that the program has already partitioned.

    Args:
        model: The model to search.
        patterns: The glob patterns of `experts.local_parameters`.

    Returns:
        The names of the parameters and buffers that match, or are inside a module that matches.

    Raises:
        ConfigError: A pattern matches nothing.
    """
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    local_names: set[str] = set()
    for pattern in patterns:
        matches = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not matches:
            example = next((name for name in names if "expert" in name), "".join(names[:1]))
            raise _native.ConfigError(
                f"experts.local_parameters: {pattern!r} matches no parameter. Use a pattern for "
                f"names such as {example!r}, in which * matches any text."
            )
        local_names.update(matches)
    return local_names


def find_fused_experts(model: nn.Module, local_names: set[str]) -> dict[str, nn.Module]:
    """Finds the modules that implement transformers' interface for fused experts.

    Args:
        model: The model to search.
        local_names: The result of find_local_names(). Modules that contain one are omitted.

    Returns:
        The modules, by name.

    Raises:
        ConfigError: Such a module cannot be partitioned.
    """
    adapted_modules = {getattr(module, "base_layer", None) for module in model.modules()}
    experts = {}
    for name, module in model.named_modules():
        if not _is_fused_experts(module):
            continue
        if any(full_name in local_names for full_name, _ in module.named_parameters(name)):
            continue
        reason = "has an adapter" if module in adapted_modules else _find_unsupported_tensor(module)
        if reason:
            raise _native.ConfigError(
                f"experts.parallel_size cannot split '{name}', which {reason}. Remove the key; "
                "stage 3 shards any experts."
            )
        experts[name] = module
    return experts


def _is_fused_experts(module: nn.Module) -> bool:
    return all(attribute in vars(module) for attribute in _FUSED_EXPERTS_ATTRIBUTES)


def _find_unsupported_tensor(module: Any) -> str | None:
    """Describes the first tensor that cannot be split along its first dimension, if any."""
    direct_parameters = dict(module.named_parameters(recurse=False))
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name not in direct_parameters:
            return f"has '{name}' besides its fused tensors"
        if tensor.shape[:1] != (module.num_experts,):
            return f"has {module.num_experts} experts, but a '{name}' of shape {list(tensor.shape)}"
        if tensor.dtype not in DTYPES:
            return f"has {tensor.dtype} weights"
    return None
