"""What initialize() returns: an Engine behind the calls that DeepSpeed scripts make."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._core.engine import Engine
from shardline._deepspeed import checkpoint_files as _tagged_saves
from shardline._deepspeed.accumulation import AccumulationWindow
from shardline._deepspeed.engine_state import create_extra, load_engine
from shardline._deepspeed.optimizer import extend_optimizer
from shardline._deepspeed.unsupported import format_missing_attribute
from shardline._hooks import create_weak_hook
from shardline._utils.paths import Directory, to_path
from shardline.comm import get_local_rank


class DeepSpeedEngine(nn.Module):
    """Call it, then `backward` and `step`, for every micro-batch. A step acts only on a boundary.

    `module` is the model, whose attributes also show through. `core` is the shardline.Engine.
    """

    def __init__(
        self,
        model: nn.Module,
        core: Engine,
        config: _native.Config,
        batch: _native.Batch | None,
        scheduler: Any,
        *,
        trains: bool,
    ) -> None:
        super().__init__()
        self.module = model
        self.core = core
        self._optimizer = extend_optimizer(core)
        self.optimizer = self._optimizer if trains else None
        self.lr_scheduler = scheduler
        self.training_dataloader: Any = None
        self.device = core.device
        self.global_rank = core.rank
        self.local_rank = get_local_rank()
        self.world_size = core.world_size
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._config = config
        self._batch = batch
        self._window = AccumulationWindow(core, self._optimizer, self.gradient_accumulation_steps())
        self._boundary_override: bool | None = None
        self._was_step_applied = False
        self._grad_norm: float | None = None
        if self.gradient_accumulation_steps() > 1:
            handle = self._optimizer.register_step_pre_hook(
                create_weak_hook(self._reject_direct_step)
            )
            core.register_close_hook(handle.remove)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._config.deepspeed and self._config.deepspeed.casts_inputs:
            args, kwargs = _cast_to_half((args, kwargs))
        return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradient of `loss` over the accumulation count, and returns that quotient."""
        self._check_trains()
        self._window.begin_backward()
        if scale_wrt_gas and self.gradient_accumulation_steps() > 1:
            loss = loss.float() / self.gradient_accumulation_steps()
        with (
            contextlib.nullcontext() if self.is_gradient_accumulation_boundary() else self.no_sync()
        ):
            self.core.backward(loss, retain_graph=retain_graph)
        self._window.has_backward = True
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Ends a micro-batch. On a boundary it updates, and then steps the scheduler."""
        self._check_trains()
        if not self._window.has_backward and self.gradient_accumulation_steps() > 1:
            raise _native.UsageError(
                "step() must follow this engine's backward(loss). A plain loss.backward(), or "
                "another engine's, is not divided by its gradient_accumulation_steps."
            )
        boundary = self.is_gradient_accumulation_boundary()
        self._was_step_applied = False
        if boundary:
            self._apply_update(lr_kwargs or {})
        self._window.end_micro_batch(is_boundary=boundary)
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.core.optimizer.zero_grad()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with self.core.no_sync():
            yield

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next step() updates."""
        if self._boundary_override is not None:
            return self._boundary_override
        return self._window.get_position(self.micro_steps) == self._window.length - 1

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Overrides the count until the next call. None goes back to counting."""
        self._boundary_override = is_boundary

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def get_global_grad_norm(self) -> float | None:
        """Of the last boundary, before clipping."""
        return self._grad_norm

    @property
    def cur_scale(self) -> float:
        """The loss scale of the next backward."""
        return self._optimizer.cur_scale

    def get_lr(self) -> list[float]:
        """Each group's rate for the next update."""
        return [group["lr"] for group in self.core.optimizer.param_groups]

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation if self._batch else 1

    def train_batch_size(self) -> int:
        return self._get_batch().total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._get_batch().micro

    def gradient_clipping(self) -> float:
        return self._config.max_grad_norm or 0.0

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.deepspeed is None or self._config.deepspeed.gathers_on_save

    def fp16_enabled(self) -> bool:
        return self._config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._config.precision == "bf16"

    def save_checkpoint(
        self,
        save_dir: Directory,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves into save_dir/tag, by default global_step<N>. All ranks call it."""
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        self.core.save(
            Path(save_dir, name),
            create_extra(self, self._window, client_state),
            exclude_frozen_parameters=exclude_frozen_parameters,
        )
        if save_latest:
            _tagged_saves.write_latest(self.core, to_path(save_dir), name)
        return True

    def load_checkpoint(
        self,
        load_dir: Directory,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: object = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the path and the client state; or twice None, with no tag and no `latest`.

        The parameters must match the checkpoint's, whatever `load_module_strict` says.
        """
        if custom_load_fn:
            raise _native.UsageError(
                "Shardline does not support custom_load_fn. Load with load_module_only=True, or "
                "call engine.module.load_state_dict()."
            )
        name = _tagged_saves.read_latest(to_path(load_dir)) if tag is None else str(tag)
        if name is None:
            return None, None
        client_state = load_engine(
            self,
            self._window,
            Path(load_dir, name),
            loads_counters=not load_module_only,
            loads_optimizer=load_optimizer_states and not load_module_only,
            loads_scheduler=load_lr_scheduler_states and not load_module_only,
        )
        return str(Path(load_dir, name)), client_state

    def save_16bit_model(
        self,
        save_dir: Directory,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the weights, in their own dtypes, for torch.load. All ranks call it.

        The name model.safetensors asks for Engine.export(), which does not hold them all at once.
        """
        if save_filename == "model.safetensors" and not exclude_frozen_parameters:
            self.core.export(save_dir)
        elif save_filename.endswith(".safetensors"):
            raise _native.UsageError(
                "As safetensors, only the full model can be saved, and as model.safetensors."
            )
        else:
            weights = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
            _tagged_saves.write_weights(self.core, to_path(save_dir) / save_filename, weights)
        return True

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """A copy of the full state dict on rank 0, and None on the others. All ranks call it."""
        return _tagged_saves.collect_weights(self.module, self.core, exclude_frozen_parameters)

    def destroy(self) -> None:
        self.core.close()

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        with contextlib.suppress(AttributeError):
            return getattr(super().__getattr__("module"), name)
        raise AttributeError(format_missing_attribute("The engine, like its model,", name))

    def _apply_update(self, lr_kwargs: Mapping[str, Any]) -> None:
        report = self.core.step()
        self._grad_norm = report.grad_norm
        self._was_step_applied = not report.skipped
        self.global_steps += 1
        self.global_samples += self._batch.total if self._batch else 0
        self.skipped_steps += report.skipped
        if self._was_step_applied and self.lr_scheduler:
            self.lr_scheduler.step(**lr_kwargs)

    def _reject_direct_step(self) -> None:
        if not self.core.is_stepping:
            raise _native.UsageError(
                "optimizer.step() does not follow gradient_accumulation_steps. Call engine.step() "
                "after every backward instead."
            )

    def _check_trains(self) -> None:
        if self.optimizer is None:
            raise _native.UsageError(
                "This engine has no optimizer, so it only runs forward. Add an optimizer block to "
                "the config, or pass optimizer= to initialize()."
            )

    def _get_batch(self) -> _native.Batch:
        if self._batch is None:
            raise _native.UsageError("A native config has no batch size.")
        return self._batch


def _cast_to_half(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.half() if value.is_floating_point() else value
    if isinstance(value, dict):
        return {key: _cast_to_half(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_cast_to_half, value))  # Named tuples too.
    return value
