"""The Trainer's saved models and checkpoints, written and read by the engine."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints

from shardline import _native
from shardline._core.engine import Engine
from shardline._core.lr_scheduler import find_saved_scheduler, resume_scheduler, serialize_scheduler
from shardline._utils.model_attributes import get_adapter_names, has_rewritten_base
from shardline.hf.model_saving import save_model

_STATE_DIRECTORY = "shardline"  # In a checkpoint.


@dataclass(frozen=True)
class _PendingCheckpoint:
    handle: _native.SaveHandle
    directory: Path


class TrainerCheckpointer:
    """All ranks call each method. See TrainerMixin for the options."""

    def __init__(self, trainer: Any, *, blocking: bool, excludes_frozen: bool | None) -> None:
        self._trainer = trainer
        self._blocking = blocking
        self._excludes_frozen = excludes_frozen
        self._is_in_checkpoint = False
        self._pending: _PendingCheckpoint | None = None
        self._initial_checksums: WeakKeyDictionary[Engine, dict[str, int]] = WeakKeyDictionary()

    def begin_training(self) -> None:
        """Records the frozen base of a PEFT model, which checkpoints omit while it is unchanged."""
        engine, model = self._get_engine(), self._trainer.model
        has_base = get_adapter_names(model) and not has_rewritten_base(model)
        is_required = self._excludes_frozen is None and self._trainer.args.save_strategy != "no"
        if has_base and is_required and engine not in self._initial_checksums:
            self._initial_checksums[engine] = engine.compute_frozen_checksums()

    def save_model(self, output_directory: str) -> None:
        args, config = self._trainer.args, self._get_engine().config
        if not self._is_in_checkpoint or args.save_only_model or args.push_to_hub:
            return save_model(self._trainer, output_directory, skips_weights=False)
        skips_weights = (
            config.deepspeed and not config.deepspeed.gathers_on_save and config.stage == 3
        )
        try:
            save_model(self._trainer, output_directory, skips_weights=bool(skips_weights))
        except (_native.UsageError, _native.CheckpointError) as error:
            # The engine's state has all of the model, so this must not cost the checkpoint.
            message = f"{output_directory} can be resumed, but has no exported model. {error}"
            warnings.warn(message, stacklevel=1)

    @contextmanager
    def saving_checkpoint(self) -> Iterator[None]:
        self.wait_for_checkpoint()
        args = self._trainer.args
        save_total_limit, self._is_in_checkpoint = args.save_total_limit, True
        try:
            yield
        finally:
            args.save_total_limit, self._is_in_checkpoint = save_total_limit, False
        # Rank 0 completes the checkpoint, and removes older ones.
        self._trainer.accelerator.wait_for_everyone()

    def save_state(self, checkpoint: Path) -> None:
        trainer, engine, excludes_frozen = self._trainer, self._get_engine(), self._excludes_frozen
        if excludes_frozen is None:  # A base that has changed during the run cannot be rebuilt.
            initial = self._initial_checksums.get(engine)
            excludes_frozen = initial is not None and initial == engine.compute_frozen_checksums()
        blocking = self._blocking or not self._is_in_checkpoint
        handle = engine.save(
            checkpoint / _STATE_DIRECTORY,
            {"scheduler": serialize_scheduler(trainer.lr_scheduler)},
            blocking=blocking,
            exclude_frozen_parameters=excludes_frozen,
        )
        if not blocking:
            self._pending = _PendingCheckpoint(handle, checkpoint)
            # Until saving_checkpoint() ends: older checkpoints must outlive this one's commit.
            trainer.args.save_total_limit = None

    def poll_checkpoint(self) -> None:
        """Does not block. An error is left to the next step, which raises it on all ranks."""
        handle = self._pending and self._pending.handle
        if handle and handle.done() and not handle.has_unreported_error():
            with suppress(_native.CheckpointError):
                self.wait_for_checkpoint()

    def wait_for_checkpoint(self) -> None:
        """Then removes the checkpoints beyond save_total_limit."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        pending.handle.wait()
        args, state = self._trainer.args, self._trainer.state
        if args.should_save:
            run_directory = str(pending.directory.parent)
            rotate_checkpoints(
                run_directory, args.save_total_limit, state.best_model_checkpoint, use_mtime=True
            )

    def load_state(self, checkpoint: Path, *, with_scheduler: bool) -> None:
        engine = self._get_engine()
        extra = engine.load(checkpoint / _STATE_DIRECTORY)
        if with_scheduler:
            update_count = cast(_native.LoadReport, engine.last_load_report).update_count
            resume_scheduler(self._trainer.lr_scheduler, find_saved_scheduler(extra), update_count)
        engine.optimizer.zero_grad()  # The Trainer repeats a step that a checkpoint interrupted.

    def check_resumable(self, checkpoint: Path) -> None:
        if _is_interrupted(checkpoint) and (checkpoint / _STATE_DIRECTORY).is_dir():
            raise _native.CheckpointError(
                f"The save of {checkpoint} was interrupted. Resume from an earlier checkpoint; "
                "resume_from_checkpoint=True selects the newest complete one."
            )
        if not (checkpoint / _STATE_DIRECTORY).is_dir():
            raise _native.CheckpointError(
                _native.describe_foreign_format(checkpoint)
                or f"{checkpoint} has no directory {_STATE_DIRECTORY!r}, so it is missing, or was "
                "saved with save_only_model or without Shardline. To start from such weights, "
                "load them with from_pretrained."
            )

    def _get_engine(self) -> Engine:
        engine: Engine | None = self._trainer.engine
        if engine is None:
            raise _native.UsageError("A checkpoint needs an open engine. Call train() first.")
        return engine


def find_last_checkpoint(output_directory: Path) -> Path | None:
    """As transformers' get_last_checkpoint(), but it skips those whose save was interrupted."""
    candidates = output_directory.glob("checkpoint-*")
    checkpoints = [
        path for path in candidates if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
    ]
    for checkpoint in sorted(checkpoints, key=lambda path: -int(path.name.split("-")[1])):
        if not _is_interrupted(checkpoint):
            return checkpoint
        warnings.warn(f"Skipping {checkpoint}, whose save was interrupted.", stacklevel=3)
    return None


def _is_interrupted(checkpoint: Path) -> bool:
    state_directory = checkpoint / _STATE_DIRECTORY
    if state_directory.is_dir() and not (state_directory / "manifest.json").exists():
        return True
    is_foreign = _native.describe_foreign_format(checkpoint) is not None
    return checkpoint.is_dir() and not is_foreign and not (checkpoint / TRAINER_STATE_NAME).exists()
