"""Unshards and reshards units, by reference counts."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn

from shardline import _native
from shardline._native import Purpose
from shardline._parameters.layout import Layout
from shardline._parameters.thread_guard import ThreadGuard
from shardline._parameters.unit_state import UnitState, UnitStatus
from shardline._parameters.weight import Weight
from shardline._utils.torch_private import (
    disable_functorch,
    disable_torch_function,
    get_backward_id,
)


class UnshardManager:
    """At stage 3 a unit is resharded when its reference count reaches zero.

    Below stage 3 that happens only for an update that continues after step() has returned.

    Attributes:
        thread_guard: Held by a thread whose calls must not be interleaved with another's.
        create_operation_context: Creates the context in which an operation on a ShardedParameter
            runs.
        is_suspended: Whether this rank is running a save function alone, so it must not unshard.
    """

    def __init__(self, native: _native.Engine, layout: Layout, config: _native.Config) -> None:
        self.shards_weights = config.stage == 3
        self.states = [UnitState(unit) for unit in layout.units]
        self.thread_guard = ThreadGuard(
            enabled=self.shards_weights or config.expert_parallel_size > 1
        )
        self.create_operation_context: Callable[[], AbstractContextManager[object]] = nullcontext
        self.is_suspended = False
        self._native = native
        self._layout = layout
        self._mutex = threading.RLock()  # Makes each transition atomic.
        self._resident: dict[UnitState, None] = {}  # Ordered, so that all ranks reshard alike.
        self._hold_depth = 0
        self._addressed: dict[int, object] = {}  # Aliases, by the id of their parameter.
        self._verifies_replicas = self.shards_weights and native.world_size() > 1
        self._has_unverified_writes = False

    def get_states(self, weights: Iterable[Weight]) -> list[UnitState]:
        return [self.states[index] for index in sorted({weight.unit.index for weight in weights})]

    def is_top_level(self) -> bool:
        """At stage 3: whether the caller is outside any forward pass, backward pass or step."""
        return not self.thread_guard.is_held() and get_backward_id() is None

    def unshard(self, state: UnitState, purpose: Purpose = Purpose.ACCESS) -> None:
        """Takes no reference, so the unit is unsharded only until it is next resharded."""
        with self._mutex:
            self._native.acquire(state.unit.index, purpose)
            state.to_unsharded(self._native)
            state.may_have_aliases |= purpose is Purpose.ACCESS or not self.shards_weights
            self._resident[state] = None

    def unshard_all(self) -> None:
        for state in self.states:
            self.unshard(state)

    def acquire(self, state: UnitState, purpose: Purpose) -> None:
        with self._mutex:
            self.unshard(state, purpose)
            self.add_reference(state)

    def add_reference(self, state: UnitState) -> None:
        """`state` must have its values."""
        state.ref_count += 1

    def release(self, state: UnitState) -> None:
        with self._mutex:
            state.ref_count -= 1
            if self.shards_weights:
                self._reshard_if_unreferenced(state)

    def release_after_backward(self, state: UnitState) -> None:
        """Also lets the unit's gradients be reduced, even if it remains unsharded."""
        self.release(state)
        if state.status is not UnitStatus.SHARDED:
            self._native.end_unit_backward(state.unit.index)

    @contextmanager
    def hold(self, states: Iterable[UnitState]) -> Iterator[None]:
        """A context in which the parameters of `states` are plain ones."""
        acquired = []
        self._hold_depth += 1
        try:
            for state in states:
                self.acquire(state, Purpose.ACCESS)
                acquired.append(state)
            yield
        finally:
            self._hold_depth -= 1
            for state in acquired:
                self.release(state)
            if self.is_top_level():
                self.guard_resident_units()

    def reshard_unreferenced(self) -> None:
        """Below stage 3, step() then waits only for the updates of units that have an alias."""
        with self._mutex:
            self._addressed.clear()
            for state in reversed(list(self._resident)):
                self._reshard_if_unreferenced(state)

    def keep_address_valid(self, parameter: nn.Parameter) -> None:
        """For data_ptr(). Until the next pass or step, no other parameter reuses the memory."""
        self._addressed[id(parameter)] = parameter.detach()

    def guard_resident_units(self) -> None:
        """At stage 3, outside forward and backward, autograd should not save a plain parameter.

        Such a parameter has to keep its memory when the unit is resharded; see Weight.unbind.
        """
        for state in self._resident if self.shards_weights else ():
            if self._hold_depth:
                state.may_have_aliases = True
            elif state.status is UnitStatus.UNSHARDED:
                state.to_guarded()

    def close(self, *, keep_weights: bool) -> None:
        """Parameters that lose their values remain ShardedParameters, so that any use raises."""
        for state in self._resident:
            if self.shards_weights and not keep_weights:
                state.to_sharded()
            else:
                state.to_unsharded(self._native)
                for weight in state.unit.weights:
                    weight.detach()
        self._resident.clear()

    def detect_assignments(self, weights: Iterable[Weight]) -> None:
        """Raises only after all are reverted, so that a rejected cast leaves one dtype."""
        with disable_torch_function(), disable_functorch():
            mismatches = [weight.detect_assignment() for weight in weights]
        if mismatch := next(filter(None, mismatches), None):
            raise _native.UsageError(
                f"{mismatch}, and has been changed back. Cast, move or resize a model before "
                "creating its engine."
            )

    def verify_replicas(self) -> None:
        """At stage 3, raises on all ranks if a write to a weight differed between them."""
        if self._verifies_replicas:
            self._native.verify_replicas()
        self._has_unverified_writes = False

    def begin_forward(self, *, is_training: bool) -> None:
        """Verifies the writes that may have happened outside training, which no step follows."""
        self._addressed.clear()
        if self._has_unverified_writes:
            self.verify_replicas()
        self._has_unverified_writes = not is_training

    @contextmanager
    def unshard_for_operation(self, parameters: Sequence[nn.Parameter]) -> Iterator[None]:
        """Makes ShardedParameters plain for one operation.

        At stage 3 their units then keep their values until an operation requires other units.
        """
        weights = [self._layout.by_id[id(parameter)] for parameter in parameters]
        if self.is_suspended:
            raise _native.UsageError(
                f"The model's save function uses an earlier reference to '{weights[0].name}', "
                "which is sharded. Get the parameter from its module inside that function."
            )
        states = self.get_states(weights)
        is_top_level = self.is_top_level()
        with self.thread_guard:
            with self._mutex:
                if any(state.status is UnitStatus.SHARDED for state in states):
                    self._unshard_on_demand(states, weights[0].name)
                    if is_top_level:
                        self.verify_replicas()
                        self._has_unverified_writes = True
                for state in states:
                    state.ref_count += 1
                    state.may_have_aliases = True
            try:
                for weight in weights:
                    weight.set_guarded(False)
                with self.create_operation_context():
                    yield
                self.detect_assignments(weights)
            finally:
                for state in states:
                    state.ref_count -= 1
                for weight in weights:
                    status = self.states[weight.unit.index].status
                    weight.set_guarded(status is not UnitStatus.UNSHARDED)

    def _unshard_on_demand(self, states: list[UnitState], parameter_name: str) -> None:
        if not self.shards_weights:
            for state in states:
                self.unshard(state)
            return
        try:
            for state in list(self._resident):
                if state.status is UnitStatus.INTERCEPTED and state not in states:
                    self._reshard_if_unreferenced(state)
            for state in states:
                if state.status is UnitStatus.SHARDED:
                    self.unshard(state)
                    state.to_guarded()
        except _native.Error as error:
            raise type(error)(
                f"'{parameter_name}' is sharded, and all ranks must gather it together while the "
                f"engine is open; close(gather=True) leaves an unsharded model. {error}"
            ) from error

    def _reshard_if_unreferenced(self, state: UnitState) -> None:
        if state.ref_count == 0 and state in self._resident:
            self.detect_assignments(state.unit.weights)
            state.to_sharded()
            del self._resident[state]
            self._native.release(state.unit.index)
