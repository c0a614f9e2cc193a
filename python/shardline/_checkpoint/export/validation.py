"""Compares what a save function has written with the live model."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._checkpoint.export import adapters
from shardline._checkpoint.export.lazy_tensor import LazyTensor
from shardline._checkpoint.export.patching import is_instance
from shardline._checkpoint.export.recorder import StateDict
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.model_attributes import get_keys_ignored_on_save

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def validate_local_experts(layout: Layout) -> None:
    """Raises unless concatenating the ranks' tensors gives the tensors of one larger model."""
    for name in sorted(layout.local_names & layout.by_name.keys()):
        if not _is_stacked(layout, name):
            raise _native.UsageError(
                f"'{name}' belongs to one expert, and each rank has another expert under that "
                "name, so it cannot be exported. Stack the experts in parameters of shape "
                "[experts, ...], or save each rank's state_dict() inside engine.gathered()."
            )
    local_buffers = layout.local_names - layout.by_name.keys()
    for name in sorted(local_buffers):
        path, _, key = name.rpartition(".")
        if key in layout.model.get_submodule(path).state_dict(keep_vars=True):
            raise _native.UsageError(
                f"'{name}' differs between the ranks' experts, and an export would have only rank "
                "0's. Make it a frozen floating-point parameter, or a non-persistent buffer."
            )


def validate_export(
    model: nn.Module, files: Mapping[str, StateDict], loaded_weights: Set[Weight]
) -> None:
    """Raises if the export would reopen without some of the live values.

    Args:
        model: The model, with its lazy parameters.
        files: The tensors of each safetensors file, by path.
        loaded_weights: Those that the save function has read, to compute what it writes.
    """
    is_adapter = is_adapter_export(files)
    if is_adapter:
        adapters.validate_merged_adapters(model)
    elif is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
        for name in adapters.find_adapter_layers(model):
            raise _native.UsageError(
                f"'{name}' has an adapter that {type(model).__name__} does not know, so "
                "from_pretrained would initialize it at random. Create the engine for the "
                "PeftModel, or use the model's add_adapter()."
            )

    written = [(key, tensor) for tensors in files.values() for key, tensor in tensors.items()]
    ranges: dict[Weight, list[tuple[int, int]]] = defaultdict(list)
    for _, tensor in written:
        if isinstance(tensor, LazyTensor) and (found := tensor.find_slice()):
            ranges[found.weight].append((found.offset, found.offset + tensor.numel()))
    plain_tensors = {key: tensor for key, tensor in written if not isinstance(tensor, LazyTensor)}
    addresses = set(map(get_storage_address, plain_tensors.values()))

    for key, tensor in _iter_expected(model, is_adapter=is_adapter):
        if isinstance(tensor, LazyTensor):
            weight = tensor.lazy_storage.get_weight()
            if weight is None or weight in loaded_weights:
                continue
            written_count = _count_covered(ranges[weight])
        else:
            is_written = get_storage_address(tensor) in addresses or any(
                other.shape == tensor.shape and (other_key == key or _are_equal(other, tensor))
                for other_key, other in plain_tensors.items()
            )
            written_count = tensor.numel() if is_written else 0
        if written_count < tensor.numel():
            remedy = (
                "It is trained, but is not part of an adapter. List its module in "
                "modules_to_save, or export the result of merge_and_unload()."
                if is_adapter
                else "Make save_pretrained() write it, or remove it from the state_dict()."
            )
            raise _native.UsageError(
                f"{type(model).__name__} saves {written_count} of the {tensor.numel()} elements "
                f"of '{key}' {list(tensor.shape)}, so the export would not be this model. {remedy}"
            )


def warn_of_reopening_differences(model: Any, files: Mapping[str, StateDict]) -> None:
    """The files then hold the live tensors, so an error would only lose them."""
    state_dict = model.state_dict(keep_vars=True)
    for key, value in state_dict.items():
        if not isinstance(value, torch.Tensor) and value is not None and files:
            warnings.warn(f"The export omits {key!r}, which is not a tensor.", stacklevel=1)
    is_pretrained = is_instance(model, "transformers.modeling_utils", "PreTrainedModel")
    if (
        not is_pretrained
        or is_adapter_export(files)
        or hasattr(model.config, "quantization_config")
    ):
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            expected = type(model)(copy.deepcopy(model.config)).state_dict(keep_vars=True)
    except Exception:  # Its constructor may take further arguments.
        return
    owners: dict[int, torch.Tensor] = {}  # By the id of a live tensor.
    for key, tensor in expected.items():
        live = state_dict.get(key)
        if not isinstance(tensor, torch.Tensor):
            continue
        if not isinstance(live, torch.Tensor) or live.shape != tensor.shape:
            problem = "is missing or has another shape"
        elif owners.setdefault(id(live), tensor) is not tensor:
            problem = "is tied to another tensor"
        else:
            continue
        warnings.warn(
            f"from_pretrained will not reopen this export as the live model: {key!r} {problem}, "
            f"unlike in a {type(model).__name__} of this config. Update the config, or undo the "
            "modification.",
            stacklevel=1,
        )
        return


def is_adapter_export(files: Mapping[str, StateDict]) -> bool:
    return any(PurePath(path).name == adapters.ADAPTER_FILE_NAME for path in files)


def get_storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


def _iter_expected(model: nn.Module, *, is_adapter: bool) -> Iterator[tuple[str, torch.Tensor]]:
    if is_adapter:
        for key, parameter in model.named_parameters():
            if isinstance(parameter, LazyTensor) and parameter.requires_grad:
                weight = parameter.lazy_storage.get_weight()
                if weight is not None and weight.group is not None:
                    yield key, parameter
        return
    ignored_keys = {  # The model's constructor recomputes these.
        f"{path}.{key}".removeprefix(".")
        for path, module in model.named_modules()
        for key in get_keys_ignored_on_save(module)
    }
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, torch.Tensor) and (value.requires_grad or key not in ignored_keys):
            yield key, value


def _count_covered(ranges: list[tuple[int, int]]) -> int:
    count = position = 0
    for begin, end in sorted(ranges):
        count += max(0, end - max(begin, position))
        position = max(position, end)
    return count


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())


def _is_stacked(layout: Layout, name: str) -> bool:
    """Whether the first dimension of the parameter `name` can be an index of experts."""
    path = name.rpartition(".")[0]
    owner = layout.model.get_submodule(path)
    if any(parameter.dim() > 2 for parameter in owner.parameters(recurse=False)):
        return not isinstance(owner, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    if isinstance(owner, nn.Linear | nn.LayerNorm | nn.ParameterList):
        return False
    while path:  # A container without shared parameters has one entry for each expert.
        path = path.rpartition(".")[0]
        ancestor = layout.model.get_submodule(path)
        names = (name for name, _ in ancestor.named_parameters(path))
        if path and isinstance(ancestor, _CONTAINERS) and layout.local_names.issuperset(names):
            return False
    return True
