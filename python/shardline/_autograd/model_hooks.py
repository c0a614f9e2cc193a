"""Registers and removes all of an engine's hooks."""

from shardline import _native
from shardline._autograd.backward_hooks import BackwardHooks
from shardline._autograd.encoder_hooks import register_encoder_hooks
from shardline._autograd.unit_hooks import UnitHooks
from shardline._autograd.update_hooks import register_update_hooks
from shardline._parameters.layout import Layout
from shardline._parameters.manager import ParameterManager


class ModelHooks:
    def __init__(
        self, native: _native.Engine, layout: Layout, parameters: ParameterManager, owner: object
    ) -> None:
        """Through the hooks, the model keeps `owner` alive."""
        self._owner = owner
        self._parameters = parameters
        unshard = parameters.unshard
        is_collective = unshard.shards_weights or native.get_expert_parallel_size() > 1
        self.backward = BackwardHooks(
            native, layout, self.release_units, is_collective=is_collective
        )
        self.units = UnitHooks(layout, unshard, self.backward.queue_final_callback)

        self._handles = list(self.backward.register_hooks())
        self._expert_handles = parameters.experts.register_hooks()
        if is_collective:
            self._handles += self.units.register_hooks()
        if parameters.overlaps_update:
            self._handles += register_update_hooks(unshard)
        self._handles += register_encoder_hooks(layout, unshard)

    def release_units(self) -> None:
        """Ends all use of units by backward passes."""
        self.units.release_units()
        self._parameters.reshard_units()
        self._parameters.unshard.guard_resident_units()

    def remove(self, *, keep_expert_hooks: bool) -> None:
        """Without the expert hooks, a rank's experts would compute as if they were all."""
        self.backward.gradients.reset()
        for handle in self._handles + ([] if keep_expert_hooks else self._expert_handles):
            handle.remove()
