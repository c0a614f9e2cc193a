"""Selects the parameters that the config's `precision` must not cast."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from shardline import _native
from shardline._utils.model_attributes import get_fp32_patterns, is_packed
from shardline._utils.tensors import DTYPES


def find_uncast_parameters(model: nn.Module, config: _native.Config) -> set[int]:
    """Returns their ids."""
    uncast = list(_match_fp32_patterns(model, config.keep_in_fp32_modules))
    for module in model.modules():
        uncast += _match_fp32_patterns(module, get_fp32_patterns(module))
        uncast += _find_quantization_data(module)
        # Batch norm requires its parameters in the dtype of its statistics, which are not cast.
        if isinstance(getattr(module, "running_mean", None), torch.Tensor):
            uncast += module.parameters(recurse=False)
    return set(map(id, uncast))


def _match_fp32_patterns(module: nn.Module, patterns: list[str]) -> Iterator[nn.Parameter]:
    """A pattern matches any part of a name, and * matches any text, as in transformers."""
    if not patterns:
        return
    try:
        expression = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
    except re.error as error:
        raise _native.ConfigError(
            f"keep_in_fp32_modules is {patterns}, but each must be a regular expression: {error}."
        ) from error
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter.dtype is torch.float32 and expression.search(name):
            yield parameter


def _find_quantization_data(module: nn.Module) -> list[nn.Parameter]:
    """The packed weights of a quantized layer, and its scales and zero points."""
    parameters = dict(module.named_parameters(recurse=False))
    is_quantized = any(
        is_packed(parameter) or (parameter.dtype not in DTYPES and parameter.element_size() == 1)
        for parameter in parameters.values()
    )
    return [
        parameter
        for name, parameter in parameters.items()
        if is_quantized and not parameter.requires_grad and name != "bias"
    ]
