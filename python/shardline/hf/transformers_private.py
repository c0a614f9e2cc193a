"""Every use of transformers' private names. Importing it checks the version and the names."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from packaging.version import Version
from torch import nn

from shardline import _native

_VERSION = Version(transformers.__version__).release
if _VERSION < (5, 3):
    raise _native.UsageError(
        f"transformers {transformers.__version__} is installed, but Shardline requires 5.3 or "
        "newer. Run: pip install --upgrade transformers"
    )

from transformers import core_model_loading, modeling_utils  # noqa: E402

from shardline._checkpoint.export.patching import Patches  # noqa: E402
from shardline._core.engine import Engine  # noqa: E402
from shardline._core.lr_scheduler import has_schedule  # noqa: E402

if TYPE_CHECKING:
    from transformers import Trainer as TrainerBase
else:
    TrainerBase = object


def _require_names(owner: Any, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise _native.UsageError(
            f"transformers {transformers.__version__} has no {owner.__name__}.{missing[0]}, which "
            "Shardline requires. Install a supported version: pip install 'shardline[hf]'"
        )


_require_names(core_model_loading, "set_param_for_module")
_require_names(modeling_utils, "safe_open", "revert_weight_conversion")
_require_names(modeling_utils.PreTrainedModel, "set_use_kernels")


@contextlib.contextmanager
def intercept_loading(
    on_tensor: Callable[[Any, str, torch.Tensor], torch.Tensor],
    on_loaded: Callable[[Any], None],
    open_file: Callable[..., Any],
) -> Iterator[None]:
    """Hooks into from_pretrained.

    Args:
        on_tensor: Takes the model, a key and its values. Returns the tensor to assign.
        on_loaded: Takes the model, before kernels are selected by its device.
        open_file: Replaces safetensors.safe_open.
    """
    set_parameter: Any = core_model_loading.set_param_for_module
    set_use_kernels: Any = modeling_utils.PreTrainedModel.set_use_kernels

    def set_parameter_hook(model: Any, key: str, values: Any, *args: Any, **kwargs: Any) -> None:
        set_parameter(model, key, on_tensor(model, key, values), *args, **kwargs)

    def set_use_kernels_hook(model: Any, *args: Any, **kwargs: Any) -> Any:
        on_loaded(model)
        return set_use_kernels(model, *args, **kwargs)

    replacements = (
        (core_model_loading, "set_param_for_module", set_parameter_hook),
        (modeling_utils.PreTrainedModel, "set_use_kernels", set_use_kernels_hook),
        (modeling_utils, "safe_open", open_file),
    )
    variable = "HF_DEACTIVATE_ASYNC_LOAD"  # Otherwise all tensors would be read at once.
    with contextlib.ExitStack() as cleanup:
        for owner, name, replacement in replacements:
            cleanup.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        cleanup.callback(os.environ.update, {k: v for k, v in os.environ.items() if k == variable})
        cleanup.callback(os.environ.pop, variable)
        os.environ[variable] = "1"
        yield


def enable_synced_generation(module: nn.Module) -> Callable[[], object]:
    """Makes synced_gpus the default of generate(). Returns a function that reverts that."""
    attributes = vars(module)
    attributes["_is_fsdp_managed_module"] = True
    return lambda: attributes.pop("_is_fsdp_managed_module", None)


class TrainerOverrides(TrainerBase):
    """The Trainer's private methods, in terms of the abstract methods at the end."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        names = [name for name in vars(TrainerOverrides) if name[0] == "_" and name[1] != "_"]
        names.remove("_precompute_ref_logps")  # Of TRL.
        _require_names(transformers.Trainer, *names)

    # The _save that write_model_files() calls. It is set while the engine exports the model.
    traced_save: Callable[[str], None] | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.engine is None:
            return super().save_model(output_dir, _internal_call)
        with Patches() as patches:
            # An instance attribute also precedes the _save of a class that derives from the mixin.
            export = functools.partial(self.export_through, self._save)
            patches.set_attribute(self, "_save", export)
            # Before 5.23, only the rank with should_save calls _save, but an export is collective.
            if not self.args.should_save and _VERSION < (5, 23):
                self._save(output_dir)
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        self.export_through(super()._save, output_dir, state_dict)

    def export_through(
        self, save: Callable[..., None], output_dir: str | None = None, state_dict: Any = None
    ) -> None:
        """Exports what `save`, an implementation of _save, writes."""
        if self.engine is None or state_dict is not None or self.traced_save is not None:
            return save(output_dir, state_dict)
        self.traced_save = save
        try:
            self.checkpointer.save_model(output_dir or str(self.args.output_dir))
        finally:
            self.traced_save = None

    def write_model_files(self, directory: str) -> None:
        assert self.traced_save is not None
        self.traced_save(directory)

    def has_custom_save(self) -> bool:
        """Whether a subclass overrides _save, and so may omit parts of the model on purpose."""
        owners = {cls for cls in type(self).__mro__ if "_save" in vars(cls)}
        return bool(owners - {TrainerOverrides, transformers.Trainer})

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self.checkpointer.saving_checkpoint():
            super()._save_checkpoint(model, trial)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.checkpointer.wait_for_checkpoint()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.checkpointer.save_state(Path(output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The engine is not open yet, so the weights are loaded with the optimizer."""
        self.checkpointer.check_resumable(Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.checkpointer.load_state(Path(checkpoint), with_scheduler=True)

    def _load_best_model(self) -> None:
        checkpoint = Path(str(self.state.best_model_checkpoint))
        self.checkpointer.load_state(checkpoint, with_scheduler=False)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine moves it, one unit at a time."""

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self.discard_stale_optimizer()
        return super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        """Training calls it after creating the optimizer, and evaluation before its first batch."""
        self.shard_model(for_training=training)
        return self.model

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's preference trainers run the model here, from their constructors."""
        self.shard_model(for_training=False)
        return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def _prepare_input(self, data: Any) -> Any:
        return self.accelerator.cast_input(super()._prepare_input(data))

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The engine clips inside its step."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """The norm is known only after the step, in time for the log."""

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kw: Any) -> None:
        self.checkpointer.poll_checkpoint()
        report = self.accelerator.last_step_report
        super()._maybe_log_save_evaluate(tr_loss, report and report.grad_norm, *args, **kw)

    def _get_learning_rate(self) -> float:
        engine = self.engine
        if engine and engine.last_step_report and has_schedule(engine.config):
            return float(engine.last_step_report.lr)
        return super()._get_learning_rate()

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler = self.create_config_scheduler(num_training_steps, optimizer)
            self._created_lr_scheduler = True  # The next train() then creates a new one.
        return super().create_scheduler(num_training_steps, optimizer)

    if TYPE_CHECKING:  # TrainerMixin defines these.
        checkpointer: Any
        lr_scheduler: Any

        @property
        def engine(self) -> Engine | None: ...
        def discard_stale_optimizer(self) -> None: ...
        def shard_model(self, *, for_training: bool) -> None: ...
        def create_config_scheduler(self, step_count: int, optimizer: Any) -> Any: ...
