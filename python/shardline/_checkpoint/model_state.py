"""The entries of a model's state dict that the engine does not manage, such as buffers."""

import contextlib
import copy
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._checkpoint.serialization import Serializer, encode_tensor_reference
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.model_attributes import get_adapter_names, get_output_embeddings
from shardline._utils.paths import Directory


class ModelState:
    def __init__(self, native: _native.Engine, layout: Layout) -> None:
        self._layout = layout
        self._rank = native.rank()
        self._saves_experts = native.get_expert_data_parallel_rank() == 0
        expert_size = native.get_expert_parallel_size()
        self.experts_name = f"experts {native.get_expert_parallel_rank()} of {expert_size}"

    def get_state_dict(self) -> dict[str, Any]:
        return self._layout.model.state_dict(keep_vars=True)

    def select_unmanaged(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        by_name, by_id = self._layout.by_name, self._layout.by_id
        return {k: v for k, v in state_dict.items() if k not in by_name and id(v) not in by_id}

    def serialize(self, serializer: Serializer, state_dict: Mapping[str, Any]) -> None:
        entries, expert_entries = [], []
        for key, value in self.select_unmanaged(state_dict).items():
            name = get_attachment_name(key)
            is_local = key in self._layout.local_names
            if not isinstance(value, torch.Tensor):
                entries.append([key, serializer.encode_value(value, key)])
            elif is_local or not isinstance(value, nn.Parameter):
                entries.append([key, serializer.add_tensor(name, value)])
            else:  # An unmanaged parameter is replicated and may be large, so only rank 0 saves it.
                entries.append([key, encode_tensor_reference(name, value)])
                if self._rank == 0:
                    serializer.add_tensor(name, value, shared=True)
            if is_local and self._saves_experts:
                reference = serializer.add_tensor(f"{self.experts_name}/{key}", value, shared=True)
                expert_entries.append([key, reference])
        serializer.add_document("model", ["dict", entries])
        if expert_entries:
            serializer.add_document(self.experts_name, ["dict", expert_entries], shared=True)

    def list_excluded_weights(self) -> list[Weight]:
        """Those of which exclude_frozen_parameters may store only a checksum.

        A second optimizer may train a parameter in no group, and an inactive adapter is frozen.
        """
        model = self._layout.model
        frozen = [
            w for w in self._layout.weights if w.group is None and not w.parameter.requires_grad
        ]
        if not (adapter_names := get_adapter_names(model)):
            return frozen
        # Outside the repeated blocks and the embeddings are the heads and poolers, which are small,
        # and which from_pretrained initializes at random if the base model omits them.
        embedding_ids = {
            id(p) for m in model.modules() if isinstance(m, nn.Embedding) for p in m.parameters()
        }
        if output_embeddings := get_output_embeddings(model):
            embedding_ids.update(map(id, output_embeddings.parameters()))

        def is_pretrained(weight: Weight) -> bool:
            components = weight.name.split(".")
            if not {"original_module", *adapter_names}.isdisjoint(components):
                return False
            return any(map(str.isdigit, components)) or id(weight.parameter) in embedding_ids

        return list(filter(is_pretrained, frozen))

    def list_retained_names(self) -> set[str]:
        names = {weight.name for weight in self._layout.weights}
        return names.difference(weight.name for weight in self.list_excluded_weights())

    def validate_frozen(self, names: Iterable[str], directory: Directory) -> None:
        """Raises if this run trains one of `names`, which an import was told are frozen."""
        for name in names:
            weight = self._layout.by_name.get(name)
            if weight is not None and weight.group is not None and weight.parameter.requires_grad:
                raise _native.CheckpointError(
                    f"{os.fspath(directory)!r} was imported with {name!r} as --frozen, but this "
                    "run trains it, so the moments may belong to other parameters. Import it with "
                    "this run's frozen parameters, or freeze it until after the load."
                )

    def exclude_frozen(
        self, serializer: Serializer, state_dict: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Serializes checksums of the unmanaged frozen parameters. Returns the other entries."""
        checksums = {
            key: _compute_checksum(value)
            for key, value in self.select_unmanaged(state_dict).items()
            if isinstance(value, nn.Parameter)
            and not value.requires_grad
            and key not in self._layout.local_names
        }
        serializer.add_document("frozen", serializer.encode_value(checksums, "a checksum"))
        return {key: value for key, value in state_dict.items() if key not in checksums}

    def validate(
        self,
        state_dict: dict[str, Any],
        saved_entries: Mapping[str, Any],
        checksums: Mapping[str, int],
        directory: Directory,
        *,
        allows_missing: bool,
    ) -> None:
        """Raises CheckpointError unless `saved_entries` and `checksums` are of this model."""
        live_entries = self.select_unmanaged(state_dict)
        for key in {**live_entries, **saved_entries, **checksums}:
            live, saved = live_entries.get(key), saved_entries.get(key)
            live_shape, saved_shape = getattr(live, "shape", None), getattr(saved, "shape", None)
            mismatch = None
            if key in checksums:
                if not isinstance(live, torch.Tensor) or _compute_checksum(live) != checksums[key]:
                    mismatch = "was excluded as frozen, and has different values in the model"
            elif key not in saved_entries:
                mismatch = None if allows_missing else "is missing from the checkpoint"
            elif key not in live_entries:
                mismatch = "is in the checkpoint, but not in this model"
            elif (
                saved_shape != live_shape
                and not key.endswith("_extra_state")
                and not self._resizes_on_load(key, saved, state_dict)
            ):
                mismatch = f"has shape {saved_shape} in the checkpoint, and {live_shape} here"
            if mismatch:
                raise _native.CheckpointError(
                    f"The checkpoint {os.fspath(directory)!r} does not match the model: the "
                    f"{'parameter' if key in checksums else 'buffer'} {key!r} {mismatch}. Build "
                    "the model as it was saved."
                )

    def load_entries(self, entries: Mapping[str, Any], state_dict: dict[str, Any]) -> None:
        """`state_dict` is the live one. Without its metadata, modules assume a legacy format."""
        versioned_entries = copy.copy(state_dict)
        versioned_entries.clear()
        versioned_entries.update(entries)
        self._layout.model.load_state_dict(versioned_entries, strict=False)

    def _resizes_on_load(self, key: str, saved: object, state_dict: dict[str, Any]) -> bool:
        """Only the module's own load_state_dict can tell, so this tries that, and reverts it."""
        previous = copy.deepcopy(state_dict[key])
        try:
            self.load_entries({key: saved}, state_dict)
        except RuntimeError:
            return False
        with contextlib.suppress(RuntimeError):  # The module may only grow the buffer.
            self.load_entries({key: previous}, state_dict)
        return True


def get_attachment_name(key: str) -> str:
    return f"model/{key}"


def _compute_checksum(tensor: torch.Tensor) -> int:
    data = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
    return zlib.crc32(data.numpy().data)
