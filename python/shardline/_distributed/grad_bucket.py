"""The bucket that a comm hook receives."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardline._parameters.weight import Weight


class GradBucket:
    """This rank's gradients of one or more full parameters, with the methods of DDP's bucket."""

    def __init__(
        self,
        index: int,
        is_last: bool,
        weights: Sequence[Weight],
        buffer: torch.Tensor,
        process_group: Any,
    ) -> None:
        self._index = index
        self._is_last = is_last
        self._weights = weights
        self._buffer = buffer
        self._process_group = process_group

    def index(self) -> int:
        """Returns the bucket's index in the order in which backward usually fills buckets."""
        return self._index

    def is_last(self) -> bool:
        """Returns whether this bucket has the highest index."""
        return self._is_last

    def buffer(self) -> torch.Tensor:
        """Returns the flat gradients, with zeros for a parameter that this rank has not used."""
        return self._buffer

    def set_buffer(self, buffer: torch.Tensor) -> None:
        """Replaces the tensor that buffer() returns."""
        self._buffer = buffer

    def gradients(self) -> list[torch.Tensor]:
        """Returns a view of the buffer for each parameter, in that parameter's shape."""
        views = self._buffer.split(self.lengths())
        return [view.view(shape) for view, shape in zip(views, self.shapes(), strict=True)]

    def parameters(self) -> list[nn.Parameter]:
        """Returns the parameters, in buffer order."""
        return [weight.parameter for weight in self._weights]

    def names(self) -> list[str]:
        """Returns each parameter's name in the model."""
        return [weight.name for weight in self._weights]

    def shapes(self) -> list[torch.Size]:
        """Returns each parameter's shape."""
        return [weight.parameter.shape for weight in self._weights]

    def lengths(self) -> list[int]:
        """Returns each parameter's number of elements."""
        return [shape.numel() for shape in self.shapes()]

    def offsets(self) -> list[int]:
        """Returns the index of each parameter's first element in the buffer."""
        return list(itertools.accumulate(self.lengths()[:-1], initial=0))

    def process_group(self) -> Any:
        """Returns the group to average over: all ranks, or those that hold the same experts."""
        return self._process_group
