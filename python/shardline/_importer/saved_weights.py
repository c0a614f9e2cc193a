"""Locates the entries of a model's state dict in the weight files of transformers or PEFT."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardline import _native
from shardline._importer.stored_tensor import StoredTensor, TensorData, open_safetensors, read_json
from shardline._importer.torch_file import open_torch_file

_WEIGHT_FILES = (
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


class SavedWeight(NamedTuple):
    values: TensorData
    dtype: torch.dtype
    keys: list[str]  # In the weight files.


def open_weight_files(directory: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a saved model or adapter by key. Empty if there are no such files."""
    name = next((name for name in _WEIGHT_FILES if (directory / name).is_file()), None)
    names = [name] if name else []
    if name and name.endswith(".json"):
        names = sorted(set(read_json(directory / name)["weight_map"].values()))
    tensors: dict[str, StoredTensor] = {}
    for path in (directory / Path(name).name for name in names):
        tensors |= open_torch_file(path) if path.suffix == ".bin" else open_safetensors(path)
    return tensors


def to_adapter_key(name: str) -> str:
    """Returns the key under which PEFT saves the parameter `name` of the adapter "default"."""
    name = re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name)
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


class WeightLocator:
    """Reverses the conversions with which transformers renames, splits and fuses saved tensors.

    Args:
        model: A transformers or PEFT model on the meta device.
        tensors: The contents of its weight files.
        is_adapter: Whether `model` is a PEFT model.
    """

    def __init__(self, model: Any, tensors: Mapping[str, StoredTensor], is_adapter: bool) -> None:
        self._model = model
        self._tensors = tensors
        self._entries: dict[str, torch.Tensor] = model.state_dict()
        if is_adapter:
            self._keys = {name: to_adapter_key(name) for name in self._entries}
        else:
            keys = {id(value): key for key, value in _convert(model, self._entries).items()}
            self._keys = {n: keys[id(v)] for n, v in self._entries.items() if id(v) in keys}

    def locate(self, name: str) -> SavedWeight | None:
        """Returns None if the files have no tensors of the right keys and shapes for `name`."""
        if name not in self._keys and (weight := self._locate_converted(name)):
            return weight
        # A model that was loaded from other keys than the default ones is saved with those keys.
        unprefixed_name = name.removeprefix(f"{getattr(self._model, 'base_model_prefix', '')}.")
        for key in (self._keys.get(name, name), name, unprefixed_name):
            tensor = self._tensors.get(key)
            if tensor and tensor.shape == self._entries[name].shape:
                # With save_embedding_layers, PEFT repeats modules_to_save under this key.
                duplicate_key = name.replace(".modules_to_save.default.", ".modules_to_save.")
                return SavedWeight(tensor, tensor.dtype, [key, duplicate_key])
        return None

    def _locate_converted(self, name: str) -> SavedWeight | None:
        """Converts `name` alone, or else with the converted entries of the enclosing module."""
        prefix = "".join(f"{part}." for part in name.split(".")[:-2])
        siblings = [n for n in self._entries if n.startswith(prefix) and n not in self._keys]
        for names in ([name], siblings):
            inputs = {n: self._entries[n] for n in names}
            try:
                outputs = _convert(self._model, inputs)
            except (LookupError, RuntimeError, ValueError):  # It is fused with other entries.
                continue
            tensors = {key: self._tensors[key] for key in outputs if key in self._tensors}
            if {k: t.shape for k, t in tensors.items()} == {k: t.shape for k, t in outputs.items()}:
                dtype = next(iter(tensors.values())).dtype
                values = _ConvertedTensor(self._model, name, inputs, tensors, dtype)
                return SavedWeight(values, dtype, list(tensors))
        return None


@dataclass
class _ConvertedTensor:
    """The entry `name`, one of the `inputs` of the conversion whose results are `outputs`."""

    model: Any
    name: str
    inputs: Mapping[str, torch.Tensor]
    outputs: Mapping[str, StoredTensor]
    dtype: torch.dtype

    def iter_chunks(self) -> Iterator[torch.Tensor]:
        """Converts the indices of the elements, to find where each one was saved."""
        entry = self.inputs[self.name]
        index_dtype = torch.int32 if entry.numel() < 2**31 else torch.int64
        no_index = torch.tensor(-1, dtype=index_dtype)
        indices = {name: no_index.expand(value.shape) for name, value in self.inputs.items()}
        indices[self.name] = torch.arange(entry.numel(), dtype=index_dtype).view(entry.shape)
        values = torch.empty(entry.numel(), dtype=self.dtype)
        is_assigned = torch.zeros(entry.numel(), dtype=torch.bool)
        for key, saved_indices in _convert(self.model, indices).items():
            if saved_indices.dtype == index_dtype and (mask := saved_indices >= 0).any():
                selected = saved_indices[mask]
                values[selected] = self.outputs[key].read()[mask].to(self.dtype)
                is_assigned[selected] = True
        if not is_assigned.all():
            raise _native.CheckpointError(
                f"transformers does not save {self.name!r} as a rearrangement of its elements, so "
                "it cannot be imported. Load the checkpoint with from_pretrained, and start a new "
                "run from it."
            )
        yield values


def _convert(model: Any, entries: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the tensors that save_pretrained writes for `entries`."""
    from transformers import core_model_loading

    return dict(core_model_loading.revert_weight_conversion(model, dict(entries)))
