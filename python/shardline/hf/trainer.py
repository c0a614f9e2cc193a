"""Puts an engine under the Trainer. Its loop, training_step and compute_loss stay as they are."""

from pathlib import Path
from typing import Any, cast

import transformers
from torch import nn

from shardline import _native
from shardline._config import ConfigSource
from shardline._core.engine import Engine
from shardline._core.lr_scheduler import create_scheduler, has_schedule
from shardline._utils.torch_private import disable_torch_function
from shardline.hf import settings, sharding
from shardline.hf.accelerator import Accelerator
from shardline.hf.checkpointing import TrainerCheckpointer, find_last_checkpoint
from shardline.hf.transformers_private import TrainerOverrides
from shardline.hf.validation import check_arguments, check_asynchronous_saves, check_optim


class TrainerMixin(TrainerOverrides):
    """Must be the first base class: `class Sharded(TrainerMixin, trl.SFTTrainer)`.

    Args:
        shardline: A native or DeepSpeed config, or the engine of a model that is already sharded.
        blocking_save: If false, the engine's state in a checkpoint is written while training
            continues.
        exclude_frozen_parameters: Whether checkpoints store only checksums of the frozen
            parameters. By default they do for a PEFT model whose base is unchanged.
    """

    model: Any
    optimizer: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before the trainer in {cls.__name__}'s bases.")

    def __init__(
        self,
        *args: Any,
        shardline: ConfigSource | Engine,
        blocking_save: bool = True,
        exclude_frozen_parameters: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self.checkpointer = TrainerCheckpointer(
            self, blocking=blocking_save, excludes_frozen=exclude_frozen_parameters
        )
        self._config_source = shardline
        self._passed_engine = shardline if isinstance(shardline, Engine) else None
        self._sharded_model: nn.Module | None = None
        self._default_optimizer: object = None  # The last one that create_optimizer() created.
        self._evaluation_inputs: object = None  # From which an evaluation created the optimizer.
        super().__init__(*args, **kwargs)
        if not blocking_save:
            check_asynchronous_saves(self.args)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            check_optim(self.args)
        if self.lr_scheduler is not None and has_schedule(self._resolve_config()):
            raise _native.ConfigError(
                "optimizers= has a scheduler, and the config has a schedule. Keep one."
            )

    @property
    def engine(self) -> Engine | None:
        """The model's engine, from the first train(), evaluate() or predict() until it closes."""
        engine: Engine | None = self.accelerator.engine
        return engine if engine and not engine.is_closed else None

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """With `resume_from_checkpoint=True` it skips checkpoints whose save was interrupted."""
        if resume_from_checkpoint is True:
            checkpoint = find_last_checkpoint(Path(str(self.args.output_dir)))
            resume_from_checkpoint = str(checkpoint) if checkpoint else True
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def wait_for_checkpoint(self) -> None:
        """With `blocking_save=False`, returns when the last checkpoint is complete."""
        self.checkpointer.wait_for_checkpoint()

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        config = self._resolve_config()
        previous_engine = self.engine if hasattr(self, "accelerator") else None
        super().create_accelerator_and_postprocess()
        Accelerator.convert(self.accelerator, config, self._shard_other_model)
        self.accelerator.engine = self._passed_engine or previous_engine

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None and self._passed_engine:
            self.optimizer = self._passed_engine.optimizer
        if self.optimizer is not None:
            return self.optimizer
        config, args = self._resolve_config(), self.args
        self.args = settings.merge_arguments(config, args)
        try:
            self.optimizer = super().create_optimizer(model)
        finally:
            self.args = args
        if self.optimizer_cls_and_kwargs is None:
            self.optimizer = settings.adapt_default_optimizer(self.optimizer, config)
            self._default_optimizer = self.optimizer
        return self.optimizer

    def create_config_scheduler(self, step_count: int, optimizer: Any) -> Any:
        engine_config = self._passed_engine.config if self._passed_engine else None
        config = self._resolve_config(step_count)
        return create_scheduler(optimizer or self.optimizer, config, engine_config)

    def floating_point_ops(self, inputs: Any) -> int:
        with disable_torch_function():  # It counts every parameter's elements for each micro-batch.
            return super().floating_point_ops(inputs)

    def discard_stale_optimizer(self) -> None:
        """Before training: drops an optimizer that is closed, or that an evaluation created from
        arguments that have changed since.
        """
        is_stale = self._evaluation_inputs not in (None, self._get_optimizer_inputs())
        if is_stale or self._is_optimizer_closed():
            self.optimizer = None
        self._evaluation_inputs = None

    def shard_model(self, *, for_training: bool) -> None:
        if for_training:
            self._attach_engine(trains=True)
            self.checkpointer.begin_training()
        elif self.engine is None or self._sharded_model is not self.model:
            # If training may follow, the optimizer is created now, so the model is sharded once.
            trains = self.train_dataset is not None
            if self._is_optimizer_closed():
                self.optimizer = None
            if trains and self.optimizer is None:
                self.create_optimizer()
                self._evaluation_inputs = self._get_optimizer_inputs()
            self._attach_engine(trains=trains)

    def _resolve_config(self, total_steps: int | None = None) -> _native.Config:
        source = self._config_source
        if isinstance(source, Engine):
            settings.check_consistency(source.config, self.args, is_engine_open=True)
            if source not in sharding.config_sources:
                return source.config
            source = sharding.config_sources[source]
        return settings.resolve_config(source, self.args, total_steps)

    def _get_optimizer_inputs(self) -> object:
        trainable_ids = [id(p) for p in self.model.parameters() if p.requires_grad]
        return trainable_ids, settings.get_adam_arguments(self.args), self.args.max_grad_norm

    def _is_optimizer_closed(self) -> bool:
        last_engine = self.accelerator.engine
        return bool(
            last_engine and last_engine.is_closed and self.optimizer is last_engine.optimizer
        )

    def _attach_engine(self, *, trains: bool) -> None:
        config, engine = self._resolve_config(), self.engine
        merged_args = settings.merge_arguments(config, self.args)
        is_same_model = self._sharded_model is self.model
        if engine and is_same_model and self.optimizer is engine.optimizer:
            sharding.check_clipping(engine, merged_args)
            return
        if engine := self._passed_engine:
            if self.optimizer not in (None, engine.optimizer):
                raise _native.UsageError(
                    "The engine that was passed as shardline= has its own optimizer, so the "
                    "Trainer cannot take another. Give it your groups as param_groups=."
                )
            sharding.adopt_engine(engine, self.model, merged_args, trains=trains)
        else:
            if self.engine:  # It belongs to a previous model or optimizer.
                self.engine.close(gather=is_same_model)
            engine = self._open_engine(config, trains=trains)
            sharding.config_sources[engine] = cast(ConfigSource, self._config_source)
        if trains:
            self.optimizer = engine.optimizer
            settings.print_overridden_arguments(config, self.args)
        if self._sharded_model is not None and not is_same_model:
            self.accelerator.forget_model(self._sharded_model)
        self.accelerator.engine, self._sharded_model = engine, self.model
        sharding.synchronize_generation(engine, self.model)

    def _open_engine(self, config: _native.Config, *, trains: bool) -> Engine:
        if sharding.find_engine(self.model):
            raise _native.UsageError(
                "The model is sharded already. Pass its engine as shardline=, in place of a "
                "config, or call close(gather=True) on that engine first."
            )
        if not trains:
            return sharding.open_frozen_engine(self.model, config)
        if self.optimizer is not self._default_optimizer:
            settings.check_optimizer(self.optimizer, config)
        return sharding.open_training_engine(self.model, config, self.optimizer)

    def _shard_other_model(self, model: nn.Module, is_inference_only: bool) -> None:
        """A reference or teacher model gets a frozen engine, which its hooks keep alive."""
        if model is self.model:
            return
        if not is_inference_only:
            raise _native.UsageError(
                f"A Trainer on Shardline trains one model, and cannot prepare this "
                f"{type(model).__name__} too. Pass evaluation_mode=True if it only runs forward."
            )
        engine = sharding.find_engine(model)
        engine = engine or sharding.open_frozen_engine(model, self._resolve_config())
        sharding.synchronize_generation(engine, model)


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers.Trainer, with one more argument: `shardline`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers.Seq2SeqTrainer, with one more argument: `shardline`."""
