"""Switches parameters between this rank's part of the experts and all of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._moe.dispatch import TokenDispatcher
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.tensors import to_dlpack_capsule


class SplitExperts:
    """The parameters whose experts are split over ranks. Joining requires unsharded units."""

    def __init__(self, native: _native.Engine, layout: Layout) -> None:
        self._native = native
        self._dispatchers = [
            TokenDispatcher(native, name, module, layout)
            for name, module in layout.expert_modules.items()
        ]
        self.weights = [weight for each in self._dispatchers for weight in each.weights]
        rank, size = native.get_expert_parallel_rank(), native.get_expert_parallel_size()
        for weight in self.weights:
            local_count = weight.shape[0] // size
            weight.expert_slice = slice(rank * local_count, (rank + 1) * local_count)

    def register_hooks(self) -> list[RemovableHandle]:
        return [handle for each in self._dispatchers for handle in each.register_hooks()]

    def get_module_weights(self, weights: Iterable[Weight]) -> list[Weight]:
        """All split weights of the modules that contain one of `weights`."""
        requested = set(weights)
        selected = [each for each in self._dispatchers if requested.intersection(each.weights)]
        return [weight for each in selected for weight in each.weights]

    def join(self, weights: Iterable[Weight]) -> None:
        """Points each of `weights` at a tensor with the experts of all ranks."""
        for weight in weights:
            if weight.has_all_experts:
                continue
            if weight.external is not None:
                weight.copy_external_to_engine()
            with torch.inference_mode(False):
                all_experts = weight.parameter.new_empty(weight.shape)
            self._native.gather_experts(weight.index, to_dlpack_capsule(all_experts))
            weight.join_experts(all_experts)

    @contextmanager
    def join_temporarily(self, weights: list[Weight]) -> Iterator[None]:
        split_weights = [weight for weight in weights if not weight.has_all_experts]
        try:
            self.join(split_weights)
            yield
        finally:
            for weight in split_weights:
                if weight.has_all_experts and weight.view is not None:
                    weight.split_experts()

    def scatter_from_rank_zero(self, weights: list[Weight]) -> None:
        """For joined `weights`, before their units are broadcast."""
        for weight in weights:
            self._native.scatter_experts(weight.index, to_dlpack_capsule(weight.parameter.detach()))

    def gather_again(self, weights: list[Weight]) -> None:
        """For joined `weights`, after their units are broadcast."""
        for weight in weights:
            self._native.gather_experts(weight.index, to_dlpack_capsule(weight.parameter.detach()))

    def check_are_split(self, operation: str) -> None:
        for weight in self.weights:
            weight.check_experts_are_split(operation)
