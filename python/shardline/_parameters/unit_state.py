"""Whether a unit's parameters have their values, and who requires that."""

import enum

import torch

from shardline import _native
from shardline._parameters.layout import Unit
from shardline._utils.torch_private import disable_functorch


class UnitStatus(enum.Enum):
    # The parameters are ShardedParameters without values. Below stage 3: an update is in flight.
    SHARDED = enum.auto()
    # They are ShardedParameters with values, so that operations on them are still intercepted.
    INTERCEPTED = enum.auto()
    # They are plain parameters. At stage 3: only while a forward or backward pass runs.
    UNSHARDED = enum.auto()


class UnitState:
    """Only the UnshardManager changes it.

    Attributes:
        ref_count: The forward calls, backward passes and contexts that require the values.
        may_have_aliases: Whether code outside forward and backward has had access to the values.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.status = UnitStatus.SHARDED
        self.ref_count = 0
        self.may_have_aliases = False
        self._indices = [weight.index for weight in unit.weights]

    def to_unsharded(self, native: _native.Engine) -> None:
        """`native` must have acquired the unit."""
        if self.status is UnitStatus.SHARDED:
            # A tensor that is created in inference mode could not be trained later.
            with torch.inference_mode(False), disable_functorch():
                views = native.get_weights(self._indices)
                for weight, view in zip(self.unit.weights, views, strict=True):
                    weight.bind(view)
        elif self.status is UnitStatus.INTERCEPTED:
            for weight in self.unit.weights:
                weight.set_guarded(False)
        self.status = UnitStatus.UNSHARDED

    def to_guarded(self) -> None:
        for weight in self.unit.weights:
            weight.set_guarded(True)
        self.status = UnitStatus.INTERCEPTED

    def to_sharded(self) -> None:
        with disable_functorch():
            for weight in self.unit.weights:
                weight.unbind(track_aliases=self.may_have_aliases)
        self.status = UnitStatus.SHARDED
        self.may_have_aliases = False
