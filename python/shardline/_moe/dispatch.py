"""Sends tokens to the ranks that hold their experts, in hooks around a transformers module."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._hooks import ReplacingHook
from shardline._moe.state_dict_hooks import register_state_dict_hooks
from shardline._parameters.layout import Layout
from shardline._utils.tensors import to_dlpack_capsule


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        native: _native.Engine,
        label: str,
        send_counts: list[int],
        receive_counts: list[int],
    ) -> torch.Tensor:
        ctx.backward_args = native, f"{label}, in backward", receive_counts, send_counts
        result = rows.new_empty((sum(receive_counts), *rows.shape[1:]))
        label = f"{label}, as {rows.dtype} rows of {list(rows.shape[1:])}"
        native.exchange(
            label,
            _split_to_capsules(rows.detach(), send_counts),
            _split_to_capsules(result, receive_counts),
        )
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return _AllToAll.apply(gradient, *ctx.backward_args), None, None, None, None


def _split_to_capsules(rows: torch.Tensor, counts: list[int]) -> list[Any]:
    return [to_dlpack_capsule(part) for part in rows.contiguous().split(counts)]


def all_to_all(
    native: _native.Engine, rows: torch.Tensor, counts: Sequence[int] | torch.Tensor
) -> tuple[torch.Tensor, list[int]]:
    send_counts = [int(count) for count in (counts.tolist() if torch.is_tensor(counts) else counts)]
    parallel_size = native.get_expert_parallel_size()
    if len(send_counts) != parallel_size or min(send_counts) < 0 or sum(send_counts) != len(rows):
        raise _native.UsageError(
            f"all_to_all needs a count for each of the {parallel_size} ranks that share the "
            f"experts, and they must add up to the {len(rows)} rows. They are {send_counts}."
        )
    receive_counts = native.exchange_counts("exchanging rows", send_counts)
    return _AllToAll.apply(
        rows, native, "exchanging rows", send_counts, receive_counts
    ), receive_counts


class TokenDispatcher:
    """For a module whose forward takes tokens, their expert indices and their routing weights."""

    def __init__(self, native: _native.Engine, name: str, module: Any, layout: Layout) -> None:
        self._weights_by_key = {key: layout.by_id[id(p)] for key, p in module.named_parameters()}
        self.weights = list(self._weights_by_key.values())
        self._native = native
        self._name = name
        self._module = module
        self._signature = inspect.signature(module.forward)
        self._expert_count: int = module.num_experts
        self._parallel_size = native.get_expert_parallel_size()
        self._pending_call: tuple[Any, ...] | None = None

    def register_hooks(self) -> Iterator[RemovableHandle]:
        before, after = ReplacingHook(self._dispatch_tokens), ReplacingHook(self._combine_tokens)
        yield self._module.register_forward_pre_hook(before, with_kwargs=True)
        yield self._module.register_forward_hook(after, prepend=True, always_call=True)
        yield from register_state_dict_hooks(self._module, self._weights_by_key)

    def _dispatch_tokens(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._pending_call = None
        self._module.num_experts = self._expert_count
        if self.weights[0].has_all_experts:
            return None
        bound = self._signature.bind(*args, **kwargs)
        tokens, expert_indices, routing_weights, *rest = bound.args
        order = expert_indices.flatten().argsort(stable=True)
        counts = expert_indices.flatten().bincount(minlength=self._expert_count).tolist()
        label = f"sending tokens to '{self._name}'"
        try:
            received_per_expert = self._native.exchange_counts(label, counts)
        except _native.CommError as error:
            raise _native.CommError(
                f"{error} With split experts all ranks must run each forward together, so "
                "generate() needs synced_gpus=True."
            ) from error
        send_counts, receive_counts = (
            self._sum_per_rank(counts),
            self._sum_per_rank(received_per_expert),
        )
        rows = tokens.index_select(0, order // expert_indices.shape[-1])
        rows = _AllToAll.apply(rows, self._native, label, send_counts, receive_counts)

        # Without a row an implementation may leave its result out of the graph, and this rank
        # would then miss the exchanges of backward.
        if len(rows) == 0:
            rows, received_per_expert[0] = (
                torch.cat([rows, tokens.new_zeros(1, tokens.shape[1])]),
                1,
            )
        local_expert_count = self._expert_count // self._parallel_size
        local_indices = (
            torch.arange(self._expert_count, device="cpu") % local_expert_count
        ).repeat_interleave(torch.tensor(received_per_expert, device="cpu"))
        self._pending_call = order, routing_weights, send_counts, receive_counts, tokens.dtype
        self._module.num_experts = local_expert_count
        local_indices = local_indices.to(expert_indices.device)[:, None]
        return (rows, local_indices, routing_weights.new_ones(len(rows), 1), *rest), bound.kwargs

    def _combine_tokens(self, _args: object, rows: torch.Tensor | None) -> torch.Tensor | None:
        call, self._pending_call = self._pending_call, None
        self._module.num_experts = self._expert_count
        if call is None or rows is None:
            return None
        order, routing_weights, send_counts, receive_counts, dtype = call
        label = f"returning tokens from '{self._name}'"
        rows = _AllToAll.apply(
            rows[: sum(receive_counts)], self._native, label, receive_counts, send_counts
        )
        by_token = rows.index_select(0, order.argsort()).view(*routing_weights.shape, rows.shape[1])
        result: torch.Tensor = (by_token * routing_weights[..., None]).sum(1).to(dtype)
        return result

    def _sum_per_rank(self, counts_per_expert: list[int]) -> list[int]:
        local_expert_count = self._expert_count // self._parallel_size
        return [
            sum(counts_per_expert[first : first + local_expert_count])
            for first in range(0, self._expert_count, local_expert_count)
        ]
