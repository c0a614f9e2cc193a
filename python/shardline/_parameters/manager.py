"""The life cycle of a model's parameters, from the creation of the engine until it is closed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from shardline import _native
from shardline._moe.experts import SplitExperts
from shardline._parameters.broadcast import broadcast_buffers, broadcast_seed
from shardline._parameters.external_storage import (
    ExternalStorage,
    is_in_shared_memory,
    keep_aliased_storage,
)
from shardline._parameters.layout import Layout
from shardline._parameters.meta_init import MetaTensors, run_initializers, seeded_rng
from shardline._parameters.sharded_parameter import create_sharded_class
from shardline._parameters.unshard import UnshardManager
from shardline._parameters.validation import ModelValidator
from shardline._parameters.weight import Weight
from shardline._utils.tensors import to_dlpack_capsule
from shardline._utils.torch_private import disable_torch_function, get_version, increment_versions

ParameterWriter = Callable[[nn.Parameter, torch.Tensor], None]

_SHARDED_MESSAGE = (
    "is sharded, and this call cannot all-gather it. Pass it parameter.detach(), or make the call "
    "inside engine.gathered()."
)
_UPDATING_MESSAGE = (
    "is being updated, and this call cannot wait for that. Pass it parameter.detach(), or call "
    "engine.synchronize() first."
)


@dataclass(frozen=True)
class DeferredWeights:
    """Values that are loaded only after the model has been sharded.

    Attributes:
        meta_tensors: The model's tensors that have no values yet.
        load: Calls its argument with each such parameter and its full values, alike on all ranks.
    """

    meta_tensors: MetaTensors
    load: Callable[[ParameterWriter], None]


class ParameterManager:
    """Keeps the model's parameters and the engine's storage consistent."""

    def __init__(
        self, native: _native.Engine, layout: Layout, config: _native.Config, device: torch.device
    ) -> None:
        self.unshard = UnshardManager(native, layout, config)
        self.experts = SplitExperts(native, layout)
        # Below stage 3: whether the update continues after step() has returned.
        self.overlaps_update = config.overlaps_offload and not self.unshard.shards_weights
        self._native = native
        self._layout = layout
        self._device = device
        self.validator = ModelValidator(layout)
        self._external = ExternalStorage(native, layout.weights, self.unshard)
        self._trained = [weight for weight in layout.weights if weight.group is not None]
        self._trained_parameters = [weight.parameter for weight in self._trained]
        self._versions: list[int] = []
        self._is_closed = False

    def shard_parameters(
        self, meta_tensors: MetaTensors, load: Callable[[ParameterWriter], None] | None
    ) -> None:
        """Without `load`, the modules' initializers give `meta_tensors` their values."""
        with torch.inference_mode(False):  # A tensor created in that mode cannot be trained.
            # Buffers first, so that the model keeps its weights if they differ between ranks.
            broadcast_buffers(self._native, self._layout, self._device)
            aliased = keep_aliased_storage(
                [weight for weight in self._layout.weights if weight.parameter not in meta_tensors]
            )
            self._move_to_engine(meta_tensors)
            aliased = [weight for weight in aliased if weight.external is not None]
            self._external.copy_back("Engine()", aliased)  # Rank 0's values.
            if meta_tensors:
                try:
                    load(self._write_parameter) if load else self._run_initializers(meta_tensors)
                except Exception:
                    self._restore_given_values(meta_tensors)
                    raise
                self.reshard_units()
                # An initializer may have replaced a buffer.
                broadcast_buffers(self._native, self._layout, self._device)
        self._record_versions()

    def restore_parameters(self, *, gather: bool) -> None:
        """For close(). At stage 3 the parameters keep their values only with `gather`."""
        if gather:
            self.unshard.verify_replicas()
            self.unshard.unshard_all()
            self.unshard.detect_assignments(self._layout.weights)
            self.experts.join(self.experts.weights)
        elif self.overlaps_update:
            self._unshard_unless_failed()
        self.unshard.close(keep_weights=gather)
        self._is_closed = True

    def reshard_units(self) -> None:
        if self.unshard.shards_weights:
            self.unshard.reshard_unreferenced()

    @contextmanager
    def gather(self, weights: list[Weight], *, write: bool) -> Iterator[None]:
        """See Engine.gathered."""
        if self.unshard.is_suspended:  # The model's lazy parameters are readable as they are.
            yield
            return
        experts = self.experts.get_module_weights(weights)
        states = self.unshard.get_states(weights + experts)
        held = [weight for state in states for weight in state.unit.weights]
        with self.unshard.hold(states):
            self.unshard.detect_assignments(held)
            if not write and not self._is_closed:
                self.unshard.verify_replicas()
            with self.experts.join_temporarily(experts):
                yield
                self.unshard.detect_assignments(held)
                if write:
                    self._broadcast_weights(held)
                elif not self._is_closed:
                    self.unshard.verify_replicas()

    @contextmanager
    def prepare_update(self) -> Iterator[None]:
        """Validates the model, and yields for the native step."""
        self.experts.check_are_split("step()")
        self.validator.validate_for_step()
        self._detect_writes()
        with self._external.flush("step()", self._layout.weights, changes_frozen=False):
            if self.unshard.shards_weights or self.overlaps_update:
                self.unshard.reshard_unreferenced()
            yield
        self._increment_versions(self._trained_parameters)

    @contextmanager
    def prepare_read(self, operation: str) -> Iterator[None]:
        """Yields for `operation`, which reads the engine's storage."""
        self._detect_writes()
        with self._external.expose(operation):
            yield

    def wait_for_renormalized_weights(self) -> None:
        """Follows an asynchronous save. An embedding with max_norm writes its weight in forward."""
        modules = [] if self.unshard.shards_weights else self._layout.model.modules()
        embeddings = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        weights = (
            self._layout.by_id.get(id(m.weight)) for m in embeddings if m.max_norm is not None
        )
        for state in self.unshard.get_states(filter(None, weights)):
            self.unshard.unshard(state)

    @contextmanager
    def prepare_load(self) -> Iterator[None]:
        """If the load fails halfway, the parameters remain ShardedParameters, which report it."""
        self.experts.check_are_split("load()")
        self.unshard.detect_assignments(self._layout.weights)
        self.unshard.reshard_unreferenced()
        try:
            yield
        finally:
            if not self.unshard.shards_weights:
                self._unshard_unless_failed()
        shared = []  # Another process may be reading these.
        for weight in self._layout.weights:
            if weight.external is not None and is_in_shared_memory(weight.external):
                shared.append(weight)
            elif weight.external is not None:
                weight.drop_external()
        self._external.copy_back("load()", shared)
        self._increment_versions([weight.parameter for weight in self._layout.weights])

    def _detect_writes(self) -> None:
        """The engine's checksums miss a write that leaves every bit of a 16-bit weight the same."""
        self.unshard.detect_assignments(self._layout.weights)
        previous = self._versions
        self._record_versions()
        if self._versions != previous:
            rows = zip(self._trained, previous, self._versions, strict=True)
            self._native.mark_written([weight.index for weight, old, new in rows if old != new])

    def _record_versions(self) -> None:
        with disable_torch_function():
            self._versions = list(map(get_version, self._trained_parameters))

    def _increment_versions(self, parameters: list[nn.Parameter]) -> None:
        """Invalidates what torch has derived from values that the engine has since overwritten."""
        increment_versions(parameters)
        torch.clear_autocast_cache()
        self._record_versions()

    def _broadcast_weights(self, weights: list[Weight]) -> None:
        """Replaces `weights`, which are those of entire units, by rank 0's."""
        joined = [weight for weight in weights if weight.has_all_experts]
        with self._external.flush("gathered(write=True)", weights, changes_frozen=True):
            self.experts.scatter_from_rank_zero(joined)
            for state in self.unshard.get_states(weights):
                self._native.broadcast_weights(state.unit.index)
            self.experts.gather_again(joined)

    def _unshard_unless_failed(self) -> None:
        with contextlib.suppress(_native.Error):  # Each ShardedParameter then reports the failure.
            self.unshard.unshard_all()

    def _move_to_engine(self, meta_tensors: MetaTensors) -> None:
        """Moves one unit at a time, so that only one is ever in memory twice."""
        get_class = functools.cache(lambda original: create_sharded_class(original, self.unshard))
        message = _SHARDED_MESSAGE if self.unshard.shards_weights else _UPDATING_MESSAGE
        for state in self.unshard.states:
            parameters = [weight.parameter for weight in state.unit.weights]
            was_on_device = any(parameter.device == self._device for parameter in parameters)
            self._native.initialize(
                state.unit.index,
                [
                    p.numel() if p in meta_tensors else to_dlpack_capsule(p.to(self._device))
                    for p in parameters
                ],
            )
            for weight in state.unit.weights:
                weight.attach(
                    self._native, self._device, get_class(type(weight.parameter)), message
                )
            if not self.unshard.shards_weights:
                self.unshard.unshard(state)
            if was_on_device and self._device.type == "cuda":
                torch.cuda.empty_cache()  # The engine allocates from the driver.

    def _write_parameter(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        index = self._layout.by_id[id(parameter)].index
        self._native.initialize_parameter(index, to_dlpack_capsule(values.to(self._device)))

    def _run_initializers(self, meta_tensors: MetaTensors) -> None:
        # All ranks use one seed, but different GPU models may generate different numbers, so rank
        # 0's values are broadcast. Ranks with experts of their own must use different seeds.
        offset = self._native.get_expert_parallel_rank() if self._layout.local_names else 0
        with seeded_rng(broadcast_seed(self._native) + offset, self._device):
            run_initializers(
                self._layout, meta_tensors, lambda unit: self.gather(unit.weights, write=True)
            )

    def _restore_given_values(self, meta_tensors: MetaTensors) -> None:
        """After a failed start, unshards the parameters that came with values, if possible."""
        for state in self.unshard.states:
            if all(weight.parameter in meta_tensors for weight in state.unit.weights):
                for weight in state.unit.weights:
                    weight.set_guarded(False)
            else:
                with contextlib.suppress(_native.Error):
                    self.unshard.unshard(state)
        with contextlib.suppress(_native.Error):
            self.experts.join(w for w in self.experts.weights if w.parameter not in meta_tensors)
