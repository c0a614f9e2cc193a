"""Locates each parameter's master and moments in the optimizer files of DeepSpeed's ranks.

DeepSpeed flattens parameters into buffers, and the optimizer sees each buffer as one tensor.

    Stages 1 and 2  One buffer for each parameter group, padded at its end. Each rank has one
                    consecutive range of it.
    Stage 3         One or more buffers for each group. Each parameter is padded to a multiple of
                    the world size, and a rank's buffer has that rank's range of each parameter.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardline import _native
from shardline._importer.stored_tensor import ConcatenatedTensor, StoredTensor
from shardline._importer.training_state import (
    MOMENT_KEYS,
    SourceGroup,
    SourceParameter,
    check_adam,
    get_update_count,
)

Shapes = Mapping[str, Sequence[int]]

_STAGE_2_ALIGNMENT = 2  # A buffer is padded to a multiple of this many elements for each rank.


class ZeroPartitions:
    """The optimizer state of all ranks.

    Args:
        rank_states: The `optimizer_state_dict` of each rank's file, by rank.
        buffer_shapes: The shapes of the parameters in each buffer, in their order there.
        directory: The tag directory, for error messages.
    """

    def __init__(
        self, rank_states: Sequence[Any], buffer_shapes: Sequence[Shapes], directory: Path
    ) -> None:
        self.is_stage_3 = "fp32_flat_groups" in rank_states[0]
        self._buffer_shapes = buffer_shapes
        self._directory = directory
        masters_key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        self._masters = [state[masters_key] for state in rank_states]
        self._optimizers = [_get_base_optimizer_state(state) for state in rank_states]
        self._paddings = rank_states[0].get("param_alignment_paddings")
        for optimizer in self._optimizers:
            check_adam(optimizer, directory)
        self._groups = self._optimizers[0]["param_groups"]
        indices = [index for group in self._groups for index in group["params"]]
        buffer_counts = {len(buffer_shapes), *map(len, self._masters)}
        if indices != list(range(len(buffer_shapes))) or len(buffer_counts) > 1:
            raise self._create_mismatch_error("the numbers of flat buffers differ")

    def list_groups(self) -> list[SourceGroup]:
        return [
            SourceGroup([name for i in group["params"] for name in self._buffer_shapes[i]], group)
            for group in self._groups
        ]

    def iter_parameters(self, module: Mapping[str, StoredTensor]) -> Iterator[SourceParameter]:
        """Yields the optimizer's parameters, with the dtypes of the state dict `module`."""
        for group in self._groups:
            for index in group["params"]:
                states = [optimizer["state"].get(index) for optimizer in self._optimizers]
                counts = {get_update_count(state, group) if state else 0 for state in states}
                if len(counts) > 1:
                    raise self._create_mismatch_error(f"the ranks have step counts {counts}")
                update_count = counts.pop()
                masters = self._split_buffer(index, [masters[index] for masters in self._masters])
                moments = [
                    self._split_buffer(index, [state[key] for state in states])
                    for key in (MOMENT_KEYS if update_count else ())
                ]
                for name, shape in self._buffer_shapes[index].items():
                    yield SourceParameter(
                        name,
                        tuple(shape),
                        module[name].dtype,
                        masters[name],
                        has_master=True,
                        update_count=update_count,
                        moments=tuple(moment[name] for moment in moments),
                    )

    def _split_buffer(
        self, index: int, partitions: list[StoredTensor]
    ) -> dict[str, ConcatenatedTensor]:
        """Returns the elements of each parameter in the buffer `index`, by name."""
        shapes, world_size = self._buffer_shapes[index], len(partitions)
        numels = [math.prod(shape) for shape in shapes.values()]
        buffer = ConcatenatedTensor(partitions)
        if self.is_stage_3:
            padded_numels = [-(-numel // world_size) for numel in numels]
            is_consistent = all(part.numel == sum(padded_numels) for part in partitions)
        else:
            paddings = self._paddings[index] if self._paddings else [0] * len(numels)
            padded_numels = [sum(pair) for pair in zip(numels, paddings, strict=True)]
            is_consistent = 0 <= buffer.numel - sum(padded_numels) < _STAGE_2_ALIGNMENT * world_size
        if not is_consistent:
            raise self._create_mismatch_error(
                f"flat buffer {index} has {buffer.numel} elements for parameters of {sum(numels)}"
            )

        tensors, offset = {}, 0
        for name, numel, padded_numel in zip(shapes, numels, padded_numels, strict=True):
            if self.is_stage_3:
                parts = [part.narrow(offset, padded_numel) for part in partitions]
                tensors[name] = ConcatenatedTensor(parts).narrow(0, numel)
            else:
                tensors[name] = buffer.narrow(offset, numel)
            offset += padded_numel
        return tensors

    def _create_mismatch_error(self, reason: str) -> Exception:
        return _native.CheckpointError(
            f"The files in '{self._directory}' are not of one save: {reason}. Copy the files of "
            "one tag from all nodes into an empty directory."
        )


def _get_base_optimizer_state(rank_state: Mapping[str, Any]) -> Any:
    """Returns the state dict of the torch optimizer that ZeRO wraps."""
    if "optimizer_state_dict" in rank_state:
        return rank_state["optimizer_state_dict"]
    state = rank_state["base_optimizer_state"]
    if isinstance(state, list):
        raise _native.CheckpointError(
            "The checkpoint was saved with elastic_checkpoint, which omits the optimizer's groups. "
            "Load it with DeepSpeed, and save it again with elastic_checkpoint set to false."
        )
    return state
