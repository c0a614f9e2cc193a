"""Acquires each unit for its forward and its backward pass, and releases it after each.

At stage 3 that all-gathers the weights. With split experts it also orders the gradient reductions.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch.utils.hooks import RemovableHandle

from shardline._autograd.saved_tensor_hooks import SavedTensorHooks
from shardline._hooks import ModuleHook, create_weak_hook
from shardline._native import Purpose
from shardline._parameters.layout import Layout
from shardline._parameters.unit_state import UnitState, UnitStatus
from shardline._parameters.unshard import UnshardManager
from shardline._parameters.weight import Weight
from shardline._utils.tensors import iter_tensors
from shardline._utils.torch_private import (
    get_backward_id,
    get_next_sequence_number,
    get_sequence_number,
    get_view_base,
)


@dataclass(eq=False)
class _ForwardCall:
    """One forward call of a unit, and the sequence numbers of its autograd nodes."""

    unit_index: int
    backward_id: int | None = None  # Set if the call is a recomputation in a backward pass.
    first_node: int = 0
    end_node: int = 0

    def contains(self, other: "_ForwardCall", node: int) -> bool:
        """`node` is a sequence number from the call `other`."""
        return self.backward_id == other.backward_id and self.first_node <= node < self.end_node


@dataclass
class _CallStack(threading.local):
    # Each running call, with the cleanup that follows it.
    frames: list[tuple[_ForwardCall, ExitStack]] = field(default_factory=list)


class UnitHooks:
    """Backward runs nodes in the reverse order of their creation. So a unit's backward pass begins
    at a node of its output, and has ended once another unit's begins at a node outside it.

    That rule decides only how long memory is held. At any other time a weight is unsharded by its
    ShardedParameter class or by the saved-tensor hooks.
    """

    def __init__(
        self, layout: Layout, unshard: UnshardManager, on_backward: Callable[[], None]
    ) -> None:
        """`on_backward` is called before a backward pass first uses a unit."""
        self._unshard = unshard
        self._on_backward = on_backward
        self._stack = _CallStack()
        # Each entry of these two owns one reference to its unit.
        self._in_backward: dict[UnitState, _ForwardCall] = {}
        self._awaiting_backward: dict[UnitState, None] = {}
        if unshard.shards_weights:
            saved_hooks = SavedTensorHooks(layout, self._unshard_saved_weight)
            unshard.create_operation_context = saved_hooks.create_context

    def register_hooks(self) -> Iterator[RemovableHandle]:
        for state in self._unshard.states:
            pre_hook = ModuleHook(functools.partial(self._pre_forward, state))
            post_hook = ModuleHook(functools.partial(self._post_forward, state))
            yield state.unit.module.register_forward_pre_hook(pre_hook, prepend=True)
            yield state.unit.module.register_forward_hook(post_hook, always_call=True)

    def release_units(self) -> None:
        """Drops the references that are held for backward."""
        while self._in_backward:
            self._unshard.release_after_backward(self._in_backward.popitem()[0])
        while self._awaiting_backward:
            self._unshard.release_after_backward(self._awaiting_backward.popitem()[0])

    def abort_forward(self) -> None:
        """Ends the calls that a KeyboardInterrupt has interrupted, for which torch runs no hook."""
        while self._stack.frames:
            self._stack.frames.pop()[1].close()

    def _pre_forward(self, state: UnitState) -> None:
        unshard, backward_id = self._unshard, get_backward_id()
        with ExitStack() as cleanup:
            is_outermost = unshard.is_top_level()
            cleanup.enter_context(unshard.thread_guard)
            if is_outermost:
                unshard.begin_forward(is_training=torch.is_grad_enabled())
                cleanup.callback(unshard.guard_resident_units)
            if backward_id is not None:
                # Reentrant checkpointing has finished the segments that this pass recomputed.
                self._end_backward_calls(state, lambda call: call.backward_id == backward_id)
            unshard.acquire(state, Purpose.FORWARD if backward_id is None else Purpose.BACKWARD)
            cleanup.callback(unshard.release, state)
            cleanup.enter_context(unshard.create_operation_context())
            call = _ForwardCall(state.unit.index, backward_id, get_next_sequence_number())
            self._stack.frames.append((call, cleanup.pop_all()))

    def _post_forward(self, state: UnitState, output: object) -> None:
        frames = self._stack.frames
        if not frames or frames[-1][0].unit_index != state.unit.index:
            return  # The pre-hook raised.
        call, cleanup = frames.pop()
        with cleanup:
            call.end_node = get_next_sequence_number()
            nodes = _find_output_nodes(output, call) if call.end_node > call.first_node else {}
            for number, node in nodes.items():
                node.register_prehook(create_weak_hook(self._pre_backward, call, number))
            # Backward follows at once for the root unit and for a recomputed one.
            is_needed = call.backward_id is not None or (nodes and state.unit.parent is None)
            if (
                is_needed
                and state not in self._in_backward
                and state not in self._awaiting_backward
            ):
                self._unshard.add_reference(state)
                self._awaiting_backward[state] = None

    def _pre_backward(self, call: _ForwardCall, node: int) -> None:
        self._on_backward()
        state = self._unshard.states[call.unit_index]
        self._end_backward_calls(state, lambda other: not other.contains(call, node))
        self._begin_backward_call(state, call)

    def _unshard_saved_weight(self, weight: Weight) -> None:
        state = self._unshard.states[weight.unit.index]
        if state.status is UnitStatus.SHARDED:
            self._on_backward()
            self._begin_backward_call(state, _ForwardCall(weight.unit.index))

    def _begin_backward_call(self, state: UnitState, call: _ForwardCall) -> None:
        self._unshard.unshard(state, Purpose.BACKWARD)
        if state in self._awaiting_backward:
            del self._awaiting_backward[state]
        elif state not in self._in_backward:
            self._unshard.add_reference(state)
        self._in_backward[state] = call

    def _end_backward_calls(
        self, successor: UnitState, has_ended: Callable[[_ForwardCall], bool]
    ) -> None:
        for state, call in list(self._in_backward.items()):
            if has_ended(call) and state.unit not in successor.unit.iter_ancestors():
                del self._in_backward[state]
                self._unshard.release_after_backward(state)


def _find_output_nodes(output: object, call: _ForwardCall) -> dict[int, torch.autograd.graph.Node]:
    nodes = {}
    for tensor in iter_tensors(output):
        # An in-place operation on a view removes the view's node from the graph, not its base's.
        for source in (tensor, get_view_base(tensor)):
            node = None if source is None else source.grad_fn
            if node is not None and call.contains(call, number := get_sequence_number(node)):
                nodes[number] = node
    return nodes
