"""The public Engine."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import nn

from shardline import _native
from shardline._autograd.model_hooks import ModelHooks
from shardline._checkpoint.checkpointer import Checkpoints
from shardline._checkpoint.export.trace import SaveOptions
from shardline._checkpoint.exporter import Exporter
from shardline._config import ConfigSource, load_config, print_notes
from shardline._core import registry
from shardline._core.lr_scheduler import has_config_scheduler, has_schedule
from shardline._core.optimizer import ParamGroups, convert_optimizer
from shardline._core.startup import check_model, create_native_engine, prepare_optimizer
from shardline._distributed.comm_hook import CommHook, Hook
from shardline._moe.dispatch import all_to_all
from shardline._parameters.layout import Layout
from shardline._parameters.manager import DeferredWeights, ParameterManager
from shardline._parameters.meta_init import MetaTensors
from shardline._utils.error_scope import collective_error_scope
from shardline._utils.paths import Directory
from shardline._utils.tensors import to_dlpack_capsule


class Engine:
    """Shards a model in place, and trains it with Adam.

    Every rank starts from rank 0's weights and buffers, and the model moves to `device`. All ranks
    must make the same calls in the same order, except stats() and close() without `gather`.

    Args:
        model: If it is on the meta device, it is initialized one unit at a time.
        config: The path of a config file, a dict, or the result of load_config().
        param_groups: As in torch.optim. By default all parameters form one group.
        optimizer: A torch.optim.Adam or AdamW without state, instead of `param_groups`. It becomes
            `engine.optimizer`, and its type replaces the config's.
        deferred_weights: For from_pretrained(), which loads the weights after sharding.

    Raises:
        ConfigError: The config is malformed or cannot be satisfied.
        UsageError: The model or the optimizer is not supported, or belongs to another engine.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ConfigSource,
        *,
        param_groups: ParamGroups | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        deferred_weights: DeferredWeights | None = None,
    ) -> None:
        self.config = load_config(config)
        check_model(model)
        meta_tensors = deferred_weights.meta_tensors if deferred_weights else MetaTensors()
        with meta_tensors.materialize_unless_failed(model):
            optimizer, self.config = prepare_optimizer(model, self.config, param_groups, optimizer)
            groups = enumerate(optimizer.param_groups)
            group_indices = {id(p): index for index, group in groups for p in group["params"]}
            self._layout = Layout(model, self.config, group_indices)
            self._native, self.device = create_native_engine(self._layout, self.config)
            self._finalizer = weakref.finalize(self, self._native.close)
            self.rank = self._native.rank()
            self.world_size = self._native.world_size()
            self.expert_rank = self._native.get_expert_parallel_rank()
            self.expert_size = self._native.get_expert_parallel_size()
            self.uses_loss_scaling = self._native.uses_loss_scaling()
            if self.rank == 0:
                print_notes(self.config)
            self._parameters = ParameterManager(
                self._native, self._layout, self.config, self.device
            )
            try:
                load = deferred_weights.load if deferred_weights else None
                self._parameters.shard_parameters(meta_tensors, load)
            except BaseException:
                self._finalizer()  # The other ranks then get an error at once.
                raise

        self.last_step_report: _native.StepReport | None = None
        self.last_load_report: _native.LoadReport | None = None
        self.is_stepping = False  # Inside step(), as opposed to a direct optimizer.step().
        self._hooks = ModelHooks(self._native, self._layout, self._parameters, owner=self)
        self._close_hooks: list[Callable[[], object]] = []
        self.optimizer = convert_optimizer(optimizer)
        self.optimizer.attach(
            self._native, self.config, self._run_step, self._hooks.backward.zero_grad
        )
        self._exporter = Exporter(self._native, self._layout, self._parameters)
        self._checkpoints = Checkpoints(
            self._native, self._layout, self.optimizer, self.device, self._exporter
        )
        registry.register_engine(self, self._layout.by_id)

    @property
    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False) -> None:
        """Adds the gradient of `loss` to the step's. Nothing divides by the number of calls."""
        with self._begin_call():
            self._hooks.backward.run_backward(loss, registry.is_managed, retain_graph=retain_graph)

    def step(self) -> _native.StepReport:
        """Clips, applies and clears the gradient, averaged over ranks. Skips a non-finite one.

        Raises:
            UsageError: The program has changed the model, a gradient or the optimizer in a way that
                the engine cannot follow. Nothing has been updated.
        """
        self.is_stepping = True
        try:
            self.optimizer.step()  # torch's schedulers and step hooks observe this call.
        finally:
            self.is_stepping = False
        return cast(_native.StepReport, self.last_step_report)

    def no_sync(self) -> AbstractContextManager[None]:
        """For all but a step's last backward pass. Stages 0 and 1 then defer communication."""
        return self._hooks.backward.no_sync()

    def hide_gradients(self) -> None:
        """Sets `.grad` to None until the next backward pass, but keeps the step's gradients."""
        self._hooks.backward.sync_gradient_state()
        self._hooks.backward.gradients.hide_placeholders()

    def gathered(
        self,
        params: torch.Tensor | str | Iterable[torch.Tensor | str] | None = None,
        *,
        write: bool = False,
    ) -> AbstractContextManager[None]:
        """A context in which parameters have their full values.

        Args:
            params: Parameters or their names. By default, all.
            write: Whether all ranks take rank 0's values when the context ends. A write that all
                ranks make alike is kept without it.
        """
        if isinstance(params, torch.Tensor | str):
            params = [params]
        layout = self._layout
        weights = layout.weights if params is None else list(map(layout.find_weight, params))
        return self._parameters.gather(weights, write=write)

    def register_comm_hook(self, state: object, hook: Hook) -> None:
        """As in DDP: `hook(state, bucket)` returns a future of the bucket's averaged gradient."""
        comm_hook = CommHook(state, hook, self._layout.weights, self.config.timeout)
        # Two libraries' collectives can deadlock a GPU, and the program's may use the hook's group.
        overlaps_backward = self.device.type == "cpu" and self.expert_size == 1
        self._hooks.backward.sync_gradient_state()
        self._native.register_comm_hook(comm_hook, overlaps_backward)
        self._comm_hook = comm_hook
        comm_hook.create_process_groups(self.expert_size)

    def register_close_hook(self, hook: Callable[[], object]) -> None:
        """close() calls `hook` last."""
        self._close_hooks.append(hook)

    def all_to_all(
        self, rows: torch.Tensor, counts: Sequence[int] | torch.Tensor
    ) -> tuple[torch.Tensor, list[int]]:
        """For a custom expert layer: sends `counts[i]` rows to the rank with `expert_rank` i.

        Gradients return the same way, so the result must reach the loss on all ranks, even if it
        is empty.

        Returns:
            The received rows in the order of their ranks, and the count from each rank.
        """
        return all_to_all(self._native, rows, counts)

    def full_grad(self, name: str) -> torch.Tensor:
        """The full fp32 gradient that the next step would clip and apply. Zero if it is unused."""
        self._hooks.backward.sync_gradient_state()
        weight = self._layout.find_weight(name)
        gradient = _create_host_tensor(weight.shape)
        self._native.full_grad(weight.index, to_dlpack_capsule(gradient))
        return gradient

    def full_state(self, name: str) -> dict[str, Any]:
        """Full fp32 copies of "master", "exp_avg" and "exp_avg_sq", and the count "step"."""
        self._hooks.backward.abort_failed_backward()
        weight = self._layout.find_weight(name)
        keys = ("master", "exp_avg", "exp_avg_sq")
        state = {key: _create_host_tensor(weight.shape) for key in keys}
        with self._parameters.prepare_read("full_state()"):
            step = self._native.full_state(weight.index, *map(to_dlpack_capsule, state.values()))
        return {**state, "step": step}

    def save(
        self,
        directory: Directory,
        extra: object = None,
        *,
        blocking: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> _native.SaveHandle:
        """Writes a checkpoint. An existing one stays valid until the new one is complete.

        Args:
            directory: All ranks must have access to it.
            extra: This rank's own numbers, strings, tensors, and containers of those.
            blocking: If false, the shards are written while training continues.
            exclude_frozen_parameters: Whether to store only checksums of the frozen parameters.

        Returns:
            A handle whose wait() returns when the checkpoint is complete.

        Raises:
            UsageError: `extra` cannot be serialized, or `directory` is a URL.
            CheckpointError: This or the previous save could not write. Training can continue.
        """
        with self._begin_checkpoint_call(), self._parameters.prepare_read("save()"):
            handle = self._checkpoints.save(
                directory,
                extra,
                self._hooks.backward.get_pending_state(),
                blocking=blocking,
                exclude_frozen_parameters=exclude_frozen_parameters,
            )
            if not blocking:
                self._parameters.wait_for_renormalized_weights()
            return handle

    def load(self, directory: Directory, *, weights_only: bool = False) -> Any:
        """Resumes from a checkpoint of any world size, stage, tier and precision.

        Args:
            directory: That of a save().
            weights_only: Whether to load only the parameters, their masters and the buffers.

        Returns:
            The `extra` that was passed to save().

        Raises:
            CheckpointError: The checkpoint is missing, corrupt, or of another model.
        """
        with self._begin_checkpoint_call():
            self._hooks.release_units()
            with self._parameters.prepare_load():
                state = self._checkpoints.load(directory, weights_only=weights_only)
            self.last_load_report = state.report
            self._hooks.backward.restore_pending_state(
                state.report, state.training.get("gradients")
            )
            if not weights_only:
                self.optimizer.mark_has_state()
            uses_base_lr = has_schedule(self.config) and has_config_scheduler(state.extra)
            self._checkpoints.restore(state, weights_only=weights_only, uses_base_lr=uses_base_lr)
            return state.extra

    def compute_frozen_checksums(self) -> dict[str, int]:
        """The checksum of each managed parameter that exclude_frozen_parameters would omit."""
        with (
            self._begin_checkpoint_call(),
            self._parameters.prepare_read("compute_frozen_checksums()"),
        ):
            return self._checkpoints.compute_frozen_checksums()

    def export(self, directory: Directory, dtype: torch.dtype | None = None) -> None:
        """Writes what the model's save_pretrained() would, or else its state dict, atomically."""
        self.export_with(directory, SaveOptions(), dtype)

    def export_with(
        self, directory: Directory, options: SaveOptions, dtype: torch.dtype | None = None
    ) -> None:
        """For the Trainer: export() with another save function."""
        with self._begin_call():
            self._parameters.validator.validate_for_export()
            with self._parameters.prepare_read("export()"):
                self._exporter.export(directory, dtype, options)

    def collective_error_scope(self, label: str) -> AbstractContextManager[None]:
        """A context for rank-local work that raises on all ranks if it raises on any.

        Args:
            label: Completes "Rank 1 failed while". It must be equal on all ranks.

        Raises:
            CheckpointError: The body raised on another rank. Training can continue.
        """
        return collective_error_scope(self._native, label)

    def set_device_memory(self, budget: int | str) -> None:
        """Resizes this rank's cache of offloaded state in device memory, between steps.

        Args:
            budget: The new `offload.device_memory`: bytes, or a string such as "8GiB" or "50%".

        Raises:
            UsageError: The config does not set that key, gradients await a step, or the device ran
                out of memory. The previous budget remains.
            ConfigError: `budget` is malformed.
        """
        self._native.set_device_memory(str(budget))

    def synchronize(self) -> None:
        """Waits for all of this rank's asynchronous work."""
        self._native.synchronize()
        if self._parameters.overlaps_update:
            self._parameters.unshard.unshard_all()

    def stats(self) -> dict[str, Any]:
        """This rank's counters since the start, and the back ends in use."""
        return self._native.stats()

    def close(self, gather: bool = False) -> None:
        """Frees the optimizer state, threads and files, and removes the hooks from the model.

        Discards gradients that await a step. At stage 3 it also frees the weights, unless all ranks
        pass `gather`. It waits for an asynchronous save.

        Raises:
            CheckpointError: That save failed. The engine is still open, so it can save again.
        """
        if self.is_closed:
            return
        self._checkpoints.wait_for_save()
        self._hooks.units.abort_forward()
        self._parameters.restore_parameters(gather=gather)
        self._finalizer()
        self._hooks.remove(keep_expert_hooks=not gather)
        self.optimizer.is_closed = True
        registry.unregister_engine(self._layout.by_id)
        for hook in self._close_hooks:
            hook()

    def _run_step(self) -> None:
        backward = self._hooks.backward
        with self._begin_call():
            hyperparameters = self.optimizer.get_hyperparameters()
            backward.prepare_step()
            self._hooks.release_units()
            with self._parameters.prepare_update():
                try:
                    self.last_step_report = self._native.step(hyperparameters)
                except (_native.SkippedStepsError, UserWarning):  # A filter may raise the warning.
                    backward.gradients.reset()
                    raise
                backward.gradients.end_step()
                self.optimizer.mark_has_state()
            if (
                self.uses_loss_scaling
                and backward.ungrouped.weights
                and self.last_step_report.skipped
            ):
                backward.ungrouped.discard()

    @contextmanager
    def _begin_call(self) -> Iterator[None]:
        """Excludes other threads, and cleans up after a forward or backward pass that raised."""
        if self.is_closed:
            raise _native.UsageError("This engine is closed.")
        unshard = self._parameters.unshard
        with unshard.thread_guard:
            self._hooks.backward.abort_failed_backward()
            self._hooks.units.abort_forward()
            try:
                yield
            finally:
                unshard.guard_resident_units()

    @contextmanager
    def _begin_checkpoint_call(self) -> Iterator[None]:
        with self._begin_call():
            self._parameters.validator.validate_for_checkpoint()
            yield


def _create_host_tensor(shape: torch.Size) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
