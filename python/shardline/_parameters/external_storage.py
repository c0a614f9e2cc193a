"""Gives `parameter.data = other` and `share_memory_()` the effect that they have in PyTorch.

The parameter is then the external tensor, and its previous memory is unchanged, so averaged weights
can be swapped in and out. A step copies the external tensor into the engine. If anything else
refers to that tensor, the step also copies the result back; otherwise the tensor is freed.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from shardline import _native
from shardline._parameters.unit_state import UnitState
from shardline._parameters.unshard import UnshardManager
from shardline._parameters.weight import Weight
from shardline._utils.tensors import find_overlaps
from shardline._utils.torch_private import can_relocate_storage, count_storage_users, get_storage_id


class ExternalStorage:
    """At stage 3 each method is a collective call. Assignments must have been detected."""

    def __init__(
        self, native: _native.Engine, weights: list[Weight], unshard: UnshardManager
    ) -> None:
        self._native = native
        self._weights = weights
        self._unshard = unshard
        self._is_collective = unshard.shards_weights and native.world_size() > 1

    @contextmanager
    def flush(
        self, operation: str, weights: Sequence[Weight], *, changes_frozen: bool
    ) -> Iterator[None]:
        """A context in which `operation` may change the engine's copy of `weights`."""
        assigned = _filter_assigned(weights)
        self._check_no_trainable_overlap(assigned)
        for weight in [] if can_relocate_storage() else _find_swapped(assigned):
            weight.clone_external()
        for weight in assigned:
            if not weight.has_all_experts:
                weight.detach_aliases()
        private = _find_private(assigned)
        states = self._agree_on_states(operation, assigned)
        for weight in self._iter_unsharded(states, assigned):
            weight.copy_external_to_engine()
            if weight in private:
                weight.drop_external()
        yield
        if states:
            changed = [w for w in _filter_assigned(assigned) if not w.has_all_experts]
            self.copy_back(operation, [w for w in changed if changes_frozen or w.group is not None])

    @contextmanager
    def expose(self, operation: str) -> Iterator[None]:
        """A context in which `operation` may read the engine's copy. Restores that copy on exit."""
        assigned = _filter_assigned(self._weights)
        clones = {weight: _get_external(weight).clone() for weight in _find_swapped(assigned)}
        states = self._agree_on_states(operation, assigned)
        previous_values: dict[Weight, torch.Tensor] = {}
        with self._unshard.hold(states):
            try:
                for weight in assigned:
                    assert weight.view is not None
                    previous_values[weight] = weight.view.to("cpu", copy=True)
                    if weight in clones:
                        weight.view.copy_(clones.pop(weight))
                    else:
                        weight.copy_external_to_engine()
                yield
                for state in states:  # This waits until an asynchronous save has read the unit.
                    self._unshard.unshard(state)
            finally:
                for weight, values in previous_values.items():
                    assert weight.view is not None
                    weight.view.copy_(values)

    def copy_back(self, operation: str, weights: list[Weight]) -> None:
        """Copies the engine's values of `weights` to their external tensors."""
        for weight in self._iter_unsharded(self._agree_on_states(operation, weights), weights):
            weight.copy_engine_to_external()

    def _agree_on_states(self, operation: str, weights: list[Weight]) -> list[UnitState]:
        """The units of `weights` on any rank, since all ranks must all-gather a unit together."""
        if not self._is_collective:
            return self._unshard.get_states(weights)
        flags = [0] * len(self._unshard.states)
        for weight in weights:
            flags[weight.unit.index] = 1
        flags = self._native.all_reduce_max(f"calling {operation}", flags)
        return [state for state, flag in zip(self._unshard.states, flags, strict=True) if flag]

    def _iter_unsharded(self, states: list[UnitState], weights: list[Weight]) -> Iterator[Weight]:
        """Yields `weights`, with one unit unsharded at a time."""
        selected = set(weights)
        for state in states:
            with self._unshard.hold([state]):
                yield from (weight for weight in state.unit.weights if weight in selected)

    def _check_no_trainable_overlap(self, assigned: list[Weight]) -> None:
        """PyTorch would apply both updates to the one tensor, which the engine cannot do."""
        externals = {w.name: _get_external(w) for w in assigned if w.group is not None}
        if not externals:
            return
        owners = {
            weight.get_engine_storage_id(): weight.name
            for weight in self._weights
            if weight.group is not None and weight.external is None
        }
        pairs = [(owners.get(get_storage_id(tensor)), name) for name, tensor in externals.items()]
        for first, second in [*pairs, *find_overlaps(externals)]:
            if first is not None:
                raise _native.UsageError(
                    f"'{first}' and '{second}' are now two trainable parameters in the same "
                    "memory. Assign a clone(), or tie them before creating the engine."
                )


def keep_aliased_storage(weights: list[Weight]) -> list[Weight]:
    """Before sharding, makes the memory of a parameter external if anything else refers to it."""
    own_users = Counter(get_storage_id(weight.parameter) for weight in weights)
    aliased = [weight for weight in weights if _is_aliased(weight.parameter, own_users)]
    for weight in aliased:
        weight.external = weight.parameter.data
    return aliased


def _is_aliased(tensor: torch.Tensor, own_users: Counter[int]) -> bool:
    """`own_users` counts, by storage id, the tensors that are not the program's aliases."""
    user_count = count_storage_users(tensor)
    return is_in_shared_memory(tensor) or user_count > own_users[get_storage_id(tensor)]


def is_in_shared_memory(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.is_shared()


def _filter_assigned(weights: Sequence[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.external is not None]


def _get_external(weight: Weight) -> torch.Tensor:
    assert weight.external is not None
    return weight.external


def _find_swapped(assigned: list[Weight]) -> list[Weight]:
    """The weights whose external tensor lies in engine memory that is about to be overwritten."""
    overwritten = {weight.get_engine_storage_id() for weight in assigned}
    return [
        weight
        for weight in assigned
        if get_storage_id(_get_external(weight)) in overwritten
        and not is_in_shared_memory(_get_external(weight))
    ]


def _find_private(assigned: list[Weight]) -> set[Weight]:
    """The weights whose external tensor nothing else can observe."""
    own_users: Counter[int] = Counter()
    for weight in assigned:  # `external`, and the parameter if it is bound.
        own_users[get_storage_id(_get_external(weight))] += 1 if weight.view is None else 2

    def is_private(tensor: torch.Tensor) -> bool:
        # A storage that is not resizable wraps memory of another library, such as NumPy. Old
        # versions of torch cannot tell.
        is_resizable = getattr(tensor.untyped_storage(), "resizable", lambda: False)()
        return is_resizable and not _is_aliased(tensor, own_users)

    return {w for w in assigned if not w.has_all_experts and is_private(_get_external(w))}
