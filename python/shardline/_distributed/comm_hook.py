"""Runs a comm hook written for PyTorch's DDP on the engine's buckets."""

import inspect
import itertools
import threading
import typing
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._distributed.grad_bucket import GradBucket
from shardline._parameters.weight import Weight
from shardline._utils.tensors import DTYPES, to_dlpack_capsule
from shardline._utils.torch_private import is_future

Hook = Callable[[Any, Any], torch.futures.Future[torch.Tensor]]

_CHECKSUM_SAMPLE_NUMEL = 16384
_MIN_NONZERO_COUNT = 64  # This many values do not match by chance, even if they are only signs.
_NO_CHECKSUM = 0


class CommHook:
    """The callback that the native engine calls for each bucket.

    Args:
        state: The first argument of `hook`.
        hook: Takes `state` and a GradBucket, and returns a future of the averaged gradient.
        weights: The engine's weights, by parameter index.
        timeout: The limit for the hook's future, and for the process groups of experts.

    Raises:
        UsageError: `hook` has the wrong signature, or there are trainable experts and
            torch.distributed is not initialized.
    """

    def __init__(
        self, state: object, hook: Hook, weights: list[Weight], timeout: timedelta
    ) -> None:
        _validate_signature(hook)
        trains_experts = any(_is_expert(weight) and weight.group is not None for weight in weights)
        if trains_experts and not dist.is_initialized():
            raise _native.UsageError(
                "A comm hook for experts needs torch.distributed.init_process_group() first."
            )
        self._state = state
        self._hook = hook
        self._weights = weights
        self._timeout = timeout
        self._expert_data_parallel_group: Any = None
        self._expert_parallel_ranks: list[list[int]] = []

    def create_process_groups(self, expert_size: int) -> None:
        """Creates torch's groups of the ranks that hold the same experts. A collective call.

        Args:
            expert_size: The config's `experts.parallel_size`.
        """
        if expert_size == 1 or not dist.is_initialized():
            return
        world_size = dist.get_world_size()
        self._expert_parallel_ranks = _native.list_expert_parallel_groups(world_size, expert_size)
        self._expert_data_parallel_group, _ = dist.new_subgroups_by_enumeration(
            _native.list_expert_data_parallel_groups(world_size, expert_size), timeout=self._timeout
        )

    def __call__(
        self, index: int, is_last: bool, parameter_indices: list[int], buffer: torch.Tensor
    ) -> Callable[[], Any]:
        """Calls the hook. Returns a function that waits for the result, as a DLPack capsule."""
        weights = [self._weights[parameter_index] for parameter_index in parameter_indices]
        is_expert_bucket = _is_expert(weights[0])
        group = self._expert_data_parallel_group if is_expert_bucket else dist.group.WORLD
        bucket = GradBucket(index, is_last, weights, buffer, group)
        with torch.no_grad():
            if not is_expert_bucket:
                future = self._hook(self._state, bucket)
                return lambda: to_dlpack_capsule(self._wait_for_result(future, bucket))
            input_checksum = _compute_checksum(buffer)
            with self._use_expert_data_parallel_group() as state:
                result = self._wait_for_result(self._hook(state, bucket), bucket)
            checksums = [input_checksum, _compute_checksum(result)]
            self._check_experts_not_mixed(weights[0].name, checksums, buffer.device)
            return lambda: to_dlpack_capsule(result)

    @contextmanager
    def _use_expert_data_parallel_group(self) -> Iterator[object]:
        """Yields the hook's state with its process group replaced.

        DDP's hooks take their group from the state, and the default group would mix experts.
        """
        state: Any = self._state
        hook = getattr(self._hook, "func", self._hook)
        is_torch_hook = getattr(hook, "__module__", "").startswith("torch.distributed.")
        if isinstance(state, dist.ProcessGroup) or (state is None and is_torch_hook):
            yield self._expert_data_parallel_group
            return
        with ExitStack() as stack:
            with suppress(AttributeError):  # The state has no group, or is immutable.
                original_group = state.process_group
                state.process_group = self._expert_data_parallel_group
                stack.callback(setattr, state, "process_group", original_group)
            yield state

    def _check_experts_not_mixed(
        self, name: str, checksums: list[int], device: torch.device
    ) -> None:
        """Raises if different inputs gave equal results within an expert-parallel group.

        `checksums` holds this rank's checksum of the hook's input, and that of its result.
        """
        local_checksums = torch.tensor(checksums, device=device)
        gathered = [torch.empty_like(local_checksums) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, local_checksums)
        inputs, results = torch.stack(gathered, dim=1).tolist()
        for ranks in self._expert_parallel_ranks:
            for rank, peer in itertools.pairwise(ranks):
                if inputs[rank] != inputs[peer] and results[rank] == results[peer] != _NO_CHECKSUM:
                    raise _native.Error(
                        f"'{name}' holds different experts on ranks {rank} and {peer}, and the "
                        "comm hook has mixed their gradients. Average a bucket over "
                        "bucket.process_group() only."
                    )

    def _wait_for_result(self, future: Any, bucket: GradBucket) -> torch.Tensor:
        if not is_future(future):
            raise _native.Error(
                f"The comm hook returned {type(future).__name__}, not a torch.futures.Future. "
                "Create one, and pass the averaged gradient to its set_result()."
            )
        done_event = threading.Event()
        future.add_done_callback(lambda _: done_event.set())
        if not done_event.wait(self._timeout.total_seconds()):
            raise _native.CommError(
                f"The comm hook's future for bucket {bucket.index()} has no result after "
                f"{self._timeout.total_seconds():g} s. If the ranks are only slow, raise `timeout`."
            )
        result = future.wait()
        if isinstance(result, list) and len(result) == 1:  # A collective's future holds a list.
            result = result[0]
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            actual = result.dtype if isinstance(result, torch.Tensor) else type(result).__name__
            raise _native.Error(
                f"The comm hook's future holds {actual}. It must hold the averaged gradient, as "
                "one floating-point tensor."
            )
        result = result.detach()
        return result if result.dtype in DTYPES else result.float()


def _is_expert(weight: Weight) -> bool:
    return weight.spread is not _native.Spread.SHARED


def _compute_checksum(tensor: torch.Tensor) -> int:
    """Covers a sample. Returns _NO_CHECKSUM if two ranks' samples could be equal by chance."""
    stride = tensor.numel() // _CHECKSUM_SAMPLE_NUMEL + 1
    sample = tensor.flatten()[::stride].float().cpu().contiguous()
    if sample.count_nonzero() < _MIN_NONZERO_COUNT or not sample.isfinite().all():
        return _NO_CHECKSUM
    return zlib.crc32(sample.numpy().data)


def _validate_signature(hook: Hook) -> None:
    if not callable(hook):
        raise _native.UsageError(
            f"The comm hook must be callable, but it is {type(hook).__name__}. The call is "
            "register_comm_hook(state, hook)."
        )
    try:
        signature = inspect.signature(hook, eval_str=True)
    except NameError:  # An annotation uses a name that is imported only under TYPE_CHECKING.
        signature = inspect.signature(hook)
    try:
        signature.bind(None, None)
    except TypeError as error:
        raise _native.UsageError(f"The comm hook must take (state, bucket): {error}.") from error

    def is_compatible(annotation: object, *expected: object) -> bool:
        return isinstance(annotation, str) or annotation in (signature.empty, Any, *expected)

    for parameter in list(signature.parameters.values())[1:2]:
        if not is_compatible(parameter.annotation, GradBucket, dist.GradBucket):
            raise _native.UsageError(
                f"The comm hook's '{parameter.name}' is annotated {parameter.annotation}, but it "
                "receives a shardline.GradBucket. Annotate it as that or as dist.GradBucket."
            )
    return_type = signature.return_annotation
    origin, arguments = typing.get_origin(return_type) or return_type, typing.get_args(return_type)
    if not is_compatible(origin, torch.futures.Future) or arguments not in ((), (torch.Tensor,)):
        raise _native.UsageError(
            f"The comm hook is annotated to return {return_type}, but it must return a "
            "torch.futures.Future[torch.Tensor]."
        )
