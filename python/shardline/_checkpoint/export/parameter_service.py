"""Lets rank 0 read any parameter while the other ranks wait in a loop."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from shardline import _native
from shardline._parameters.layout import Layout
from shardline._parameters.manager import ParameterManager
from shardline._parameters.weight import Weight
from shardline._utils.tensors import to_dlpack_capsule

_END_OF_REQUESTS = -1
_Result = TypeVar("_Result")


class ParameterService:
    def __init__(
        self, native: _native.Engine, layout: Layout, parameters: ParameterManager
    ) -> None:
        self._native = native
        self._layout = layout
        self._parameters = parameters

    def get_full_shape(self, weight: Weight) -> tuple[int, ...]:
        """The shape in a checkpoint, which concatenates the ranks' own experts."""
        shape = tuple(weight.shape)
        if weight.spread is _native.Spread.LOCAL:
            return self._native.get_expert_parallel_size() * (shape or (1,))[0], *shape[1:]
        return shape

    def run_on_rank_zero(self, label: str, work: Callable[[], _Result]) -> _Result | None:
        """A collective call. Rank 0 runs `work`, in which only fetch_values() may unshard.

        Args:
            label: Completes "Rank 0 failed while".
            work: If it raises, the other ranks raise CheckpointError.

        Returns:
            The result of `work` on rank 0, and None on the other ranks.
        """
        result, failure = None, None
        if self._native.rank() == 0:
            self._parameters.unshard.is_suspended = True
            try:
                result = work()
            except _native.CommError:
                raise
            except BaseException as error:  # After a KeyboardInterrupt too, the loops must end.
                failure = error
            finally:
                self._parameters.unshard.is_suspended = False
            self._broadcast_request(_END_OF_REQUESTS)
        else:
            self._serve_requests()
        if failure is None:
            self._native.propagate_error(label, None)
            return result
        with suppress(_native.CheckpointError):
            self._native.propagate_error(label, _format_error(failure))
        raise failure

    def fetch_values(self, weight: Weight) -> torch.Tensor:
        """Returns a flat copy of the values that the model computes with."""
        self._parameters.unshard.is_suspended = False
        try:
            self._broadcast_request(weight.index)
            return self._gather_values(weight)
        finally:
            self._parameters.unshard.is_suspended = True

    def _serve_requests(self) -> None:
        while (index := self._broadcast_request()) != _END_OF_REQUESTS:
            with suppress(_native.UsageError):  # Rank 0 raises it too, and reports it.
                self._gather_values(self._layout.weights[index])

    def _broadcast_request(self, weight_index: int = 0) -> int:
        request = torch.tensor([weight_index], device="cpu")
        self._native.broadcast("export request", to_dlpack_capsule(request.view(torch.uint8)))
        return int(request)

    def _gather_values(self, weight: Weight) -> torch.Tensor:
        with torch.inference_mode(False), self._parameters.gather([weight], write=False):
            values = weight.parameter.detach().flatten().clone()
        if weight.spread is not _native.Spread.LOCAL:
            return values
        rows = values.new_empty(self._native.get_expert_parallel_size(), len(values))
        self._native.exchange(
            f"exporting '{weight.name}'",
            [to_dlpack_capsule(values) for _ in rows],
            [to_dlpack_capsule(row) for row in rows],
        )
        return rows.flatten()


def _format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
